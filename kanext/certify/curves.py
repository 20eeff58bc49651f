"""A KAN layer as a stage: the terms of each input, and then a linear map."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kanext import ops
from kanext.certify.hulls import Hull, Terms, piece_counts
from kanext.certify.maps import Dense, Map
from kanext.certify.rounding import Rounding
from kanext.certify.stages import CHUNK_VALUES, Interval, Pulled, Stage, Step
from kanext.ops.reference import scaled

_KEPT_VALUES = 8 * CHUNK_VALUES  # larger hulls are computed anew for each use
_SILU_TROUGH = -1.278464542761074
MOST_SPLITS, _SPLIT_VALUES = 8, 1 << 12  # small layers can afford closer hulls


@dataclass
class Curves(Stage):
    """Its input is (positions, channels), flattened. `weight` is (outputs, *kernel, inputs, size).

    A convolution has a `geometry`, whose padding adds nothing, and the `size` of its input.
    """

    grid: Tensor
    weight: Tensor
    scaler: Tensor | None
    base: Tensor | None
    basis: ops.Basis
    inputs: int
    geometry: ops.Geometry | None = None
    size: tuple[int, ...] = ()

    @cached_property
    def terms(self) -> Terms:
        channels = self.weight.shape[-2] * self._groups
        return Terms(self.grid.expand(channels, -1), self.basis, self.base is not None)

    @cached_property
    def linear(self) -> Map:
        """From the terms to the outputs."""
        weight = scaled(self.weight, self.scaler)
        if self.base is not None:
            weight = torch.cat([weight, self.base[..., None]], -1)
        return self._map(weight)

    @property
    def outputs(self) -> int:
        images = self.inputs // len(self.terms.grid) // math.prod(self.size)
        size = self.geometry.output_size(self.size, self._kernel) if self.geometry else ()
        return images * len(self.weight) * math.prod(size)

    @property
    def held(self) -> int:
        return max(self.inputs * self.terms.number, self.outputs)

    @property
    def work(self) -> int:
        return super().work + self.outputs * self.linear.fan_in

    @property
    def hull_size(self) -> int:
        """About the most values in one input's hull."""
        return 2 * self.grid.shape[-1] * (self.terms.degree + 1) * self.terms.number

    @property
    def _groups(self) -> int:
        return self.geometry.groups if self.geometry else 1

    @property
    def _kernel(self) -> tuple[int, ...]:
        return self.weight.shape[1:-2]

    def _by_channel(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, len(self.terms.grid)))

    def _map(self, weight: Tensor) -> Map:
        """For a weight like the layer's, with any number of terms."""
        count, channels, geometry = weight.shape[-1], len(self.terms.grid), self.geometry
        if geometry is None:
            return Dense.of(weight.flatten(1), self.inputs // channels)

        def slide(x: Tensor, weight: Tensor) -> Tensor:
            return geometry.slide(geometry.pad(x.movedim(-1, 1)), weight)

        sizes = self.inputs * count, self.outputs, weight[0].numel()
        return Map(slide, weight.flatten(-2), (*self.size, channels * count), *sizes)

    def __call__(self, x: Tensor) -> Tensor:
        return self._layer(x, self.base)

    def _layer(self, x: Tensor, base: Tensor | None) -> Tensor:
        layer = self.grid, self.weight, self.scaler, base, self.basis
        if self.geometry is None:
            return ops.layer(self._by_channel(x), *layer).flatten(1)
        images = x.reshape(-1, *self.size, len(self.terms.grid)).movedim(-1, 1)
        return ops.convolution(images, *layer, self.geometry).reshape(len(x), -1)

    def interval(self, box: Interval) -> Interval:
        low, high = map(self._by_channel, box)
        weight = scaled(self.weight, self.scaler)
        if self.basis.family == "bspline":
            # A spline is a sum of rising steps, whose heights are its coefficients' differences.
            middle = self._layer(torch.cat(box), None).unflatten(0, (2, -1)).mean(0)
            rises = (self._steps(high) - self._steps(low)).flatten(1)
            eye = torch.eye(weight.shape[-1] + 1).to(weight)
            heights = self._map(weight @ (eye[:-1] - eye[1:]))  # quicker than diff on short rows
            total = Interval.around(middle, heights.absolute(rises / 2))
        else:
            grid = self.terms.grid
            first, last = (ops.expand(end, grid, self.basis) for end in (low, high))
            peaks = (low[..., None] <= grid) & (grid <= high[..., None])
            most = first.maximum(last).masked_fill(peaks, 1)
            total = Interval(first.minimum(last), most).through(self._map(weight))
        if self.base is None:
            return total
        least = F.silu(box.low.clamp(min=_SILU_TROUGH).minimum(box.high))
        silu = Interval(least, F.silu(box.low).maximum(F.silu(box.high)))
        return Interval(*map(torch.add, total, silu.through(self._map(self.base[..., None]))))

    def _steps(self, x: Tensor) -> Tensor:
        """Step j is the sum of the B-splines from j on, with further ones beyond the last knot."""
        grid, degree = self.terms.grid, self.basis.degree
        further = torch.arange(1, degree + 2).to(grid) * (grid[:, -1:] - grid[:, :1])
        knots = torch.cat([grid, grid[:, -1:] + further], 1)
        values = ops.expand(x.minimum(grid[:, -1]), knots, self.basis)
        return values @ values.new_ones(values.shape[-1], self.weight.shape[-1] + 1).tril()

    def step(self, box: Interval, rounding: Rounding) -> Step:
        splits = max(1, min(MOST_SPLITS, _SPLIT_VALUES // self.held))
        hulls, terms = Hulls(self, box, splits), self.terms
        columns = self._columns.shape[2]
        ends = box.low.new_zeros(2, len(box.low), self.inputs // self.weight.shape[-2], columns)
        sizes, remainders = box.low.new_empty(2, *box.low.shape, terms.number)
        for part, hull in hulls:
            remainders[:, part] = hull.remainder
            sizes[:, part] = hull.terms.abs().amax(2) + hull.remainder
            for inputs, ranges in self._edge_ranges(part, hull):
                ends.index_add_(2, inputs // self.weight.shape[-2], ranges)
        errors = remainders + rounding.basis * (1 + sizes)
        total, error = self.linear.absolute(torch.cat([sizes + errors, errors])).chunk(2)
        # Adding an exact zero rounds nothing.
        live = self.basis.degree + 1 + terms.has_silu if self.basis.degree else terms.number
        count, largest = self.weight[0, ..., 0].numel() * live, box.reach.amax(1, keepdim=True)
        noise = error + rounding.noise(total, count, largest, self.linear.product)
        may_overflow = self._largest_weight >= rounding.limits.max / 2  # when it is rounded
        if may_overflow or not self.has_safe_spacing(rounding.limits):
            noise = torch.full_like(noise, math.inf)
        low, high = self._sum_taps(ends.flatten(0, 1)).chunk(2)

        def pull(weights: Tensor, onward: bool) -> Pulled:
            slopes = weights.new_zeros(len(weights), self.inputs * onward, weights.shape[2])
            offset, floor = weights.new_zeros(2, len(weights), weights.shape[2])
            for part, x, values in hulls.values(weights):
                floor += values.amin(2).sum(1)
                if onward:  # the chord's slope, and the highest line of that slope below the curve
                    width = (x[..., -1] - x[..., 0])[..., None]
                    slope = torch.where(width > 0, (values[:, :, -1] - values[:, :, 0]) / width, 0)
                    offset += values.addcmul_(x[..., None], -slope[:, :, None]).amin(2).sum(1)
                    offset -= rounding.own * (slope.abs() * box.reach[:, part, None]).sum(1)
                    slopes[:, part] = slope
            return Pulled(slopes, offset, floor)

        return Step(Interval(low - noise, high + noise), noise, pull)

    def has_safe_spacing(self, limits: torch.finfo) -> bool:
        """Return False if the kernels' division by a knot spacing could overflow or underflow."""
        is_spline = self.basis.family == "bspline"
        spacing = self.grid.diff() if is_spline else self.terms.width
        minimum = limits.tiny / limits.eps
        is_safe = (spacing >= minimum) & (spacing <= 1 / minimum)
        return bool((is_safe | (spacing == 0) & is_spline).all())

    @cached_property
    def _largest_weight(self) -> float:
        return float(self.linear.weight.abs().max())

    @cached_property
    def _columns(self) -> Tensor:
        """The weights as (channels, terms, a group's outputs and taps)."""
        shape = self._groups, -1, self.weight.shape[-2], self.terms.number
        return self.linear.weight.reshape(shape).permute(0, 2, 3, 1).flatten(0, 1).contiguous()

    def _edge_ranges(self, part: slice, hull: Hull) -> Iterator[tuple[Tensor, Tensor]]:
        """Some inputs, and their edges' least and greatest values (2, samples, inputs, columns)."""
        inputs = torch.arange(part.start, part.stop, device=hull.x.device)
        step = max(1, CHUNK_VALUES // 4 // (hull.x[:, 0].numel() * self._columns.shape[2]))
        for some, points in zip(inputs.split(step), hull.terms.split(step, 1), strict=True):
            columns = self._columns.index_select(0, some % len(self._columns))
            values = points.transpose(0, 1).flatten(1, 2) @ columns
            values = values.unflatten(1, (len(points), -1))
            yield some, torch.stack([values.amin(2), values.amax(2)]).transpose(1, 2)

    def _sum_taps(self, columns: Tensor) -> Tensor:
        """From (samples, positions and groups, columns) to the outputs."""
        if self.geometry is None:
            return columns.flatten(1)
        outputs, taps = len(self.weight), math.prod(self._kernel)
        images = columns.reshape(-1, *self.size, outputs * taps).movedim(-1, 1)
        picks = torch.eye(taps).to(columns).view(*self._kernel, taps)
        each = self.geometry._replace(groups=outputs)
        y = each.slide(each.pad(images), picks.expand(outputs, *picks.shape))
        return y.reshape(len(columns), -1)

    def slopes(self, steepest: Tensor) -> tuple[Tensor, float]:
        grid, degree = self.terms.grid, self.basis.degree
        if degree and (grid[:, degree:] == grid[:, :-degree]).any():  # a spline may jump there
            return steepest.new_full((len(steepest), self.outputs), math.inf), math.inf
        # This far out every term is bounded by its asymptote, which holds from there on.
        far = 1e6 * (1 + grid.abs().amax(1)[None] + self.basis.width)
        edges = torch.empty_like(self._columns[:, 0])
        for part, hull in Hulls(self, Interval(-far, far), MOST_SPLITS, derivative=1):
            for inputs, ranges in self._edge_ranges(part, hull):
                edges[inputs] = ranges.abs().amax((0, 1))
            edges[part] += (hull.remainder[0, :, None] @ self._columns[part].abs())[:, 0]
        by_output = edges.unflatten(0, (self._groups, -1)).mT
        linear = self._map(by_output.reshape(*self.weight.shape[:-1], 1))
        return linear(steepest), linear.l2_norm()


class Hulls:
    """Those of a layer's inputs on a box, a slice of inputs at a time."""

    def __init__(self, layer: Curves, box: Interval, splits: int = 1, derivative: int = 0) -> None:
        self._layer, self._box, self._settings = layer, box, (splits, derivative)
        terms, (samples, inputs) = layer.terms, box.low.shape
        self._cuts = terms.cuts()
        by_channel = Interval(*(end.reshape(-1, len(terms.grid)) for end in box))
        pieces = int(piece_counts(by_channel, self._cuts)[1].max()) * splits
        each = samples * pieces * (terms.degree + 1) * terms.number
        step = max(1, CHUNK_VALUES // 4 // each)
        self._parts = [slice(first, min(first + step, inputs)) for first in range(0, inputs, step)]
        self._kept = list(map(self._hull, self._parts)) if each * inputs <= _KEPT_VALUES else None

    def _hull(self, part: slice) -> Hull:
        terms = self._layer.terms
        channels = torch.arange(part.start, part.stop, device=terms.grid.device) % len(terms.grid)
        box = Interval(*(end[:, part] for end in self._box))
        own = terms._replace(grid=terms.grid[channels])
        return own.hull(box, self._cuts[channels], *self._settings)

    def __iter__(self) -> Iterator[tuple[slice, Hull]]:
        return zip(self._parts, self._kept or map(self._hull, self._parts), strict=True)

    def values(self, weights: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Weighted sums of the layer's outputs are sums of one curve for each input.

        Gives some inputs, their points' x, and those curves there: (samples, inputs, points, sums).
        """
        layer = self._layer
        coefficients = layer.linear.transposed(weights).unflatten(1, (layer.inputs, -1))
        for part, hull in self:
            step = max(1, CHUNK_VALUES // 4 // (hull.x[:, 0].numel() * weights.shape[2]))
            for first in range(0, part.stop - part.start, step):
                own = slice(first, first + step)
                some = slice(part.start + first, min(part.start + first + step, part.stop))
                yield some, hull.x[:, own], hull.terms[:, own] @ coefficients[:, some]

    def lowest(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The least of each sum (samples, sums), and where it lies (samples, inputs, sums)."""
        least, places = [], []
        for _, x, values in self.values(weights):
            lowest, point = values.min(2)
            least.append(lowest.sum(1))
            places.append(x.gather(2, point))
        return torch.stack(least).sum(0), torch.cat(places, 1)
