"""results.csv, which is computed from the cells' files and so can always be written again."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from filelock import FileLock, Timeout

from kanext import atomic
from kanext.errors import UserError
from kanext.study import record
from kanext.study.intervals import compute_interval
from kanext.study.record import RECORD, Cell, NewerFormatError, Record, Trial
from kanext.study.store import CellStore, Score, set_aside

RESULTS = "results.csv"


@dataclass(frozen=True)
class Row:
    """A line of results.csv; the fields are its columns."""

    dataset: str
    model: str
    training: str
    seed: int
    attack: str
    eps: float | None
    n: int
    accuracy: float
    sar: float | None
    doc: float | None
    sar_correct: float | None
    clean_accuracy: float
    settings: str
    accuracy_low: float
    accuracy_high: float
    warnings: str


def summarise(cell: Cell, trial: Trial, score: Score) -> Row:
    outcome, attacked = score.outcome(trial.eps), not trial.is_proof
    low, high = compute_interval(outcome, score.tensors["groups"], "accuracy")
    return Row(
        cell.dataset,
        cell.model,
        cell.training,
        cell.seed,
        attack=trial.attack,
        eps=trial.eps,
        n=outcome.n,
        accuracy=outcome.accuracy,
        sar=outcome.sar if attacked else None,
        doc=outcome.doc if attacked else None,
        sar_correct=outcome.sar_correct if attacked else None,
        clean_accuracy=outcome.clean_accuracy,
        settings=trial.settings,
        accuracy_low=low,
        accuracy_high=high,
        warnings=" ".join(score.warnings),
    )


class Results:
    """The rows that `folder` holds for the cells of `index`, in the study's order."""

    def __init__(self, folder: Path, index: Record) -> None:
        self.folder, self.index, self.path = folder, index, folder / RESULTS
        self._rows = [self._read(cell) for cell in index.cells]
        self._lines = [_format_csv(map(astuple, rows)) for rows in self._rows]

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self._rows for row in rows]

    def start(self) -> Path | None:
        """Write run.json and results.csv. Returns where earlier ones went, if they had to."""
        outdated = [] if self._continues() else [self.path, self._record]
        moved = set_aside(self.folder, outdated, copy=True)
        # json escapes the surrogates of file names that are not UTF-8; pydantic rejects them.
        text = json.dumps(self.index.model_dump(), indent=1, ensure_ascii=False) + "\n"
        atomic.write(self._record, text.encode(errors="backslashreplace"))
        atomic.write(self.path, self._csv())
        return moved

    def update(self, changed: Cell) -> None:
        for number, cell in enumerate(self.index.cells):
            if cell.key == changed.key:  # two labels may stand for one model
                self._rows[number] = self._read(cell)
                self._lines[number] = _format_csv(map(astuple, self._rows[number]))
        atomic.write(self.path, self._csv())

    @property
    def _record(self) -> Path:
        return self.folder / RECORD

    def _continues(self) -> bool:
        """Whether the folder holds this same study, and no line that would be lost."""
        try:
            same = record.read(self.folder).cells == self.index.cells
        except NewerFormatError:
            raise
        except UserError:
            return False
        earlier = self.path.read_bytes() if self.path.exists() else b""
        return same and set(earlier.splitlines()) <= set(self._csv().splitlines())

    def _read(self, cell: Cell) -> list[Row]:
        store = CellStore(self.folder, cell)
        return [summarise(cell, t, score) for t in cell.trials if (score := store.score(t))]

    def _csv(self) -> bytes:
        return b"".join([_format_csv([[field.name for field in fields(Row)]]), *self._lines])


def _format_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the only run in `folder`. The system frees the lock of a run that is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another run is using {folder}; wait, or choose another --out") from None
    try:
        for name in (RESULTS, RECORD):
            for leftover in folder.glob(f"{name}.*.partial"):
                leftover.unlink()
        yield
    finally:
        lock.release()
