"""How an algorithm is selected and self-tested, on the emulator."""

import subprocess
import sys
import types
from functools import partial

import pytest
import torch
from cases import CUBIC, assert_matches_reference, random_convolution, random_layer, sliding

import kanext
from kanext import _native, ops
from kanext.ops.cuda import cublas, device, selection
from kanext.ops.cuda.algorithms import ALGORITHMS
from kanext.ops.cuda.operation import FORWARD, PASS_NAMES

SMALL_SHAPE, LARGE_SHAPE = (40, 5, 6), (4200, 16, 16)


@pytest.fixture
def forward_runs(emulated_gpu, monkeypatch):
    """(algorithm, row count) for each forward pass, self-tests included."""
    runs = []

    def record(name, run, operation, pass_index, *args):
        if pass_index == FORWARD:
            runs.append((name, operation.call.sizes.rows))
        return run(operation, pass_index, *args)

    for name, algorithm in ALGORITHMS.items():
        run = partial(record, name, algorithm.run)
        proxy = types.SimpleNamespace(is_supported=algorithm.is_supported, run=run)
        monkeypatch.setitem(ALGORITHMS, name, proxy)
    return runs


def inject_error(monkeypatch, name, faulty_pass, corrupt=lambda result: result[-1].mul_(1.1)):
    run = ALGORITHMS[name].run

    def run_and_corrupt(operation, pass_index, *args):
        workspace_bytes = run(operation, pass_index, *args)
        if pass_index == faulty_pass:
            corrupt([operation.y, *operation.gradients][pass_index])
        return workspace_bytes

    monkeypatch.setattr(ALGORITHMS[name], "run", run_and_corrupt)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_fixed_rule_selects_after_one_self_test(forward_runs, request, is_deterministic):
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(is_deterministic)
    for shape in [SMALL_SHAPE, (50, 7, 5), LARGE_SHAPE, LARGE_SHAPE]:
        ops.layer(*random_layer(CUBIC, *shape), CUBIC)
    assert forward_runs == [
        *[("gather", row_count) for row_count in (150, 150, 40, 50)],
        *[("mma", row_count) for row_count in (150, 150, 4200, 4200)],
    ]


@pytest.mark.parametrize(("feature_level", "name"), [(0, "cublas"), (80, "mma"), (90, "mma")])
def test_a_gpu_gets_only_instructions_that_it_has_and_that_cannot_hang(
    forward_runs, emulated_gpu, feature_level, name
):
    emulated_gpu.native = *emulated_gpu.native[:3], feature_level
    ops.layer(*random_layer(CUBIC, *LARGE_SHAPE), CUBIC)
    assert forward_runs == [(name, 150), (name, 150), (name, 4200)]


def test_a_later_pass_is_one_native_call(emulated_gpu, monkeypatch):
    tensors, names = random_layer(CUBIC, *LARGE_SHAPE), []
    ops.layer(*tensors, CUBIC)
    kernels = emulated_gpu.kernels

    class Recorder:
        def __getattr__(self, name):
            names.append(name)
            return getattr(kernels, name)

    monkeypatch.setattr(emulated_gpu, "kernels", Recorder())
    ops.layer(*tensors, CUBIC)
    assert names == ["run_pass"]


def test_tf32_is_used_only_where_torch_allows_it(emulated_gpu, allow_tf32):
    tensors = random_layer(CUBIC, *LARGE_SHAPE)
    expected = ops.layer(*(tensor.double() for tensor in tensors), CUBIC)
    assert (ops.layer(*tensors, CUBIC) - expected).abs().max() < 1e-4
    allow_tf32()
    assert (ops.layer(*tensors, CUBIC) - expected).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("pass", False),
        ("torch.backends.cuda.matmul.allow_tf32 = True", True),
        ("torch.set_float32_matmul_precision('high')", True),
        ("torch.backends.fp32_precision = 'tf32'", True),
    ],
)
def test_every_spelling_of_the_tf32_setting(statement, allowed):
    script = f"import torch, kanext.ops.cuda.device as gpu; {statement}; print(gpu.allows_tf32())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(
        allowed
    )


def test_graph_capture_needs_a_warm_up(emulated_gpu, monkeypatch):
    tensors = random_layer(CUBIC, *SMALL_SHAPE)
    expected = ops.layer(*tensors, CUBIC)
    monkeypatch.setattr(emulated_gpu, "is_capturing", lambda: True)
    assert torch.equal(ops.layer(tensors[0][:9], *tensors[1:], CUBIC), expected[:9])
    with pytest.raises(RuntimeError, match="once before capturing"):
        ops.layer(*(tensor.double() for tensor in tensors), CUBIC)


