"""The fused CUDA convolutions against the float64 reference, on the emulator and on a GPU."""

from functools import partial

import pytest
import torch
from cases import (
    BASES,
    CUBIC,
    LAYOUTS,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    convolutions,
    random_convolution,
    results,
    sliding,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kanext import ops
from kanext.ops import Basis, reference


@pytest.fixture
def create_tensors(cuda_device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return lambda *args, **kwargs: [t.to(cuda_device) for t in random_convolution(*args, **kwargs)]


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    case=convolutions(),
    basis=st.sampled_from([*BASES, Basis("bspline", 1)]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    size=st.sampled_from([8, 11]),
    has_base=st.booleans(),
)
def test_any_convolution(create_tensors, route, case, basis, dtype, size, has_base):
    shape, output_count, kernel, geometry = case
    *tensors, base = create_tensors(
        basis, shape, output_count, kernel, geometry.groups, size, dtype
    )
    assert_matches_reference([*tensors, base if has_base else None], basis, geometry=geometry)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [
        ((3, 3), sliding(2)),
        ((3, 3), sliding(2, padding=0)),
        ((3, 2), sliding(2, stride=2, dilation=2, zeros=False)),
        ((1, 1), sliding(2, padding=0)),
        ((1, 3), sliding(2, groups=2)),
    ],
    ids=["padded", "valid", "strided", "pointwise", "grouped"],
)
def test_channels_that_fill_vectors(create_tensors, route, dtype, layout, kernel, geometry):
    x, *rest = create_tensors(CUBIC, (2, 16, 9, 10), 32, kernel, geometry.groups, dtype=dtype)
    grad_y = torch.randn(2, 32, *geometry.output_size((9, 10), kernel)).to(x)
    x, grad_y = (tensor.contiguous(memory_format=layout) for tensor in (x, grad_y))
    assert_matches_reference([x, *rest], CUBIC, grad_y, geometry)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("padding", [0, 1])
def test_strides(create_tensors, route, layout, padding):
    tensors = [layout(tensor) for tensor in create_tensors(CUBIC, (2, 8, 6, 5), 8, (3, 3))]
    grad_y = torch.randn(2, 8, 4 + 2 * padding, 3 + 2 * padding).to(tensors[0])
    assert_matches_reference(tensors, CUBIC, layout(grad_y), sliding(2, padding=padding))


@pytest.mark.parametrize("groups", [1, 3])
def test_the_bias_under_autocast(create_tensors, route, groups):
    tensors = create_tensors(CUBIC, (2, 6, 7, 5), 9, (3, 3), groups)
    bias = (10 * torch.randn(9)).to(tensors[0]).requires_grad_()
    geometry, grad_y = sliding(2, groups=groups), torch.randn(2, 9, 7, 5).to(bias.device).bfloat16()
    with torch.autocast(bias.device.type, torch.bfloat16):
        actual = results(
            partial(ops.convolution, geometry=geometry, bias=bias), tensors, CUBIC, grad_y
        )
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16, *[torch.float32] * 4]
    doubles = [tensor.double() for tensor in tensors]
    y, *gradients = results(
        partial(reference.convolution, geometry=geometry), doubles, CUBIC, grad_y.double()
    )
    expected = [y + bias[:, None, None], *gradients, grad_y.double().sum((0, 2, 3))]
    for result, target in zip([*actual, bias.grad], expected, strict=True):
        assert_near(result, target, TOLERANCE[torch.bfloat16])


def test_nan_reaches_only_the_outputs_that_meet_it(create_tensors, cuda_device, tensor_route):
    x, *rest = create_tensors(CUBIC, (2, 3, 8, 9), 4, (3, 3))
    run = partial(results, partial(ops.convolution, geometry=sliding(2)))
    grad_y = torch.randn(2, 4, 8, 9).to(x)
    y, grad_x, *_ = run([x, *rest], CUBIC, grad_y)
    x[1, 2, 5, 8] = y[1, :, 4:7, 7:] = grad_x[1, 2, 5, 8] = torch.nan
    actual = run([x, *rest], CUBIC, grad_y)[:2]
    torch.testing.assert_close(actual, [y, grad_x], rtol=0, atol=0, equal_nan=True)
