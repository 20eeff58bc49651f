"""A linear layer as cuBLAS products of the expanded basis, a chunk of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kanext.ops.call import Call, address
from kanext.ops.cuda.operation import Operation

CHUNK_BYTES = 128 << 20  # of the expanded basis at once: enough for a product to fill a GPU...
MIN_CHUNK_ROWS = 256  # ...unless that leaves too few rows to repay reading the weights


class ExpandedLinear:
    def __init__(self, operation: Operation, call: Call) -> None:
        self.operation, self.call, self.y = operation, call, operation.y
        # cuBLAS's fast kernels need rows of whole 16 bytes. A narrow layer would be mostly padding.
        input_count = call.sizes.inputs
        self.padded_inputs = -(-input_count // 8) * 8 if input_count >= 32 else input_count
        self.width = self.padded_inputs * call.terms

    def compute_output(self) -> None:
        packed, bias = self._pack_weights(), self.operation.bias
        for rows, chunk in self._split_rows():
            target = self.y[rows]
            sums = target if target.itemsize >= 4 else self._allocate_sums(*target.shape)
            chunk.gpu.multiply(self._expand_basis(chunk), packed.T, sums)
            if bias is not None:
                sums += bias
            if sums is not target:
                target.copy_(sums)
            del sums  # or it would live on beside the next chunk's

    def compute_input_gradient(self) -> None:
        packed, grad_x = self._pack_weights(), self.operation.gradients[0]
        assert grad_x is not None
        for rows, chunk in self._split_rows():
            terms = self._allocate_sums(len(chunk.y), self.width)
            chunk.gpu.multiply(chunk.y, packed, terms)
            chunk.run_kernel(
                "contract", self.padded_inputs, terms.data_ptr(), address(grad_x[rows])
            )
            del terms

    def compute_parameter_gradients(self) -> None:
        total = self._allocate_sums(self.call.sizes.outputs, self.width)
        for rows, chunk in self._split_rows():
            part = torch.empty_like(total) if rows.start else total
            chunk.gpu.multiply(chunk.y.T, self._expand_basis(chunk), part)
            if part is not total:
                total += part
            del part
        addresses = list(map(address, self.operation.gradients[1:]))
        self.operation.run_kernel("unpack", self.padded_inputs, total.data_ptr(), addresses)

    def _split_rows(self) -> Iterator[tuple[slice, Operation]]:
        sizes, order, factors = self.call.sizes, self.operation.order, self.operation.factors
        row_bytes = (self.width + sizes.outputs) * self.operation.accumulator_dtype.itemsize
        step = max(1, CHUNK_BYTES // row_bytes // MIN_CHUNK_ROWS) * MIN_CHUNK_ROWS
        for start in range(0, sizes.rows, step):
            rows = slice(start, start + step)
            call = self.call.replace_input(self.call.x[rows])
            chunk_factors = None if factors is None else factors[rows]
            yield rows, Operation(call, self.y[rows], order=order, factors=chunk_factors)

    def _allocate_sums(self, *shape: int) -> Tensor:
        return self.y.new_empty(shape, dtype=self.operation.accumulator_dtype)

    def _pack_weights(self) -> Tensor:
        packed = self.y.new_empty(self.call.sizes.outputs, self.width)
        self.operation.run_kernel("pack", self.padded_inputs, packed.data_ptr())
        return packed

    def _expand_basis(self, chunk: Operation) -> Tensor:
        values = self.y.new_empty(len(chunk.y), self.width)
        chunk.run_kernel("expand", self.padded_inputs, values.data_ptr())
        return values
