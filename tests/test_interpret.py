"""Importance, pruning, plots and formulas."""

import copy

import numpy as np
import pytest
import sympy
import torch
from cases import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from torch import nn

import kanext
from kanext import KAN, KANConv1d, KANLinear
from kanext.layers import edges


def layer_of(*curves, low=-1.0, high=1.0):
    """A layer with one output and these curves, and samples."""
    x = torch.rand(600, len(curves), dtype=torch.float64) * (high - low) + low
    layer = KANLinear(len(curves), 1, 30, grid_range=(low, high), dtype=torch.float64)
    with torch.no_grad():
        values = torch.stack([curve(column) for curve, column in zip(curves, x.T, strict=True)], 1)
        layer.spline_weight.copy_(layer.curve2coeff(x, values[..., None]))
        layer.spline_scaler.fill_(1)
        layer.base_weight.zero_()
    return layer, x


def test_moments_are_those_of_each_edge_alone():
    layer, x = KANConv1d(4, 6, 2, groups=2).double(), torch.randn(70, 4).double() + 3
    means, spreads = edges.moments(layer, x)
    terms = edges.terms(layer, x).unflatten(1, (2, 2)).repeat_interleave(3, 1)
    values = torch.einsum("noit,okit->noki", terms, edges.weights(layer))
    assert_near(means, values.mean(0), 1e-12)
    assert_near(spreads, values.std(0, correction=0), 1e-9)


def test_importance_follows_the_spread():
    layer, x = layer_of(lambda x: 3 * x, lambda x: x + 50, torch.zeros_like)
    spreads = x.std(0) * torch.tensor([3, 1, 0])
    assert_near(kanext.importance(layer, x).inputs, spreads / spreads.sum(), 1e-6)
    found = kanext.importance(KAN([3, 4, 2]), x)
    assert [share.shape for share in found.edges] == [(4, 3), (2, 4)]
    assert [float(share.sum()) for share in found.nodes] == pytest.approx([1, 1, 1])


@settings(max_examples=25)
@given(
    widths=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    tolerance=st.sampled_from([0, 0.05, 0.5, 10]),
    basis=st.sampled_from(["bspline", "rbf"]),
)
def test_pruning_keeps_to_its_tolerance_and_leaves_the_model(widths, tolerance, basis):
    model, x = KAN(widths, basis=basis).double(), torch.randn(100, widths[0]).double()
    before = copy.deepcopy(model.state_dict())
    pruned = kanext.prune(model, x, tolerance)
    assert ((pruned(x) - model(x)).square().mean(0).sqrt() <= tolerance * model(x).std(0)).all()
    kanext.fit(pruned, x, model(x) + 1, steps=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_constant_node_goes_into_a_bias():
    model = kanext.models.create("kan", input_shape=(1, 2, 2), num_classes=3, widths=[6])
    first, x = model.body[1].layers[0], torch.rand(50, 1, 2, 2)
    first.bias = nn.Parameter(torch.ones(6))
    with torch.no_grad():
        first.base_weight[::2], first.spline_weight[::2] = 0, 0
    pruned = kanext.prune(model, x, 1e-3)
    assert pruned.head.in_features == 3 and pruned.head.grid.shape == (3, 12)
    assert_near(pruned(x), model(x), 1e-5)


def test_plotted_curves_sum_to_the_output():
    layer, x = KANLinear(3, 2), torch.rand(40, 3) * torch.tensor([1, 2, 3])
    figure = kanext.plot(layer, x, names=["$x", "$a^{$", "c"])
    figure.canvas.draw()
    lines = {box.get_label(): box.lines[0].get_xydata() for box in figure.axes[0].child_axes}
    plt.close(figure)
    for output in range(2):
        points, values = torch.tensor(
            np.stack([lines[f"layer 0: {n} to {output}"] for n in range(3)])
        ).permute(2, 1, 0)
        assert_near(values.sum(1), layer(points.float())[:, output], 1e-5)


def test_a_wide_plot_shows_the_important_part_and_says_so():
    model = KAN([300, 40, 2])
    model.layers[0].base_weight.data[:, 123] = 5
    figure = kanext.plot(model, torch.rand(50, 300))
    texts = [text.get_text() for text in figure.axes[0].texts]
    plt.close(figure)
    assert len(figure.axes[0].child_axes) == 24
    assert "x_124" in texts and any(text.startswith("12 of 12,000 edges") for text in texts)


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        ("3*x + 2", -1, 1),
        ("x**2 - 4*x", -3, 5),
        ("(x - 0.5)**3", -1, 1),
        ("2/(x + 1)", 0, 3),
        ("x**-2", 1, 4),
        ("log(x)", 100, 2000),
        ("sqrt(2 - x)", -1, 1.8),
        ("5*exp(-2*x)", -1, 1),
        ("sin(7*x + 0.4)", -1, 1),
        ("cos(2*x)", -3, 3),
        ("tanh(3*x - 1)", -1, 1),
        ("atan(4*x)", -1, 1),
        ("Abs(x - 0.2)", -1, 1),
        ("exp(-(2*x - 1)**2)", -1, 2),
    ],
)
def test_each_function_is_recognised(text, low, high):
    truth = sympy.sympify(text)
    curve = sympy.lambdify("x", truth, "numpy")
    layer, x = layer_of(lambda x: torch.tensor(curve(x.numpy())), low=low, high=high)
    result = kanext.symbolic(layer, x, names=["x"])
    found = sympy.lambdify("x", result.formulas[0], "numpy")
    assert set(map(type, result.formulas[0].atoms(sympy.Function))) == set(
        map(type, truth.atoms(sympy.Function))
    )
    wider = np.linspace(low, high, 50) if "sqrt" in text else np.linspace(low, 2 * high - low, 50)
    assert np.abs(found(wider) - curve(wider)).max() < 0.02 * np.ptp(curve(wider))
    error = (torch.tensor(found(x.numpy())) - layer(x)).square().mean().sqrt()
    assert result.error == pytest.approx(error.item(), abs=1e-12)


