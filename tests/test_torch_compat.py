"""kanext gives the same results when a torch release drops a private API."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kanext import _torch_compat


@pytest.fixture(scope="module")
def load_outcome(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("outcomes")
    script = Path(__file__).with_name("missing_torch_api.py")
    command = [sys.executable, script, output_directory, "none", *_torch_compat.PRIVATE_APIS]
    # Neither CUDA nor OpenMP's threads survive a fork.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    stderr = subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    def load(path):
        assert (output_directory / path).exists(), stderr
        return torch.load(output_directory / path)

    return load


def test_the_installed_torch_has_every_private_api(load_outcome):
    """A failure means that users of this torch release are on a slower fallback."""
    assert _torch_compat.get_missing_apis() == []
    assert "Fast path: on" in load_outcome("none")["report"]


@pytest.mark.parametrize("path", _torch_compat.PRIVATE_APIS)
def test_layers_and_doctor_work_without_a_private_api(path, load_outcome):
    outcome = load_outcome(path)
    assert f"torch.{path}" in outcome["missing_apis"]
    assert all(outcome["kernel_call_counts"])
    torch.testing.assert_close(outcome["results"], load_outcome("none")["results"])
    assert outcome["is_healthy"]
    assert "Fast path: off" in outcome["report"] and f"torch.{path}" in outcome["report"]


def test_an_api_with_a_changed_signature_counts_as_missing(monkeypatch):
    monkeypatch.setattr(_torch_compat, "PRIVATE_APIS", {})
    monkeypatch.setattr(torch, "_changed", lambda tensor, new_argument: False, raising=False)
    assert _torch_compat._resolve_predicate("_changed", torch.ones(1))(torch.ones(1))
    assert _torch_compat.get_missing_apis() == ["torch._changed"]


def iterate_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def iterate_used_names(tree):
    """Yield attribute names, and the components of imports from torch."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from path if path[0] == "torch" else ()


def test_no_other_module_uses_a_private_name_that_kanext_does_not_define():
    compat_path = Path(_torch_compat.__file__)
    paths = set(compat_path.parent.rglob("*.py")) - {compat_path}
    trees = {path: ast.parse(path.read_text()) for path in paths}
    allowed_names = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}  # NamedTuple
    allowed_names.update(*map(iterate_defined_names, trees.values()))
    violations = [
        (path.name, name)
        for path, tree in trees.items()
        for name in set(iterate_used_names(tree)) - allowed_names
        if name.startswith("_") and not name.endswith("__")
    ]
    assert violations == []


def test_both_stream_getters_return_the_current_stream(gpu):
    stream = torch.cuda.Stream(0)
    with torch.cuda.stream(stream):
        assert _torch_compat.get_current_stream(0) == stream.cuda_stream
        assert _torch_compat._get_public_stream(0) == stream.cuda_stream
