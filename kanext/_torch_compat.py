"""Every private torch API that kanext calls, each with a fallback that uses public APIs only.

A fallback may be slower but must give the same results. Where no public API has the answer, it
returns the value that sends a call through torch's dispatcher. Use a public API instead of adding
to this module whenever one is as fast.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# By path below `torch`: whether the API exists and accepts the arguments that kanext passes.
PRIVATE_APIS: dict[str, bool] = {}


def get_missing_apis() -> list[str]:
    """Return the full names of the private APIs whose fallbacks are in use."""
    return [f"torch.{path}" for path, is_available in PRIVATE_APIS.items() if not is_available]


def _resolve_api(path: str, fallback: Any, probe: Callable[[Any], object] | None = None) -> Any:
    """Return `torch.<path>`, or `fallback` if it is missing or `probe(api)` raises."""
    try:
        api = attrgetter(path)(torch)
        if probe is not None:
            probe(api)
    except (AttributeError, TypeError):
        PRIVATE_APIS[path] = False
        return fallback
    PRIVATE_APIS[path] = True
    return api


def _resolve_predicate(path: str, *example_args: object) -> Callable[..., bool]:
    """Return the function `torch.<path>`, or one that always returns True."""
    predicate: Callable[..., bool] = _resolve_api(
        path, lambda *_: True, lambda api: api(*example_args)
    )
    return predicate


_EXAMPLE = torch.empty(0, device="cpu")

# Dispatch

# True for subclasses, batched, sparse and meta tensors, and for any tensor under a dispatch mode.
_is_subclass_like = _resolve_predicate("_C._dispatch_isTensorSubclassLike", _EXAMPLE)
_PRE_DISPATCH = _resolve_api("_C.DispatchKey.PreDispatch", None)
_is_key_included = _resolve_predicate("_C._dispatch_tls_is_dispatch_key_included", _PRE_DISPATCH)
_has_dispatch_modes = _resolve_predicate("_C._len_torch_dispatch_stack")
may_be_zero_tensor = _resolve_predicate("Tensor._is_zerotensor", _EXAMPLE)
may_be_view = _resolve_predicate("Tensor._is_view", _EXAMPLE)


def can_bypass_dispatcher(tensors: Iterable[Tensor | None]) -> bool:
    """Return True if `tensors` are plain memory and nothing traces them.

    The dispatcher takes longer than a small layer's kernel.
    """
    if torch.compiler.is_compiling() or _is_key_included(_PRE_DISPATCH):
        return False
    for t in tensors:
        if t is not None and (_is_subclass_like(t) or t.is_neg() or may_be_zero_tensor(t)):
            return False
    return True


def _create_guard(guard_class: Any, tensors: Iterable[Tensor]) -> Any:
    return guard_class(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


_TensorGuards = _resolve_api(
    "_C._dynamo.guards.TensorGuards",
    None,
    lambda api: _create_guard(api, [_EXAMPLE]).check(_EXAMPLE),
)


def create_tensor_guard(tensors: Iterable[Tensor]) -> Any:
    """Return an object whose `check(*others)` compares `others` with `tensors`, in C++.

    It compares classes, sizes, strides, dtypes, devices and dispatch keys. The keys also show
    autocast, `torch.func` and JIT tracing. Requires `can_use_tensor_guards()`.
    """
    return _create_guard(_TensorGuards, tensors)


def can_use_tensor_guards() -> bool:
    """Return True if guards exist and no state that they do not compare is active."""
    return not (
        torch.compiler.is_compiling()
        or _TensorGuards is None
        or is_forward_ad_active()
        or _has_dispatch_modes()
    )


# Tracing

# torch 2.11 only: is_exporting() is true under torch.compile too, but the flag behind it is not.
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
# TorchScript is being removed from torch, and nothing traces once this function is gone.
is_jit_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


def is_exporting() -> bool:
    """Return True under `torch.export`, and False under `torch.compile`."""
    if _HAS_EXPORTING_FLAG:
        return bool(torch.compiler._is_exporting_flag)  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()


# Autograd and torch.func


class _TransformProbe(torch.autograd.Function):
    """Has no `setup_context`, so `apply` raises RuntimeError under any `torch.func` transform."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_func_transforms() -> bool:
    if torch.compiler.is_compiling():  # the compiler cannot trace the probe
        return True
    try:
        _TransformProbe.apply()
    except RuntimeError:
        return True
    return False


