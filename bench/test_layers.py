"""One layer at a time: three passes and the peak memory of a full backward."""

import pytest
import torch

from bench import contenders, convolutions, memory, passes, timing
from bench.results import KANEXT, LINEAR, Result, peer_names


class Autocast(torch.nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x)


def test_layer(row, device, rounds, record):
    if row.threads == 1 and device.type != "cpu":
        pytest.skip("the thread count matters only on a CPU")
    torch.set_num_threads(row.threads)
    torch.set_float32_matmul_precision("high" if row.tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = row.tf32
    field = (convolutions if row.family == "convolution" else contenders).build(row, device)
    if row.autocast:
        field = {name: (Autocast(module), x) for name, (module, x) in field.items()}
    result = Result(row.name, row.family, errors=_errors(field), row=row)
    for name, error in result.errors.items():
        assert error < contenders.tolerance(name, row), f"{name} and kanext disagree"

    with torch.no_grad():  # each gets a gradient in its own output's layout
        arguments = {name: (m, x, torch.randn_like(m(x))) for name, (m, x) in field.items()}
    for label, prepare in passes.PASSES.items():
        calls = {name: prepare(*each) for name, each in arguments.items()}
        result.races[label] = timing.race(calls, rounds, device)

    if memory.measurable(device):
        for name in filter(None, [KANEXT, result.races["backward"].fastest_peer, LINEAR]):
            result.peaks[name] = memory.peak_bytes(passes.backward(*arguments[name]), device)
    if "efficient-kan" in field:
        result.kept = {name: memory.kept_bytes(*field[name]) for name in (KANEXT, "efficient-kan")}
    record(result)


@torch.no_grad()
def _errors(field):
    def output(name):
        module, x = field[name]
        return module(x).double()

    y = output(KANEXT)
    return {name: float((output(name) - y).norm() / y.norm()) for name in peer_names(field)}
