"""A trained model's results for each sample, from `evaluate` and from certificates."""

import inspect
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from kanext.attacks import RobustnessWarning
from kanext.certify import verified
from kanext.data import Split
from kanext.data.groups import groups
from kanext.defences import Smoothed
from kanext.evaluation import Report, evaluate
from kanext.metrics import Outcome
from kanext.modes import in_mode, seeded
from kanext.progress import Reporter
from kanext.study.attack_specs import AttackSpec, CertifySpec, SuiteSpec, VerifySpec
from kanext.study.store import Score
from kanext.study.table import trial_labels

_BATCH = 512
_CERTIFY_BATCH = 16  # each takes thousands of draws, and the progress bar should move
_VERIFY_BATCH = 64
_SHOWN = 48  # samples whose pixels and features are kept for the report's pictures


@dataclass(frozen=True)
class Examiner:
    """Scores `model` on `test`. `votes` and `draws` are for a smoothed model."""

    model: nn.Module
    test: Split
    seed: int
    reporter: Reporter
    votes: int = 200
    draws: int | None = None

    def scores(self, spec: AttackSpec) -> list[Score]:
        """One for each of the budgets of `spec`, which is one of an attack's `parts`."""
        rows = self.test.sample(spec.samples, self.seed)
        data = self.test if spec.samples is None else self.test.take(rows)
        common = {"rows": rows, "labels": data.labels, "groups": self._groups[rows]}
        if isinstance(spec, CertifySpec):
            return [Score(common | {"radius": self._certify(spec, data)}, {})] * len(spec.eps)
        if isinstance(spec, VerifySpec):
            return [Score(common | _samples(self._verify(spec, data)), {})]
        if isinstance(spec, SuiteSpec):
            settings = {"eps": spec.eps, "norm": spec.norm, "certify": False}
            report = self._evaluate(spec.name, None, data, **settings)
            return [Score(common | _samples(report.worst[e]), report.warnings) for e in spec.eps]

        # Both samples start the same shuffle, so the smaller lies inside the larger.
        shown = torch.isin(rows, self.test.sample(_SHOWN, self.seed))
        x, _ = data.batch(shown, self._device)
        if spec.name == "none":
            report = self._evaluate(spec.name, None, data, attacks=[])
            own = _samples(report.clean) | {"predictions": report.predictions, "inputs": x.half()}
        else:
            with warnings.catch_warnings(action="ignore", category=RobustnessWarning):
                ((eps, attack),) = spec.build()  # the plan has shown its warnings
                attack = replace(attack, draws=self.draws)
            masks, kept = iter(shown.split(_BATCH)), list[Tensor]()
            report = self._evaluate(
                spec.name,
                eps,
                data,
                attacks=[attack],
                observe=lambda b: kept.append(b[next(masks)]),
            )
            clean, x = x, torch.cat(kept)
            own = _samples(report.results[0].outcome) | {"changes": (x - clean).half()}
        pictures = {"shown": shown, "features": self._features(x)}
        return [Score(common | own | pictures, report.warnings)]

    @cached_property
    def _groups(self) -> Tensor:
        return groups(self.test)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _evaluate(self, name: str, budget: float | None, data: Split, **what: Any) -> Report:
        options = {"batch_size": _BATCH, "seed": self.seed, "votes": self.votes, **what}
        with (
            self.reporter.stage(" ".join(trial_labels(name, budget)), len(data)) as stage,
            warnings.catch_warnings(action="ignore", category=RobustnessWarning),
        ):
            report = evaluate(self.model, data, advance=stage.advance, **options)
            last = report.results[-1].outcome if report.results else report.clean
            stage.result = f"accuracy {last.accuracy:.2%}"
        for check, message in report.warnings.items():
            if check != "short-steps":  # the plan has shown that one
                self.reporter.say(f"  warning: {message}")
        return report

    def _certify(self, spec: CertifySpec, data: Split) -> Tensor:
        """Each sample's radius, or -1 where the class is wrong or in doubt."""
        assert isinstance(self.model, Smoothed)
        parts = []
        with self.reporter.stage("CERTIFY", len(data)) as stage:
            for number, rows in enumerate(torch.arange(len(data)).split(_CERTIFY_BATCH)):
                x, y = data.batch(rows, self._device)
                labels, radius = self.model.certify(
                    x, draws=spec.draws, alpha=spec.alpha, seed=self.seed + number
                )
                parts.append(radius.masked_fill(labels != y, -1).cpu())
                stage.advance(len(rows))
        return torch.cat(parts)

    def _verify(self, spec: VerifySpec, data: Split) -> Outcome:
        (eps,), right, proved = spec.eps, [], []
        with self.reporter.stage(" ".join(trial_labels(spec.name, eps)), len(data)) as stage:
            for rows in torch.arange(len(data)).split(_VERIFY_BATCH):
                x, y = data.batch(rows, self._device)
                with in_mode(self.model, training=False), torch.no_grad():
                    right.append((self.model(x).argmax(1) == y).cpu())
                proved.append(verified(self.model, x, y, eps).cpu())
                stage.advance(len(rows))
            outcome = Outcome(torch.cat(right), torch.cat(proved), torch.zeros(len(data)))
            stage.result = f"certified {outcome.accuracy:.2%}"
        return outcome

    def _features(self, x: Tensor) -> Tensor:
        """The last hidden layer, with no smoothing noise; or the logits of a model without one."""
        model = self.model.model if isinstance(self.model, Smoothed) else self.model
        layer = getattr(model, "features", model)
        with in_mode(model, training=False), torch.no_grad(), seeded(self.seed):
            # A submodule of that name, as torchvision's models have, may expect other inputs.
            features: Tensor = (layer if inspect.ismethod(layer) else model)(x)
        return features.flatten(1).half().nan_to_num()


def _samples(outcome: Outcome) -> dict[str, Tensor]:
    return {
        "correct_before": outcome.correct_before,
        "correct_after": outcome.correct_after,
        "distance": outcome.distance,
    }
