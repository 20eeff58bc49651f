"""What every attack shares: the call, its checks and its promises."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from kanext.attacks import randomness
from kanext.attacks.arguments import (
    check_choice,
    check_integer,
    check_model,
    check_number,
    checked_inputs,
    checked_labels,
)
from kanext.attacks.balls import BALLS, Ball, Norm
from kanext.attacks.bounds import Bounds, Box, checked_box
from kanext.attacks.goals import Goal
from kanext.attacks.victim import Victim, frozen
from kanext.modes import seeded


@dataclass(frozen=True)
class Task:
    """One checked call on a batch that is not empty. `x` (N, D) is flattened and read-only."""

    victim: Victim
    x: Tensor
    goal: Goal
    box: Box
    generator: torch.Generator
    max_batch: int


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """An immutable set of attack settings. Call it with a model and a batch.

    `seed` gives the attack's random numbers and the model's. Gradients and losses are means over
    `draws` calls of the model: by default 16 if it is random, else 1.
    """

    uses_gradients: ClassVar[bool] = True

    seed: int = 0
    draws: int | None = None

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, least=0)
        if self.draws is not None:
            check_integer("draws", self.draws)

    def __call__(
        self,
        model: nn.Module,
        x: Tensor,
        y: Tensor,
        bounds: Bounds = (0, 1),
        *,
        target: Tensor | int | None = None,
        generator: torch.Generator | None = None,
        max_batch: int = 0,
    ) -> Tensor:
        """Return adversarial examples for the batch `x` (N, ...) with labels `y` (N,).

        `bounds` is (low, high), each a number, a per-feature tensor or None; `x` must lie inside.
        With `target`, one class or one per sample, success means that class and no other.
        `generator` takes the place of the attack's seed. The model gets at most N samples at once,
        or `max_batch` if that is more. The result is a new tensor like `x`, but float32 if `x` has
        half precision. The model is left as it was found.
        """
        check_model(model)
        with frozen(model), torch.inference_mode(False), torch.no_grad():
            clean = checked_inputs(x)
            goal = _checked_goal(clean, y, target)
            box = checked_box(clean, bounds)
            if clean.numel() == 0:
                return clean.clone()
            if generator is None:
                generator = torch.Generator(x.device).manual_seed(int(self.seed))
            max_batch, top_label = max(len(x), max_batch), int(goal.labels.max())
            victim = Victim(model, x, top_label, self.draws, max_batch=max_batch, box=box)
            rows = clean.view(len(x), -1)
            task = Task(victim, rows, goal, box, generator, max_batch)
            with seeded(randomness.draw_seed(generator), x.device):
                adversarial = self._perturb(task)
            victim.check_gradients()
            return adversarial.view(x.shape)

    @abstractmethod
    def _perturb(self, task: Task) -> Tensor:
        """The adversarial examples, flattened like `task.x`."""


@dataclass(frozen=True)
class Budgeted(Attack):
    """An attack whose examples lie within `eps` of their inputs, in the `norm` "linf" or "l2"."""

    eps: float
    _: KW_ONLY
    norm: Norm = "linf"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("eps", self.eps, allow_zero=True)
        check_choice("norm", self.norm, *BALLS)

    def _perturb(self, task: Task) -> Tensor:
        eps = float(self.eps) if self.eps > 1e-100 else 0.0  # or its square would underflow
        ball = BALLS[self.norm](task.x, eps, task.box)
        return ball.settle_(self._search(task, ball))

    @abstractmethod
    def _search(self, task: Task, ball: Ball) -> Tensor:
        """The best point found in each ball."""


def _checked_goal(x: Tensor, y: Tensor, target: Tensor | int | None) -> Goal:
    labels = checked_labels(y, len(x), "y")
    if target is not None:
        classes = torch.as_tensor(target)
        labels = checked_labels(
            classes if classes.ndim else classes.expand(len(x)), len(x), "target"
        )
    return Goal(labels.to(x.device), targeted=target is not None)
