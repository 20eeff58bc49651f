"""A convolution as cuDNN's convolution of the expanded basis, a chunk of pixels at a time.

The expanded basis and the packed weights are both channels-last, the layout that cuDNN prefers.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kanext.ops.call import Convolution, address
from kanext.ops.chunks import Chunk, chunks
from kanext.ops.cuda import cublas
from kanext.ops.cuda.operation import Operation


class ExpandedConvolution:
    """The convolution as a plain one, with a channel for each term of each channel of x."""

    def __init__(self, operation: Operation, call: Convolution) -> None:
        self.operation, self.call, self.y = operation, call, operation.y
        self.linear_call = call.linear(all_groups=True)
        self.linear = Operation(self.linear_call, self.y)
        self.width = call.x.shape[1] * self.linear_call.terms
        input_count = call.sizes.inputs
        self.weight = self.y.new_empty(
            call.outputs, *call.kernel, input_count * self.linear_call.terms
        )
        self.linear.run_kernel("pack", input_count, self.weight.data_ptr())

    def compute_output(self) -> None:
        bias = self.operation.bias
        for chunk in self.split_pixels():
            self.y[chunk.outputs] = self.call.geometry.slide(self.expand_basis(chunk), self.weight)
        if bias is not None:
            self.y.movedim(1, -1).add_(bias)

    def compute_input_gradient(self) -> None:
        grad_x = self.operation.gradients[0]
        assert grad_x is not None
        grad_x.zero_()
        for chunk in self.split_pixels():
            x = self._get_pixels(chunk)
            if not x.numel():  # a band may lie wholly in the padding
                continue
            size = chunk.pad(x[:0]).shape[1:-1]
            # Only the shape of the basis matters here.
            terms = self._differentiate(
                chunk, self.y.new_empty(len(x), *size, self.width).movedim(-1, 1), 0
            )
            terms = chunk.crop(terms).to(self.operation.accumulator_dtype).contiguous()
            part = x.new_empty(x.shape)
            self._run_basis_kernel("contract", x, terms.data_ptr(), part.data_ptr())
            grad_x[chunk.inputs] += part.movedim(-1, 1)
            del terms

    def compute_parameter_gradients(self) -> None:
        total = torch.zeros_like(self.weight, dtype=self.operation.accumulator_dtype)
        for chunk in self.split_pixels():
            total += self._differentiate(chunk, self.expand_basis(chunk), 1)
        addresses = list(map(address, self.operation.gradients[1:]))
        self.linear.run_kernel("unpack", self.call.sizes.inputs, total.data_ptr(), addresses)

    def split_pixels(self) -> Iterator[Chunk]:
        geometry = self.call.geometry
        padded = map(
            sum, zip(self.call.x.shape[3:], geometry.before[1:], geometry.after[1:], strict=True)
        )
        line = math.prod(padded) * self.width * self.operation.accumulator_dtype.itemsize
        reach = geometry.reach(self.call.kernel)[0]
        return chunks(self.call, cublas.CHUNK_BYTES, reach * line, geometry.stride[0] * line)

    def expand_basis(self, chunk: Chunk) -> Tensor:
        """The chunk's expanded basis, padded."""
        x, zeros = self._get_pixels(chunk), self.call.geometry.zeros
        x = chunk.pad(x) if zeros else x
        values = self.y.new_empty(*x.shape[:-1], self.width)
        if x.numel():
            self._run_basis_kernel("expand", x, values.data_ptr())
        return (values if zeros else chunk.pad(values)).movedim(-1, 1)

    def _get_pixels(self, chunk: Chunk) -> Tensor:
        return self.call.x[chunk.inputs].movedim(1, -1)

    def _run_basis_kernel(self, name: str, x: Tensor, *args: Any) -> None:
        # These kernels read no weight, so one call can cover the channels of all groups.
        call = self.linear_call.replace_input(x.flatten(0, -2), self.call.tensors[0])
        Operation(call, self.y).run_kernel(name, x.shape[-1], *args)

    def _differentiate(self, chunk: Chunk, values: Tensor, index: int) -> Tensor:
        """The gradient of the basis (`index` 0) or of the packed weights (1), channels last."""
        geometry = self.call.geometry
        none = [0] * len(geometry.stride)
        settings = geometry.stride, none, geometry.dilation, False, none, geometry.groups
        tensors = self.y[chunk.outputs], values, self.weight.movedim(-1, 1)
        mask = index == 0, index == 1, False
        gradient: Tensor = torch.ops.aten.convolution_backward(*tensors, None, *settings, mask)[
            index
        ]
        return gradient.movedim(1, -1)
