"""What an attack wants from the logits: a loss to raise, and a test of success."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

# A success must clear the boundary by this share of the two logits that meet there. Otherwise the
# rounding of another batch size could put it back on the right side.
_SLACK = 1e-4


@dataclass(frozen=True)
class Goal:
    """Lead the model away from `labels` (N,), or to them if `targeted`, by cross-entropy.

    With m = logsumexp(other logits) - z_y, cross-entropy is softplus(m), so its gradient is that
    of m times sigmoid(m). On a confident model this factor rounds to nothing, and an attack would
    stand still. It changes no direction and no ranking, so the loss here is m.
    """

    labels: Tensor
    targeted: bool

    def __getitem__(self, rows: Tensor) -> Self:
        tensors = {key: value for key, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{key: value[rows] for key, value in tensors.items()})  # type: ignore[arg-type]

    def loss(self, logits: Tensor) -> Tensor:
        own, others = self._split(logits)
        return self._signed(others.logsumexp(1) - own)

    def reached(self, logits: Tensor) -> Tensor:
        return self.lead(logits, _SLACK) > 0

    def lead(self, logits: Tensor, slack: float = 0.0) -> Tensor:
        """How far the logits lie beyond the decision boundary; negative before it."""
        own, others = self._split(logits)
        rival = others.max(1).values
        lead = self._signed(rival - own)
        return lead - slack * torch.maximum(own.abs(), rival.abs()).detach() if slack else lead

    def _split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        column = self.labels[:, None]
        return logits.gather(1, column)[:, 0], logits.scatter(1, column, -math.inf)

    def _signed(self, value: Tensor) -> Tensor:
        return -value if self.targeted else value


class Margin(Goal):
    """The distance to the decision boundary, in logits."""

    def loss(self, logits: Tensor) -> Tensor:
        return self.lead(logits)


@dataclass(frozen=True)
class Hinge(Goal):
    """The margin, until it is `kappa` beyond the boundary."""

    kappa: float

    def loss(self, logits: Tensor) -> Tensor:
        excess = self.lead(logits, _SLACK) - self.kappa
        return excess.masked_fill(excess > 0, 0)  # clamp would have no gradient at a tie

    def reached(self, logits: Tensor) -> Tensor:
        return self.lead(logits, _SLACK) > self.kappa


@dataclass(frozen=True)
class Rival(Goal):
    """Targeted difference of logits ratio: lift the class `rivals` (N,) over the label.

    Any wrong class is a success. The ratio needs four classes; with fewer, this is the difference.
    """

    rivals: Tensor

    def loss(self, logits: Tensor) -> Tensor:
        logits = logits.nan_to_num(math.nan, neginf=-1e9)  # a masked class would give inf / inf
        rival, own = logits.gather(1, torch.stack([self.rivals, self.labels], 1)).unbind(1)
        if logits.shape[1] < 4:
            return rival - own
        first, _, third, fourth = logits.topk(4).values.unbind(1)
        return (rival - own) / (first - (third + fourth) / 2 + 1e-12)
