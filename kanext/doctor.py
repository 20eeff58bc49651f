"""`kanext doctor`: which kernels an install has, whether they are right, and how fast they are."""

import copy
import io
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
from torch import Tensor

import kanext
from kanext import _native, ops
from kanext._torch_compat import get_missing_apis
from kanext.ops import cpu, library, reference
from kanext.ops.basis import FAMILIES
from kanext.ops.checks import HALF
from kanext.ops.cuda.device import allows_tf32, get_gpu
from kanext.ops.self_test import SelfTestCase, get_tolerance

# Odd, so that they meet the kernels' ragged edges. One row has a CPU kernel of its own.
CHECKED_ROW_COUNTS = 1, 301
TIMED_ROW_COUNTS = {"cpu": 509, "cuda": 65_533}
INPUT_COUNT, OUTPUT_COUNT = 67, 131
SUBPROCESS_TIMEOUT = 90  # seconds
_SUBPROCESS_CODE = (
    "import sys, torch; from kanext.doctor import examine_algorithms; "
    "sys.exit(not examine_algorithms(torch.device(sys.argv[1]), sys.argv[2:]))"
)
_GEOMETRY = ops.Geometry((1, 1), (0, 0), (0, 0), (1, 1), groups=1, zeros=True)
# By class name: constructor arguments, input shape and reference implementation.
_MODULE_CASES: dict[str, tuple[tuple[int, ...], tuple[int, ...], Callable[..., Tensor]]] = {
    "KANLinear": ((19, 11), (37, 19), reference.layer),
    "KANConv2d": ((3, 5, 3), (4, 3, 9, 8), partial(reference.convolution, geometry=_GEOMETRY)),
}


class Kernels(NamedTuple):
    name: str
    device: torch.device
    dtype: torch.dtype
    select: Callable[[], AbstractContextManager[None]]
    tf32: bool = False


def examine(report_path: Path | None = None) -> bool:
    """Print the report, and copy it to `report_path`. Returns whether all results are right."""
    with ExitStack() as stack:
        if report_path is not None:
            # Line by line, so that the file shows where a crash or a hang happened.
            file = stack.enter_context(report_path.open("w", encoding="utf-8", buffering=1))
            stack.enter_context(redirect_stdout(_Tee(sys.stdout, file)))
        return _examine_install()


class _Tee(io.StringIO):
    def __init__(self, *streams: TextIO) -> None:
        super().__init__()
        self.streams = streams

    def write(self, text: str) -> int:
        for stream in self.streams:
            stream.write(text)
        return len(text)


def _examine_install() -> bool:
    print(f"kanext {kanext.__version__}, torch {torch.__version__}")
    print(
        f"CPU kernels: {', '.join(ops.instruction_sets())}; "
        f"{ops.instruction_set()} in use, on {torch.get_num_threads()} threads"
    )
    print(
        "CUDA kernels:", f"built for {_native.cuda.ARCHITECTURES}" if _native.cuda else "not built"
    )
    if missing_apis := get_missing_apis():
        print(
            f"Fast path: off, because this torch has no {', '.join(missing_apis)}. "
            "Results are the same, but calls take longer; upgrade kanext."
        )
    else:
        print("Fast path: on")
    healthy = _examine_device(torch.device("cpu"), list(_cpu_kernels()))
    healthy &= _examine_modules(torch.device("cpu"))
    gpus = torch.cuda.device_count() if "cuda" in library.BACKENDS else 0
    if not gpus:
        print("\ntorch sees no CUDA GPU.")
    for index in range(gpus):
        if problem := ops.cuda_problem(index):
            print(f"\n{problem}")
            healthy = False
        else:
            device = torch.device("cuda", index)
            print(f"\n{device} is {_describe_gpu(index)}.")
            feature_level = get_gpu(index).feature_level
            names = ["cublas", "gather", *["mma"] * (feature_level >= 80)]
            healthy &= examine_algorithms(device, names)
            healthy &= _examine_modules(device)
            if feature_level >= 90:
                healthy &= _examine_in_subprocess(device, "wgmma")
    success_message = "Every kernel and module agrees with the reference."
    print(f"\n{success_message if healthy else 'FAILED: see above.'}")
    return healthy


def _cpu_kernels() -> Iterator[Kernels]:
    for name in ops.instruction_sets():
        for dtype in cpu.DTYPES:
            yield Kernels(name, torch.device("cpu"), dtype, partial(ops.use_instruction_set, name))


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return (
        f"{gpu.name}: sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
        f"{gpu.total_memory / 2**30:.0f} GiB"
    )


def examine_algorithms(device: torch.device, names: list[str]) -> bool:
    """Check and time these CUDA algorithms in each precision that they take."""
    candidates = []
    for name in names:
        precisions = [(dtype, False) for dtype in (torch.float32, *HALF)]
        precisions.append((torch.float32, True) if name.endswith("mma") else (torch.float64, False))
        for dtype, is_tf32 in precisions:
            select = partial(_use_route, name, is_tf32)
            candidates.append(Kernels(name, device, dtype, select, is_tf32))
    return _examine_device(device, candidates)


