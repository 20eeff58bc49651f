"""Attack one batch, and judge the examples without trusting the attacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kanext.attacks import FGSM, Attack, Bounds, NoGradientError, randomness, to_uint8
from kanext.attacks.arguments import checked_inputs
from kanext.attacks.balls import Norm, exact_length, length
from kanext.attacks.bounds import checked_box
from kanext.attacks.goals import Goal
from kanext.attacks.victim import DRAWS, Victim, suppress_robustness_warnings
from kanext.certify import verified
from kanext.defences.smoothing import ABSTAIN, Smoothed, count_votes
from kanext.evaluation.trials import Record, Trial, adjusted


class Clean(NamedTuple):
    """Each sample's label, its predicted class, and whether its input gradient is zero (n,)."""

    labels: Tensor
    predictions: Tensor
    flat: Tensor


@dataclass(frozen=True)
class Scorer:
    """Examples are made on `source` and judged on `model`. Both must be frozen.

    `votes` is the number of calls that one prediction takes.
    """

    model: nn.Module
    source: nn.Module
    trials: Sequence[Trial]
    norm: Norm
    bounds: Bounds
    exhaustive: bool
    uint8: bool
    votes: int
    source_is_random: bool
    certify: bool
    max_batch: int = 0  # the most samples that the models get at once
    observe: Callable[[Tensor], object] | None = None

    def score(self, x: Tensor, y: Tensor, generator: torch.Generator) -> tuple[Clean, list[Record]]:
        checked_box(checked_inputs(x), self.bounds)
        predictions = self._predict(x, y, clean=True)
        correct = predictions == y
        flat = self._flat(x, y) & correct
        smallest = torch.where(correct.cpu(), math.inf, 0.0).double()  # of any success so far
        records, suspect = [], bool(flat.any())
        proofs: dict[float, Tensor] = {}
        for trial in self.trials:
            proved = proofs.get(trial.eps, torch.zeros(len(x), dtype=torch.bool))
            if self.exhaustive:
                todo = torch.ones_like(correct, device="cpu")
            elif trial.eps == math.inf:  # it may find less than another attack needed
                todo = correct.cpu()
            else:
                todo = (smallest > trial.eps) & correct.cpu() & (suspect or not trial.reserve)
                if not isinstance(trial.attack, FGSM):  # that one is a cheap check on the proofs
                    todo &= ~proved
            distance, size = torch.zeros(2, len(x)).double()
            record = Record(todo, correct.cpu().clone(), distance, size, proved)
            if len(rows := todo.nonzero()[:, 0]):
                inputs, labels = x[rows], y[rows]
                examples = self._attack(trial.attack, inputs, labels, generator)
                self._judge(trial, examples, inputs, labels, rows, record)
                if self.observe is not None:
                    self.observe(examples)
            fooled = record.fooled(trial.eps)
            smallest = torch.where(fooled, torch.minimum(smallest, record.size), smallest)
            suspect |= not trial.attack.uses_gradients and bool(fooled.any())
            if self.certify and trial.eps < math.inf and trial.eps not in proofs:
                # After a budget's first attack, which is cheaper and leaves fewer to prove.
                rows = ((smallest > trial.eps) & correct.cpu()).nonzero()[:, 0]
                proved[rows] = verified(self.model, x[rows], y[rows], trial.eps, self.bounds).cpu()
                proofs[trial.eps] = proved
            records.append(record)
        return Clean(y.cpu(), predictions.cpu(), flat.cpu()), records

    def _predict(self, x: Tensor, y: Tensor, *, clean: bool = False) -> Tensor:
        victim = Victim(self.model, x, int(y.max()), draws=1, max_batch=self.max_batch)
        points = checked_inputs(x)
        if isinstance(self.model, Smoothed):
            victim.logits(points)  # checks the labels
            seed = randomness.draw_seed(torch.default_generator)
            return self.model.predict(
                points, draws=self.votes, batch_size=self.max_batch, seed=seed
            )
        counts, classes = count_votes(
            victim.compute_output, points, self.votes, self.max_batch
        ).max(1)
        if clean and not counts.all():
            raise FloatingPointError("the model's output on a clean input holds NaN")
        return classes.masked_fill_(counts == 0, ABSTAIN)

    def _flat(self, x: Tensor, y: Tensor) -> Tensor:
        if not any(trial.attack.uses_gradients for trial in self.trials):
            return torch.zeros_like(y, dtype=torch.bool)
        points = checked_inputs(x)
        box = checked_box(points, self.bounds)
        victim = Victim(self.source, x, int(y.max()), draws=1, max_batch=self.max_batch, box=box)
        try:
            _, gradient = victim.slope(points.view(len(x), -1), Goal(y, False))
        except NoGradientError:
            return torch.ones_like(y, dtype=torch.bool)
        return length(gradient, "linf") == 0

    def _attack(self, attack: Attack, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        changes: dict[str, Any] = {"draws": attack.draws or (DRAWS if self.source_is_random else 1)}
        if hasattr(attack, "stop_early"):
            # A first success is a narrow one: it would not survive rounding or another model.
            if self.uint8 or self.source is not self.model:
                changes["stop_early"] = False
            elif not self.exhaustive:
                changes["stop_early"] = True
        attack = adjusted(attack, **changes)
        try:
            # The report says so once, for all attacks.
            with suppress_robustness_warnings():
                return attack(
                    self.source, x, y, self.bounds, generator=generator, max_batch=self.max_batch
                )
        except NoGradientError:
            return checked_inputs(x)

    def _judge(
        self, trial: Trial, examples: Tensor, x: Tensor, y: Tensor, rows: Tensor, record: Record
    ) -> None:
        """Fill in the `rows` of `record`."""
        if self.uint8:
            levels = to_uint8(examples, x, trial.eps if trial.eps < math.inf else None, self.norm)
            examples = levels.to(examples.dtype).div_(255)
            delta = (levels.double() - x.double().mul(255).round_()).div_(255)
        else:
            delta = examples - x
        distance = exact_length(delta, "l2").cpu()
        size = distance if self.norm == "l2" else exact_length(delta, "linf").cpu()
        if not (size <= trial.eps * (1 + 1e-9)).all():
            raise ValueError(f"{trial.name} changed an input by {size.max():g}, over its budget")
        checked_box(examples, self.bounds)
        correct = (self._predict(examples, y) == y).cpu()
        # An unchanged input keeps its verdict, which a new vote might overturn by chance.
        record.correct[rows] = torch.where(size > 0, correct, record.correct[rows])
        record.distance[rows], record.size[rows] = distance, size.clamp(max=trial.eps)
