"""Whole models in safetensors files. Loading one runs no code from it."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from kanext import tensor_files
from kanext.layers import KANLinear
from kanext.layers.curves import Curves
from kanext.layers.whole import curve_layers
from kanext.storage.description import build, check_reproduced, describe

FORMAT_VERSION = 2  # version 1 has no edge_mask and no grid_parameters
_DESCRIPTION_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the structure and the state. An older file stays whole until the new one is."""
    description, state = describe(model), model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    contents = {
        "format_version": FORMAT_VERSION,
        "model": description,
        "tied": {n: first_names[id(t)] for n, t in state.items() if first_names[id(t)] != n},
        "frozen": [n for n, p in model.named_parameters() if not p.requires_grad],
        "grid_parameters": [
            name
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, Curves) and isinstance(module.grid, nn.Parameter)
        ],
        "eval": [n for n, m in model.named_modules(remove_duplicate=False) if not m.training],
    }
    text = json.dumps(contents, default=lambda number: number.item())  # NumPy's numbers
    tensors = tensor_files.copies({name: state[name] for name in first_names.values()})
    try:
        with torch.device("meta"):
            check_reproduced(model, build(json.loads(text)["model"]))
        _assemble(json.loads(text), tensors)
    except (RuntimeError, ValueError) as error:
        raise TypeError(
            f"this model was changed in a way that a file cannot hold: {error}"
        ) from error
    tensor_files.write(Path(path).expanduser().resolve(), tensors, "kanext", text)


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> nn.Module:
    """The model that `save` wrote, with its dtypes, modes and frozen parameters."""
    try:
        tensors, text = tensor_files.read(Path(path).expanduser(), "kanext", device)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    if text is None:
        raise ValueError(f"{path} holds tensors, but no model from kanext.save")
    try:
        contents = json.loads(text)
        if (version := contents["format_version"]) in range(1, FORMAT_VERSION + 1):
            return _assemble(contents, tensors)
    except _DESCRIPTION_ERRORS as error:
        raise ValueError(f"{path} describes no model that kanext can build: {error!r}") from error
    raise ValueError(f"{path} has format version {version}, above {FORMAT_VERSION}; upgrade kanext")


def _assemble(contents: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    with torch.device("meta"):
        model = build(contents["model"])
    layers = curve_layers(model)
    for name in contents.get("grid_parameters", ()):
        layers[name].grid = nn.Parameter(layers[name].grid)
    state = dict(tensors)
    for name, _ in model.named_parameters():
        if name in state:
            state[name] = nn.Parameter(state[name])
    model.load_state_dict(
        state | {n: state[first] for n, first in contents["tied"].items()}, assign=True
    )
    frozen, in_eval = set(contents["frozen"]), set(contents["eval"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, module in model.named_modules():
        module.training = name not in in_eval
        if contents["format_version"] == 1 and isinstance(module, KANLinear):
            module.infer_edge_mask()
    return model
