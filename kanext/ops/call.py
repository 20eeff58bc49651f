"""A checked call, in the form that the native module takes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kanext._native import MAX_DEGREE, MAX_DERIVATIVE
from kanext.ops.basis import FAMILIES, Basis
from kanext.ops.checks import check_basis, check_convolution, check_layer
from kanext.ops.geometry import Geometry

# In the order of `Dtype` in csrc/layer.h.
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Checks take longer than a small layer's kernel, so each combination of shapes, dtypes and devices
# is checked once.
_checked: dict[tuple[Any, ...], Any] = {}
_MAX_CHECKED = 4096
_MAX_GRID_POINTS = 2**29  # a padded row of packed weights is indexed with 32 bits


def has_kernel(basis: Basis, derivative: int = 0) -> bool:
    return (
        isinstance(basis.family, str)
        and basis.degree <= MAX_DEGREE
        and derivative <= MAX_DERIVATIVE
    )


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def strided(matrix: Tensor) -> tuple[int, ...]:
    """`Strided` of csrc/layer.h."""
    return matrix.data_ptr(), *matrix.stride()


class Sizes(NamedTuple):
    """The part of csrc/layer.h's `Layer` that is not addresses."""

    dtype: int
    family: int
    degree: int
    width: float
    rows: int
    inputs: int
    outputs: int
    grid_stride: int
    points: int
    size: int


class Call:
    """A layer on a matrix x or, without a weight, just its basis. It keeps the tensors alive."""

    __slots__ = ("native", "sizes", "tensors", "x")

    def __init__(self, x: Tensor, *rest: Any) -> None:
        """`rest` is grid, weight, scaler, base and the fields of a `Basis`."""
        tensors, basis = rest[:4], rest[4:]
        sizes = _once(_check, x, tensors, basis)
        self._bind(sizes, x, _prepare_tensors(x, tensors))

    def _bind(self, sizes: Sizes, x: Tensor, tensors: Sequence[Any]) -> None:
        self.x, self.sizes, self.tensors = x, sizes, tensors
        self.native = sizes, strided(x), [0 if t is None else t.data_ptr() for t in tensors]

    @classmethod
    def checked_before(cls, sizes: Sizes, x: Tensor, *tensors: Any) -> Self:
        call = cls.__new__(cls)
        call._bind(sizes, x, tensors)
        return call

    @property
    def basis(self) -> Basis:
        return Basis(FAMILIES[self.sizes.family], self.sizes.degree, self.sizes.width)

    @property
    def terms(self) -> int:
        """The basis functions of an input, and one more if there is a base weight."""
        return self.sizes.size + (self.tensors[3] is not None)

    def replace_input(self, x: Tensor, grid: Tensor | None = None) -> "Call":
        """The same call on part of x or, for the basis alone, on a checked x and grid."""
        sizes = self.sizes._replace(rows=x.shape[0], inputs=x.shape[1])
        first = self.tensors[0] if grid is None else grid
        return self.checked_before(sizes, x, first, *self.tensors[1:])


class Convolution:
    """A checked convolution, from the arguments of its operator."""

    def __init__(self, x: Tensor, grid: Tensor, *rest: Any) -> None:
        weight, scaler, base = self.parameters = rest[:3]
        self.basis, self.geometry = Basis(*rest[3:6]), Geometry(*rest[6:])
        settings = self.basis, *map(tuple, self.geometry[:4]), *self.geometry[4:]
        self.shape: list[int]
        self.sizes: Sizes  # of one group, with a row for each image
        self.shape, self.sizes = _once(_check_sliding, x, (grid, weight, scaler, base), settings)
        self.x, self.grid = x, grid.contiguous()
        self.outputs, *self.kernel, self._inputs, _ = weight.shape

    @cached_property
    def tensors(self) -> list[Any]:
        """The grid and the parameters, as in a `Call`."""
        return _prepare_tensors(self.x, (self.grid, *self.parameters))

    @property
    def native(self) -> tuple[Any, ...]:
        return self.sizes, strided(self.x)[:3], list(map(address, self.tensors))

    def linear(self, taps: tuple[slice, ...] = (), all_groups: bool = False) -> Call:
        """The layer, on no rows, from a group's channels to each output channel and tap.

        It covers the first group's outputs, and the other groups' follow them in memory.
        """
        parameters = [
            None
            if t is None
            else (t[taps] if taps else t).contiguous().flatten(0, len(self.kernel))
            for t in self.parameters
        ]
        if not all_groups and self.geometry.groups > 1:
            parameters = [
                t if t is None else t[: len(t) // self.geometry.groups] for t in parameters
            ]
        grid = (
            self.grid[: self._inputs]
            if self.grid.ndim == 2 and self.geometry.groups > 1
            else self.grid
        )
        return Call(self.x.new_empty(0, self._inputs), grid, *parameters, *self.basis)


def _prepare_tensors(x: Tensor, tensors: tuple[Any, ...]) -> list[Any]:
    if x.itemsize < 4:  # half-precision kernels compute in float32, and take their grid in it
        tensors = tensors[0].float(), *tensors[1:]
    return [t if t is None else t.contiguous() for t in tensors]


def _once(
    check: Callable[..., Any], x: Tensor, tensors: tuple[Any, ...], settings: tuple[Any, ...]
) -> Any:
    kinds = [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]
    key = (x.shape, x.dtype, x.device, settings, *kinds)
    if type(x) is not Tensor:  # the sizes of a compiler's tensors may be symbols
        return check(x, tensors, settings)
    if (result := _checked.get(key)) is None:
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        result = _checked[key] = check(x, tensors, settings)
    return result


def _check_sliding(
    x: Tensor, tensors: tuple[Any, ...], settings: tuple[Any, ...]
) -> tuple[list[int], Sizes]:
    (grid, weight, scaler, base), basis, geometry = tensors, settings[0], Geometry(*settings[1:])
    shape = check_convolution(x, grid, weight, scaler, base, basis, geometry)
    return shape, _get_sizes(x, grid, basis, weight.shape[-2], weight.shape[0] // geometry.groups)


def _check(x: Tensor, tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> Sizes:
    (grid, weight, scaler, base), basis = tensors, Basis(*settings)
    if weight is None:
        check_basis(x, grid, basis)
    else:
        check_layer(x, grid, weight, scaler, base, basis)
    if x.ndim != 2:
        raise ValueError(f"no kernel takes a {x.ndim}-D input")
    return _get_sizes(x, grid, basis, x.shape[1], 0 if weight is None else len(weight))


def _get_sizes(x: Tensor, grid: Tensor, basis: Basis, inputs: int, outputs: int) -> Sizes:
    if x.dtype not in DTYPES or not has_kernel(basis):
        raise ValueError(f"no kernel takes a {x.dtype} input and {basis}")
    points = grid.shape[-1]
    if inputs * points > _MAX_GRID_POINTS:
        raise ValueError(
            f"{inputs} inputs of {points} grid points exceed the limit of 2**29 in all"
        )
    kind = DTYPES.index(x.dtype), FAMILIES.index(str(basis.family)), basis.degree, basis.width
    grid_stride = points if grid.ndim == 2 else 0
    return Sizes(*kind, x.shape[0], inputs, outputs, grid_stride, points, basis.size(grid))
