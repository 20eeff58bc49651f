"""Randomised smoothing (Cohen et al., 2019)."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kanext.attacks import randomness
from kanext.attacks.arguments import check_integer, check_model, check_number, checked_inputs
from kanext.attacks.bounds import checked_box
from kanext.attacks.probes import check_sample_independence, is_random
from kanext.attacks.victim import Victim, frozen
from kanext.metrics import lower_bound
from kanext.modes import seeded

ABSTAIN = -1


class Certificate(NamedTuple):
    """Each sample's class and the L2 radius inside which it stays, or `ABSTAIN` and 0."""

    labels: Tensor
    radius: Tensor


class Smoothed(nn.Module):
    """The class that `model` most often gives under Gaussian noise of standard deviation `sigma`.

    `predict` and `certify` count votes. Calling the module gives the logits of one noisy draw, in
    either mode, so that attacks can average their gradients over the noise. It is not clipped.
    """

    def __init__(self, model: nn.Module, sigma: float) -> None:
        super().__init__()
        check_model(model)
        check_number("sigma", sigma)
        self.model, self.sigma = model, float(sigma)

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}"

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x.add(torch.randn_like(x), alpha=self.sigma))
        return logits

    def predict(
        self,
        x: Tensor,
        *,
        draws: int = 1000,
        alpha: float = 0.001,
        batch_size: int = 512,
        seed: int = 0,
    ) -> Tensor:
        """Each sample's class, or `ABSTAIN` where `draws` votes leave the winner in doubt.

        The chance of naming any other class than the smoothed classifier's is at most `alpha`.
        """
        _check_draws(draws, alpha, tail_count=2)
        with self._ballot(x, batch_size, seed) as vote:
            counts, classes = vote(draws).cpu().topk(2)
        share = lower_bound(counts[:, 0], counts.sum(1), alpha / 2)
        return classes[:, 0].masked_fill(torch.from_numpy(share <= 0.5), ABSTAIN).to(x.device)

    def certify(
        self,
        x: Tensor,
        *,
        draws: int = 10_000,
        selection_draws: int = 100,
        alpha: float = 0.001,
        batch_size: int = 512,
        seed: int = 0,
    ) -> Certificate:
        """Pick each class from `selection_draws` votes, and bound its share by `draws` fresh ones.

        With chance 1 - `alpha`, the smoothed classifier gives that class within the radius.
        """
        check_integer("selection_draws", selection_draws)
        _check_draws(draws, alpha, tail_count=1)
        with self._ballot(x, batch_size, seed) as vote:
            labels = vote(selection_draws).argmax(1)
            counts = vote(draws).gather(1, labels[:, None])[:, 0]
        share = torch.from_numpy(lower_bound(counts.cpu(), draws, alpha))
        radius = self.sigma * torch.special.ndtri(share.clamp(min=0.5))
        labels.masked_fill_((share <= 0.5).to(x.device), ABSTAIN)
        return Certificate(labels, radius.to(x.device, torch.promote_types(x.dtype, torch.float32)))

    @contextmanager
    def _ballot(self, x: Tensor, batch_size: int, seed: int) -> Iterator[Callable[[int], Tensor]]:
        """Check the arguments, and give a function from a number of draws to their votes."""
        check_integer("batch_size", batch_size)
        check_integer("seed", seed, least=0)
        points = checked_inputs(x)  # the noise must be Gaussian, so not in half precision
        checked_box(points, None)
        victim = Victim(self.model, x, 0, draws=1, max_batch=batch_size)
        # Votes must be independent, and another thread could rewind the global generator.
        generator = torch.Generator(x.device).manual_seed(seed)
        model_seed = randomness.draw_seed(torch.Generator().manual_seed(seed))

        def classify(batch: Tensor) -> Tensor:
            noise = randomness.normal(batch, generator)
            return victim.compute_output(batch.add(noise, alpha=self.sigma))

        with frozen(self.model), torch.no_grad(), seeded(model_seed, x.device):
            if len(x):
                probe = self._create_probe(points).to(x.dtype)
                if not is_random(self.model, probe, batch_size):
                    check_sample_independence(self.model, probe, batch_size)
            yield lambda count: count_votes(classify, points, count, batch_size)

    def _create_probe(self, x: Tensor) -> Tensor:
        """Return 8 noisy samples, which differ even if `x` has one."""
        samples = x[torch.arange(8) % len(x)]
        return samples.add(torch.randn_like(samples), alpha=self.sigma)


def _check_draws(draws: int, alpha: float, tail_count: int) -> None:
    """Raise ValueError if even a unanimous vote would abstain at the level alpha / tail_count."""
    check_integer("draws", draws)
    check_number("alpha", alpha, most=0.5)
    minimum = math.floor(math.log2(tail_count) - math.log2(alpha)) + 1
    if draws < minimum:
        raise ValueError(
            f"draws must be at least {minimum} for alpha={alpha:g}, got {draws}: with fewer, "
            "even a unanimous vote abstains"
        )


def count_votes(
    classify: Callable[[Tensor], Tensor], x: Tensor, draws: int, batch_size: int
) -> Tensor:
    """How often each class wins (N, classes) in `draws` calls on each sample. NaN is no vote."""
    counts = torch.zeros(len(x), 2, dtype=torch.int64, device=x.device)
    for start in range(0, total := len(x) * draws, batch_size):
        rows = torch.arange(start, min(start + batch_size, total), device=x.device) % len(x)
        logits = classify(x[rows])
        if start == 0:
            counts = counts.new_zeros(len(x), logits.shape[1])
        top, winners = logits.max(1)
        counts.index_put_((rows, winners), (~top.isnan()).long(), accumulate=True)
    return counts
