"""The steps of a model, as proofs see them. Values are (samples, width).

A proof asks for the least of weighted sums of outputs, with `weights` (samples, width, sums).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kanext.certify.maps import Map, Scale, Select
from kanext.certify.rounding import Rounding

CHUNK_VALUES = 1 << 21  # in one tensor, where the work can be cut
_VALUE_WORK = 64  # touching a value in memory takes about as long as this many multiply-adds


class UnsupportedError(ValueError):
    """The model does something that no proof here covers."""


class Interval(NamedTuple):
    low: Tensor
    high: Tensor

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Tensor:
        return (self.high - self.low) / 2

    @property
    def reach(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    @classmethod
    def around(cls, middle: Tensor, radius: Tensor) -> Self:
        return cls(middle - radius, middle + radius)

    def through(self, linear: Map) -> Self:
        return self.around(linear(self.middle), linear.absolute(self.radius))


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    """(samples, width, sums) and (samples, width) -> (samples, sums)"""
    return (values[:, None] @ weights)[:, 0]


class Pulled(NamedTuple):
    """Sums of a stage's outputs are at least `offset` plus these sums of its inputs.

    They are also at least `floor`.
    """

    weights: Tensor
    offset: Tensor
    floor: Tensor

    @classmethod
    def over(cls, box: Interval, weights: Tensor, offset: Tensor) -> Self:
        least = weighted(weights, box.middle) - weighted(weights.abs(), box.radius)
        return cls(weights, offset, offset + least)


class Step(NamedTuple):
    """A stage on a box. Its computed outputs lie in `box`, and within `noise` of what `pull` uses.

    `pull` is told whether its `weights` and `offset` will be used, or only its `floor`.
    """

    box: Interval
    noise: Tensor
    pull: Callable[[Tensor, bool], Pulled]


@dataclass(kw_only=True)
class Stage(ABC):
    """`name` is the path of its module. The stages of one call share a `call_index`."""

    name: str = field(default="", init=False)
    call_index: int = field(default=0, init=False)

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    def held(self) -> int:
        """The values that pulling one sum holds at once."""
        return self.outputs

    @property
    def work(self) -> int:
        """The multiply-adds that pulling one sum takes, roughly."""
        return _VALUE_WORK * self.held

    @property
    def keeps_boxes(self) -> bool:
        """Whether each output is monotone in one input, so that a box gives a box."""
        return False

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def interval(self, box: Interval) -> Interval:
        """Quick, differentiable bounds for training. They leave out rounding."""

    @abstractmethod
    def step(self, box: Interval, rounding: Rounding) -> Step: ...

    @abstractmethod
    def slopes(self, steepest: Tensor) -> tuple[Tensor, float]:
        """The most that each output changes if the inputs change by `steepest`; and an L2 gain."""


@dataclass
class Affine(Stage):
    """linear(x) + bias. `bias_size` sums the sizes of the terms that make up the bias."""

    linear: Map
    bias: Tensor
    bias_size: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.linear.outputs

    @property
    def held(self) -> int:
        return max(self.linear.inputs, self.outputs)

    @property
    def work(self) -> int:
        return super().work + self.outputs * self.linear.fan_in

    @property
    def keeps_boxes(self) -> bool:
        return isinstance(self.linear, Scale | Select)

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.bias

    def interval(self, box: Interval) -> Interval:
        return Interval.around(self(box.middle), self.linear.absolute(box.radius))

    def step(self, box: Interval, rounding: Rounding) -> Step:
        bias_size = self.bias.abs() if self.bias_size is None else self.bias_size
        sizes = self.linear.absolute(box.reach) + bias_size
        largest = box.reach.amax(1, keepdim=True)
        noise = rounding.noise(sizes, self.linear.fan_in, largest, self.linear.product)
        low, high = self.interval(box)

        def pull(weights: Tensor, onward: bool) -> Pulled:
            return Pulled.over(box, self.linear.transposed(weights), self.bias @ weights)

        return Step(Interval(low - noise, high + noise), noise, pull)

    def slopes(self, steepest: Tensor) -> tuple[Tensor, float]:
        return self.linear.absolute(steepest), self.linear.l2_norm()


@dataclass
class Relu(Stage):
    width: int

    @property
    def outputs(self) -> int:
        return self.width

    def __call__(self, x: Tensor) -> Tensor:
        return x.relu()

    def interval(self, box: Interval) -> Interval:
        return Interval(*map(self, box))

    def step(self, box: Interval, rounding: Rounding) -> Step:
        lines = _Hinge.of(box, torch.zeros_like(box.low))

        def pull(weights: Tensor, onward: bool) -> Pulled:
            return Pulled.over(box, *lines.pull(weights))

        return Step(self.interval(box), rounding.own * box.reach, pull)

    def slopes(self, steepest: Tensor) -> tuple[Tensor, float]:
        return steepest, 1


@dataclass
class Clamp(Stage):
    """Limits each input to its entries of `limits` (width,), which may be infinite."""

    limits: Interval

    @property
    def outputs(self) -> int:
        return len(self.limits.low)

    @property
    def keeps_boxes(self) -> bool:
        return True

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(*self.limits)

    def interval(self, box: Interval) -> Interval:
        return Interval(*map(self, box))

    def step(self, box: Interval, rounding: Rounding) -> Step:
        # Two lines with the chord's slope enclose the function, and touch it at its breakpoints.
        output, width = self.interval(box), box.high - box.low
        slope = torch.where(width > 0, (output.high - output.low) / width, 0)
        breakpoints = torch.stack([*box, *(limit.clamp(*box) for limit in self.limits)])
        below, above = (self(breakpoints) - slope * breakpoints).aminmax(dim=0)

        def pull(weights: Tensor, onward: bool) -> Pulled:
            offset = weighted(weights.clamp(min=0), below) + weighted(weights.clamp(max=0), above)
            return Pulled.over(box, weights * slope[..., None], offset)

        return Step(output, rounding.own * (box.reach + output.reach), pull)

    def slopes(self, steepest: Tensor) -> tuple[Tensor, float]:
        return steepest, 1


@dataclass
class MaxPool(Stage):
    """`windows` (outputs, taps) numbers the inputs of each output, perhaps some of them twice."""

    windows: Tensor
    inputs: int

    @property
    def outputs(self) -> int:
        return len(self.windows)

    @property
    def held(self) -> int:
        return max(self.inputs, self.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self._taps(x).amax(2)

    def _taps(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.windows.flatten()).view(len(x), *self.windows.shape)

    def interval(self, box: Interval) -> Interval:
        return Interval(*map(self, box))

    def step(self, box: Interval, rounding: Rounding) -> Step:
        # The maximum lies between the leader, which has the highest low end, and the greater of
        # the leader and the others' high ends.
        windows = self.windows.expand(len(box.low), -1, -1)
        leaders = windows.gather(2, self._taps(box.low).argmax(2, keepdim=True))
        others = self._taps(box.high).masked_fill(windows == leaders, -torch.inf).amax(2)
        leader = Interval(*(end.gather(1, leaders[..., 0]) for end in box))
        lines = _Hinge.of(leader, others.maximum(leader.low))
        lines = lines._replace(below=torch.ones_like(lines.below))

        def pull(weights: Tensor, onward: bool) -> Pulled:
            slopes, offset = lines.pull(weights)
            pulled = slopes.new_zeros(len(slopes), self.inputs, slopes.shape[2])
            return Pulled.over(
                box, pulled.scatter_add_(1, leaders.expand_as(slopes), slopes), offset
            )

        return Step(self.interval(box), rounding.own * self(box.reach), pull)

    def slopes(self, steepest: Tensor) -> tuple[Tensor, float]:
        ordered = self.windows.sort(1).values
        distinct = ordered[ordered.diff(dim=1, prepend=ordered[:, :1] - 1) > 0]
        return self(steepest), float(distinct.bincount().max()) ** 0.5


class _Hinge(NamedTuple):
    """below · x <= max(x, level) <= above · x + lift, where `below` holds for a level of 0."""

    below: Tensor
    above: Tensor
    lift: Tensor

    @classmethod
    def of(cls, box: Interval, level: Tensor) -> Self:
        low, high = box
        bends = (low < level) & (level < high)
        above = torch.where(bends, (high - level) / (high - low), (low >= level).to(low.dtype))
        return cls((above >= 0.5).to(low.dtype), above, low.maximum(level) - above * low)

    def pull(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        falling = weights.clamp(max=0)
        slopes = (weights - falling).mul_(self.below[..., None])
        return slopes.addcmul_(falling, self.above[..., None]), weighted(falling, self.lift)
