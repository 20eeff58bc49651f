"""Models of every kind that proofs cover, and a search for points outside their bounds."""

import torch
import torch.nn.functional as F
from torch import nn

import kanext
from kanext import KAN, KANConv1d, KANConv2d, KANConv3d, KANLinear, models
from kanext.layers.curves import Curves


class Functional(nn.Module):
    """Written as users write models."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.6]).view(1, 2, 1, 1))
        self.convolution, self.head = nn.Conv2d(2, 3, 3, padding="same"), KANLinear(3, 4)

    def forward(self, x):
        assert x.dim() == 4
        x = (1 - (x - self.mean.to(x)) / 0.3) * -0.5
        x = F.max_pool2d(F.relu(self.convolution(x), inplace=True), 2)
        x = F.dropout(x.mean((2, 3)), training=self.training)
        return self.head(x.view(x.size(0), -1))


def _seq(*layers):
    return nn.Sequential(*layers)


def _small(name, widths, **options):
    return models.create(name, input_shape=(1, 8, 8), num_classes=3, widths=widths, **options)


STACKS = {
    "kan": (lambda: KAN([4, 5, 3]), (4,)),
    "deep": (lambda: KAN([3, 4, 4, 2], 7, bias=True), (3,)),
    "rbf": (lambda: KAN([4, 5, 3], basis="rbf"), (4,)),
    "rswaf": (lambda: KAN([4, 5, 3], basis="rswaf"), (4,)),
    "degree-1": (lambda: KAN([4, 5, 3], 9, 1), (4,)),
    "degree-6": (lambda: KAN([3, 3, 2], 3, 6), (3,)),
    "wide-cells": (lambda: KAN([3, 3, 2], 2, grid_range=(-9, 9)), (3,)),
    "tokens": (lambda: _seq(KANLinear(3, 4), nn.Flatten(), KANLinear(8, 2)), (2, 3)),
    "faster-kan": (lambda: kanext.FasterKAN([3, 4, 2], use_layernorm=False), (3,)),
    "mlp": (lambda: _small("mlp", [6, 5]), (1, 8, 8)),
    "convnet_kan": (lambda: _small("convnet_kan", [3, 4]), (1, 8, 8)),
    "kanconv_mlp": (lambda: _small("kanconv_mlp", [2, 2, 4], batch_norm=True), (1, 8, 8)),
    "functional": (Functional, (2, 4, 4)),
    "groups": (lambda: KANConv2d(4, 6, (2, 3), 2, 1, groups=2), (4, 4, 5)),
    "ignore": (
        lambda: _seq(
            KANConv1d(2, 3, 3, padding=2, dilation=2, padding_mode="ignore", basis="rbf"),
            KANConv1d(3, 2, 2, padding="same", padding_mode="reflect"),
            nn.AdaptiveMaxPool1d(3),
        ),
        (2, 7),
    ),
    "volume": (lambda: _seq(KANConv3d(1, 2, 2), nn.AvgPool3d(2, 1, 1), nn.ReLU()), (1, 3, 3, 3)),
    "pools": (
        lambda: _seq(
            nn.Conv2d(1, 2, 2, padding=1, padding_mode="circular"),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.ConstantPad2d(1, 0.5),
            nn.MaxPool2d(2, 1, dilation=2),
            nn.AdaptiveAvgPool2d(3),
        ),
        (1, 6, 5),
    ),
    "clamps": (
        lambda: _seq(
            nn.Hardtanh(-0.5, 2),
            KANLinear(3, 6),
            nn.Hardtanh(-0.3, 0.2),
            nn.Linear(6, 4),
            nn.ReLU6(),
        ),
        (3,),
    ),
    "no-parameters": (lambda: _seq(nn.Flatten(), nn.ReLU()), (2, 2)),
}


@torch.no_grad()
def build(name, *, uneven=False):
    """With curves that bend, and batch norms that do something."""
    make, shape = STACKS[name]
    model = make().eval()
    for module in model.modules():
        if isinstance(module, Curves):
            module.spline_weight.normal_()
            if uneven:
                spacing = module.grid[0, 1] - module.grid[0, 0]
                moved = module.grid + spacing * torch.randn_like(module.grid)
                module.grid.copy_(moved.sort().values)
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean):
                tensor.normal_()
    return model, shape


def extremes(model, lower, upper, steps=12, starts=24):
    """The least and greatest outputs that corners, random points and ascent on each output find."""
    with torch.no_grad():
        outputs = model(lower).flatten(1).shape[1]
    count = max(starts, 2 * outputs)
    low, high = (end.repeat(count, *[1] * (end.ndim - 1)) for end in (lower, upper))
    goals = torch.cat([torch.eye(outputs), -torch.eye(outputs)])[
        torch.arange(count) % (2 * outputs)
    ]
    goals = goals.repeat_interleave(len(lower), 0).to(lower)
    x = low.lerp(high, torch.rand_like(low)).clamp(low, high)
    with torch.no_grad():
        seen = [model(z) for z in (low, high, torch.where(torch.rand_like(low) < 0.5, low, high))]
    for step in range(steps):
        y = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.flatten(1), x, goals)
        x = (x.detach() + slope.sign() * (high - low) * 0.6**step).clamp(low, high)
        seen.append(y.detach())
    return torch.cat(seen).unflatten(0, (-1, len(lower))).aminmax(dim=0)
