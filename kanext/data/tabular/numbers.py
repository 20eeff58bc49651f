"""A column as numbers."""

import numpy as np

from kanext.data.sets import Array
from kanext.data.tabular.syntax import NUMBER_PATTERNS, is_missing, is_number, parse_number
from kanext.data.tabular.table import Column, Table

MAX_MAGNITUDE = 1e100  # squared errors stay finite in float64


def parse_numbers(column: Column, table: Table) -> Array:
    """Return the column as float64, or raise `UserError` with the lines at fault."""
    cells = column.cells
    if missing := [index for index, cell in enumerate(cells) if is_missing(cell)]:
        raise column.make_error("has missing values", missing, "fill them in or delete the rows")
    decimal = _select_decimal_mark(column, table)
    values = np.fromiter((parse_number(cell, decimal) for cell in cells), np.float64, len(cells))
    if too_large := np.flatnonzero(np.abs(values) > MAX_MAGNITUDE).tolist():
        raise column.make_error(f"has numbers beyond {MAX_MAGNITUDE:g}", too_large)
    return values


def _select_decimal_mark(column: Column, table: Table) -> str:
    cells, marks, decimal = column.cells, column.decimal_marks, table.options.decimal
    if not marks and (invalid := [i for i, cell in enumerate(cells) if not is_number(cell)]):
        raise column.make_error(
            "has cells that are not numbers", invalid, "write them as -1234.5, without units"
        )
    if not marks or (decimal and decimal not in marks):
        mismatches = {
            mark: [index for index, cell in enumerate(cells) if not pattern.fullmatch(cell)]
            for mark, pattern in NUMBER_PATTERNS.items()
        }
        decimal = decimal or min(mismatches, key=lambda mark: len(mismatches[mark]))
        raise column.make_error(
            f"has numbers that contradict the decimal mark {decimal!r}", mismatches[decimal]
        )
    if decimal or len(marks) == 1:
        return decimal or marks[0]

    # Every cell is now an integer, or spelled as 1.234 or 1,234.
    ambiguous = [index for index, cell in enumerate(cells) if "." in cell or "," in cell]
    if not ambiguous:
        return "."
    # Spreadsheets write semicolons where the decimal mark is a comma.
    has_commas = any("," in cells[index] for index in ambiguous)
    if table.decimal_marks == {","}:
        return ","
    if table.decimal_marks == {"."} and not (has_commas and table.delimiter == ";"):
        return "."
    if not table.decimal_marks and not has_commas:
        # A point in every cell is a fixed precision.
        is_comma_separated = table.delimiter == "," and len(table.columns) > 1
        if is_comma_separated or (table.delimiter != ";" and len(ambiguous) == len(cells)):
            return "."
    raise column.make_error(
        "has separators that may mark decimals or thousands",
        ambiguous,
        f"set {table.options.format_option('decimal')} to the decimal mark, '.' or ','",
    )
