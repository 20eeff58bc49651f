"""Linear layers and the basis on the CPU kernels."""

from collections.abc import Sequence

from torch import Tensor

from kanext._native import cpu as kernels
from kanext.ops.call import Call, address, strided

_NONE = 0, 0, 0


def expand(call: Call, derivative: int, values: Tensor) -> None:
    kernels.expand(call.native, derivative, values.data_ptr())


def forward(
    call: Call, y: Tensor, bias: Tensor | None, order: int = 0, factors: Tensor | None = None
) -> None:
    """`order` and `factors` are those of `Basis` in csrc/layer.h."""
    kernels.forward(
        call.native, y.data_ptr(), order, _NONE if factors is None else strided(factors)
    )
    if bias is not None:
        y.add_(bias)


def backward(
    call: Call,
    grad_y: Tensor,
    gradients: Sequence[Tensor | None],
    order: int = 0,
    factors: Tensor | None = None,
) -> None:
    grad_x, *parameters = map(address, gradients)
    scaled = _NONE if factors is None else strided(factors)
    kernels.backward(call.native, strided(grad_y), grad_x, parameters, order, scaled)
