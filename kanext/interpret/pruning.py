"""Removing the nodes and edges that a model's output hardly depends on."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kanext.interpret.shares import shares
from kanext.interpret.stack import activations, split
from kanext.layers import KANLinear, edges

_ROUNDS = 12  # of bisection


@torch.no_grad()
def prune[Model: nn.Module](model: Model, x: Any, tolerance: float = 0.02) -> Model:
    """A copy without its least important hidden nodes, and with its least important edges masked.

    On x, each output's root-mean-square change is at most `tolerance` times its standard deviation.
    The mean of what is removed goes into a bias. The inputs and outputs stay as they are.
    """
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative, not {tolerance}")
    layers, values = activations(model, x)
    allowed = tolerance**2 * values[-1].double().var(0, correction=0)

    def is_close(candidate: list[KANLinear]) -> bool:
        y = nn.Sequential(*candidate).eval()(values[0])
        return bool(((y - values[-1]).double().square().mean(0) <= allowed).all())

    for cut in (_Nodes, _Edges):
        current = activations(nn.Sequential(*layers), values[0])[1]
        layers = _most(cut(layers, current), is_close)

    pruned = copy.deepcopy(
        model, {id(old): new for old, new in zip(split(model)[1], layers, strict=True)}
    )
    for old, new in zip(split(model)[1], layers, strict=True):
        new.train(old.training)
    return pruned


class _Edges:
    """Builds the layers that are left when everything up to some importance is cut."""

    def __init__(self, layers: Sequence[KANLinear], values: Sequence[Tensor]) -> None:
        self.layers, self.importance = layers, shares(layers, values)
        self.means = [edges.moments(*pair)[0] for pair in zip(layers, values, strict=False)]

    def scores(self) -> list[Tensor]:
        return [share.flatten() for share in self.importance.edges]

    def above(self, level: float) -> list[KANLinear]:
        parts = zip(self.layers, self.means, self.importance.edges, strict=True)
        return [_without(layer, means, share <= level) for layer, means, share in parts]


class _Nodes(_Edges):
    def scores(self) -> list[Tensor]:
        return self.importance.nodes[1:-1]

    def above(self, level: float) -> list[KANLinear]:
        kept = [share > level for share in self.importance.nodes]
        for mask, share in zip(kept, self.importance.nodes, strict=True):
            mask[share.argmax()] = True
        kept[0][:] = kept[-1][:] = True
        parts = zip(self.layers, self.means, kept[:-1], kept[1:], strict=True)
        return [
            _narrowed(_without(layer, means, ~inputs.expand_as(means)), inputs, outputs)
            for layer, means, inputs, outputs in parts
        ]


def _most(cut: _Edges, is_close: Callable[[list[KANLinear]], bool]) -> list[KANLinear]:
    """The deepest cut, found by bisection, that keeps the output close."""
    levels = torch.cat([torch.tensor([-1.0]), *(score.cpu() for score in cut.scores())]).unique()
    best, good, bad = cut.above(-1), 0, len(levels)
    for _ in range(_ROUNDS):
        if (middle := (good + bad) // 2) == good:
            break
        candidate = cut.above(float(levels[middle]))
        if is_close(candidate):
            best, good = candidate, middle
        else:
            bad = middle
    return best


def _without(layer: KANLinear, means: Tensor, cut: Tensor) -> KANLinear:
    layer = copy.deepcopy(layer)
    if cut.any():
        _remove_from_mask(layer, cut)
        for weight in (layer.base_weight, layer.spline_weight, layer.spline_scaler):
            if weight is not None:
                weight[cut] = 0
        constants = (means * cut).sum(1).to(layer.spline_weight)
        if layer.bias is None:
            layer.bias = nn.Parameter(constants, layer.spline_weight.requires_grad)
        else:
            layer.bias.add_(constants)
    return layer


def _remove_from_mask(layer: KANLinear, cut: Tensor) -> None:
    layer.set_edge_mask(~cut * getattr(layer, "edge_mask", 1))


def _narrowed(layer: KANLinear, inputs: Tensor, outputs: Tensor) -> KANLinear:
    if inputs.all() and outputs.all():
        return layer
    _remove_from_mask(layer, ~(outputs[:, None] & inputs))
    for name, tensor in layer.get_own_tensors().items():
        subset = tensor[inputs if name == "grid" else outputs]
        if name not in ("grid", "bias"):
            subset = subset[:, inputs].contiguous()
        if isinstance(tensor, nn.Parameter):
            subset = nn.Parameter(subset, tensor.requires_grad)
        setattr(layer, name, subset)
    layer.out_features, layer.in_features = layer.base_weight.shape
    return layer
