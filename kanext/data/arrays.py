"""Images in .npz files."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kanext.attacks.arguments import checked_labels
from kanext.data.sets import Array, DataError, Dataset, Split, check_classes, check_ranges

MAX_BYTES = 2**36  # of all files together, uncompressed
_KEYS = {f"{kind}_{split}" for kind in ("x", "y", "track") for split in ("train", "test")}


def load_npz(files: Sequence[Path]) -> Dataset:
    """Join the x_train, y_train, x_test and y_test arrays of `files`, in order."""
    if (byte_count := sum(map(_count_bytes, files))) > MAX_BYTES:
        raise DataError(
            f"the arrays of {', '.join(map(str, files))} take {byte_count / 2**30:,.1f} GiB; "
            f"the limit is {MAX_BYTES // 2**30} GiB"
        )
    parts: dict[str, list[tuple[Path, Split]]] = {"train": [], "test": []}
    with ThreadPoolExecutor() as pool:  # unzipping takes most of the time
        for file, splits in zip(files, pool.map(_read, files), strict=True):
            for name, split in splits.items():
                parts[name].append((file, split))
    for name, found in parts.items():
        if not found:
            listed = ", ".join(map(str, files))
            raise DataError(f"x_{name} and y_{name} are in none of these files: {listed}")

    first_file, first = parts["train"][0]
    for name, found in parts.items():
        for file, split in found:
            if split.describe() != first.describe():
                raise DataError(
                    f"{file}: x_{name} holds {split.describe()} images, "
                    f"but x_train of {first_file} holds {first.describe()}"
                )
        for (file, split), (other_file, other) in combinations(found, 2):
            if torch.equal(split.images, other.images):
                raise DataError(f"{file} and {other_file} hold the same x_{name}; leave one out")
    dataset = Dataset(_join(parts["train"]), _join(parts["test"]))
    check_classes(dataset)
    check_ranges(dataset)
    return dataset


@contextmanager
def _open_archive(file: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            yield archive
    # zipfile raises RuntimeError for an encrypted member or an unknown compression.
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{file} is not a readable .npz file of plain arrays: {error}") from error
    except MemoryError as error:
        raise DataError(f"{file} does not fit into memory: {error}") from error


def _count_bytes(file: Path) -> int:
    """Return the size of the arrays from their headers, which NumPy allocates unchecked."""
    byte_count, npy = 0, np.lib.format
    with _open_archive(file) as archive:
        assert archive.zip is not None
        for member in archive.zip.infolist():
            if member.filename.removesuffix(".npy") not in _KEYS:
                continue
            with archive.zip.open(member) as stream:
                is_version_1 = npy.read_magic(stream) == (1, 0)
                read_header = (
                    npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
                )
                shape, _, dtype = read_header(stream)
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(
                    f"{member.filename} declares {dtype} {shape} but has {member.file_size:,} bytes"
                )
            byte_count += member.file_size
    return byte_count


def _read(file: Path) -> dict[str, Split]:
    with _open_archive(file) as archive:
        keys = list(archive)
        arrays = {key: np.asarray(archive[key]) for key in _KEYS.intersection(keys)}
    if all(key.startswith("track") for key in arrays):
        raise DataError(f"{file} holds {keys}; expected x_train and y_train, or x_test and y_test")

    splits = {}
    for name in ("train", "test"):
        x, y = f"x_{name}", f"y_{name}"
        if (x in arrays) != (y in arrays):
            raise DataError(f"{file} lacks {y if x in arrays else x}; it holds {keys}")
        if x in arrays:
            images = _images(arrays[x], f"{file}: {x}")
            labels = _labels(arrays[y], len(images), f"{file}: {y}")
            tracks = _tracks(arrays.get(f"track_{name}"), len(images), f"{file}: track_{name}")
            splits[name] = Split(images, labels, tracks)
    return splits


def _images(array: Array, where: str) -> Tensor:
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim != 4 or images.shape[3] > 4 or images.size == 0:
        raise DataError(
            f"{where} has shape {array.shape}; expected (N, H, W), or (N, H, W, C) "
            "with 1 to 4 channels last, and at least one image"
        )
    if images.dtype.kind not in "uif":
        raise DataError(f"{where} has dtype {images.dtype}; expected integers or floats")
    is_float = images.dtype.kind == "f"
    if not 0 <= images.min() <= images.max() <= (1 if is_float else 255):
        raise DataError(
            f"{where} is {images.dtype} and spans [{images.min()}, {images.max()}]; expected "
            "integers from 0 to 255 or floats from 0 to 1. The models normalise for themselves."
        )
    dtype = np.float32 if is_float else np.uint8
    return torch.from_numpy(np.ascontiguousarray(images.transpose(0, 3, 1, 2), dtype=dtype))


def _labels(array: Array, count: int, where: str) -> Tensor:
    if array.dtype.kind not in "uif":
        raise DataError(f"{where} has dtype {array.dtype}; expected class numbers")
    try:
        return checked_labels(torch.from_numpy(array.astype(np.float64)), count, where)
    except ValueError as error:
        raise DataError(str(error)) from None


def _tracks(array: Array | None, count: int, where: str) -> Tensor | None:
    if array is None:
        return None
    if array.dtype.kind not in "ui" or array.shape != (count,):
        raise DataError(f"{where} is {array.dtype} {array.shape}; expected {count} integers")
    return torch.from_numpy(array.astype(np.int64))


def _join(parts: Sequence[tuple[Path, Split]]) -> Split:
    splits = [split for _, split in parts]
    tracks = [split.tracks for split in splits if split.tracks is not None]
    if bare := [file for file, split in parts if tracks and split.tracks is None]:
        raise DataError(f"{bare[0]} has no tracks, but another part of the same split has")
    images, labels = torch.cat([s.images for s in splits]), torch.cat([s.labels for s in splits])
    return Split(images, labels, torch.cat(tracks) if tracks else None)
