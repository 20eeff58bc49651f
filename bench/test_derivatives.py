"""Steps that differentiate a KAN's derivatives, or its samples one by one."""

import pytest
import torch
from torch import func, nn

import kanext
from bench import peers, timing
from bench.results import KANEXT, Result


def physics_step(model, x):
    """The gradient of a loss on the Laplacian."""
    x = x.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    rows = (torch.autograd.grad(slope.sum(), x, create_graph=True)[0] for slope in slopes.T)
    loss = sum(row[:, axis] for axis, row in enumerate(rows)).square().mean()
    return torch.autograd.grad(loss, list(model.parameters())), loss


def hessians(model, x):
    return None, func.vmap(func.hessian(lambda point: model(point[None])[0, 0]))(x)


@pytest.mark.parametrize(
    ("step", "points", "widths"),
    [
        (physics_step, 100, [1, 5, 1]),
        (physics_step, 10_000, [2, 20, 20, 1]),
        (hessians, 1000, [3, 20, 20, 1]),
    ],
    ids=["physics-small", "physics-large", "hessians"],
)
def test_derivatives(step, points, widths, device, rounds, record):
    pytest.importorskip("inkan", reason="inkan is not installed")
    pytest.importorskip("convkan", reason="efficient-kan (convkan) is not installed")
    torch.set_num_threads(2)
    kan = kanext.KAN(widths).to(device)
    states = [layer.state_dict() for layer in kan.layers]
    # Eager, because compiled code cannot be differentiated twice.
    field = {KANEXT: kan, "efficient-kan": nn.Sequential(*map(peers.efficient_kan, states))}
    for mode in ["dense"] + ["local"] * (step is physics_step):  # its scatter has no vmap rule
        layers = (peers.inkan(s, basis_mode=mode, compile_basis=False) for s in states)
        field[f"inkan-{mode}"] = nn.Sequential(*layers)
    x = torch.rand(points, widths[0], device=device) * 2 - 1
    expected = step(kan, x)[1]
    for name, model in field.items():
        assert (step(model, x)[1] - expected).norm() < 1e-3 * expected.norm(), name
    calls = {name: lambda model=model: step(model, x) for name, model in field.items()}
    name = f"{step.__name__.removesuffix('_step')}-{points}x{'to'.join(map(str, widths))}"
    record(Result(name, "derivatives", {"backward": timing.race(calls, rounds, device)}))
