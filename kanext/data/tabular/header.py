"""Whether a record holds column names or data."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kanext.data.tabular.records import Record
from kanext.data.tabular.syntax import are_numeric, is_missing, is_number, parse_number

SAMPLE_SIZE = 1000
_DIGITS = re.compile(r"\d+")
_SORTED_HEADER_WIDTH = 6  # a random row of this width is sorted once in 360


class _Evidence(NamedTuple):
    """How a record's cells compare with the columns of a table."""

    name_count: int  # cells unlike their column
    data_count: int  # cells like their column, other than plain numbers
    numbers: list[str]  # the plain numbers, which may be names too
    numeric_columns: list[list[float]]  # the column of each of `numbers`


def is_header(record: Record, body: Sequence[Record]) -> bool | None:
    """Return whether `record` names the columns of `body`, or None if the evidence conflicts."""
    name_count, data_count, numbers, numeric_columns = _collect_evidence(record, body)
    if not _are_numeric_names(numbers, numeric_columns):
        data_count += len(numbers)
    elif not name_count and not data_count:
        return None
    if name_count > data_count or not data_count:
        return True
    return None if name_count else False


def has_only_names(record: Record, body: Sequence[Record]) -> bool:
    """Return True if `record` has cells unlike the columns of `body`, and none like them."""
    evidence = _collect_evidence(record, body)
    return evidence.name_count > 0 and not evidence.data_count and not evidence.numbers


def _collect_evidence(record: Record, body: Sequence[Record]) -> _Evidence:
    name_count = data_count = 0
    numbers, numeric_columns = [], []
    columns = zip(*(row.cells for row in body[:SAMPLE_SIZE]), strict=False)
    for cell, column in zip(record.cells, columns, strict=False):
        if is_missing(cell):
            continue
        if not are_numeric(column):
            # Without their digits, dates and codes repeat as categories do.
            templates = {_get_template(value) for value in set(column)}
            if _get_template(cell) in templates:
                data_count += 1
            elif 2 * len(templates) <= len(column):
                name_count += 1
        elif not are_numeric([cell]):
            name_count += 1
        elif is_number(cell) and (values := [parse_number(v) for v in column if is_number(v)]):
            numbers.append(cell)
            numeric_columns.append(values)
        else:
            data_count += 1
    return _Evidence(name_count, data_count, numbers, numeric_columns)


def _get_template(cell: str) -> str:
    return _DIGITS.sub("0", cell.casefold())


@np.errstate(all="ignore")  # overflowing cells are reported when their column is parsed
def _are_numeric_names(cells: list[str], columns: list[list[float]]) -> bool:
    """Return True for numbers unlike the data: wavelengths, years, or pandas' 0, 1, 2."""
    numbers = [parse_number(cell) for cell in cells]
    if (
        cells
        and all(map(str.isdigit, cells))
        and all(np.mean(np.mod(c, 1) > 0) > 0.8 for c in columns)
    ):
        return True
    outlier_count = sum(
        not 2 * min(column) - max(column) <= number <= 2 * max(column) - min(column)
        for number, column in zip(numbers, columns, strict=True)
    )
    if 2 * outlier_count > len(numbers):
        return True

    def is_progression(row: list[float]) -> bool:
        steps = np.diff(row)
        if len(row) >= _SORTED_HEADER_WIDTH:
            return bool((steps > 0).all() or (steps < 0).all())
        return len(row) > 1 and bool((steps == 1).all())

    return is_progression(numbers) and not is_progression([column[0] for column in columns])
