"""Atomic file writes: a file is complete or absent, whenever the process is killed."""

import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises no exception.

    The new file has the permissions of the file that it replaces.
    """
    exists = path.exists()
    if exists and not path.is_file():  # a rename would remove a device or a pipe
        yield path
        return
    if exists and not os.access(path, os.W_OK):  # a rename ignores write protection
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    # Truncated to stay below the file system's limit of 255 bytes.
    temporary_path = path.with_name(f"{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        temporary_path.touch(0o600 if exists else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            if exists:
                _copy_permissions(path, temporary_path)
            os.fsync(file.fileno())  # or a power failure could leave an empty file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_writable(directory: Path) -> None:
    """Raise OSError unless files can be created in `directory`, which need not exist yet."""
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=ancestor, buffering=0) as file:
            file.write(b"\0")  # fails on a full disk
    except OSError as error:
        message = f"cannot write to the output directory ({error.strerror})"
        raise OSError(error.errno, message, str(directory)) from None


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, group, mode and ACL, as far as the user and the file system permit."""
    status = source.stat()
    if hasattr(os, "chown"):
        for owner, group in ((status.st_uid, -1), (-1, status.st_gid)):
            with suppress(OSError):
                os.chown(target, owner, group)
    with suppress(PermissionError):  # FAT has no modes
        shutil.copystat(source, target)
        if target.stat().st_gid != status.st_gid:  # the bits were granted to another group
            target.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
    os.utime(target)  # copystat also copied the timestamps
