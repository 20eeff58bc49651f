"""The grids of all the linear and convolutional KAN layers in a model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kanext.layers.arguments import as_tensor
from kanext.layers.curves import Curves, GridUpdate
from kanext.layers.parallel import reshard_model
from kanext.layers.sampling import gather_samples, subsample_rows
from kanext.modes import in_mode

GridPlan = tuple[Tensor, Tensor | None]  # a new grid, and the samples to refit the curves on
Inputs = dict[Curves, list[Tensor]]
_CHUNK_VALUES = 1 << 17  # of x, in one pass through the model


def curve_layers(model: nn.Module) -> dict[str, Curves]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Curves)}


@contextmanager
def recording(model: nn.Module) -> Iterator[Inputs]:
    """Collects each layer's `samples`, once for each time that it is called."""
    inputs: Inputs = {}

    def note(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs.setdefault(layer, []).append(layer.samples(*args, **kwargs))

    with ExitStack() as hooks:
        for layer in curve_layers(model).values():
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield inputs


def joined(inputs: Inputs) -> dict[Curves, Tensor]:
    return {
        layer: calls[0] if len(calls) == 1 else torch.cat(calls) for layer, calls in inputs.items()
    }


def layer_samples(model: nn.Module, x: Any) -> dict[Curves, Tensor]:
    """What each layer meets when the model runs on x, as (samples, inputs).

    Of a large x it is a random part, and then each input's least and greatest value.
    """
    kept: Inputs = {}
    generator = torch.Generator().manual_seed(0)
    for layer, samples, share in iterate_samples(model, x):
        kept.setdefault(layer, []).append(subsample_rows(samples, share, generator))
    return joined(kept)


def iterate_samples(model: nn.Module, x: Any) -> Iterator[tuple[Curves, Tensor, float]]:
    """Runs a part of x at a time in eval mode. Gives a layer's samples, and that part's share."""
    if not isinstance(x, Tensor):
        x = as_tensor(x).to(next(_checked(model).parameters()))
    for part in (
        x.split(max(64, _CHUNK_VALUES // max(1, x.shape[1:].numel()))) if x.ndim > 1 else [x]
    ):
        with torch.no_grad(), in_mode(model, training=False), recording(_checked(model)) as inputs:
            model(part)
        for layer, samples in joined(inputs).items():
            yield layer, samples, len(part) / max(1, len(x))
    reshard_model(model)


def update_grid(
    model: nn.Module, x: Any, margin: float = 0.01, *, synchronize: bool = True
) -> None:
    """Move each layer's grid to its inputs when the model runs on x, and keep the function.

    In a process group every rank must call this, and all use the samples of all ranks, unless
    `synchronize` is False.
    """

    def plan_grid(layers: list[Curves], samples: Tensor | None) -> GridPlan | None:
        if samples is None:
            return None
        return layers[0].compute_fitted_grid(samples, margin), samples

    replace_grids(model, x, plan_grid, synchronize)


def refine(model: nn.Module, grid_size: int, x: Any = None, *, synchronize: bool = True) -> None:
    """Give every layer `grid_size` cells over its range; see `KANLinear.refine`."""

    def plan_grid(layers: list[Curves], samples: Tensor | None) -> GridPlan:
        return layers[0].compute_refined_grid(grid_size), samples

    replace_grids(model, x, plan_grid, synchronize)


@torch.no_grad()
def replace_grids(
    model: nn.Module,
    x: Any,
    plan_grid: Callable[[list[Curves], Tensor | None], GridPlan | None],
    synchronize: bool,
) -> None:
    """Give each group of tied layers the grid that `plan_grid` returns for all their samples."""
    samples_by_layer = {} if x is None else layer_samples(model, x)
    # All are computed before any change, so that an error leaves the model as it was.
    updates: dict[Curves, GridUpdate] = {}
    for layers in group_tied_layers(_checked(model)):
        grid = layers[0].grid
        parts = [samples_by_layer[layer] for layer in layers if layer in samples_by_layer]
        samples = torch.cat(parts).to(grid.dtype) if parts else grid.new_empty(0, len(grid))
        if synchronize and x is not None:
            samples = gather_samples(samples)
        if plan := plan_grid(layers, samples if parts or len(samples) else None):
            _check_equal_grids(layers)
            updates |= {layer: layer.refit_curves(*plan) for layer in layers}
    for layer, update in updates.items():
        layer.adopt(update)


def group_tied_layers(model: nn.Module) -> list[list[Curves]]:
    """Group the layers that share a grid or a `spline_weight`, directly or through others."""
    groups: list[tuple[set[Tensor], list[Curves]]] = []
    for layer in curve_layers(model).values():
        tensors, layers = {layer.grid, layer.spline_weight}, [layer]
        for index in reversed(range(len(groups))):
            if not tensors.isdisjoint(groups[index][0]):
                other_tensors, other_layers = groups.pop(index)
                tensors, layers = tensors | other_tensors, other_layers + layers
        groups.append((tensors, layers))
    return [layers for _, layers in groups]


def _check_equal_grids(layers: list[Curves]) -> None:
    first, *others = layers
    if any(
        other._basis() != first._basis() or not torch.equal(other.grid, first.grid)
        for other in others
    ):
        raise ValueError(
            "layers that share spline_weight or grid must have the same basis and equal grids for "
            "a grid change; in fit, set grid_updates=0"
        )


def share_outside(model: nn.Module, x: Any) -> dict[str, float]:
    """By each layer's name, the share of its input values that lie outside its grid's range."""
    outside: Counter[Curves] = Counter()
    seen: Counter[Curves] = Counter()
    for layer, samples, _ in iterate_samples(model, x):
        outside[layer] += int(layer.beyond_range(samples).sum())
        seen[layer] += samples.numel()
    layers = curve_layers(model).items()
    return {name: outside[layer] / seen[layer] for name, layer in layers if seen[layer]}


def _checked(model: nn.Module) -> nn.Module:
    if not curve_layers(model):
        raise TypeError(f"{type(model).__name__} holds no KANLinear or KAN convolution")
    return model


class WithGrids(nn.Module):
    """Offers the functions above as methods."""

    update_grid, refine, share_outside = update_grid, refine, share_outside
