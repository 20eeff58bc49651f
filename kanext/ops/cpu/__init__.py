"""The CPU backend."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kanext._native import cpu as kernels
from kanext._torch_compat import load_torch_library
from kanext.ops.cpu.convolution import convolve, convolve_backward
from kanext.ops.cpu.linear import backward, expand, forward

__all__ = ["DTYPES", "backward", "convolve", "convolve_backward", "expand", "forward"]

DTYPES = (torch.float32, torch.float64)

# The extension does not link torch, so it is handed these two functions of torch's stable C API.
_torch = load_torch_library()
kernels.use_torch_threads(
    ctypes.cast(_torch.torch_parallel_for, ctypes.c_void_p).value,
    ctypes.cast(_torch.torch_get_num_threads, ctypes.c_void_p).value,
)


def instruction_set() -> str:
    """The instruction set that the CPU kernels use."""
    return str(kernels.instruction_set())


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return list(kernels.instruction_sets())


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels of the whole process on another instruction set for a while."""
    if name not in instruction_sets():
        raise ValueError(f"this processor runs {instruction_sets()}, not {name!r}")
    previous = instruction_set()
    kernels.use_instruction_set(name)
    try:
        yield
    finally:
        kernels.use_instruction_set(previous)
