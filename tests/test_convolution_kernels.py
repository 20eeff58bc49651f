"""The convolution op against the float64 reference, on the CPU kernels and on the CUDA backend."""

from functools import partial

import pytest
import torch
from cases import (
    BASES,
    CUBIC,
    LAYOUTS,
    KernelCalls,
    assert_matches_reference,
    assert_near,
    convolutions,
    family,
    random_convolution,
    results,
    sliding,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from kanext import ops
from kanext.ops import Basis, library
from kanext.ops.call import Convolution
from kanext.ops.cpu import patches
from kanext.ops.cuda import cublas, cudnn
from kanext.ops.cuda.operation import Operation

each_basis = pytest.mark.parametrize("basis", BASES, ids=family)
any_convolution = given(
    case=convolutions(),
    basis=st.sampled_from([*BASES, Basis("bspline", 1), Basis("bspline", 5)]),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
with_fixtures = partial(settings, suppress_health_check=[HealthCheck.function_scoped_fixture])


def check(case, basis, options, device="cpu", dtype=torch.float64, size=8):
    shape, outputs, kernel, geometry = case
    tensors = random_convolution(basis, shape, outputs, kernel, geometry.groups, size, dtype)
    x, grid, weight, scaler, base = (tensor.to(device) for tensor in tensors)
    one_grid, scaled, based = options
    tensors = [
        x,
        grid[0] if one_grid else grid,
        weight,
        scaler if scaled else None,
        base if based else None,
    ]
    assert_matches_reference(tensors, basis, geometry=geometry)


# Narrow layers run along the pixels if their grid is coarse, and along the outputs if it is fine.
each_way = pytest.mark.parametrize("size", [8, 120])


@each_way
@with_fixtures(max_examples=80)
@any_convolution
def test_any_convolution(instruction_set, monkeypatch, size, case, basis, options):
    monkeypatch.setattr(patches, "suits", lambda call: False)
    check(case, basis, options, size=size)


@pytest.mark.parametrize("chunk_values", [1, 500, patches.CHUNK_VALUES])
@with_fixtures(max_examples=60)
@any_convolution
def test_any_convolution_by_patches(monkeypatch, chunk_values, case, basis, options):
    monkeypatch.setattr(patches, "suits", lambda call: True)
    monkeypatch.setattr(patches, "CHUNK_VALUES", chunk_values)
    shape, outputs, kernel, geometry = case
    check((shape, outputs, kernel, geometry._replace(groups=1)), basis, options)


@pytest.mark.parametrize(
    ("shape", "kernel", "geometry"),
    [
        ((9, 2, 64), (64,), sliding(1, padding=0)),
        ((9, 2, 5, 5), (3, 3), sliding(2, padding=6, dilation=6)),
        ((1, 2, 900), (5,), sliding(1, stride=3)),
    ],
)
def test_a_gpus_chunks_keep_to_their_budget(emulated_gpu, monkeypatch, shape, kernel, geometry):
    monkeypatch.setattr(cublas, "CHUNK_BYTES", 16_000)
    call = Convolution(*random_convolution(CUBIC, shape, 3, kernel), *CUBIC, *geometry)
    expanded = cudnn.ExpandedConvolution(Operation(call, torch.empty(call.shape)), call)
    sizes = [expanded.expand_basis(chunk).nbytes for chunk in expanded.split_pixels()]
    assert 8000 < max(sizes) <= 16_000


@pytest.mark.parametrize("chunk_bytes", [1, 20_000, cublas.CHUNK_BYTES])
@with_fixtures(max_examples=15)
@any_convolution
def test_any_convolution_in_chunks(cuda_device, monkeypatch, chunk_bytes, case, basis, options):
    monkeypatch.setattr(cublas, "CHUNK_BYTES", chunk_bytes)
    with ops.use_cuda_route("cublas"):
        check(case, basis, options, cuda_device)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
@pytest.mark.parametrize(
    "case",
    [
        ((1, 2, 70, 90), 1, (3, 3), sliding(2)),  # bands
        ((1, 19, 7, 7), 130, (3, 3), sliding(2)),  # channels, and several blocks of columns
        ((37, 3, 17, 16), 5, (3, 3), sliding(2, padding=0)),  # images
        ((3, 6, 33, 31), 6, (3, 3), sliding(2, stride=2, groups=6)),
        ((1, 1, 90), 1, (2101,), sliding(1, padding=1040)),  # more taps than a block has columns
        ((1, 3, 11, 12, 13), 4, (3, 3, 3), sliding(3, zeros=False)),
        ((2, 4, 16, 16), 9, (1, 1), sliding(2, padding=0)),  # the padding's row starts a block
    ],
    ids=str,
)
@each_way
def test_every_way_to_share_out_the_work(instruction_set, set_threads, threads, case, size):
    set_threads(threads)
    check(case, CUBIC, (False, True, True), dtype=torch.float32, size=size)


@each_basis
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(device, basis, dtype):
    check(
        ((2, 4, 9, 8), 6, (3, 2), sliding(2, groups=2)), basis, (False, True, True), device, dtype
    )


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides(device, layout):
    tensors = [layout(t.to(device)) for t in random_convolution(CUBIC, (2, 3, 6, 11), 4, (3, 3))]
    assert_matches_reference(
        tensors, CUBIC, layout(torch.randn(2, 4, 6, 11, device=device)), sliding(2)
    )


@pytest.mark.parametrize(
    ("size", "layout"), [((6, 7), torch.channels_last), ((4, 5, 6), torch.channels_last_3d)]
)
def test_channels_last_stays_channels_last(device, monkeypatch, size, layout):
    monkeypatch.setattr(patches, "CHUNK_VALUES", 1)
    x, *rest = (t.to(device) for t in random_convolution(CUBIC, (2, 3, *size), 4, [3] * len(size)))
    x, geometry = x.contiguous(memory_format=layout), sliding(len(size))
    assert ops.convolution(x, *rest, CUBIC, geometry).is_contiguous(memory_format=layout)
    assert_matches_reference([x, *rest], CUBIC, geometry=geometry)


@each_basis
@pytest.mark.parametrize("zeros", [True, False])
def test_gradcheck_and_gradgradcheck(device, basis, zeros):
    tensors = random_convolution(basis, (1, 2, 3, 3), 2, (2, 2), 2, 4, torch.float64)
    tensors = [t.to(device).requires_grad_(n != 1) for n, t in enumerate(tensors)]
    convolution = partial(
        ops.convolution, basis=basis, geometry=sliding(2, 2, groups=2, zeros=zeros)
    )
    # cuDNN may add in any order.
    assert gradcheck(
        convolution, tensors, fast_mode=True, nondet_tol=1e-12 * (device.type == "cuda")
    )
    assert gradgradcheck(
        convolution, tensors, fast_mode=True, nondet_tol=1e-12 * (device.type == "cuda")
    )


def test_a_trained_grid():
    tensors = random_convolution(CUBIC, (1, 2, 4), 2, (2,), size=4, dtype=torch.float64)
    convolution = partial(ops.convolution, basis=CUBIC, geometry=sliding(1))
    assert gradcheck(convolution, [tensor.requires_grad_() for tensor in tensors])


def test_each_gradient_alone(device):
    tensors = [t.to(device) for t in random_convolution(CUBIC, (2, 3, 6, 5), 4, (3, 3))]
    convolution = partial(ops.convolution, geometry=sliding(2, stride=2))
    grad_y = torch.randn(2, 4, 3, 3, device=device)
    expected = results(convolution, tensors, CUBIC, grad_y)[1:]
    for index, wanted in zip([0, 2, 3, 4], expected, strict=True):
        leaves = [t.detach().requires_grad_(n == index) for n, t in enumerate(tensors)]
        with KernelCalls() as kernels:
            convolution(*leaves, CUBIC).backward(grad_y)
        assert kernels.names == ["convolve", "convolve_backward"]
        assert sum(kernels.calls[1][1][1]) == 1
        assert_near(leaves[index].grad, wanted, 1e-6)


@each_way
def test_nan_reaches_only_the_outputs_that_meet_it_and_runs_repeat(instruction_set, size):
    x, *rest = random_convolution(CUBIC, (2, 3, 40, 41), 4, (3, 3), size=size)
    convolution, grad_y = partial(ops.convolution, geometry=sliding(2)), torch.randn(2, 4, 40, 41)
    clean = results(convolution, [x, *rest], CUBIC, grad_y)
    assert all(map(torch.equal, clean, results(convolution, [x, *rest], CUBIC, grad_y)))
    x[1, 2, 5, 40] = torch.nan
    y, grad_x, *_ = results(convolution, [x, *rest], CUBIC, grad_y)
    clean[0][1, :, 4:7, 39:] = clean[1][1, 2, 5, 40] = torch.nan
    torch.testing.assert_close([y, grad_x], clean[:2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_operators_pass_opcheck(layout):
    x, *rest = random_convolution(CUBIC, (2, 3, 5, 5), 4, (3, 3))
    tensors, settings = [x.contiguous(memory_format=layout), *rest], (*CUBIC, *sliding(2))
    backward = torch.randn(2, 4, 5, 5), [True] * 4, *tensors, *settings
    torch.library.opcheck(library.convolve_backward.registered, backward)
    leaves = [tensor.requires_grad_(n != 1) for n, tensor in enumerate(tensors)]
    bias = torch.randn(4, requires_grad=True)
    torch.library.opcheck(library.convolve.registered, (*leaves, bias, x.dtype, *settings))
