import math

import pytest
import torch

from kanext import cli, doctor, ops
from kanext.ops import cpu


def test_a_healthy_install(capsys, tmp_path):
    assert cli.main(["doctor", "--report", str(tmp_path / "report.txt")]) == 0
    report = capsys.readouterr().out
    assert (tmp_path / "report.txt").read_text(encoding="utf-8") == report
    for name in ops.instruction_sets():
        assert (
            sum(line.startswith(name) and line.endswith("ok") for line in report.split("\n")) == 6
        )


def test_a_wrong_kernel_is_named(capsys, monkeypatch):
    right = cpu.forward

    def wrong(call, y, bias):
        right(call, y, bias)
        if y.dtype == torch.float64:
            y[-1, -1] += 1e-3

    monkeypatch.setattr(cpu, "forward", wrong)
    assert cli.main(["doctor"]) == 1
    lines = [line for line in capsys.readouterr().out.split("\n") if line.endswith("WRONG")]
    assert len(lines) == 3 * len(ops.instruction_sets())
    assert all("float64" in line for line in lines)


def test_every_cuda_route_is_examined(emulated_gpu, capsys, monkeypatch):
    monkeypatch.setitem(doctor.TIMED_ROW_COUNTS, "cpu", 3)
    monkeypatch.setattr(doctor, "CHECKED_ROW_COUNTS", [33])
    monkeypatch.setattr(doctor, "INPUT_COUNT", 5)
    monkeypatch.setattr(doctor, "OUTPUT_COUNT", 7)
    assert doctor.examine_algorithms(torch.device("cpu"), ["cublas", "gather", "mma", "wgmma"])
    report = capsys.readouterr().out
    names = [line.split()[0] for line in report.splitlines() if line.endswith("ok")]
    assert [names.count(name) for name in ("cublas", "gather", "mma", "wgmma")] == [12] * 4
    assert report.count("tf32") == 6


def test_a_subprocess_reports_its_table(capsys):
    assert doctor._examine_in_subprocess(torch.device("cpu"), "gather") is False
    # The CPU kernels stand in for the algorithm, and have no half precision.
    report = capsys.readouterr().out
    assert report.count("  ok") == 3 and "no kernel takes torch.float16 on cpu" in report


def test_a_subprocess_that_hangs_is_stopped(capsys, monkeypatch):
    monkeypatch.setattr(
        doctor, "_SUBPROCESS_CODE", "import time; print('started'); time.sleep(600)"
    )
    monkeypatch.setattr(doctor, "SUBPROCESS_TIMEOUT", 3)
    assert not doctor._examine_in_subprocess(torch.device("cpu"), "wgmma")
    assert capsys.readouterr().out == "started\nwgmma did not finish within 3 s  FAILED\n"


def test_a_module_that_raises_fails_although_kernels_pass(capsys, monkeypatch):
    def raise_error(*args):
        raise AttributeError("module 'torch' has no attribute 'removed'")

    monkeypatch.setattr(ops, "layer", raise_error)
    assert cli.main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert report.count("has no attribute 'removed'  FAILED") == 3
    assert "WRONG" not in report and "agrees" not in report


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_module_gradient_is_reported(factor, capsys, monkeypatch):
    convolve_backward = cpu.convolve_backward

    def scale_last_gradient(call, grad_y, gradients):
        convolve_backward(call, grad_y, gradients)
        gradients[-1].mul_(factor)

    monkeypatch.setattr(cpu, "convolve_backward", scale_last_gradient)
    assert not doctor._examine_modules(torch.device("cpu"))
    lines = [line for line in capsys.readouterr().out.split("\n") if line.endswith("WRONG")]
    assert [line.split()[0] for line in lines] == ["KANConv2d"] * 3


def test_modules_pass_on_the_cuda_backend(cuda_device):
    assert doctor._examine_modules(cuda_device)
