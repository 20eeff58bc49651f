"""The terms of a curve on an interval, enclosed by a few points.

An input's terms (its basis functions, and SiLU) trace a path as x crosses its interval. That is cut
into pieces, each term is written as a polynomial on each piece, and a polynomial lies in the convex
hull of its Bernstein coefficients. So any weighted sum of the terms, less any line, is at least its
least value at those points. B-splines are such polynomials. The other terms leave a remainder.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kanext import ops
from kanext.certify.stages import Interval
from kanext.ops import reference

MAX_DEGREE = 8  # up to which the points' own rounding stays below _ROUNDING
_ROUNDING = 2.0**-30
_TAYLOR_DEGREE = 3
_STEEPEST_FOURTH = {"silu": 0.5, "rbf": 3.0, "rswaf": 16.0}  # the size of the 4th derivative
_SILU_CUTS = 8  # whole numbers on each side of 0
_BUMP_CUTS = 8  # half widths beyond the outer centres


class Hull(NamedTuple):
    """The path (x, terms) lies in the hull of these points, give or take `remainder`."""

    x: Tensor  # (samples, inputs, points), from the low end to the high end
    terms: Tensor  # (samples, inputs, points, terms)
    remainder: Tensor  # (samples, inputs, terms)


class Terms(NamedTuple):
    """Those of each input. `grid` is (inputs, points); SiLU comes last."""

    grid: Tensor
    basis: ops.Basis
    has_silu: bool

    @property
    def number(self) -> int:
        return self.basis.size(self.grid) + self.has_silu

    @property
    def degree(self) -> int:
        return max(self.basis.degree, _TAYLOR_DEGREE)

    @property
    def width(self) -> Tensor:
        """Of the bumps, as (inputs, 1)."""
        spacing = (self.grid[:, -1:] - self.grid[:, :1]).abs() / max(1, self.grid.shape[1] - 1)
        return torch.full_like(spacing, self.basis.width) if self.basis.width else spacing

    def at(self, x: Tensor, derivative: int = 0) -> Tensor:
        """(..., inputs) -> (..., inputs, terms)"""
        values = ops.expand(x, self.grid, self.basis, derivative)
        return (
            torch.cat([values, reference.silu(x, derivative)[..., None]], -1)
            if self.has_silu
            else values
        )

    def cuts(self) -> Tensor:
        """Where pieces end: sorted rows between -inf and inf."""
        grid = cuts = self.grid
        if self.basis.family != "bspline":
            first, last = grid.aminmax(dim=1, keepdim=True)
            shares = torch.linspace(0, 1, 2 * grid.shape[1] - 1).to(grid)
            beyond = torch.arange(1, _BUMP_CUTS + 1).to(grid) * self.width / 2
            cuts = torch.cat([first - beyond, first.lerp(last, shares), last + beyond], 1)
        cuts = F.pad(F.pad(cuts.sort().values, (1, 0), value=-math.inf), (0, 1), value=math.inf)
        if not self.has_silu:
            return cuts
        whole = torch.arange(-_SILU_CUTS, _SILU_CUTS + 1).to(grid).repeat(len(grid), 1)
        cell = cuts.diff().gather(1, torch.searchsorted(cuts, whole) - 1)
        return torch.cat([cuts, whole.masked_fill_(cell <= 1, math.inf)], 1).sort().values

    def hull(self, box: Interval, cuts: Tensor, splits: int = 1, derivative: int = 0) -> Hull:
        """Of the terms or of their slopes. More `splits` of each piece give a closer hull."""
        start, end = _pieces(box, cuts, splits)
        middle = (start + end) / 2
        middle = torch.where(middle < end, middle, start)  # a spline's cell excludes its right end
        radius = torch.maximum(middle - start, end - middle) * (1 + 2.0**-50)
        orders = range(self.degree + 1)
        series = torch.stack([self.at(middle, derivative + order) for order in orders])
        remainder = torch.zeros_like(series[0])
        size = self.basis.size(self.grid)
        if self.basis.family != "bspline":
            offsets = middle[..., None] - self.grid
            parts = series[..., :size], remainder[..., :size]
            _truncate(str(self.basis.family), *parts, offsets, radius, self.width, derivative)
        if self.has_silu:
            parts = series[..., size:], remainder[..., size:]
            _truncate("silu", *parts, middle[..., None], radius, 1, derivative)
        for order in orders[1:]:
            series[order] *= (radius**order / math.factorial(order))[..., None]
        terms = torch.einsum("pk,kbnit->binpt", _bernstein(self.degree).to(series), series)
        x = middle.mT[..., None] + radius.mT[..., None] * torch.linspace(
            -1, 1, len(orders), dtype=radius.dtype, device=radius.device
        )
        terms = terms.flatten(2, 3).contiguous()
        return Hull(x.flatten(2), terms, remainder.amax(1) + _ROUNDING * (1 + terms.abs().amax(2)))


def piece_counts(box: Interval, cuts: Tensor) -> tuple[Tensor, Tensor]:
    """The cut before each interval's first piece, and how many it has: (inputs, samples)."""
    first, last = (torch.searchsorted(cuts, end.T.contiguous(), right=True) for end in box)
    return first - 1, last - first + 1


