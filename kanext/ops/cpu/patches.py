"""Convolutions with far fewer outputs than pixels, as a linear layer on a few patches at a time.

These are patch embeddings, and kernels about as large as their input. The convolution kernels would
compute every tap at every pixel for them, and drop most of that.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kanext.ops.call import Call, Convolution
from kanext.ops.chunks import Chunk, chunks
from kanext.ops.cpu import linear

CHUNK_VALUES = 1 << 22
_MOST_PHASES = 16


def suits(call: Convolution) -> bool:
    stride, groups = call.geometry.stride, call.geometry.groups
    if groups > 1:
        return False
    phases = math.prod(map(min, stride, call.kernel))
    rows = call.x.shape[2:].numel() / math.prod(stride)
    return phases > _MOST_PHASES or rows > 2.5 * math.prod(call.shape[2:])


def convolve(call: Convolution, y: Tensor) -> None:
    for chunk, _, layer in _layers(call):
        target = y[chunk.outputs].movedim(1, -1)
        rows = target.new_empty(target.shape)
        linear.forward(layer, rows, None)
        target.copy_(rows)


def convolve_backward(
    call: Convolution, grad_y: Tensor, gradients: Sequence[Tensor | None]
) -> None:
    grad_x, *totals = gradients
    if grad_x is not None:
        grad_x.zero_()
    for number, (chunk, padded, layer) in enumerate(_layers(call)):
        rows = grad_y[chunk.outputs].movedim(1, -1)
        matrix = rows.flatten(0, -2)
        patches = (
            None
            if grad_x is None
            else rows.new_empty(*rows.shape[:-1], *call.kernel, padded.shape[-1])
        )
        parts = [t if t is None or number == 0 else torch.empty_like(t) for t in totals]
        linear.backward(layer, matrix, [patches, *parts])
        for total, part in zip(totals, parts, strict=True):
            if total is not None and part is not None and number:
                total += part
        if grad_x is not None and patches is not None:
            grad_x[chunk.inputs] += chunk.crop(_fold(call, patches, padded.shape)).movedim(-1, 1)


def _layers(call: Convolution) -> Iterator[tuple[Chunk, Tensor, Call]]:
    """Each chunk, its padded pixels, and the layer on its patches."""
    taps, axes = math.prod(call.kernel), len(call.kernel)
    grid = call.grid.repeat(taps, 1) if call.grid.ndim == 2 else call.grid
    parameters = [None if t is None else t.flatten(1, axes + 1) for t in call.parameters]
    line = math.prod(call.shape[3:]) * (taps * call.x.shape[1] + call.outputs)
    # Every term is exactly 0 at the lowest number, so it stands for padding that adds nothing.
    outside = 0 if call.geometry.zeros else torch.finfo(call.x.dtype).min
    for chunk in chunks(call, CHUNK_VALUES, line, line):
        padded = chunk.pad(call.x[chunk.inputs].movedim(1, -1), outside)
        patches = _patches(call, padded).flatten(axes + 1).flatten(0, -2)
        yield chunk, padded, Call(patches, grid, *parameters, *call.basis)


def _patches(call: Convolution, padded: Tensor) -> Tensor:
    """A view: (images, *size of y, *kernel, channels)."""
    geometry = call.geometry
    for axis, reach in enumerate(geometry.reach(call.kernel)):
        padded = padded.unfold(axis + 1, reach, geometry.stride[axis])[
            ..., :: geometry.dilation[axis]
        ]
    return padded.movedim(len(call.kernel) + 1, -1)


def _fold(call: Convolution, patches: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of `_patches`."""
    places = _patches(call, torch.arange(shape[:-1].numel()).view(*shape[:-1], 1))
    pixels = patches.new_zeros(shape)
    pixels.flatten(0, -2).index_add_(0, places.flatten(), patches.flatten(0, -2))
    return pixels
