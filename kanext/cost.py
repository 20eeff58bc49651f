"""How many operations a model takes for one sample."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from kanext.modes import in_mode
from kanext.ops import Basis

_TRIANGLE_STEP = 7  # of de Boor's: three differences, a quotient, two products and a sum
_BUMP = 5
_SILU = 4


class Flops(NamedTuple):
    paper: int | None  # eq. 6 of the KAN-against-MLP paper; None without B-spline layers
    executed: int


def flops(model: nn.Module, input_shape: Sequence[int]) -> Flops:
    """Count a forward pass on one sample of `input_shape`, which has no batch dimension.

    `executed` counts 2 for each multiply-add of a linear layer, convolution or KAN edge, and what a
    KAN layer spends on its basis. Biases, norms, pooling and activations between layers are free.
    """
    if not isinstance(input_shape, Sequence):
        raise ValueError(
            f"input_shape must be one sample's sizes, such as (13,), not {input_shape}"
        )
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        raise TypeError("flops cannot see into torch's recurrent layers")
    paper: list[int] = []

    def count(
        x: Any, _grid: Any, weight: Any, _scaler: Any, base: Any, *settings: Any, out_shape: Any
    ) -> int:
        """Takes the shapes of an operator's tensors. `settings` start with the bias and a dtype."""
        basis, size, has_base = Basis(*settings[2:5]), int(weight[-1]), base is not None
        edges: int = math.prod(out_shape) * math.prod(weight[1:-1])
        if basis.family == "bspline":
            k, cells = basis.degree, size - basis.degree
            paper.append(edges * round(9 * k * (cells + 1.5 * k) + 2 * cells - 2.5 * k - 1))
            live, per_input = k + 1, _TRIANGLE_STEP * k * (k + 1) // 2 + (size + k).bit_length()
        else:
            live, per_input = size, _BUMP * size
        return 2 * edges * (live + has_base) + int(math.prod(x)) * (per_input + _SILU * has_base)

    operators = {torch.ops.kanext.forward: count, torch.ops.kanext.convolve: count}
    like = next(model.parameters(), torch.empty(0))
    with (
        in_mode(model, training=False),
        torch.enable_grad(),
        FlopCounterMode(display=False, custom_mapping=operators) as counter,
    ):
        # With a gradient, attention avoids a fused path that the counter cannot see into.
        model(like.new_zeros(1, *input_shape, requires_grad=True).clone())
    return Flops(sum(paper) if paper else None, counter.get_total_flops())
