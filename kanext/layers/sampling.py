"""Bounding the number of samples that a grid is fitted to."""

import math

import torch
from torch import Tensor

from kanext.layers import parallel

_MAX_SAMPLES, _MAX_VALUES = 4096, 1 << 22  # for each layer, whichever is more


def subsample_rows(samples: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Keep at most `fraction` of a layer's quota of rows, plus each column's extremes."""
    row_count = math.ceil(fraction * max(_MAX_SAMPLES, _MAX_VALUES // samples.shape[1]))
    if len(samples) <= row_count:
        return samples
    indices = torch.randint(len(samples), (row_count,), generator=generator)
    return torch.cat([samples[indices], torch.stack(samples.aminmax(dim=0))])


def gather_samples(samples: Tensor) -> Tensor:
    """Return the samples of all ranks, so that every replica computes the same grid."""
    if (world_size := parallel.get_world_size()) == 1:
        return samples
    generator = torch.Generator().manual_seed(0)
    return parallel.gather_rows(subsample_rows(samples, 1 / world_size, generator))
