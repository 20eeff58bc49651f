"""Sends each call to a kernel or, where none applies, to the reference."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kanext._torch_compat import can_bypass_dispatcher, is_exporting, is_jit_tracing, may_be_view
from kanext.ops import autograd, expansion, higher, library, reference, shortcuts
from kanext.ops.basis import Basis
from kanext.ops.call import has_kernel
from kanext.ops.checks import (
    AUTOCAST_DTYPES,
    HALF,
    check_alike,
    check_basis,
    check_convolution,
    check_is_tensor,
    check_layer,
    check_tensor,
)
from kanext.ops.geometry import Geometry

_TENSOR_NAMES = "the grid", "the weight", "the scaler", "the base weight", "the bias"


def _runs_natively(x: Tensor) -> bool:
    return (
        library.backend_for(x) is not None
        and x.ndim > 0
        and x.layout == torch.strided
        and not library.is_transformed()
        and not is_exporting()
        and not is_jit_tracing()
    )


def _expands_natively(x: Tensor, grid: Tensor) -> bool:
    has_kernels = library.backend_for(x) is not None and x.ndim > 0
    return expansion.follows_transforms() and has_kernels and not expansion.is_transformed(grid)


def _expander(x: Tensor, grid: Tensor) -> Callable[[Tensor, Tensor, Basis], Tensor]:
    return expansion.expand if _expands_natively(x, grid) else reference.expand


def _is_autocast(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type  # the last is slow
    return device != "meta" and torch.is_autocast_enabled(device)


def _own_precision(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def _as_float(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.float()


def take_input(x: Tensor, parameter: Tensor) -> Tensor:
    """Autocast mixes float32 and half-precision activations; this gives x the parameter's dtype."""
    check_is_tensor(x)
    if x.dtype != parameter.dtype and x.dtype in AUTOCAST_DTYPES and _is_autocast(x):
        return x.to(parameter.dtype)
    return x


def sort_trainable_knots(grid: Tensor, basis: Basis) -> Tensor:
    """Return B-spline knots that an optimizer may have reordered, sorted; any other grid as is."""
    if (isinstance(grid, nn.Parameter) or grid.requires_grad) and basis.family == "bspline":
        return grid.sort(stable=True).values
    return grid


def expand(x: Tensor, grid: Tensor, basis: Basis, derivative: int = 0) -> Tensor:
    """`reference.expand`, checked and fast."""
    x = take_input(x, grid)
    check_basis(x, grid, basis, derivative)
    grid = sort_trainable_knots(grid, basis)
    if _runs_natively(x) or _expands_natively(x, grid):
        return expansion.expand(x, grid, basis, derivative)
    if x.dtype in HALF:
        return expand(x.float(), grid.float(), basis, derivative).to(x.dtype)
    return reference.expand(x, grid, basis, derivative)


def _get_output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """x's dtype, or under autocast the one that `nn.Linear` would return."""
    check_is_tensor(x)
    if x.dtype in AUTOCAST_DTYPES and _is_autocast(x):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        check_alike(x, "the weight", weight)
    return x.dtype


