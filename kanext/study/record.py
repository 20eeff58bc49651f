"""run.json, the index of a study folder. Every later kanext must read format version 1."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kanext.errors import UserError
from kanext.study.fields import Label

FORMAT_VERSION = 1
RECORD = "run.json"

_Key = Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]  # so it cannot lead out of the folder


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)


class Trial(_Entry):
    """A row of a cell's results. `key` names the file of its samples."""

    attack: _Key
    eps: float | None
    samples: int | None
    settings: Annotated[str, Field(pattern=r"^(\w+=[\w.+-]+ ?)*$")]
    key: _Key

    @property
    def is_proof(self) -> bool:
        """Such a row has an accuracy, and no changed inputs."""
        return self.attack in ("certify", "verify")


class Cell(_Entry):
    """One trained model. `key` names its folder, and `against` the models it is tested against."""

    dataset: Label
    model: Label
    training: Label
    seed: int
    key: _Key
    against: list[Label]
    trials: list[Trial]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.dataset}, {self.training} training, seed {self.seed}"


class Data(_Entry):
    """`splits` holds the counts of `data.groups.overlap`."""

    files: list[str]
    fingerprint: str
    shape: list[int]
    classes: list[str]
    splits: dict[_Key, dict[str, int]]


class Record(_Entry):
    format_version: int = FORMAT_VERSION
    study: dict[str, Any]
    datasets: dict[Label, Data]
    warnings: list[str]
    cells: list[Cell]


class NewerFormatError(UserError):
    """A later kanext wrote the folder."""


def read(folder: Path) -> Record:
    file = folder / RECORD
    if not file.is_file():
        raise UserError(f"{folder} is not a study's folder: it has no {RECORD}")
    try:
        contents = json.loads(file.read_text("utf-8-sig"))
        if (version := contents["format_version"]) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{file} has format version {version}, not {FORMAT_VERSION}; upgrade kanext"
            )
        return Record.model_validate(contents)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UserError(f"{file} is not a study's record: {place}: {first['msg']}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is not a study's record: {error!r}") from error
