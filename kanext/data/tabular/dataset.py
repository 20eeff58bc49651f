"""A CSV file of features and a class, as a `Dataset`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kanext.data.sets import DataError, Dataset, Split, check_classes
from kanext.data.tabular import splitting
from kanext.data.tabular.categories import parse_classes
from kanext.data.tabular.features import encode_features, select_columns
from kanext.data.tabular.options import TableOptions
from kanext.data.tabular.reader import read_table
from kanext.data.tabular.table import Table
from kanext.errors import UserError

# Of one feature's test values. A random fifth of the rows exceeds 8 with probability 4e-6.
_MAX_CLIPPED_COUNT, _MAX_CLIPPED_FRACTION = 8, 0.01


def load_table(
    file: Path | str,
    target: str | None = None,
    *,
    group: str | None = None,
    ignore: Sequence[str] = (),
    include: Sequence[str] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    labels: str | None = None,
) -> Dataset:
    """Load a UTF-8 CSV file, with each feature scaled to [0, 1] by its range in the training rows.

    A column "split" may assign each row to "train" or "test". Otherwise a fifth of each class is
    held out, and duplicate rows stay in one split. A feature with many test values outside its
    training range is scaled by its range in all rows; other such values are clipped.

    Args:
        file: The CSV file.
        target: The column of the classes; by default the last.
        group: A column whose equal values keep their rows in one split.
        ignore: Columns to leave out.
        include: Columns that are features although they look like identifiers.
        delimiter: One character, or "tab". Needed only if the file is ambiguous, as are the rest.
        decimal: The decimal mark, "." or ",".
        header_line: The line number of the column names, or 0 if there are none.
        labels: "exact" keeps spellings such as "Aa" and "aa" apart; "normalized" merges them.

    Raises:
        DataError: If the file is malformed, ambiguous or beyond a limit.
    """
    try:
        options = TableOptions(
            target=target,
            group=group,
            ignore=ignore,
            include=include,
            delimiter=delimiter,
            decimal=decimal,
            header_line=header_line,
            labels=labels,
        )
        table = read_table(Path(file), options)
        dataset = _build_dataset(table)
    except (UserError, DataError) as error:
        raise DataError(f"{file}: {error}") from error
    for note in table.notes:
        warnings.warn(note, stacklevel=2)
    check_classes(dataset)
    return dataset


def _build_dataset(table: Table) -> Dataset:
    split_column = splitting.find_split_column(table)
    target, features, group_ids = select_columns(table, [split_column] if split_column else [])
    if not features:
        raise UserError(
            f"no column is left as a feature beside the target {target.name[:60]!r}; "
            f"the delimiter is {table.delimiter!r}"
        )
    remedy = "set `target` to the column of the classes"
    classes = parse_classes(target, table, remedy)
    if 2 * len(classes.names) > len(target.cells):
        raise target.make_error("is the target, but has another class in most rows", [0, 1], remedy)
    if len(classes.names) == 1:
        raise target.make_error("is the target, but is the same in every row", [0, 1], remedy)
    x = encode_features(table, features, classes.codes)
    samples = splitting.build_split(x, classes.codes, group_ids)
    train, test = splitting.split_train_test(samples, split_column)
    return Dataset(*_scale_features(train, test, table.notes), classes=classes.names)


def _scale_features(train: Split, test: Split, notes: list[str]) -> tuple[Split, Split]:
    """Scale in place by the training range. Attacks need the test values within [0, 1] too.

    A few test values exceed that range by chance, and are clipped. Clipping a shifted feature
    would erase it from the test split, so its range covers both splits.
    """
    minimum, maximum = train.images.aminmax(dim=0)
    outside_counts = ((test.images < minimum) | (test.images > maximum)).sum(0)
    threshold = max(_MAX_CLIPPED_COUNT, _MAX_CLIPPED_FRACTION * len(test))
    is_shifted = (outside_counts > threshold) & (maximum > minimum)
    if shifted_count := int(is_shifted.sum()):
        minimum = torch.where(is_shifted, minimum.minimum(test.images.amin(0)), minimum)
        maximum = torch.where(is_shifted, maximum.maximum(test.images.amax(0)), maximum)
        notes.append(
            f"{shifted_count} features are scaled by their range in all rows, because many of "
            "their test values lie outside the training range"
        )
    if clipped_count := int(outside_counts[~is_shifted].sum()):
        notes.append(
            f"{clipped_count} test values lie outside the training range and are clipped to it"
        )
    span = torch.where(maximum > minimum, maximum - minimum, 1)
    train, test = (
        replace(
            split, images=split.images.clamp_(minimum, maximum).sub_(minimum).div_(span).float()
        )
        for split in (train, test)
    )
    return train, test
