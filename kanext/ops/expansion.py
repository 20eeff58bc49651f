"""The expanded basis from the kernels, differentiable any number of times."""

from typing import Any

import torch
from torch import Tensor

from kanext._torch_compat import (
    are_func_transforms_active,
    can_bypass_dispatcher,
    get_func_transforms,
    is_forward_ad_active,
)
from kanext.ops import library, reference
from kanext.ops.basis import Basis
from kanext.ops.call import has_kernel
from kanext.ops.library import GRID_BECAME_TRAINABLE, Gradients


def expand(x: Tensor, grid: Tensor, basis: Basis, derivative: int = 0) -> Tensor:
    trained_grid = grid.requires_grad and torch.is_grad_enabled()
    if trained_grid or not has_kernel(basis, derivative) or not x.numel():
        return reference.expand(x.to(grid.dtype), grid, basis, derivative).to(x.dtype)
    matrix = x.reshape(-1, x.shape[-1] if grid.ndim == 2 else 1)
    if are_func_transforms_active():
        values: Tensor = _Transformable.apply(matrix, grid, basis, derivative)
    else:
        run = _Expand.apply if can_bypass_dispatcher((x, grid)) else library.expand.registered
        values = run(matrix, grid, derivative, *basis)
    return values.reshape(*x.shape, -1)


def follows_transforms() -> bool:
    """Whether `torch.func` is at work, alone and in a way that an autograd Function can follow."""
    if torch.compiler.is_compiling() or not are_func_transforms_active():
        return False
    own_duals = is_forward_ad_active() and "Jvp" not in (get_func_transforms() or ())
    return functions_work() and not own_duals


def functions_work() -> bool:
    """torch gives wrong numbers for an autograd Function under two levels of forward mode."""
    transforms = get_func_transforms()
    if transforms is None:
        return False
    return transforms.count("Jvp") < 2 and "Functionalize" not in transforms


def is_transformed(tensor: Tensor | None) -> bool:
    return tensor is not None and torch.func.debug_unwrap(tensor, recurse=False) is not tensor


class _Expand(torch.autograd.Function):
    """Takes x, grid, the derivative, and the fields of a `Basis`."""

    @staticmethod
    def keep(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.derivative, ctx.basis = inputs[2], Basis(*inputs[3:])

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        _Expand.keep(ctx, args)
        return library.expand.kernel(*args)

    @staticmethod
    def backward(ctx: Any, grad_values: Tensor) -> Gradients:
        return (grad_values * _slopes(ctx)).sum(-1), *[None] * (len(ctx.needs_input_grad) - 1)


class _Transformable(_Expand):
    """The same in the form that `torch.func` needs, which takes longer to call."""

    @staticmethod
    def forward(x: Tensor, grid: Tensor, basis: Basis, derivative: int) -> Any:
        return library.expand.registered(x, grid, derivative, *basis)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, grid, ctx.basis, ctx.derivative = inputs
        ctx.save_for_backward(x, grid)
        ctx.save_for_forward(x, grid)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _slopes(ctx) * tangent[..., None]

    @staticmethod
    def vmap(_: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return expand(x.movedim(dims[0], 0), *rest), 0


def _slopes(ctx: Any) -> Tensor:
    x, grid = ctx.saved_tensors
    if ctx.needs_input_grad[1]:
        raise RuntimeError(GRID_BECAME_TRAINABLE)
    return expand(x, grid, ctx.basis, ctx.derivative + 1)


library.expand.set_gradient(_Expand.keep, _Expand.backward)
