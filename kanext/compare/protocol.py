"""Training, tuning and testing. Only `Fold.compute_errors` ever sees a test part."""

import math
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from kanext.compare import candidates
from kanext.compare.tasks import TabularTask
from kanext.cost import flops
from kanext.data.tabular import splitting
from kanext.errors import UserError
from kanext.fitting import fit
from kanext.models import count_parameters
from kanext.modes import seeded

FOLDS = 5
STEPS = 5  # of `fit`, for each setting
_MAX_SCALED_VALUE = 1e12  # far larger test values overflow in float32


class Score(NamedTuple):
    """The error is the mean squared error in the target's units, or the fraction misclassified."""

    name: str
    family: str
    errors: list[float]  # for each test part
    parameters: int
    flops: int
    paper_flops: int | None
    microseconds: float

    @property
    def error(self) -> float:
        return statistics.fmean(self.errors)

    @property
    def spread(self) -> float:
        return statistics.stdev(self.errors)


class Fold:
    """One split, scaled by its training part. A fifth of that part is for tuning."""

    def __init__(self, task: TabularTask, train: Any, tests: list[Any], seed: int) -> None:
        self.task, self.train, self.tests, self.seed = task, train, tests, seed
        self.classifies = task.kind == "classification"
        # Not MinMaxScaler, which takes a feature with a range below 1e-15 for a constant.
        flat = task.x.reshape(len(task.x), -1)
        minimum, span = flat[train].min(0), np.ptp(flat[train], axis=0)
        self.scale = 2 / np.where(span > 0, span, np.where(minimum != 0, np.abs(minimum), 1))
        self.shift = -1 - minimum * self.scale
        self.x = torch.from_numpy(flat * self.scale + self.shift).float().view(task.x.shape)
        self.mean = task.y[train].mean()
        self.deviation = task.y[train].std() if np.ptp(task.y[train]) else np.ptp(task.y)
        self.y = torch.from_numpy(task.y)
        if not self.classifies:
            self.y = ((self.y - self.mean) / self.deviation).float()[:, None]
        for scaled, values in ((self.x, task.x), (self.y, task.y)):
            if not scaled.abs().max() <= _MAX_SCALED_VALUE:
                raise UserError(
                    f"the value {values.flat[int(scaled.abs().argmax())]:g} lies more than "
                    f"{_MAX_SCALED_VALUE:g} times the range of the other rows outside it; "
                    "if it marks a missing value, delete its row"
                )
        rows = (
            train if task.is_chronological else splitting.shuffle_groups(train, task.groups, seed)
        )
        self.fitting, self.tuning = splitting.split_last_fifth(rows, task.groups)

    def tune_network(self, network: candidates.Network) -> nn.Module:
        """The setting, and the step, with the least loss on the tuning part."""
        trials = []
        for build, decay in product(network.variants, candidates.WEIGHT_DECAYS):
            with seeded(self.seed):
                model = build()
            history = fit(
                model,
                self.x[self.fitting],
                self.y[self.fitting],
                steps=STEPS,
                grid_updates=0,
                weight_decay=decay,
                validation=(self.x[self.tuning], self.y[self.tuning]),
                progress=False,
            )
            trials.append((min(history.validation_loss), model))
        return min(trials, key=lambda trial: trial[0])[1]

    def fit_baselines(self) -> dict[str, nn.Module]:
        outputs = int(self.y.max()) + 1 if self.classifies else 1
        models = candidates.fit_baselines(
            self.task.kind, self.x[self.train], self.y[self.train], outputs
        )
        if self.task.kind == "forecast":
            latest = self.task.x.shape[2] - 1
            scale, shift = self.scale[latest], self.shift[latest]
            models["last value"] = candidates.LastValue(
                1 / scale / self.deviation, (-shift / scale - self.mean) / self.deviation
            )
        return models

    @torch.no_grad()
    def compute_errors(self, model: nn.Module) -> Iterator[float]:
        for rows in self.tests:
            outputs, y = model(self.x[rows]).double(), self.y[rows]
            wrong = (
                outputs.argmax(1) != y if self.classifies else ((outputs - y) * self.deviation) ** 2
            )
            yield float(wrong.double().mean())


def folds(task: TabularTask, repeats: int, seed: int) -> Iterator[Fold]:
    """Cross-validation or, in time, the last fifth in five blocks. Each fold has its own seed."""
    if (group_count := len(np.unique(task.groups))) < FOLDS:
        unit = "distinct times" if task.is_chronological else "groups of equal inputs or --group"
        raise UserError(f"the rows have {group_count} {unit}, and the splits need {FOLDS}")
    if task.is_chronological:
        train, test = splitting.split_last_fifth(np.arange(len(task.y)), task.groups)
        if len(test) < FOLDS or not np.ptp(task.groups[train]):
            raise UserError("too many rows have the same time to split off the last fifth")
        for repeat in range(repeats):
            yield Fold(task, train, np.array_split(test, FOLDS), seed + repeat)
        return
    labels = task.y if task.kind == "classification" else None
    splits = splitting.generate_folds(task.groups, labels, FOLDS, repeats, seed)
    for index, (train, test) in enumerate(splits):
        yield Fold(task, train, [test], seed + index)


def count_steps(task: TabularTask, repeats: int) -> int:
    """Return how often `compare` calls `advance`."""
    return (
        repeats
        * (1 if task.is_chronological else FOLDS)
        * len(list(candidates.generate_networks(task)))
    )


def compare(
    task: TabularTask, repeats: int, seed: int, advance: Callable[[int], None]
) -> list[Score]:
    errors: dict[tuple[str, str], list[float]] = defaultdict(list)
    # Tuning may select another size in each fold. One model of each size is kept for its costs.
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    models_by_size: dict[tuple[tuple[str, str], int], nn.Module] = {}
    for _ in folds(task, 1, seed):  # an unusable fold raises before any training
        pass
    for fold in folds(task, repeats, seed):
        models = {(name, "baseline"): model for name, model in fold.fit_baselines().items()}
        for network in candidates.generate_networks(task):
            models[network.name, network.family] = fold.tune_network(network)
            advance(1)
        for key, model in models.items():
            errors[key] += fold.compute_errors(model)
            sizes[key].append(count_parameters(model))
            models_by_size[key, sizes[key][-1]] = model
    median_models = {key: models_by_size[key, statistics.median_high(sizes[key])] for key in sizes}
    return [
        Score(name, family, errors[name, family], *_measure_costs(model, fold.x[:1]))
        for (name, family), model in median_models.items()
    ]


@torch.no_grad()
def _measure_costs(model: nn.Module, x: torch.Tensor) -> tuple[int, int, int | None, float]:
    """Return the parameter count, both FLOP counts and the latency in microseconds."""
    count = flops(model, x.shape[1:])
    seconds = min(timeit.repeat(lambda: model(x), number=20, repeat=10)) / 20
    return count_parameters(model), count.executed, count.paper, 1e6 * seconds


def recommend(scores: list[Score]) -> tuple[Score, Score]:
    """The best, and the cheapest within one standard error of it.

    That is the smaller of two: the error of the best's mean, and that of the paired differences.
    Repeats reuse the same samples, so they shrink neither.
    """
    best = min(scores, key=lambda score: score.error)

    def allowance(score: Score) -> float:
        paired = float(np.std(np.subtract(score.errors, best.errors), ddof=1))
        return min(best.spread, paired) / math.sqrt(FOLDS)

    close = [score for score in scores if score.error <= best.error + allowance(score)]
    return best, min(close, key=lambda score: (score.flops, score.error))
