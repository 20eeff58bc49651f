"""Columns that identify a row or its subject. As features they reveal the target."""

import re
from itertools import groupby

import numpy as np

from kanext.data.sets import Array
from kanext.data.tabular.numbers import parse_numbers
from kanext.data.tabular.table import Column, Table
from kanext.errors import UserError

_UNNAMED = re.compile(r"(unnamed: 0(\.\d+)?|\.\.\.1)?", re.IGNORECASE)  # from pandas and readr
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#|[^\W_]+")
_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|uid|uuid|guid|identifier)|id .*|index|idx|#|row ?(id|names?|num|number|no)"
    r"|(sample|user|patient|customer|subject|record|case|obs)id"
)
_SUBJECT_NAME = re.compile(
    r"(subj|subject|patient|participant|speaker)( ?(no|nr|num|number|code|key|#))?"
)
_SERIAL_NAME = re.compile(
    r"(.* )?(no|nr|num|number|code|key|serial|#|accession|mrn|seqn?)|case|record|sample"
    r"|(?!.*(paid|bid|acid|lipid|fluid|liquid|solid)$)\w+id"
)
_INTEGER = re.compile(r"-?\d++([.,]0{1,2})?")
_MIN_COUNTER_LENGTH = 20
_MIN_DISTINCT_FRACTION = 0.9  # a few identifiers may repeat
_MIN_EXPECTED_COLLISIONS = 8  # a measurement then has no collision with probability below e**-8
_MIN_SUBJECT_COUNT = 20


def is_unnamed(column: Column) -> bool:
    return bool(_UNNAMED.fullmatch(column.name))


def is_row_label(column: Column, table: Table) -> bool:
    """Return True if the column has no name, or is named as an identifier and is unique."""
    return is_unnamed(column) or (
        _has_name(column, _IDENTIFIER_NAME) and len(set(column.cells)) == table.distinct_row_count
    )


def check_not_identifier(column: Column, table: Table, *, allow_counter: bool) -> None:
    """Raise `UserError` if the column may be either an identifier or a feature."""
    distinct_count = len(set(column.cells))
    if distinct_count > 1 and (
        _has_name(column, _IDENTIFIER_NAME) or _has_name(column, _SUBJECT_NAME)
    ):
        problem = "is named as an identifier, which would reveal the target"
        raise _make_identifier_error(column, table, problem, repeats=True)
    if allow_counter or distinct_count < _MIN_COUNTER_LENGTH or not _has_integers(column):
        return
    if distinct_count >= _MIN_DISTINCT_FRACTION * table.distinct_row_count and (
        _has_name(column, _SERIAL_NAME) or _is_counter(column, table)
    ):
        problem = "may number the rows, which would reveal the target"
        raise _make_identifier_error(column, table, problem, repeats=False)


def check_not_subject(column: Column, target: Array, table: Table) -> None:
    """Raise `UserError` if the column, under any name, has many labels that fix the target."""
    cells = column.cells
    distinct_count = len(set(cells))
    if not _MIN_SUBJECT_COUNT <= distinct_count <= len(cells) // 2:
        return
    if column.is_numeric:  # a measurement can fix the target too, but its rows are not adjacent
        run_count = sum(1 for _ in groupby(cells))
        if run_count > distinct_count or not _has_integers(column):
            return
    pair_count = len(set(zip(cells, target.tolist(), strict=True)))
    if pair_count == distinct_count <= table.distinct_row_count // 2:
        problem = f"may identify subjects, because each of its {pair_count:,} values has one target"
        raise _make_identifier_error(column, table, problem, repeats=True)


def _make_identifier_error(
    column: Column, table: Table, problem: str, *, repeats: bool
) -> UserError:
    group, ignore, include = map(table.options.format_option, ("group", "ignore", "include"))
    remedy = f"leave it out with {ignore}, or make it a feature with {include}"
    if repeats:
        remedy = f"keep rows with the same value in one split with {group}, {remedy}"
    return column.make_error(problem, [0, 1], remedy)


def _has_integers(column: Column) -> bool:
    return all(map(_INTEGER.fullmatch, column.cells))


def _has_name(column: Column, pattern: re.Pattern[str]) -> bool:
    """Match the words of the name. Fractions are measurements, as of "ID" for inner diameter."""
    words = " ".join(_WORD.findall(column.name[:200])).casefold()
    return bool(pattern.fullmatch(words)) and (not column.is_numeric or _has_integers(column))


def _is_counter(column: Column, table: Table) -> bool:
    """Return True if the distinct values are sorted, or too dense to be distinct by chance."""
    values = parse_numbers(column, table)
    values = values[np.sort(np.unique(values, return_index=True)[1])]
    steps = np.diff(values)
    expected_collisions = len(values) ** 2 / (2 * (np.ptp(values) + 1))
    collision_count = table.distinct_row_count - len(values)
    is_dense = expected_collisions >= _MIN_EXPECTED_COLLISIONS + 4 * collision_count
    return bool((steps > 0).all() or (steps < 0).all() or is_dense)
