"""The files of one cell. Each appears whole, so a file that exists is work that is done."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from filelock import FileLock
from torch import Tensor

from kanext import tensor_files
from kanext.errors import UserError
from kanext.metrics import Outcome
from kanext.study.record import Cell, Trial

_NOTES = "study"  # the metadata's key


class Score(NamedTuple):
    """What one trial did to each sample, and the self-checks that failed."""

    tensors: dict[str, Tensor]
    warnings: dict[str, str]

    def outcome(self, eps: float | None) -> Outcome:
        if (radius := self.tensors.get("radius")) is not None:
            return Outcome(radius >= 0, radius >= (eps or 0), torch.zeros(len(radius)))
        return Outcome(*(self.tensors[k] for k in ("correct_before", "correct_after", "distance")))


class CellStore:
    def __init__(self, root: Path, cell: Cell) -> None:
        if re.search(r"[\udc80-\udcff]", str(root)):  # how Python decodes such bytes
            raise UserError(f"safetensors cannot read from {root}, whose path is not UTF-8")
        self.root, self.cell, self.path = root, cell, root / "cells" / cell.key
        self.weights = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.training = self.path / "training.json"
        self.error = self.path / "error.txt"
        self.log = self.path / "log.txt"

    def file(self, trial: Trial) -> Path:
        return self.path / "scores" / f"{trial.key}.safetensors"

    def missing(self) -> list[Trial]:
        return [trial for trial in self.cell.trials if not self.file(trial).exists()]

    def score(self, trial: Trial) -> Score | None:
        if not (file := self.file(trial)).exists():
            return None
        score = Score(*read_tensors(file))
        # For files without a checksum: zeros or garbage would break the order of the indices.
        if "rows" not in score.tensors or (score.tensors["rows"].diff() <= 0).any():
            raise _create_damage_error(file, "its sample indices are missing or out of order")
        return score

    def history(self) -> dict[str, Any] | None:
        """The contents of training.json, once the model is trained."""
        if not self.training.exists():
            return None
        try:
            return dict(json.loads(self.training.read_text("utf-8")))
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.training} is damaged: {error}") from error

    def failure(self) -> str:
        """The first line of error.txt, or nothing."""
        text = self.error.read_text("utf-8", errors="replace") if self.error.exists() else ""
        return text.partition("\n")[0]

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Work here alone. A worker can outlive the run that started it, so wait for any other."""
        (self.path / "scores").mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            for leftover in [self.error, *self.path.rglob("*.partial")]:
                leftover.unlink(missing_ok=True)
            yield


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
    tensor_files.write(path, tensor_files.copies(tensors), _NOTES, json.dumps(notes))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors, notes = tensor_files.read(path, _NOTES)
        return tensors, {} if notes is None else json.loads(notes)
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise _create_damage_error(path, str(error)) from error


def _create_damage_error(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}); delete it to compute it again")


def set_aside(root: Path, files: Iterable[Path], *, copy: bool = False) -> Path | None:
    """Move those of `files` that exist into a new folder under previous/, and return it.

    `copy` is for files that are about to be replaced, which passes on their permissions.
    """
    earlier = [file for file in files if file.exists()]
    if not earlier:
        return None
    places = (root / "previous" / str(number) for number in count(1))
    place = next(place for place in places if not place.exists())
    for file in earlier:
        target = place / file.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy2 if copy else shutil.move)(file, target)
    return place
