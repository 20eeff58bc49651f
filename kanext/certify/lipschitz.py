"""How fast a model's outputs can change."""

import math
from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import nn

from kanext.attacks.arguments import check_choice, check_integer, check_model
from kanext.attacks.balls import BALLS, Norm
from kanext.certify.proofs import examined

_SLACK = 1 + 1e-9  # for the rounding of these sums


class Lipschitz(NamedTuple):
    """Bounds for the whole model, and for each of its layers by name."""

    model: float
    layers: dict[str, float]


def lipschitz(model: nn.Module, input_shape: Sequence[int], norm: Norm = "linf") -> Lipschitz:
    """An L with ‖f(a) - f(b)‖ <= L ‖a - b‖ for all a and b, in exact arithmetic.

    `input_shape` is that of one sample. Both sides are measured in `norm`, "linf" or "l2".
    """
    check_model(model)
    check_choice("norm", norm, *BALLS)
    if not isinstance(input_shape, Sequence):
        raise TypeError(f"input_shape must be sizes such as (3, 32, 32), got {input_shape!r}")
    for size in input_shape:
        check_integer("each size in input_shape", size)
    tensors = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    x = next(tensors, torch.empty(0)).new_zeros(1, *input_shape)
    with examined(model, x) as (stages, _):
        # The first row follows the whole model, and the second starts anew at each layer.
        steepest, product = x.double().view(1, -1).repeat(2, 1), 1.0
        steepest[0] = 1
        layers: dict[str, float] = {}
        for (name, _), own in groupby(stages, lambda stage: (stage.name, stage.call_index)):
            steepest[1], gain = 1, 1.0
            for stage in own:
                steepest, more = stage.slopes(steepest)
                gain *= more * _SLACK
            bound = _infinite_if_nan(gain if norm == "l2" else float(steepest[1].max()) * _SLACK)
            layers[name], product = max(bound, layers.get(name, 0)), product * gain
    whole = product if norm == "l2" else float(steepest[0].max()) * _SLACK
    return Lipschitz(_infinite_if_nan(whole), layers)


def _infinite_if_nan(bound: float) -> float:
    return math.inf if math.isnan(bound) else bound
