"""Keeping what trained layers have learned in the regions where new samples do not fall."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kanext import ops
from kanext.layers import edges, grids, parallel, whole
from kanext.layers.curves import Curves
from kanext.layers.parts import activate
from kanext.layers.sampling import gather_samples
from kanext.modes import in_mode

_MARGIN = 0.01
# As a fraction of the range. The default grid_eps moves knots this far from the samples.
_COVERAGE_TOLERANCE = 0.02
_ROUNDING_FACTOR = 1.05  # half precision rounds the initial weights
_NEGLIGIBLE_BASIS_VALUE = 1e-6


class _Snapshot(NamedTuple):
    grid: Tensor
    weights: Tensor  # as from `edges.weights`
    bias_per_edge: Tensor
    activation: Callable[[Tensor], Tensor]


class CurveRetention:
    """Records the curves of a model's trained layers before it is fitted to new samples.

    Two things would change a curve far from the samples: moving the grid to them, and training the
    weights that act on the full range, which are `base_weight`, `spline_scaler` and `bias`.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, x: Tensor, synchronize: bool) -> None:
        self._model, self._x, self._synchronize = model, x, synchronize
        groups = whole.group_tied_layers(model)
        self._trained = {layer for group in groups for layer in group if _is_trained(layer)}
        if self._trained and self._covers_input_layers():
            self._trained = set()
        self._snapshots = {
            layer: _take_snapshot(layer)
            for layer, *tied in groups
            if layer in self._trained and not tied and _is_restorable(layer)
        }

    def _covers_input_layers(self) -> bool:
        """Return True if x spans all that the model has learned, so nothing needs to be kept.

        Hidden layers cannot tell: training moves their inputs away from parts of their grids.
        """
        model = self._model
        with torch.enable_grad(), in_mode(model, training=False), whole.recording(model) as inputs:
            model(self._x[:2])
        layers = [k for k, calls in inputs.items() if not any(x.requires_grad for x in calls)]
        samples_by_layer = whole.layer_samples(model, self._x)
        for layer in layers:
            samples = samples_by_layer[layer].to(layer.grid.dtype)
            samples = gather_samples(samples) if self._synchronize else samples
            if not _find_covered_inputs(layer, samples).all():
                return False
        return not self._trained.isdisjoint(layers)

    def update_grids(self) -> None:
        """Update the grids of the layers that are not frozen."""
        whole.replace_grids(self._model, self._x, self._plan_grid, self._synchronize)

    def _plan_grid(self, layers: list[Curves], samples: Tensor | None) -> whole.GridPlan | None:
        if samples is None or not all(layer.spline_weight.requires_grad for layer in layers):
            return None
        layer = layers[0]
        grid = layer.compute_fitted_grid(samples, _MARGIN)
        if self._trained.isdisjoint(layers):
            return grid, samples
        # An input with samples in every cell loses nothing by moving. Any other keeps its grid if
        # the samples are within range, and else divides its cells between that range and them.
        knots = grids.inner(layer._basis(), layer.grid)
        is_covered = _find_covered_inputs(layer, samples)
        points = grids.spread_points(knots, max(8, len(samples) // max(1, knots.shape[1] - 1)))
        pooled = torch.cat([samples, points])
        is_exceeded = layer.beyond_range(samples).any(0)[:, None]
        extended = torch.where(is_exceeded, layer.compute_fitted_grid(pooled, _MARGIN), layer.grid)
        return torch.where(is_covered[:, None], grid, extended), pooled

    @torch.no_grad()
    def restore_unsampled_curves(self) -> None:
        """Reset the coefficients of basis functions that vanish on x, so the loss is unchanged."""
        if not self._snapshots:
            return
        maxima = {
            layer: layer.grid.new_zeros(len(layer.grid), layer.spline_weight.shape[-1])
            for layer in self._snapshots
        }
        for layer, samples, _ in whole.iterate_samples(self._model, self._x):
            if layer in maxima and len(samples):
                maxima[layer] = maxima[layer].maximum(layer.b_splines(samples).abs().amax(0))
        for layer, maximum in maxima.items():
            if self._synchronize and parallel.get_world_size() > 1:
                torch.distributed.all_reduce(maximum, torch.distributed.ReduceOp.MAX)
            if (is_unsampled := maximum < _NEGLIGIBLE_BASIS_VALUE).any():
                _restore_coefficients(layer, is_unsampled, self._snapshots[layer])


def _is_trained(layer: Curves) -> bool:
    """Return True if a spline exceeds the initial noise, which needs no flag in stored models."""
    values = parallel.gather_tensor(layer.spline_weight)
    if layer.basis == "bspline":
        knots = grids.inner(layer._basis(), layer.grid)
        at_knots = ops.expand(knots.T, layer.get_sorted_grid(), layer._basis()).transpose(0, 1)
        values = grids.apply_transfer(at_knots.double(), values)
    scale = layer.scale_noise * (layer.scale_spline if layer.spline_scaler is None else 1)
    return bool(values.abs().max() > _ROUNDING_FACTOR * abs(scale) / (2 * layer.grid_size))


def _is_restorable(layer: Curves) -> bool:
    weight, activation = layer.spline_weight, layer.base_activation
    if type(weight) is not nn.Parameter or layer._sharded_weight is not None:
        return False
    # Shared kernels with an activation per channel have no single curve on an edge.
    if getattr(layer, "shared", False) and getattr(activation, "num_parameters", 1) > 1:
        return False
    return weight.requires_grad and type(layer).scaled_spline_weight is Curves.scaled_spline_weight


def _take_snapshot(layer: Curves) -> _Snapshot:
    grid = layer.get_sorted_grid().clone()
    activation = copy.deepcopy(layer.base_activation)
    activation = activation.eval() if isinstance(activation, nn.Module) else activation
    return _Snapshot(grid, edges.weights(layer), _get_bias_per_edge(layer), activation)


def _find_covered_inputs(layer: Curves, samples: Tensor) -> Tensor:
    """(inputs,): True where the samples reach every cell and both ends of the range."""
    knots = grids.inner(layer._basis(), layer.grid)
    tolerance = _COVERAGE_TOLERANCE * (knots[:, -1:] - knots[:, :1]) + _MARGIN
    columns = samples.T.contiguous().sort().values
    starts = torch.searchsorted(columns, knots[:, :-1] - tolerance)
    stops = torch.searchsorted(columns, knots[:, 1:] + tolerance, right=True)
    gaps = torch.maximum(columns[:, :1] - knots[:, :1], knots[:, -1:] - columns[:, -1:])
    return ((stops > starts) & (gaps <= tolerance)).all(1)


def _get_bias_per_edge(layer: Curves) -> Tensor:
    """Each output's bias, divided among its edges. Shared kernels have no bias of their own."""
    base = layer.base_weight
    if layer.bias is None or len(layer.bias) != len(base):
        return torch.zeros_like(base)
    return (layer.bias / base[0].numel()).view(-1, *[1] * (base.ndim - 1)).expand_as(base)


def _restore_coefficients(layer: Curves, is_unsampled: Tensor, old: _Snapshot) -> None:
    """Make the splines cancel the change in the base term and the bias, where `is_unsampled`."""
    basis, new, weight = layer._basis(), _take_snapshot(layer), layer.spline_weight
    old_points, points = (
        grids.spread_points(grids.inner(basis, grid), basis.degree + 3)
        for grid in (old.grid, new.grid)
    )
    transfer = grids.transfer(basis, old.grid, new.grid, old_points)
    restored = grids.apply_transfer(transfer, old.weights[..., :-1])

    terms = [activate(each.activation, points.to(weight.dtype)) for each in (old, new)]
    terms.append(torch.ones_like(terms[0]))
    factors = old.weights[..., -1], -new.weights[..., -1], old.bias_per_edge - new.bias_per_edge
    design = ops.expand(points, new.grid, basis).transpose(0, 1).double()
    term_values = torch.stack(terms, -1).transpose(0, 1).double()
    term_coefficients = torch.linalg.pinv(design, rtol=1e-7) @ term_values
    restored += grids.apply_transfer(term_coefficients, torch.stack(factors, -1))

    scaler = layer.mask_edge_weights()[0]
    restored = (restored if scaler is None else restored / scaler[..., None]).to(weight.dtype)
    # This expands (inputs, functions) to the weight's shape, group by group.
    is_selected = grids.apply_transfer(
        is_unsampled[..., None].double(), torch.ones_like(weight[..., :1])
    )
    weight.copy_(torch.where(is_selected.bool() & restored.isfinite(), restored, weight))
