"""From CSV records to a table. Titles, footers and totals are left out, each with a note."""

import math
import re
from collections.abc import Sequence
from itertools import islice, pairwise, starmap, takewhile
from pathlib import Path

from kanext.data.tabular.header import SAMPLE_SIZE, has_only_names, is_header
from kanext.data.tabular.numbers import parse_numbers
from kanext.data.tabular.options import TableOptions
from kanext.data.tabular.records import Record, get_modal_width, read_records
from kanext.data.tabular.syntax import NUMBER_PATTERNS, is_number, parse_number
from kanext.data.tabular.table import Column, Table, normalize_name
from kanext.errors import UserError

_MIN_RECORDS = 3
_MAX_COMMENT_RECORDS = 200  # above the table, and again below it
_COMMENT = re.compile(r"^#|^```|[^\W\d]{3}")
_SUMMARY_LABELS = ("total", "totals", "grand total", "sum", "average", "mean")
_TOTAL_CHECK_COLUMNS = 9


def read_table(path: Path, options: TableOptions) -> Table:
    records, delimiter = read_records(path, options)
    if len(records) < _MIN_RECORDS:
        raise UserError(f"the file needs {_MIN_RECORDS} non-empty rows or more, got {len(records)}")
    width = get_modal_width(records)
    if not options.delimiter and len(records[0].cells) == 1 < width:
        rows = (delimiter.join(record.cells) for record in records[1:])
        if delimiter == "," and all(map(is_number, rows)):
            raise UserError(
                f"the file may have {width} columns, or one with commas in its numbers; "
                f"set {options.format_option('delimiter')} to ',' or, for one column, to ';'"
            )
    notes: list[str] = []
    _remove_footer(records, width, notes)
    _normalize_trailing_delimiters(records, width)
    width = get_modal_width(records)
    if options.header_line is None:
        _remove_title(records, width, notes)
    names = _pop_header(records, width, options, notes)
    if irregular := [record for record in records if len(record.cells) != width]:
        counts = ", ".join(f"line {row.first_line} has {len(row.cells)}" for row in irregular[:5])
        raise UserError(f"most rows have {width} cells with delimiter {delimiter!r}, but {counts}")
    repeated_lines = [record.first_line for record in records if record.cells == names]
    if repeated_lines and not all(map(is_number, filter(None, names))):  # data can equal "1,2"
        notes.append(f"repeated headers are left out, the first on line {repeated_lines[0]}")
        records = [record for record in records if record.cells != names]
    if len(records) < _MIN_RECORDS - 1:
        raise UserError(
            f"the file needs {_MIN_RECORDS - 1} rows of data or more, got {len(records)}"
        )
    _remove_labelled_summaries(records, notes)
    if _is_outlier(records[-1], records[:-1][:SAMPLE_SIZE]) and _is_total(
        records[-1], _build_table(names, records[:-1], delimiter, options, [])
    ):
        notes.append(f"line {records.pop().first_line} is left out as a row of totals")
    if width == 1:  # only here can an empty line be a missing value
        gaps = [a.last_line + 1 for a, b in pairwise(records) if not _are_adjacent(a, b)]
        if gaps and len(gaps) < len(records) - 1:
            raise UserError(f"line {gaps[0]} is empty, which in a single column is a missing value")
    return _build_table(names, records, delimiter, options, notes)


def _build_table(
    names: list[str], records: list[Record], delimiter: str, options: TableOptions, notes: list[str]
) -> Table:
    line_numbers = [record.first_line for record in records]
    columns = zip(names, zip(*(record.cells for record in records), strict=True), strict=True)
    non_empty = [Column(name, cells, line_numbers) for name, cells in columns if name or any(cells)]
    return Table(non_empty, delimiter, options, notes)


def _are_adjacent(first: Record, second: Record) -> bool:
    return second.first_line == first.last_line + 1


def _has_single_cell(record: Record, width: int) -> bool:
    return width > 1 and not any(record.cells[1:])


def _remove_footer(records: list[Record], width: int, notes: list[str]) -> None:
    for _ in range(min(_MAX_COMMENT_RECORDS, len(records) - _MIN_RECORDS)):
        *body, last = records[-SAMPLE_SIZE:]
        irregular = list(
            takewhile(lambda row: len(row.cells) != width, reversed(records[-SAMPLE_SIZE:]))
        )
        block = records[-max(len(irregular), 1) - 1 :]  # with the record above it
        is_detached = not all(starmap(_are_adjacent, pairwise(block)))
        if is_detached and len(last.cells) == width:
            is_detached = _are_adjacent(*body[-2:]) and is_header(last, body[1:]) is not False
        if not _COMMENT.search(last.cells[0]) or not (is_detached or _has_single_cell(last, width)):
            return
        notes.append(f"line {last.first_line} is left out as a footer: {last.cells[0][:60]!r}")
        records.pop()


def _normalize_trailing_delimiters(records: list[Record], width: int) -> None:
    """Remove the empty cells to the right of the last column that has a name or a value."""
    regular = [record.cells for record in records if len(record.cells) == width]
    while regular and not any(cells[width - 1] for cells in regular):
        width -= 1
    for record in records:
        if len(record.cells) > width and not any(record.cells[width:]):
            del record.cells[width:]


