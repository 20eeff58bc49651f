"""The kernels as torch operators. Each checks its tensors, allocates, and calls a backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kanext._torch_compat import are_func_transforms_active, is_forward_ad_active, may_execute_node
from kanext.ops import cpu, cuda
from kanext.ops.basis import Basis
from kanext.ops.call import Call, Convolution, has_kernel
from kanext.ops.checks import check_basis, check_layer, check_tensor, is_mixable
from kanext.ops.geometry import empty_images

Gradients = tuple[Tensor | None, ...]
GRID_BECAME_TRAINABLE = "this graph was traced with a fixed grid; trace it again to train the grid"

# By device type. A backend is a module with DTYPES and a function for each operator.
BACKENDS: dict[str, Any] = {"cpu": cpu}
if torch.version.hip is None:  # ROCm calls its devices "cuda" too
    BACKENDS["cuda"] = cuda

_BASIS = "str family, int degree, float width"
_TENSORS = "Tensor x, Tensor grid, Tensor weight, Tensor? scaler, Tensor? base"
_LAYER = f"{_TENSORS}, {_BASIS}"
_FORWARD = f"{_TENSORS}, Tensor? bias, ScalarType output_dtype, {_BASIS}"
_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, int groups, bool zeros"
_library = torch.library.Library("kanext", "DEF")


class Operator:
    """A `kernel`, and the same `registered` with torch's dispatcher."""

    def __init__(self, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
        name = _library.define(schema)
        for device_type in BACKENDS:
            _library.impl(name, kernel, device_type.upper())
        self.kernel, self.registered = kernel, getattr(torch.ops.kanext, name).default
        torch.library.register_fake(self.registered, fake, lib=_library)

    def set_gradient(self, keep: Callable[..., None], backward: Callable[..., Any]) -> None:
        torch.library.register_autograd(self.registered, backward, setup_context=keep, lib=_library)


def is_transformed() -> bool:
    """Under `torch.func` and forward AD, the fused kernels would give wrong numbers or no graph."""
    return are_func_transforms_active() or is_forward_ad_active()


def wanted_gradients(ctx: Any, tensors: Sequence[Tensor | None]) -> list[bool]:
    """Which gradients of a Function's first arguments this backward pass will use.

    `needs_input_grad` stays true for the weights under `autograd.grad(loss, x)`, which is how other
    libraries attack a model. torch's own operators ask the engine, and so does this.
    """
    wanted = list(ctx.needs_input_grad[: len(tensors)])
    if sum(wanted) == 1 or torch.compiler.is_compiling():
        return wanted
    present = [index for index, tensor in enumerate(tensors) if tensor is not None]
    for index, (node, _) in zip(present, ctx.next_functions, strict=True):
        # The engine refuses to answer for leaves under autograd.grad, if they are asked for.
        try:
            wanted[index] = wanted[index] and may_execute_node(node)
        except RuntimeError:
            continue
    return wanted


def backend_for(x: Tensor) -> Any:
    """The backend with kernels for x's device and dtype, or None."""
    backend = BACKENDS.get("cpu" if x.is_cpu else "cuda" if x.is_cuda else "")  # x.device is slow
    return backend if backend and x.dtype in backend.DTYPES else None


def _backend(x: Tensor, *other_dtypes: torch.dtype) -> Any:
    """The backend for x, which must also take the dtypes that autocast mixes with it."""
    backend = backend_for(x)
    for dtype in other_dtypes if backend else (x.dtype,):
        if backend is None or dtype not in backend.DTYPES:
            raise TypeError(f"no kernel takes {dtype} on {x.device}")
    return backend


def _check_output(
    x: Tensor, weight: Tensor, bias: Tensor | None, output_dtype: torch.dtype
) -> None:
    check_tensor(weight, "the bias", bias, weight.shape[:1])
    if not is_mixable(x.dtype, output_dtype):
        raise TypeError(f"a {x.dtype} input cannot give a {output_dtype} output")


def _fake_expand(x: Tensor, grid: Tensor, derivative: int, *basis: Any) -> Tensor:
    check_basis(x, grid, Basis(*basis), derivative)
    if not has_kernel(Basis(*basis), derivative):
        raise ValueError(f"no kernel takes derivative {derivative} of {Basis(*basis)}")
    return x.new_empty(*x.shape, Basis(*basis).size(grid))


def _expand(x: Tensor, grid: Tensor, derivative: int, *basis: Any) -> Tensor:
    values = _fake_expand(x, grid, derivative, *basis)
    if values.numel():
        _backend(x).expand(Call(x, grid, None, None, None, *basis), derivative, values)
    return values


def _fake_forward(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    bias: Tensor | None,
    output_dtype: torch.dtype,
    *basis: Any,
) -> Tensor:
    check_layer(x, grid, weight, scaler, base, Basis(*basis))
    _check_output(x, weight, bias, output_dtype)
    return x.new_empty(x.shape[0], weight.shape[0], dtype=output_dtype)


def _forward(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    bias: Tensor | None,
    output_dtype: torch.dtype,
    *basis: Any,
) -> Tensor:
    call = Call(x, grid, weight, scaler, base, *basis)
    _check_output(x, weight, bias, output_dtype)
    _backend(x, weight.dtype, output_dtype)
    return run_forward(call, None if bias is None else bias.contiguous(), output_dtype)


def run_forward(call: Call, bias: Tensor | None, output_dtype: torch.dtype) -> Tensor:
    """For dtypes that the backend takes, and a checked, contiguous bias."""
    sizes = call.sizes
    y = call.x.new_empty(sizes.rows, sizes.outputs, dtype=output_dtype)
    if not (sizes.rows and sizes.inputs and sizes.outputs):
        return y.zero_() if bias is None else y.copy_(bias)
    backend_for(y).forward(call, y, bias)
    return y


def empty_gradients(wanted: Sequence[bool], x: Tensor, _grid: Tensor, *rest: Any) -> Gradients:
    return tuple(
        torch.empty_like(like, memory_format=torch.contiguous_format) if want else None
        for want, like in zip(wanted, (x, *rest[:3]), strict=True)
    )


def _fake_backward(_grad_y: Tensor, wanted: list[bool], _derivative: int, *layer: Any) -> Gradients:
    return empty_gradients(wanted, *layer)


def _backward(grad_y: Tensor, wanted: list[bool], derivative: int, *layer: Any) -> Gradients:
    return run_backward(Call(*layer), grad_y, wanted, derivative)


def run_backward(call: Call, grad_y: Tensor, wanted: list[bool], derivative: int) -> Gradients:
    sizes = call.sizes
    check_tensor(call.x, "the output's gradient", grad_y, (sizes.rows, sizes.outputs), True)
    if derivative not in (0, 1):
        raise ValueError(f"derivative must be 0 or 1, not {derivative}")
    if derivative and wanted[0]:
        raise ValueError("derivative must be 0 for the gradient of x, not 1")
    gradients = empty_gradients(wanted, call.x, *call.tensors)
    if not (sizes.rows and sizes.inputs and sizes.outputs):
        return _zeroed(gradients)
    _backend(call.x, call.tensors[1].dtype, grad_y.dtype).backward(
        call, grad_y, gradients, derivative
    )
    return gradients


def _prepare_convolution(
    x: Tensor,
    grid: Tensor,
    weight: Tensor,
    scaler: Tensor | None,
    base: Tensor | None,
    bias: Tensor | None,
    output_dtype: torch.dtype,
    *settings: Any,
) -> tuple[Convolution, Tensor, Tensor | None]:
    """Returns the call, an empty y and the bias."""
    call = Convolution(x, grid, weight, scaler, base, *settings)
    _check_output(x, weight, bias, output_dtype)
    return call, empty_images(x, call.shape, output_dtype), bias


def _fake_convolve(*convolution: Any) -> Tensor:
    return _prepare_convolution(*convolution)[1]


def _convolve(*convolution: Any) -> Tensor:
    call, y, bias = _prepare_convolution(*convolution)
    if len(y):
        backend = _backend(call.x, call.parameters[0].dtype, y.dtype)
        backend.convolve(call, y, None if bias is None else bias.contiguous())
    return y


def _fake_convolve_backward(grad_y: Tensor, wanted: list[bool], x: Tensor, *rest: Any) -> Gradients:
    parameters = empty_gradients([False, *wanted[1:]], x, *rest)[1:]
    return empty_images(x, x.shape) if wanted[0] else None, *parameters


def _convolve_backward(grad_y: Tensor, wanted: list[bool], *convolution: Any) -> Gradients:
    call = Convolution(*convolution)
    check_tensor(call.x, "the output's gradient", grad_y, tuple(call.shape), True)
    gradients = _fake_convolve_backward(grad_y, wanted, *convolution)
    if not len(grad_y):
        return _zeroed(gradients)
    _backend(call.x, call.parameters[0].dtype, grad_y.dtype).convolve_backward(
        call, grad_y, gradients
    )
    return gradients


def _zeroed(gradients: Gradients) -> Gradients:
    return tuple(None if gradient is None else gradient.zero_() for gradient in gradients)


expand = Operator(
    f"expand(Tensor x, Tensor grid, int derivative, {_BASIS}) -> Tensor", _expand, _fake_expand
)
forward = Operator(f"forward({_FORWARD}) -> Tensor", _forward, _fake_forward)
# The gradients of x, weight, scaler and base that are `wanted`. With `derivative` 1, those of the
# parameters belong to the layer that has B' in place of B.
backward = Operator(
    f"backward(Tensor grad_y, bool[4] wanted, int derivative, {_LAYER})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
convolve = Operator(f"convolve({_FORWARD}, {_GEOMETRY}) -> Tensor", _convolve, _fake_convolve)
convolve_backward = Operator(
    f"convolve_backward(Tensor grad_y, bool[4] wanted, {_LAYER}, {_GEOMETRY})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _convolve_backward,
    _fake_convolve_backward,
)
