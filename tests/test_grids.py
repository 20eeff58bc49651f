"""Refining and widening grids, and the grids of whole models."""

import copy

import pytest
import torch
from cases import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import kanext
from kanext import KAN, KANConv1d, KANConv2d, KANLinear
from kanext.layers import sampling, whole


def lively(model):
    for name, parameter in model.named_parameters():
        if name.endswith("spline_weight"):
            nn.init.normal_(parameter)
    return model.double()


@settings(max_examples=40)
@given(
    degree=st.integers(1, 5), cells=st.integers(1, 7), factor=st.integers(1, 4), ties=st.booleans()
)
def test_refining_to_a_multiple_is_exact_everywhere(degree, cells, factor, ties):
    layer, samples = lively(KANLinear(3, 2, cells, degree)), torch.randn(60, 3).double()
    layer.update_grid(samples.round() if ties else samples)
    x = torch.randn(500, 3).double() * 4
    before = layer(x)
    layer.refine(cells * factor)
    assert layer.grid_size == cells * factor
    assert_near(layer(x), before, 1e-7)
    KANLinear(3, 2, cells * factor, degree).load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    ("basis", "tolerance"), [("bspline", 0.01), ("rbf", 0.03), ("rswaf", 0.05)]
)
def test_refining_to_any_size_is_close(basis, tolerance):
    layer, x = (
        lively(KANConv1d(4, 6, 3, groups=2, basis=basis)),
        torch.rand(9, 4, 50).double() * 1.8 - 0.9,
    )
    before = layer(x)
    layer.refine(17)
    assert layer.spline_weight.shape == (6, 3, 2, 20)
    assert_near(layer(x), before, tolerance)


def test_with_samples_it_is_their_least_squares_fit():
    layer = lively(KANLinear(1, 1, 9, enable_standalone_scale_spline=False))
    x = (torch.rand(5000, 1).double() ** 2) * 2 - 1
    old = layer.b_splines(x)[:, 0] @ layer.spline_weight.flatten()
    layer.refine(4, x)
    expected = torch.linalg.lstsq(layer.b_splines(x)[:, 0], old[:, None]).solution
    assert_near(layer.spline_weight.flatten(), expected.flatten(), 1e-6)


@pytest.mark.parametrize("name", ["kan", "kan_mixer", "kanconv_kan"])
def test_whole_models(name):
    options = {"batch_norm": True} if name == "kanconv_kan" else {}
    model = kanext.models.create(name, input_shape=(1, 8, 8), num_classes=3, **options)
    x = torch.rand(200, 1, 8, 8)
    before = model.eval()(x)
    model.train().refine(20)
    model.update_grid(x)
    assert all(module.training for module in model.modules())
    assert_near(model.eval()(x), before, 0.01)
    assert max(model.share_outside(x).values()) < 1e-3


def test_a_layer_that_runs_twice_gets_a_grid_for_both_inputs():
    layer = KANLinear(2, 2, bias=True)
    nn.init.constant_(layer.bias, 10)
    model, x = nn.Sequential(layer, layer), torch.rand(100, 2)
    assert kanext.share_outside(model, x) == {"0": 0.5}
    kanext.update_grid(model, x)
    assert kanext.share_outside(model, x) == {"0": 0}


def test_an_error_in_a_later_layer_leaves_the_earlier_ones():
    model = KAN([2, 3, 1], bias=True)
    nn.init.constant_(model.layers[0].bias, torch.inf)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="finite"):
        model.update_grid(torch.rand(10, 2))
    with pytest.raises(ValueError, match="grid_size"):
        model.refine(0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(TypeError, match="Linear holds no KANLinear"):
        kanext.refine(nn.Linear(2, 2), 10)


@pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: torch.compile(f, backend="eager")], ids=["eager", "compiled"]
)
def test_widening_moves_only_the_inputs_that_left_and_only_in_training(basis, wrap):
    layer = KANLinear(3, 2, 20, basis=basis, widen_grid=True)
    with torch.no_grad():
        layer.spline_weight.copy_(torch.linspace(-1, 1, 23).square())
    inside, grid, weight = torch.rand(50, 3) - 0.5, layer.grid.clone(), layer.spline_weight.clone()
    before = layer(inside)
    x = torch.tensor([[0.0, 1.5, torch.inf], [0.5, 0.2, torch.nan]])
    layer.eval()(x)
    layer.train()(x[:0])
    assert torch.equal(layer.grid, grid)
    wrap(layer)(x)[0].sum().backward()
    assert not layer.beyond_range(x)[:, 1].any()
    assert torch.equal(layer.grid[::2], grid[::2])
    assert torch.equal(layer.spline_weight[:, ::2], weight[:, ::2])
    assert_near(layer(inside), before, 0.03)


def test_widening_lets_a_convolution_learn_beyond_its_first_range():
    x = torch.rand(64, 1, 6, 6) * 8 - 4
    losses = [
        kanext.fit(
            KANConv2d(1, 1, 1, grid_size=10, widen_grid=widen),
            x,
            (2 * x).sin(),
            optimizer="adam",
            steps=300,
            lr=0.05,
            grid_updates=0,
        ).loss[-1]
        for widen in (False, True)
    ]
    assert losses[1] < 0.02 < 0.2 < losses[0]


def test_a_large_input_goes_through_in_parts_and_keeps_its_extremes(monkeypatch):
    monkeypatch.setattr(whole, "_CHUNK_VALUES", 500)
    monkeypatch.setattr(sampling, "_MAX_VALUES", 500)
    monkeypatch.setattr(sampling, "_MAX_SAMPLES", 500)
    model, x, sizes = KAN([2, 3, 1]), torch.randn(20_000, 2), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert model.share_outside(x.numpy())["layers.0"] == (x.abs() > 1).double().mean()
    assert max(map(len, whole.layer_samples(model, x).values())) < 800 and max(sizes) == 250
    model.update_grid(x)
    assert model.share_outside(x)["layers.0"] == 0
