"""Resizing a parameter in place, so that existing optimizers and tied layers keep using it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_RESIZED_ATTRIBUTE = "_kanext_resized"


@torch.inference_mode(False)  # the new storage must stay trainable
def resize_tensor(tensor: Tensor, shape: torch.Size) -> None:
    """Give `tensor` new, uninitialized storage of `shape`, unless it has that shape already."""
    if tensor.shape == shape:
        return
    storage = tensor.new_empty(shape)
    if isinstance(tensor, torch.nn.Parameter):
        tensor.grad = None
        # A graph that is still referenced keeps the AccumulateGrad node, which has the old shape.
        # Autograd discards that node only when the dtype or the device changes.
        tensor.data = tensor.new_empty(0, dtype=torch.complex64)
        setattr(tensor, _RESIZED_ATTRIBUTE, True)
        _register_optimizer_hook()
    tensor.data = storage


@cache
def _register_optimizer_hook() -> None:
    register_optimizer_step_pre_hook(_drop_stale_state)


def _drop_stale_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Reset the state of resized parameters. Fused optimizers would index it out of bounds."""
    for parameter in [key for key in optimizer.state if hasattr(key, _RESIZED_ATTRIBUTE)]:
        state = optimizer.state[parameter]
        if not any(_is_stale(value, parameter) for value in state.values()):
            continue
        if isinstance(optimizer, torch.optim.Adagrad):  # torch 2.11 creates its state only once
            initial_value = optimizer.defaults["initial_accumulator_value"]
            state.update(sum=torch.full_like(parameter, initial_value), step=state["step"] * 0)
        else:
            state.clear()


def _is_stale(state: object, parameter: Tensor) -> bool:
    """Factored statistics, such as Adafactor's, have dimensions of size 1."""
    if not isinstance(state, Tensor) or state.ndim != parameter.ndim:
        return False
    sizes = zip(state.shape, parameter.shape, strict=True)
    return any(actual not in (1, expected) for actual, expected in sizes)
