"""An attack that looks along the whole of each input's curve, where gradients see one point."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from kanext.attacks.arguments import check_choice, check_integer
from kanext.attacks.balls import Ball, LinfBall
from kanext.attacks.base import Budgeted, Task
from kanext.attacks.goals import Margin
from kanext.attacks.search import Best
from kanext.certify.proofs import leads
from kanext.certify.propagation import batches
from kanext.certify.stages import Interval
from kanext.certify.tracing import trace
from kanext.certify.worst import EXACT_SPLITS, FirstLayer, lowest_margin

_SPLITS = 2


@dataclass(frozen=True)
class CurveSearch(Budgeted):
    """For an L∞ budget and a model that starts with a KAN layer.

    Each step takes the later layers as linear. The lead over a rival class is then a sum of one
    curve for each input, and a shrinking share of the inputs jump to their curves' minima. There is
    a run for each of the `rivals` next-best classes. With one KAN layer it gives the worst case.
    """

    _: KW_ONLY
    steps: int = 12
    rivals: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("norm", self.norm, "linf")
        check_integer("steps", self.steps)
        check_integer("rivals", self.rivals)

    def _search(self, task: Task, ball: Ball) -> Tensor:
        assert isinstance(ball, LinfBall)
        if task.goal.targeted:
            raise ValueError("CurveSearch chooses its own targets")
        victim, goal = task.victim, Margin(task.goal.labels, False)
        stages, shape = trace(victim.model, task.x.view(-1, *victim.shape), task.x.dtype)
        first = FirstLayer.of(stages)
        others = victim.logits(task.x).scatter(1, goal.labels[:, None], -math.inf)
        rivals = others.topk(min(self.rivals, shape[0] - 1)).indices
        best = Best(task.x.clone(), victim.read(task.x, goal))
        sizes = (shape[0], EXACT_SPLITS) if first.is_last else (self.rivals, _SPLITS)
        for rows in batches(stages, best.open_rows(), *sizes):
            own, labels = ball[rows], goal.labels[rows]
            if first.is_last:
                points = lowest_margin(first, own, labels, shape[0])
            else:
                weights = leads(labels, rivals[rows], shape[0]).to(task.x)
                points = self._descend(first, own, weights, task.generator)
            points = own.project_(points)
            best.offer(rows, points, victim.read(points, goal[rows]))
        return best.points

    def _descend(
        self, first: FirstLayer, ball: LinfBall, weights: Tensor, generator: torch.Generator
    ) -> Tensor:
        centre, (samples, _, runs) = ball.centre, weights.shape
        hulls = first.hulls(Interval(ball.low, ball.high), _SPLITS)
        seen = first.seen(centre).repeat_interleave(runs, 0)
        best, least = seen.clone(), seen.new_full((len(seen),), math.inf)
        for step in range(self.steps + 1):
            with torch.enable_grad():
                y = hidden = first.layer(seen).requires_grad_()
                for stage in first.after:
                    y = stage(y)
                lead = (y * weights.mT.flatten(0, 1)).sum(1)
                (slopes,) = torch.autograd.grad(lead.sum(), hidden)
            best, least = torch.where((lead < least)[:, None], seen, best), least.minimum(lead)
            if step == self.steps:
                break
            _, lowest = hulls.lowest(slopes.unflatten(0, (samples, runs)).mT)
            draws = torch.rand(seen.shape, generator=generator, device=generator.device)
            seen = torch.where(draws.to(seen) < 2 / (step + 2), lowest.mT.flatten(0, 1), seen)
        winners = least.view(samples, runs).argmin(1)
        chosen = best.unflatten(0, (samples, runs))[torch.arange(samples), winners]
        return first.source(chosen, centre)
