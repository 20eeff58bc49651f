"""Pruning masks, resized grids and deferred initialization, under optimizers and checkpoints."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from cases import assert_near
from torch import nn, optim

import kanext
from kanext import KAN, KANConv1d, KANLinear

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adam": partial(optim.Adam, lr=0.01),
    "fused adamw": partial(optim.AdamW, lr=0.01, fused=True),
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "rmsprop": partial(optim.RMSprop, momentum=0.5),
}


def run_steps(model, optimizer, x, step_count=3):
    def compute_loss():
        optimizer.zero_grad()
        loss = (model(x) - (3 * x).sin().sum(1, keepdim=True)).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(compute_loss) for _ in range(step_count)]


def create_pruned_model(**options):
    """Return a KAN([3, 4, 2]) that has lost a hidden node and every edge of input 1."""
    model = KAN([3, 4, 2], **options)
    with torch.no_grad():
        for layer, index in zip(model.layers, (1, 3), strict=True):
            layer.base_weight[:, index] *= 1e-6
            layer.spline_weight[:, index] *= 1e-6
    pruned = kanext.prune(model, torch.rand(100, 3), 1e-3)
    assert pruned.layers[0].edge_mask.tolist() == [[True, False, True]] * 3
    return pruned


def assert_input_is_pruned(model):
    x = torch.rand(20, 3)
    assert torch.equal(model(x), model(x + torch.tensor([0, 0.5, 0])))
    assert kanext.importance(model, x).inputs[1] == 0


def create_muon(parameters):
    return optim.Muon([parameter for parameter in parameters if parameter.ndim == 2], lr=0.1)


@pytest.mark.parametrize("has_scaler", [True, False])
@pytest.mark.parametrize("create_optimizer", [*OPTIMIZERS.values(), optim.LBFGS, create_muon])
def test_pruned_edges_stay_pruned_under_any_optimizer(create_optimizer, has_scaler):
    model, x = create_pruned_model(enable_standalone_scale_spline=has_scaler), torch.rand(50, 3)
    initial_output = model(x)
    run_steps(model, create_optimizer(model.parameters()), x)
    assert not torch.equal(model(x), initial_output)
    assert_input_is_pruned(model)


def copy_through_file(model, directory):
    kanext.save(model, directory / "model")
    return kanext.load(directory / "model")


def copy_through_state_dict(model, directory, assign=False):
    with torch.device("meta" if assign else "cpu"):
        restored = KAN([3, 4, 2])
    restored.load_state_dict(dict(model.state_dict()), assign=assign)
    return restored


@pytest.mark.parametrize(
    "copy_model",
    [
        copy_through_file,
        copy_through_state_dict,
        partial(copy_through_state_dict, assign=True),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: kanext.prune(model, torch.rand(50, 3), 0),
    ],
    ids=["file", "state_dict", "assign", "pickle", "second prune"],
)
def test_pruned_and_refined_model_survives_copying(copy_model, tmp_path):
    model, x = create_pruned_model(), torch.rand(50, 3)
    model.refine(10)
    restored = copy_model(model, tmp_path)
    assert torch.equal(restored(x), model(x)) and repr(restored) == repr(model)
    with torch.no_grad():  # as an evolution strategy would
        for parameter in restored.parameters():
            parameter.add_(torch.randn_like(parameter))
    assert_input_is_pruned(restored)


@pytest.mark.parametrize("multi_avg_fn", [None, optim.swa_utils.get_ema_multi_avg_fn(0.9)])
def test_pruned_model_can_be_averaged_with_its_buffers(multi_avg_fn):
    model, x = create_pruned_model(), torch.rand(50, 3)
    averaged = optim.swa_utils.AveragedModel(model, multi_avg_fn=multi_avg_fn, use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(model)
    torch.testing.assert_close(averaged(x), model(x))
    assert_input_is_pruned(averaged.module)


def test_pruned_model_compiles_and_has_valid_bounds():
    model, x = create_pruned_model().eval(), torch.rand(9, 3)
    model.layers[0].base_weight.data.normal_()
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(x), model(x), 1e-6)
    radius = torch.tensor([0, 0.5, 0])
    for bound in kanext.certify.output_bounds(model, x - radius, x + radius):
        assert_near(bound, model(x), 1e-3)


def test_unpruned_state_and_reset_remove_the_mask():
    source, x = KANLinear(3, 2, bias=True), torch.rand(50, 3)
    for restore in (lambda m: m.load_state_dict(source.state_dict()), KANLinear.reset_parameters):
        layer = kanext.prune(source, x, 10)
        assert layer.is_pruned
        restore(layer)
        assert "edge_mask" not in layer.state_dict() and layer(x).std(0).all()


def test_version_1_formats_keep_their_pruned_edges():
    model = kanext.load(Path(__file__).parent / "formats/models-1/refined-and-pruned.safetensors")
    pruned_layers = [layer for layer in model.layers if (layer.base_weight == 0).any()]
    assert pruned_layers
    for layer in pruned_layers:
        expected, state = layer.base_weight != 0, layer.state_dict()
        assert torch.equal(layer.edge_mask, expected)
        del state["edge_mask"]
        state._metadata[""]["version"] = 1
        layer.load_state_dict(state)
        assert torch.equal(layer.edge_mask, expected)
        del layer.edge_mask, layer.is_pruned
        assert torch.equal(pickle.loads(pickle.dumps(layer)).edge_mask, expected)


def test_fit_trains_a_zero_initialized_layer():
    layer, x = KANLinear(2, 1), torch.rand(50, 2)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    assert kanext.fit(layer, x, nn.functional.silu(x).sum(1), steps=2).loss[-1] < 1e-6


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("grid_size", [2, 20])
def test_optimizer_from_before_refine_trains_like_a_new_one(name, grid_size):
    layer, x = KANLinear(2, 1), torch.rand(50, 2)
    optimizer = OPTIMIZERS[name]([layer.spline_weight])
    losses = run_steps(layer, optimizer, x)  # these keep the old graphs alive
    layer.refine(grid_size)
    expected = copy.deepcopy(layer)
    losses += run_steps(layer, optimizer, x)
    run_steps(expected, OPTIMIZERS[name]([expected.spline_weight]), x)
    assert torch.equal(layer.spline_weight, expected.spline_weight)


def test_lbfgs_from_before_refine_raises():
    layer, x = KANLinear(2, 1), torch.rand(50, 2)
    optimizer = optim.LBFGS(layer.parameters(), max_iter=2)
    run_steps(layer, optimizer, x)
    layer.refine(20)
    with pytest.raises(RuntimeError, match="size"):
        run_steps(layer, optimizer, x)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes_from_a_refined_checkpoint(name):
    models, x = [KAN([2, 3, 1]), KAN([2, 3, 1])], torch.rand(50, 2)
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in models]
    models[0].refine(10)
    run_steps(models[0], optimizers[0], x)
    models[1].load_state_dict(models[0].state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    for model, optimizer in zip(models, optimizers, strict=True):
        run_steps(model, optimizer, x)
    assert models[1].grid_size == 10 and torch.equal(models[1](x), models[0](x))


@pytest.mark.parametrize("basis", ["bspline", "rbf"])
def test_refined_convolution_state_dict_loads(basis):
    refined, restored = (KANConv1d(4, 6, 3, groups=2, basis=basis) for _ in range(2))
    refined.refine(9)
    with torch.inference_mode():
        restored.load_state_dict(refined.state_dict())
    x = torch.randn(2, 4, 7)
    assert torch.equal(restored(x), refined(x))


@pytest.mark.parametrize(
    "arguments", [{"in_features": 3}, {"out_features": 3}, {"spline_order": 2}, {"basis": "rbf"}]
)
def test_state_dict_of_another_architecture_is_refused(arguments):
    layer = KANLinear(2, 2)
    other = KANLinear(**{"in_features": 2, "out_features": 2, "grid_size": 9} | arguments)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(other.state_dict())
    assert layer.grid_size == 5 and layer.spline_weight.shape == (2, 2, 8)


@pytest.mark.parametrize("tied", [["spline_weight"], ["grid"], ["grid", "spline_weight"]], ids=str)
def test_tied_layers_change_grids_together(tied):
    model, x = KAN([2, 2, 2], 20, bias=True).double(), torch.rand(500, 2).double() * 0.4 + 0.5
    first, second = model.layers
    nn.init.constant_(first.bias, -0.6)
    for layer in model.layers:
        layer.spline_weight.data.copy_(torch.linspace(-1, 1, 23) ** 3)
    for name in tied:
        setattr(second, name, getattr(first, name))
    expected = model(x)
    model.update_grid(x)
    model.refine(40)
    assert_near(model(x), expected, 1e-3)
    assert all(getattr(second, name) is getattr(first, name) for name in tied)
    assert second.grid_size == 40


def test_tied_weights_on_different_grids_are_refused():
    model = nn.Sequential(KANLinear(2, 2), KANLinear(2, 2, grid_range=(-3, 3)))
    model[1].spline_weight = model[0].spline_weight
    with pytest.raises(ValueError, match="equal grids"):
        kanext.update_grid(model, torch.rand(20, 2))


@pytest.mark.parametrize("scale", [0.0, 0.5, 1.0, 3.0])
def test_scale_arguments_follow_the_documented_formula(scale):
    layer = KANLinear(100, 200, scale_base=scale, scale_spline=scale)
    expected = (6 / ((1 + 5 * scale**2) * 100)) ** 0.5
    for weight in (layer.base_weight, layer.spline_scaler):
        assert weight.abs().max().item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "create",
    [
        lambda: KANLinear(2, 2, grid_size=10**9),
        lambda: KANLinear(2, 2, spline_order=10**9),
        lambda: KANConv1d(2, 2, 3, grid_size=30_000),
        lambda: KAN([2, 2]).refine(10**5),
        lambda: kanext.KANMixer((1, 8), 2, depth=10**9),
    ],
)
def test_oversized_arguments_are_refused(create):
    with pytest.raises(ValueError, match="must be at most"):
        create()


def test_transformers_initializes_new_heads_and_loads_stored_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")

    class Backbone(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.stored = KAN([4, 4])
            self.add_heads()
            self.post_init()

        def add_heads(self):
            pass

    class Classifier(Backbone):
        def add_heads(self):
            self.linear = KANLinear(4, 3, bias=True, base_activation=nn.PReLU)
            self.convolution, self.custom = KANConv1d(4, 3, 2), KANLinear(4, 3)
            self.radial = kanext.FasterKANLayer(4, 3)

        def _init_weights(self, module):
            super()._init_weights(module)
            if module is self.custom:
                nn.init.constant_(module.base_weight, 7)

    backbone = Backbone(transformers.PretrainedConfig())
    backbone.stored.update_grid(torch.randn(50, 4))
    backbone.save_pretrained(tmp_path)
    model, reference = Classifier.from_pretrained(tmp_path), Classifier(backbone.config)
    torch.testing.assert_close(model.stored.state_dict(), backbone.stored.state_dict())
    expected_state = reference.state_dict()
    for name, tensor in model.state_dict().items():
        if name.endswith(("base_weight", "spline_weight", "scaler")) and "custom.base" not in name:
            assert tensor.std() > 1e-3 and tensor.abs().max() < 1, name
        elif not name.startswith("stored") and "spline_linear" not in name:
            torch.testing.assert_close(tensor, expected_state[name], msg=name)
