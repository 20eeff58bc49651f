"""Bounds on outputs and slopes hold, and are close."""

import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline
from stacks import STACKS, build, extremes
from torch import nn

from kanext import KAN, KANLinear, ops
from kanext.certify import curves, hulls, lipschitz, output_bounds, propagation
from kanext.certify.rounding import Rounding
from kanext.certify.stages import Interval
from kanext.certify.tracing import trace
from kanext.ops import reference


def assert_holds(model, lower, upper):
    low, high = output_bounds(model, lower, upper)
    least, most = extremes(model, lower, upper)
    assert low.isfinite().all() and high.isfinite().all()
    assert (low <= least).all() and (most <= high).all()
    return (high - low).sum() / (most - least).sum()


@pytest.mark.parametrize("name", STACKS)
@settings(max_examples=6)
@given(
    seed=st.integers(0, 10_000),
    radius=st.sampled_from([0, 1e-6, 1e-3, 0.05, 0.4, 3, 50]),
    spread=st.sampled_from([1, 4]),
    uneven=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_no_point_lies_outside(name, seed, radius, spread, uneven, dtype):
    torch.manual_seed(seed)
    model, shape = build(name, uneven=uneven)
    x = spread * torch.randn(3, *shape, dtype=dtype)
    assert_holds(model.to(dtype), x - radius * torch.rand_like(x), x + radius * torch.rand_like(x))


@pytest.mark.parametrize("name", STACKS)
def test_small_boxes_give_close_bounds(name):
    model, shape = build(name)
    x = torch.rand(3, *shape).double()
    assert assert_holds(model.double(), x - 1e-4, x + 1e-4) < 1.15


@pytest.mark.parametrize("name", STACKS)
def test_stages_compute_the_model_and_training_intervals_hold(name):
    model, shape = build(name, uneven=True)
    model, x = model.double(), 2 * torch.randn(3, *shape).double()
    y, box = x.flatten(1), Interval(x.flatten(1) - 0.3, x.flatten(1) + 0.3)
    for stage in trace(model, x).stages:
        y, box = stage(y), stage.interval(box)
    torch.testing.assert_close(y, model(x).flatten(1))
    least, most = (end.flatten(1) for end in extremes(model, x - 0.3, x + 0.3))
    assert (box.low <= least + 1e-9).all() and (most <= box.high + 1e-9).all()


@pytest.mark.parametrize("name", ["deep", "ignore", "groups", "kanconv_mlp"])
def test_cutting_the_work_small_changes_nothing(name, monkeypatch):
    model, shape = build(name)
    model, x = model.double(), torch.rand(3, *shape).double()
    whole = output_bounds(model, x - 0.1, x + 0.1)
    for module in (curves, propagation):
        monkeypatch.setattr(module, "CHUNK_VALUES", 1 << 14)
    monkeypatch.setattr(curves, "_KEPT_VALUES", 0)
    torch.testing.assert_close(output_bounds(model, x - 0.1, x + 0.1), whole)


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
def test_one_layer_matches_the_extremes_of_scipys_splines(degree):
    layer = KANLinear(3, 2, 6, degree).double().requires_grad_(False)
    layer.spline_weight.normal_()
    layer.grid.add_(0.1 * torch.rand_like(layer.grid))
    lower, upper = torch.tensor([[[-3.0, -0.3, 0.8]], [[0.2, 0.1, 4.0]]]).double()
    expected = np.zeros((2, 2))
    for i in range(3):
        knots = layer.grid[i].numpy()
        at = np.r_[np.linspace(lower[0, i].item(), upper[0, i].item(), 20_001), knots]
        at = at.clip(lower[0, i].item(), upper[0, i].item())
        each = [BSpline.basis_element(knots[j : j + degree + 2], False) for j in range(6 + degree)]
        values = layer.scaled_spline_weight[:, i].numpy() @ np.nan_to_num([b(at) for b in each])
        values += layer.base_weight[:, i, None].numpy() * at / (1 + np.exp(-at))
        expected += values.min(1), values.max(1)
    low, high = torch.cat(output_bounds(layer, lower, upper)).numpy()
    gaps = np.r_[expected[0] - low, high - expected[1]]
    assert gaps.min() >= 0 and gaps.max() < 3e-3


def test_a_spline_that_jumps():
    layer = KANLinear(1, 1, 4, 1, scale_base=0).requires_grad_(False)
    layer.grid.copy_(torch.tensor([-2.0, -1, 0, 0, 1, 2, 2]))
    layer.base_weight.zero_(), layer.spline_scaler.fill_(1)
    layer.spline_weight.copy_(torch.tensor([0.0, 1, -1, 0, 5]))
    lower, upper = torch.tensor([[[-0.5], [0], [1.9], [2]], [[0], [0.5], [2], [2]]])
    found = torch.cat(output_bounds(layer, lower, upper), 1)
    expected = torch.tensor([[-1, 1], [-1, -0.5], [0, 5], [0, 0]])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert lipschitz(layer, (1,)).model == math.inf


_U = sympy.Symbol("u")
_SMOOTH = {
    "silu": _U / (1 + sympy.exp(-_U)),
    "rbf": sympy.exp(-(_U**2) / 2),
    "rswaf": 1 / sympy.cosh(_U) ** 2,
}


@pytest.mark.parametrize("kind", _SMOOTH)
def test_the_constants_of_smooth_terms(kind):
    u = np.linspace(-20, 20, 40_001)
    value, slope, fourth = (sympy.lambdify(_U, _SMOOTH[kind].diff(_U, n))(u) for n in (0, 1, 4))
    assert np.abs(fourth).max() == pytest.approx(hulls._STEEPEST_FOURTH[kind], rel=1e-12)
    if kind == "silu":
        value, slope = value - u.clip(min=0), slope - (u > 0)
    far = np.abs(u) >= 1
    tail = hulls._tail(kind, torch.from_numpy(np.abs(u))).numpy()
    assert (np.maximum(np.abs(value), np.abs(slope)) <= tail * (1 + 1e-9))[far].all()
    assert (np.diff(tail[u >= 1]) <= 0).all()


@pytest.mark.parametrize(
    "basis",
    [*(ops.Basis("bspline", d) for d in (1, 3, 5, 8)), ops.Basis("rbf"), ops.Basis("rswaf")],
)
@pytest.mark.parametrize("centre", [0, 1000])
def test_the_kernels_bases_round_no_more_than_proofs_allow(instruction_set, basis, centre):
    grid = (centre + torch.randn(8, 24)).sort().values
    x = torch.cat([centre + 2 * torch.randn(2000, 8), grid.T])
    exact = reference.expand(x.double(), grid.double(), basis)
    assert (ops.expand(x, grid, basis) - exact).abs().max() < Rounding.of(x, 0).basis / 2


def test_bounds_hold_where_float32_loses_every_digit():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).requires_grad_(False)
    for layer, bias in zip(model, (1e8, -1e8), strict=True):
        layer.weight.fill_(1), layer.bias.fill_(bias)
    x = torch.tensor([[3.0]])
    low, high = output_bounds(model, x, x)
    assert model(x) == 0 and low <= 0 and high >= 3
    low, high = output_bounds(model.double(), x.double(), x.double())
    assert 2.9 < low <= 3 <= high < 3.1


