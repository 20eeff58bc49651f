"""Wrong arguments are named, and never reach a kernel."""

import pytest
import torch
import torch.nn.functional as F
from cases import CUBIC, random_layer

from kanext import KAN, FasterKANLayer, FastKANLayer, KANLinear, functional, ops
from kanext.ops import library


@pytest.mark.parametrize("layer", [KANLinear, FastKANLayer, FasterKANLayer])
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 7, dtype=torch.float64), TypeError, "float64.*float32"),
        (torch.ones(2, 7, dtype=torch.float16), TypeError, "float16.*float32"),
        (torch.ones(2, 7, dtype=torch.int64), TypeError, "int64.*float32"),
        (torch.ones(7, 2), ValueError, "is 2, but 7"),
        (torch.ones(3, 2, 14), ValueError, "is 14, but 7"),
        (torch.ones(()), ValueError, "missing, but 7"),
        (torch.ones(2, 7, device="meta"), ValueError, "meta.*cpu"),
    ],
)
def test_wrong_input(layer, x, error, message):
    with pytest.raises(error, match=message):
        layer(7, 3)(x)


@pytest.mark.parametrize("index", range(1, 5), ids=["grid", "weight", "scaler", "base"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.double(),
        lambda t: t.to("meta"),
        lambda t: t[1:],
        lambda t: t[..., 1:],
        lambda t: t[None],
    ],
    ids=["dtype", "device", "first dimension", "last dimension", "rank"],
)
def test_wrong_parameter(index, spoil):
    tensors = random_layer(CUBIC, 4, 5, 6)
    tensors[index] = spoil(tensors[index])
    with pytest.raises((TypeError, ValueError), match=r"but|must be"):
        ops.layer(*tensors, CUBIC)


def test_a_parameter_swapped_before_backward():
    layer = KANLinear(5, 6)
    y = layer(torch.randn(3, 5))
    layer.spline_scaler.data = torch.ones(1, 1)
    with pytest.raises(ValueError, match="scaler has shape"):
        y.sum().backward()


def test_operators_check_for_themselves():
    tensors = random_layer(CUBIC, 4, 5, 6)
    with pytest.raises(ValueError, match="gradient has shape"):
        library.backward.registered(torch.ones(4, 5), [True] * 4, 0, *tensors, *CUBIC)
    with pytest.raises(ValueError, match="no kernel"):
        library.expand.registered(tensors[0], tensors[1], 0, "bspline", 6, 0.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KANLinear(0, 3), "in_features"),
        (lambda: KANLinear(2, 3, grid_size=2.5), "grid_size"),
        (lambda: KANLinear(2, 3, spline_order=0), "spline_order"),
        (lambda: KANLinear(2, 3, grid_range=(1, -1)), "grid_range"),
        (lambda: KANLinear(2, 3, grid_eps=2), "grid_eps"),
        (lambda: KANLinear(2, 3, basis="fourier"), "'rswaf'.*'fourier'"),
        (lambda: KANLinear(2, 3, base_activation=F.gelu), "class such as nn.GELU"),
        (lambda: KANLinear(2, 3).curve2coeff(torch.ones(4, 2), torch.ones(4, 3)), "samples, 2, 3"),
        (lambda: KAN([4]), "layers_hidden"),
        (lambda: FastKANLayer(2, 3, num_grids=1), "num_grids"),
        (lambda: functional.bspline_basis(torch.ones(2), torch.arange(4.0)), "5 knots"),
        (lambda: functional.bspline_basis(torch.ones(2), torch.arange(9.0), derivative=-1), "-1"),
        (lambda: functional.bspline_basis(torch.arange(2), torch.arange(9)), "floating point"),
        (lambda: functional.rbf_basis(torch.ones(2), torch.ones(1)), "too few"),
        (lambda: functional.rbf_basis(torch.ones(2), torch.arange(4.0), 0), "width"),
        (lambda: ops.use_instruction_set("mmx").__enter__(), "mmx"),
    ],
)
def test_wrong_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_arrays_that_are_not_tensors():
    x = torch.zeros(2, 3).numpy()
    for layer in (KANLinear(3, 2), FastKANLayer(3, 2)):
        with pytest.raises(TypeError, match="not ndarray"):
            layer(x)
    with pytest.raises(TypeError, match="not list"):
        functional.rbf_basis(torch.zeros(3), [0.0, 1.0])


@pytest.mark.parametrize(
    ("function", "points", "message"),
    [
        ("bspline_basis", [0, 2, 1, 3, 4], "must not decrease"),
        ("bspline_basis", [0, 1, 2, 3, torch.nan], "NaN"),
        ("rbf_basis", [1, 1, 1], "give a width"),
    ],
)
def test_grids_that_define_no_basis(function, points, message):
    with pytest.raises(ValueError, match=message):
        getattr(functional, function)(torch.zeros(3), torch.tensor(points).float())


def test_a_cached_call_still_checks_the_bias():
    tensors, bias = random_layer(CUBIC, 4, 3, 2), torch.randn(4)[::2]
    expected = ops.layer(*tensors, CUBIC) + bias
    for _ in range(2):
        for layout in (bias, bias.contiguous()):
            assert torch.equal(ops.layer(*tensors, CUBIC, layout), expected)
        with pytest.raises(ValueError, match="the bias has shape"):
            ops.layer(*tensors, CUBIC, torch.ones(1))
        with pytest.raises(TypeError, match=r"the bias is torch\.float64"):
            ops.layer(*tensors, CUBIC, bias.double())
