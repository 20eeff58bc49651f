"""Accuracy, success attack rate (SAR) and degree of change (DoC), with confidence intervals."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Metric: TypeAlias = Literal["accuracy", "sar", "sar_correct", "doc", "clean_accuracy"]


def lower_bound(count: ArrayLike, total: ArrayLike, alpha: float) -> NDArray[Any]:
    """Clopper-Pearson: the rate behind `count` of `total` is below this with chance `alpha`."""
    from scipy.special import betaincinv

    count, total = np.asarray(count), np.asarray(total)
    bound: NDArray[Any] = betaincinv(np.maximum(count, 1), total - count + 1, alpha)
    return np.where(count > 0, bound, 0.0)


@dataclass(frozen=True)
class Outcome:
    """What an attack did to each sample. All three tensors have shape (n,)."""

    correct_before: Tensor
    correct_after: Tensor
    distance: Tensor

    @property
    def n(self) -> int:
        return len(self.distance)

    @property
    def clean_accuracy(self) -> float:
        return int(self.correct_before.sum()) / self.n

    @property
    def accuracy(self) -> float:
        return int(self.correct_after.sum()) / self.n

    @property
    def sar(self) -> float:
        """The share of all samples that went from right to wrong."""
        return int(self._fooled.sum()) / self.n

    @property
    def sar_correct(self) -> float | None:
        """The share of the correctly classified samples that went wrong, if there are any."""
        correct = int(self.correct_before.sum())
        return int(self._fooled.sum()) / correct if correct else None

    @property
    def doc(self) -> float:
        """The mean L2 norm of the perturbations, over all samples."""
        return float(self.distance.mean())

    def interval(self, metric: Metric, confidence: float = 0.95) -> tuple[float, float]:
        """A two-sided interval: Clopper-Pearson's for a rate, Student's for DoC."""
        if metric not in get_args(Metric):
            raise ValueError(f"unknown metric {metric!r}; choose from {get_args(Metric)}")
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, got {confidence!r}")
        tail = (1 - confidence) / 2
        if metric == "doc":
            return self._doc_interval(tail)
        hits = {
            "accuracy": self.correct_after,
            "clean_accuracy": self.correct_before,
            "sar": self._fooled,
            "sar_correct": self._fooled[self.correct_before],
        }[metric]
        count, total = int(hits.sum()), len(hits)
        low, missed = lower_bound([count, total - count], total, tail).tolist()
        return low, 1 - missed

    def _doc_interval(self, tail: float) -> tuple[float, float]:
        from scipy.special import stdtrit

        if self.n < 2:
            return 0.0, math.inf
        spread = float(stdtrit(self.n - 1, 1 - tail)) * float(self.distance.std()) / self.n**0.5
        return max(self.doc - spread, 0.0), self.doc + spread

    @property
    def _fooled(self) -> Tensor:
        return self.correct_before & ~self.correct_after
