"""What only a real GPU can show."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from cases import (
    CUBIC,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    random_convolution,
    random_layer,
    results,
    sliding,
)

from kanext import ops
from kanext.ops import reference
from kanext.ops.cuda.device import get_gpu

pytestmark = pytest.mark.filterwarnings("error:kanext's .* algorithm is off:RuntimeWarning")


@pytest.fixture(params=["default", "cublas", "gather", "mma", "wgmma"])
def route(request, gpu):
    is_default = request.param == "default"
    if get_gpu(0).feature_level < {"mma": 80, "wgmma": 90}.get(request.param, 0):
        pytest.skip(f"this GPU or build has no {request.param}")
    with contextlib.nullcontext() if is_default else ops.use_cuda_route(request.param):
        yield request.param


def half_layer(device, rows=300, inputs=40, outputs=72):
    """float16, which every route takes, and a gradient of y."""
    tensors = random_layer(CUBIC, rows, inputs, outputs, dtype=torch.float16)
    return [t.to(device) for t in tensors], torch.randn(rows, outputs, device=device).half()


def passes(tensors, grad_y):
    return results(ops.layer, tensors, CUBIC, grad_y)


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")


@pytest.mark.parametrize("shape", [(64, 3072, 256), (3001, 197, 197), (50_000, 2, 5)], ids=str)
def test_large_layers_are_right_and_repeat_to_the_bit(gpu, route, shape):
    tensors, grad_y = half_layer(gpu, *shape)
    assert_matches_reference(tensors, CUBIC, grad_y)
    assert all(map(torch.equal, passes(tensors, grad_y), passes(tensors, grad_y)))


def test_a_side_stream(gpu, route):
    (x, *rest), grad_y = half_layer(gpu)
    expected = passes([x, *rest], grad_y)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still read zeros
        late.copy_(x)
        found = passes([late, *rest], grad_y)
    stream.synchronize()
    assert all(map(torch.equal, found, expected))


def test_only_the_first_call_waits_for_the_gpu(gpu, route):
    tensors, grad_y = half_layer(gpu)
    for _ in range(2):
        passes(tensors, grad_y)
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    passes(tensors, grad_y)
    assert not slept.query()


def test_graph_capture(gpu, route):
    (x, *rest), grad_y = half_layer(gpu)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        passes([x, *rest], grad_y)  # the warm-up that torch asks for
    with torch.cuda.graph(graph, stream=stream):
        found = passes([x, *rest], grad_y)
    x.neg_()
    graph.replay()
    doubles = [tensor.double() for tensor in (x, *rest)]
    expected = results(reference.layer, doubles, CUBIC, grad_y.double())
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted, TOLERANCE[torch.float16])


@pytest.mark.parametrize("shape", [(40_000, 64, 264), (300, 5000, 40), (300, 40, 5000)], ids=str)
def test_long_float32_sums_keep_float32_accuracy(gpu, route, shape):
    """Positive terms, on which the tensor cores' truncation cannot cancel."""
    x, grid, *parameters = (tensor.to(gpu) for tensor in random_layer(CUBIC, *shape))
    tensors = [x.abs(), grid, *(parameter.abs() for parameter in parameters)]
    grad_y = torch.rand(shape[::2], device=gpu)
    expected = results(reference.layer, [t.double() for t in tensors], CUBIC, grad_y.double())
    for actual, target in zip(passes(tensors, grad_y), expected, strict=True):
        assert_near(actual, target, TOLERANCE[torch.float32])


def test_more_than_two_billion_elements(gpu, route):
    need_memory(24)
    (few, *rest), few_grad_y = half_layer(gpu, 100, 64, 64)
    rows = 2**25 + 100
    x, grad_y = few.new_zeros(rows, 64), few.new_zeros(rows, 64)
    x[-100:], grad_y[-100:] = few, few_grad_y
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y, grad_x, *gradients = passes([x, *rest], grad_y)
    assert torch.cuda.max_memory_allocated() - before < y.nbytes + grad_x.nbytes + 2**29
    doubles = [tensor.double() for tensor in (few, *rest)]
    expected = results(reference.layer, doubles, CUBIC, few_grad_y.double())
    for actual, wanted in zip([y[-100:], grad_x[-100:], *gradients], expected, strict=True):
        assert_near(actual, wanted, TOLERANCE[torch.float16])


def test_an_expansion_of_more_than_two_billion_elements(gpu):
    need_memory(8)
    x = torch.randn(2**28 + 100, device=gpu, dtype=torch.float16)
    knots = torch.linspace(-2, 2, 12, device=gpu).half()
    expected = reference.expand(x[-100:].double(), knots.double(), CUBIC)
    assert_near(ops.expand(x, knots, CUBIC)[-100:], expected, TOLERANCE[torch.float16])


def test_a_new_thread_and_the_last_device(gpu):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    tensors, grad_y = half_layer(device)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(assert_matches_reference, tensors, CUBIC, grad_y).result()
    assert_matches_reference(tensors, CUBIC, grad_y)
    assert torch.cuda.current_device() == 0


def test_float16_sums_stay_wide_when_torch_may_narrow_its_own(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    tensors, grad_y = half_layer(gpu)
    with ops.use_cuda_route("cublas"):
        assert_matches_reference(tensors, CUBIC, grad_y)


def test_a_convolution_on_a_side_stream_and_in_a_graph(gpu, route, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, *rest = (t.to(gpu) for t in random_convolution(CUBIC, (4, 6, 12, 13), 8, (3, 3)))
    grad_y = torch.randn(4, 8, 12, 13, device=gpu)

    def run(module, *tensors):
        return results(
            partial(module.convolution, geometry=sliding(2)), tensors[1:], CUBIC, tensors[0]
        )

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(ops, grad_y, x, *rest)
    with torch.cuda.graph(graph, stream=stream):
        found = run(ops, grad_y, x, *rest)
    x.neg_()
    graph.replay()
    expected = run(reference, *(tensor.double() for tensor in (grad_y, x, *rest)))
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted, TOLERANCE[torch.float32])
