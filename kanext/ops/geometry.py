"""How a convolution's kernel slides over its input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Geometry(NamedTuple):
    """Each sequence has an entry for each spatial axis."""

    stride: Sequence[int]
    before: Sequence[int]  # the padding
    after: Sequence[int]
    dilation: Sequence[int]
    groups: int
    zeros: bool  # whether the padding holds x = 0; otherwise taps there add nothing

    def reach(self, kernel: Sequence[int]) -> list[int]:
        """The inputs that a kernel spans."""
        return [d * (k - 1) + 1 for d, k in zip(self.dilation, kernel, strict=True)]

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
        axes = zip(size, self.before, self.after, self.reach(kernel), self.stride, strict=True)
        return [
            (n + before + after - reach) // stride + 1 for n, before, after, reach, stride in axes
        ]

    def padding(self) -> list[int]:
        """As `F.pad` takes it."""
        return [
            n
            for axis in range(len(self.before), 0, -1)
            for n in (self.before[axis - 1], self.after[axis - 1])
        ]

    def pad(self, x: Tensor, mode: str = "constant") -> Tensor:
        return F.pad(x, self.padding(), mode) if any(self.padding()) else x

    def slide(self, values: Tensor, weight: Tensor) -> Tensor:
        """torch's convolution of padded values. The weight is (outputs, *kernel, inputs)."""
        none = [0] * len(self.stride)
        weight = weight.movedim(-1, 1)
        return torch.convolution(
            values, weight, None, self.stride, none, self.dilation, False, none, self.groups
        )


def is_channels_last(x: Tensor) -> bool:
    return x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous()


def empty_images(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Channels last if `like` is, as torch's convolutions do."""
    if not is_channels_last(like):
        return like.new_empty(shape, dtype=dtype)
    layout = torch.channels_last if like.ndim == 4 else torch.channels_last_3d
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)
