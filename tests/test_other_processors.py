"""The CPU kernels on emulated processors, and under sanitizers, through tests/native/driver.cpp."""

import io
import math
import subprocess
from functools import partial

import torch
from builds import build, need
from cases import BASES, TOLERANCE, assert_near, random_convolution, random_layer, results, sliding

from kanext import ops
from kanext.ops import Basis, reference
from kanext.ops.basis import FAMILIES

SHAPES = [(1, 1, 3, 6), (37, 19, 133, 8), (700, 3, 5, 8), (5, 70, 530, 8), (21, 3, 9, 250)]
SHAPES += [(2, 530, 37, 21)]  # few enough rows to read the weights in place
# The first two run along the pixels, and the others along the outputs.
CONVOLUTIONS = [((3, 1, 21, 35), 2), ((1, 2, 5, 6), 1), ((30, 17, 2, 9), 5), ((1, 3, 1, 1), 19)]


def build_driver(folder, **options):
    build("native", folder, **{f"CMAKE_{name}": value for name, value in options.items()})
    return folder / "driver"


def layers(basis, dtype):
    """(sizes for the header, tensors, the shape of y, the reference)"""
    for shape in SHAPES:
        yield (*shape, 0, 0), random_layer(basis, *shape, dtype), shape[:3:2], reference.layer
    for (count, inputs, *size), outputs in CONVOLUTIONS:
        tensors = random_convolution(basis, (count, inputs, *size), outputs, (3, 3), dtype=dtype)
        sizes = count * math.prod(size), inputs, outputs, 8, *size
        yield (
            sizes,
            tensors,
            (count, outputs, *size),
            partial(reference.convolution, geometry=sliding(2)),
        )


def assert_driver_is_right(command, instruction_sets):
    torch.manual_seed(0)  # every processor gets the same cases
    cases, expected = [], []
    for code, dtype in enumerate([torch.float32, torch.float64]):
        for basis in [*BASES, Basis("bspline", 1), Basis("bspline", 5)]:
            for sizes, tensors, y_shape, definition in layers(basis, dtype):
                grad_y = torch.randn(y_shape, dtype=dtype)
                header = torch.tensor([code, FAMILIES.index(basis.family), basis.degree, *sizes])
                cases += [tensor.numpy().tobytes() for tensor in (header, *tensors, grad_y)]
                x, grid, *_ = doubles = [tensor.double() for tensor in tensors]
                wanted = results(definition, doubles, basis, grad_y.double())
                wanted.append(reference.expand(x.view(sizes[:2]), grid, basis))
                expected += [(dtype, result) for result in wanted] * len(instruction_sets)

    run = subprocess.run(command, input=b"".join(cases), capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert run.stderr.decode().split() == instruction_sets
    output = io.BytesIO(run.stdout)
    for dtype, result in expected:
        found = torch.frombuffer(
            bytearray(output.read(result.numel() * dtype.itemsize)), dtype=dtype
        )
        assert_near(found.view(result.shape), result, TOLERANCE[dtype])


def test_neon(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    driver = build_driver(
        tmp_path,
        BUILD_TYPE="Release",
        SYSTEM_NAME="Linux",
        SYSTEM_PROCESSOR="aarch64",
        CXX_COMPILER="aarch64-linux-gnu-g++",
        EXE_LINKER_FLAGS="-static",
    )
    assert_driver_is_right(["qemu-aarch64", driver], ["neon"])


def test_older_x86_processors_meet_no_instruction_that_they_lack(tmp_path):
    need("qemu-x86_64")
    driver = build_driver(tmp_path, BUILD_TYPE="Release")
    for processor, sets in (("Nehalem", ["sse2"]), ("Haswell", ["avx2", "sse2"])):
        assert_driver_is_right(["qemu-x86_64", "-cpu", f"{processor},check=off", driver], sets)


def test_address_and_undefined_behaviour_sanitizers(tmp_path):
    need()
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    assert_driver_is_right([build_driver(tmp_path, CXX_FLAGS=flags)], ops.instruction_sets())


def test_clang(tmp_path):
    need("clang++")
    driver = build_driver(tmp_path, BUILD_TYPE="Release", CXX_COMPILER="clang++")
    assert_driver_is_right([driver], ops.instruction_sets())
