"""Image files as arrays of one size, decoded once."""

import hashlib
import os
import warnings
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from kanext import atomic
from kanext.data.paths import cache_folder, entries
from kanext.data.sets import Array, DataError, Split

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

MAX_BYTES = 2**34  # of one split, decoded
# Pillow would also open PostScript, which is a program.
_FORMATS = ["PPM", "PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]
ENDINGS = (
    ".ppm",
    ".pgm",
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
)
# Skipping these like other files would silently drop samples, or a whole class.
UNSUPPORTED_ENDINGS = (".avif", ".dcm", ".heic", ".heif", ".jp2", ".jxl", ".pbm", ".pnm")
_ORIENTATION_TAG = 0x0112
_CHUNK = 256  # files for a thread at a time


class Sample(NamedTuple):
    file: str  # a Path for each of GTSRB's files would take longer than reading the cache
    label: int
    track: int | None = None


def image_files(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in entries(folder) if entry.name.lower().endswith(ENDINGS)]


def read(samples: Sequence[Sample], size: int) -> Split:
    """The images as RGB, each stretched to `size` by `size`."""
    if len(samples) * 3 * size**2 > MAX_BYTES:
        raise DataError(
            f"{len(samples)} images of size {size} pass the limit of {MAX_BYTES // 2**30} GiB"
        )
    files, labels, tracks = zip(*samples, strict=True)
    images = torch.from_numpy(_cached(files, size))
    return Split(images, torch.tensor(labels), None if None in tracks else torch.tensor(tracks))


def _cached(files: Sequence[str], size: int) -> Array:
    digest = hashlib.sha256(f"1 {size}".encode())  # count up when _decode changes its results
    for file in files:
        try:
            info = os.stat(file)
        except OSError as error:
            raise DataError(f"the image {file} cannot be read: {error.strerror}") from error
        # The change time also shows an edit that puts the modification time back.
        digest.update(repr((file, info.st_size, info.st_mtime_ns, info.st_ctime_ns)).encode())
    path = cache_folder() / "images" / f"{digest.hexdigest()[:32]}.npz"  # ZIP has checksums
    with (
        suppress(OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile),
        path.open("rb") as stream,
        np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive,
    ):
        cached: Array = archive["images"]
        if cached.shape == (len(files), 3, size, size):
            return cached

    images = np.empty((len(files), 3, size, size), np.uint8)

    def fill(start: int) -> None:
        for row in range(start, min(start + _CHUNK, len(files))):
            images[row] = _decode(files[row], size)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(0, len(files), _CHUNK)))
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)  # the images may be private
        with atomic.replacing(path) as temporary_path, temporary_path.open("wb") as output:
            np.savez(output, images=images)
    except OSError as error:
        warnings.warn(f"the images were not cached ({error}); set KANEXT_CACHE", stacklevel=2)
    return images


def _decode(file: str, size: int) -> Array:
    from PIL import Image

    try:
        with Image.open(file, formats=_FORMATS) as opened:
            image = _apply_orientation(opened)
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip at 255
            if np.asarray(image).min() < 0 or np.asarray(image).max() > 65535:
                raise ValueError("its pixels have more than 16 bits")
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{file} is not a readable image: {error}") from error
    return np.asarray(image).transpose(2, 0, 1)


def _apply_orientation(image: "PillowImage") -> "PillowImage":
    """Return an upright copy. `ImageOps.exif_transpose` fails on any malformed EXIF tag."""
    from PIL.Image import Transpose

    methods = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    image.load()  # rotates a TIFF and removes its tag
    method = None
    with suppress(Exception):  # Pillow's parser raises many types; viewers ignore such a block
        method = methods.get(image.getexif().get(_ORIENTATION_TAG, 1))
    return image.copy() if method is None else image.transpose(method)
