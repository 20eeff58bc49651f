"""A model as a plain stack of `KANLinear` layers."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kanext.layers import KAN, KANLinear, edges
from kanext.layers.arguments import as_tensor
from kanext.modes import in_mode

_CHECKED_ROWS = 64
_TOLERANCE = 2e-3  # relative; admits TF32 products


def split(model: nn.Module) -> tuple[list[nn.Module], list[KANLinear]]:
    """Whatever prepares the input, and then the layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"this needs a torch module, not {type(model).__name__}; for an estimator, pass "
            "its .model_ and its .scaler_.transform(x)"
        )
    parts = list(_parts(model))
    front = list(takewhile(lambda part: not isinstance(part, KANLinear), parts))
    layers = [part for part in parts if isinstance(part, KANLinear)]
    if not layers or len(front) + len(layers) < len(parts):
        other = next(part for part in reversed([model, *parts]) if not isinstance(part, KANLinear))
        raise TypeError(
            f"this needs a KAN, or a Sequential that ends in KANLinear layers, "
            f"not {type(other).__name__}"
        )
    if len(set(layers)) < len(layers):
        raise TypeError("this needs a model that uses each KANLinear layer once")
    return front, layers


@torch.no_grad()
def activations(model: nn.Module, x: Any) -> tuple[list[KANLinear], list[Tensor]]:
    """The layers, and the (samples, width) values before each and after the last."""
    front, layers = split(model)
    with in_mode(model, training=False):
        x = as_tensor(x).to(layers[0].spline_weight)
        values = [layers[0].samples(nn.Sequential(*front)(x.clone()))]
        if len(values[0]) < 2 or not values[0].isfinite().all():
            raise ValueError("x needs two samples or more, all finite: no NaN and no infinity")
        for layer in layers:
            values.append(layer(values[-1]))
        if not values[-1].isfinite().all():
            raise ValueError("the model's output holds NaN or infinity")
        _check_unmodified(model, model(x.clone()), values[-1])
        for layer, samples, outputs in zip(layers, values, values[1:], strict=False):
            terms = edges.terms(layer, samples[:_CHECKED_ROWS]).flatten(1).double()
            weights = edges.weights(layer).flatten(1).double()
            expected = F.linear(terms, weights) + (0 if layer.bias is None else layer.bias)
            magnitudes = F.linear(terms.abs(), weights.abs())
            _check_unmodified(layer, outputs[:_CHECKED_ROWS], expected, magnitudes)
    return layers, values


def _check_unmodified(
    module: nn.Module, actual: Tensor, expected: Tensor, magnitudes: Tensor | float = 0.0
) -> None:
    """The results describe the edges, so the module must compute nothing else."""
    tolerance = max(_TOLERANCE, 4 * torch.finfo(actual.dtype).eps) * (expected.abs() + magnitudes)
    if (
        actual.numel() != expected.numel()
        or ((actual.reshape(expected.shape) - expected).abs() > tolerance.max()).any()
    ):
        raise TypeError(
            f"the output of this {type(module).__name__} is not that of its edges; remove the "
            "hooks or the forward override that change it"
        )


@torch.no_grad()
def curves(layer: KANLinear, points: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
    """(points, edges): the curves from `inputs` to `outputs`, at (points, in_features)."""
    weights = edges.weights(layer)[outputs, inputs]
    return (edges.terms(layer, points)[:, inputs] * weights).sum(-1)


def spans(values: Tensor, count: int) -> Tensor:
    """(count, width): even steps from each column's least value to its greatest."""
    shares = torch.linspace(0, 1, count).to(values)[:, None]
    return torch.lerp(values.amin(0), values.amax(0), shares)


def input_names(names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [f"x_{n + 1}" for n in range(count)]
    if len(names) != count or len(set(names)) != count:
        raise ValueError(f"names must be {count} different names, one for each input, not {names}")
    return list(map(str, names))


def _parts(model: Any) -> Iterator[nn.Module]:
    if type(model).forward not in (nn.Sequential.forward, KAN.forward):
        yield model
        return
    for part in model.layers if isinstance(model, KAN) else model:
        yield from _parts(part)
