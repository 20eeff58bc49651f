"""What nvcc makes of the kernels."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "csrc" / "cuda"
ARCHITECTURES = ["80", "89", "90a", "120"]
# By `Precision` in csrc/cuda/tensor/core.cuh: the operand types of the products, as in SASS.
OPERAND_TYPES = [{"TF32", "BF16"}, {"TF32"}, {"F16"}, {"BF16"}]


@pytest.fixture(scope="module")
def compile_kernels(setup, tmp_path_factory):
    """architecture -> (ptxas's report, the cubins' directory)"""
    nvcc = setup.find_nvcc() or pytest.skip("nvcc is not installed")
    cache = {}

    def compile_all(architecture):
        if architecture not in cache:
            directory = tmp_path_factory.mktemp("cubins")
            flags = ["-std=c++17", "-O3", "-cubin", "-Xptxas=-v", "-Werror=all-warnings"]
            target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
            command = [
                nvcc,
                *flags,
                target,
                f"-I{SOURCE_DIRECTORY}",
                *SOURCE_DIRECTORY.rglob("*.cu"),
            ]
            run = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            assert run.returncode == 0, run.stderr
            cache[architecture] = run.stderr, directory
        return cache[architecture]

    return compile_all


def disassemble(cubin):
    """{kernel's mangled name: [(address, instruction)]}"""
    tools = [str(path) for path in Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")]
    environment = os.environ | {"PATH": os.pathsep.join([*tools, os.environ["PATH"]])}
    try:
        listing = subprocess.check_output(["cuobjdump", "-sass", cubin], env=environment, text=True)
    except FileNotFoundError:
        pytest.skip("cuobjdump is not installed")
    return {
        part.split("\n", 1)[0]: [
            (int(address, 16), text)
            for address, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?) ?;", part)
        ]
        for part in listing.split("Function : ")[1:]
    }


def find_tensor_kernels(directory, name, is_hopper):
    """Yield (precision, is_spline, the first size in its Config, instructions)."""
    pattern = rf"{name}_kernel.*PrecisionE(\d)ELb{int(is_hopper)}ELb(\d)EEELi(\d+)E"
    for kernel, instructions in disassemble(directory / f"{name}.cubin").items():
        if match := re.search(pattern, kernel):
            yield *map(int, match.groups()), instructions


def count_loop_instructions(instructions):
    """The shortest path around the loop of the products, and the products on it.

    That path takes the closed form for uniform knots, and skips SiLU as later chunks do.
    """
    indices = {address: index for index, (address, _) in enumerate(instructions)}
    products = [index for index, (_, text) in enumerate(instructions) if "MMA" in text]
    frontier, visited, length = {products[0]}, set(), 0
    while frontier:
        successors, length = set(), length + 1
        for index in frontier:
            text = instructions[index][1]
            if branch := re.search(r"BRA\S* (.*)0x(\w+)", text):
                successors.add(indices[int(branch[2], 16)])
            is_unconditional = not text.startswith("@") and (
                "EXIT" in text or (branch and not branch[1])
            )
            if not is_unconditional:
                successors.add(index + 1)
        if products[0] in successors:
            return length, len(products)
        frontier = successors - visited
        visited |= successors
    raise AssertionError("the products are not in a loop")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_kernel_spills_or_serialises_its_products(compile_kernels, architecture):
    report, _ = compile_kernels(architecture)
    kernels = re.findall(r"Function properties for (\S+)\n\s*(.*)", report)
    assert len(kernels) >= 150
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert [name for name, usage in kernels if usage != clean] == []
    assert "Performance Loss" not in report


@pytest.mark.parametrize("architecture", ["80", "90a"])
@pytest.mark.parametrize("name", ["forward", "input_gradient", "parameter_gradients"])
def test_each_pass_uses_the_expected_tensor_core_instructions(compile_kernels, architecture, name):
    is_hopper = architecture == "90a"
    kernels = list(find_tensor_kernels(compile_kernels(architecture)[1], name, is_hopper))
    assert len(kernels) >= 8
    for precision, is_spline, _, instructions in kernels:
        opcodes = {match[0] for _, text in instructions if (match := re.search(r"HG?MMA\S*", text))}
        assert {opcode.startswith("HGMMA") for opcode in opcodes} == {is_hopper}
        types = {re.search(r"\.F32\.?(\w*)", opcode)[1] or "F16" for opcode in opcodes}
        assert types == OPERAND_TYPES[precision]
        assert any(".SP" in opcode for opcode in opcodes) == (is_spline and name == "forward")
        assert not any(re.search(r"(^|\s)(ATOM|RED)[GS]?\.", text) for _, text in instructions)


@pytest.mark.parametrize(
    ("name", "precision", "size", "column_count"),
    [
        ("forward", 0, 128, 128),
        ("forward", 1, 256, 256),
        ("forward", 3, 256, 256),
        ("input_gradient", 0, 8, 144),
        ("input_gradient", 3, 16, 144),
        ("parameter_gradients", 0, 1, 144),
        ("parameter_gradients", 3, 2, 144),
    ],
)
def test_wide_tiles_issue_fewer_instructions_than_their_products_take_cycles(
    compile_kernels, name, precision, size, column_count
):
    """At the H100's rated speed a wgmma takes one cycle for every two columns."""
    (instructions,) = (
        kernel[3]
        for kernel in find_tensor_kernels(compile_kernels("90a")[1], name, is_hopper=True)
        if kernel[:3] == (precision, True, size)
    )
    instruction_count, product_count = count_loop_instructions(instructions)
    assert instruction_count / product_count < column_count / 2
