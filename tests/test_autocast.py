"""Under autocast, every layer returns what `nn.Linear` returns."""

from functools import partial

import pytest
import torch
from cases import TOLERANCE, assert_near
from torch import nn

import kanext

LAYERS = {
    "linear": partial(kanext.KANLinear, 6, 4, bias=True),
    "gelu": partial(kanext.KANLinear, 6, 4, bias=True, base_activation=nn.GELU),
    "degree 7": partial(kanext.KANLinear, 6, 4, spline_order=7, bias=True),
    "custom basis": partial(
        kanext.KANLinear, 6, 4, basis=lambda u, n: (u[..., None] * torch.arange(n).to(u)).cos()
    ),
    "widening": partial(kanext.KANLinear, 6, 4, widen_grid=True),
    "fastkan": partial(kanext.FastKANLayer, 6, 4),
    "fasterkan": partial(kanext.FasterKANLayer, 6, 4),
    "convolution": partial(kanext.KANConv1d, 5, 4, 3),
    "gelu convolution": partial(kanext.KANConv1d, 5, 4, 3, base_activation=nn.GELU),
    "shared convolution": partial(kanext.KANConv1d, 5, 10, 3, shared=True),
}


@pytest.mark.parametrize("create_layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dtypes_and_values(device, create_layer, dtype, x_dtype):
    layer = create_layer().to(device)
    x = torch.randn(7, 5, 6).to(device, x_dtype).requires_grad_()
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]

    def run_passes(x):
        y = layer(x)
        return [y, *torch.autograd.grad(y.float().square().sum(), leaves)]

    expected = run_passes(x.float())
    for _ in range(2):  # the second call uses the cached checks of the first
        with torch.autocast(device.type, dtype):
            actual = run_passes(x)
        assert [tensor.dtype for tensor in actual] == [dtype, *(leaf.dtype for leaf in leaves)]
        for result, target in zip(actual, expected, strict=True):
            assert_near(result, target, max(TOLERANCE[dtype], TOLERANCE[x_dtype]))
    assert layer(x.float()).dtype == torch.float32


def test_float64_is_left_alone(device):
    layer, x = kanext.KANLinear(6, 4).to(device).double(), torch.randn(7, 6).to(device).double()
    with torch.autocast(device.type):
        y = layer(x)
        with pytest.raises(TypeError, match=r"float32 but .* is torch.float64"):
            layer(x.float())
    assert torch.equal(y, layer(x))


def test_dtypes_mix_only_under_autocast(device):
    layer, x = kanext.KANLinear(6, 4).to(device), torch.randn(7, 6).to(device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    with pytest.raises(TypeError, match=r"bfloat16 but the weight is torch\.float32"):
        layer(x)


def test_a_cached_call_follows_a_change_of_the_autocast_dtype(device):
    layer, x = kanext.KANLinear(64, 64).to(device), torch.randn(300, 64).to(device).half()
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device.type, dtype):
            y = layer(x)
        assert y.dtype == dtype
        assert_near(y, layer(x.float()), TOLERANCE[dtype])


def test_second_derivatives(device):
    layer, x = kanext.KANLinear(6, 4, bias=True).to(device), torch.randn(7, 6).to(device).bfloat16()

    def compute_gradients(x):
        (grad_x,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(grad_x.float().square().sum(), [x, layer.spline_weight])

    expected = compute_gradients(x.float())
    with torch.autocast(device.type, torch.bfloat16):
        for result, target in zip(compute_gradients(x), expected, strict=True):
            assert_near(result, target, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("name", ["linear", "convolution"])
def test_compiled_layers(device, name):
    layer, x = LAYERS[name]().to(device), torch.randn(7, 5, 6).to(device).bfloat16()
    torch.compiler.reset()

    def run_passes(module):
        with torch.autocast(device.type, torch.bfloat16):
            y = module(x.requires_grad_())
        return y, *torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()])

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_passes(compiled), run_passes(layer))
