"""The bases, their derivatives and the layers as functions.

A grid is (points,), shared by an x of any shape, or (inputs, points), one row for each entry of x's
last dimension. The bases return x's shape with one more dimension, for the functions.
"""

import math

from torch import Tensor

from kanext import ops
from kanext._torch_compat import can_bypass_dispatcher
from kanext.ops.checks import check_is_tensor
from kanext.ops.routing import sort_trainable_knots
from kanext.ops.sliding import Sizes, Sliding

__all__ = ["bspline_basis", "kan_conv", "kan_linear", "rbf_basis", "rswaf_basis"]


def _basis(family: str, grid: Tensor, degree: int = 0, width: float | None = None) -> ops.Basis:
    _check_points(grid, family, width)
    if family == "bspline":
        if width is not None:
            raise ValueError("B-splines take no width; their knots set it")
        return ops.Basis(family, degree)
    if isinstance(width, Tensor):
        raise TypeError("width must be a number; to train it, divide x and the centres by it")
    if width is not None and not 0 < width < math.inf:
        raise ValueError(f"width must be positive and finite, not {width}")
    return ops.Basis(family, width=float(width or 0))


def _check_points(grid: Tensor, family: str, width: float | None) -> None:
    if not isinstance(grid, Tensor):
        raise TypeError(f"the grid must be a torch.Tensor, not {type(grid).__name__}")
    # Reading the values would make a GPU wait, and would stop a tracer.
    if not (grid.is_cpu and can_bypass_dispatcher([grid])) or grid.ndim == 0 or grid.shape[-1] < 2:
        return
    if not grid.isfinite().all():
        raise ValueError("the grid holds NaN or infinite values")
    if family == "bspline" and (sort_trainable_knots(grid, ops.Basis(family)).diff() < 0).any():
        raise ValueError("the knots must not decrease along the grid's last dimension")
    if family != "bspline" and width is None and (grid[..., 0] == grid[..., -1]).any():
        raise ValueError("the first and last centres are equal, so give a width")


def bspline_basis(x: Tensor, knots: Tensor, degree: int = 3, *, derivative: int = 0) -> Tensor:
    """The points - degree - 1 B-splines on non-decreasing knots; zero outside [first, last)."""
    return ops.expand(x, knots, _basis("bspline", knots, degree), derivative)


def rbf_basis(
    x: Tensor, centres: Tensor, width: float | None = None, *, derivative: int = 0
) -> Tensor:
    """exp(-u² / 2) with u = (x - centre) / width; the width defaults to the mean spacing."""
    return ops.expand(x, centres, _basis("rbf", centres, width=width), derivative)


def rswaf_basis(
    x: Tensor, centres: Tensor, width: float | None = None, *, derivative: int = 0
) -> Tensor:
    """1 - tanh²(u) with u = (x - centre) / width; the width defaults to the mean spacing."""
    return ops.expand(x, centres, _basis("rswaf", centres, width=width), derivative)


def kan_linear(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None = None,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    basis: str = "bspline",
    degree: int = 3,
    width: float | None = None,
) -> Tensor:
    """One KAN layer, without ever holding the expanded basis.

    y[o] = bias[o] + Σᵢ base_weight[o, i] silu(x[i]) + scaler[o, i] Σⱼ weight[o, i, j] Bⱼ(x[i])

    x is (..., inputs), weight (outputs, inputs, functions) and the result (..., outputs).
    """
    return ops.layer(x, grid, weight, scaler, base_weight, _basis(basis, grid, degree, width), bias)


def kan_conv(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None = None,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    basis: str = "bspline",
    degree: int = 3,
    width: float | None = None,
) -> Tensor:
    """`kan_linear` at each tap of a kernel that slides over one, two or three axes, summed.

    x is (batch, channels, *size), the grid has a row for each channel, weight is (outputs, *kernel,
    channels / groups, functions) and the result (batch, outputs, *size).
    """
    kernel = weight.shape[1:-2]
    if not 1 <= len(kernel) <= 3:
        raise ValueError(
            f"the weight must be (outputs, *kernel, inputs, size), not {tuple(weight.shape)}"
        )
    sliding = Sliding.checked(kernel, stride, padding, dilation, padding_mode)
    check_is_tensor(x)
    x, geometry = sliding.prepare(x, kernel, groups)
    functions = _basis(basis, grid, degree, width)
    return ops.convolution(x, grid, weight, scaler, base_weight, functions, geometry, bias)
