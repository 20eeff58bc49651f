"""Placing knots and centres, and carrying curves from one grid to another."""

import torch
from torch import Tensor

from kanext import ops

_CHUNK_VALUES = 1 << 22  # of an expanded basis held at once
# A change of coefficients, of length 1, counts as seen if the squares of its effects sum to this.
_LEAST_EVIDENCE = 1e-2
_ROUNDING = 1e-10
_HEADROOM = 0.1  # of a widened range, so that the next batch seldom widens it again


def uniform_grid(basis: ops.Basis, low: float, high: float, cells: int, order: int) -> Tensor:
    """The grid of `cells + order` functions over [low, high], in float64."""
    if basis.family != "bspline":
        return torch.linspace(low, high, cells + order, dtype=torch.float64, device="cpu")
    steps = torch.arange(-order, cells + order + 1, dtype=torch.float64, device="cpu")
    return low + steps * ((high - low) / cells)


def sort_knots(basis: ops.Basis, grid: Tensor) -> Tensor:
    """Training may reorder B-spline knots. The centres of other bases keep their order."""
    return grid.sort().values if basis.family == "bspline" else grid


def inner(basis: ops.Basis, grid: Tensor) -> Tensor:
    """The points within the grid's range: all but the knots that B-splines add at each end."""
    return sort_knots(basis, grid)[:, basis.degree : grid.shape[1] - basis.degree]


