"""FGSM, BIM and PGD: steepest ascent on cross-entropy, with steps of one size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kanext.attacks.arguments import check_choice, check_integer, check_number
from kanext.attacks.balls import Ball
from kanext.attacks.base import Budgeted, Task
from kanext.attacks.goals import Goal
from kanext.attacks.search import Best, Remaining, time_to_drop
from kanext.attacks.victim import Victim, warn_robustness


@dataclass(frozen=True)
class FGSM(Budgeted):
    """The fast gradient sign method: one step of size `eps`."""

    def _search(self, task: Task, ball: Ball) -> Tensor:
        _, gradient = task.victim.slope(task.x, task.goal)
        if self.norm == "l2":  # a sign ignores the factor, and further steps would leave the bound
            gradient = task.victim.repair_halved_gradient(task.x, task.goal, gradient)
        return ball.edge_(ball.direction(gradient, out=torch.empty_like(task.x)))


@dataclass(frozen=True, kw_only=True)
class _Iterative(Budgeted):
    steps: int = 10
    step_size: float | None = None
    stop_early: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("steps", self.steps)
        check_choice("stop_early", self.stop_early, True, False)
        if self.step_size is not None:
            check_number("step_size", self.step_size)
        if self.shortfall:
            warn_robustness(self.shortfall, stacklevel=3)

    @property
    def shortfall(self) -> str:
        """A message if the steps cannot reach the edge of the budget; otherwise empty."""
        if self.step_size is None or self.steps * self.step_size >= self.eps * (1 - 1e-9):
            return ""
        return (
            f"{self.steps} steps of {self.step_size:.4g} reach only "
            f"{self.steps * self.step_size:.4g} of eps = {self.eps:.4g}, so the model will look "
            "more robust than it is."
        )

    def _ascend(self, victim: Victim, x: Tensor, goal: Goal, ball: Ball) -> Tensor:
        """Move `x` in place, and return the last points."""
        # The default crosses the whole ball from any start, with a little to spare.
        size = 2.5 * ball.eps / self.steps if self.step_size is None else self.step_size
        remaining, direction = Remaining(x), torch.empty_like(x)
        for step in range(1, self.steps + 1):
            (_, reached), gradient = victim.slope(x, goal)
            ball.direction(gradient, out=direction)
            if not self.stop_early:
                ball.project_(x.add_(direction, alpha=size))
                continue
            ball.project_(x.addcmul_(direction, (~reached).to(x.dtype)[:, None], value=size))
            if time_to_drop(step) and (keep := remaining.drop(reached, x)) is not None:
                x, goal, ball, direction = x[keep], goal[keep], ball[keep], direction[: len(keep)]
                if len(keep) == 0:
                    break
        return remaining.finish(x)[0]


@dataclass(frozen=True)
class BIM(_Iterative):
    """The basic iterative method: `steps` steps of `step_size` (default 2.5 eps / steps).

    With `stop_early`, a sample stays at its first success.
    """

    def _search(self, task: Task, ball: Ball) -> Tensor:
        return self._ascend(task.victim, task.x.clone(), task.goal, ball)


@dataclass(frozen=True, kw_only=True)
class PGD(_Iterative):
    """Projected gradient descent: BIM from a random start, `restarts` times or until a success."""

    restarts: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("restarts", self.restarts)

    def _search(self, task: Task, ball: Ball) -> Tensor:
        victim, goal = task.victim, task.goal
        x = self._ascend(victim, ball.random(task.generator), goal, ball)
        if self.restarts == 1:
            return x
        best = Best(x, victim.read(x, goal))
        for _ in range(1, self.restarts):
            if len(rows := best.open_rows()) == 0:
                break
            part = ball[rows]
            x = self._ascend(victim, part.random(task.generator), goal[rows], part)
            best.offer(rows, x, victim.read(x, goal[rows]))
        return best.points
