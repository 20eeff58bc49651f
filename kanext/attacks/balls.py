"""The inputs within a budget: an L-infinity or L2 ball around each row, cut to the bounds."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor

from kanext.attacks import randomness
from kanext.attacks.bounds import Box

Norm: TypeAlias = Literal["linf", "l2"]


def length(delta: Tensor, norm: Norm) -> Tensor:
    """The norm of each sample of a batch."""
    rows = delta.reshape(len(delta), -1)
    if norm == "linf":
        return torch.maximum(rows.amax(1), -rows.amin(1)).abs_()  # only reads, unlike rows.abs()
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return lengths


def exact_length(delta: Tensor, norm: Norm) -> Tensor:
    """`length` in float64, where the rounding of a long sum cannot lift it over a budget."""
    if norm == "linf":
        return length(delta, norm).double()
    rows = max(1, 2**17 * len(delta) // max(delta.numel(), 1))  # each copy stays in the cache
    return torch.cat([length(part.double(), norm) for part in delta.split(rows)])


class Ball(ABC):
    """Balls around the rows of `centre` (N, D). Methods that end in _ overwrite their argument."""

    def __init__(self, centre: Tensor, eps: float, box: Box) -> None:
        self.centre, self.eps, self.box = centre, eps, box

    def __getitem__(self, rows: Tensor) -> Self:
        part = copy.copy(self)
        vars(part).update({k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)})
        return part

    @abstractmethod
    def random(self, generator: torch.Generator) -> Tensor:
        """A random point of each ball."""

    @abstractmethod
    def direction(self, gradient: Tensor, out: Tensor) -> Tensor:
        """The step of length 1 that gains most along `gradient`."""

    @abstractmethod
    def project_(self, x: Tensor) -> Tensor:
        """Move each row into its ball."""

    @abstractmethod
    def edge_(self, direction: Tensor) -> Tensor:
        """Where a step of `eps` from the centre along a `direction` ends."""

    def settle_(self, x: Tensor) -> Tensor:
        """Undo the rounding by which `project_` may have missed the ball."""
        return x

    def _inside_(self, x: Tensor) -> Tensor:
        """One float closer to the centre, which outweighs the rounding of a sum, and in bounds."""
        return x.nextafter_(self.centre).clamp_(*self.box)


class LinfBall(Ball):
    """Both roundings of its faces go inwards, so the budget holds exactly."""

    @cached_property
    def low(self) -> Tensor:
        return self._inside_(self.centre - self._radius)

    @cached_property
    def high(self) -> Tensor:
        return self._inside_(self.centre + self._radius)

    @cached_property
    def _radius(self) -> float:
        radius = torch.tensor(self.eps, dtype=self.centre.dtype)
        lower = radius.nextafter(torch.zeros_like(radius))
        return (lower if radius.item() > self.eps else radius).item()

    def edge_(self, direction: Tensor) -> Tensor:
        return self._inside_(torch.add(self.centre, direction, alpha=self._radius, out=direction))

    def random(self, generator: torch.Generator) -> Tensor:
        noise = randomness.uniform(self.centre, generator)
        return self.project_(torch.add(self.centre, noise, alpha=self.eps, out=noise))

    def direction(self, gradient: Tensor, out: Tensor) -> Tensor:
        return torch.sign(gradient, out=out)

    def project_(self, x: Tensor) -> Tensor:
        return x.clamp_(self.low, self.high)


class L2Ball(Ball):
    def random(self, generator: torch.Generator) -> Tensor:
        # A uniform radius: by volume, nearly every start would lie on the surface.
        radius = self.eps * randomness.uniform(self.centre, generator, len(self.centre), 1)
        noise = randomness.normal(self.centre, generator)
        return self.place_(noise, radius / length(noise, "l2")[:, None].clamp_(min=1e-30))

    def direction(self, gradient: Tensor, out: Tensor) -> Tensor:
        # First to the largest entry 1, or the squares of a faint gradient would underflow.
        largest = length(gradient, "linf")[:, None].clamp_(max=torch.finfo(gradient.dtype).max)
        torch.div(gradient, largest.masked_fill_(largest == 0, 1), out=out)
        out.clamp_(-1, 1)  # for infinite entries
        return out.div_(length(out, "l2").clamp_(min=1)[:, None])

    def project_(self, x: Tensor) -> Tensor:
        delta = x.sub_(self.centre)
        return self.place_(delta, _shrink(length(delta, "l2"), self.eps))

    def place_(self, delta: Tensor, scale: Tensor) -> Tensor:
        """centre + scale * delta inside the bounds. The centre is inside, so clamping shortens."""
        return torch.addcmul(self.centre, delta, scale, out=delta).clamp_(*self.box)

    def edge_(self, direction: Tensor) -> Tensor:
        return torch.add(self.centre, direction, alpha=self.eps, out=direction).clamp_(*self.box)

    def settle_(self, x: Tensor) -> Tensor:
        delta = x.sub_(self.centre)
        # Room for the roundings of the norm, the scale and the product.
        eps = self.eps * (1 - max(4 * torch.finfo(x.dtype).eps, 1e-12))
        scale = _shrink(exact_length(delta, "l2"), eps).to(x.dtype)
        return self._inside_(torch.addcmul(self.centre, delta, scale, out=delta))


def _shrink(lengths: Tensor, eps: float) -> Tensor:
    return torch.where(lengths > eps, eps / lengths, 1.0)[:, None]


BALLS: dict[Norm, type[LinfBall | L2Ball]] = {"linf": LinfBall, "l2": L2Ball}
