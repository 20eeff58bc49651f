import pytest
import torch
from cases import assert_near
from torch.nn.utils import parametrizations, prune

from kanext import KAN, KANLinear
from kanext.layers import grids

each_basis = pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])


def spline_only(basis, **options):
    layer = KANLinear(3, 4, basis=basis, **options).requires_grad_(False)
    layer.base_weight.zero_()
    layer.spline_weight.normal_()
    return layer


@each_basis
def test_the_grid_moves_and_the_function_stays(basis):
    layer, x = spline_only(basis), torch.rand(20, 50, 3) * 0.3 + 0.25  # within one knot cell
    before = layer(x)
    layer.update_grid(x)
    inner = layer.grid[:, 3:-3] if basis == "bspline" else layer.grid
    assert inner.min() > 0.23 and inner.max() < 0.57
    assert_near(layer(x), before, 1e-4 if basis == "bspline" else 0.05)


@each_basis
@pytest.mark.parametrize(
    ("grid_size", "values"),
    [(5, [1e4]), (5, [1e9]), (5, [0.0]), (5, [0.0, 1.0]), (20, torch.linspace(-1, 1, 10).tolist())],
    ids=["1e4", "1e9", "zero", "binary", "ten values"],
)
@pytest.mark.parametrize("margin", [0.01, 0.0])
def test_ties_and_constant_columns(basis, grid_size, values, margin):
    layer = spline_only(basis, grid_size=grid_size)
    x = torch.tensor(values)[torch.randint(len(values), (200, 3))]
    before = layer(x)
    layer.update_grid(x, margin)
    assert layer(torch.randn(50, 3)).isfinite().all()
    assert (layer.grid.diff() >= 0).all()
    torch.testing.assert_close(layer(x), before, rtol=0, atol=1e-4)


@pytest.mark.parametrize("x", [[[0.1, torch.nan, 0.2]], [[torch.inf, 0, 0]], torch.empty(0, 3)])
def test_bad_samples_leave_the_layer_unchanged(x):
    layer = KANLinear(3, 4)
    before = {key: value.clone() for key, value in layer.state_dict().items()}
    with pytest.raises(ValueError, match="finite"):
        layer.update_grid(torch.as_tensor(x))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_chunks_do_not_change_the_result(monkeypatch):
    whole, chunked, x = spline_only("bspline"), spline_only("bspline"), torch.randn(700, 3)
    chunked.load_state_dict(whole.state_dict())
    whole.update_grid(x)
    monkeypatch.setattr(grids, "_CHUNK_VALUES", 1000)
    chunked.update_grid(x)
    torch.testing.assert_close(chunked.state_dict(), whole.state_dict())


def test_a_network_updates_every_layer_as_it_goes():
    model, x = KAN([3, 5, 2]), torch.randn(400, 3) * 0.4
    before, start = model(x), model.layers[0].grid[0].clone()
    after = model(x, update_grid=True)
    after.sum().backward()
    assert not any((layer.grid == start).any() for layer in model.layers)
    assert_near(after, before, 0.05)


@each_basis
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("grid_size", "count"), [(5, 6), (5, 9), (20, 16), (20, 32), (50, 64)])
def test_few_samples_leave_no_spikes_between_them(basis, dtype, grid_size, count):
    layer = KANLinear(200, 1, grid_size, basis=basis, dtype=dtype).requires_grad_(False)
    largest = layer.spline_weight.normal_().abs().max()
    x = torch.randn(count, 200).to(dtype)
    layer.update_grid(x)
    between = torch.lerp(x.amin(0), x.amax(0), torch.linspace(0, 1, 500).to(dtype)[:, None])
    curves = (layer.b_splines(between) * layer.spline_weight[0]).sum(-1)
    assert curves.abs().max() < 5 * largest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "spline_weight", 0.3),
        lambda layer: parametrizations.weight_norm(layer, "spline_weight"),
    ],
    ids=["pruned", "parametrized"],
)
def test_a_computed_weight_is_refused(wrap):
    layer, x = wrap(KANLinear(3, 4)), torch.randn(50, 3)
    before = layer(x)
    with pytest.raises(TypeError, match="permanent"):
        layer.update_grid(x)
    assert torch.equal(layer(x), before)


def test_a_grid_that_overflows_is_refused():
    layer = KANLinear(1, 4)
    before = layer.grid.clone()
    with pytest.raises(ValueError, match="float32"):
        layer.update_grid(torch.tensor([[-3e38], [3e38]]))
    assert torch.equal(layer.grid, before)


def test_functions_that_barely_reach_the_samples_are_kept_too():
    layer = spline_only("bspline")
    x = (torch.rand(600, 3) * 0.04 + 0.15) * (torch.rand(600, 3) > 0.3)  # short cells at both ends
    before = layer(x)
    layer.update_grid(x)
    assert_near(layer(x), before, 1e-3)
