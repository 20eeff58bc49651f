"""Finding files."""

import glob
import os
from pathlib import Path

_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # @eaDir: Synology's thumbnails


def expand_home(path: str | Path) -> Path:
    """Expand a leading ~. As in a shell, a ~name that is no user's stays as it is."""
    return Path(os.path.expanduser(path))


def find_files(pattern: str, folder: Path) -> list[Path]:
    """The files that a path or glob names, in name order. A relative one starts at `folder`."""
    path = expand_home(pattern)
    if (folder / path).is_file():
        return [folder / path]
    matches = sorted(folder / match for match in glob.glob(str(path), root_dir=folder))
    return [match for match in matches if match.is_file()]


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds in name order, without what editors and file managers hide there."""
    with os.scandir(folder) as found:
        shown = [entry for entry in found if not entry.name.startswith(_HIDDEN_PREFIXES)]
    return sorted(shown, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return expand_home(os.environ.get("KANEXT_CACHE") or user_cache_path("kanext"))
