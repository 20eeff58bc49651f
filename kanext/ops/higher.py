"""A linear layer's derivatives of any order, and `torch.func` in its input, on fused kernels.

With factors s like x and a gradient g like y, they are all partial derivatives of

    Σ s[b, i] g[b, o] φ[o, i]⁽ᵈ⁾(x[b, i])

That in s is the input gradient's kernel, with the d-th derivative of the curves φ. That in g is the
forward kernel and that in the weights their gradients' kernel, both with the terms times s. That in
x raises d.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kanext._torch_compat import can_bypass_dispatcher, may_be_zero_tensor
from kanext.ops import library, reference
from kanext.ops.basis import Basis
from kanext.ops.call import Call, has_kernel
from kanext.ops.checks import check_tensor
from kanext.ops.expansion import expand, follows_transforms, functions_work, is_transformed
from kanext.ops.library import Gradients, wanted_gradients

Layer = Sequence[Any]  # x, grid, weight, scaler and base


@dataclass(frozen=True)
class Partial:
    """Σₒ g[b, o] φ[o, i]⁽ᵈ⁾ if it is `in_factors`, and otherwise Σᵢ s[b, i] φ[o, i]⁽ᵈ⁾.

    With `plain_weights`, no transform acts on the grid or the parameters.
    """

    basis: Basis
    derivative: int
    in_factors: bool
    plain_weights: bool = False

    def __call__(self, other: Tensor, layer: Layer) -> Tensor:
        """`other` is g or s."""
        run: Callable[..., Tensor] = _Fused.apply
        if not self.is_fused(other, layer):
            if not (self.plain_weights and self.has_kernel(layer) and functions_work()):
                return self.composed(other, layer)
            run = _Transformable.apply
        return run(other, *layer, self)

    def has_kernel(self, layer: Layer) -> bool:
        x, grid, weight = layer[:3]
        return (
            library.backend_for(x) is not None
            and x.dtype == weight.dtype
            and has_kernel(self.basis, self.derivative)
            and not grid.requires_grad
            and x.numel() * weight.numel() > 0
        )

    def is_fused(self, other: Tensor, layer: Layer) -> bool:
        plain = can_bypass_dispatcher((other, *layer)) and not library.is_transformed()
        return plain and self.has_kernel(layer)

    def fused(self, other: Tensor, layer: Layer) -> Tensor:
        call, backend = Call(*layer, *self.basis), library.backend_for(layer[0])
        other = _checked(other, call, call.sizes.outputs if self.in_factors else call.sizes.inputs)
        if self.in_factors:
            result = other.new_empty(len(other), call.sizes.inputs)
            backend.backward(call, other, (result, None, None, None), self.derivative - 1)
        else:
            result = other.new_empty(len(other), call.sizes.outputs)
            backend.forward(call, result, None, self.derivative, other)
        return result

    def composed(self, other: Tensor, layer: Layer) -> Tensor:
        x, grid, weight, scaler, base = layer
        matrix = reference.scaled(weight, scaler).flatten(1)
        values, silu = (
            expand(x, grid, self.basis, self.derivative),
            reference.silu(x, self.derivative),
        )
        if self.in_factors:
            total = ((other @ matrix).view(values.shape) * values).sum(-1)
            return total if base is None else total + (other @ base) * silu
        y = F.linear((values * other[..., None]).reshape(len(x), matrix.shape[1]), matrix)
        return y if base is None else y + F.linear(other * silu, base)

    def in_parameters(self, s: Tensor, g: Tensor, wanted: list[bool], layer: Layer) -> Gradients:
        if not torch.is_grad_enabled() and self.is_fused(s, layer) and can_bypass_dispatcher((g,)):
            gradients = library.empty_gradients([False, *wanted], *layer)
            call = Call(*layer, *self.basis)
            s, g = _checked(s, call, call.sizes.inputs), _checked(g, call, call.sizes.outputs)
            library.backend_for(call.x).backward(call, g, gradients, self.derivative, s)
            return gradients[1:]
        x, grid, weight, scaler, _ = layer
        terms = expand(x, grid, self.basis, self.derivative) * s[..., None]
        sums = (g.t() @ terms.reshape(len(x), -1)).reshape(weight.shape)
        return (
            reference.scaled(sums, scaler) if wanted[0] else None,
            (sums * weight).sum(-1) if wanted[1] else None,
            g.t() @ (s * reference.silu(x, self.derivative)) if wanted[2] else None,
        )


def transformed_layer(layer: Layer, basis: Basis) -> Tensor | None:
    """The layer's output, if `torch.func` is at work on x alone."""
    x, *rest = layer
    partial = Partial(basis, 0, in_factors=False, plain_weights=True)
    if not (follows_transforms() and partial.has_kernel(layer)) or any(map(is_transformed, rest)):
        return None
    rows = x.unsqueeze(0).flatten(0, -2)
    ones = torch.ones((), dtype=x.dtype, device=x.device).expand(rows.shape)
    return partial(ones, (rows, *rest)).reshape(*x.shape[:-1], len(rest[1]))


