"""Gradients for the layers. Only the input and the parameters are kept for the backward pass.

Ordinary tensors reach the kernels through the Functions here. The registered operators, which
compilers and dispatch modes see, are given the same backward passes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from kanext._torch_compat import can_bypass_dispatcher, get_direct_apply
from kanext.ops import higher, library, reference, shortcuts
from kanext.ops.basis import Basis
from kanext.ops.call import Call
from kanext.ops.expansion import expand
from kanext.ops.geometry import Geometry
from kanext.ops.library import GRID_BECAME_TRAINABLE, Gradients

_BASIS_FIELDS = len(Basis._fields)


def layer(
    tensors: Sequence[Tensor | None],
    bias: Tensor | None,
    output_dtype: torch.dtype,
    settings: tuple[Any, ...],
) -> Tensor:
    """Takes what `Layer` takes."""
    run: Callable[..., Tensor] = _forward(settings).registered
    is_direct = can_bypass_dispatcher((*tensors, bias))
    if is_direct:
        run = Layer.apply if torch.is_grad_enabled() else _forward(settings).kernel
    y = run(*tensors, bias, output_dtype, *settings)
    if is_direct and not _slides(settings):  # only now has everything been checked
        shortcuts.remember(tensors if bias is None else (*tensors, bias), settings)
    return y


def known_layer(call: Call, bias: Tensor | None, output_dtype: torch.dtype, basis: Basis) -> Tensor:
    """For a call that `shortcuts` found."""
    if torch.is_grad_enabled():
        return _apply_known(call.x, *call.tensors, bias, output_dtype, call, basis)
    return library.run_forward(call, bias, output_dtype)


def _slides(settings: tuple[Any, ...]) -> bool:
    return len(settings) > _BASIS_FIELDS


def _forward(settings: tuple[Any, ...]) -> library.Operator:
    return library.convolve if _slides(settings) else library.forward


class Layer(torch.autograd.Function):
    """Takes x, grid, weight, scaler, base, bias, the output's dtype, and settings: the fields of a
    `Basis` and, for a convolution, those of a `Geometry`."""

    @staticmethod
    def keep(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.has_bias, ctx.settings = inputs[5] is not None, inputs[7:]

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        Layer.keep(ctx, args)
        return _forward(ctx.settings).kernel(*args)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        tensors, settings = ctx.saved_tensors, ctx.settings
        # The bias is not saved, and only its presence matters here.
        needs_grad = library.wanted_gradients(ctx, (*tensors, grad_y if ctx.has_bias else None))
        grad_bias = None
        if needs_grad.pop():
            grad_bias = grad_y.sum([0, *range(2, grad_y.ndim)], dtype=tensors[2].dtype)
        if not any(needs_grad):
            gradients: Gradients = (None,) * 5
        elif torch.is_grad_enabled():
            gradients = _differentiable_gradients(grad_y, needs_grad, tensors, settings)
        else:
            gradients = _native_gradients(grad_y, needs_grad, tensors, settings)
        return *gradients, grad_bias, *[None] * (len(ctx.needs_input_grad) - 6)


class KnownLayer(Layer):
    """Takes the same tensors, the output's dtype, their `Call` and its `Basis`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        bias, output_dtype, call, ctx.settings = args[5:]
        ctx.save_for_backward(*args[:5])
        ctx.has_bias = bias is not None
        return library.run_forward(call, bias, output_dtype)


# Function.apply first looks for transforms, which a known call has none of.
_apply_known: Callable[..., Tensor] = get_direct_apply(KnownLayer)
library.forward.set_gradient(Layer.keep, Layer.backward)
library.convolve.set_gradient(Layer.keep, Layer.backward)


def _native_gradients(
    grad_y: Tensor, wanted: list[bool], tensors: tuple[Any, ...], settings: tuple[Any, ...]
) -> Gradients:
    slides, want_grid = _slides(settings), wanted.pop(1)
    if not (slides or want_grid) and can_bypass_dispatcher((grad_y,)):
        if call := shortcuts.find(tensors, settings):
            grad_x, *parameters = library.run_backward(call, grad_y, wanted, 0)
            return grad_x, None, *parameters
        if can_bypass_dispatcher(tensors):  # a guard with a bias, or from autocast, does not match
            shortcuts.remember(tensors, settings)
    operator = library.convolve_backward if slides else library.backward
    run = operator.kernel if can_bypass_dispatcher((grad_y, *tensors)) else operator.registered
    derivative = () if slides else (0,)
    grad_x, *parameters = run(grad_y, wanted, *derivative, *tensors, *settings)
    if not want_grid:
        return grad_x, None, *parameters
    if slides or not Basis(*settings).width:
        raise RuntimeError(GRID_BECAME_TRAINABLE)
    # Moving a centre is moving x the other way, for that bump alone.
    _, grid, weight, _, _ = tensors
    slopes = run(grad_y, [False, True, False, False], 1, *tensors, *settings)[1]
    return grad_x, -slopes.mul_(weight).sum_to_size(grid.shape), *parameters


def _differentiable_gradients(
    grad_y: Tensor, wanted: list[bool], tensors: tuple[Any, ...], settings: tuple[Any, ...]
) -> Gradients:
    """For `create_graph=True`. Without a fused kernel: the native basis and torch's products."""
    basis, geometry = Basis(*settings[:_BASIS_FIELDS]), settings[_BASIS_FIELDS:]
    if (
        not tensors[0].dtype == tensors[2].dtype == grad_y.dtype
    ):  # from autocast; the engine casts the results
        grad_y, tensors = grad_y.float(), tuple(None if t is None else t.float() for t in tensors)
    definition = partial(reference.layer, basis=basis, expand=expand)
    slopes = higher.Partial(basis, 1, in_factors=True)
    fused = wanted[0] and not geometry and slopes.is_fused(grad_y, tensors)
    if geometry:
        definition = partial(
            reference.convolution, **definition.keywords, geometry=Geometry(*geometry)
        )
    rest = [wanted[0] and not fused, *wanted[1:]]
    gradients: Gradients = (None,) * 5
    if any(rest):
        # Views, so that these are partial derivatives even where x itself came from the weights.
        views: list[Any] = [None if t is None else t.view_as(t) for t in tensors]
        with torch.autocast(grad_y.device.type, enabled=False):
            targets = list(compress(views, rest))
            found = iter(
                torch.autograd.grad(definition(*views), targets, grad_y, create_graph=True)
            )
        gradients = tuple(next(found) if want else None for want in rest)
    return (slopes(grad_y, tensors), *gradients[1:]) if fused else gradients
