"""From a file to CSV records, with the standard library's parser in strict mode."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kanext.data.tabular.options import TableOptions
from kanext.data.tabular.syntax import is_number
from kanext.errors import UserError

MAX_BYTES = 100_000_000
MAX_LINES = 5_000_000
MAX_COLUMNS = 100_000
_DELIMITERS = "\t;|,"
_SAMPLE_SIZE = 200


class Record(NamedTuple):
    """The stripped cells of one non-empty row. A quoted cell may span several lines."""

    first_line: int
    last_line: int
    cells: list[str]


def read_records(path: Path, options: TableOptions) -> tuple[list[Record], str]:
    """Return the file's non-empty records, and its delimiter."""
    lines = _read_lines(path)
    skipped_count = min(max((options.header_line or 0) - 1, 0), len(lines))
    lines[:skipped_count] = [""] * skipped_count
    delimiter = "\t" if options.delimiter == "tab" else options.delimiter
    delimiter = delimiter or _select_delimiter(lines, options)
    records = []
    for record in _parse_lines(lines, delimiter, strict=True):
        if len(record.cells) > MAX_COLUMNS:
            raise UserError(
                f"line {record.first_line} has {len(record.cells):,} cells; "
                f"the limit is {MAX_COLUMNS:,}"
            )
        if record.last_line > record.first_line:
            _check_multiline_record(record, lines, delimiter)
        records.append(record)
    return records, delimiter


def get_modal_width(records: Iterable[Record]) -> int:
    """Return the most frequent number of cells, and the larger of two equally frequent ones."""
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _read_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        content = file.read(min(path.stat().st_size, MAX_BYTES) + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"the file is larger than the limit of {MAX_BYTES // 10**6} MB")
    if content.count(b"\n") + content.count(b"\r") - content.count(b"\r\n") > MAX_LINES:
        raise UserError(f"the file has more than the limit of {MAX_LINES:,} lines")
    lines = []
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        try:
            lines.append(line.decode("utf-8-sig" if number == 1 else "utf-8"))
        except UnicodeDecodeError as error:
            raise _make_encoding_error(number, error.object[error.start]) from None
        if b"\0" in line:  # valid UTF-8, but the mark of UTF-16 and of binary files
            raise _make_encoding_error(number, 0)
    return lines


def _make_encoding_error(line_number: int, byte: int) -> UserError:
    return UserError(
        f"the file is not UTF-8 text: line {line_number} has the byte 0x{byte:02x}; "
        'save it as "CSV UTF-8"'
    )


def _parse_lines(lines: Sequence[str], delimiter: str, *, strict: bool) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    first_line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Record(first_line, reader.line_num, cells)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"the row that starts on line {first_line} has an unclosed quote, text after a closing "
            f"quote, or a cell of more than {csv.field_size_limit():,} characters ({error})"
        ) from None


def _check_multiline_record(record: Record, lines: Sequence[str], delimiter: str) -> None:
    """Refuse the rows that two stray quotes have joined into one cell, which is valid CSV."""
    first, last = (
        [is_number(cell.strip(' \r\n"')) for cell in lines[number - 1].split(delimiter)]
        for number in (record.first_line, record.last_line)
    )
    if first == last and len(first) >= max(len(record.cells), 2):
        raise UserError(
            f"an unclosed quote on line {record.first_line} joins the rows up to line "
            f"{record.last_line} into one; remove it, or close it on its own line"
        )


def _select_delimiter(lines: Sequence[str], options: TableOptions) -> str:
    """Return the one delimiter under which the file is rectangular from its header on.

    `csv.Sniffer` is not used: it takes decimal commas for delimiters, and reports no ambiguity.
    """
    candidates: dict[str, list[Record]] = {}
    for delimiter in _DELIMITERS:
        sample: list[Record] = []
        with suppress(UserError):  # the strict pass reports it, if this delimiter is selected
            sample.extend(islice(_parse_lines(lines, delimiter, strict=False), _SAMPLE_SIZE))
        if len(sample) > 2 and sample[1].first_line > sample[0].last_line + 1:
            del sample[0]  # possibly a title, whose punctuation is no evidence
        width = get_modal_width(record for record in sample if len(record.cells) > 1)
        regular = [record for record in sample if len(record.cells) == width]
        if 2 * len(regular) > len(sample):
            candidates[delimiter] = regular

    def compute_penalty(delimiter: str) -> tuple[bool, int]:
        regular = candidates[delimiter]
        splits_quotes = all(any(cell.count('"') % 2 for cell in row.cells) for row in regular[1:])
        return splits_quotes, regular[0].first_line

    lowest_penalty = min(map(compute_penalty, candidates), default=None)
    tied = [delimiter for delimiter in candidates if compute_penalty(delimiter) == lowest_penalty]
    if len(tied) < 2 or tied[0] == "\t":
        return tied[0] if tied else ","
    cells = (cell for record in candidates[tied[0]][1:] for cell in record.cells)
    if tied[1] == "," and all(is_number(cell) for cell in cells if "," in cell):
        return tied[0]
    raise UserError(
        f"the delimiter may be {tied[0]!r} or {tied[1]!r}; set {options.format_option('delimiter')}"
    )
