"""The files that a user's model depends on: the modules it imports and the files it reads."""

import ast
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec, resolve_name, source_from_cache
from pathlib import Path
from types import CodeType

import numpy as np
import safetensors
import torch

import kanext

_INSTALL_DIRECTORIES = [
    Path(sysconfig.get_path("stdlib")),
    *(Path(str(library.__file__)).parent for library in (kanext, np, torch)),  # may be checkouts
    *map(Path, ["/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share"]),
]
_NOT_EXECUTED = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}

_recordings: list[dict[Path, bool]] = []  # whether each path was only read


def _is_installed(path: Path) -> bool:
    """Return True for a file of Python, of an installed package or of the operating system."""
    in_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_package or any(map(path.is_relative_to, _INSTALL_DIRECTORIES))


def find_imported_files(module_names: Iterable[str]) -> set[Path]:
    """Return the files of `module_names` and of all the user's modules that they import.

    This parses the source, so it also finds an import in a branch that only training reaches.
    """
    pending, visited, paths = list(module_names), set(), set()
    own_packages = {name.partition(".")[0] for name in pending} - {"kanext"}
    while pending:
        if not (name := pending.pop()) or name in visited:
            continue
        visited.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        path = _locate_module(name)
        if path and (name.partition(".")[0] in own_packages or not _is_installed(path)):
            paths.add(path)
            with suppress(SyntaxError, ValueError):  # a compiled module has no source
                package = name if path.stem == "__init__" else parent
                pending += _list_imports(ast.parse(path.read_bytes()), package)
    return paths


def _locate_module(name: str) -> Path | None:
    """Return the file of the module `name` without importing it or its parents."""
    top_level, *parts = name.split(".")
    try:
        spec = find_spec(top_level)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    candidates = [Path(spec.origin)] if spec.has_location and spec.origin else []
    if parts:
        bases = [Path(directory, *parts) for directory in spec.submodule_search_locations or []]
        candidates = [p for base in bases for p in (base / "__init__.py", base.with_suffix(".py"))]
    return next((path.resolve() for path in candidates if path.is_file()), None)


def _list_imports(node: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute names that may be modules."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):  # a relative import outside a package
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
    elif not isinstance(node, ast.expr):
        is_skipped = isinstance(node, ast.If) and ast.unparse(node.test) in _NOT_EXECUTED
        for child in getattr(node, "orelse", []) if is_skipped else ast.iter_child_nodes(node):
            yield from _list_imports(child, package)


@contextmanager
def record_read_files(study_directory: Path) -> Iterator[set[Path]]:
    """Yield a set that, after the block, holds the user's files that the block only read."""
    _install_audit_hook()
    monitoring, paths = sys.monitoring, set[Path]()
    tool_id = next(index for index in (4, 3, 5) if monitoring.get_tool(index) is None)
    monitoring.use_tool_id(tool_id, "kanext")
    monitoring.register_callback(tool_id, monitoring.events.CALL, _on_call)
    monitoring.set_events(tool_id, monitoring.events.CALL)
    _recordings.append({})
    try:
        yield paths
    finally:
        recording = _recordings.pop()
        monitoring.set_events(tool_id, 0)
        monitoring.register_callback(tool_id, monitoring.events.CALL, None)
        monitoring.free_tool_id(tool_id)
    for path, is_read_only in recording.items():
        if is_read_only and path.is_file() and _is_user_file(path, study_directory):
            paths.add(path.resolve())


def _is_user_file(path: Path, study_directory: Path) -> bool:
    """Caches and settings are in hidden directories, and change with no effect on the model."""
    is_hidden = any(
        (parent.name.startswith(".") or parent.suffix == ".egg-info")
        and not study_directory.is_relative_to(parent)
        for parent in path.parents
    )
    return not (is_hidden or _is_installed(path))


@cache
def _install_audit_hook() -> None:
    def on_event(event: str, arguments: tuple[object, ...]) -> None:
        if _recordings and event == "open" and isinstance(flags := arguments[2], int):
            _record(arguments[0], is_read_only=not flags & (os.O_WRONLY | os.O_RDWR))

    sys.addaudithook(on_event)  # Python cannot remove it again


def _on_call(code: CodeType, offset: int, function: object, first_argument: object) -> object:
    """safetensors opens files in native code, which raises no audit event."""
    if function is not safetensors.safe_open:
        return sys.monitoring.DISABLE
    _record(first_argument, is_read_only=True)
    return None


def _record(file: object, *, is_read_only: bool) -> None:
    if isinstance(file, str | bytes | os.PathLike) and not _is_importing_library():
        name = os.path.abspath(os.fsdecode(file))
        with suppress(ValueError):  # raised unless it is cached bytecode
            name = source_from_cache(name) if name.endswith(".pyc") else name
        path, recording = Path(name), _recordings[-1]
        recording[path] = is_read_only and recording.get(path, True)


def _is_importing_library() -> bool:
    """A library is imported once, so what it reads would count for the first model only."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "kanext.study.factories":
        if frame.f_code.co_name == "<module>" and _is_installed(Path(frame.f_code.co_filename)):
            return True
        frame = frame.f_back
    return False