def fitted_grid(
    basis: ops.Basis, x: Tensor, cells: int, order: int, uniform_share: float, margin: float
) -> Tensor:
    """A grid for each column of x.

    Knots blend even spacing with the quantiles, and go on for `order` even steps each side.
    Centres are evenly spaced, because all the bumps of an input have one width.
    """
    ranks = torch.linspace(0, len(x) - 1, cells + 1, dtype=torch.float64, device=x.device).long()
    columns = x.split(max(1, _CHUNK_VALUES // len(x)), dim=1)
    quantiles = torch.cat([_sorted_rows(part.T)[:, ranks] for part in columns]).double()
    # Wide enough that a constant column's grid does not round to a single point.
    resolution = torch.finfo(x.dtype).eps * quantiles.abs().amax(1, keepdim=True).clamp(min=1e-3)
    margins = (2 * resolution).clamp(min=margin)
    low, high = quantiles[:, :1] - margins, quantiles[:, -1:] + margins
    even = low + (high - low) * uniform_grid(basis, 0, 1, cells, order).to(x.device)
    if basis.family == "bspline":
        pull = (1 - uniform_share) * (quantiles - even[:, order:-order])
        even = even + torch.nn.functional.pad(pull, (order, order), mode="replicate")
    return even.cummax(1).values.to(x.dtype)  # rounding must not put tied knots out of order


def _sorted_rows(rows: Tensor) -> Tensor:
    if not rows.is_cpu or rows.dtype == torch.bfloat16:
        return rows.sort().values
    copy = rows.clone(memory_format=torch.contiguous_format)
    copy.numpy().sort()  # vectorised, and many times as fast as torch's
    return copy


def resized_grid(basis: ops.Basis, grid: Tensor, more: int) -> Tensor:
    """`more` points in the same range, as dense in each part of it as the old ones.

    The knots beyond the range stay, so a multiple of the cells keeps every old knot.
    """
    grid = sort_knots(basis, grid)
    old = inner(basis, grid).double()
    cells = old.shape[1] - 1
    steps = torch.arange(cells + more, device=grid.device) * cells
    cell, share = steps // (cells + more), (steps % (cells + more)).double() / (cells + more)
    new = torch.lerp(old[:, cell], old[:, cell + 1], share).to(grid.dtype)
    return torch.cat([grid[:, : basis.degree], new, grid[:, -basis.degree - 1 :]], 1)


def widened_grid(basis: ops.Basis, grid: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """An even grid whose range holds the old one, and each input's least and most."""
    low, high = inner(basis, grid)[:, [0, -1]].double().T
    headroom = _HEADROOM * (high.maximum(most) - low.minimum(least))
    new_low = torch.where(least < low, least - headroom, low)
    new_high = torch.where(most > high, most + headroom, high)
    even = uniform_grid(basis, 0, 1, basis.size(grid) - basis.degree, basis.degree).to(low)
    return torch.lerp(new_low[:, None], new_high[:, None], even).to(grid.dtype)


def transfer(basis: ops.Basis, old: Tensor, new: Tensor, x: Tensor | None = None) -> Tensor:
    """(inputs, new size, old size): each old function's least-squares fit on x by the new ones.

    What x leaves open, or all but open, is fitted to points spread over the new range instead.
    Fitted to x, it would swing wildly between the samples.
    """
    old, new = sort_knots(basis, old), sort_knots(basis, new)  # `new` may hold rows of `old`
    size = basis.size(new)
    matrices = torch.eye(size, basis.size(old), dtype=torch.float64, device=new.device).repeat(
        len(new), 1, 1
    )
    moved = torch.arange(len(new), device=new.device)
    if old.shape == new.shape:
        moved = moved[(old != new).any(1)]
    step = max(1, _CHUNK_VALUES // max(size * size, 256 * size, 0 if x is None else len(x)))
    for some in moved.split(step) if len(moved) else ():
        matrices[some] = _transfer(
            basis, old[some].double(), new[some].double(), x if x is None else x[:, some]
        )
    return matrices


def apply_transfer(matrices: Tensor, weight: Tensor) -> Tensor:
    """Multiply each edge's coefficients by the `transfer` matrix of its input, in float64."""
    matrices = matrices.unflatten(0, (-1, weight.shape[-2]))
    by_group = weight.double().reshape(len(matrices), -1, *weight.shape[-2:])
    return torch.einsum("ginj,goij->goin", matrices, by_group).reshape(*weight.shape[:-1], -1)


def _transfer(basis: ops.Basis, old: Tensor, new: Tensor, x: Tensor | None) -> Tensor:
    per_cell = (basis.degree + 3) * -(-old.shape[1] // new.shape[1])
    points, evidence = (
        (spread_points(new, per_cell), _ROUNDING) if x is None else (x, _LEAST_EVIDENCE)
    )
    stages = [_products(basis, points, old, new)]
    gram, moments = stages[0]
    if not torch.linalg.cholesky_ex(gram - evidence * torch.eye(gram.shape[1]).to(gram)).info.any():
        return torch.cholesky_solve(moments, torch.linalg.cholesky(gram))  # nothing is left open
    if x is not None:
        stages.insert(0, _products(basis, spread_points(inner(basis, new), per_cell), old, new))
    fit = _first_guess(basis, old, new)
    for gram, moments in stages:
        inverse = torch.linalg.pinv(gram, atol=evidence, rtol=1e-11, hermitian=True)
        fit = fit + inverse @ (moments - gram @ fit)
    return fit


def _first_guess(basis: ops.Basis, old: Tensor, new: Tensor) -> Tensor:
    """A spline's coefficient is near its value at the mean of that function's inner knots."""
    if basis.family != "bspline":
        return new.new_zeros(len(new), basis.size(new), basis.size(old))
    middles = new[:, 1:-1].unfold(1, basis.degree, 1).mean(-1)
    return ops.expand(middles.T, old, basis).transpose(0, 1)


def spread_points(grid: Tensor, per_cell: int) -> Tensor:
    """(points, inputs): points in each cell of a grid."""
    shares = torch.linspace(0, 1, per_cell, dtype=grid.dtype, device=grid.device)
    return torch.lerp(grid.T[:-1], grid.T[1:], shares[:, None, None]).flatten(0, 1)


def _products(basis: ops.Basis, x: Tensor, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Summed over the rows of x, the new functions times the new, and times the old."""
    size = basis.size(new)
    gram, moments = (new.new_zeros(len(new), size, basis.size(grid)) for grid in (new, old))
    for rows in x.split(max(1, _CHUNK_VALUES // 8 // (len(new) * size))):
        rows = rows.double()
        values, before = (ops.expand(rows, grid, basis).transpose(0, 1) for grid in (new, old))
        gram.baddbmm_(values.mT, values)
        moments.baddbmm_(values.mT, before)
    return gram, moments
