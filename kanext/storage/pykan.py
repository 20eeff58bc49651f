"""A `KAN` from a pykan model or its state_dict."""

import copy
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from kanext.layers import KAN, KANLinear
from kanext.layers.curves import ActivationClass


@torch.no_grad()
def from_pykan(
    state_dict: nn.Module | Mapping[str, Tensor], base_activation: ActivationClass = nn.SiLU
) -> KAN:
    """The same function, with the masks and the nodes' affine maps folded into the layers.

    Takes a pykan model, or its state_dict. The latter lacks `base_fun`, so with it, give the same
    function as `base_activation` if it was not SiLU.
    """
    if isinstance(state_dict, nn.Module) and hasattr(state_dict, "act_fun"):
        return _convert_model(state_dict)
    if not isinstance(state_dict, Mapping) or "act_fun.0.coef" not in state_dict:
        raise ValueError("this is no pykan model's state_dict(): it has no 'act_fun.0.coef'")
    numbers = takewhile(lambda n: f"act_fun.{n}.coef" in state_dict, count())
    try:
        return KAN.of([_layer(state_dict, number, base_activation) for number in numbers])
    except KeyError as error:
        raise ValueError(f"the state_dict lacks {error}, which pykan 0.2 has") from error


def _convert_model(model: Any) -> KAN:
    if (indices := model.input_id.long().tolist()) != list(range(len(indices))):
        raise ValueError(
            f"the model selects the input columns {indices}, which a KAN cannot; convert its "
            "state_dict(), and select those columns of x"
        )
    state, activation = model.state_dict(), model.base_fun
    if model.base_fun_name == "zero":
        state |= {name: 0 * value for name, value in state.items() if name.endswith("scale_base")}
        activation = nn.SiLU()
    return from_pykan(state, lambda: copy.deepcopy(activation))


def _layer(state: Mapping[str, Tensor], n: int, base_activation: ActivationClass) -> KANLinear:
    names = "grid", "coef", "mask", "scale_base", "scale_sp"
    grid, coefficients, mask, base, scaler = (state[f"act_fun.{n}.{name}"] for name in names)
    inputs, outputs, size = coefficients.shape
    if len(state[f"node_scale_{n}"]) != outputs:
        raise ValueError(f"layer {n} has product nodes, which kanext's layers do not have")
    if len(fixed := state[f"symbolic_fun.{n}.mask"].nonzero()):
        raise ValueError(
            f"layer {n} has a symbolic edge from {fixed[0, 1]} to {fixed[0, 0]}, whose function "
            "is not in the state_dict; call unfix_symbolic on it first"
        )
    degree = grid.shape[1] - size - 1
    layer = KANLinear(
        inputs,
        outputs,
        size - degree,
        degree,
        base_activation=base_activation,
        bias=True,
        device="meta",
    )
    scale = state[f"node_scale_{n}"] * state[f"subnode_scale_{n}"] * mask
    own = {
        "grid": grid,
        "spline_weight": coefficients.transpose(0, 1),
        "base_weight": (base * scale).T,
        "spline_scaler": (scaler * scale).T,
        "bias": state[f"node_scale_{n}"] * state[f"subnode_bias_{n}"] + state[f"node_bias_{n}"],
    }
    copies = {key: value.to(coefficients, copy=True).contiguous() for key, value in own.items()}
    layer.load_state_dict(copies, assign=True)
    if not mask.all():
        layer.set_edge_mask(mask.T.bool().contiguous())
    return layer
