"""The results of an evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kanext.attacks.balls import Norm
from kanext.evaluation import display
from kanext.evaluation.checks import MASKING
from kanext.evaluation.scoring import Clean
from kanext.evaluation.trials import Record, Trial
from kanext.metrics import Outcome

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


@dataclass(frozen=True)
class Result:
    """A row of a report. `tried` (n,) marks the samples that it attacked."""

    attack: str
    eps: float
    outcome: Outcome
    tried: Tensor


class Report:
    """What `evaluate` found. Per-sample tensors are on the CPU, in the order of the data.

    `worst[eps]` is the outcome of each sample's worst case. `results` has a row for each attack
    and budget: its own outcome if `exhaustive`, else the worst case up to that attack. An attack
    with no budget has eps = inf. `warnings` holds a message for each self-check that failed.
    In `certified[eps]`, a sample counts as correct afterwards if that was proved.
    """

    def __init__(
        self,
        clean: Clean,
        trials: Sequence[Trial],
        records: Sequence[Record],
        *,
        budgets: Sequence[float],
        norm: Norm,
        exhaustive: bool,
        certified: bool,
        confidence: float,
        warnings: dict[str, str],
        notes: list[str],
    ) -> None:
        self.labels, self.predictions = clean.labels, clean.predictions
        self.norm, self.exhaustive, self.confidence = norm, exhaustive, confidence
        self.warnings, self.notes = warnings, notes
        self._records = records
        correct = self.predictions == self.labels
        self.clean = _worst_case(correct, [], 0)
        self.worst = {
            eps: _worst_case(correct, records, eps)
            for eps in sorted({*budgets, *(trial.eps for trial in trials)})
        }
        self.certified: dict[float, Outcome] = {}
        for eps, outcome in self.worst.items():
            # A proof holds for every smaller budget too.
            pairs = zip(trials, records, strict=True)
            proofs = [record.proved for trial, record in pairs if eps <= trial.eps < math.inf]
            if certified and proofs:
                proved = torch.stack(proofs).any(0) & outcome.correct_after
                self.certified[eps] = Outcome(correct, proved, torch.zeros(len(proved)))
        self.results = []
        for count, (trial, record) in enumerate(zip(trials, records, strict=True), 1):
            if exhaustive:
                outcome = Outcome(correct, record.correct, record.distance)
            else:
                outcome = _worst_case(correct, records[:count], trial.eps)
            self.results.append(Result(trial.name, trial.eps, outcome, record.tried))

    @property
    def n(self) -> int:
        return self.clean.n

    @property
    def clean_accuracy(self) -> float:
        return self.clean.accuracy

    @property
    def robust_accuracy(self) -> dict[float, float]:
        """By budget, the share of samples that are right and that no attack fooled."""
        return {eps: outcome.accuracy for eps, outcome in self.worst.items()}

    @property
    def certified_accuracy(self) -> dict[float, float]:
        """By budget, the share of samples that no attack can fool; empty if nothing was proved."""
        return {eps: outcome.accuracy for eps, outcome in self.certified.items()}

    @property
    def masked_gradients(self) -> bool:
        return any(check in self.warnings for check in MASKING)

    def rows(self) -> list[Result]:
        """The clean row "none"; then for each budget its attacks, and their "worst" case."""
        rows = [Result("none", 0.0, self.clean, torch.zeros(self.n, dtype=torch.bool))]
        for eps, outcome in self.worst.items():
            own = [result for result in self.results if result.eps == eps]
            tried = torch.stack([result.tried for result in (rows[0], *own)]).any(0)
            rows += [*own, Result("worst", eps, outcome, tried)]
        return rows

    def to_frame(self) -> "DataFrame":
        """`rows()` as a pandas table, each metric with the ends of its interval."""
        import pandas

        table = []
        for row in self.rows():
            cells = {"attack": row.attack, "eps": row.eps, "n": self.n}
            cells["tried"] = int(row.tried.sum())
            for metric in display.METRICS:
                low, high = row.outcome.interval(metric, self.confidence)
                value = getattr(row.outcome, metric)
                cells |= {metric: value, f"{metric}_low": low, f"{metric}_high": high}
            if row.attack == "worst" and row.eps in self.certified:
                cells["certified"] = self.certified[row.eps].accuracy
            table.append(cells)
        return pandas.DataFrame(table).astype({"sar_correct": float})

    def samples(self) -> "DataFrame":
        """Each sample's label, prediction, and the size and attack of its smallest example.

        `size` is in the report's norm: 0 if the sample is misclassified, inf if no attack won.
        """
        import pandas

        unbeaten = torch.where(self.clean.correct_before, math.inf, 0.0).double()
        sizes = [r.size.masked_fill(~r.fooled(math.inf), math.inf) for r in self._records]
        size, winner = torch.stack([unbeaten, *sizes]).min(0)
        names = ["", *(result.attack for result in self.results)]
        columns = {"label": self.labels, "prediction": self.predictions, "size": size}
        frame = pandas.DataFrame({name: column.numpy() for name, column in columns.items()})
        return frame.assign(attack=[names[index] for index in winner.tolist()])

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Accuracy against the budget. The true robust accuracy lies in the shaded band."""
        return display.plot(self, axes)

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.html(self)


def _worst_case(correct: Tensor, records: Sequence[Record], eps: float) -> Outcome:
    """Each sample's nearest success within `eps`. One that has none counts as unchanged."""
    nearest = torch.full(correct.shape, math.inf, dtype=torch.float64)
    for record in records:
        nearest = torch.where(
            record.fooled(eps) & correct, nearest.minimum(record.distance), nearest
        )
    return Outcome(correct, correct & nearest.isinf(), nearest.nan_to_num(posinf=0))
