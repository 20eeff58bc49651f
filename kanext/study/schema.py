"""The keys of a study file, their defaults and their allowed values."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from kanext.errors import unknown
from kanext.study.attack_specs import AnyAttack, CertifySpec
from kanext.study.dataset_specs import DatasetSpec
from kanext.study.fields import Several, Table, distinct
from kanext.study.model_specs import ModelSpec
from kanext.study.training_specs import AnyTraining, AugmentSpec, SmoothingSpec, StandardSpec
from kanext.training import LR

_MAX_CELL_COUNT, _MAX_ROW_COUNT = 100_000, 1_000_000
_Word = Annotated[str, Field(pattern=r"^[\w.,:&|@+-]+$")]  # it goes into a batch script


class SlurmSpec(Table):
    """What each cell asks of the cluster. "local" runs the jobs on this machine, as a test."""

    cluster: Literal["slurm", "local"] = "slurm"
    partition: _Word | None = None
    account: _Word | None = None
    qos: _Word | None = None
    constraint: _Word | None = None
    minutes: PositiveInt = 240
    cpus: PositiveInt = 4
    gpus: Annotated[int, Field(ge=0, le=1)] | None = None  # by default 1, unless on the CPU
    memory_gb: PositiveInt = 16
    at_once: PositiveInt = 32


class Study(Table):
    """Data sets x models x trainings x seeds, each under every attack."""

    models: Several[ModelSpec]
    datasets: Several[DatasetSpec]
    trainings: Several[AnyTraining] = Field(default=[StandardSpec(name="standard")])
    augment: AugmentSpec | None = None
    epochs: PositiveInt = 10
    batch_size: PositiveInt | None = None  # by default the paper's, for each model
    lr: PositiveFloat = LR
    # The seeds of torch's CPU generator have 32 bits.
    seeds: Several[Annotated[int, Field(ge=0, lt=2**32)]] = Field(default=[0])
    attacks: list[AnyAttack] = Field(default=[])
    device: str = "auto"
    slurm: SlurmSpec = SlurmSpec()

    @field_validator("models")
    @classmethod
    def _distinct_titles(cls, models: list[ModelSpec]) -> list[ModelSpec]:
        titles = distinct([model.title for model in models])
        for model in models:
            if model.against == model.title or model.against not in (None, *titles):
                others = [title for title in titles if title != model.title]
                raise ValueError(f"against: {unknown('other model', model.against, others)}")
        return models

    @field_validator("datasets")
    @classmethod
    def _distinct_names(cls, datasets: list[DatasetSpec]) -> list[DatasetSpec]:
        distinct([dataset.name for dataset in datasets])
        return datasets

    @field_validator("augment", mode="before")
    @classmethod
    def _from_switch(cls, value: object) -> object:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _certifiable(self) -> Self:
        smoothed = any(isinstance(spec, SmoothingSpec) for spec in self.trainings)
        if not smoothed and any(isinstance(spec, CertifySpec) for spec in self.attacks):
            raise ValueError('"certify" needs "smoothing" among the trainings')
        plain = any(not isinstance(spec, SmoothingSpec) for spec in self.trainings)
        if not plain and any(spec.name == "verify" for spec in self.attacks):
            raise ValueError('"verify" does not cover smoothed models; "certify" does')
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        cell_count = len(self.datasets) * len(self.models) * len(self.trainings) * len(self.seeds)
        row_count = cell_count * (1 + sum(len(attack.budgets()) for attack in self.attacks))
        if cell_count > _MAX_CELL_COUNT or row_count > _MAX_ROW_COUNT:
            raise ValueError(
                f"the study has {cell_count:,} cells and up to {row_count:,} rows; "
                f"the limits are {_MAX_CELL_COUNT:,} cells and {_MAX_ROW_COUNT:,} rows"
            )
        return self

    @property
    def needs_proofs(self) -> bool:
        specs = (*self.trainings, *self.attacks)
        return any(spec.name in ("certified", "verify") for spec in specs)

    @field_validator("seeds", mode="before")
    @classmethod
    def _not_a_count(cls, seeds: object) -> object:
        if type(seeds) is int:
            raise ValueError(f"write a list: [{seeds}] is that one seed, [0, 1, 2] is three seeds")
        return seeds

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(unknown("device", device, ["auto", "cpu", "cuda", "cuda:0"]))
        return device