def _remove_title(records: list[Record], width: int, notes: list[str]) -> None:
    """Remove the text above the table, but never the only row that could be its header."""
    candidates = records[: min(_MAX_COMMENT_RECORDS, len(records) - _MIN_RECORDS) + 1]
    title_count = 0
    for index, (record, following) in enumerate(pairwise(candidates)):
        if not _COMMENT.search(record.cells[0]):
            break
        is_detached = not _are_adjacent(record, following) or record.cells[0].startswith("#")
        is_irregular = len(record.cells) != width
        body = records[index + 2 : index + 2 + SAMPLE_SIZE]
        if (
            _has_single_cell(record, width)
            or (is_irregular and is_detached)
            or (is_irregular and len(following.cells) == width and is_header(following, body))
            or (is_detached and has_only_names(following, body))
        ):
            title_count = index + 1
        elif not is_irregular:
            break
    for record in records[:title_count]:
        notes.append(f"line {record.first_line} is left out as a title: {record.cells[0][:60]!r}")
    del records[:title_count]


def _pop_header(
    records: list[Record], width: int, options: TableOptions, notes: list[str]
) -> list[str]:
    """Return the column names, and remove their record if there is one."""
    first, option = records[0], options.format_option("header_line")
    if options.header_line and first.first_line != options.header_line:
        raise UserError(f"{option} is {options.header_line}, but that line is empty")
    body = [r for r in records[:SAMPLE_SIZE] if len(r.cells) == width and r.cells != first.cells]
    has_row_names = (  # R writes no cell above its row numbers
        len(first.cells) == width - 1 > 0
        and [record.cells[0] for record in body] == [str(n + 1) for n in range(len(body))]
        and not any(map(is_number, first.cells))
    )
    if has_row_names:
        first.cells.insert(0, "")
    if len(first.cells) != width:
        raise UserError(
            f"line {first.first_line} has {len(first.cells)} cells, but most rows have {width}; "
            f"if it is not the header, set {option}"
        )
    if options.header_line is not None:
        has_header: bool | None = options.header_line > 0
    else:
        has_header = _has_requested_name(first.cells, options) or is_header(first, body or records)
    if has_header is None:
        raise UserError(
            f"line {first.first_line} may hold column names or data; set {option} to "
            f"{first.first_line}, or to 0 if the file has no header"
        )
    if not has_header:
        notes.append(f"line {first.first_line} holds data, so the columns are named 1 to {width}")
        return [str(number) for number in range(1, width + 1)]
    if body and options.header_line is None and _is_second_header(first, body):
        raise UserError(
            f"line {body[0].first_line} is unlike the rows below it, as a second header or a row "
            f"of units is; delete it, or set {option} to the line of the column names"
        )
    return records.pop(0).cells


def _is_second_header(header: Record, body: Sequence[Record]) -> bool:
    """After an empty line less evidence suffices, because `header` may then be a title."""
    if has_only_names(body[0], body[1:]):
        return True
    return not _are_adjacent(header, body[0]) and is_header(body[0], body[1:]) is None


def _has_requested_name(cells: Sequence[str], options: TableOptions) -> bool:
    requested = filter(None, [options.target, options.group, *options.ignore, *options.include])
    names = {normalize_name(name) for name in requested if not is_number(name)}
    return not names.isdisjoint(map(normalize_name, cells))


def _remove_labelled_summaries(records: list[Record], notes: list[str]) -> None:
    while len(records) >= _MIN_RECORDS:
        index, label = next((index, cell) for index, cell in enumerate(records[-1].cells) if cell)
        if label.casefold().rstrip(":") not in _SUMMARY_LABELS:
            return
        if any(record.cells[index].casefold() == label.casefold() for record in records[:-1]):
            return  # a category, such as the rating "Average"
        notes.append(f"line {records.pop().first_line} is left out as a summary: {label!r}")


def _is_outlier(last: Record, body: Sequence[Record]) -> bool:
    """Return True if a number of `last` is far above its column, as a sum is."""

    def get_magnitudes(cell: str) -> list[float]:
        marks = (mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(cell))
        return [abs(parse_number(cell, mark)) for mark in marks] or [0]

    indices = (index for index, cell in enumerate(last.cells) if is_number(cell))
    return any(
        max(get_magnitudes(last.cells[index]))
        > 3 * max(min(get_magnitudes(record.cells[index])) for record in body)
        for index in islice(indices, _TOTAL_CHECK_COLUMNS)
    )


def _is_total(last: Record, body: Table) -> bool:
    """Return True if `last` holds the sums of most numeric columns, whatever its label."""
    if len(body.columns) != len(last.cells):
        return False
    pairs = zip(body.columns, last.cells, strict=True)
    numeric = ((column, cell) for column, cell in pairs if is_number(cell) and column.is_numeric)
    matches = []
    for column, cell in islice(numeric, _TOTAL_CHECK_COLUMNS):
        extended = Column(column.name, [*column.cells, cell], [*column.line_numbers, 0])
        try:
            values = parse_numbers(extended, body)
        except UserError:  # reported later, unless the column is ignored
            continue
        matches.append(math.isclose(values[:-1].sum(), values[-1], rel_tol=1e-3))
    return 2 * sum(matches) > len(matches)
