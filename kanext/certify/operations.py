"""The torch functions that proofs cover. A rule turns a function's arguments into stages."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kanext import ops
from kanext.certify.curves import Curves
from kanext.certify.hulls import MAX_DEGREE
from kanext.certify.maps import Dense, Map, Scale, Select
from kanext.certify.stages import Affine, Clamp, Interval, MaxPool, Relu, Stage, UnsupportedError
from kanext.ops.basis import FAMILIES

Rule = Callable[..., list[Stage]]
_MIXES = ": it treats the samples of a batch differently, or mixes them"


class Call(NamedTuple):
    """A function made y from x, both of two samples. `run` repeats it on another input."""

    x: Tensor
    y: Tensor
    dtype: torch.dtype
    run: Callable[[Tensor], Tensor]

    @property
    def inputs(self) -> int:
        return self.x.numel() // 2

    @property
    def outputs(self) -> int:
        return self.y.numel() // 2

    def spread(self, value: Tensor | float, axes: int = 0) -> Tensor:
        """A constant for each output of a sample; `axes` of y follow its last dimension."""
        tensor = torch.as_tensor(value, dtype=self.dtype, device=self.x.device)
        first, second = tensor[(..., *[None] * axes)].expand(self.y.shape).reshape(2, -1).unbind()
        if not first.to(self.x.dtype).isfinite().all():
            raise UnsupportedError(
                f": a parameter or constant is NaN or infinite in {self.x.dtype}"
            )
        if not torch.equal(first, second):
            raise UnsupportedError(_MIXES)
        return first

    def check_batched(self, axes: int) -> None:
        """For a function of the last `axes` dimensions alone."""
        if self.x.ndim <= axes or self.x.shape[: self.x.ndim - axes].numel() % 2:
            raise UnsupportedError(_MIXES)

    def numbers(self) -> Tensor:
        """The number of each value of x, in its place."""
        numbers = torch.arange(self.x.numel(), dtype=torch.float64, device=self.x.device)
        return torch.empty_like(self.x, dtype=torch.float64).copy_(numbers.view(self.x.shape))


def _selection(call: Call, moved: Tensor, fill: float = 0) -> Affine:
    """`moved` holds numbers of the values of x, and -1 for `fill`."""
    first, second = moved.long().reshape(2, -1) if moved.numel() % 2 == 0 else (moved, moved)
    if not torch.equal(torch.where(first < 0, first, first + call.inputs), second):
        raise UnsupportedError(_MIXES)
    return Affine(Select.of(first, call.inputs, call.dtype), (first < 0).to(call.dtype) * fill)


def _nothing(call: Call, *_: Any, **__: Any) -> list[Stage]:
    return []


def _move(call: Call, *_: Any, **__: Any) -> list[Stage]:
    return [_selection(call, call.run(call.numbers()))]


def _pad(
    call: Call, _: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> list[Stage]:
    moved = F.pad(call.numbers(), pad, mode, -1 if mode == "constant" else None)
    if not math.isfinite(value or 0):
        raise UnsupportedError(": a parameter or constant is NaN or infinite")
    return [_selection(call, moved, value or 0)]


def _dropout(
    call: Call, _: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> list[Stage]:
    if training and p:
        raise UnsupportedError(": it is random")
    return []


def _line(call: Call, factor: Tensor | float, shift: Tensor | float) -> list[Stage]:
    if call.y.shape != call.x.shape:
        raise UnsupportedError(": its constant is larger than its input")
    return [Affine(Scale.of(call.spread(factor)), call.spread(shift))]


def _add(call: Call, first: Any, second: Any, *, alpha: float = 1) -> list[Stage]:
    return _line(call, 1, alpha * second) if first is call.x else _line(call, alpha, first)


def _subtract(call: Call, first: Any, second: Any, *, alpha: float = 1) -> list[Stage]:
    return _add(call, first, second, alpha=-alpha)


def _multiply(call: Call, first: Any, second: Any) -> list[Stage]:
    return _line(call, second if first is call.x else first, 0)


def _divide(call: Call, _: Tensor, divisor: Any, rounding_mode: Any = None) -> list[Stage]:
    if rounding_mode is not None:
        raise UnsupportedError(": it rounds")
    return _line(call, torch.as_tensor(divisor, dtype=call.dtype).reciprocal(), 0)


def _clamp(call: Call, *_: Any, **named: Any) -> list[Stage]:
    if call.y.shape != call.x.shape or "out" in named:
        raise UnsupportedError(": it must keep the shape of its input, and take no out=")
    # The function itself gives its limits, as rounded to the dtype of x.
    limits = torch.stack([call.run(torch.full_like(call.x, end)) for end in (-math.inf, math.inf)])
    first, second = limits.detach().reshape(2, 2, -1).to(call.dtype).unbind(1)
    if first.isnan().any():
        raise UnsupportedError(": a limit is NaN")
    if not torch.equal(first, second):
        raise UnsupportedError(_MIXES)
    return [Clamp(Interval(*first))]


def _batch_norm(
    call: Call,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Stage]:
    if training:
        raise UnsupportedError(": it has no running statistics, so it mixes the samples")
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    factors, lost, added = (
        call.spread(part, x.ndim - 2) for part in (factor, factor * mean, _or_zero(bias))
    )
    return [Affine(Scale.of(factors), added - lost, added.abs() + lost.abs())]


def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Stage]:
    call.check_batched(1)
    matrix = weight.reshape(-1, x.shape[-1])
    return [Affine(Dense.of(matrix, call.inputs // x.shape[-1]), call.spread(_or_zero(bias)))]


def _convolve(
    axes: int, call: Call, x: Tensor, weight: Tensor, bias: Any = None, *rest: Any, **named: Any
) -> list[Stage]:
    def function(x: Tensor, weight: Tensor) -> Tensor:
        y: Tensor = getattr(F, f"conv{axes}d")(x, weight, None, *rest, **named)
        return y

    call.check_batched(axes + 1)
    linear = Map(function, weight, x.shape[1:], call.inputs, call.outputs, weight[0].numel())
    return [Affine(linear, call.spread(_or_zero(bias), axes))]


def _average(call: Call, axes: int) -> list[Stage]:
    """Any pooling of the last `axes` dimensions by weights that are not negative."""
    call.check_batched(axes)
    one, shape = call.x.new_ones((), dtype=call.dtype), call.x.shape[1:]
    fan_in = call.x.shape[-axes:].numel()  # no window holds more
    linear = Map(lambda x, _: call.run(x), one, shape, call.inputs, call.outputs, fan_in)
    return [Affine(linear, call.spread(0))]


def _average_pool(axes: int, call: Call, *_: Any, **__: Any) -> list[Stage]:
    if (call.run(torch.ones_like(call.x)) < 0).any():
        raise UnsupportedError(": its divisor is negative")
    return _average(call, axes)


def _mean(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> list[Stage]:
    dims = [dim] if isinstance(dim, int) else dim or [0]
    return _average(call, x.ndim - min(axis % x.ndim for axis in dims))


def _max_pool(
    axes: int,
    call: Call,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **_: Any,
) -> list[Stage]:
    settings = (kernel_size, stride or kernel_size, padding, dilation)
    each = torch.stack([torch.tensor(setting).expand(axes) for setting in settings], 1).tolist()
    taps = []
    for inputs, outputs, (kernel, step, pad, gap) in zip(
        x.shape[-axes:], call.y.shape[-axes:], each, strict=True
    ):
        places = torch.arange(outputs)[:, None] * step - pad + torch.arange(kernel) * gap
        inside = (places >= 0) & (places < inputs)
        if not inside.any(1).all():
            raise UnsupportedError(": a window holds only padding")
        taps.append(torch.where(inside, places, places.masked_fill(~inside, 0).amax(1, True)))
    return _windows(call, taps)


def _adaptive_max_pool(axes: int, call: Call, x: Tensor, *_: Any, **__: Any) -> list[Stage]:
    taps = []
    for inputs, outputs in zip(x.shape[-axes:], call.y.shape[-axes:], strict=True):
        first = torch.arange(outputs)[:, None] * inputs // outputs
        last = (torch.arange(1, outputs + 1)[:, None] * inputs - 1) // outputs
        taps.append((first + torch.arange(int((last - first).max()) + 1)).minimum(last))
    return _windows(call, taps)


def _windows(call: Call, taps: list[Tensor]) -> list[Stage]:
    """`taps` holds, for each pooled axis, the places (outputs, taps) that each output looks at."""
    call.check_batched(len(taps))
    size = call.x.shape[-len(taps) :]
    windows = torch.arange(call.inputs // size.numel())[:, None]
    for length, places in zip(size, taps, strict=True):
        windows = (windows[:, None, :, None] * length + places[:, None]).flatten(2).flatten(0, 1)
    return [MaxPool(windows.to(call.x.device), call.inputs)]


def _check_basis(grid: Tensor, basis: ops.Basis) -> None:
    if basis.family not in FAMILIES or basis.degree > MAX_DEGREE:
        raise UnsupportedError(f": its basis must be one of {FAMILIES}, up to degree {MAX_DEGREE}")
    if basis.family == "bspline" and (grid.diff() < 0).any():
        raise UnsupportedError(": its knots decrease; sort the grid along its last dimension")


def _kan_layer(call: Call, x: Tensor, *layer: Any) -> list[Stage]:
    call.check_batched(1)
    grid, weight, scaler, base, basis = layer
    _check_basis(grid, basis)
    return [Curves(grid, weight, scaler, base, basis, call.inputs)]


def _kan_convolution(call: Call, x: Tensor, *layer: Any) -> list[Stage]:
    call.check_batched(x.ndim - 1)
    grid, weight, scaler, base, basis, geometry = layer
    _check_basis(grid, basis)
    numbers = call.numbers()
    if geometry.zeros:
        numbers, none = F.pad(numbers, geometry.padding(), value=-1), (0,) * (x.ndim - 2)
        geometry = geometry._replace(before=none, after=none)
    sizes = numbers.numel() // 2, geometry, numbers.shape[2:]
    return [
        _selection(call, numbers.movedim(1, -1)),
        Curves(grid, weight, scaler, base, basis, *sizes),
    ]


def _or_zero(bias: Tensor | None) -> Tensor | float:
    return 0 if bias is None else bias


def _named(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


EITHER_SIDE = (
    "add",
    "sub",
    "mul",
    "__add__",
    "__sub__",
    "__mul__",
    "maximum",
    "minimum",
    "max",
    "min",
)
RULES: dict[str, Rule] = {
    **_named(_nothing, "clone contiguous detach to float double type_as"),
    **_named(_move, "view reshape flatten unflatten squeeze unsqueeze __getitem__"),
    **_named(_move, "permute transpose movedim flip"),
    **_named(_dropout, "dropout dropout1d dropout2d dropout3d"),
    **_named(_add, "add add_ __add__ __radd__ __iadd__"),
    **_named(_subtract, "sub sub_ __sub__ __isub__"),
    **_named(_multiply, "mul mul_ __mul__ __rmul__ __imul__"),
    **_named(_divide, "div div_ __truediv__ __itruediv__ __idiv__"),
    "__rsub__": lambda call, x, minuend: _line(call, -1, minuend),
    "neg": lambda call, x: _line(call, -1, 0),
    **_named(lambda call, *_, **__: [Relu(call.inputs)], "relu relu_"),
    **_named(_clamp, "clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_"),
    **_named(_clamp, "hardtanh hardtanh_ relu6 maximum minimum max min"),
    "pad": _pad,
    "mean": _mean,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "KAN layer": _kan_layer,
    "KAN convolution": _kan_convolution,
    **{
        f"{name}{axes}d": partial(rule, axes)
        for axes in (1, 2, 3)
        for name, rule in (
            ("conv", _convolve),
            ("avg_pool", _average_pool),
            ("adaptive_avg_pool", _average_pool),
            ("max_pool", _max_pool),
            ("adaptive_max_pool", _adaptive_max_pool),
        )
    },
}
