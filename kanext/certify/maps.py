"""Linear maps of flattened samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Map:
    """`function(x, weight)` for x of the shape (-1, *shape). Each output sums `fan_in` terms.

    Every coefficient is an entry of `weight` times a number that is not negative, so the map with
    |weight| bounds the size of this one.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    weight: Tensor
    shape: tuple[int, ...]
    inputs: int
    outputs: int
    fan_in: int

    def __call__(self, rows: Tensor) -> Tensor:
        y = self.function(rows.reshape(-1, *self.shape), self.weight)
        return y.reshape(len(rows), self.outputs)

    @property
    def product(self) -> str:
        """Which of torch's precision settings the model's own map follows, if any."""
        return "conv" if self.weight.ndim > 2 else "matmul" if self.weight.ndim == 2 else ""

    @cached_property
    def absolute(self) -> Self:
        return replace(self, weight=self.weight.abs())

    def transposed(self, columns: Tensor) -> Tensor:
        """(samples, outputs, k) -> (samples, inputs, k)"""
        rows = columns.mT.flatten(0, 1)
        with torch.enable_grad():
            x = rows.new_zeros(len(rows), self.inputs).requires_grad_()
            (pulled,) = torch.autograd.grad(self(x), x, rows)
        return pulled.reshape(len(columns), -1, self.inputs).mT

    def l2_norm(self) -> float:
        """A bound on the largest singular value, by Schur's test."""
        row_sums = self.absolute(self.weight.new_ones(1, self.inputs))
        column_sums = self.absolute.transposed(self.weight.new_ones(1, self.outputs, 1))
        return math.sqrt(row_sums.max() * column_sums.max())


class Dense(Map):
    @classmethod
    def of(cls, weight: Tensor, positions: int) -> Self:
        outputs, inputs = weight.shape
        return cls(F.linear, weight, (inputs,), positions * inputs, positions * outputs, inputs)

    def transposed(self, columns: Tensor) -> Tensor:
        blocks = columns.reshape(-1, len(self.weight), columns.shape[2])
        if len(blocks) > blocks.shape[2]:  # one product, so that the weight is read once
            pulled = (blocks.mT.contiguous() @ self.weight).mT
        else:
            pulled = torch.bmm(self.weight.T.expand(len(blocks), -1, -1), blocks)
        return pulled.reshape(len(columns), self.inputs, -1)

    def l2_norm(self) -> float:
        if not self.weight.isfinite().all():
            return math.inf
        return float(torch.linalg.matrix_norm(self.weight, 2))


class Scale(Map):
    @classmethod
    def of(cls, factors: Tensor) -> Self:
        return cls(torch.mul, factors, (len(factors),), len(factors), len(factors), 1)

    def transposed(self, columns: Tensor) -> Tensor:
        return columns * self.weight[:, None]


@dataclass(frozen=True)
class Select(Map):
    """Output n is input `index[n]`, or 0 where that is -1."""

    index: Tensor

    @classmethod
    def of(cls, index: Tensor, inputs: int, dtype: torch.dtype) -> Self:
        source = index.clamp(min=0)

        def function(x: Tensor, weight: Tensor) -> Tensor:
            return x.index_select(1, source) * weight

        return cls(function, (index >= 0).to(dtype), (inputs,), inputs, len(index), 1, index)

    def transposed(self, columns: Tensor) -> Tensor:
        pulled = columns.new_zeros(len(columns), self.inputs, columns.shape[2])
        return pulled.index_add_(1, self.index.clamp(min=0), columns * self.weight[:, None])
