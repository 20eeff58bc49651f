"""A study's cells. Files are named by a hash of all that went into them, so none goes stale."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from kanext.study.attack_specs import AttackSpec, CertifySpec
from kanext.study.dataset_specs import DatasetSpec
from kanext.study.model_specs import ModelSpec
from kanext.study.record import Cell, Trial
from kanext.study.schema import Study
from kanext.study.training_specs import SmoothingSpec, TrainingSpec

# Count up when the same settings come to mean other weights, or other scores.
_TRAINING_REVISION = 1
_SCORING_REVISIONS = {"suite": 2}  # by attack; 1 for the others


@dataclass(frozen=True)
class Task:
    """A cell, and how to compute it. `recipe` holds all that its weights depend on."""

    cell: Cell
    dataset: DatasetSpec
    model: ModelSpec
    training: TrainingSpec
    recipe: dict[str, Any]
    attacks: list[tuple[AttackSpec, list[Trial]]]


def tasks(
    study: Study, fingerprints: dict[str, str], code_hashes: dict[tuple[str, str], str]
) -> Iterator[Task]:
    """`fingerprints` is by data set name, and `code_hashes` by data set name and model title."""
    attacks_by_training = {id(spec): _list_attacks(study, spec) for spec in study.trainings}
    axes = product(study.datasets, study.trainings, study.seeds, study.models)
    for dataset, training, seed, model in axes:
        defaults, code_hash = model.training_defaults(), code_hashes[dataset.name, model.title]
        recipe = {
            "revision": _TRAINING_REVISION,
            "data": fingerprints[dataset.name],
            "model": {"name": model.name, "options": model.arguments(), "code": code_hash},
            "training": training.dump_key_fields(exclude=training.scoring()),
            "augment": study.augment.dump_key_fields() if study.augment else None,
            "epochs": dataset.epochs or study.epochs,
            "batch_size": study.batch_size or defaults["batch_size"],
            "lr": study.lr,
            "weight_decay": defaults["weight_decay"],
            "seed": seed,
        }
        attacks = attacks_by_training[id(training)]
        cell = Cell(
            dataset=dataset.name,
            model=model.title,
            training=training.label(study.trainings),
            seed=seed,
            key=_key(model.name, recipe),
            against=model.rivals(study.models),
            trials=[trial for _, trials in attacks for trial in trials],
        )
        yield Task(cell, dataset, model, training, recipe, attacks)


def _list_attacks(study: Study, training: TrainingSpec) -> list[tuple[AttackSpec, list[Trial]]]:
    return [
        (part, [_trial(part, eps, training) for eps in part.budgets()])
        for spec in (AttackSpec(name="none"), *study.attacks)
        if _applies(spec, training)
        for part in spec.parts()
    ]


def _applies(spec: AttackSpec, training: TrainingSpec) -> bool:
    """Smoothed models have one kind of certificate, and all others the other."""
    return spec.name != ("verify" if isinstance(training, SmoothingSpec) else "certify")


def _trial(spec: AttackSpec, eps: float | None, training: TrainingSpec) -> Trial:
    if isinstance(spec, CertifySpec):  # one set of radii answers every eps
        inputs = spec.dump_key_fields(exclude={"eps"})
    else:
        inputs = spec.dump_key_fields() | training.scoring() | {"row": eps}
    settings = {key: value for key, value in spec.settings().items() if key in inputs}
    return Trial(
        attack=spec.name,
        eps=eps,
        samples=spec.samples,
        settings=" ".join(f"{key}={value}" for key, value in settings.items()),
        key=_key(spec.name, inputs | {"revision": _SCORING_REVISIONS.get(spec.name, 1)}),
    )


def _key(name: str, inputs: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    return f"{re.sub('[^a-z0-9]+', '-', name.lower())[:40]}-{digest[:16]}"
