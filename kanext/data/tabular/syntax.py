"""The spellings of numbers and missing values in a cell."""

import re
from collections.abc import Sequence

MISSING_VALUES = frozenset(["", "na", "n/a", "nan", "null", "?", "#n/a"])
_GROUP_SEPARATORS = " \u00a0\u2009\u202f'’"
_NUMBER_AFFIXES = "%$€£¥()-− \u00a0"
_NUMERIC_DISTINCT_COUNT = 10
_OPEN_INTERVAL = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|(or )?more)|more", re.IGNORECASE)


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    fraction = rf"(?:[{decimal}]\d*+)?"
    ungrouped = rf"(?:\d++{fraction}|[{decimal}]\d++)(?:[eE][-+]?\d++)?"
    in_threes = rf"[1-9]\d{{0,2}}([{thousands}{_GROUP_SEPARATORS}])\d{{3}}(?:\1\d{{3}})*"
    in_lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands == "," else ""  # 12,34,567
    return re.compile(rf"[-+−]?(?:{ungrouped}|(?:{in_threes}{in_lakhs}){fraction})")


# By decimal mark. "1,234" and "1.234" match both.
NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_TRANSLATIONS = {
    ".": str.maketrans("−", "-", "," + _GROUP_SEPARATORS),
    ",": str.maketrans("−,", "-.", "." + _GROUP_SEPARATORS),
}


def is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERNS["."].fullmatch(cell) or NUMBER_PATTERNS[","].fullmatch(cell))


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING_VALUES


def parse_number(cell: str, decimal: str | None = None) -> float:
    """Convert a cell for which `is_number` holds. Without `decimal`, a point is preferred."""
    decimal = decimal or ("." if NUMBER_PATTERNS["."].fullmatch(cell) else ",")
    return float(cell.translate(_TRANSLATIONS[decimal]))


def are_numeric(cells: Sequence[str]) -> bool:
    """Return True if the cells are meant as numbers, although some may be malformed.

    Amounts such as "12.5%" count, because as categories they would lose their order.
    """
    values = {cell for cell in set(cells) if not is_missing(cell)}
    labels = [value for value in values if not value.isdecimal()]
    if (
        labels
        and len(values) <= _NUMERIC_DISTINCT_COUNT
        and all(map(_OPEN_INTERVAL.fullmatch, labels))
    ):
        return False  # the categories 0, 1, 2 and "3+"
    numbers = {value for value in values if is_number(value.strip(_NUMBER_AFFIXES))}
    if len(numbers) >= _NUMERIC_DISTINCT_COUNT and 2 * len(numbers) > len(values):
        return True
    return 2 * sum(cell in numbers for cell in cells) > sum(cell in values for cell in cells)
