"""Checks and conversions of arguments that several layers share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor


def check_positive(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")


def check_maximum(name: str, value: int, maximum: int) -> None:
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")


def check_range(name: str, ends: Sequence[float]) -> None:
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise ValueError(f"{name} must be two finite numbers, the lower first, not {ends!r}")


def layer_shapes(layers_hidden: Sequence[int]) -> list[tuple[int, int]]:
    if len(layers_hidden) < 2:
        raise ValueError(f"layers_hidden needs an input and an output width, not {layers_hidden!r}")
    return list(pairwise(layers_hidden))


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is; an array, list or data frame as a copy."""
    if isinstance(values, Tensor):
        return values.detach()
    array = np.array(values, order="C")
    return torch.from_numpy(
        array.astype(float) if array.dtype == object else array
    )  # mixed columns