def test_bounds_hold_for_a_long_sum_that_always_rounds_down(set_threads):
    set_threads(1)
    layer = KANLinear(4000, 1).requires_grad_(False)
    layer.spline_weight.zero_(), layer.base_weight.fill_(2.0**-29)
    layer.base_weight[0, :64] = 1
    x = torch.full((1, 4000), 32.0)
    low, high = output_bounds(layer, x, x)
    assert low <= layer(x) <= high and layer(x) != layer.double()(x.double())


def test_shortened_products_widen_the_bounds():
    model, x = nn.Linear(64, 8), torch.rand(32, 64)
    low, high = output_bounds(model, x, x)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        wide = output_bounds(model, x, x)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"

    short = x.bfloat16().float() @ model.weight.bfloat16().float().T + model.bias
    assert ((short < low) | (short > high)).any()
    assert (wide[0] <= short).all() and (short <= wide[1]).all()


def test_overflow_proves_nothing_for_that_sample_alone():
    model, x = KAN([2, 3, 2]), torch.tensor([[0.1, 0.2], [3e38, 3e38]])
    model.layers[0].base_weight.data.fill_(1)
    low, high = output_bounds(model, x, x)
    assert (high - low)[0].max() < 1e-3
    assert (low[1] == -math.inf).all() and (high[1] == math.inf).all()


@pytest.mark.parametrize("name", ["kan", "rbf", "kanconv_mlp", "functional"])
def test_on_a_gpu(cuda_device, name):
    model, shape = build(name)
    x = torch.rand(2, *shape).to(cuda_device)
    low, high = output_bounds(model.to(cuda_device), x - 0.01, x + 0.01)
    for y in (model(x), model(x - 0.01), model(x + 0.01)):
        assert low.device == x.device and (low <= y).all() and (y <= high).all()


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_no_slope_exceeds_the_lipschitz_bound(name, norm):
    model, shape = build(name, uneven=True)
    x = 1.5 * torch.randn(40, *shape).double()
    jacobians = torch.func.vmap(torch.func.jacrev(lambda z: model(z[None]).flatten()))
    model.double()
    steepest = torch.linalg.matrix_norm(jacobians(x).flatten(2), 2 if norm == "l2" else math.inf)
    bound = lipschitz(model, shape, norm)
    assert 0 < steepest.max() <= bound.model < math.inf
    assert bound.model <= math.prod(bound.layers.values()) * (1 + 1e-6)
    assert bound.layers.keys() <= dict(model.named_modules()).keys()


@pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])
def test_one_layers_lipschitz_bound_is_reached(basis):
    layer = KANLinear(3, 2, basis=basis).double()
    layer.spline_weight.data.normal_()
    x = torch.linspace(-8, 8, 4001).double()[:, None].repeat(1, 3)
    slopes = torch.func.vmap(torch.func.jacrev(layer))(x)
    reached = slopes.abs().amax(0).sum(1).max()
    assert reached <= lipschitz(layer, (3,)).layers[""] < 1.02 * reached


def test_a_mean_may_overflow_before_it_divides():
    x = torch.full((1, 1, 16), 5e37)
    assert output_bounds(nn.AvgPool1d(16), x, x)[1] == math.inf
