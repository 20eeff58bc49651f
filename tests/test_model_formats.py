"""Model files and state_dicts of release 0.1.0 load completely. Never regenerate these fixtures."""

import json
from functools import partial
from pathlib import Path

import pytest
import safetensors
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import kanext
from kanext.storage import description

FORMATS = Path(__file__).parent / "formats"
MODEL_FILES = sorted(FORMATS.glob("models-1/*.safetensors"))
STATE_DICT_MODELS = {
    "linear": partial(kanext.KANLinear, 3, 2),
    "linear-options": partial(
        kanext.KANLinear,
        *(3, 2, 4, 2, 0.2, 0.5, 2.0, False, partial(nn.LeakyReLU, 0.3), 0.1, (-2, 3)),
        basis="rbf",
        bias=True,
        widen_grid=True,
        dtype=torch.float64,
    ),
    "kan": partial(kanext.KAN, [3, 2, 2], 3, 2, basis="rswaf"),
    "conv1d": partial(kanext.KANConv1d, 2, 4, 3, 2, 1, 2, padding_mode="ignore", shared=True),
    "conv2d": partial(
        kanext.KANConv2d, 2, 2, (2, 3), padding="same", groups=2, padding_mode="reflect"
    ),
    "conv3d": partial(kanext.KANConv3d, 1, 2, 2, bias=False, grid_size=2, basis="rbf"),
    "fast-kan": partial(kanext.FastKAN, [3, 2, 2], -1, 3, 5, base_activation=F.gelu),
    "fast-kan-layer": partial(
        kanext.FastKANLayer, 3, 2, use_base_update=False, use_layernorm=False
    ),
    "faster-kan": partial(kanext.FasterKAN, [3, 4, 2], num_grids=4, train_grid=True),
    "faster-kan-layer": partial(
        kanext.FasterKANLayer, 3, 2, -1, 1, 3, inv_denominator=0.3, use_layernorm=False
    ),
    "mixer": partial(kanext.KANMixer, (1, 4, 4), 2, 2, 2, 1, 2, 2, grid_size=2),
}


def assert_recorded_output(model, name):
    records = load_file(FORMATS / "model-outputs-1.safetensors")
    torch.manual_seed(0)  # for the noise of Smoothed
    torch.testing.assert_close(model(records[f"{name}/x"]), records[f"{name}/y"])


def read_metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["kanext"])


def assert_same_description(actual, expected):
    """Arguments may be added in later releases, and torch's differ between its versions."""
    assert actual["type"] == expected["type"]
    if not hasattr(nn, expected["type"]):
        assert actual["arguments"].keys() >= expected["arguments"].keys()
    for name in actual["arguments"].keys() & expected["arguments"].keys():
        assert actual["arguments"][name] == expected["arguments"][name], name
    assert list(actual["children"]) == list(expected["children"])
    for name, child in expected["children"].items():
        assert_same_description(actual["children"][name], child)


@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: path.stem)
def test_model_file_loads_completely(path, tmp_path):
    model = kanext.load(path)
    assert_recorded_output(model, path.stem)
    kanext.save(model, tmp_path / "copy")
    actual, expected = read_metadata(tmp_path / "copy"), read_metadata(path)
    assert_same_description(actual["model"], expected["model"])
    for key in ("tied", "frozen", "eval"):
        assert actual[key] == expected[key]
    tensors = {k: v for k, v in load_file(tmp_path / "copy").items() if "edge_mask" not in k}
    torch.testing.assert_close(tensors, load_file(path), rtol=0, atol=0)


def test_every_saveable_class_has_a_fixture():
    classes = {type(module) for path in MODEL_FILES for module in kanext.load(path).modules()}
    assert classes >= {cls for cls in description._NAMES if isinstance(cls, type)}


@pytest.mark.parametrize("name", STATE_DICT_MODELS)
def test_state_dict_loads_completely(name):
    state = load_file(FORMATS / f"state-dicts-1/{name}.safetensors")
    model = STATE_DICT_MODELS[name]().eval()
    model.load_state_dict(state)
    assert_recorded_output(model, name)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
