"""Builds the native module with CMake and Ninja. The metadata is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = "8.0 9.0+PTX"
# As in torch.utils.cpp_extension. A name comes before any other that is its prefix.
NAMED_ARCHITECTURES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Rubin": "10.7+PTX",
}


def find_nvcc() -> str | None:
    if os.environ.get("KANEXT_CUDA") == "0":
        return None
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    search_paths = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, search_paths)), None)


def detect_gpu_architectures(nvcc: str) -> str:
    """Return the capabilities of this machine's GPUs that `nvcc` supports, such as "8.6+PTX"."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    capabilities = subprocess.run(query, capture_output=True, text=True).stdout.split()
    supported = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return " ".join(
        f"{capability}+PTX"
        for capability in capabilities
        if f"sm_{capability.replace('.', '')}" in supported
    )


def convert_to_cmake_architectures(arch_list: str) -> str:
    """Convert a TORCH_CUDA_ARCH_LIST such as "8.0;8.6+PTX" to CMake's "80-real 86"."""
    for name, capabilities in NAMED_ARCHITECTURES.items():
        arch_list = arch_list.replace(name, capabilities)
    architectures = []
    for entry in arch_list.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)((?:\+PTX)*)", entry)
        if not match:
            raise ValueError(
                "TORCH_CUDA_ARCH_LIST must be 'native' or a list such as '8.0;9.0+PTX' or "
                f"'Ampere;Hopper', got the entry {entry!r}"
            )
        number, has_ptx = match[1] + match[2], bool(match[3])
        if number in ("90", "90a"):
            # The Hopper kernels need sm_90a, whose PTX would not run on later GPUs.
            architectures += ["90a-real", "90-virtual"] if has_ptx else ["90a-real"]
        else:
            architectures.append(number if has_ptx else f"{number}-real")
    return " ".join(dict.fromkeys(architectures))


def get_cuda_options() -> dict[str, str]:
    nvcc = find_nvcc()
    if nvcc is None:
        return {}
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if arch_list in ("", "native"):
        arch_list = detect_gpu_architectures(nvcc) or DEFAULT_ARCHITECTURES
    architectures = convert_to_cmake_architectures(arch_list)
    return {"CMAKE_CUDA_COMPILER": nvcc, "KANEXT_CUDA_ARCHITECTURES": architectures}


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        build = Path(self.build_temp).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": module.parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            **get_cuda_options(),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cache would point into the previous, deleted build environment.
        configure = ["cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", build, *defines]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", build], check=True)
        except subprocess.CalledProcessError:
            if "CMAKE_CUDA_COMPILER" in options:
                print("If nvcc failed, KANEXT_CUDA=0 builds for the CPU alone.", file=sys.stderr)
            raise
        # Python started in the checkout imports this directory instead of the installed package.
        self.copy_file(str(module), str(ROOT / "kanext"))


if __name__ == "__main__":
    extension = Extension("kanext._native", sources=[])
    setup(ext_modules=[extension], cmdclass={"build_ext": CMakeBuild})
