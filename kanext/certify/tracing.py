"""Turns a model into stages by running it on a tensor that notes what is done to it."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kanext._torch_compat import (
    disable_compilation,
    get_tensor_version,
    is_compiled_call,
    iterate_leaves,
    map_leaves,
)
from kanext.certify import operations
from kanext.certify.maps import Select
from kanext.certify.stages import Affine, Stage, UnsupportedError
from kanext.modes import STATE_LOCK, drew_since, global_state, in_mode
from kanext.ops.checks import HALF

# These tell nothing of the values.
_QUESTIONS = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "__len__", "dtype", "device"),
    *("is_cpu", "is_cuda", "is_floating_point", "layout", "stride", "is_contiguous"),
    "requires_grad",
}


class Stack(NamedTuple):
    """A model's stages, and the shape of its output for one sample."""

    stages: list[Stage]
    shape: torch.Size


def trace(model: nn.Module, like: Tensor, dtype: torch.dtype = torch.float64) -> Stack:
    """What `model` does in eval mode to batches like `like`, with its parameters in `dtype`."""
    for tensor in (like, *model.parameters()):
        if tensor.dtype in HALF:
            raise UnsupportedError(f"proofs cover float32 and float64, not {tensor.dtype}")
    if torch.is_autocast_enabled(like.device.type):
        raise UnsupportedError("proofs do not cover autocast; call this outside it")
    recorder = _Recorder(model, dtype)
    # Whatever reads these values unseen makes a constant of NaN, which is refused.
    x = recorder.follow(like.new_full((2, *like.shape[1:]), math.nan))
    # The lock keeps other threads from reseeding the generators or changing the compiler's stance.
    with in_mode(model, training=False), STATE_LOCK, disable_compilation():
        state = global_state(like.device)
        try:
            y = model(x)
        except UnsupportedError:
            raise
        except Exception as error:
            model(torch.zeros_like(x.plain))  # if this fails too, its error says more
            raise UnsupportedError(
                f"proofs cannot follow {type(model).__name__}: {error}"
            ) from error
        finally:
            stages, last = recorder.close()
        is_random = drew_since(state, like.device)
    if is_random:
        raise UnsupportedError(f"proofs do not cover {type(model).__name__}: it is random")
    if last is None or y is not last or y.shape[:1] != (2,):
        raise UnsupportedError(
            f"proofs do not cover {type(model).__name__}: it must return one tensor with a row "
            "for each sample, which torch's Python functions made from its input"
        )
    return Stack(stages, y.shape[1:])


class _Traced(Tensor):
    recorder: "_Recorder"
    plain: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        traced = next(leaf for leaf in iterate_leaves((args, kwargs)) if isinstance(leaf, cls))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if not inspect.isroutine(func):  # a torch.ops operator: any library may name one "linear"
            name = str(func)
        return traced.recorder.call(name, func, args, kwargs or {})

    def stand_in_for(self, op: Callable[..., Tensor], *args: Any) -> Any:
        """kanext's ops call this in place of their kernels."""
        return self.recorder.call(f"KAN {op.__name__}", op, (self, *args), {})


