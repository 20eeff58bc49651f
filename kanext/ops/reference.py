"""The definition of every op in plain torch. It also serves whatever has no kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kanext.ops.basis import Basis, OwnBasis
from kanext.ops.geometry import Geometry

# Both bumps are exactly 0 this many widths out. Stopping there keeps inf * 0 away.
_FAR = 1000.0


def bspline(x: Tensor, knots: Tensor, degree: int, derivative: int) -> Tensor:
    """The Cox-de Boor recursion on half-open cells; its last `derivative` steps differentiate."""
    x = x.unsqueeze(-1)
    in_cell = (x >= knots[..., :-1]) & (x < knots[..., 1:])
    x = torch.where((x < knots[..., :1]) | (x > knots[..., -1:]), 0, x)  # keeps inf * 0 away
    values = in_cell * int(derivative <= degree) + 0 * x  # NaN stays NaN
    for step in range(1, degree + 1):
        start, end = knots[..., :-step], knots[..., step:]
        share = values / torch.where(end > start, end - start, 1)
        if step > degree - derivative:
            values = step * (share[..., :-1] - share[..., 1:])
        else:
            values = ((x - start) * share)[..., :-1] + ((end - x) * share)[..., 1:]
    return values


def rbf(u: Tensor, derivative: int) -> Tensor:
    """exp(-u² / 2), differentiated by the Hermite recurrence."""
    previous, value = torch.zeros_like(u), torch.exp(-0.5 * u * u)
    for n in range(derivative):
        previous, value = value, -u * value - n * previous
    return value


def rswaf(u: Tensor, derivative: int) -> Tensor:
    """1 - tanh²(u). With t = tanh(u), each derivative is (1 - t²) times a polynomial in t."""
    coefficients = [1]
    for _ in range(derivative):  # p -> ((1 - t²) p)'
        padded = [0, *coefficients, 0, 0]
        coefficients = [(n + 1) * (padded[n + 2] - padded[n]) for n in range(len(padded) - 2)]
    t = torch.tanh(u)
    polynomial = torch.zeros_like(t)
    for coefficient in reversed(coefficients):
        polynomial = polynomial * t + float(coefficient)
    # 1 - t² as a product, which does not cancel in the tails.
    return 4 * torch.sigmoid(2 * u) * torch.sigmoid(-2 * u) * polynomial


def silu(x: Tensor, derivative: int = 0) -> Tensor:
    """x σ(x), by Leibniz's rule. σ' is a quarter of `rswaf` at x / 2.

    torch's own has no Hessian under `no_grad`.
    """

    def sigmoid(order: int) -> Tensor:
        return rswaf(x / 2, order - 1).div(2 ** (order + 1)) if order else x.sigmoid()

    product = x * sigmoid(derivative)
    return product + derivative * sigmoid(derivative - 1) if derivative else product


def expand(x: Tensor, grid: Tensor, basis: Basis, derivative: int = 0) -> Tensor:
    """Every basis function, or its derivative in x: (..., inputs) -> (..., inputs, size)."""
    if not isinstance(basis.family, str):
        return _own(x, grid, basis.family)
    if basis.family == "bspline":
        return bspline(x, grid, basis.degree, derivative)
    width: Any = basis.width or (grid[..., -1:] - grid[..., :1]) / (grid.shape[-1] - 1)
    reach = _FAR * abs(width)
    u = (x.unsqueeze(-1) - grid).clamp(-reach, reach) / width
    bump = rbf if basis.family == "rbf" else rswaf
    return bump(u, derivative).div(width**derivative) if derivative else bump(u, 0)


def _own(x: Tensor, grid: Tensor, functions: OwnBasis) -> Tensor:
    low, high, size = grid[..., 0], grid[..., -1], grid.shape[-1]
    values = functions((2 * x - (low + high)) / (high - low), size)
    if values.shape != (*x.shape, size):
        raise ValueError(
            f"the basis gave {tuple(values.shape)} for an input {tuple(x.shape)} and size {size}; "
            "it must add a last dimension of that size"
        )
    return values


def scaled(weight: Tensor, scaler: Tensor | None) -> Tensor:
    return weight if scaler is None else weight * scaler.unsqueeze(-1)


def layer(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
    expand: Callable[[Tensor, Tensor, Basis], Tensor] = expand,
) -> Tensor:
    """y[o] = Σᵢ base[o, i] silu(x[i]) + scaler[o, i] Σⱼ weight[o, i, j] Bⱼ(x[i])"""
    y = F.linear(expand(x, grid, basis).flatten(-2), scaled(weight, scaler).flatten(1))
    return y if base is None else y + F.linear(silu(x), base)


def slide(
    x: Tensor, curves: Callable[[Tensor], Tensor], weight: Tensor, geometry: Geometry
) -> Tensor:
    """A plain convolution of curves(x), with padding before or after the curves."""
    values = curves(geometry.pad(x)) if geometry.zeros else geometry.pad(curves(x))
    return geometry.slide(values, weight)


def convolution(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
    geometry: Geometry,
    expand: Callable[[Tensor, Tensor, Basis], Tensor] = expand,
) -> Tensor:
    """`layer` at each tap of a kernel, summed. The weight is (outputs, *kernel, inputs, size)."""

    def expanded(x: Tensor) -> Tensor:
        return expand(x.movedim(1, -1), grid, basis).flatten(-2).movedim(-1, 1)

    y = slide(x, expanded, scaled(weight, scaler).flatten(-2), geometry)
    return y if base is None else y + slide(x, silu, base, geometry)
