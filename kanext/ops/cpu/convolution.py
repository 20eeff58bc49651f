"""Convolutions on the CPU kernels, which know only a stride of 1.

With a stride of s, each tap meets every s-th pixel. The taps that meet the same pixels form a
convolution of stride 1 over them, a "phase", and the phases add up to y.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from kanext._native import cpu as kernels
from kanext.ops.call import Convolution, address
from kanext.ops.cpu import patches

_AXES = 3
_NO_IMAGES = (0,) * (3 + _AXES)


class Phase(NamedTuple):
    pixels: tuple[slice, ...]  # indexes x; empty for all of it
    taps: tuple[slice, ...]  # indexes the parameters
    axes: list[tuple[int, ...]]  # `Axis` of csrc/cpu/runtime.h


def convolve(call: Convolution, y: Tensor, bias: Tensor | None) -> None:
    (patches.convolve if patches.suits(call) else _convolve_phases)(call, y)
    if bias is not None:
        y.movedim(1, -1).add_(bias)


def _convolve_phases(call: Convolution, y: Tensor) -> None:
    # The kernels write contiguous images. A few at a time need no second y.
    step = len(y) if y.is_contiguous() else max(1, patches.CHUNK_VALUES // y[0].numel())
    for first in range(0, len(y), step):
        images = slice(first, first + step)
        x = call.x if step >= len(y) else call.x[images]
        planes = y if y.is_contiguous() else y.new_empty(y[images].shape)
        for number, phase in enumerate(_phases(call)):
            layer = call.linear(phase.taps)
            kernels.convolve(_native(call, phase, layer.native, x, planes, None, adds=number > 0))
        if planes is not y:
            y[images] = planes


def convolve_backward(
    call: Convolution, grad_y: Tensor, gradients: Sequence[Tensor | None]
) -> None:
    if patches.suits(call):
        return patches.convolve_backward(call, grad_y, gradients)
    grad_x, *parameters = gradients
    if grad_x is not None and max(call.geometry.stride) > 1:
        grad_x.zero_()  # a stride may pass over some pixels
    grad_y = grad_y.contiguous()
    for phase in _phases(call):
        layer = call.linear(phase.taps)
        targets = [None if t is None else _part(t, phase.taps) for t in parameters]
        parts = [t if t is None or t.is_contiguous() else t.new_empty(t.shape) for t in targets]
        native = _native(call, phase, layer.native, call.x, grad_y, grad_x)
        kernels.convolve_backward(native, list(map(address, parts)))
        for target, part in zip(targets, parts, strict=True):
            if target is not None and part is not None and part is not target:
                target.copy_(part)


def _phases(call: Convolution) -> list[Phase]:
    stride, before, _, dilation = call.geometry[:4]
    sizes = call.x.shape[2:], call.shape[2:], call.kernel, stride, dilation, before
    return _phases_of(*map(tuple, sizes))


@lru_cache(1024)
def _phases_of(*sizes: tuple[int, ...]) -> list[Phase]:
    phases, every, strided = [], slice(None), max(sizes[3]) > 1
    for parts in itertools.product(*map(_axis_phases, *sizes)):
        pixels, taps, axes = zip(*parts, strict=True)
        unused = [(1, 1, 1, 1, 0)] * (_AXES - len(axes))
        indices = ((every, every, *pixels), (every, *taps)) if strided else ((), ())
        phases.append(Phase(*indices, [*unused, *axes]))
    return phases


def _part(tensor: Tensor, index: tuple[slice, ...]) -> Tensor:
    return tensor[index] if index else tensor


def _axis_phases(
    inputs: int, outputs: int, taps: int, stride: int, dilation: int, before: int
) -> Iterator[tuple[slice, slice, tuple[int, ...]]]:
    common = math.gcd(stride, dilation)
    period = stride // common  # taps this far apart meet the same pixels
    for first_tap in range(min(period, taps)):
        shift, first_pixel = divmod(first_tap * dilation - before, stride)
        counts = (
            len(range(first_pixel, inputs, stride)),
            outputs,
            len(range(first_tap, taps, period)),
        )
        axis = *counts, dilation // common, shift
        yield slice(first_pixel, None, stride), slice(first_tap, None, period), axis


def _native(
    call: Convolution,
    phase: Phase,
    layer: Any,
    x: Tensor,
    y: Tensor,
    grad_x: Tensor | None,
    adds: bool = False,
) -> tuple[Any, ...]:
    """`Convolution` of csrc/cpu/runtime.h."""
    x, geometry = _part(x, phase.pixels), call.geometry
    gradient = _NO_IMAGES if grad_x is None else _images(_part(grad_x, phase.pixels))
    return (
        layer,
        len(x),
        geometry.groups,
        phase.axes,
        geometry.zeros,
        adds,
        _images(x),
        gradient,
        _images(y),
    )


def _images(tensor: Tensor) -> tuple[int, ...]:
    image, channel, *axes = tensor.stride()
    return tensor.data_ptr(), image, channel, *[0] * (_AXES - len(axes)), *axes
