"""Single edges of a layer: their curves, and how much those vary."""

import torch
from torch import Tensor

from kanext.layers.curves import Curves
from kanext.layers.parts import activate

_CHUNK_VALUES = 1 << 22


def terms(layer: Curves, samples: Tensor) -> Tensor:
    """(samples, inputs, terms): the basis functions, and then the base activation."""
    base = activate(layer.base_activation, samples)
    return torch.cat([layer.b_splines(samples), base[..., None]], -1)


def weights(layer: Curves) -> Tensor:
    """(*edges, terms): what each edge multiplies the terms by."""
    return torch.cat([layer.scaled_spline_weight, layer.mask_edge_weights()[1][..., None]], -1)


def moments(layer: Curves, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each edge's curve on the samples, in float64.

    Both follow from the moments of each input's terms, so no edge is evaluated at a sample.
    """
    weight = weights(layer).double()
    origin = terms(layer, samples[:1]).double()  # near the mean, so that little cancels
    first = second = origin.new_zeros(())
    for rows in samples.split(max(1, _CHUNK_VALUES // origin.numel())):
        values = (terms(layer, rows) - origin).transpose(0, 1)
        first, second = first + values.mean(1) * len(rows), second + values.mT @ values
    mean = first / len(samples)
    covariance = second / len(samples) - mean[:, :, None] * mean[:, None]

    def by_group(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (-1, weight.shape[-2]))

    grouped = weight.reshape(len(by_group(mean)), -1, *weight.shape[-2:]).transpose(1, 2)
    means = (grouped * by_group(mean + origin[0])[:, :, None]).sum(-1)
    variances = ((grouped @ by_group(covariance)) * grouped).sum(-1)
    varies = variances > 0  # the root has no slope at 0
    spreads = torch.where(varies, variances, 1).sqrt() * varies
    return means.mT.reshape(weight.shape[:-1]), spreads.mT.reshape(weight.shape[:-1])
