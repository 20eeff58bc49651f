"""The CUDA kernels under sanitizers, and proof that the emulator catches what it claims to."""

import math
from pathlib import Path

import emulation
import pytest
from builds import need

ASAN, TSAN = emulation.RUNTIMES

# Of the kernels in emulator/faults.cpp, without a fault.
EXPECTED_RESULTS = {"exchange": 1.0, "mma": 24.0, "wgmma": 288.0}


@pytest.fixture(scope="module")
def run_under(tmp_path_factory):
    need("setarch")
    built = {}

    def run(sanitizers, *arguments):
        if sanitizers not in built:
            directory = tmp_path_factory.mktemp("sanitized")
            built[sanitizers] = emulation.build_emulator(directory, sanitizers)
        return emulation.run_python(built[sanitizers], sanitizers, *arguments)

    return run


@pytest.mark.parametrize("sanitizers", [ASAN, TSAN])
def test_parity_under_sanitizers(run_under, sanitizers):
    files = [
        Path(__file__).with_name(f"test_cuda_{name}.py") for name in ("parity", "convolutions")
    ]
    # float16 indexes as bfloat16 does, and RSWAF as RBF does.
    names = (
        "routes or whole_tiles or strides or tf32 or bias or expansion or higher or fill_vectors"
    )
    selection = f"emulated and ({names}) and not rswaf and not torch.float16"
    run = run_under(sanitizers, "-m", "pytest", "-xqs", "-k", selection, *files)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]
    assert "skipped" not in run.stdout


@pytest.mark.parametrize(
    ("kernel", "fault", "sanitizers", "report"),
    [
        ("exchange", "missing_barrier", TSAN, "data race"),
        ("exchange", "missing_barrier_before_reuse", TSAN, "data race"),
        ("exchange", "missing_warp_barrier", TSAN, "data race"),
        ("exchange", "divergent_barrier", ASAN, "different barriers"),
        ("exchange", "global_overrun", ASAN, "heap-buffer-overflow"),
        ("exchange", "shared_overrun", ASAN, "use-after-poison"),
        ("exchange", "misaligned_load", ASAN, "misaligned address"),
        ("mma", "misaligned_ldmatrix", ASAN, "row is misaligned"),
        ("mma", "divergent_ldmatrix", ASAN, "lanes of a warp diverge"),
        ("mma", "copy_source_overrun", ASAN, "heap-buffer-overflow"),
        ("mma", "missing_copy_commit", ASAN, "target of an incomplete copy"),
        ("mma", "missing_copy_wait", ASAN, "target of an incomplete copy"),
        ("mma", "late_copy_wait", ASAN, "target of an incomplete copy"),
        ("mma", "store_to_copy_target", ASAN, "a store overwrote the target"),
        ("mma", "unrounded_tf32", ASAN, "TF32 operand was not rounded"),
        ("mma", "invalid_tf32_metadata", ASAN, "metadata: nibble 0x9"),
        ("mma", "metadata_in_wrong_lanes", ASAN, "metadata: nibble 0 "),
        ("wgmma", "unordered_metadata", ASAN, "metadata: nibble 0x1"),
        ("wgmma", "missing_mbarrier_wait", ASAN, "target of an incomplete copy"),
        ("wgmma", "wrong_parity", ASAN, "target of an incomplete copy"),
        ("wgmma", "missing_empty_wait", TSAN, "data race"),
        ("wgmma", "missing_cluster_barrier", ASAN, "uninitialized"),
        ("wgmma", "early_exit", ASAN, "which has exited"),
        ("wgmma", "wrong_arrival_count", ASAN, "deadlock"),
        ("wgmma", "wrong_byte_count", ASAN, "deadlock"),
        ("wgmma", "wrong_named_barrier", ASAN, "threads 128 to 255: waiting at named barrier 2"),
        ("wgmma", "missing_wgmma_wait", ASAN, "exits with an incomplete wgmma"),
        ("wgmma", "early_release", ASAN, "operand B of an incomplete wgmma"),
        ("wgmma", "overwritten_a", ASAN, "operand A of an incomplete wgmma"),
        ("wgmma", "overwritten_b", ASAN, "operand B of an incomplete wgmma"),
        ("wgmma", "overwritten_accumulator", ASAN, "accumulator of an incomplete wgmma"),
        ("wgmma", "missing_wgmma_fence", ASAN, "fence_wgmma() first"),
        ("wgmma", "missing_fence_between_shapes", ASAN, "different shapes"),
        ("wgmma", "missing_proxy_fence", ASAN, "no fence_async_proxy() follows"),
    ],
)
def test_planted_faults_are_caught(run_under, kernel, fault, sanitizers, report):
    script = (
        f"from emulated_cuda import faults; run = faults.run_{kernel}; "
        f"print(run(), flush=True); run({fault!r})"
    )
    run = run_under(sanitizers, "-c", script)
    assert run.stdout == f"{EXPECTED_RESULTS[kernel]}\n", run.stderr
    assert run.returncode != 0
    assert report in run.stderr


@pytest.mark.parametrize("kernel", EXPECTED_RESULTS)
def test_kernels_without_faults(emulator, kernel):
    assert getattr(emulator.faults, f"run_{kernel}")() == EXPECTED_RESULTS[kernel]


def test_unwritten_shared_memory_is_poisoned(emulator):
    assert math.isnan(emulator.faults.run_exchange("unwritten_shared"))


def test_accumulator_is_poisoned_until_the_wait(emulator):
    assert math.isnan(emulator.faults.run_wgmma("early_accumulator_read"))


def test_wrong_metadata_selects_other_elements(emulator):
    assert emulator.faults.run_mma("wrong_metadata") == 8


def test_accumulation_truncates_toward_zero(emulator):
    # The product is 24. Floats are 32 apart above 2**28, and 128 apart below 2**31.
    assert emulator.faults.run_mma(initial_sum=2**28) == 2**28
    assert emulator.faults.run_mma(initial_sum=-(2**31)) == -(2**31) + 128


@pytest.mark.parametrize(
    "launch", [{"block_count": 0}, {"thread_count": 1025}, {"shared_bytes": 228 * 1024}], ids=str
)
def test_launch_limits(emulator, launch):
    with pytest.raises(RuntimeError, match="launch limits"):
        emulator.faults.run_exchange(**launch)


def test_configured_shared_memory_is_enforced(emulator):
    assert emulator.faults.run_exchange(shared_bytes=100 * 1024) == 1
    emulator.configure(multiprocessor_count=3, shared_bytes=99 * 1024)
    try:
        assert emulator.faults.run_exchange(shared_bytes=99 * 1024) == 1
        with pytest.raises(RuntimeError, match="launch limits"):
            emulator.faults.run_exchange(shared_bytes=100 * 1024)
    finally:
        emulator.configure()