def _checked(factor: Tensor, call: Call, width: int) -> Tensor:
    factor = factor.to(call.x.dtype)  # a tangent may have another
    check_tensor(call.x, "a gradient", factor, (call.sizes.rows, width))
    return factor


def _in_memory(tensor: Tensor) -> Tensor:
    """Forward mode makes tensors of zeros that have none."""
    return tensor.clone() if may_be_zero_tensor(tensor) else tensor


class _Fused(torch.autograd.Function):
    """Takes g or s, the layer, and the `Partial`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        other, *layer, ctx.partial = args
        ctx.save_for_backward(other, *layer)
        return ctx.partial.fused(other, layer)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> Gradients:
        (other, *layer), partial = ctx.saved_tensors, ctx.partial
        want_other, want_x, _, *wanted = wanted_gradients(ctx, (other, *layer))
        grad_other = grad_x = None
        parameters: Gradients = None, None, None
        if incoming is None:
            return (None,) * 7
        incoming, other = _in_memory(incoming), _in_memory(other)
        s, g = (incoming, other) if partial.in_factors else (other, incoming)
        with torch.autocast(other.device.type, enabled=False):
            if want_other:
                grad_other = replace(partial, in_factors=not partial.in_factors)(incoming, layer)
            if want_x:
                further = replace(partial, derivative=partial.derivative + 1, in_factors=True)
                grad_x = s * further(g, layer)
            if any(wanted):
                parameters = partial.in_parameters(s, g, wanted, layer)
        return grad_other, grad_x, None, *parameters, None


class _Transformable(_Fused):
    """The same in the form that `torch.func` needs, which takes longer to call."""

    @staticmethod
    def forward(*args: Any) -> Any:
        other, *layer, partial = args
        other = _in_memory(other)
        fuses = can_bypass_dispatcher((other, *layer)) and len(other)
        return (partial.fused if fuses else partial.composed)(other, layer)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.partial = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, other_tangent: Tensor | None, x_tangent: Tensor | None, *_: Any) -> Any:
        (other, *layer), partial = ctx.saved_tensors, ctx.partial
        parts = [] if other_tangent is None else [partial(other_tangent, layer)]
        further = replace(partial, derivative=partial.derivative + 1)
        if x_tangent is not None and partial.in_factors:
            parts.append(x_tangent * further(other, layer))
        elif x_tangent is not None:
            parts.append(further(other * x_tangent, layer))
        return sum(parts[1:], parts[0])

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        other, x = (
            t.expand(info.batch_size, -1, -1) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(args[:2], dims, strict=False)
        )
        result = _Transformable.apply(other.flatten(0, 1), x.flatten(0, 1), *args[2:])
        return result.unflatten(0, x.shape[:2]), 0
