import importlib.util
import os
import uuid
from pathlib import Path

import emulation
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from kanext import ops
from kanext.ops import cuda, library, shortcuts
from kanext.ops.cuda import selection

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files that compile for minutes go first, so that no parallel worker ends alone."""
    slow_files = "test_cuda_build.py", "test_cuda_emulator.py", "test_other_processors.py"
    items.sort(key=lambda item: item.path.name not in slow_files)


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded cases and data sets that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def setup():
    """setup.py as a module."""
    pytest.importorskip("pybind11")
    spec = importlib.util.spec_from_file_location(
        "kanext_setup", Path(__file__).parents[1] / "setup.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Keeps decoded images and downloads out of the user's own cache."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("KANEXT_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=ops.instruction_sets())
def instruction_set(request):
    with ops.use_instruction_set(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if prebuilt := os.environ.get(emulation.PREBUILT):
        return emulation.load(prebuilt)
    # pytest-xdist's workers share one build, in the parent of their temporary directories.
    root = tmp_path_factory.getbasetemp()
    build_directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "emulator"
    with FileLock(build_directory.with_suffix(".lock")):
        return emulation.load(emulation.build_emulator(build_directory))


@pytest.fixture
def emulated_gpu(emulator, monkeypatch):
    """Sends CPU tensors to the CUDA backend."""
    gpu = emulation.EmulatedGpu(0, emulator)
    monkeypatch.setitem(library.BACKENDS, "cpu", cuda)
    monkeypatch.setattr(cuda.device, "get_gpu", lambda index: gpu)
    monkeypatch.setattr(shortcuts, "known", {})
    monkeypatch.setattr(selection, "_plans", {})
    monkeypatch.setattr(selection, "_verdicts", {})
    return gpu


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda")


@pytest.fixture(params=["emulated", "hardware"])
def cuda_device(request):
    """Where tensors must be to meet the CUDA kernels."""
    if request.param == "hardware":
        return request.getfixturevalue("gpu")
    request.getfixturevalue("emulated_gpu")
    return torch.device("cpu")


@pytest.fixture(params=["cpu", "emulated", "hardware"])
def device(request, monkeypatch):
    """Every backend, with convolutions in full float32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "hardware":
        return request.getfixturevalue("gpu")
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    return torch.device("cpu")


def use_route(request, device):
    """On the emulator, mma.sync gets the least shared memory of any GPU that has it."""
    name = request.param
    if device.type == "cpu" and name == "mma":
        emulator = request.getfixturevalue("emulator")
        request.addfinalizer(emulator.configure)
        emulator.configure(shared_bytes=99 * 1024)
        request.getfixturevalue("emulated_gpu").native = emulator.get_gpu(0)
    if cuda.device.get_gpu(0).feature_level < {"mma": 80, "wgmma": 90}.get(name, 0):
        pytest.skip(f"this GPU or build has no {name}")
    with ops.use_cuda_route(name):
        yield name


@pytest.fixture(params=["cublas", "gather", "mma", "wgmma"])
def route(request, cuda_device):
    yield from use_route(request, cuda_device)


@pytest.fixture(params=["mma", "wgmma"])
def tensor_route(request, cuda_device):
    yield from use_route(request, cuda_device)


@pytest.fixture
def allow_tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = before