def _examine_in_subprocess(device: torch.device, name: str) -> bool:
    """Only the end of its process stops a kernel that hangs."""
    command = [sys.executable, "-u", "-c", _SUBPROCESS_CODE, str(device), name]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=SUBPROCESS_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            output, _ = process.communicate()
            output += f"{name} did not finish within {SUBPROCESS_TIMEOUT} s  FAILED\n"
    print(output, end="")
    return process.returncode == 0


@contextmanager
def _use_route(name: str, tf32: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        with ops.use_cuda_route(name):
            yield
    finally:
        matmul.fp32_precision = before


def _examine_device(device: torch.device, candidates: list[Kernels]) -> bool:
    timed_row_count = TIMED_ROW_COUNTS[device.type]
    print(
        f"\n{device}: {INPUT_COUNT} inputs, {OUTPUT_COUNT} outputs; ms for {timed_row_count} rows"
    )
    print("kernels  dtype     basis       error   forward    grad x    grad w")
    healthy = True
    for kernels, family in itertools.product(candidates, FAMILIES):
        basis = ops.Basis(family, 3 if family == "bspline" else 0)
        dtypes = kernels.dtype, kernels.dtype, kernels.dtype
        *checked_cases, timed_case = (
            SelfTestCase(basis, (row_count, INPUT_COUNT), OUTPUT_COUNT, *dtypes)
            for row_count in (*CHECKED_ROW_COUNTS, timed_row_count)
        )
        with kernels.select():
            error = max(
                case.compute_error(pass_index, run())
                for case in checked_cases
                for pass_index, run in enumerate(_prepare_passes(case, device))
            )
            seconds = [
                min(_seconds(run, device) for _ in range(5))
                for run in _prepare_passes(timed_case, device)
            ]
        is_correct = error <= timed_case.get_tolerance(kernels.tf32)
        healthy &= is_correct
        dtype = "tf32" if kernels.tf32 else str(kernels.dtype).removeprefix("torch.")
        times = "".join(f"{1000 * value:10.3f}" for value in seconds)
        verdict = "ok" if is_correct else "WRONG"
        print(f"{kernels.name:9}{dtype:10}{family:9}{error:8.0e}{times}  {verdict}")
    return healthy


def _examine_modules(device: torch.device) -> bool:
    """Run layers as a user does, which also covers the routing and autograd around the kernels."""
    print(f"\n{device}: modules in float32, forward and backward")
    print("module     basis       error")
    healthy = True
    for class_name in _MODULE_CASES:
        is_tf32 = device.type == "cuda" and allows_tf32(class_name != "KANLinear")
        max_error = get_tolerance([torch.float32], is_tf32)
        for family in FAMILIES:
            try:
                error = _compute_module_error(class_name, family, device)
                is_correct = error <= max_error
                result = f"{error:8.0e}  {'ok' if is_correct else 'WRONG'}"
            except Exception as exception:  # a torch release can break a layer in any way
                is_correct, result = False, f"{type(exception).__name__}: {exception}  FAILED"
            healthy &= is_correct
            print(f"{class_name:11}{family:9}{result}")
    return healthy


def _compute_module_error(class_name: str, family: str, device: torch.device) -> float:
    """Return the largest relative error of a layer's output and gradients."""
    arguments, input_shape, compute_reference = _MODULE_CASES[class_name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = getattr(kanext, class_name)(*arguments, basis=family, bias=False, scale_noise=5.0)
        x = torch.randn(input_shape)
    exact = copy.deepcopy(module).double()
    tensors = exact.grid, exact.spline_weight, exact.spline_scaler, exact.base_weight
    basis = ops.Basis(family, module.spline_order if family == "bspline" else 0)
    expected = _run_passes(lambda x: compute_reference(x, *tensors, basis), exact, x.double())
    module.to(device)
    errors = [
        (actual.cpu() - target).abs().max() / target.abs().max()
        for _ in range(2)  # the second call uses the cached checks of the first
        for actual, target in zip(_run_passes(module, module, x.to(device)), expected, strict=True)
    ]
    return torch.stack(errors).max().item()  # unlike max(), this propagates NaN


def _run_passes(
    forward: Callable[[Tensor], Tensor], module: torch.nn.Module, x: Tensor
) -> list[Tensor]:
    """Return `forward(x)` and the gradients of its squared norm in x and `module`'s parameters."""
    x = x.detach().requires_grad_()
    y = forward(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])]


def _prepare_passes(case: SelfTestCase, device: torch.device) -> list[Callable[[], Any]]:
    """The three passes, each of which returns what `SelfTestCase.compute_error` takes."""
    layer, bias, grad_y, _ = case.create_tensors(device)
    backward = partial(library.backward.kernel, grad_y)
    return [
        lambda: [library.forward.kernel(*layer, bias, case.output_dtype, *case.basis)],
        lambda: backward([True, False, False, False], 0, *layer, *case.basis)[:1],
        lambda: backward([False, True, True, True], 0, *layer, *case.basis)[1:],
    ]


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    run()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start
