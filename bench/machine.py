"""Describe the hardware and software behind a run."""

import os
import platform
import re
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import torch

import kanext
from bench import peers, timing


def instruction_set():
    """kanext's best, unless ATEN_CPU_CAPABILITY holds torch to AVX2."""
    held = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return "avx2" if held else kanext.ops.instruction_sets()[0]


def like_torch():
    return kanext.ops.use_instruction_set(instruction_set())


def use_route(name):
    return kanext.ops.use_cuda_route(name) if name else nullcontext()


def describe(device):
    hardware = f"{_cpu_name()}, {os.cpu_count()} logical cores"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}; {hardware}"
    versions = [
        f"{name} {version(name)}"
        for name in ["pykan" if p == "kan" else p for p in peers.PACKAGES if peers.installed(p)]
    ]
    lines = [
        f"Hardware: {hardware}",
        f"Software: {', '.join([f'torch {torch.__version__}', *versions])}",
        f"kanext's instruction set: {instruction_set()}",
        f"sgemm{' on two threads' * (device.type == 'cpu')}: {_sgemm_rates(device)}",
    ]
    if peers.missing():
        lines.append(f"NOT INSTALLED, so not compared: {', '.join(peers.missing())}")
    return lines


def _cpu_name():
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # Virtual machines often give only the brand as the name.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _sgemm_rates(device):
    size = 2048 if device.type == "cpu" else 8192
    a = torch.rand(size, size, device=device)
    calls = {"torch.mm, which the peers use": lambda: a @ a}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # On some CPUs torch's BLAS runs far below oneDNN, which flatters every ratio to a peer.
        b = a.to_mkldnn()
        calls["oneDNN"] = lambda: torch.nn.functional.linear(b, b)
    torch.set_num_threads(2)
    race = timing.long_race(calls, rounds=7, device=device)
    return "; ".join(
        f"{2e-9 * size**3 / race.seconds(name):.0f} GFLOP/s in {name}" for name in calls
    )
