"""Runs CPU tensors through the CUDA backend, on the emulator in tests/emulator."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from builds import build, need

from kanext.ops.cuda.device import Gpu

# Set for a process that runs under a sanitizer, to the emulator that was built for it.
PREBUILT = "KANEXT_TEST_EMULATOR"
RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}


class EmulatedGpu(Gpu):
    """Replaces what needs a real device."""

    def get_stream(self):
        return 0

    def is_capturing(self):
        return False

    def multiply(self, a, b, out):
        torch.mm(a.to(out.dtype), b.to(out.dtype), out=out)


def build_emulator(folder, sanitizers=""):
    need("g++")
    if int(subprocess.check_output(["g++", "-dumpversion"], text=True).split(".")[0]) < 12:
        pytest.skip("the emulator needs g++ 12 or newer, for _Float16")
    build(
        "emulator",
        folder,
        SANITIZERS=sanitizers,
        CMAKE_CXX_COMPILER="g++",
        Python_EXECUTABLE=sys.executable,
        pybind11_DIR=pytest.importorskip("pybind11").get_cmake_dir(),
    )
    return next(Path(folder).glob("emulated_cuda*.so"))


def load(path):
    spec = importlib.util.spec_from_file_location("emulated_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(emulator, sanitizers, *arguments):
    """A Python process that can load an emulator built with these sanitizers."""
    # libstdc++ too, or the sanitizers cannot find its exception functions to wrap.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (RUNTIMES[sanitizers], "libstdc++.so")
    ]
    variables = {
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(emulator.parent), *sys.path]),
        PREBUILT: str(emulator),
    }
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    command = ["setarch", "-R", "env", *(f"{k}={v}" for k, v in variables.items()), sys.executable]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)
