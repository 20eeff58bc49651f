"""The convolution layers, against `nn.Conv`, an unfolded `KANLinear` and recorded cases."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import TOLERANCE, KernelCalls, assert_near
from torch import nn

import kanext
from kanext import KANConv1d, KANConv2d, KANConv3d, KANLinear

PAIRS = {1: (KANConv1d, nn.Conv1d), 2: (KANConv2d, nn.Conv2d), 3: (KANConv3d, nn.Conv3d)}
WEIGHTS = ["base_weight", "spline_weight", "spline_scaler"]


def lively(layer):
    """Start values are so small that they would hide a wrong spline."""
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer.double()


@pytest.mark.parametrize("axes", PAIRS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stride": 2, "padding": 1},
        {"padding": "valid", "groups": 2, "bias": False},
        {"padding": "same", "dilation": 3},
        {"padding": "same", "padding_mode": "reflect"},
        {"padding": 2, "padding_mode": "replicate", "stride": 3},
        {"padding": 1, "padding_mode": "circular", "groups": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [(2,), (), (0,)], ids=["batch", "unbatched", "empty"])
def test_straight_curves_give_torchs_convolution(axes, settings, batch):
    ours, theirs = (kind(4, 6, (2, 3, 2)[:axes], **settings).double() for kind in PAIRS[axes])
    with torch.no_grad():
        # B-splines weighted by the middles of their supports sum to x.
        ours.spline_weight.copy_(ours.grid[0, 2:-2])
        ours.spline_scaler.copy_(theirs.weight.movedim(1, -1))
        ours.base_weight.zero_()
    ours.bias = theirs.bias
    x = (torch.rand(*batch, 4, *(7, 8, 9)[:axes]).double() * 2 - 1).requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # torch remarks on uneven padding
        y, expected = ours(x), theirs(x)
    assert_near(y, expected, 1e-6)
    assert_near(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (y, expected)), 1e-5)


@pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])
@pytest.mark.parametrize("activation", [nn.SiLU, nn.Sigmoid])
def test_it_is_a_linear_layer_on_each_patch(basis, activation):
    options = {"basis": basis, "base_activation": activation, "bias": True}
    layer = lively(KANConv2d(3, 4, (3, 2), (2, 1), (1, 2), **options))
    linear = KANLinear(18, 4, **options).double()
    state = {name: getattr(layer, name).movedim(3, 1).flatten(1, 3) for name in WEIGHTS}
    linear.load_state_dict(state | {"grid": linear.grid, "bias": layer.bias})
    x = torch.randn(2, 3, 7, 6).double()
    patches = F.unfold(x, (3, 2), padding=(1, 2), stride=(2, 1))
    assert_near(layer(x).flatten(2), linear(patches.mT).mT, 1e-12)


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Sigmoid])
def test_ignored_padding_adds_nothing(activation):
    options = {"padding": 4, "bias": False, "base_activation": activation}
    layer = lively(KANConv1d(2, 3, 3, padding_mode="ignore", **options))
    y = layer(torch.zeros(1, 2, 5).double())
    assert not y[..., :2].any() and y[..., 2:-2].all()


def test_shared_kernels_are_a_depthwise_convolution_with_tied_weights():
    shared, depthwise = (
        lively(KANConv2d(3, 15, 3, shared=True)),
        KANConv2d(3, 15, 3, groups=3).double(),
    )
    state = {name: torch.cat([getattr(shared, name)] * 3) for name in WEIGHTS}
    depthwise.load_state_dict(state | {"grid": depthwise.grid, "bias": shared.bias})
    x = torch.randn(2, 3, 6, 7).double()
    for images in (x, x[0], x[:0], x.contiguous(memory_format=torch.channels_last)):
        assert_near(shared(images), depthwise(images), 1e-12)


def recorded(shared, name):
    with np.load(shared / "golden" / f"{name}.npz") as file:
        return {key: torch.from_numpy(file[key]) for key in file if key != "meta"}


def assert_reproduces(case, model, layer, weights, dtype, tolerance):
    """weights(prefix) gives {name: tensor} in kanext's shapes, from "state/" or "grad/"."""
    layer.load_state_dict(weights("state/") | {"grid": layer.grid})
    x = case["x"].to(dtype).requires_grad_()
    with KernelCalls() as kernels:
        y = model.to(dtype)(x)
        y.backward(case["grad_y"].to(dtype))
    assert kernels.names == ["convolve", "convolve_backward"]
    assert_near(y, case["y"], tolerance, "y")
    assert_near(x.grad, case["grad_x"], tolerance, "grad x")
    for name, expected in weights("grad/").items():
        assert_near(getattr(layer, name).grad, expected, tolerance, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("convolutional-kans", {"in_channels": 2, "out_channels": 3, "padding": 1}),
        ("convolutional-kans-shared", {"in_channels": 3, "out_channels": 15, "shared": True}),
    ],
)
def test_convolutional_kans(shared, instruction_set, name, arguments, dtype):
    case, layer = recorded(shared, name), KANConv2d(kernel_size=3, bias=False, **arguments)
    layer.grid.copy_(case["state/convs.0.conv.grid"][0])
    outputs, _, _, inputs = layer.base_weight.shape

    def weights(prefix):
        def stacked(key):  # that library has a 9 → 1 layer for each output and input channel
            each = torch.cat(
                [case[f"{prefix}convs.{n}.conv.{key}"] for n in range(outputs * inputs)]
            )
            return each.unflatten(1, (3, 3)).unflatten(0, (outputs, inputs)).movedim(1, 3)

        return {key: stacked(key) for key in WEIGHTS}

    assert_reproduces(case, layer, layer, weights, dtype, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_torch_conv_kan(shared, instruction_set, dtype):
    case = recorded(shared, "torch-conv-kan")
    layer = KANConv2d(
        4,
        6,
        3,
        2,
        1,
        groups=2,
        bias=False,
        padding_mode="ignore",
        base_activation=nn.GELU,
        enable_standalone_scale_spline=False,
    )
    layer.grid.copy_(torch.linspace(-2.2, 2.2, 12))
    prelu = nn.PReLU(6)
    prelu.weight.data = torch.cat([case[f"state/prelus.{n}.weight"].expand(3) for n in range(2)])

    def weights(prefix):
        base, spline = (
            torch.cat([case[f"{prefix}{key}_conv.{n}.weight"] for n in range(2)])
            for key in ("base", "spline")
        )
        return {
            "base_weight": base.movedim(1, -1),
            "spline_weight": spline.movedim(1, -1).unflatten(-1, (2, 8)),
        }

    # That library subtracts its knots in float32 whatever the dtype, which shows in the record.
    tolerance = TOLERANCE[dtype] if dtype == torch.float32 else 2 * torch.finfo(torch.float32).eps
    model = nn.Sequential(layer, nn.InstanceNorm2d(6), prelu)
    assert_reproduces(case, model, layer, weights, dtype, tolerance)


def test_the_function_equals_the_module():
    layer, x = (
        lively(KANConv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect")),
        torch.randn(2, 4, 7, 7).double(),
    )
    parameters = layer.spline_weight, layer.spline_scaler, layer.base_weight, layer.bias
    y = kanext.functional.kan_conv(
        x, layer.grid, *parameters, stride=2, padding=1, groups=2, padding_mode="reflect"
    )
    assert torch.equal(y, layer(x))


def test_backward_keeps_only_the_input_and_the_state():
    layer, x = KANConv2d(4, 5, 3, padding=1), torch.randn(2, 4, 6, 6, requires_grad=True)
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.data_ptr()), lambda t: t):
        layer(x)
    assert kept <= {tensor.data_ptr() for tensor in (x, *layer.state_dict().values())}