class _Recorder:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.stages: list[Stage] = []
        self.is_open, self._model, self._dtype = True, model, dtype
        self._names = {module: name for name, module in model.named_modules()}
        self._call_frame: FrameType | None = None
        self._call_index = 0

    def follow(self, plain: Tensor) -> _Traced:
        self.latest = plain.as_subclass(_Traced)
        self.latest.recorder, self.latest.plain = self, plain
        self._version = get_tensor_version(plain)
        return self.latest

    @property
    def was_changed_unseen(self) -> bool:
        return get_tensor_version(self.latest.plain) != self._version

    def close(self) -> tuple[list[Stage], Tensor | None]:
        """Gives the stages and their output, and lets go of all: hooks may keep what they saw."""
        found = self.stages, None if self.was_changed_unseen else self.latest
        vars(self).clear()
        self.is_open = False
        return found

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def run(x: Tensor | None = None) -> Any:
            given = map_leaves(_Traced, lambda t: t.plain if x is None else x, (args, kwargs))
            return func(*given[0], **given[1])

        converts_constant = name in ("to", "type_as") and not isinstance(args[0], _Traced)
        if name in _QUESTIONS or converts_constant or not self.is_open:
            return run()
        module = self._find_caller()
        try:
            if _is_in_compiled_hook():
                raise UnsupportedError(
                    ": it is called by a hook inside torch.compile, and compiled code skips hooks "
                    "that were added after its first call; pass the uncompiled model"
                )
            stages, y = self._stages(name, run, args, kwargs)
        except UnsupportedError as error:
            place = f"{type(module).__name__} {self._names[module]!r}".removesuffix(" ''")
            raise UnsupportedError(f"proofs do not cover {name} in {place}{error}") from None
        for stage in stages:
            self._add(stage, self._names[module])
        if y is self.latest.plain:  # it was done in place, or it did nothing
            self._version = get_tensor_version(y)
            return self.latest
        return self.follow(y)

    def _stages(
        self, name: str, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Stage], Tensor]:
        if (rule := operations.RULES.get(name)) is None:
            raise UnsupportedError("")
        traced = [leaf for leaf in iterate_leaves((args, kwargs)) if isinstance(leaf, _Traced)]
        if len(traced) > 1 or traced[0] is not self.latest:
            raise UnsupportedError(
                ": a value is used twice, as in a skip connection or by a base activation "
                "other than SiLU"
            )
        if self.was_changed_unseen:
            raise UnsupportedError(": its input was changed in place, outside Python")
        if not args or (args[0] is not self.latest and name not in operations.EITHER_SIDE):
            raise UnsupportedError(": the input must be its first argument")
        x = self.latest.plain
        with torch.no_grad():
            y = run()
        if not isinstance(y, Tensor) or y.dtype != x.dtype or y.device != x.device:
            raise UnsupportedError(": it must give one tensor of the same dtype and device")

        def constant(tensor: Tensor) -> Tensor:
            if isinstance(tensor, _Traced):
                return x
            if type(tensor) not in (Tensor, nn.Parameter):
                raise UnsupportedError(f": its constant is a {type(tensor).__name__}")
            if not tensor.is_floating_point():
                return tensor
            if not tensor.sum().isfinite():
                raise UnsupportedError(": a parameter or constant is NaN or infinite")
            return tensor.to(x.device, self._dtype, copy=self._dtype == torch.float64)

        args, kwargs = map_leaves(Tensor, constant, (args, kwargs))
        return rule(operations.Call(x, y, self._dtype, run), *args, **kwargs), y

    def _add(self, stage: Stage, name: str) -> None:
        """Rearrangements that follow each other become one, or none."""
        later, earlier = _order(stage), _order(self.stages[-1]) if self.stages else None
        # One that copies values has a gain, which the Lipschitz bound of its own layer needs.
        if later and earlier and len(earlier.index.unique()) == len(earlier.index):
            self.stages.pop()
            later = Select.of(earlier.index[later.index], earlier.inputs, self._dtype)
            stage = Affine(later, torch.zeros_like(later.weight))
        if not later or not later.index.equal(torch.arange(later.inputs).to(later.index)):
            stage.name, stage.call_index = name, self._call_index
            self.stages.append(stage)

    def _find_caller(self) -> nn.Module:
        """Return the innermost running module, and count its calls. Hooks would change its work."""
        for frame in _iterate_frames():
            is_module_call = frame.f_code is nn.Module.__call__.__code__
            if is_module_call and (module := frame.f_locals["self"]) in self._names:
                self._call_index += frame is not self._call_frame
                self._call_frame = frame
                assert isinstance(module, nn.Module)
                return module
        return self._model


def _iterate_frames() -> Iterator[FrameType]:
    """Yield the frames of the traced call, innermost first."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_code is not trace.__code__:
        yield frame


def _is_in_compiled_hook() -> bool:
    """Return True if the current call comes from a module hook that `torch.compile` encloses."""
    module_globals, is_in_hook = nn.Module.__call__.__globals__, False
    for frame in _iterate_frames():
        if is_compiled_call(frame):
            if is_in_hook:
                return True
        elif frame.f_back and frame.f_back.f_globals is module_globals is not frame.f_globals:
            is_in_hook |= frame.f_code.co_name != "forward"  # a module calls these two kinds only
    return False


def _order(stage: Stage) -> Select | None:
    """The map of a stage that only moves values."""
    linear = stage.linear if isinstance(stage, Affine) else None
    return linear if isinstance(linear, Select) and (linear.index >= 0).all() else None
