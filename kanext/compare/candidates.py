"""The models that are compared. Each network gets the same number of settings to try."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

from kanext.compare.tasks import TabularTask
from kanext.layers import KAN, KANConv1d, KANLinear
from kanext.ops.basis import FAMILIES

WEIGHT_DECAYS = (1e-2, 1e-3, 1e-5, 0.0)
_GRID_SIZES = (2, 5)
_ACTIVATIONS = (nn.SiLU, nn.ReLU)
_KAN_HIDDEN: list[list[int]] = [[], [4], [16]]
_MLP_HIDDEN = [[4], [16], [64, 64]]
_CONVOLUTION_CHANNELS = (2, 8)


class Network(NamedTuple):
    name: str
    family: str
    variants: list[Callable[[], nn.Module]]  # each is tried with every weight decay


def generate_networks(task: TabularTask) -> Iterator[Network]:
    inputs = math.prod(task.x.shape[1:])
    outputs = int(task.y.max()) + 1 if task.kind == "classification" else 1
    for basis in FAMILIES:
        for hidden in _KAN_HIDDEN:
            widths = [inputs, *hidden, outputs]
            yield Network(
                f"KAN {basis} {widths}",
                f"KAN {basis}",
                [partial(_build_kan, widths, size, basis) for size in _GRID_SIZES],
            )
    if task.kind == "forecast":
        for channels in _CONVOLUTION_CHANNELS:
            variants: list[Callable[[], nn.Module]] = [
                partial(_build_convolution, task.x.shape[1], task.x.shape[2], channels, size)
                for size in _GRID_SIZES
            ]
            yield Network(f"KAN convolution [{channels} channels]", "KAN convolution", variants)
    for hidden in _MLP_HIDDEN:
        widths = [inputs, *hidden, outputs]
        yield Network(
            f"MLP {widths}", "MLP", [partial(_build_mlp, widths, each) for each in _ACTIVATIONS]
        )


def _build_kan(widths: list[int], grid_size: int, basis: str) -> nn.Module:
    return nn.Sequential(nn.Flatten(), KAN(widths, grid_size, basis=basis, bias=True))


def _build_convolution(series: int, window: int, channels: int, grid_size: int) -> nn.Module:
    taps = min(3, max(1, window - 1))
    return nn.Sequential(
        KANConv1d(series, channels, taps, grid_size=grid_size),
        nn.Flatten(),
        KANLinear(channels * (window - taps + 1), 1, grid_size, bias=True),
    )


def _build_mlp(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


class Constant(nn.Module):
    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(values)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.values.expand(len(x), -1)


class LastValue(nn.Module):
    """The target's latest value, from the scale of x to that of y."""

    def __init__(self, scale: float, shift: float) -> None:
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0, -1:] * self.scale + self.shift


def fit_baselines(
    kind: str, x: torch.Tensor, y: torch.Tensor, outputs: int
) -> dict[str, nn.Module]:
    """Fitted to all of x and y, since they have nothing to tune."""
    flat = x.flatten(1).double().numpy()
    linear = nn.Linear(flat.shape[1], outputs).requires_grad_(False)
    linear.weight.zero_()
    if kind == "classification":
        class_counts = torch.bincount(y, minlength=outputs).float()
        present = class_counts.nonzero()[:, 0]
        linear.bias.copy_(torch.where(class_counts > 0, 0, -1e9))
        if len(present) > 1:
            fitted = LogisticRegression(max_iter=1000).fit(flat, y.numpy())
            _copy_coefficients(
                linear, present[-len(fitted.coef_) :], fitted
            )  # two classes get one row
        return {
            "commonest class": Constant(class_counts),
            "logistic": nn.Sequential(nn.Flatten(), linear),
        }
    _copy_coefficients(linear, torch.arange(1), LinearRegression().fit(flat, y.double().numpy()))
    return {"mean": Constant(y.mean(0)), "linear": nn.Sequential(nn.Flatten(), linear)}


def _copy_coefficients(linear: nn.Linear, rows: torch.Tensor, fitted: Any) -> None:
    linear.weight[rows] = torch.from_numpy(fitted.coef_).float()
    linear.bias[rows] = torch.from_numpy(fitted.intercept_).float()
