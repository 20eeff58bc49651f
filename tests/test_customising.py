"""What users do to modules: hooks, wrappers, subclasses, other activations, late initialisation."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import assert_near
from numpy.polynomial.polynomial import polyval
from torch import nn
from torch.nn.utils import prune

import kanext
from kanext import FasterKANLayer, FastKANLayer, KANLinear

each_radial = pytest.mark.parametrize("kind", [FastKANLayer, FasterKANLayer])


@each_radial
@pytest.mark.parametrize("part", ["rbf", "spline_linear"])
def test_hooks_on_the_parts_of_a_radial_layer_run(kind, part):
    layer, x = kind(4, 3), torch.randn(5, 4)
    before = layer(x)
    getattr(layer, part).register_forward_hook(lambda module, inputs, output: 2 * output)
    spline = kind(4, 3)
    spline.load_state_dict(layer.state_dict())
    spline.use_base_update = False
    torch.testing.assert_close(layer(x), before + spline(x))


@each_radial
def test_a_pruned_radial_layer_trains(kind):
    layer, x = kind(4, 3), torch.randn(5, 4)
    prune.l1_unstructured(layer.spline_linear, "weight", 0.5)
    optimiser, losses = torch.optim.SGD([layer.spline_linear.weight_orig], 0.01), []
    for _ in range(3):
        losses.append(layer(x).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[0] > losses[1] > losses[2]


def test_a_hook_on_the_base_activation_runs():
    layer, x = KANLinear(4, 3), torch.randn(5, 4)
    before = layer(x)
    layer.base_activation.register_forward_hook(lambda module, inputs, output: 2 * output)
    torch.testing.assert_close(layer(x), before + F.silu(x) @ layer.base_weight.T)


def test_a_subclass_may_replace_the_basis():
    class Clamped(KANLinear):
        def b_splines(self, x):
            return super().b_splines(x.clamp(-1, 1))

    layer, x = Clamped(4, 3), 5 + torch.rand(5, 4)
    nn.init.zeros_(layer.base_weight)
    assert layer(x).any()
    torch.testing.assert_close(layer(x), layer(torch.ones(5, 4)))


@pytest.mark.parametrize("kind", [KANLinear, FastKANLayer])
def test_an_activation_that_works_in_place(kind):
    results = []
    for inplace in (False, True):
        torch.manual_seed(0)
        activation = partial(nn.ReLU, inplace) if kind is KANLinear else nn.ReLU(inplace)
        layer, x = kind(4, 3, base_activation=activation), torch.randn(5, 4, requires_grad=True)
        layer(x).sum().backward()
        results.append((x, x.grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", [KANLinear, FastKANLayer, FasterKANLayer])
def test_a_layer_made_on_the_meta_device_can_be_initialised(kind):
    with torch.device("meta"):
        layer = kind(4, 3)
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())


def test_every_trainable_parameter_gets_a_gradient_as_ddp_needs():
    layer = FasterKANLayer(4, 3, train_grid=True, train_inv_denominator=True)
    layer(torch.randn(5, 4)).sum().backward()
    assert all(p.grad is not None for p in layer.parameters() if p.requires_grad)


def test_the_regulariser_of_a_large_float16_layer():
    layer = KANLinear(400, 400, dtype=torch.float16)
    nn.init.ones_(layer.spline_weight)
    assert layer.regularization_loss(1, 0).item() == 160_000


def test_autocast_keeps_a_float32_input_of_a_bfloat16_layer_unrounded():
    layer, x = KANLinear(4, 3, dtype=torch.bfloat16), torch.randn(5, 4)
    with torch.autocast("cpu"):
        y = layer(x)
    assert torch.equal(y, layer.float()(x).bfloat16())


def test_autocast_rounds_only_the_output_of_the_paths_that_use_matrix_products():
    layer, x = KANLinear(4, 3), torch.randn(5, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    with torch.autocast("cpu"):
        (found,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        transformed = torch.func.vmap(layer)(x)
    assert_near(found, expected, 1e-5)
    torch.testing.assert_close(transformed, layer(x).bfloat16(), rtol=2**-7, atol=0)


def monomials(u, size):
    return u[..., None] ** torch.arange(size)


def test_an_own_basis_gets_u_between_the_grids_ends():
    layer = KANLinear(2, 3, 2, 1, grid_range=(0, 4), basis=monomials).double()
    x = 4 * torch.rand(50, 2).double()
    coefficients = layer.scaled_spline_weight.detach().numpy().T
    curves = polyval((x / 2 - 1).numpy()[..., None], coefficients, tensor=False)
    expected = torch.from_numpy(curves.sum(1)) + F.silu(x) @ layer.base_weight.T
    torch.testing.assert_close(layer(x), expected)
    # Polynomials of a degree hold those on any other range, and those of lower degrees.
    layer.update_grid(x), layer.refine(4)
    assert layer.spline_weight.shape[-1] == 5
    torch.testing.assert_close(layer(x), expected)


def test_an_own_basis_in_the_other_tools(tmp_path):
    model, x = kanext.KAN([2, 3, 1], 2, 1, basis=monomials), torch.rand(200, 2)
    kanext.fit(model, x, x.prod(1, keepdim=True))
    assert_near(kanext.prune(model, x)(x), x.prod(1, keepdim=True), 0.05)
    assert_near(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x), 1e-6)
    assert kanext.flops(model, (2,)).executed > 0
    with pytest.raises(TypeError, match="state_dict"):
        kanext.save(model, tmp_path / "model")
    with pytest.raises(kanext.certify.UnsupportedError, match="basis must be"):
        kanext.certify.output_bounds(model, x, x)
    with pytest.raises(ValueError, match="add a last dimension"):
        KANLinear(2, 3, basis=lambda u, size: u)(x)
    with pytest.raises(TypeError, match="instance"):
        KANLinear(2, 3, basis=nn.Tanh)


def test_a_basis_need_not_be_hashable():
    @dataclass
    class Powers:
        def __call__(self, u, size):
            return monomials(u, size)

    assert KANLinear(2, 3, basis=Powers())(torch.rand(4, 2)).shape == (4, 3)


def test_a_half_precision_subclass_may_compute_its_basis_from_the_grid():
    class Hats(KANLinear):
        def b_splines(self, x):
            return (1 - (x[..., None] - self.grid[:, 2:-2]).abs()).relu()

    layer, x = Hats(4, 3).bfloat16(), torch.rand(5, 4).bfloat16()
    assert_near(layer(x), layer.float()(x.float()), 2**-6)
