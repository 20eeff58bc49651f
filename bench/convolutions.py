"""Everything that runs on a convolution's row, and the peers' convolutions."""

import torch
import torch.nn.functional as F
from torch import nn

from bench import peers
from bench.results import KANEXT, LINEAR, MATMUL
from kanext.layers.convolution import KAN_CONVOLUTIONS
from kanext.layers.mixer import CONVOLUTIONS

# convkan keeps about 35 times its unfolded input. Larger rows would not fit in memory.
MAX_UNFOLDED = 1 << 23


def build(row, device):
    """As `contenders.build`; the yardsticks are a convolution of a ready basis, and `nn.Conv`."""
    axes, like = len(row.size), {"device": device, "dtype": row.dtype}
    sliding = 3, row.stride, row.padding, 1, row.inputs if row.shared else row.groups, False
    layer = KAN_CONVOLUTIONS[axes](row.inputs, row.outputs, *sliding, shared=row.shared, **like)
    nn.init.normal_(layer.spline_weight)  # or the base term would hide a wrong basis
    x = torch.rand(row.batch, row.inputs, *row.size, **like) * 2 - 1

    field = {KANEXT: (layer, x), "expand-compiled": (torch.compile(Expanding(layer)), x)}
    if row.inputs < 8 and not row.shared:  # where the compiled backward pass is very slow
        field["expand"] = Expanding(layer), x
        partly = Expanding(layer)
        partly.expand = torch.compile(partly.expand)
        field["expand-part-compiled"] = partly, x
    if axes > 1:
        last = x.movedim(1, -1).contiguous().movedim(-1, 1)
        field["expand-last-compiled"] = torch.compile(Expanding(layer, channels_last=True)), last
    fits = x.numel() * 9 // row.stride**2 <= MAX_UNFOLDED
    if axes == 2 and fits and peers.installed("convkan"):
        field["convkan"] = convkan(layer), x
    field[LINEAR] = CONVOLUTIONS[axes](row.inputs, row.outputs, *sliding, **like), x
    width = row.inputs * (layer.spline_weight.shape[-1] + 1)
    bare = CONVOLUTIONS[axes](width, row.outputs, *sliding, **like)
    field[MATMUL] = bare, torch.rand(row.batch, width, *row.size, **like)
    return field


class Expanding(nn.Module):
    """Expands a uniform cubic basis in closed form, and hands it to torch's convolution.

    The scaler is folded into the weights beforehand. The terms come before a group's channels, so
    that the expansion vectorises along a long axis in either layout.
    """

    def __init__(self, layer, channels_last=False):
        super().__init__()
        self.channels_last, self.stride = channels_last, layer.stride
        self.groups = layer.in_channels if layer.shared else layer.groups
        self.copies = layer.in_channels if layer.shared else 1
        self.padding = [n for n in reversed(layer.padding) for _ in range(2)]
        self.convolve = getattr(F, f"conv{layer.axes}d")
        knots = layer.grid[0].double()
        self.scale = float((len(knots) - 1) / (knots[-1] - knots[0]))
        self.register_buffer("centres", (knots[2:-2] * self.scale).to(layer.spline_weight))
        weight = torch.cat([layer.scaled_spline_weight / 6, layer.base_weight[..., None]], -1)
        weight = weight.detach().mT.flatten(-2).movedim(-1, 1)
        self.weight = nn.Parameter(weight.clone() if channels_last else weight.contiguous())

    def forward(self, x):
        x = F.pad(x, self.padding)
        if self.channels_last:
            values = self.expand(x.movedim(1, -1).unflatten(-1, (self.groups, 1, -1)), -2)
            values = values.flatten(-3).movedim(-1, 1)
        else:
            values = self.expand(x.unflatten(1, (self.groups, 1, -1)), -x.ndim).flatten(1, 3)
        weight = torch.cat([self.weight] * self.copies)
        return self.convolve(values, weight, stride=self.stride, groups=self.groups)

    def expand(self, x, dim):
        distance = (x * self.scale - self.centres.view(-1, *[1] * (-dim - 1))).abs()
        splines = F.relu(2 - distance) ** 3 - 4 * F.relu(1 - distance) ** 3
        return torch.cat([splines, F.silu(x)], dim)


def convkan(layer):
    """convkan's 2-D layer. It has no shared kernels, so each channel gets its own copy of them."""
    from convkan import ConvKAN

    groups = layer.in_channels if layer.shared else layer.groups
    sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding
    peer = ConvKAN(*sizes, groups=groups).to(layer.spline_weight)
    state = {"grid": layer.grid[0].expand_as(peer.kan_layer.grid)}
    for name, weight in layer.named_parameters():
        weight = torch.cat([weight] * (groups if layer.shared else 1))
        state[name] = weight.movedim(3, 1).flatten(1, 3).unflatten(0, (groups, -1))
    peer.kan_layer.load_state_dict(state)
    return peer
