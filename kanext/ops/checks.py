"""The checks that stand between users' tensors and the kernels' raw pointers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kanext.ops.basis import FAMILIES, Basis
from kanext.ops.geometry import Geometry

HALF = (torch.float16, torch.bfloat16)
AUTOCAST_DTYPES = (*HALF, torch.float32)


def is_mixable(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether autocast may bring these dtypes together in one call."""
    return first == second or (first in AUTOCAST_DTYPES and second in AUTOCAST_DTYPES)


def check_alike(x: Tensor, name: str, other: Tensor, may_mix: bool = False) -> None:
    if other.dtype != x.dtype and not (may_mix and is_mixable(x.dtype, other.dtype)):
        raise TypeError(
            f"the input is {x.dtype} but {name} is {other.dtype}; convert one with .to(dtype)"
        )
    if other.device != x.device:
        raise ValueError(
            f"the input is on {x.device} but {name} is on {other.device}; move one with .to(device)"
        )


def check_is_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a torch.Tensor, not {type(x).__name__}")


def check_width(x: Tensor, inputs: int) -> None:
    if x.ndim == 0 or x.shape[-1] != inputs:
        found = x.shape[-1] if x.ndim else "missing"
        raise ValueError(
            f"the input's last dimension is {found}, but {inputs} features are expected"
        )


def check_batch(x: Tensor, shape: Sequence[int]) -> None:
    if x.shape[1:] != tuple(shape):
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, but this model was built for a batch of "
            f"{tuple(shape)}"
        )


def check_tensor(
    x: Tensor, name: str, tensor: Tensor | None, shape: tuple[int, ...], may_mix: bool = False
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {shape} is expected")
    check_alike(x, name, tensor, may_mix)


def check_family(family: object) -> None:
    if isinstance(family, type):
        raise TypeError(f"basis must be an instance, as in basis={family.__name__}()")
    if not callable(family) and family not in FAMILIES:
        raise ValueError(
            f"basis must be one of {FAMILIES} or a function of your own, not {family!r}"
        )


def check_basis(x: Tensor, grid: Tensor, basis: Basis, derivative: int = 0) -> None:
    check_family(basis.family)
    if derivative < 0:
        raise ValueError(f"derivative must be 0 or more, not {derivative}")
    precise = x.dtype in HALF and grid.dtype == torch.float32 and grid.device == x.device
    if not precise:
        check_alike(x, "the grid", grid)
    if not x.dtype.is_floating_point:
        raise TypeError(f"the input must be floating point, not {x.dtype}")
    if x.layout != torch.strided:
        raise TypeError(f"the input must be dense, not {x.layout}")
    if grid.ndim == 2:
        check_width(x, grid.shape[0])
    elif grid.ndim != 1:
        raise ValueError(f"the grid must be (points,) or (inputs, points), not {tuple(grid.shape)}")
    points = grid.shape[-1]
    if basis.family != "bspline":
        if points < (1 if basis.width else 2):
            raise ValueError(f"{points} centres are too few: give two, or one and a width")
    elif basis.degree < 1:
        raise ValueError(f"the spline degree must be at least 1, not {basis.degree}")
    elif points < basis.degree + 2:
        raise ValueError(f"degree {basis.degree} needs {basis.degree + 2} knots, not {points}")


def check_layer(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
) -> None:
    if weight.ndim != 3:
        raise ValueError(f"the weight must be (outputs, inputs, size), not {tuple(weight.shape)}")
    check_width(x, weight.shape[1])
    _check_parameters(x, grid, weight, scaler, base, basis)


def _check_parameters(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
) -> None:
    edges, size = tuple(weight.shape[:-1]), weight.shape[-1]
    check_alike(x, "the weight", weight, may_mix=True)  # outside autocast, the routing is stricter
    check_basis(x, grid, basis)
    if size != basis.size(grid):
        raise ValueError(
            f"the weight has {size} coefficients an edge, but the grid has {basis.size(grid)} "
            "basis functions"
        )
    check_tensor(weight, "the scaler", scaler, edges)
    check_tensor(weight, "the base weight", base, edges)


def check_images(x: Tensor, channels: int, axes: int) -> None:
    check_is_tensor(x)
    if x.ndim - axes not in (1, 2) or x.shape[-axes - 1] != channels or 0 in x.shape[-axes:]:
        size = ", ".join(["depth", "height", "width"][-axes:] if axes > 1 else ["length"])
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, but (batch, {channels}, {size}) or "
            f"({channels}, {size}) is expected, with no empty axis"
        )


def check_convolution(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
    geometry: Geometry,
) -> list[int]:
    """Returns the shape of y."""
    stride, before, after, dilation, groups, _ = geometry
    axes = len(stride)
    if not 1 <= axes <= 3 or weight.ndim != axes + 3 or x.ndim != axes + 2 or 0 in weight.shape:
        raise ValueError(
            f"no convolution over {axes} axes takes an input {tuple(x.shape)} and a weight "
            f"{tuple(weight.shape)}; the weight is (outputs, *kernel, inputs, size)"
        )
    if min(*stride, *dilation, groups) < 1 or min(*before, *after) < 0:
        raise ValueError(f"{geometry} holds a size that is too small")
    outputs, *kernel, inputs, _ = weight.shape
    if outputs % groups:
        raise ValueError(f"{groups} groups do not divide {outputs} output channels")
    check_images(x, inputs * groups, axes)
    _check_parameters(x.movedim(1, -1), grid, weight, scaler, base, basis)
    size = geometry.output_size(x.shape[2:], kernel)
    if min(size) < 1:
        least = [
            max(1, n - a - b) for n, a, b in zip(geometry.reach(kernel), before, after, strict=True)
        ]
        raise ValueError(
            f"the input's size is {tuple(x.shape[2:])}, but the kernel needs {tuple(least)} or more"
        )
    return [x.shape[0], outputs, *size]