def test_start_values_scale_with_the_taps():
    layer = KANConv2d(50, 60, 2, groups=2)  # 100 edges into each output
    for weight in (layer.base_weight, layer.spline_scaler):
        assert weight.abs().max().item() == pytest.approx(0.1, rel=1e-2)


@pytest.mark.parametrize("options", [{"groups": 2}, {"shared": True}], ids=str)
def test_update_grid_keeps_the_function_also_in_the_padding(options):
    layer = lively(KANConv2d(4, 8, 3, padding=1, **options))
    x = torch.rand(5, 4, 9, 9).double() * 0.04 + torch.linspace(0.03, 0.15, 4)[:, None, None]
    before = layer(x)  # all within the cell around 0
    layer.update_grid(x)
    assert layer.grid[:, 3].min() > -0.02 and layer.grid[:, -4].max() < 0.21
    assert_near(layer(x), before, 1e-3)


def test_copies_compilers_transforms_and_autocast():
    layer, x = KANConv2d(3, 4, 3, 2, 1), torch.randn(2, 3, 6, 6, requires_grad=True)
    y, leaves = layer(x), [x, *layer.parameters()]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x).square().sum(), leaves) for f in (compiled, layer))
    )
    for twin in (
        copy.deepcopy(layer),
        torch.export.export(layer, (x.detach(),)).module(),
        torch.func.vmap(layer),
    ):
        torch.testing.assert_close(twin(x), y)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), y.bfloat16())
    assert layer.to("meta")(x.to("meta")).shape == y.shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel_size": 0}, "kernel_size"),
        ({"kernel_size": (3, 3, 3)}, "kernel_size"),
        ({"stride": 1.5}, "stride"),
        ({"padding": -1}, "padding"),
        ({"padding": "full"}, "'same', 'valid'"),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"padding_mode": "mirror"}, "padding_mode"),
        ({"groups": 3}, r"multiples of groups \(3\)"),
        ({"shared": True}, "multiples of in_channels"),
        ({"shared": True, "groups": 2}, "groups cannot be 2"),
        ({"basis": "fourier"}, "basis"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        KANConv2d(4, 6, **{"kernel_size": 3} | arguments)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(2, 3, 9, 9), ValueError, r"\(2, 3, 9, 9\), but \(batch, 4, height, width\)"),
        (torch.zeros(9, 9), ValueError, "expected"),
        (torch.zeros(2, 4, 0, 9), ValueError, "no empty axis"),
        (torch.zeros(2, 4, 9, 2), ValueError, r"\(9, 2\), but the kernel needs \(3, 3\)"),
        (torch.zeros(2, 4, 9, 9).double(), TypeError, "float64 but the weight is torch.float32"),
        (np.zeros((2, 4, 9, 9)), TypeError, "not ndarray"),
    ],
)
def test_bad_inputs_are_named(x, error, message):
    with pytest.raises(error, match=message):
        KANConv2d(4, 6, 5, padding=1)(x)


@pytest.mark.parametrize("axes", PAIRS)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.channels_last_3d], ids=str)
def test_a_memory_format_leaves_the_weights_alone(axes, layout):
    layer, x = PAIRS[axes][0](4, 6, 3), torch.randn(2, 4, *[5] * axes)
    before = layer(x)
    layer.to(torch.float64, memory_format=layout).share_memory()
    assert all(p.is_contiguous() and p.is_shared() for p in layer.parameters())
    assert_near(layer(x.double()), before, 1e-5)


def test_shared_kernels_take_an_activation_that_differs_by_channel():
    layer = KANConv1d(2, 2, 1, shared=True, base_activation=lambda: nn.PReLU(2))
    layer.base_activation.weight.data = torch.tensor([1.0, 3.0])
    y = layer(torch.full((1, 2, 1), -5.0))  # beyond the splines
    assert_near(y.flatten(), layer.base_weight.flatten() * torch.tensor([-5.0, -15.0]), 1e-6)
