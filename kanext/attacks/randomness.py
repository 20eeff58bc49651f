"""Random numbers that come from a generator of our own, and those that a model draws."""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from kanext.modes import drew_since, global_state

_GENERATOR_TYPES = {torch.Generator, np.random.Generator, np.random.RandomState, random.Random}


def watch_generators(model: nn.Module, device: torch.device) -> Callable[[], bool]:
    """Return a function that tells whether `model` may have drawn random numbers since this call.

    It sees the global generators of torch, NumPy and Python, and any that is a module's attribute.
    """

    def get_host_states() -> tuple[object, ...]:
        _, key, *position = np.random.get_state()
        return random.getstate(), np.asarray(key).tobytes(), position

    def has_generator(module: nn.Module) -> bool:
        return not _GENERATOR_TYPES.isdisjoint(map(type, vars(module).values()))

    torch_states, host_states = global_state(device), get_host_states()
    return lambda: (
        drew_since(torch_states, device)
        or get_host_states() != host_states
        or any(map(has_generator, model.modules()))
    )


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**32, (), generator=generator, device=generator.device))


def uniform(like: Tensor, generator: torch.Generator, *shape: int) -> Tensor:
    """Noise in [-1, 1), of `shape` or else like's. The generator may be on another device."""
    noise = like.new_empty(shape or like.shape, device=generator.device)
    return noise.uniform_(-1, 1, generator=generator).to(like.device)


def normal(like: Tensor, generator: torch.Generator) -> Tensor:
    noise = like.new_empty(like.shape, device=generator.device)
    return noise.normal_(generator=generator).to(like.device)
