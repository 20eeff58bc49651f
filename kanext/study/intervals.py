"""95% intervals over test samples that may repeat."""

import math

from scipy.special import betaincinv, stdtrit
from torch import Tensor

from kanext.metrics import Metric, Outcome

_TAIL = 0.025


def compute_interval(outcome: Outcome, groups: Tensor, metric: Metric) -> tuple[float, float]:
    """Return `outcome.interval(metric)`, widened where samples share a value in `groups` (n,).

    A group counts as perfectly correlated, which is exact for copies and conservative for the
    frames of a track. The effective sample size is then n² / Σ (group size)².
    """
    if metric == "sar_correct":
        groups = groups[outcome.correct_before]
    group_sizes = groups.unique(return_counts=True)[1]
    if len(group_sizes) == len(groups):
        return outcome.interval(metric)
    sample_size, mean = len(groups) ** 2 / int(group_sizes.square().sum()), getattr(outcome, metric)
    if metric == "doc":
        if sample_size < 2:
            return 0.0, math.inf
        error = float(outcome.distance.std(correction=0)) / math.sqrt(sample_size - 1)
        margin = float(stdtrit(sample_size - 1, 1 - _TAIL)) * error
        return max(mean - margin, 0.0), mean + margin
    successes, failures = mean * sample_size, (1 - mean) * sample_size
    return (
        float(betaincinv(successes, failures + 1, _TAIL)) if successes else 0.0,
        float(betaincinv(successes + 1, failures, 1 - _TAIL)) if failures else 1.0,
    )
