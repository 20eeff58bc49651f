"""Bounds on weighted sums of a stack's outputs, by pulling the sums back towards its input."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kanext.certify.curves import MOST_SPLITS, Curves
from kanext.certify.rounding import Rounding
from kanext.certify.stages import CHUNK_VALUES, Affine, Interval, Pulled, Stage, Step, weighted

_MOST_WORK = 1 << 32  # multiply-adds for each sample, to tighten the inputs of one stage


class Proof:
    """The stages on a box (samples, inputs) in float64.

    Each stage's range follows from the one before. With `thorough`, the ranges that enter a curve,
    ReLU or maximum are also pulled back to the input, which is tighter and costs more.
    """

    def __init__(
        self, stages: Sequence[Stage], box: Interval, rounding: Rounding, *, thorough: bool
    ) -> None:
        self._stages: list[Stage] = []
        self._steps: list[Step] = []
        self._lost = box.low.new_zeros(len(box.low), 1, dtype=torch.bool)
        self.box = self._finite(box)
        for stage in stages:
            if thorough and not isinstance(stage, Affine) and self._repays_pulling():
                self.box = self._finite(self.tightened())
            step = stage.step(self.box, rounding)
            self.box = self._finite(step.box)
            if self._steps or not stage.keeps_boxes:  # before that, the box says all
                self._stages.append(stage)
                self._steps.append(step)

    def least(self, weights: Tensor) -> Tensor:
        """(samples, outputs, sums) -> (samples, sums)"""
        return torch.cat([self._least(part) for part in weights.split(self._sums_at_once(), 2)], 1)

    def tightened(self) -> Interval:
        """The range of each output."""
        (samples, width), ends = self.box.low.shape, []
        for outputs in torch.arange(width, device=self._lost.device).split(self._sums_at_once()):
            picks = self.box.low.new_zeros(width, len(outputs)).scatter_(0, outputs[None], 1)
            ends.append([self._least((sign * picks).expand(samples, -1, -1)) for sign in (1, -1)])
        low, negated = (torch.cat(parts, 1) for parts in zip(*ends, strict=True))
        return Interval(low, -negated)

    def ranges(self) -> Interval:
        """`tightened`, where that is worth its work."""
        return self.tightened() if self._repays_pulling() else self.intervals()

    def intervals(self) -> Interval:
        """The range of each output that follows from the last stage's input."""
        low, high = self.box
        return Interval(
            low.masked_fill(self._lost, -math.inf), high.masked_fill(self._lost, math.inf)
        )

    def _least(self, weights: Tensor) -> Tensor:
        offset = weights.new_zeros(len(weights), weights.shape[2])
        best = Pulled.over(self.box, weights, offset).floor
        for step in reversed(self._steps):
            offset = offset - weighted(weights.abs(), step.noise)
            weights, gained, floor = step.pull(weights, step is not self._steps[0])
            best, offset = best.maximum(offset + floor), offset + gained
        return best.masked_fill(self._lost | ~best.isfinite(), -math.inf)

    def _repays_pulling(self) -> bool:
        work = 2 * self.box.low.shape[1] * sum(stage.work for stage in self._stages)
        return sum(not stage.keeps_boxes for stage in self._stages) > 1 and work <= _MOST_WORK

    def _sums_at_once(self) -> int:
        held = max((stage.held for stage in self._stages), default=self.box.low.shape[1])
        return max(1, CHUNK_VALUES // (len(self._lost) * held))

    def _finite(self, box: Interval) -> Interval:
        """Where the model may overflow, nothing is proved."""
        self._lost |= ~(box.high - box.low).isfinite().all(1, keepdim=True)
        return Interval(*(end.masked_fill(self._lost, 0) for end in box))


def rounding_for(stages: Sequence[Stage], x: Tensor) -> Rounding:
    return Rounding.of(x, sum(stage.held + 1 for stage in stages) + x.shape[1:].numel())


def batches(
    stages: Sequence[Stage], rows: Tensor, sums: int = 64, splits: int = MOST_SPLITS
) -> Iterator[Tensor]:
    """Few enough samples at a time to pull so many sums at once, and to hold one input's hull."""
    sizes = [sums * stage.held for stage in stages]
    sizes += [splits * stage.hull_size for stage in stages if isinstance(stage, Curves)]
    return iter(rows.split(max(1, CHUNK_VALUES // max(sizes, default=1))) if len(rows) else ())