def _prepare_native(
    x: Tensor, grid: Tensor, weight: Tensor, basis: Basis, output_dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    """x and the grid as the kernels take them, or None if none takes these dtypes or this basis."""
    if not (_runs_natively(x) and has_kernel(basis)):
        return None
    if x.dtype == weight.dtype == output_dtype:
        return x, grid
    if torch.bfloat16 not in library.backend_for(x).DTYPES:
        return None
    # Under autocast the knots stay float32, and so does x unless it is rounded already.
    return x if x.dtype == output_dtype else x.float(), grid.float()


def _run_in_float32(
    op: Callable[..., Tensor], tensors: tuple[Any, ...], bias: Tensor | None, *settings: Any
) -> Tensor:
    """For half precision and autocast, where no kernel takes them."""
    for name, tensor in zip(_TENSOR_NAMES, (*tensors[1:], bias), strict=True):
        if tensor is not None:
            check_alike(tensors[0], name, tensor, may_mix=True)
    with _own_precision(tensors[0]):
        return op(*map(_as_float, tensors), *settings, _as_float(bias))


def layer(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
    bias: Tensor | None = None,
) -> Tensor:
    """`reference.layer` plus the bias, checked and fast."""
    tensors = x, grid, weight, scaler, base
    if type(x) is Tensor and (
        call := shortcuts.find(tensors if bias is None else (*tensors, bias), basis)
    ):
        dtype = x.dtype
        if dtype == weight.dtype and not torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda"):
            return autograd.known_layer(call, bias, dtype, basis)
        output_dtype = _get_output_dtype(x, weight)
        if x.is_cuda and dtype in (output_dtype, torch.float32):
            return autograd.known_layer(call, bias, output_dtype, basis)
    grid = sort_trainable_knots(grid, basis)  # so no cached call has trainable knots
    if hasattr(x, "stand_in_for"):  # kanext.certify follows it
        return add_bias(x.stand_in_for(layer, grid, weight, scaler, base, basis), bias)
    output_dtype = _get_output_dtype(x, weight)
    # The kernels differentiate a grid only where it is centres of a fixed width.
    trained_grid = grid.requires_grad and torch.is_grad_enabled() and not basis.width
    if not trained_grid and (prepared := _prepare_native(x, grid, weight, basis, output_dtype)):
        x, grid = prepared
        if x.ndim == 2:
            return autograd.layer((x, grid, weight, scaler, base), bias, output_dtype, basis)
        y = layer(x.unsqueeze(0).flatten(0, -2), grid, weight, scaler, base, basis, bias)
        return y.view(*x.shape[:-1], y.shape[1])
    tensors = x, grid, weight, scaler, base  # the grid may be sorted now
    if output_dtype in HALF:
        return _run_in_float32(layer, tensors, bias, basis).to(output_dtype)
    check_layer(*tensors, basis)
    check_tensor(weight, "the bias", bias, weight.shape[:1])
    with _own_precision(x):
        if (fused := higher.transformed_layer(tensors, basis)) is not None:
            return add_bias(fused, bias)
        return add_bias(reference.layer(*tensors, basis, _expander(x, grid)), bias)


def convolution(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    basis: Basis,
    geometry: Geometry,
    bias: Tensor | None = None,
) -> Tensor:
    """`reference.convolution` plus the bias, checked and fast."""
    axes, grid = len(geometry.stride), sort_trainable_knots(grid, basis)
    if hasattr(x, "stand_in_for"):
        y = x.stand_in_for(convolution, grid, weight, scaler, base, basis, geometry)
        return add_bias(y, bias, axes)
    output_dtype = _get_output_dtype(x, weight)
    trained_grid = grid.requires_grad and torch.is_grad_enabled()
    if not trained_grid and (prepared := _prepare_native(x, grid, weight, basis, output_dtype)):
        settings = *basis, *geometry
        return autograd.layer((*prepared, weight, scaler, base), bias, output_dtype, settings)
    tensors = x, grid, weight, scaler, base
    if output_dtype in HALF:
        return _run_in_float32(convolution, tensors, bias, basis, geometry).to(output_dtype)
    check_convolution(*tensors, basis, geometry)
    check_tensor(weight, "the bias", bias, weight.shape[:1])
    with _own_precision(x):
        y = reference.convolution(*tensors, basis, geometry, _expander(x, grid))
        return add_bias(y, bias, axes)


def add_bias(y: Tensor, bias: Tensor | None, axes: int = 0) -> Tensor:
    """For a y that an op has just made, with `axes` dimensions after its outputs."""
    if bias is None:
        return y
    bias = bias.view(-1, *[1] * axes) if axes else bias
    in_place = type(y) is Tensor and can_bypass_dispatcher((y, bias))
    in_place = in_place and _runs_natively(y) and not may_be_view(y)
    return y.add_(bias) if in_place else y + (bias if bias.dtype == y.dtype else bias.to(y.dtype))
