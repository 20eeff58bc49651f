"""The worst input of a model with one KAN layer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kanext.attacks.balls import LinfBall
from kanext.attacks.bounds import Bounds, checked_box
from kanext.attacks.goals import Goal
from kanext.attacks.victim import Victim
from kanext.certify.curves import Curves, Hulls
from kanext.certify.maps import Select
from kanext.certify.proofs import all_leads, checked_samples, examined
from kanext.certify.propagation import batches
from kanext.certify.stages import Affine, Interval, Stage, UnsupportedError

EXACT_SPLITS = 32  # of each piece. The error falls with their square.


class WorstCase(NamedTuple):
    """The inputs, and by how much the label's logit leads there; negative if it has lost."""

    x: Tensor
    margin: Tensor


class FirstLayer(NamedTuple):
    """A stack, cut at a KAN layer that only meets scaled, clamped and rearranged inputs."""

    before: Sequence[Stage]
    layer: Curves
    after: Sequence[Stage]

    @classmethod
    def of(cls, stages: Sequence[Stage]) -> "FirstLayer":
        before: list[Stage] = []
        for number, stage in enumerate(stages):
            if isinstance(stage, Curves):
                return cls(before, stage, stages[number + 1 :])
            if not stage.keeps_boxes:
                break
            linear = stage.linear if isinstance(stage, Affine) else None
            index = linear.index if isinstance(linear, Select) else None
            if index is not None and (index[index >= 0].bincount() > 1).any():
                raise UnsupportedError(f"{stage.name!r} copies inputs before the first KAN layer")
            before.append(stage)
        raise UnsupportedError("the model must start with a KAN layer, after any normalisation")

    @property
    def is_last(self) -> bool:
        """Whether only linear maps follow."""
        return all(isinstance(stage, Affine) for stage in self.after)

    def hulls(self, box: Interval, splits: int) -> Hulls:
        for stage in self.before:
            box = stage.interval(box)
        return Hulls(self.layer, box, splits)

    def seen(self, x: Tensor) -> Tensor:
        """What the layer meets."""
        for stage in self.before:
            x = stage(x)
        return x

    def source(self, seen: Tensor, x: Tensor) -> Tensor:
        """The inverse of `seen`. What the layer does not meet stays as in x."""
        inputs = list(accumulate(self.before, lambda value, stage: stage(value), initial=x))
        moves = torch.stack([seen - inputs.pop(), torch.ones_like(seen)], 2)
        for stage, value in zip(reversed(self.before), reversed(inputs), strict=True):
            if isinstance(stage, Affine):
                moves = stage.linear.transposed(moves)
            else:  # an input beyond the limits of a clamp must first move to them
                moves[..., 0] += (stage(value) - value) * moves[..., 1] ** 2 * (moves[..., 0] != 0)
        move, gain = moves.unbind(2)
        return torch.where(gain != 0, x + move / gain**2, x)


def starts_with_curves(stages: Sequence[Stage]) -> bool:
    try:
        FirstLayer.of(stages)
    except UnsupportedError:
        return False
    return True


def worst_case(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, bounds: Bounds = (0, 1)
) -> WorstCase:
    """The input within `eps` (L∞) of each sample at which the label's margin is least.

    The model must have one KAN layer, with only normalisation before it and linear maps after it.
    Its margin over a class is then a sum of one curve for each input, and each has its own minimum.
    """
    with examined(model, x) as (stages, shape):
        first = FirstLayer.of(stages)
        if bent := [stage.name for stage in first.after if not isinstance(stage, Affine)]:
            raise UnsupportedError(
                f"the worst case is known for one KAN layer only, but {bent[0]!r} is not linear; "
                "see kanext.certify.verified and kanext.evaluate"
            )
        # The search takes up to the 8th power of a spacing, so float64 gets float32's limits.
        if not first.layer.has_safe_spacing(torch.finfo(torch.float32)):
            raise UnsupportedError(
                f"the grid of {first.layer.name!r} has a spacing outside [1e-31, 1e31]"
            )
        x, y = checked_samples(x, y, eps, bounds)
        worst, margin = x.flatten(1).clone(), x.new_empty(len(x))
        for rows in batches(stages, torch.arange(len(x), device=x.device), splits=EXACT_SPLITS):
            victim = Victim(model, x, int(y.max()), draws=1)
            victim.logits(x[rows])  # checks the labels
            ball = LinfBall(worst[rows], float(eps), checked_box(x[rows], bounds))
            points = ball.project_(lowest_margin(first, ball, y[rows], shape[0]))
            worst[rows], margin[rows] = (
                points,
                -Goal(y[rows], False).lead(victim.compute_output(points)),
            )
    return WorstCase(worst.view(x.shape), margin)


def lowest_margin(first: FirstLayer, ball: LinfBall, labels: Tensor, classes: int) -> Tensor:
    """The point of each ball where the label leads least, if `first.is_last`."""
    like = first.layer.weight
    hulls = first.hulls(Interval(ball.low.to(like), ball.high.to(like)), EXACT_SPLITS)
    least, places = [], []
    held = max(stage.held for stage in (first.layer, *first.after))
    for weights in all_leads(labels, classes, held):
        some = weights.to(like)
        offset = some.new_zeros(len(some), some.shape[2])
        for stage in reversed(first.after):
            assert isinstance(stage, Affine)
            offset, some = offset + stage.bias @ some, stage.linear.transposed(some)
        lowest, where = hulls.lowest(some)
        lowest, rival = (offset + lowest).min(1)
        least.append(lowest)
        places.append(where[torch.arange(len(where)), :, rival])
    best = torch.stack(least).argmin(0)
    seen = torch.stack(places)[best, torch.arange(len(best))]
    return first.source(seen, ball.centre.to(like)).to(ball.centre.dtype)
