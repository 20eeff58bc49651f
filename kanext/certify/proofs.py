"""`output_bounds` and `verified`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from kanext.attacks import BIM
from kanext.attacks.arguments import check_model, check_number, checked_inputs, checked_labels
from kanext.attacks.bounds import Bounds, checked_box
from kanext.attacks.victim import NoGradientError, Victim, frozen, suppress_robustness_warnings
from kanext.certify.propagation import Proof, batches, rounding_for
from kanext.certify.rounding import outward
from kanext.certify.stages import CHUNK_VALUES, Interval, Stage, UnsupportedError
from kanext.certify.tracing import Stack, trace

_BATCH = 256


@contextmanager
def examined(model: nn.Module, x: Tensor) -> Iterator[Stack]:
    """The model's stages, while it is frozen."""
    check_model(model)
    checked_inputs(x)
    with frozen(model), torch.inference_mode(False), torch.no_grad():
        stack = trace(model, x)
        _cross_check(model, stack.stages, x.detach())
        yield stack


def _cross_check(model: nn.Module, stages: list[Stage], x: Tensor) -> None:
    """Tracing cannot see compiled code, other sources of chance, or a use of the batch's size."""
    noise = torch.randn(3, *x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x)
    points = torch.cat([x[:1], x[-1:], noise])[:3]
    outputs, rounding = model(points.clone()).reshape(3, -1), rounding_for(stages, x)
    for rows in batches(stages, torch.arange(3, device=x.device), sums=1):
        point = points[rows].reshape(len(rows), -1).double()
        low, high = Proof(stages, Interval(point, point), rounding, thorough=False).intervals()
        is_enclosed = (low <= outputs[rows]) & (outputs[rows] <= high)  # NaN is not
        if not (is_enclosed | high.isinf()).all():
            raise UnsupportedError(
                f"proofs do not cover {type(model).__name__}: its output is not what the torch "
                "functions that it calls would give"
            )


def output_bounds(model: nn.Module, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest that each output can be for inputs between `lower` and `upper`.

    Both are batches (N, ...), and each sample has its own box. The bounds hold for what the model
    computes in eval mode, rounding included. They are infinite where it may overflow.
    """
    for name, end in (("lower", lower), ("upper", upper)):
        if not checked_inputs(end).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values")
    if (lower.shape, lower.dtype, lower.device) != (upper.shape, upper.dtype, upper.device):
        raise ValueError(
            f"lower is {tuple(lower.shape)} {lower.dtype} on {lower.device}, but upper is "
            f"{tuple(upper.shape)} {upper.dtype} on {upper.device}"
        )
    if (lower > upper).any():
        raise ValueError(f"lower exceeds upper at {(lower > upper).nonzero()[0].tolist()}")
    with examined(model, lower) as (stages, shape):
        low, high = lower.new_empty(2, len(lower), shape.numel())
        rounding = rounding_for(stages, lower)
        for rows in batches(stages, torch.arange(len(lower), device=lower.device)):
            box = Interval(*(end[rows].reshape(len(rows), -1).double() for end in (lower, upper)))
            ranges = Proof(stages, box, rounding, thorough=True).ranges()
            low[rows], high[rows] = outward(*ranges, lower.dtype)
    return low.view(len(lower), *shape), high.view(len(lower), *shape)


def verified(model: nn.Module, x: Tensor, y: Tensor, eps: float, bounds: Bounds = (0, 1)) -> Tensor:
    """For each sample, whether it is proved that class y wins everywhere within `eps` (L∞).

    Only inputs inside `bounds` count. False means that no proof was found, not that there is an
    adversarial example.
    """
    with examined(model, x) as stack:
        x, y = checked_samples(x, y, eps, bounds)
        if not len(x):
            return torch.zeros_like(y, dtype=torch.bool)
        pairs = zip(x.split(_BATCH), y.split(_BATCH), strict=True)
        return torch.cat([_verified(model, stack, *pair, eps, bounds) for pair in pairs])


def _verified(
    model: nn.Module, stack: Stack, x: Tensor, y: Tensor, eps: float, bounds: Bounds
) -> Tensor:
    """The cheapest step that settles a sample does: a quick proof, an attack, a thorough proof."""
    victim, proved = Victim(model, x, int(y.max()), draws=1), torch.zeros_like(y, dtype=torch.bool)
    rounding = rounding_for(stack.stages, x)

    def prove(rows: Tensor, *, thorough: bool) -> None:
        for some in batches(stack.stages, rows):
            proof = Proof(stack.stages, around(x[some], eps, bounds), rounding, thorough=thorough)
            least = [proof.least(weights) for weights in all_leads(y[some], stack.shape[0])]
            proved[some] = (torch.cat(least, 1) > 0).all(1)

    right = victim.compute_output(x).argmax(1) == y
    prove(right.nonzero()[:, 0], thorough=False)
    if len(rows := (right & ~proved).nonzero()[:, 0]):
        with (
            suppress_robustness_warnings(),
            suppress(FloatingPointError, NoGradientError),
        ):
            examples = BIM(eps, stop_early=True)(model, x[rows], y[rows], bounds, max_batch=2)
            rows = rows[victim.compute_output(examples).argmax(1) == y[rows]]
        prove(rows, thorough=True)
    return proved


def checked_samples(x: Tensor, y: Tensor, eps: float, bounds: Bounds) -> tuple[Tensor, Tensor]:
    check_number("eps", eps, allow_zero=True)
    x = checked_inputs(x)
    checked_box(x, bounds)
    return x, checked_labels(y, len(x), "y").to(x.device)


def around(x: Tensor, eps: float, bounds: Bounds) -> Interval:
    """The flattened box in float64. It holds x ± eps however that is rounded to x's dtype."""
    flat = x.reshape(len(x), -1).double()
    radius = float(eps) * (1 + 2 * torch.finfo(x.dtype).eps)
    limits = checked_box(x, bounds)
    ends = outward(flat - radius, flat + radius, x.dtype)
    return Interval(*(end.clamp(*limits).double() for end in ends))


def leads(labels: Tensor, rivals: Tensor, classes: int) -> Tensor:
    """The weights (samples, classes, rivals) of the label's lead over each rival class."""
    weights = labels.new_zeros(len(labels), classes, rivals.shape[1], dtype=torch.float64)
    weights[torch.arange(len(labels)), labels] = 1
    return weights.scatter_(1, rivals[:, None], -1)


def all_leads(labels: Tensor, classes: int, held: int = 1) -> Iterator[Tensor]:
    """`leads` over every other class, so few at a time that each may take `held` values."""
    others = torch.arange(classes - 1, device=labels.device)
    step = max(1, CHUNK_VALUES // (len(labels) * max(classes, held)))
    return (leads(labels, some + (some >= labels[:, None]), classes) for some in others.split(step))
