"""The range that valid inputs lie in."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Limit: TypeAlias = float | Sequence[float] | Tensor | None
Bounds: TypeAlias = tuple[Limit, Limit] | None


class Box(NamedTuple):
    """Lower and upper limits (D,) for the features of a flattened sample; they may be infinite."""

    low: Tensor
    high: Tensor


def checked_box(x: Tensor, bounds: Bounds) -> Box:
    """Turn `bounds` into tensors like `x`, and refuse an `x` that leaves them."""
    try:
        low, high = (None, None) if bounds is None else bounds
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be (low, high) or None, got {bounds!r}") from None
    box = Box(_limit(low, -math.inf, x), _limit(high, math.inf, x))
    if not (box.low <= box.high).all():
        raise ValueError(f"bounds must have low <= high and no NaN, got {bounds!r}")
    flat = Box(*(limit.expand(1, *x.shape[1:]).flatten().contiguous() for limit in box))
    if x.numel() == 0:
        return flat

    least, most = x.amin(0), x.amax(0)  # per feature; NaN propagates
    found = f"[{_show(least.min())}, {_show(most.max())}]"
    if not (least.isfinite() & most.isfinite()).all():
        raise ValueError(f"x holds NaN or infinite values: its range is {found}")
    outside = (least < box.low) | (most > box.high)
    if outside.any():
        at = tuple(outside.nonzero()[0].tolist())
        low_at, high_at = (_show(limit.expand(1, *least.shape)[0][at]) for limit in box)
        if box.low.numel() > 1 or box.high.numel() > 1:
            found += f" and its feature {list(at)} spans [{_show(least[at])}, {_show(most[at])}]"
        raise ValueError(
            f"x spans {found}, outside the bounds [{low_at}, {high_at}]. Move any normalisation "
            "into the model, or pass the bounds of your data as bounds=(low, high)."
        )
    return flat


def compute_interior(
    box: Box, x: Tensor, model_dtype: torch.dtype, minimum_fraction: float = 0
) -> Box:
    """Return limits just inside `box`, or inside the range of `x` where `box` is infinite.

    The margin survives a cast to `model_dtype`, and the rounding of a normalisation. It is at
    least `minimum_fraction` of the range.
    """
    minimum, maximum = x.aminmax()
    low = torch.where(box.low.isinf(), minimum, box.low)
    high = torch.where(box.high.isinf(), maximum, box.high)
    margin = 8 * torch.finfo(low.dtype).eps * torch.maximum(low.abs(), high.abs())
    margin = margin.maximum(minimum_fraction * high - minimum_fraction * low)
    cast_low, cast_high = low.to(model_dtype), high.to(model_dtype)
    return Box(
        torch.maximum(low + margin, cast_low.nextafter(cast_high)),
        torch.minimum(high - margin, cast_high.nextafter(cast_low)),
    )


def _limit(value: Limit, default: float, x: Tensor) -> Tensor:
    limit = torch.as_tensor(default if value is None else value, dtype=x.dtype, device=x.device)
    sizes = zip(reversed(limit.shape), reversed((1, *x.shape[1:])), strict=False)
    if limit.ndim > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"bounds of shape {tuple(limit.shape)} do not broadcast to one sample "
            f"of shape {tuple(x.shape[1:])}"
        )
    return limit.detach()


def _show(value: Tensor) -> str:
    # NumPy prints the fewest digits that tell a value from its neighbours, such as 1.0000001.
    return str(value.cpu().numpy())
