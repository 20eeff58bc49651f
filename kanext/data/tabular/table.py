"""A table as named columns of text, with the line number of each row."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from kanext.data.tabular.options import TableOptions
from kanext.data.tabular.syntax import NUMBER_PATTERNS, are_numeric, is_missing
from kanext.errors import UserError

_MAX_LISTED = 5


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: Sequence[str]
    line_numbers: Sequence[int]

    @cached_property
    def is_numeric(self) -> bool:
        if self.decimal_marks:  # the common case, without a second pass over the cells
            return not all(map(is_missing, self.cells))
        return are_numeric(self.cells)

    @cached_property
    def decimal_marks(self) -> list[str]:
        """The decimal marks under which every cell is a number or a missing value."""
        values = set(self.cells)
        return [
            mark
            for mark, pattern in NUMBER_PATTERNS.items()
            if all(pattern.fullmatch(value) or is_missing(value) for value in values)
        ]

    def make_error(self, problem: str, indices: Sequence[int], remedy: str = "") -> UserError:
        """Return an error that quotes the first cells of `indices` with their line numbers."""
        cells = ", ".join(
            f"line {self.line_numbers[index]} ({self.cells[index][:40]!r})"
            for index in indices[:_MAX_LISTED]
        )
        if len(indices) > _MAX_LISTED:
            cells += f" and {len(indices) - _MAX_LISTED} more"
        return UserError(f"column {self.name!r} {problem}: {cells}{remedy and '; '}{remedy}")


@dataclass(eq=False)
class Table:
    """`notes` collects what was decided while reading, for the user."""

    columns: list[Column]
    delimiter: str
    options: TableOptions
    notes: list[str]

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that some column requires."""
        return {c.decimal_marks[0] for c in self.columns if len(c.decimal_marks) == 1}

    @cached_property
    def distinct_row_count(self) -> int:
        return len(set(zip(*(column.cells for column in self.columns), strict=True)))

    def find_column(self, name: str) -> Column:
        """Return the column with exactly this name or, failing that, in another letter case."""
        key = normalize_name(name)
        matches = [column for column in self.columns if column.name == name]
        matches = matches or [c for c in self.columns if normalize_name(c.name) == key]
        if len(matches) > 1:
            raise UserError(f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
        names = {normalize_name(column.name): column.name for column in self.columns}
        if closest := get_close_matches(key, names, n=1, cutoff=0.65):
            raise UserError(f"unknown column {name!r}; did you mean {names[closest[0]]!r}?")
        raise UserError(f"unknown column {name!r}; the columns are {format_names(self.columns)}")


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())


def format_names(columns: Sequence[Column], limit: int = 20) -> str:
    names = ", ".join(repr(column.name[:60]) for column in columns[:limit])
    return names + f" and {len(columns) - limit:,} more" * (len(columns) > limit)
