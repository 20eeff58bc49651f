"""Everything that can fail before any training: the device, the data and the models."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from kanext import data, ops
from kanext.certify.tracing import trace
from kanext.data.groups import copies, overlap
from kanext.errors import UserError
from kanext.study import cells
from kanext.study.dataset_specs import DatasetSpec
from kanext.study.factories import Factory, load_factory
from kanext.study.record import Data, Record
from kanext.study.schema import Study

_MAX_LEAKED_FRACTION = 0.01  # of the test images; moves an accuracy by at most one point


class Places(NamedTuple):
    """Where a study's own modules lie, and where its relative data paths start."""

    code: Path
    data: Path


class AbsentDataError(UserError):
    """Some data sets are not where the study looks for them."""


@dataclass(frozen=True)
class Plan:
    """A study that is ready to run. `datasets` is by name, `factories` by that and model title."""

    study: Study
    places: Places
    datasets: dict[str, data.Dataset]
    factories: dict[tuple[str, str], Factory]
    tasks: list[cells.Task]
    record: Record


def prepare(study: Study, places: Places, *, download: bool = False) -> Plan:
    """Load the data, try the models and name the cells."""
    files = _locate(study, places.data, download)
    datasets, factories, facts, doubts = {}, {}, {}, []
    for spec in study.datasets:
        dataset, facts[spec.name], notes = _load(spec, files[spec.name])
        datasets[spec.name] = dataset
        doubts += [f"data set {spec.name!r}: {note}" for note in notes]
        if study.augment and len(dataset.input_shape) != 3:
            raise UserError(f"augment turns and scales images, but {spec.name!r} is a table")
        for model in study.models:
            try:
                factory = load_factory(model, dataset, places.code)
                if study.needs_proofs:
                    trace(factory.build(0), torch.empty(0, *dataset.input_shape))
            except Exception as error:  # a user's model may raise anything
                names_type = model.is_own and not isinstance(error, UserError)
                cause = f"{type(error).__name__}: {error}" if names_type else error
                raise UserError(f"model {model.title!r} on {spec.name!r}: {cause}") from error
            factories[spec.name, model.title] = factory
    with warnings.catch_warnings(record=True, action="always") as caught:
        for attack in study.attacks:
            attack.build()
    doubts += dict.fromkeys(str(warning.message) for warning in caught)
    fingerprints = {name: fact.fingerprint for name, fact in facts.items()}
    code_hashes = {key: factory.code_hash for key, factory in factories.items()}
    tasks = list(cells.tasks(study, fingerprints, code_hashes))
    record = Record(
        study=study.model_dump(exclude_none=True, exclude={"slurm"}),
        datasets=facts,
        warnings=doubts,
        cells=[task.cell for task in tasks],
    )
    return Plan(study, places, datasets, factories, tasks, record)


def devices(name: str) -> list[torch.device]:
    """What a study's `device` stands for on this machine."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        usable = [torch.device("cuda", n) for n in range(gpus) if not ops.cuda_problem(n)]
        return usable or [torch.device("cpu")]
    device = torch.device(name)
    if device.type == "cpu":
        return [device]
    if (device.index or 0) >= gpus:
        raise UserError(f"the study asks for the device {name!r}, but torch sees {gpus} GPUs")
    indices = range(gpus) if name == "cuda" else [device.index]
    if problem := next(filter(None, map(ops.cuda_problem, indices)), None):
        raise UserError(problem)
    return [torch.device("cuda", index) for index in indices]


def _locate(study: Study, folder: Path, download: bool) -> dict[str, list[Path]]:
    files, absent = {}, []
    for spec in study.datasets:
        try:
            files[spec.name] = spec.locate(folder, download=download)
        except data.DataError as error:
            absent.append(f"data set {spec.name!r}: {error}")
    if absent:
        raise AbsentDataError("\n".join(absent))
    return files


def _load(spec: DatasetSpec, files: list[Path]) -> tuple[data.Dataset, Data, list[str]]:
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            dataset = spec.load(files)
            if spec.name not in data.SOURCES:  # published results use their splits as they are
                dataset = _remove_leaked_images(dataset)
    except data.DataError as error:
        raise UserError(f"data set {spec.name!r}: {error}") from error
    notes, counts = [str(warning.message) for warning in caught], overlap(dataset)
    if copy_count := counts["test"]["copies"]:
        notes.append(f"{copy_count} of {len(dataset.test)} test samples are also training samples")
    if track_count := counts["test"].get("tracks"):
        notes.append(
            f"{track_count} of {len(dataset.test)} test samples share a track with training ones"
        )
    facts = Data(
        files=list(map(str, files)),
        fingerprint=dataset.fingerprint(),
        shape=list(dataset.input_shape),
        classes=list(dataset.classes or map(str, range(dataset.num_classes))),
        splits=counts,
    )
    return dataset, facts, notes


def _remove_leaked_images(dataset: data.Dataset) -> data.Dataset:
    """Remove the copies of test images from the training split, unless there are very few."""
    if len(dataset.input_shape) == 1:  # different samples of a table can have equal features
        return dataset
    train_ids, test_ids = copies(dataset.train, dataset.test)
    leaked_count = int(torch.isin(test_ids, train_ids).sum())
    if leaked_count <= _MAX_LEAKED_FRACTION * len(dataset.test):
        return dataset
    train = dataset.train.take(~torch.isin(train_ids, test_ids))
    problem = f"{leaked_count} of {len(dataset.test)} test images are also training images"
    if len(train.labels.unique()) < len(dataset.train.labels.unique()):
        raise data.DataError(f"{problem}, and without them a class has no training image")
    removed_count = len(dataset.train) - len(train)
    warnings.warn(f"{problem}; removed {removed_count} from the training split", stacklevel=2)
    return replace(dataset, train=train)
