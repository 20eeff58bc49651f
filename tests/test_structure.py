"""Imports point down the map in docs/kernels.md."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "kanext"
LEVELS = [
    "__init__ __main__ cli doctor",
    "study",
    "compare",
    "interpret storage estimators cost",
    "training fitting objective lbfgs",
    "evaluation",
    "defences data metrics",
    "certify",
    "attacks",
    "models layers functional",
    "ops",
    "_native _torch_compat atomic errors modes progress tensor_files",
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names.split()}


def imported(file):
    """The parts of kanext that a file names in its imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*filter(None, [getattr(node, "module", None)]), alias.name]
                top, *parts = ".".join(path).split(".")
                if top == "kanext" and parts and parts[0] in LEVEL:
                    yield parts[0]


def test_imports_point_down():
    upward = []
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        upward += [(file.name, part) for part in imported(file) if LEVEL[part] < LEVEL[own]]
        if own == "attacks":  # they know nothing of KANs
            assert not {"models", "layers", "functional", "ops"} & set(imported(file)), file
    assert not upward


def test_a_layer_loads_no_other_library():
    code = """
import sys, numpy, torch
before = set(sys.modules)
import kanext
kanext.KANLinear(2, 3)(torch.zeros(1, 2))
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(loaded) - {"torch"} == {"kanext"}
