"""From an entry of `models` to an untrained network."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from kanext import models
from kanext.data import Dataset
from kanext.errors import UserError
from kanext.study.dependencies import find_imported_files, record_read_files
from kanext.study.determinism import seed_global_generators
from kanext.study.model_specs import ModelSpec

_MAX_PARAMETER_COUNT = 2**33  # of a built-in model; with AdamW, 128 GiB

_user_modules: set[str] = set()  # their names in sys.modules


@dataclass(frozen=True)
class Factory:
    """Builds one model for one data set.

    For a user's model, `code_hash` covers the files that it depends on, `file_digests` holds
    their SHA-256 digests, and `modules` holds those that are imported.
    """

    spec: ModelSpec
    dataset: Dataset
    create: Callable[..., nn.Module]
    code_hash: str = ""
    modules: dict[str, ModuleType] = field(default_factory=dict)
    file_digests: dict[Path, str] = field(default_factory=dict)

    def build(self, seed: int) -> nn.Module:
        sys.modules.update(self.modules)  # an import in a function must find the hashed version
        _user_modules.update(self.modules)
        with seed_global_generators(seed):  # on the CPU, so that every device starts alike
            shape, classes = self.dataset.input_shape, self.dataset.num_classes
            return self.create(input_shape=shape, num_classes=classes, **self.spec.arguments())

    def check_unchanged(self) -> None:
        """Raise UserError if a file that is read on use no longer matches `code_hash`."""
        paths = self.file_digests.keys() - _get_paths(self.modules)
        check_digests({path: self.file_digests[path] for path in paths})


def check_digests(file_digests: dict[Path, str]) -> None:
    for path, digest in file_digests.items():
        if _hash_file(path) != digest:
            raise UserError(f"{path} changed after the run began")


def load_factory(spec: ModelSpec, dataset: Dataset, study_directory: Path) -> Factory:
    """Return the factory of `spec`, or raise whatever the first step of training would.

    A user's module is searched in `study_directory`, the working directory, then `sys.path`.
    """
    if spec.is_own:
        return _load_user_factory(spec, dataset, study_directory.resolve())
    factory = Factory(spec, dataset, partial(models.create, spec.name))
    with torch.device("meta"):  # allocates nothing
        count = models.count_parameters(factory.build(0))
    if count > _MAX_PARAMETER_COUNT:
        raise ValueError(f"it has {count:,} parameters; the limit is {_MAX_PARAMETER_COUNT:,}")
    return factory


def _load_user_factory(spec: ModelSpec, dataset: Dataset, study_directory: Path) -> Factory:
    module_name, function_name = spec.name.split(":")
    with _reimport_user_modules([study_directory, Path.cwd()]) as get_user_modules:
        with record_read_files(study_directory) as read_paths:
            try:
                with seed_global_generators(0):
                    module = importlib.import_module(module_name)
                create = getattr(module, function_name)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise UserError(f"it was not loaded from {study_directory}: {cause}") from error
            eager_modules = get_user_modules() | {module_name: module}
            model = Factory(spec, dataset, create).build(0)
        with record_read_files(study_directory) as forward_paths:
            _check_logits(model, dataset)
        # Elsewhere, a forward pass reads compilers' caches, which differ between runs.
        read_paths |= {
            path
            for path in forward_paths
            if path.is_relative_to(study_directory) and "torchinductor" not in str(path)
        }
        modules = get_user_modules()

    # Format version 1 hashed the eagerly imported modules alone; without other files, keys match.
    eager_paths = [path for _, m in sorted(eager_modules.items()) if (path := _get_path(m))]
    code_hash = hashlib.sha256(b"\0".join(path.read_bytes() for path in eager_paths))
    paths = read_paths | _get_paths(modules) | find_imported_files([module_name, *modules])
    digests = {path: _hash_file(path) for path in paths}
    other_paths = paths - _get_paths(eager_modules)
    for entry in sorted((path.name, digests[path]) for path in other_paths):
        code_hash.update(ascii(entry).encode())
    return Factory(spec, dataset, create, code_hash.hexdigest(), modules, digests)


@contextmanager
def _reimport_user_modules(
    search_paths: list[Path],
) -> Iterator[Callable[[], dict[str, ModuleType]]]:
    """Unload the user's modules, and yield a function that returns those imported since."""
    sys.path[:] = dict.fromkeys([*map(str, search_paths), *sys.path])
    while _user_modules:
        sys.modules.pop(_user_modules.pop(), None)
    importlib.invalidate_caches()
    previous_names = set(sys.modules)

    def get_user_modules() -> dict[str, ModuleType]:
        names = set(sys.modules) - previous_names
        return {name: sys.modules[name] for name in names if _is_under(name, search_paths)}

    # Cached bytecode misses an edit that keeps the size and the second of the modification time.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield get_user_modules
    finally:
        sys.dont_write_bytecode = previous_setting
        _user_modules.update(get_user_modules())


def _check_logits(model: object, dataset: Dataset) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
    with torch.no_grad(), seed_global_generators(0):
        logits = model.eval()(dataset.train.batch(torch.arange(2), torch.device("cpu"))[0])
    expected, actual = (2, dataset.num_classes), getattr(logits, "shape", type(logits).__name__)
    if actual != expected:
        raise ValueError(f"for 2 samples it gave {actual}; expected logits of the shape {expected}")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_path(module: ModuleType) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if isinstance(name, str) else None


def _get_paths(modules: dict[str, ModuleType]) -> set[Path]:
    return {path.resolve() for module in modules.values() if (path := _get_path(module))}


def _is_under(module_name: str, search_paths: list[Path]) -> bool:
    top_level, module = module_name.partition(".")[0], sys.modules[module_name]
    # A namespace package has no file, but must be unloaded with its submodules.
    directories = getattr(getattr(module, "__spec__", None), "submodule_search_locations", None)
    path = _get_path(module) or next(map(Path, directories or []), None)
    if top_level == "kanext" or path is None:
        return False
    return any(
        path == directory / f"{top_level}.py" or path.is_relative_to(directory / top_level)
        for directory in search_paths
    )
