"""Splits of a table's rows. No split separates duplicate rows or the rows of one group."""

from collections.abc import Iterator

import numpy as np
import torch

from kanext.data import groups
from kanext.data.sets import Array, Split
from kanext.data.tabular.table import Column, Table, normalize_name
from kanext.errors import UserError

_SPLIT_NAMES = ("train", "test")


def build_split(x: Array, labels: Array, group_ids: Array | None) -> Split:
    x += 0.0  # turns -0.0 into 0.0, because duplicates are found by their bytes
    tracks = None if group_ids is None else torch.from_numpy(group_ids)
    return Split(torch.from_numpy(x), torch.from_numpy(labels), tracks)


def compute_groups(x: Array, group_ids: Array | None) -> Array:
    """Return a number for each row, shared by rows that equal features or group ids link."""
    return groups.groups(build_split(x, np.zeros(len(x)), group_ids)).numpy()


def find_split_column(table: Table) -> Column | None:
    """Return the column named "split", unless an option gives it another role."""
    options = table.options
    names = (options.target, options.group, *options.ignore, *options.include)
    if "split" in {normalize_name(name) for name in names if name}:
        return None
    return next((c for c in table.columns if normalize_name(c.name) == "split"), None)


def has_split_names(column: Column) -> bool:
    return all(cell.casefold() in _SPLIT_NAMES for cell in column.cells)


def split_train_test(samples: Split, column: Column | None) -> tuple[Split, Split]:
    """Split as `column` says, or else hold out a fifth of each class."""
    if column is None:
        return groups.hold_out(samples, groups.TEST_SHARE)
    names = [cell.casefold() for cell in column.cells]
    if invalid := [index for index, name in enumerate(names) if name not in _SPLIT_NAMES]:
        raise column.make_error("must be 'train' or 'test'", invalid)
    if len(set(names)) == 1:
        raise UserError(f"column {column.name!r} is {names[0]!r} in every row")
    is_test = torch.tensor([name == "test" for name in names])
    return samples.take(~is_test), samples.take(is_test)


def generate_folds(
    row_groups: Array, labels: Array | None, fold_count: int, repeats: int, seed: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the training and test indices of a cross-validation over whole groups.

    It is stratified by the label of each group's first row, if every class has enough groups.
    """
    from sklearn.model_selection import RepeatedKFold, RepeatedStratifiedKFold

    _, first_rows, row_groups = np.unique(row_groups, return_index=True, return_inverse=True)
    strata = None if labels is None else labels[first_rows]
    is_stratified = strata is not None and np.bincount(strata).min() >= fold_count
    splitter = RepeatedStratifiedKFold if is_stratified else RepeatedKFold
    folds = splitter(n_splits=fold_count, n_repeats=repeats, random_state=seed)
    for _, test_groups in folds.split(first_rows, strata):
        is_test = np.isin(row_groups, test_groups)
        yield np.flatnonzero(~is_test), np.flatnonzero(is_test)


def shuffle_groups(indices: Array, row_groups: Array, seed: int) -> Array:
    """Return `indices` in random order, with the rows of each group adjacent."""
    distinct, inverse = np.unique(row_groups[indices], return_inverse=True)
    ranks = np.random.default_rng(seed).permutation(len(distinct)).argsort()
    shuffled: Array = indices[ranks[inverse].argsort(kind="stable")]
    return shuffled


def split_last_fifth(indices: Array, row_groups: Array) -> tuple[Array, Array]:
    """Cut `indices`, which hold two groups or more, at the group boundary nearest to 80%."""
    boundaries = np.flatnonzero(np.diff(row_groups[indices])) + 1
    cut = boundaries[np.abs(boundaries - len(indices) * 4 // 5).argmin()]
    return indices[:cut], indices[cut:]