@pytest.mark.parametrize("pass_index", range(3), ids=PASS_NAMES)
@pytest.mark.parametrize(
    "corrupt",
    [lambda result: result[-1].mul_(1.1), lambda result: result[0].fill_(torch.nan)],
    ids=["a wrong edge", "NaN"],
)
def test_a_wrong_algorithm_is_reported_and_never_used(
    emulated_gpu, monkeypatch, pass_index, corrupt
):
    inject_error(monkeypatch, "gather", pass_index, corrupt)
    with pytest.warns(RuntimeWarning, match=f"gather algorithm is off .* {PASS_NAMES[pass_index]}"):
        assert_matches_reference(random_layer(CUBIC, *SMALL_SHAPE), CUBIC)
    assert_matches_reference(random_layer(CUBIC, 9, 20, 7), CUBIC)


def test_convolutions_have_their_own_self_test(emulated_gpu, monkeypatch):
    ops.layer(*random_layer(CUBIC, *SMALL_SHAPE), CUBIC)
    inject_error(monkeypatch, "gather", FORWARD)
    tensors = random_convolution(CUBIC, (2, 3, 5, 5), 6, (3, 3))
    with pytest.warns(RuntimeWarning, match="gather algorithm is off"):
        assert_matches_reference(tensors, CUBIC, geometry=sliding(2))


def test_no_right_algorithm_is_an_error(emulated_gpu, monkeypatch):
    for name in ALGORITHMS:
        inject_error(monkeypatch, name, FORWARD)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="no CUDA algorithm"):
        ops.layer(*random_layer(CUBIC, *SMALL_SHAPE), CUBIC)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"basis": "rbf"},
        {"basis": "rswaf", "grid_size": 30},
        {"grid_size": 900},
        {"spline_order": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("widths", [[1, 1], [9, 20]], ids=str)
def test_right_algorithms_are_never_rejected(emulated_gpu, dtype, options, widths):
    model = kanext.KAN(widths, dtype=dtype, **options)
    model(torch.randn(1, widths[0], dtype=dtype, requires_grad=True)).sum().backward()
    assert list(selection._verdicts.values()) == [True] * 6


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_self_tests_ignore_the_callers_data_mode_and_generator(emulated_gpu, mode):
    layer, x = kanext.KANLinear(5, 6), torch.full((40, 5), torch.nan)
    before = torch.get_rng_state()
    with mode():
        assert layer(x).isnan().all()
    assert list(selection._verdicts.values()) == [True] * 2
    assert torch.equal(torch.get_rng_state(), before)


def test_memory_does_not_grow_with_the_batch(emulated_gpu, monkeypatch):
    monkeypatch.setattr(cublas, "CHUNK_BYTES", 1 << 16)
    byte_counts, new_empty = [], torch.Tensor.new_empty

    def record(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        byte_counts.append(tensor.nbytes)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", record)
    for name in ("cublas", "gather"):
        with ops.use_cuda_route(name):
            assert_matches_reference(random_layer(CUBIC, 20_000, 4, 2), CUBIC)
    assert sorted(byte_counts)[-2:] == [160_000] * 2  # y
    assert sorted(byte_counts)[-3] <= 1 << 16


def test_a_build_without_cuda_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"without its CUDA kernels.*nvcc.*pip install"):
        device.Gpu(0, None)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("cudaErrorInsufficientDriver", "Update the driver"),
        ("cudaErrorUnsupportedPtxVersion", "Update the driver"),
        ("cudaErrorNoKernelImageForDevice", "built for 80-real.*TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_a_gpu_that_cannot_run_the_kernels_says_what_to_do(error, advice):
    def get_gpu(index):
        raise RuntimeError(f"{error}: details")

    with pytest.raises(RuntimeError, match=advice):
        device.Gpu(0, types.SimpleNamespace(get_gpu=get_gpu, ARCHITECTURES="80-real"))


@pytest.mark.skipif(_native.cuda is None, reason="built without CUDA")
def test_the_real_runtime_fails_cleanly_on_a_missing_device():
    with pytest.raises(RuntimeError, match=r"cannot run on cuda:99 \(cudaError"):
        device.Gpu(99, _native.cuda)