def _pieces(box: Interval, cuts: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Their ends, (samples, pieces, inputs). Those that an interval does not need are empty."""
    first, counts = piece_counts(box, cuts)
    index = first[..., None] + torch.arange(int(counts.max()) + 1, device=cuts.device)
    ends = cuts.gather(1, index.clamp_(max=cuts.shape[1] - 1).flatten(1)).view(index.shape)
    ends = ends.permute(1, 2, 0).clamp(box.low[:, None], box.high[:, None])
    start, end = ends[:, :-1, None], ends[:, 1:, None]
    shares = torch.linspace(0, 1, splits + 1).to(ends)[:, None]
    finer = start.lerp(end, shares).clamp(start, end).cummax(2).values
    return finer[:, :, :-1].flatten(1, 2), finer[:, :, 1:].flatten(1, 2)


def _truncate(
    kind: str,
    series: Tensor,
    remainder: Tensor,
    offsets: Tensor,
    radius: Tensor,
    width: Tensor | int,
    derivative: int,
) -> None:
    """Cut a smooth term's derivatives down to a Taylor polynomial or, if closer, its asymptote."""
    order, reach = _TAYLOR_DEGREE + 1 - derivative, radius[..., None] / width
    taylor = _STEEPEST_FOURTH[kind] * reach**order / math.factorial(order)
    distance = offsets.abs() / width * (1 - 2.0**-50) - reach
    tail = _tail(kind, distance.clamp(min=1))
    far = (distance >= 1) & (tail < taylor)
    remainder.copy_(torch.where(far, tail, taylor) / width**derivative)
    series[order:] = 0
    series.masked_fill_(far, 0)
    if kind == "silu":  # far above 0 it is x
        rising = far & (offsets > 0)
        series[0] += rising * (1 if derivative else offsets)
        series[1] += rising * (not derivative)


def _tail(kind: str, distance: Tensor) -> Tensor:
    """Bounds how far a term and its slope lie from their asymptotes, at this distance or more."""
    if kind == "rswaf":
        return 8 * torch.exp(-2 * distance)
    return (1 + distance) * torch.exp(-(distance**2) / 2 if kind == "rbf" else -distance)


@cache
def _bernstein(degree: int) -> Tensor:
    """[p, k] is the p-th Bernstein coefficient of tᵏ on [-1, 1]."""

    def entry(p: int, k: int) -> float:
        ways = (math.comb(p, k - n) * math.comb(degree - p, n) * (-1) ** n for n in range(k + 1))
        return float(sum(ways) / math.comb(degree, k))

    orders = range(degree + 1)
    return torch.tensor([[entry(p, k) for k in orders] for p in orders], dtype=torch.float64)
