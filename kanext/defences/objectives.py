"""Training losses that make a classifier more robust."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kanext.attacks import BIM, PGD, Attack, Bounds, randomness
from kanext.attacks.arguments import check_number, checked_labels
from kanext.attacks.balls import Ball, Norm
from kanext.attacks.base import Task
from kanext.attacks.bounds import checked_box
from kanext.attacks.goals import Goal
from kanext.certify.stages import Interval
from kanext.certify.tracing import trace


class Defence(ABC):
    """Settings of a training loss, for `Trainer(defence=...)` or a loop of your own."""

    @abstractmethod
    def loss(self, model: nn.Module, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """The mean loss of a batch. Pass the same `generator` every time."""

    def after(self, epochs: float) -> Self:
        """The loss to use when training has gone on for that long."""
        return self


@dataclass(frozen=True)
class AdversarialTraining(Defence):
    """Cross-entropy on the examples of `attack`, and with the weight `clean_share` on the batch."""

    attack: Attack = PGD(8 / 255, steps=7)  # noqa: RUF009 - attacks are immutable
    _: KW_ONLY
    clean_share: float = 0.5
    bounds: Bounds = (0, 1)

    def __post_init__(self) -> None:
        if not isinstance(self.attack, Attack):
            raise TypeError(f"attack must be an attack such as PGD(8 / 255), got {self.attack!r}")
        check_number("clean_share", self.clean_share, allow_zero=True, most=1)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        adversarial = self.attack(model, x, y, self.bounds, generator=generator)
        if self.clean_share == 0:
            return F.cross_entropy(model(adversarial.to(x.dtype)), y)
        clean, attacked = (F.cross_entropy(z, y) for z in _both(model, x, adversarial))
        return attacked.lerp(clean, self.clean_share)


@dataclass(frozen=True)
class TRADES(Defence):
    """Zhang et al. (2019): cross-entropy, plus `beta` times the KL divergence from the clean
    prediction to that on a point within `eps`, which `steps` steps choose to maximise it.
    """

    eps: float = 8 / 255
    _: KW_ONLY
    steps: int = 10
    beta: float = 6.0
    norm: Norm = "linf"
    bounds: Bounds = (0, 1)

    def __post_init__(self) -> None:
        check_number("beta", self.beta, allow_zero=True)
        self._attack()  # checks the other settings

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        adversarial = self._attack()(model, x, y, self.bounds, generator=generator)
        clean, attacked = _both(model, x, adversarial)
        return F.cross_entropy(clean, y) + self.beta * _divergence(clean, attacked).mean()

    def _attack(self) -> Attack:
        return _Diverge(self.eps, steps=self.steps, norm=self.norm)


@dataclass(frozen=True)
class NoiseTraining(Defence):
    """Cross-entropy under Gaussian noise of standard deviation `sigma`, for a `Smoothed` model."""

    sigma: float = 0.1

    def __post_init__(self) -> None:
        check_number("sigma", self.sigma)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        return F.cross_entropy(model(x.add(randomness.normal(x, generator), alpha=self.sigma)), y)


@dataclass(frozen=True)
class CertifiedTraining(Defence):
    """Cross-entropy on the worst logits that intervals allow within `eps` (Gowal et al., 2018).

    The clean batch has the weight `clean_share`. Over the first `warmup` epochs `eps` grows from 0.
    """

    eps: float = 2 / 255
    _: KW_ONLY
    clean_share: float = 0.5
    warmup: float = 3
    bounds: Bounds = (0, 1)

    def __post_init__(self) -> None:
        check_number("eps", self.eps, allow_zero=True)
        check_number("clean_share", self.clean_share, allow_zero=True, most=1)
        check_number("warmup", self.warmup, allow_zero=True)

    def after(self, epochs: float) -> Self:
        share = epochs / self.warmup if epochs < self.warmup else 1
        return replace(self, eps=share * self.eps, warmup=0)

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        limits, rows = checked_box(x, self.bounds), x.reshape(len(x), -1)
        y = checked_labels(y, len(x), "y")
        clean = F.cross_entropy(model(x), y)  # first, since it moves batch norm's statistics
        box = Interval((rows - self.eps).clamp(*limits), (rows + self.eps).clamp(*limits))
        for stage in trace(model, x, x.dtype).stages:
            box = stage.interval(box)
        worst = box.high.scatter(1, y[:, None], box.low.gather(1, y[:, None]))
        return F.cross_entropy(worst, y).lerp(clean, self.clean_share)


def _both(model: nn.Module, x: Tensor, adversarial: Tensor) -> tuple[Tensor, ...]:
    # One pass reads the weights once, and gives batch norm the mixture that it will keep.
    logits: Tensor = model(torch.cat([x, adversarial.to(x.dtype)]))
    return logits.chunk(2)


def _divergence(clean: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(clean) || softmax(other)) of each row."""
    p, q = (z.log_softmax(1).clamp(min=-1e4) for z in (clean, other))  # a masked class is -inf
    return (p.exp() * (p - q)).sum(1)


@dataclass(frozen=True)
class _Divergence(Goal):
    clean: Tensor

    def loss(self, logits: Tensor) -> Tensor:
        return _divergence(self.clean, logits)


class _Diverge(BIM):
    def _search(self, task: Task, ball: Ball) -> Tensor:
        goal = _Divergence(task.goal.labels, False, task.victim.logits(task.x))
        # The divergence has its minimum, and so no gradient, at the input itself.
        start = task.x.lerp(ball.random(task.generator), 0.05)
        return self._ascend(task.victim, start, goal, ball)
