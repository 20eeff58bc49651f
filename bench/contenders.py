"""Everything that runs on one row: kanext, its peers and two yardsticks."""

import torch
from torch import nn

import kanext
from bench import dense, peers
from bench.results import KANEXT, LINEAR, MATMUL


def build(row, device):
    """Return {name: (module, input)}, kanext first. The peers hold kanext's weights."""
    layer = _kanext_layer(row).to(device)
    state = {key: value.to(row.dtype) for key, value in layer.state_dict().items()}
    like = {"device": device, "dtype": row.dtype}
    # Inside the grid, where no library can skip work.
    x = torch.rand(row.batch, row.inputs, **like) * 2 - 1
    make_peers = _spline_peers if row.layer == "bspline" else _dense_peers
    modules = {KANEXT: layer, **make_peers(row, state)}
    modules[LINEAR] = nn.Linear(row.inputs, row.outputs, **like)
    contenders = {name: (module, x.clone()) for name, module in modules.items()}

    width = row.inputs * (row.bases + (row.layer != "fasterkan"))  # the base term is one column
    matmul = nn.Linear(width, row.outputs, bias=False, **like)
    contenders[MATMUL] = matmul, torch.rand(row.batch, width, **like)
    return contenders


def tolerance(name, row):
    """The largest distance from kanext's output, relative to its norm, that counts as agreeing."""
    eps = torch.finfo(torch.float16 if row.tf32 else row.dtype).eps  # TF32 has float16's mantissa
    if row.autocast:
        eps = torch.finfo(torch.bfloat16).eps
    elif name == "flashkan":
        # It sums truncated cubes as large as bases³, which cancel and leave their rounding error.
        return 1e-4 + eps * row.bases**3 * 4
    return max(1e-4, 8 * eps)


@torch.no_grad()
def _kanext_layer(row):
    if row.layer == "fastkan":
        return kanext.FastKANLayer(row.inputs, row.outputs, num_grids=row.bases).to(row.dtype)
    if row.layer == "fasterkan":
        return kanext.FasterKANLayer(row.inputs, row.outputs, num_grids=row.bases).to(row.dtype)
    layer = kanext.KANLinear(
        row.inputs,
        row.outputs,
        row.grid_size,
        row.degree,
        base_activation=row.activation,
        basis=row.layer,
        dtype=row.dtype,
    )
    # The start values are so small that the base term would hide a wrong basis.
    layer.spline_weight.normal_()
    if not row.uniform:
        # Each knot moves by under half a cell, so they stay in order.
        layer.grid += torch.empty_like(layer.grid).uniform_(-0.4, 0.4) * 2 / row.grid_size
    return layer


def _dense_peers(row, state):
    return {
        "dense": dense.from_state(row.layer, state),
        "dense-compiled": torch.compile(dense.from_state(row.layer, state)),
    }


def _spline_peers(row, state):
    found, cubic = {}, row.uniform and row.degree == 3  # all that inkan and flashkan take
    options = {"base_activation": row.activation}
    if peers.installed("convkan"):
        found["efficient-kan"] = peers.efficient_kan(state, **options)
        found["efficient-kan-compiled"] = torch.compile(peers.efficient_kan(state, **options))
    # flashkan's cancellation leaves no right digit in half precision.
    if cubic and row.dtype.itemsize >= 4 and peers.installed("flashkan"):
        found["flashkan"] = peers.flashkan(state, **options)
    if cubic and peers.installed("inkan"):
        found |= _inkan_modes(row, state)
    return found


def _inkan_modes(row, state):
    def inkan(contraction="dense", **modes):
        return peers.inkan(state, contraction=contraction, base_activation=row.activation, **modes)

    found = {
        "inkan-local": inkan(basis_mode="local"),
        "inkan-dense": inkan(basis_mode="dense"),
        "inkan-compiled": torch.compile(inkan(compile_basis=False)),
    }
    if row.batch * row.inputs <= 4096:  # where entering compiled code costs as much as the basis
        found["inkan-eager"] = inkan(basis_mode="dense", compile_basis=False)
    if row.outputs <= 16:  # inkan's own limit for this mode, which gathers 4 values per edge
        found["inkan-direct"] = inkan("direct")
    return found
