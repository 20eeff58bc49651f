"""A folder of images: a traffic-sign download, or a subfolder for each class."""

import os
import re
import unicodedata
import warnings
from dataclasses import replace
from pathlib import Path

from kanext.data import images, signs
from kanext.data.groups import TEST_SHARE, hold_out
from kanext.data.paths import entries, subfolders
from kanext.data.sets import DataError, Dataset, Split, check_classes, check_ranges

SIZE = 32
_SPLIT_PATTERNS = {
    split: re.compile(f"({word})(set|data|images)?")
    for split, word in {
        "train": "train(ing)?",
        "validation": "val(id(ation)?)?",
        "test": "test(ing)?",
    }.items()
}
_FOLD_NAME = re.compile(r"(fold|split)[ _-]?\d+", re.IGNORECASE)


def load_folder(folder: Path, size: int = SIZE, name: str | None = None) -> Dataset:
    """Read the images under `folder` at `size` by `size`. `name` picks a set of `SOURCES`."""
    folder = folder.resolve()  # one cache entry, whatever the working directory
    if listing := signs.find(folder, name):
        dataset = Dataset(images.read(listing[0], size), images.read(listing[1], size))
    else:
        dataset = _own(folder, size)
    check_classes(dataset)
    check_ranges(dataset)
    return dataset


def _own(root: Path, size: int) -> Dataset:
    strays: list[str] = []
    files = {split: _classes(folder, strays) for split, folder in _parts(root, strays).items()}
    classes = sorted(files["train"], key=lambda name: name.zfill(20) if name.isdecimal() else name)
    splits = {}
    for split, found in files.items():
        if unknown := found.keys() - files["train"].keys():
            raise DataError(f"{root}: the class {min(unknown)!r} has {split} but no train images")
        samples = [
            images.Sample(file, label)
            for label, name in enumerate(classes)
            for file in found.get(name, [])
        ]
        splits[split] = images.read(samples, size)
    if strays:
        message = f"{len(strays)} files or folders are no class's images, such as {strays[0]}"
        warnings.warn(message, stacklevel=3)
    if all(map(_is_grey, splits.values())):  # or an attack could add colour
        splits = {k: replace(s, images=s.images[:, :1].clone()) for k, s in splits.items()}
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")
    elif "test" not in splits:
        splits["train"], splits["test"] = hold_out(splits["train"], TEST_SHARE)
    return Dataset(**splits, classes=tuple(classes))


def _is_grey(split: Split) -> bool:
    return bool((split.images[:, 1:] == split.images[:, :1]).all())


def _parts(root: Path, strays: list[str]) -> dict[str, Path]:
    """The folder of each split."""
    directories = subfolders(root)
    candidates = {
        split: matches
        for split, pattern in _SPLIT_PATTERNS.items()
        if (matches := [d for d in directories if any(map(pattern.fullmatch, _split_words(d)))])
    }
    matched = {directory for matches in candidates.values() for directory in matches}
    others = [directory for directory in directories if directory not in matched]
    # "train" may also be a class, beside "bus" and "car".
    is_train_a_class = (
        all(map(images.image_files, candidates.get("train", [])))
        and len(directories) > len(candidates)
        and not any(directory.name.lower() == "test" for directory in directories)
    )
    if "train" in candidates and not is_train_a_class:
        parts = {split: _select_directory(split, matches) for split, matches in candidates.items()}
        if len(set(parts.values())) < len(parts):
            raise DataError(f"a folder in {root} is named after two splits; rename it")
        if len(parts) == 1 and (other := next(filter(_has_images, others), None)):
            raise DataError(
                f"{other} holds images beside {parts['train'].name!r}, so it may be a split or a "
                "class; rename it to 'test', move it away, or rename the class "
                f"{parts['train'].name!r}"
            )
        strays += [str(directory) for directory in directories if directory not in parts.values()]
        return {split: _unwrap_directory(directory) for split, directory in parts.items()}
    if len(directories) == 1 and subfolders(directories[0]):  # the folder that unzipping adds
        return _parts(directories[0], strays)
    class_names = {directory.name.lower() for directory in directories}
    for directory in directories:
        names = {inner.name.lower() for inner in subfolders(directory)}
        if {"train", "test"} <= names:
            raise DataError(
                f"{directory} holds splits of its own; give that folder as the path or, if it is "
                "a class, put the classes inside the splits"
            )
        if len(names) > 1 and names == class_names - {directory.name.lower()}:
            raise DataError(
                f"{directory} has a subdirectory for each of the other classes, so it may be a "
                "copy of the data set; move it away"
            )
        is_split = directory in matched or _FOLD_NAME.fullmatch(directory.name)
        if is_split and len(names) > 1 and not images.image_files(directory):
            raise DataError(
                f"{directory} looks like a split, but {root} has no 'train' directory; "
                "rename the training split to 'train', or rename this class"
            )
    return {"train": root}


def _split_words(directory: Path) -> list[str]:
    """Return the lower-case words of the name, both with and without splitting camel case."""
    name = directory.name
    return re.findall("[a-z]+", f"{name} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', name)}".lower())


def _unwrap_directory(directory: Path) -> Path:
    """Unzipping seg_train.zip gives seg_train/seg_train."""
    inner = subfolders(directory)
    is_wrapper = [path.name for path in inner] == [directory.name] and subfolders(inner[0])
    return inner[0] if is_wrapper else directory


def _select_directory(split: str, matches: list[Path]) -> Path:
    """Return the only match, or the only one with no other word: "train" beside "train_old"."""
    exact = [path for path in matches if _SPLIT_PATTERNS[split].fullmatch(path.name.lower())]
    if len(selected := exact or matches) > 1:
        raise DataError(
            f"{selected[0].parent} has several directories for the {split} split: "
            f"{', '.join(path.name for path in selected)}; keep one"
        )
    return selected[0]


def _has_images(directory: Path) -> bool:
    return bool(_walk(directory, []))


def _classes(folder: Path, strays: list[str]) -> dict[str, list[str]]:
    strays += [entry.path for entry in entries(folder) if not entry.is_dir()]
    found: dict[str, list[str]] = {}
    for directory in subfolders(folder):
        name = os.fsencode(directory.name).decode(errors="backslashreplace")
        # macOS spells an accent in a name as two characters.
        found.setdefault(unicodedata.normalize("NFC", name), []).extend(_walk(directory, strays))
    if not any(found.values()):
        raise DataError(
            f"{folder} has no subfolder with images; expected one for each class, "
            f"with files that end in {', '.join(images.ENDINGS)}"
        )
    return {name: files for name, files in found.items() if files}


def _walk(directory: Path, strays: list[str]) -> list[str]:
    target = directory.resolve()
    if directory.is_symlink() and any(target == parent.resolve() for parent in directory.parents):
        raise DataError(f"{directory} is a symbolic link to a directory that contains it")
    files = []
    for entry in entries(directory):
        if entry.is_dir():
            files += _walk(Path(entry), strays)
        elif entry.name.lower().endswith(images.UNSUPPORTED_ENDINGS):
            raise DataError(f"{entry.path} has an unsupported image format; convert it to PNG")
        else:
            (files if entry.name.lower().endswith(images.ENDINGS) else strays).append(entry.path)
    return files
