"""Properties of a model that statistics over its outputs depend on. The model must be frozen."""

import torch
from torch import Tensor, nn

from kanext.attacks.arguments import checked_inputs
from kanext.attacks.victim import Victim

_PROBE_BATCH_SIZE = 32
# As a fraction of the outputs' range. Dynamic quantisation, which scales by the batch, stays below.
_BATCH_TOLERANCE = 0.05


def is_random(model: nn.Module, x: Tensor, max_batch: int) -> bool:
    """Return True if calls on `x` differ for another reason than a GPU's order of summation."""
    victim = Victim(model, x, 0, draws=None, max_batch=max_batch)
    batch = checked_inputs(x[: min(_PROBE_BATCH_SIZE, max_batch)])
    first, second = (victim.logits(batch).nan_to_num(0, 0, 0) for _ in range(2))
    if victim.draws > 1:
        return True
    close = (first - second).abs() <= 1e-4 * first.abs().median(1, keepdim=True).values + 1e-6
    return not close.all()  # it has a generator of its own


def check_sample_independence(model: nn.Module, x: Tensor, max_batch: int) -> None:
    """Raise ValueError if the output of a deterministic `model` depends on the other samples."""
    victim = Victim(model, x, 0, draws=1, max_batch=max_batch)
    batch = checked_inputs(x[: min(_PROBE_BATCH_SIZE, max_batch)])
    expected = victim.compute_output(batch).float().nan_to_num(0, 0, 0)
    actual = victim.compute_output(batch[:1].expand_as(batch)).float().nan_to_num(0, 0, 0)
    difference = (actual[0] - expected[0]).abs().max()
    output_range = expected.max() - expected.min()
    rounding_error = 16 * torch.finfo(torch.float32).eps * expected.abs().max()
    if difference > _BATCH_TOLERANCE * output_range + rounding_error:
        raise ValueError(
            f"the model's output for a sample changed by {difference:.3g} when the other samples "
            "of its batch were replaced, so it has no per-sample robustness. Batch norm with "
            "track_running_stats=False does this."
        )
