"""The B-spline layers of other libraries, loaded from a `kanext.KANLinear`'s state."""

from importlib.util import find_spec

import torch

# Import name -> the name in the report.
PACKAGES = {
    "inkan": "inkan",
    "flashkan": "flashkan",
    "convkan": "efficient-kan (convkan)",
    "torchattacks": "torchattacks",
    "foolbox": "foolbox",
    "pyautoattack": "pyautoattack",
    "kan": "pykan",
}


def installed(package):
    return find_spec(package) is not None


def missing():
    return [name for package, name in PACKAGES.items() if not installed(package)]


def efficient_kan(state, **options):
    from convkan.kanlinear import KANLinear

    class EfficientKAN(KANLinear):
        # convkan ships efficient-kan's layer with a leading group axis.
        def forward(self, x):
            return super().forward(x.unsqueeze(0)).squeeze(0)

    outputs, inputs, bases = state["spline_weight"].shape
    degree = state["grid"].shape[1] - bases - 1
    layer = EfficientKAN(inputs, outputs, bases - degree, degree, **options).to(state["grid"])
    layer.load_state_dict({key: value[None] for key, value in state.items()})
    return layer


def inkan(state, **modes):
    from inkan import KANLayer

    outputs, inputs, bases = state["spline_weight"].shape
    layer = KANLayer(inputs, outputs, grid_size=bases - 3, **modes).to(state["grid"])
    weight = torch.cat([scaled_weight(state).flatten(1), state["base_weight"]], dim=1)
    layer.load_state_dict({"weight": weight, "grid_starts": state["grid"][0, :bases]})
    return layer


def flashkan(state, **options):
    from flashkan import KANLayer

    outputs, inputs, bases = state["spline_weight"].shape
    layer = KANLayer(inputs, outputs, grid_size=bases - 3, **options).to(state["grid"])
    layer.load_state_dict(
        {
            "spline_weight": scaled_weight(state),
            "base_weight": state["base_weight"],
            "grid_starts": state["grid"][0, :bases],
        }
    )
    return layer


def scaled_weight(state):
    """The coefficients for a layer that has no scaler."""
    return state["spline_weight"] * state["spline_scaler"][..., None]
