"""All that a study's folder holds, with the seeds of each model side by side."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kanext.errors import UserError, unknown
from kanext.metrics import Outcome
from kanext.study import record
from kanext.study.record import Trial
from kanext.study.store import CellStore, Score
from kanext.study.table import distinctive, trial_labels


def grouped[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Series:
    """One model under one trial. `scores` is by seed, and `attack` tells variants apart."""

    dataset: str
    training: str
    model: str
    attack: str
    trial: Trial
    scores: dict[int, Score] = field(default_factory=dict)

    @property
    def budget(self) -> str:
        return trial_labels(self.trial.attack, self.trial.eps)[1]

    @property
    def label(self) -> str:
        return f"{self.attack} {self.budget}".strip()

    @property
    def n(self) -> int:
        return self.outcomes[0].n

    @property
    def outcomes(self) -> list[Outcome]:
        return [score.outcome(self.trial.eps) for score in self.scores.values()]

    @property
    def checks(self) -> list[str]:
        return sorted({check for score in self.scores.values() for check in score.warnings})


class Findings:
    """`histories` holds each seed's training.json, by data set, training and model."""

    def __init__(self, folder: Path) -> None:
        self.record = record.read(folder)
        self.name = folder.resolve().name
        cells = self.record.cells
        self.models = list(dict.fromkeys(cell.model for cell in cells))
        self.seeds = len({cell.seed for cell in cells})
        self.against = {cell.model: cell.against for cell in cells}
        self.histories: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
        self.unfinished: list[tuple[str, str]] = []
        names = _attack_names({trial for cell in cells for trial in cell.trials})
        series: dict[tuple[str, str, str, Trial], Series] = {}
        for cell in cells:
            store, place = CellStore(folder, cell), (cell.dataset, cell.training, cell.model)
            if history := store.history():
                self.histories[place].append(history)
            if missing := store.missing():
                state = f"{len(missing)} of {len(cell.trials)} rows have not run yet"
                self.unfinished.append((cell.title, store.failure() or state))
            for trial in cell.trials:
                each = series.setdefault((*place, trial), Series(*place, names[trial], trial))
                if score := store.score(trial):
                    each.scores[cell.seed] = score
        by_trial = grouped(series.values(), lambda s: (s.dataset, s.training, s.trial))
        self.series = [each for group in by_trial.values() for each in group if each.scores]
        if not self.series:
            raise UserError(f"{folder} holds no results yet")

    @property
    def settings(self) -> str:
        items = self.record.study.items()
        return "\n".join(f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in items)

    def checks(self) -> dict[str, str]:
        """One message for each self-check that failed anywhere."""
        scores = (score for each in self.series for score in each.scores.values())
        return {name: text for score in scores for name, text in score.warnings.items()}

    def blocks(self) -> dict[tuple[str, str], list[Series]]:
        """By data set and training."""
        return grouped(self.series, lambda each: (each.dataset, each.training))

    def check_label(self, label: str | None) -> None:
        labels = {each.label.lower(): None for each in self.series if has_examples(each)}
        if label is not None and label.lower() not in labels:
            raise UserError(f"--show: {unknown('attack', label, labels)}")


def has_examples(series: Series) -> bool:
    return all("changes" in score.tensors for score in series.scores.values())


def _attack_names(trials: set[Trial]) -> dict[Trial, str]:
    """Such as "PGD", or "PGD steps=20" beside a PGD with other steps."""
    names = {}
    for trial in trials:
        kin = [other for other in trials if other.attack == trial.attack]
        words = [trial_labels(trial.attack, None)[0]]
        words += distinctive(trial.attack, trial.settings, [other.settings for other in kin])
        twins = (o for o in kin if (o.settings, o.eps) == (trial.settings, trial.eps))
        if trial.samples and any(twin.samples != trial.samples for twin in twins):
            words.append(f"samples={trial.samples}")
        names[trial] = " ".join(words)
    return names
