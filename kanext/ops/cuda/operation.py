"""A checked call and its results, in the form that the CUDA kernels take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kanext.ops.call import DTYPES, Call, Convolution, address
from kanext.ops.cuda import device

# `Pass` of csrc/cuda/kernels.h
FORWARD, INPUT_GRADIENT, PARAMETER_GRADIENTS = range(3)
PASS_NAMES = ("forward pass", "input gradient", "parameter gradients")

_DTYPE_INDICES = {dtype: index for index, dtype in enumerate(DTYPES)}
_NO_MATRIX = 0, 0, 0


def describe_matrix(tensor: Tensor | None) -> tuple[int, ...]:
    """`Strided` of csrc/layer.h, for the first two dimensions."""
    return _NO_MATRIX if tensor is None else (tensor.data_ptr(), *tensor.stride()[:2])


class Operation:
    """`Operation` of csrc/cuda/kernels.h.

    `y` is the result of the forward pass, or grad_y. `gradients` are the results of the backward
    passes: those of x, weight, scaler and base, each None if it is not needed. `order` and
    `factors` are those of `Basis` in csrc/layer.h.
    """

    __slots__ = ("bias", "call", "factors", "gpu", "gradients", "key", "native", "order", "y")

    def __init__(
        self,
        call: Call | Convolution,
        y: Tensor,
        gradients: Sequence[Tensor | None] = (None,) * 4,
        bias: Tensor | None = None,
        order: int = 0,
        factors: Tensor | None = None,
    ) -> None:
        self.call, self.y, self.gradients, self.bias = call, y, gradients, bias
        self.order, self.factors = order, factors
        self.gpu = device.get_gpu(y.get_device())
        axes: list[tuple[int, ...]] = []
        groups, pads_with_zeros = 1, True
        if isinstance(call, Convolution):
            *settings, groups, pads_with_zeros = call.geometry
            strides = [
                t.stride()[2:] for t in (call.x, y, y if gradients[0] is None else gradients[0])
            ]
            axes = list(zip(call.x.shape[2:], call.kernel, *settings, *strides, strict=True))
        weight = call.tensors[1]
        precision = (
            _DTYPE_INDICES[y.dtype if weight is None else weight.dtype],
            _DTYPE_INDICES[y.dtype],
            y.dtype == torch.float32 and device.allows_tf32(bool(axes)),
        )
        extras = address(bias), order, describe_matrix(factors)
        self.native = call.native, *precision, *extras, groups, pads_with_zeros, axes
        # All that the choice of an algorithm depends on.
        self.key = self.gpu, call.sizes, precision, order, factors is None, groups, *axes

    @property
    def allows_tf32(self) -> bool:
        return bool(self.native[3])

    @property
    def is_higher_order(self) -> bool:
        return self.order != 0 or self.factors is not None

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.promote_types(self.y.dtype, torch.float32)

    def run_kernel(self, name: str, *args: Any) -> Any:
        """Call a function of csrc/cuda/kernels.h on the current stream."""
        gpu = self.gpu
        return getattr(gpu.kernels, name)(gpu.native, gpu.get_stream(), self.native, *args)
