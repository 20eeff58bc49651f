"""The CUDA backend. `order` and `factors` are those of `Basis` in csrc/layer.h."""

from collections.abc import Sequence

from torch import Tensor

from kanext.ops.call import DTYPES, Call, Convolution
from kanext.ops.cuda.operation import FORWARD, INPUT_GRADIENT, PARAMETER_GRADIENTS, Operation
from kanext.ops.cuda.selection import run_pass

__all__ = ["DTYPES", "backward", "convolve", "convolve_backward", "expand", "forward"]


def expand(call: Call, derivative: int, values: Tensor) -> None:
    operation = Operation(call, values, order=derivative)
    operation.run_kernel("expand", call.sizes.inputs, values.data_ptr())


def forward(
    call: Call | Convolution,
    y: Tensor,
    bias: Tensor | None,
    order: int = 0,
    factors: Tensor | None = None,
) -> None:
    run_pass(Operation(call, y, bias=bias, order=order, factors=factors), FORWARD)


def backward(
    call: Call | Convolution,
    grad_y: Tensor,
    gradients: Sequence[Tensor | None],
    order: int = 0,
    factors: Tensor | None = None,
) -> None:
    operation = Operation(call, grad_y, gradients, None, order, factors)
    grad_x, weight, scaler, base = gradients
    if grad_x is not None:
        run_pass(operation, INPUT_GRADIENT)
    if not (weight is None and scaler is None and base is None):
        run_pass(operation, PARAMETER_GRADIENTS)


convolve, convolve_backward = forward, backward