@pytest.mark.parametrize("functions", [["log"], ["sqrt"], ["1/x"], ["exp", "x^4"]], ids=str)
def test_functions_that_do_not_fit_give_no_nan(functions):
    model, x = KAN([2, 2, 2]), torch.randn(200, 2)
    kanext.fit(model, x, (3 * x).sin(), steps=2)
    result = kanext.symbolic(model, x, functions=functions)
    assert 0.01 < result.error < 1


def test_constant_inputs_and_results_that_repeat():
    model, x = KAN([2, 2, 1]), torch.rand(50, 2) * torch.tensor([1, 0])
    result = kanext.symbolic(model, x)
    assert result.formulas[0].free_symbols == {sympy.Symbol("x_1")}
    model(torch.randn(5, 2))
    with torch.no_grad():
        assert kanext.symbolic(model, x) == result
    assert kanext.symbolic(model, 0 * x).formulas[0] == pytest.approx(
        model(0 * x)[0].item(), rel=1e-3
    )


@pytest.mark.parametrize("call", [kanext.importance, kanext.prune, kanext.plot, kanext.symbolic])
def test_other_models_and_bad_samples_are_named(call):
    with pytest.raises(TypeError, match="not ReLU"):
        call(nn.Sequential(KANLinear(2, 2), nn.ReLU(), KANLinear(2, 2)), torch.rand(9, 2))
    with pytest.raises(ValueError, match="finite"):
        call(KAN([2, 2]), torch.full((9, 2), torch.nan))


def test_a_large_model_is_refused_a_formula():
    with pytest.raises(ValueError, match="prune it first"):
        kanext.symbolic(KAN([30, 30, 1]), torch.rand(9, 30))


def test_rounding_does_not_ruin_a_formula():
    layer, x = layer_of(lambda x: ((x - 201_500.4) / 10) ** 3, low=201_490, high=201_510)
    assert kanext.symbolic(layer, x, digits=3).error < 0.01


@pytest.mark.parametrize("call", [kanext.importance, kanext.prune, kanext.plot, kanext.symbolic])
@pytest.mark.parametrize("path", ["", "layers.0"])
def test_hook_that_changes_the_function_is_refused(call, path):
    model = KAN([2, 2])
    model.get_submodule(path).register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    with pytest.raises(TypeError, match="not that of its edges"):
        call(model, torch.rand(9, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_observing_hook_and_half_precision_are_accepted(dtype):
    model = KAN([30, 20, 2], dtype=dtype, bias=True, base_activation=nn.GELU)
    model.layers[0].register_forward_hook(lambda *_: None)
    assert kanext.importance(model, torch.randn(3, 40, 30)).inputs.sum() == pytest.approx(1)