are_func_transforms_active: Callable[[], bool] = _resolve_api(
    "_C._are_functorch_transforms_active", _probe_func_transforms, lambda api: api()
)
_get_interpreter_stack = _resolve_api(
    "_C._functorch.get_interpreter_stack", None, lambda api: api()
)
_HAS_DUAL_LEVEL = _resolve_api("autograd.forward_ad._current_level", None) is not None
# Whether the running backward pass needs a graph node's gradient.
may_execute_node: Callable[[Any], bool] = _resolve_api(
    "_C._will_engine_execute_node", lambda node: True
)


def get_func_transforms() -> list[str] | None:
    """Return the active `torch.func` transforms, such as ["Vmap", "Jvp"], or None if unknown."""
    try:
        return [level.key().name for level in _get_interpreter_stack() or ()]
    except (AttributeError, TypeError):
        return None if are_func_transforms_active() else []


def is_forward_ad_active() -> bool:
    """Return True inside `forward_ad.dual_level` or `torch.func.jvp`."""
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    if torch.compiler.is_compiling():
        return True
    # Outside a dual level, unpack_dual returns its argument; inside one, a view of it.
    tensor = torch.empty(0, device="cpu")
    return forward_ad.unpack_dual(tensor).primal is not tensor


def get_direct_apply(function_class: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function_class.apply` without its check for `torch.func` transforms."""
    native_base = super(torch.autograd.Function, function_class)
    apply: Callable[..., Any] = getattr(native_base, "apply", function_class.apply)
    return apply


# Modules

_HOOK_NAMES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_HAS_HOOK_DICTIONARIES = vars(nn.Module()).keys() >= set(_HOOK_NAMES)
PRIVATE_APIS["nn.Module._forward_hooks"] = _HAS_HOOK_DICTIONARIES


def may_have_hooks(module: nn.Module) -> bool:
    """Return False only if `module` is known to have no forward or backward hooks."""
    if not _HAS_HOOK_DICTIONARIES:
        return True
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_forward_hooks(module: nn.Module) -> bool:
    """Return True if an attribute of `module` holds forward hooks, whatever its exact name."""
    return any(
        isinstance(value, dict) and value and "forward" in name and "hook" in name
        for name, value in vars(module).items()
    )


def get_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return `module`'s children by name. Unlike `named_children`, this keeps duplicates."""
    descendants = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in descendants if name and "." not in name}


def disable_compilation() -> AbstractContextManager[Any]:
    """Run `torch.compile`d code eagerly, in all threads. Does not import the compiler."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def is_compiled_call(frame: FrameType) -> bool:
    """Return True if `frame` enters code that `torch.compile` normally replaces."""
    # The wrapper module's `__call__` runs that wrapper's own hooks eagerly.
    is_compiler_frame = frame.f_globals.get("__name__", "").startswith("torch._dynamo")
    return bool(is_compiler_frame and frame.f_code.co_name != "__call__")


# Tensors


def get_tensor_version(tensor: Tensor) -> int:
    """Return the number of in-place changes. No fallback: certificates are unsound without it."""
    return tensor._version


def iterate_leaves(tree: Any) -> Iterator[Any]:
    """Yield the values in nested tuples, lists and dicts. torch's pytree module is private."""
    if isinstance(tree, tuple | list | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from iterate_leaves(child)
    else:
        yield tree


def map_leaves(leaf_type: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each leaf that is an instance of `leaf_type`."""
    if isinstance(tree, dict):
        return {key: map_leaves(leaf_type, function, child) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        children = [map_leaves(leaf_type, function, child) for child in tree]
        return getattr(tree, "_make", type(tree))(children)
    return function(tree) if isinstance(tree, leaf_type) else tree


# Native handles


def _get_public_stream(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


# Takes a device index and returns the `cudaStream_t` of that device's current stream.
get_current_stream: Callable[[int], int] = (
    _resolve_api("_C._cuda_getCurrentRawStream", _get_public_stream)
    if torch.backends.cuda.is_built()
    else _get_public_stream
)


def load_torch_library() -> ctypes.CDLL:
    """Return a shared library through which torch's stable C API can be looked up."""
    library_directory = Path(torch.__file__).parent / "lib"
    path = _resolve_api("_C.__file__", None) or next(library_directory.glob("*torch_cpu.*"))
    return ctypes.CDLL(str(path))
