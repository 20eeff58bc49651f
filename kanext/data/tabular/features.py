"""The role of each column, and the feature matrix."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from kanext.data.sets import Array
from kanext.data.tabular.categories import Categories, parse_categories, parse_groups
from kanext.data.tabular.identifiers import (
    check_not_identifier,
    check_not_subject,
    is_row_label,
    is_unnamed,
)
from kanext.data.tabular.numbers import parse_numbers
from kanext.data.tabular.table import Column, Table, format_names
from kanext.errors import UserError

MAX_VALUES = 100_000_000  # rows × features: 800 MB in float64


class Selection(NamedTuple):
    target: Column
    features: list[Column]
    group_ids: Array | None  # (rows,), from the option `group`


def get_unassigned_columns(table: Table) -> list[Column]:
    """Return the columns that neither `ignore` nor `group` names."""
    options = table.options
    names = [*options.ignore, *([] if options.group is None else [options.group])]
    assigned = {table.find_column(name) for name in names}
    return [column for column in table.columns if column not in assigned]


def select_columns(table: Table, reserved: Collection[Column] = ()) -> Selection:
    """Assign the columns to their roles. `reserved` columns have a role of the caller's."""
    options = table.options
    candidates = [column for column in get_unassigned_columns(table) if column not in reserved]
    target = None if options.target is None else table.find_column(options.target)
    included = {table.find_column(name) for name in options.include}
    if conflicts := [c for c in table.columns if c in {target, *included} and c not in candidates]:
        raise UserError(f"the options give column {conflicts[0].name!r} two roles")
    labels = {c for c in candidates if c is not target and is_row_label(c, table)} - included
    if target is None:
        target = _select_default_target(table, candidates, labels)
    if not any(target.cells):
        raise UserError(f"column {target.name!r} is the target, but is empty")
    for column in candidates:
        if column in labels:
            table.notes.append(f"column {column.name!r} is left out as a row label")
    features = [column for column in candidates if column is not target and column not in labels]
    group = None if options.group is None else parse_groups(table.find_column(options.group))
    return Selection(target, features, group)


def _select_default_target(table: Table, candidates: list[Column], labels: set[Column]) -> Column:
    option = table.options.format_option("target")
    remaining = [column for column in candidates if column not in labels]
    if not remaining:
        raise UserError("no column is left as the target")
    if is_unnamed(last := candidates[-1]) and all(last.cells):
        raise UserError(f"the last column has no name; give it one, or set {option}")
    table.notes.append(f"the target is the last column, {remaining[-1].name!r}")
    return table.find_column(remaining[-1].name)  # raises if a feature has the same name


def encode_features(
    table: Table,
    columns: Sequence[Column],
    target: Array,
    *,
    allow_counters: Collection[Column] = (),
) -> Array:
    """Return float64 (rows, features): numbers as they are, and text one-hot encoded."""
    included = {table.find_column(name) for name in table.options.include}
    parsed: list[Array | Categories] = []
    for column in columns:
        if column not in included:
            check_not_identifier(column, table, allow_counter=column in allow_counters)
            if table.options.group is None and column not in allow_counters:
                check_not_subject(column, target, table)
        parsed.append(
            parse_numbers(column, table) if column.is_numeric else _parse_text(column, table)
        )
    row_count = len(table.columns[0].cells)
    widths = [len(part.names) if isinstance(part, Categories) else 1 for part in parsed]
    if row_count * sum(widths) > MAX_VALUES:
        raise UserError(
            f"{row_count:,} rows of {sum(widths):,} features, with one for each category, exceed "
            f"the limit of {MAX_VALUES:,} values; use fewer rows, or leave out columns with "
            f"{table.options.format_option('ignore')}"
        )
    if text_columns := [column for column in columns if not column.is_numeric]:
        table.notes.append(f"each category of {format_names(text_columns)} becomes a feature")
    matrix, offset = np.zeros((row_count, sum(widths))), 0
    for part, width in zip(parsed, widths, strict=True):
        if isinstance(part, Categories):
            matrix[np.arange(row_count), offset + part.codes] = 1
        else:
            matrix[:, offset] = part
        offset += width
    return matrix


def _parse_text(column: Column, table: Table) -> Categories:
    ignore = f"leave it out with {table.options.format_option('ignore')}"
    if not any(column.cells):
        raise UserError(f"column {column.name!r} is empty; {ignore}")
    remedy = f"write it as numbers without units, or {ignore}"
    categories = parse_categories(column, table, remedy)
    if 2 * len(categories.names) > len(column.cells):
        raise column.make_error("has a different text in most rows", [0, 1], remedy)
    return categories
