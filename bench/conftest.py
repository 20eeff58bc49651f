"""The benchmark's options, fixtures and closing report."""

from pathlib import Path

import pytest
import torch

from bench import duels, report, rows
from bench.results import write_csv

RESULTS = pytest.StashKey[list]()


def pytest_addoption(parser):
    # pytest-benchmark owns the group, marker and fixture called "benchmark", so none is used here.
    add = parser.getgroup("kanext", "kanext's benchmarks").addoption
    add("--benchmark", action="store_true", help="run the benchmarks in bench/")
    add("--device", default="cpu", help="the torch device to time (default: cpu)")
    add("--rows", choices=["cpu", "gpu"], help="which layer shapes (default: the device's)")
    add("--route", help="force a CUDA algorithm, as kanext.ops.use_cuda_route does")
    add("--rounds", type=int, default=9, help="samples per contender (default: 9)")
    add("--results", type=Path, metavar="DIR", help="also write the report and CSV files here")


def pytest_generate_tests(metafunc):
    if "row" in metafunc.fixturenames:
        which = metafunc.config.getoption("--rows") or metafunc.config.getoption("--device")
        chosen = rows.CPU_ROWS if which == "cpu" else rows.GPU_ROWS
        metafunc.parametrize("row", chosen, ids=lambda row: row.name)


@pytest.fixture(autouse=True)
def fair_start(request):
    """Give each row a fresh compiler that neither turns dynamic nor falls back to eager."""
    if not request.config.getoption("--benchmark"):
        pytest.skip("benchmarks run only with --benchmark")
    from bench import machine  # imports kanext, which `pytest --help` should not need

    torch.manual_seed(0)
    torch.compiler.reset()
    threads = torch.get_num_threads()
    with (
        torch._dynamo.config.patch(
            automatic_dynamic_shapes=False, recompile_limit=64, fail_on_recompile_limit_hit=True
        ),
        machine.like_torch(),
        machine.use_route(request.config.getoption("--route")),
    ):
        yield
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def rounds(request):
    count = request.config.getoption("--rounds")
    if count < 1:
        pytest.exit(f"--rounds must be at least 1, not {count}", pytest.ExitCode.USAGE_ERROR)
    return count


@pytest.fixture
def record(request):
    return request.config.stash.setdefault(RESULTS, []).append


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash.get(RESULTS, [])
    attacks = duels.lines(config.stash.get(duels.KEY, []))
    if not results and not attacks:
        return
    from bench import machine

    device = torch.device(config.getoption("--device"))
    lines = (report.lines(results, device) if results else []) + attacks
    lines += [f"- {line}" for line in machine.describe(device)]
    text = "\n".join(lines) + "\n"
    terminalreporter.section("benchmark")
    terminalreporter.write(text)
    if folder := config.getoption("--results"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.md").write_text(text, encoding="utf-8")
        write_csv(results, folder)
