"""Unsorted knots, and knot spacings at the limits of floating point."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from torch import nn

import kanext
from kanext import KANConv1d, KANLinear, functional
from kanext.certify import UnsupportedError, lipschitz, output_bounds, verified, worst_case

LAYERS = {
    "linear": (lambda: KANLinear(2, 3, dtype=torch.float64), (2,)),
    "convolution": (lambda: KANConv1d(2, 3, 2, dtype=torch.float64), (2, 3)),
}
TRAINABLE_GRIDS = {
    "parameter": nn.Parameter,
    "frozen parameter": lambda grid: nn.Parameter(grid, requires_grad=False),
    "buffer with gradients": lambda grid: grid.requires_grad_(),
    "fixed buffer": torch.clone,
}


def create_unsorted_layer(name, make_trainable=nn.Parameter):
    """Return a layer with unsorted knots, its copy with fixed sorted knots, and a batch."""
    create_layer, shape = LAYERS[name]
    layer = create_layer()
    layer.spline_weight.data.normal_()
    grid = layer.grid + 0.5 * torch.randn_like(layer.grid)
    assert (grid.diff() < 0).any()
    sorted_layer = copy.deepcopy(layer)
    sorted_layer.grid, layer.grid = grid.sort().values, make_trainable(grid)
    return layer, sorted_layer, 5 * torch.rand(200, *shape, dtype=torch.float64) - 2.5


@pytest.mark.parametrize("make_trainable", TRAINABLE_GRIDS.values(), ids=TRAINABLE_GRIDS)
@pytest.mark.parametrize("name", LAYERS)
def test_trainable_knots_are_used_in_sorted_order(name, make_trainable):
    layer, sorted_layer, x = create_unsorted_layer(name, make_trainable)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            for _ in range(2):  # the second call may use a cached plan
                expected = sorted_layer(x)
                torch.testing.assert_close(layer(x), expected)
    shape, box = x.shape[1:], (x[:3] - 0.1, x[:3] + 0.1)
    assert lipschitz(layer, shape) == lipschitz(sorted_layer, shape)
    torch.testing.assert_close(output_bounds(layer, *box), output_bounds(sorted_layer, *box))


def test_basis_of_unsorted_knots_matches_scipy():
    layer, _, x = create_unsorted_layer("linear")
    knots = np.sort(layer.grid[0].detach().numpy())
    elements = [BSpline.basis_element(knots[j : j + 5], extrapolate=False) for j in range(8)]
    expected = torch.from_numpy(np.nan_to_num([element(x[:, 0]) for element in elements])).T
    torch.testing.assert_close(layer.b_splines(x)[:, 0], expected)
    torch.testing.assert_close(functional.bspline_basis(x, layer.grid)[:, 0], expected)


def test_gradient_reaches_unsorted_knots():
    layer, _, x = create_unsorted_layer("linear")
    assert torch.autograd.gradcheck(lambda _: layer(x[:5]), [layer.grid])


def test_lipschitz_bounds_the_slope_after_training_reorders_the_knots():
    layer = KANLinear(1, 1, dtype=torch.float64)
    layer.grid = nn.Parameter(layer.grid)
    x = torch.linspace(-2.5, 2.5, 20_001, dtype=torch.float64)[:, None]
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.2)
    for _ in range(40):
        optimizer.zero_grad()
        (layer(x[::100]) - x[::100].sign()).square().mean().backward()
        optimizer.step()
    assert (layer.grid.diff() < 0).any()
    with torch.no_grad():
        slope = (layer(x).diff(dim=0) / x.diff(dim=0)).abs().max()
    assert slope <= lipschitz(layer, (1,)).model < 1.1 * slope


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_trained_knots_load_into_a_fixed_grid(name, assign):
    layer, _, x = create_unsorted_layer(name)
    state, restored = copy.deepcopy(layer.state_dict()), LAYERS[name][0]()
    restored.load_state_dict(state, assign=assign)
    torch.testing.assert_close(restored(x), layer(x))
    assert torch.equal(state["grid"], layer.grid)


@pytest.mark.parametrize("name", LAYERS)
def test_detached_trained_knots_are_used_in_sorted_order(name):
    layer, sorted_layer, x = create_unsorted_layer(name)
    parameters = {key: parameter.detach() for key, parameter in layer.named_parameters()}
    torch.testing.assert_close(torch.func.functional_call(layer, parameters, x), sorted_layer(x))


@pytest.mark.parametrize(
    "freeze_grid",
    [lambda layer: layer.grid.requires_grad_(False), torch.no_grad()(lambda layer: layer.float())],
    ids=["requires_grad_", "conversion"],
)
def test_trained_buffer_is_used_in_sorted_order_after_freezing(freeze_grid):
    layer, x = KANLinear(1, 1, dtype=torch.float64), torch.linspace(-2, 2, 200).double()[:, None]
    optimizer = torch.optim.Adam([layer.grid.requires_grad_(), layer.spline_weight], lr=0.3)
    for _ in range(20):
        optimizer.zero_grad()
        (layer(x) - x.sign()).square().mean().backward()
        optimizer.step()
    assert (layer.grid.diff() < 0).any()
    expected = layer(x).float()
    freeze_grid(layer)
    torch.testing.assert_close(layer(x.to(layer.grid.dtype)).float(), expected)
    layer.refine(10)
    torch.testing.assert_close(layer(x.to(layer.grid.dtype)).float(), expected)


def test_sorted_fixed_knots_are_not_sorted_again():
    layer, sorted_layer, _ = create_unsorted_layer("linear", torch.clone)
    layer.load_state_dict(sorted_layer.state_dict())
    assert layer.get_sorted_grid() is layer.grid


@pytest.mark.parametrize("name", ["parameter", "frozen parameter", "fixed buffer"])
def test_trained_knots_survive_saving(name, tmp_path):
    layer, sorted_layer, x = create_unsorted_layer("linear", TRAINABLE_GRIDS[name])
    model = nn.Sequential(layer, KANLinear(3, 2, dtype=torch.float64), copy.deepcopy(layer))
    model[2].grid = layer.grid
    kanext.save(model, tmp_path / "model.safetensors")
    restored = kanext.load(tmp_path / "model.safetensors")
    torch.testing.assert_close(restored[0](x), sorted_layer(x))
    assert restored[2].grid is restored[0].grid and type(restored[0].grid) is type(layer.grid)
    assert restored[0].grid.requires_grad == layer.grid.requires_grad


@pytest.mark.parametrize(
    "change_grid",
    [
        lambda layer, x: layer.refine(10),
        lambda layer, x: layer.update_grid(x),
        lambda layer, x: layer.widen(x * torch.tensor([2, 0])),
    ],
    ids=["refine", "update_grid", "widen"],
)
def test_grid_changes_start_from_the_sorted_knots(change_grid):
    layer, sorted_layer, x = create_unsorted_layer("linear")
    change_grid(layer, x), change_grid(sorted_layer, x)
    torch.testing.assert_close(layer(x), sorted_layer(x))


@pytest.mark.parametrize("name", LAYERS)
def test_unsorted_knots_written_in_place_get_no_bound(name):
    unsorted_layer, layer, x = create_unsorted_layer(name, torch.clone)
    layer.grid.copy_(unsorted_layer.grid)
    with pytest.raises(UnsupportedError, match="knots decrease"):
        lipschitz(layer, x.shape[1:])
    with pytest.raises(UnsupportedError, match="knots decrease"):
        output_bounds(layer, x, x)
    layer.grid = layer.grid
    torch.testing.assert_close(layer(x), unsorted_layer(x))


@pytest.mark.parametrize(
    ("dtype", "spacing"),
    [
        *((torch.float32, spacing) for spacing in (0, 1e-44, 1e-40, 1e-30, 1e-8, 1e36)),
        *((torch.float64, spacing) for spacing in (1e-320, 1e-300, 1e-105, 1e-60, 1e200)),
    ],
    ids=str,
)
@pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])
def test_extreme_spacings_give_true_bounds_and_no_nan(basis, dtype, spacing):
    layer = KANLinear(1, 2, basis=basis, dtype=dtype).requires_grad_(False)
    layer.spline_weight.normal_()
    layer.grid.copy_((torch.arange(layer.grid.shape[1]).double() - 5) * spacing)
    x = (torch.linspace(-8, 8, 161).double() * spacing).to(dtype)[:, None]
    y, (low, high) = layer(x), output_bounds(layer, x[:1], x[-1:])
    is_unbounded = (low == -math.inf) & (high == math.inf)
    assert ((low <= y) & (y <= high) | is_unbounded).all()
    assert is_unbounded.all() or y.isfinite().all()
    assert not (spacing in (1e-30, 1e-8) and is_unbounded.any())
    slope = (y.double().diff(dim=0) / x.double().diff(dim=0)).nan_to_num(0, 0, 0).abs().max()
    for norm in ("linf", "l2"):
        bound = lipschitz(layer, (1,), norm)
        assert slope <= bound.model * (1 + 1e-4) and bound.layers[""] == pytest.approx(bound.model)


def test_a_subnormal_cell_gets_no_proof_and_no_worst_case():
    layer = KANLinear(1, 2, bias=True).requires_grad_(False)
    layer.grid.copy_(torch.arange(-6.0, 6))
    layer.bias[0] = 100
    x, y = torch.tensor([[0.05]]), torch.tensor([0])
    assert verified(layer, x, y, 0.1)
    layer.grid[0, 7] = 1e-42
    assert not layer(torch.tensor([[5e-43]])).isfinite().all()
    assert not verified(layer, x, y, 0.1)
    with pytest.raises(UnsupportedError, match="spacing"):
        worst_case(layer, x, y, 0.1)
