"""Do what one cell still lacks: train or load its model, then attack it."""

import json
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import kanext
from kanext import atomic, models
from kanext.defences import Smoothed
from kanext.errors import UserError
from kanext.modes import seeded
from kanext.progress import Reporter
from kanext.study.cells import Task
from kanext.study.determinism import seed_global_generators, use_deterministic_kernels
from kanext.study.plan import Plan
from kanext.study.scoring import Examiner
from kanext.study.store import CellStore, read_tensors, set_aside, write_tensors
from kanext.study.training_specs import SmoothingSpec
from kanext.training import Trainer

CHECKPOINT_SECONDS = 60  # writing one takes up to 0.3 s


@contextmanager
def noting_failure(store: CellStore, stage: str, reporter: Reporter) -> Iterator[None]:
    """Put an error in the cell's error.txt in place of raising it, so that the rest goes on."""
    try:
        yield
    except Exception as error:
        line = f"{stage} failed: {type(error).__name__}: {error}".partition("\n")[0]
        reporter.say(f"  {line}")
        with store.error.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{line}\n\n{traceback.format_exc()}\n")


@dataclass(frozen=True)
class Worker:
    """The caller has claimed `store`."""

    plan: Plan
    task: Task
    store: CellStore
    device: torch.device
    reporter: Reporter

    @use_deterministic_kernels()
    def work(self, on_score: Callable[[], None] = lambda: None) -> None:
        examiner = None
        if self.store.missing():
            with noting_failure(self.store, "training", self.reporter):
                examiner = self._examiner(self._model())
        for spec, trials in self.task.attacks:
            if examiner and not all(self.store.file(trial).exists() for trial in trials):
                with (
                    noting_failure(self.store, f"the attack {spec.name!r}", self.reporter),
                    seed_global_generators(self.task.cell.seed),
                ):
                    for trial, score in zip(trials, examiner.scores(spec), strict=True):
                        write_tensors(self.store.file(trial), *score)
                on_score()

    def _examiner(self, model: nn.Module) -> Examiner:
        training, cell = self.task.training, self.task.cell
        if isinstance(training, SmoothingSpec):
            model = Smoothed(model, training.sigma)
        test = self.plan.datasets[cell.dataset].test
        return Examiner(model, test, cell.seed, self.reporter, **training.scoring())

    def _model(self) -> nn.Module:
        cell, store = self.task.cell, self.store
        factory = self.plan.factories[cell.dataset, cell.model]
        factory.check_unchanged()
        if not store.weights.exists():
            # Scores of weights that were deleted must not pass for those of the new ones.
            set_aside(store.root, sorted(store.path.glob("scores/*")))
            model = factory.build(cell.seed).to(self.device)
            history = self._train(model)
            if self.task.model.is_own:
                self._check_restorable(model, factory.build(cell.seed).to(self.device))
            self._save(model, history)
        store.checkpoint.unlink(missing_ok=True)
        # Also just after training, so that an unbroken run attacks what a resumed one would.
        model = factory.build(cell.seed)
        model.load_state_dict(read_tensors(store.weights)[0])
        return model.to(self.device)

    def _check_restorable(self, model: nn.Module, restored_model: nn.Module) -> None:
        """Raise UserError if training changed state that the weights file would not hold."""
        restored_model.load_state_dict(model.state_dict())
        train = self.plan.datasets[self.task.cell.dataset].train
        x, _ = train.batch(train.sample(16, 0), self.device)
        logits = []
        for module in (model, restored_model, model):
            with torch.no_grad(), seed_global_generators(0), seeded(0, self.device):
                logits.append(module.eval()(x))
        if not torch.equal(logits[0], logits[2]):  # it has a random generator of its own
            return
        if (difference := (logits[0] - logits[1]).abs().max()) > 1e-3 * logits[0].abs().max():
            raise UserError(
                f"the logits change by {difference:.3g} when the model is rebuilt from its "
                "state_dict; keep what training changes in parameters or persistent buffers"
            )

    def _train(self, model: nn.Module) -> dict[str, Any]:
        recipe, augment = self.task.recipe, self.plan.study.augment
        dataset = self.plan.datasets[self.task.cell.dataset]
        trainer = Trainer(
            model,
            **{key: recipe[key] for key in ("seed", "batch_size", "lr", "weight_decay")},
            defence=self.task.training.build(),
            augment=augment.build() if augment else None,
        )
        history: dict[str, list[float]] = {"loss": [], "validation_loss": [], "seconds": []}
        if self.store.checkpoint.exists():
            state, history = read_tensors(self.store.checkpoint)
            trainer.restore(state)
        epochs, saved = recipe["epochs"], time.monotonic()
        for epoch in range(len(history["loss"]) + 1, epochs + 1):
            start = time.monotonic()
            with (
                self.reporter.stage(f"epoch {epoch}/{epochs}", len(dataset.train)) as stage,
                seed_global_generators(hash((recipe["seed"], epoch)) % 2**32),
            ):
                history["loss"].append(trainer.epoch(dataset.train, stage.advance))
                stage.result = f"loss {history['loss'][-1]:.4f}"
                if dataset.validation is not None:
                    history["validation_loss"].append(trainer.validate(dataset.validation))
                    stage.result += f", validation {history['validation_loss'][-1]:.4f}"
            history["seconds"].append(time.monotonic() - start)
            if epoch < epochs and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                write_tensors(self.store.checkpoint, trainer.state(), history)
                saved = time.monotonic()
        return history

    def _save(self, model: nn.Module, history: dict[str, Any]) -> None:
        facts = {
            "recipe": self.task.recipe,
            "parameters": models.count_parameters(model),
            "device": str(self.device),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "kanext": kanext.__version__,
        }
        atomic.write(self.store.training, json.dumps(facts | history, indent=1).encode() + b"\n")
        # The weights come last: they mark the training as done.
        if self.task.model.is_own:
            write_tensors(self.store.weights, model.state_dict(), {})
        else:
            kanext.save(model.eval(), self.store.weights)
