"""What is to be predicted from what: the paper's small tasks, or a user's table."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_wine

from kanext.data.sets import Array
from kanext.data.tabular import splitting
from kanext.data.tabular.categories import MAX_CATEGORIES, parse_classes
from kanext.data.tabular.dates import parse_dates
from kanext.data.tabular.features import (
    MAX_VALUES,
    encode_features,
    get_unassigned_columns,
    select_columns,
)
from kanext.data.tabular.numbers import parse_numbers
from kanext.data.tabular.options import TableOptions
from kanext.data.tabular.reader import read_table
from kanext.data.tabular.table import Column, Table, format_names
from kanext.errors import UserError, unknown

BUILT_IN = ("squares", "cubes", "wine")
MIN_SAMPLES, MIN_CLASS_SIZE = 15, 5
MAX_INPUTS = 50_000  # of one sample; the widest MLP then has 3 million parameters
_TIME_NAME = re.compile(r"time|date|year|month|week|day|hour|epoch|period|^ts?$", re.IGNORECASE)


@dataclass
class TabularTask:
    name: str
    kind: str  # "regression", "classification" or "forecast"
    x: Array  # (samples, features), or (samples, series, window) with the target as series 0
    y: Array
    groups: Array  # (samples,); no split separates samples with the same number
    is_chronological: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Options(TableOptions):
    """How a table is read; see `kanext compare --help`."""

    task: str | None = None
    time: str | None = None
    shuffle: bool = False
    window: int = 3

    def format_option(self, name: str) -> str:
        return "--" + name.replace("_", "-")


class _TimeAxis(NamedTuple):
    column: Column
    values: Array
    is_text: bool = False  # `values` then number the runs of equal cells


def load(source: str, options: Options) -> TabularTask:
    if source in BUILT_IN:
        return _load_built_in(source, options)
    path = Path(os.path.expanduser(source))
    if not path.is_file():
        raise UserError(f"no such file, and {unknown('task', source, BUILT_IN)}")
    if options.window < 1:
        raise UserError(f"--window must be at least 1, got {options.window}")
    name = os.fsencode(path.stem).decode(errors="replace")  # matplotlib rejects surrogates
    return _build_task(name, read_table(path, options), options)


def _load_built_in(name: str, options: Options) -> TabularTask:
    for key, value in vars(options).items():
        if key not in ("shuffle", "window") and value not in (None, [], ()):
            raise UserError(f"{options.format_option(key)} is for a CSV file, not for {name}")
    if name == "wine":
        x, y = load_wine(return_X_y=True)
        return TabularTask(name, "classification", x, y, splitting.compute_groups(x, None))
    x = np.arange(1.0, 16)
    y = x ** (2 if name == "squares" else 3)
    return TabularTask(name, "regression", x[:, None], y, np.arange(len(x)))


def _build_task(name: str, table: Table, options: Options) -> TabularTask:
    time_axis = _find_time_axis(table, options)
    reserved = [time_axis.column] if time_axis else []
    if (split := splitting.find_split_column(table)) and splitting.has_split_names(split):
        table.notes.append(
            f"column {split.name!r} is left out: the comparison makes its own splits"
        )
        reserved.append(split)
    target, features, group_ids = select_columns(table, reserved)
    kind = options.task or _infer_kind(target, features, table)
    if kind != "forecast" and not features:
        raise UserError(
            f"no column is left to predict {target.name[:60]!r} from, which only --task forecast "
            f"allows; the delimiter is {table.delimiter!r}"
        )
    is_chronological = kind == "forecast" or (time_axis is not None and not options.shuffle)
    if is_chronological and options.group is not None:
        raise UserError("--group needs random splits, but the rows are in time; see --shuffle")

    y = _parse_target(target, kind, table)
    # A counter reveals nothing about later rows, and a sole input is the x of a curve y(x).
    is_curve = kind == "regression" and len(features) == 1
    shuffled_times = {c for c in features if options.shuffle and _TIME_NAME.search(c.name)}
    counters = set(features) if is_chronological or is_curve else shuffled_times
    x = encode_features(table, features, y, allow_counters=counters)
    _check_size(x, kind, options.window)
    if not is_chronological:
        groups = _group_duplicates(x, group_ids, table.notes)
    elif time_axis:
        order = _sort_by_time(time_axis, kind, table.notes)
        x, y, groups = (
            x[order],
            y[order],
            np.unique(time_axis.values[order], return_inverse=True)[1],
        )
    if kind == "forecast":
        windows = np.arange(len(x) - options.window)[:, None] + np.arange(options.window)
        x, y = np.column_stack([y, x])[windows].transpose(0, 2, 1), y[options.window :]
        groups = np.arange(len(y))
    if len(y) < (minimum := MIN_SAMPLES * (2 if is_chronological else 1)):
        raise UserError(f"there are {len(y)} samples, and this comparison needs {minimum}")
    inputs = [target] * (kind == "forecast") + features
    table.notes.append(f"{kind} of {target.name!r} from {format_names(inputs)}")
    return TabularTask(name, kind, x, y, groups, is_chronological, table.notes)


def _find_time_axis(table: Table, options: Options) -> _TimeAxis | None:
    """Return the column that orders the rows. A random split of a series would leak its future."""
    if options.time is not None:
        column = table.find_column(options.time)
        if (timestamps := parse_dates(column)) is not None:
            return _TimeAxis(column, timestamps)
        if column.is_numeric:
            return _TimeAxis(column, parse_numbers(column, table))
        table.notes.append(f"column {column.name!r} holds no dates, so the file's order is kept")
        cells = np.array(column.cells, object)
        return _TimeAxis(column, np.cumsum(np.append(False, cells[1:] != cells[:-1])), is_text=True)
    names = filter(None, [options.target, *options.include])
    assigned = {table.find_column(name) for name in names}
    columns = [column for column in get_unassigned_columns(table) if column not in assigned]
    try:
        axes = [_TimeAxis(c, values) for c in columns if (values := parse_dates(c)) is not None]
    except UserError as error:  # seasons such as 2011-12 resemble dates
        raise UserError(f"{error}; if they are not dates, see --include and --ignore") from error
    if len(axes) > 1:
        date_columns = format_names([axis.column for axis in axes])
        raise UserError(f"columns {date_columns} all hold dates; --ignore all but one")
    if axes or options.shuffle:
        return axes[0] if axes else None
    for column in columns:
        if _TIME_NAME.search(column.name) and column.is_numeric:
            steps = np.diff(parse_numbers(column, table))
            if steps.any() and ((steps >= 0).all() or (steps <= 0).all()):
                raise UserError(
                    f"column {column.name!r} may be the time. Name it with --time to test on the "
                    "latest rows, or give --shuffle to use it as an input and split at random"
                )
    return None


def _infer_kind(target: Column, features: list[Column], table: Table) -> str:
    if not target.is_numeric:
        return "classification"
    if not features:
        return "forecast"
    values = np.unique(parse_numbers(target, table))
    if len(values) <= MAX_CATEGORIES and (values % 1 == 0).all():
        raise UserError(
            f"{target.name!r} holds {len(values)} distinct integers; say what they are, with "
            "--task classification or --task regression"
        )
    return "regression"


def _parse_target(target: Column, kind: str, table: Table) -> Array:
    if kind == "classification":
        y = parse_classes(target, table, "see --target, --task and --delimiter").codes
        if rare := np.flatnonzero(np.bincount(y)[y] < MIN_CLASS_SIZE).tolist():
            raise target.make_error(f"has classes with fewer than {MIN_CLASS_SIZE} rows", rare)
    else:
        y = parse_numbers(target, table)
    if np.ptp(y) == 0:
        raise target.make_error(
            "is the target, but is the same in every row", [0, 1], "see --target"
        )
    return y


def _check_size(x: Array, kind: str, window: int) -> None:
    input_count = (x.shape[1] + 1) * window if kind == "forecast" else x.shape[1]
    if input_count > MAX_INPUTS or len(x) * input_count > MAX_VALUES:
        raise UserError(
            f"{len(x):,} rows of {input_count:,} inputs exceed the limit of {MAX_INPUTS:,} inputs "
            f"or {MAX_VALUES:,} values; see --ignore{' and --window' * (kind == 'forecast')}"
        )


def _group_duplicates(x: Array, group_ids: Array | None, notes: list[str]) -> Array:
    groups = splitting.compute_groups(x, group_ids)
    if (group_count := len(np.unique(groups))) < len(x):
        notes.append(f"rows with equal inputs or --group stay in one fold: {group_count} groups")
    return groups


def _sort_by_time(time_axis: _TimeAxis, kind: str, notes: list[str]) -> Array:
    column, values, is_text = time_axis
    order = np.argsort(values, kind="stable")
    notes.append(f"the rows are in the order of {column.name!r}, and the last fifth is the test")
    if kind == "forecast" and not is_text:
        steps = np.diff(values[order]).astype(float)
        if len(repeated := np.flatnonzero(steps == 0)):
            raise column.make_error("has a time twice", order[repeated + 1].tolist())
        if gap_count := int((steps > 1.5 * np.median(steps)).sum()):
            notes.append(f"the series has {gap_count} gaps, which windows span as single steps")
    return order
