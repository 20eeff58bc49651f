"""Intervals over samples and over seeds, and paired tests. All intervals are 95%."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from kanext.data.sets import Array
from kanext.metrics import Metric
from kanext.study.intervals import compute_interval
from kanext.study.report.findings import Series

Interval = tuple[float, float]

_MIN_SEED_COUNT = 3  # two seeds too often agree, or nearly agree, by chance


class Estimate(NamedTuple):
    """A mean over seeds. `samples` is the interval that one seed's n samples give, on average."""

    mean: float
    samples: Interval
    seeds: Interval | None


class Difference(NamedTuple):
    """One model's accuracy less another's, over `n` samples in each of the `seeds`."""

    n: int
    seeds: int
    accuracies: tuple[float, float]
    estimate: Estimate
    p_samples: float
    p_seeds: float | None


def estimate(series: Series, metric: Metric) -> Estimate | None:
    defined = [
        (outcome, score.tensors["groups"])
        for outcome, score in zip(series.outcomes, series.scores.values(), strict=True)
        if getattr(outcome, metric) is not None
    ]
    if not defined:
        return None
    values = np.array([getattr(outcome, metric) for outcome, _ in defined])
    low, high = np.mean([compute_interval(*pair, metric) for pair in defined], axis=0).tolist()
    limits = 0, math.inf if metric == "doc" else 1
    return Estimate(float(values.mean()), (low, high), _over_seeds(values, limits))


def difference(first: Series, second: Series) -> Difference | None:
    """Over the seeds that both have. A seed gives both the same samples."""
    seeds = [seed for seed in first.scores if seed in second.scores]
    if not seeds:
        return None
    ours, theirs = (
        np.array([each.scores[seed].outcome(each.trial.eps).correct_after for seed in seeds], int)
        for each in (first, second)
    )
    gaps = ours - theirs  # (seeds, n)
    # A sample counts once, however many seeds met it and however many copies it has.
    group = np.concatenate([first.scores[seed].tensors["groups"].numpy() for seed in seeds])
    _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
    sums, mean = np.bincount(group, gaps.ravel()), float(gaps.mean())
    # Half a group is added on each side (Agresti and Min), or full agreement would be certainty.
    error = math.sqrt(np.square(sums - mean * sizes).sum() + sizes.mean() ** 2) / gaps.size
    by_seed = gaps.mean(1)
    return Difference(
        gaps.shape[1],
        len(seeds),
        (float(ours.mean()), float(theirs.mean())),
        Estimate(mean, _around(mean, error, len(sums), (-1, 1)), _over_seeds(by_seed, (-1, 1))),
        sign_flip_test(sums),
        _student_test(by_seed),
    )


def sign_flip_test(sums: Array) -> float:
    """The exact chance of a total as far from 0 if each whole number in `sums` had a random sign.

    Where all are -1, 0 or 1, this is McNemar's exact test.
    """
    chances = np.ones(1)  # of each sum of the terms that come out positive
    sizes, counts = np.unique(np.abs(sums[sums != 0]).astype(int), return_counts=True)
    for size, count in zip(sizes, counts, strict=True):
        term = np.zeros(size * count + 1)
        term[::size] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = np.convolve(chances, term)
    lesser = int(min(sums[sums > 0].sum(), -sums[sums < 0].sum()))
    return min(1.0, 2 * float(chances[: lesser + 1].sum()))


def holm(values: Sequence[float]) -> list[float]:
    """p-values adjusted for being one of many."""
    order = np.argsort(values)
    adjusted = np.empty(len(values))
    adjusted[order] = np.maximum.accumulate(np.sort(values) * np.arange(len(values), 0, -1))
    return [min(1.0, float(value)) for value in adjusted]


def _can_estimate_variance(values: Array) -> bool:
    return len(values) >= _MIN_SEED_COUNT and bool(np.ptp(values) > 0)


def _student_test(values: Array) -> float | None:
    if len(values) < 2:
        return None
    if not _can_estimate_variance(values):  # so only the signs count
        return sign_flip_test(np.sign(values))
    return float(stats.ttest_1samp(values, 0).pvalue)


def _over_seeds(values: Array, limits: Interval) -> Interval | None:
    if not _can_estimate_variance(values):
        return None
    error = float(values.std(ddof=1)) / math.sqrt(len(values))
    return _around(float(values.mean()), error, len(values), limits)


def _around(mean: float, error: float, count: int, limits: Interval) -> Interval:
    spread = float(stats.t.ppf(0.975, count - 1)) * error if count > 1 else math.inf
    return max(limits[0], mean - spread), min(limits[1], mean + spread)
