"""Selects an algorithm for each pass: by a fixed rule, among those that pass a self-test.

Nothing here is timed, so the same sizes on the same GPU give the same bits in every process.
"""

import math
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from kanext.ops.call import Call, Convolution
from kanext.ops.cuda.algorithms import ALGORITHMS, Algorithm
from kanext.ops.cuda.device import Gpu
from kanext.ops.cuda.operation import FORWARD, PASS_NAMES, Operation
from kanext.ops.geometry import Geometry
from kanext.ops.self_test import SelfTestCase

# The fastest first. A self-test cannot catch a hang, so "wgmma" joins once it has run on hardware.
TENSOR_ALGORITHMS = ["mma"]
_MAX_PLANS = 4096


@dataclass(slots=True)
class _Plan:
    algorithm: Algorithm
    workspace_bytes: int = 0


_plans: dict[tuple[Any, ...], _Plan] = {}
_verdicts: dict[tuple[Gpu, str, int, SelfTestCase, bool], bool] = {}
_forced_name: str | None = None
_lock = threading.Lock()


@contextmanager
def use_route(name: str) -> Iterator[None]:
    """Run every CUDA layer of the process on one algorithm for a while, without its self-test.

    Args:
        name: "gather", "cublas", "mma", "wgmma", or "tensor" for the GPU's default of the last two.

    Raises:
        ValueError: For another name, and in any layer that the algorithm does not support.
    """
    global _forced_name
    if name not in (names := [*ALGORITHMS, "tensor"]):
        raise ValueError(f"name must be one of {names}, got {name!r}")
    previous_name, _forced_name = _forced_name, name
    try:
        yield
    finally:
        _forced_name = previous_name


def run_pass(operation: Operation, pass_index: int) -> None:
    key = operation.key, pass_index, _forced_name
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(ALGORITHMS[select_algorithm(operation, pass_index)])
    plan.workspace_bytes = plan.algorithm.run(operation, pass_index, plan.workspace_bytes)


def select_algorithm(operation: Operation, pass_index: int) -> str:
    if _forced_name:
        for name in TENSOR_ALGORITHMS if _forced_name == "tensor" else [_forced_name]:
            if ALGORITHMS[name].is_supported(operation, pass_index):
                return name
        if not operation.is_higher_order:
            raise ValueError(
                f"the {_forced_name} route does not support this layer's {PASS_NAMES[pass_index]}"
            )
    for name in _rank_algorithms(operation, pass_index):
        if ALGORITHMS[name].is_supported(operation, pass_index) and _passes_self_test(
            name, operation, pass_index
        ):
            return name
    raise RuntimeError(
        f"no CUDA algorithm gives the right {PASS_NAMES[pass_index]} for {operation.y.dtype} on "
        f"cuda:{operation.gpu.index}; please report this, with the output of `kanext doctor`"
    )


def _rank_algorithms(operation: Operation, pass_index: int) -> list[str]:
    """All algorithms, the expected fastest first."""
    call, sizes = operation.call, operation.call.sizes
    tap_count, group_count, stride_product = 1, 1, 1
    if isinstance(call, Convolution):
        tap_count, group_count = math.prod(call.kernel), call.geometry.groups
        stride_product = math.prod(call.geometry.stride)
    # Backward, the fused kernels also multiply the zeros between strided pixels.
    if pass_index != FORWARD and stride_product > 4:
        return ["cublas", *TENSOR_ALGORITHMS, "gather"]
    is_small = operation.y.numel() * sizes.inputs * tap_count <= 1 << 20
    # On tensor cores, each group is padded to whole tiles and launched separately.
    edge_count = sizes.inputs * sizes.outputs * (tap_count if group_count == 1 else 1)
    column_count = sizes.outputs * (1 if pass_index == FORWARD else tap_count)
    is_narrow = edge_count <= 64 or column_count <= 2
    is_fine = call.basis.family == "bspline" and sizes.size > 128
    if is_small or is_narrow or is_fine:
        return ["gather", *TENSOR_ALGORITHMS, "cublas"]
    return [*TENSOR_ALGORITHMS, "cublas", "gather"]


def _passes_self_test(name: str, operation: Operation, pass_index: int) -> bool:
    gpu = operation.gpu
    for case in _create_cases(operation):
        key = gpu, name, pass_index, case, operation.allows_tf32
        with _lock:
            if key not in _verdicts:
                _verdicts[key] = _run_self_test(name, case, pass_index, operation)
        if not _verdicts[key]:
            return False
    return True


def _run_self_test(name: str, case: SelfTestCase, pass_index: int, operation: Operation) -> bool:
    if operation.gpu.is_capturing():
        raise RuntimeError(
            "kanext checks a CUDA kernel at its first use, which a graph cannot capture; run the "
            "same forward and backward calls once before capturing them"
        )
    device = operation.y.device
    # A new thread has none of the caller's modes: autocast, inference, dispatch or no_grad.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_measure_error, name, case, pass_index, device).result()
    if error <= case.get_tolerance(operation.allows_tf32):
        return True
    warnings.warn(
        f"kanext's {name} algorithm is off by {error:.2g} in the {PASS_NAMES[pass_index]} of "
        f"{case} on {device}, and will not be used for that; please report this, with the output "
        "of `kanext doctor`",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _create_cases(operation: Operation) -> Iterator[SelfTestCase]:
    """Small layers that run the same kernel instantiations as `operation`.

    Those depend on the power of two above the output count, and on the innermost axis. The two
    input counts cover split and unsplit sums, and vector and scalar loads.
    """
    call, sizes = operation.call, operation.call.sizes
    case = SelfTestCase(
        basis=call.basis._replace(width=0.5 if sizes.width else 0.0),
        x_shape=(),
        output_count=min(1 << max(sizes.outputs - 1, 7).bit_length(), 512),
        dtype=call.x.dtype,
        parameter_dtype=call.tensors[1].dtype,
        output_dtype=operation.y.dtype,
        is_higher_order=operation.is_higher_order,
    )
    if not isinstance(call, Convolution):
        yield from (replace(case, x_shape=(150, input_count)) for input_count in (24, 83))
        return
    *outer_kernel, kernel_width = call.kernel
    kernel = *(min(size, 2) for size in outer_kernel), min(kernel_width, 4)
    stride, before, after, dilation = (tuple(min(n, 2) for n in axes) for axes in call.geometry[:4])
    geometry = Geometry(
        stride, before, after, dilation, min(call.geometry.groups, 2), call.geometry.zeros
    )
    image_size = *[3] * len(outer_kernel), 12
    for input_count in (3, 24):
        yield replace(
            case,
            x_shape=(2, input_count * geometry.groups, *image_size),
            output_count=case.output_count * geometry.groups,
            kernel=kernel,
            geometry=geometry,
        )


def _measure_error(name: str, case: SelfTestCase, pass_index: int, device: torch.device) -> float:
    """The error of one algorithm's pass on `case`, relative to the largest value."""
    tensors = case.create_tensors(device)
    call = (
        Convolution(*tensors.layer, *case.basis, *case.geometry)
        if case.kernel
        else Call(*tensors.layer, *case.basis)
    )
    x, _, *parameters = tensors.layer
    y, *gradients = (torch.full_like(t, torch.nan) for t in (tensors.grad_y, x, *parameters))
    operation = Operation(
        call,
        y if pass_index == FORWARD else tensors.grad_y,
        gradients,
        tensors.bias,
        int(case.is_higher_order),
        tensors.factors,
    )
    ALGORITHMS[name].run(operation, pass_index)
    return case.compute_error(pass_index, [[y], gradients[:1], gradients[1:]][pass_index])
