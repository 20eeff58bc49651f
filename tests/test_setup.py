"""The CUDA architectures that setup.py passes to CMake."""

import inspect
import re

import pytest
import torch


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("8.0;9.0+PTX", "80-real 90a-real 90-virtual"),
        ("7.5 8.6 9.0a", "75-real 86-real 90a-real"),
        ("Ampere;Hopper+PTX", "80-real 86 90a-real 90-virtual"),
        ("9.0 9.0a 9.0a+PTX", "90a-real 90-virtual"),
        ("Ampere+Tegra;Rubin", "87-real 107"),
        ("12.0+PTX 12.0+PTX", "120"),
    ],
)
def test_torch_cuda_arch_list(setup, arch_list, expected):
    assert setup.convert_to_cmake_architectures(arch_list) == expected


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases map the names differently")
def test_every_name_and_capability_selects_the_same_gpus_as_in_torch(setup, monkeypatch):
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    source = inspect.getsource(_get_cuda_arch_flags)
    names = re.findall(r"\(.([A-Z][\w+]+)., .\d", source)
    capabilities = re.findall(r"'(\d+\.\d[af]?)'", source)
    assert "Ampere+Tegra" in names and "10.0a" in capabilities
    for entry in [*names, *capabilities, *(f"{number}+PTX" for number in capabilities)]:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", entry)
        flags = " ".join(_get_cuda_arch_flags())
        expected = set(re.findall(r",code=(\w+)", flags.replace("_90a", "_90")))
        actual = set()
        for architecture in setup.convert_to_cmake_architectures(entry).split():
            number, _, suffix = architecture.replace("90a", "90").partition("-")
            prefixes = {"real": ["sm"], "virtual": ["compute"], "": ["sm", "compute"]}[suffix]
            actual.update(f"{prefix}_{number}" for prefix in prefixes)
        assert actual == expected, entry


def test_a_mistyped_architecture_is_named(setup):
    with pytest.raises(ValueError, match="sm_80"):
        setup.convert_to_cmake_architectures("sm_80")


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        ("8.6", {}, "86"),
        ("8.6 9.0", {"TORCH_CUDA_ARCH_LIST": "native"}, "86 90a-real 90-virtual"),
        ("", {"TORCH_CUDA_ARCH_LIST": "native"}, "80-real 90a-real 90-virtual"),
        ("99.0", {}, "80-real 90a-real 90-virtual"),
        ("NVIDIA-SMI has failed", {}, "80-real 90a-real 90-virtual"),
        ("8.6", {"TORCH_CUDA_ARCH_LIST": "9.0"}, "90a-real"),
        ("8.6", {"KANEXT_CUDA": "0"}, None),
    ],
)
def test_the_choice_of_architectures(setup, tmp_path, monkeypatch, gpus, variables, expected):
    for name, output in {"nvidia-smi": gpus, "nvcc": "sm_80 sm_86 sm_90"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "KANEXT_CUDA"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"PATH": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    assert setup.get_cuda_options().get("KANEXT_CUDA_ARCHITECTURES") == expected
