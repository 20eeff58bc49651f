"""A column as categories."""

import re
import unicodedata
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from kanext.data.sets import Array
from kanext.data.tabular.numbers import parse_numbers
from kanext.data.tabular.syntax import is_missing
from kanext.data.tabular.table import Column, Table

MAX_CATEGORIES = 100
_BOOLEANS = ("true", "false", "yes", "no")
_ZERO_FRACTION = re.compile(r"^(-?\d++)[.,]0{1,2}$")  # an integer that was stored as a float
_TWO_LETTER_CODE = re.compile("[A-Z]{2}")


class Categories(NamedTuple):
    codes: Array  # (rows,), indices into `names`
    names: tuple[str, ...]


def parse_categories(column: Column, table: Table, remedy: str) -> Categories:
    """Number the labels in sorted order. `remedy` is the advice if there are too many.

    Labels that differ only in spelling ("Aa" and "aa", "1.1" and "1.10") may or may not be one
    category, so the option `labels` has to decide.
    """
    cells, mode = column.cells, table.options.labels
    if empty := [index for index, cell in enumerate(cells) if not cell]:
        raise column.make_error("has missing values", empty, "fill them in or delete the rows")
    is_numeric = column.is_numeric and (mode != "exact" or bool(column.decimal_marks))
    numbers = parse_numbers(column, table) if is_numeric else None
    first_indices = {cell: index for index, cell in reversed(list(enumerate(cells)))}

    def get_normalized_key(cell: str) -> Hashable:
        return _normalize_label(cell) if numbers is None else numbers[first_indices[cell]]

    def get_exact_key(cell: str) -> Hashable:
        if mode is None and cell.casefold() in _BOOLEANS:
            return cell.casefold()
        cell = unicodedata.normalize("NFC", cell)
        return _ZERO_FRACTION.sub(r"\1", cell) if mode is None and is_numeric else cell

    spellings = sorted(first_indices, key=first_indices.__getitem__)
    name_of = _map_to_first(spellings, get_exact_key if mode == "exact" else get_normalized_key)
    names = set(name_of.values())
    if len(names) > MAX_CATEGORIES:
        raise column.make_error(
            f"has {len(names):,} distinct values, and the limit for categories is {MAX_CATEGORIES}",
            [0, 1],
            remedy,
        )
    if mode is None:
        for spelling, name in name_of.items():
            if get_exact_key(spelling) != get_exact_key(name):
                raise column.make_error(
                    "has labels that differ only in spelling",
                    [first_indices[name], first_indices[spelling]],
                    f"set {table.options.format_option('labels')} to 'exact' if they are different "
                    "categories, or to 'normalized' if they are one",
                )

    def get_sort_key(name: str) -> tuple[float, str, str]:
        number = 0 if numbers is None else numbers[first_indices[name]]
        return number, unicodedata.normalize("NFC", name).casefold(), name

    sorted_names = sorted(names, key=get_sort_key)
    code_of = {name: code for code, name in enumerate(sorted_names)}
    codes = np.array([code_of[name_of[cell]] for cell in cells], np.int64)
    return Categories(codes, tuple(unicodedata.normalize("NFC", name) for name in sorted_names))


def parse_classes(column: Column, table: Table, remedy: str) -> Categories:
    """Parse a target column, where a marker such as "NA" usually means an unlabelled row."""
    classes = parse_categories(column, table, remedy)
    are_codes = all(map(_TWO_LETTER_CODE.fullmatch, classes.names))  # EU, NA, SA
    if table.options.labels != "exact" and not are_codes:
        option = table.options.format_option("labels")
        if missing := [index for index, cell in enumerate(column.cells) if is_missing(cell)]:
            raise column.make_error(
                "has missing values",
                missing,
                f"delete the rows or, if that is a class, set {option} to 'exact'",
            )
    return classes


def parse_groups(column: Column) -> Array:
    """Number the values of a group column. Spellings merge, because that cannot leak."""
    name_of = _map_to_first(list(dict.fromkeys(column.cells)), _normalize_label)
    code_of = {name: code for code, name in enumerate(sorted(set(name_of.values())))}
    return np.array([code_of[name_of[cell]] for cell in column.cells], np.int64)


def _map_to_first(spellings: list[str], get_key: Callable[[str], Hashable]) -> dict[str, str]:
    """Map each spelling to the first one that has the same key."""
    first: dict[Hashable, str] = {}
    return {spelling: first.setdefault(get_key(spelling), spelling) for spelling in spellings}


def _normalize_label(label: str) -> str:
    words = unicodedata.normalize("NFKC", label).casefold().split()
    visible = "".join(filter(str.isprintable, " ".join(words)))
    return _ZERO_FRACTION.sub(r"\1", visible.removesuffix("."))
