"""Fast Kolmogorov-Arnold Network layers for PyTorch, and tools to measure their robustness."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kanext import attacks, certify, defences, functional, models, ops
    from kanext.cost import flops
    from kanext.estimators import KANClassifier, KANRegressor
    from kanext.evaluation import evaluate
    from kanext.fitting import fit
    from kanext.interpret.drawing import plot
    from kanext.interpret.formulas import symbolic
    from kanext.interpret.pruning import prune
    from kanext.interpret.shares import importance
    from kanext.layers import (
        KAN,
        FasterKAN,
        FasterKANLayer,
        FastKAN,
        FastKANLayer,
        KANConv1d,
        KANConv2d,
        KANConv3d,
        KANLinear,
        KANMixer,
    )
    from kanext.layers.whole import refine, share_outside, update_grid
    from kanext.storage.files import load, save
    from kanext.storage.pykan import from_pykan

__version__ = "0.1.0"
__all__ = [
    "KAN",
    "FastKAN",
    "FastKANLayer",
    "FasterKAN",
    "FasterKANLayer",
    "KANClassifier",
    "KANConv1d",
    "KANConv2d",
    "KANConv3d",
    "KANLinear",
    "KANMixer",
    "KANRegressor",
    "attacks",
    "certify",
    "defences",
    "evaluate",
    "fit",
    "flops",
    "from_pykan",
    "functional",
    "importance",
    "load",
    "models",
    "ops",
    "plot",
    "prune",
    "refine",
    "save",
    "share_outside",
    "symbolic",
    "update_grid",
]

# Other classes are layers, and other names are modules.
_HOMES = {
    "refine": "layers.whole",
    "share_outside": "layers.whole",
    "update_grid": "layers.whole",
    "evaluate": "evaluation",
    "fit": "fitting",
    "KANClassifier": "estimators",
    "KANRegressor": "estimators",
    "flops": "cost",
    "importance": "interpret.shares",
    "prune": "interpret.pruning",
    "plot": "interpret.drawing",
    "symbolic": "interpret.formulas",
    "load": "storage.files",
    "save": "storage.files",
    "from_pykan": "storage.pykan",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that the command line starts without importing torch.
    if name not in __all__:
        raise AttributeError(f"module 'kanext' has no attribute {name!r}")
    if name.islower() and name not in _HOMES:
        return import_module(f"kanext.{name}")
    globals()[name] = getattr(import_module(f"kanext.{_HOMES.get(name, 'layers')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
