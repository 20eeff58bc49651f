"""The global state that must be fixed for one seed to give one result."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.utils.deterministic

from kanext.modes import seeded


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the CPU generators of torch, NumPy and Python, and restore them after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def use_deterministic_kernels() -> Iterator[None]:
    """Make torch and cuDNN choose deterministic algorithms, and restore their settings."""
    previous_settings = _get_settings()
    # warn_only: layers such as AdaptiveAvgPool2d have no deterministic backward pass on a GPU.
    warn_only = previous_settings[1] if previous_settings[0] else True
    try:
        _set_settings(True, warn_only, cudnn_deterministic=True)
        yield
    finally:
        _set_settings(*previous_settings)


def _get_settings() -> tuple[bool, bool, bool, bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
    )


def _set_settings(
    enabled: bool,
    warn_only: bool,
    cudnn_deterministic: bool,
    cudnn_benchmark: bool = False,
    fill_memory: bool = False,  # would cost a pass over every new buffer
) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    torch.backends.cudnn.deterministic = cudnn_deterministic
    torch.backends.cudnn.benchmark = cudnn_benchmark
    torch.utils.deterministic.fill_uninitialized_memory = fill_memory  # type: ignore[attr-defined]
