"""`save`, `load`, `from_pykan` and `flops`."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from cases import assert_near
from torch import nn
from torch.nn.utils import prune

import kanext
from kanext import KAN, KANConv2d, KANLinear, models

IMAGES, ROWS = (5, 2, 8, 8), (50, 3)


def refined_and_pruned():
    model = KAN([3, 9, 2], base_activation=nn.PReLU)
    model.layers[0].refine(11)
    return kanext.prune(model, torch.rand(ROWS), 0.5)


def create(name, **options):
    return lambda: models.create(name, input_shape=IMAGES[1:], num_classes=3, **options)


MODELS = {
    **{name: (create(name), IMAGES) for name in models.NAMES},
    "batch norm": (create("kanconv_kan", batch_norm=True, basis="rbf"), IMAGES),
    "mixer": (lambda: kanext.KANMixer(IMAGES[1:], 3, 2, basis="rswaf"), IMAGES),
    "convolution": (
        lambda: KANConv2d(2, 4, (2, 3), padding="same", groups=2, padding_mode="reflect"),
        IMAGES,
    ),
    "refined and pruned": (refined_and_pruned, ROWS),
    "options": (
        lambda: KANLinear(
            3,
            np.int64(2),
            4,
            2,
            enable_standalone_scale_spline=False,
            base_activation=lambda: nn.LeakyReLU(0.3),
            bias=True,
        ),
        ROWS,
    ),
    "fast": (lambda: kanext.FastKAN([3, 4, 2], -1, 3, 5, base_activation=F.gelu), ROWS),
    "fast alone": (
        lambda: kanext.FastKANLayer(3, 2, use_base_update=False, use_layernorm=False),
        ROWS,
    ),
    "faster": (lambda: kanext.FasterKAN([3, 4, 2], train_grid=True), ROWS),
    "smoothed": (lambda: kanext.defences.Smoothed(KAN([3, 2]), 0.25), ROWS),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_round_trip(tmp_path, name, dtype):
    build, shape = MODELS[name]
    model, x = build().to(dtype), torch.rand(shape, dtype=dtype)
    model(x)
    kanext.save(model.eval(), tmp_path / "model")
    state = torch.get_rng_state()
    loaded = kanext.load(tmp_path / "model")
    y = loaded(x)
    torch.set_rng_state(state)
    assert torch.equal(y, model(x)) and repr(loaded) == repr(model)
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_tied_weights_stay_tied(tmp_path):
    layer = KANLinear(2, 2)
    kanext.save(nn.Sequential(layer, layer), tmp_path / "model")
    first, second = kanext.load(tmp_path / "model")
    assert first.spline_weight is second.spline_weight and first.grid is second.grid


def write(path, contents, tensors):
    safetensors.torch.save_file(tensors, path, {"kanext": json.dumps(contents)})


def version_1(**changes):
    arguments = {
        "in_features": 2,
        "out_features": 3,
        "grid_size": 4,
        "spline_order": 2,
        "scale_noise": 0.1,
        "scale_base": 1.0,
        "scale_spline": 1.0,
        "enable_standalone_scale_spline": True,
        "base_activation": {"type": "Tanh", "arguments": {}, "children": {}},
        "grid_eps": 0.02,
        "grid_range": [-1.0, 1.0],
        "basis": "bspline",
        "bias": True,
        "widen_grid": False,
    }
    layer = {"type": "KANLinear", "arguments": arguments, "children": {}}
    layers = {"type": "ModuleList", "arguments": {}, "children": {"0": layer}}
    model = {"type": "KAN", "arguments": {}, "children": {"layers": layers}}
    return {"format_version": 1, "model": model, "tied": {}, "frozen": [], "eval": []} | changes


def test_format_version_1_opens(tmp_path):
    model, x = KAN([2, 3], 4, 2, base_activation=nn.Tanh, bias=True), torch.rand(4, 2)
    write(tmp_path / "model", version_1(), model.state_dict())
    assert torch.equal(kanext.load(tmp_path / "model")(x), model(x))


def test_bad_files_are_named(tmp_path):
    path, unknown = tmp_path / "model", {"type": "os.system", "arguments": {}, "children": {}}
    for make, message in [
        (lambda: torch.save(KAN([2, 2]), path), "not a whole safetensors file"),
        (
            lambda: safetensors.torch.save_file({"a": torch.ones(1)}, path),
            "no model from kanext.save",
        ),
        (lambda: write(path, version_1(format_version=3), {}), "format version 3"),
        (lambda: write(path, version_1(model=unknown), {}), "os.system"),
        (lambda: write(path, version_1(), {}), "Missing key"),
    ]:
        make()
        with pytest.raises(ValueError, match=message):
            kanext.load(path)


def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(tmp_path):
    class Own(KANLinear):
        pass

    extended, replaced = KANLinear(2, 2), kanext.FastKANLayer(2, 2)
    extended.register_buffer("extra", torch.ones(1))
    replaced.layernorm = nn.LayerNorm(2, eps=0.5)
    (tmp_path / "model").write_text("old")
    for model, message in [
        (Own(2, 2), "not Own"),
        (prune.l1_unstructured(KANLinear(2, 2), "base_weight", 1), "hooks"),
        (extended, "extra"),
        (replaced, "changed"),
    ]:
        with pytest.raises(TypeError, match=message):
            kanext.save(model, tmp_path / "model")
    assert (tmp_path / "model").read_text() == "old"


@pytest.mark.parametrize(
    ("path", "attribute", "value"),
    [
        ("0.layers.0.rbf", "width", 0.1),
        ("0.layers.0.rbf", "family", "rswaf"),
        ("0.layers.0.layernorm", "eps", 0.5),
        ("0.layers.0", "layernorm", nn.Identity()),
        ("0", "forward", torch.sin),
        ("1", "forward", torch.sin),
        ("1", "b_splines", torch.sin),
        ("1.base_activation", "forward", torch.sin),
        ("2", "padding", (2,)),  # a reflecting convolution caches its padding
    ],
)
def test_modified_module_is_refused(tmp_path, path, attribute, value):
    convolution = nn.Conv1d(1, 1, 3, padding_mode="reflect")
    model = nn.Sequential(kanext.FastKAN([3, 2]), KANLinear(2, 2), convolution)
    setattr(model.get_submodule(path), attribute, value)
    with pytest.raises(TypeError, match=f"{path}.* was changed"):
        kanext.save(model, tmp_path / "model")


def test_hook_inside_a_layer_is_refused(tmp_path):
    layer = kanext.FastKANLayer(3, 2)
    layer.rbf.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(TypeError, match=r"rbf .* has hooks"):
        kanext.save(layer, tmp_path / "model")


def test_argument_without_an_attribute_is_refused(tmp_path):
    layer = KANLinear(3, 2)
    del layer.grid_eps
    with pytest.raises(TypeError, match="grid_eps"):
        kanext.save(layer, tmp_path / "model")


def test_harmless_modifications_are_saved(tmp_path):
    model, x = KAN([3, 2], base_activation=lambda: F.gelu), torch.rand(4, 3)
    model.class_names, model.layers[0].grid_range = ["a", "b"], [-2, 2]
    kanext.save(model, tmp_path / "model")
    assert torch.equal(kanext.load(tmp_path / "model")(x), model(x))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Linear", {"in_features": 10**6, "out_features": 10**6, "device": "cpu"}, "device"),
        ("KANLinear", {"in_features": 10**6, "out_features": 10**6, "grid_size": 10**6}, "Missing"),
        ("FastKANLayer", {"input_dim": 2, "output_dim": 2, "num_grids": 10**12}, "Missing"),
        ("GroupNorm", {"num_channels": "%99d", "num_groups": 1}, "must be a number"),
        ("GroupNorm", {"num_channels": [[1]], "num_groups": 1}, "must be a number"),
        ("GroupNorm", {"num_channels": 2, "num_groups": 0}, "describes no model"),
    ],
)
def test_small_file_cannot_allocate_what_it_describes(tmp_path, name, arguments, message):
    model = {"type": name, "arguments": arguments, "children": {}}
    write(tmp_path / "model", version_1(model=model), {})
    with pytest.raises(ValueError, match=message):
        kanext.load(tmp_path / "model")


def test_pykans_recorded_case(shared):
    with np.load(shared / "golden/pykan.npz") as file:
        case = {key: torch.from_numpy(file[key]).double() for key in file if key != "meta"}
    model = kanext.from_pykan({key.removeprefix("state/"): value for key, value in case.items()})
    y = model(case["x"].requires_grad_())
    y.backward(case["grad_y"])
    assert_near(y, case["y"], 1e-12)
    assert_near(case["x"].grad, case["grad_x"], 1e-12)


def test_masked_pykan_edges_stay_pruned():
    source, x = KANLinear(2, 1), torch.rand(50, 2)
    state = {
        "act_fun.0.grid": source.grid,
        "act_fun.0.coef": source.spline_weight.transpose(0, 1),
        "act_fun.0.mask": torch.tensor([[1.0], [0.0]]),
        "symbolic_fun.0.mask": torch.zeros(1, 2),
        **{f"act_fun.0.scale_{name}": torch.ones(2, 1) for name in ("base", "sp")},
        **{f"{name}_scale_0": torch.ones(1) for name in ("node", "subnode")},
        **{f"{name}_bias_0": torch.zeros(1) for name in ("node", "subnode")},
    }
    model = kanext.from_pykan(state)
    kanext.fit(model, x, x.sum(1), steps=1)
    assert torch.equal(model(x), model(x * torch.tensor([1, 0])))
    assert not torch.equal(model(x), model(x * torch.tensor([0, 1])))


def test_live_pykan_models():
    kan = pytest.importorskip("kan", reason="pykan is not installed")
    theirs, x = kan.KAN([3, 4, 2], grid=7, k=2, auto_save=False), torch.randn(30, 3)
    assert_near(kanext.from_pykan(theirs.state_dict())(x), theirs(x), 1e-5)
    theirs.fix_symbolic(1, 3, 0, "sin", fit_params_bool=False, verbose=False, log_history=False)
    with pytest.raises(ValueError, match="layer 1 has a symbolic edge from 3 to 0"):
        kanext.from_pykan(theirs.state_dict())
    with pytest.raises(ValueError, match="layer 0 has product nodes"):
        kanext.from_pykan(kan.KAN([2, [1, 1], 1], auto_save=False).state_dict())
    with pytest.raises(ValueError, match="no pykan model's state_dict"):
        kanext.from_pykan(KAN([2, 2]).state_dict())


@pytest.mark.parametrize("base_fun", ["silu", "identity", "zero"])
def test_pykan_model_brings_its_base_function(base_fun):
    kan = pytest.importorskip("kan", reason="pykan is not installed")
    model, x = kan.KAN([3, 4, 2], base_fun=base_fun, auto_save=False), torch.randn(30, 3)
    assert_near(kanext.from_pykan(model)(x), model(x), 1e-5)
    model.input_id = torch.tensor([2, 0, 1])
    with pytest.raises(ValueError, match=r"input columns \[2, 0, 1\]"):
        kanext.from_pykan(model)
