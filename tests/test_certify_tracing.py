"""Proofs describe what the model really runs, or are refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from classifiers import Then, first
from torch import nn
from torch.nn.utils import prune

from kanext import KAN, KANLinear, evaluate
from kanext.certify import UnsupportedError, lipschitz, output_bounds, verified, worst_case
from kanext.defences import CertifiedTraining


def compile_wrapper(model):
    return torch.compile(model, backend="eager")


def compile_in_place(model):
    model.compile(backend="eager")
    return model


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


COMPILERS = {
    "wrapper": compile_wrapper,
    "nested wrapper": lambda model: nn.Sequential(compile_wrapper(model), nn.Identity()),
    "in place": compile_in_place,
    "forward": compile_forward,
}


def assert_bounds_match_output(model, x):
    for bound in output_bounds(model, x, x):
        torch.testing.assert_close(bound, model(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("compile_model", COMPILERS.values(), ids=COMPILERS)
def test_compiled_models_are_traced(compile_model):
    model = nn.Sequential(nn.Linear(3, 4), KANLinear(4, 2))
    prune.random_unstructured(model[0], "weight", 0.5)
    assert_bounds_match_output(compile_model(model), torch.rand(4, 3))


@pytest.mark.parametrize("compile_model", COMPILERS.values(), ids=COMPILERS)
def test_hooks_inside_compiled_code_are_refused(compile_model):
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.rand(4, 3)
    compiled = compile_model(model)
    compiled(x)  # the compiled code now skips the hook below
    model[0].register_forward_hook(lambda module, args, y: y + torch.tensor([100.0, 0]))
    with pytest.raises(UnsupportedError, match=r"hook inside torch\.compile"):
        verified(compiled, x, torch.zeros(4), 0.1)


def test_hooks_on_the_compiled_wrapper_are_traced():
    linear = nn.Linear(1, 2)
    linear.load_state_dict({"weight": torch.tensor([[10.0], [0]]), "bias": torch.tensor([0, 0.2])})
    model, x, y = compile_wrapper(linear), torch.tensor([[0.85]] * 2), torch.tensor([0, 0])
    assert verified(model, x, y, 0.1).all()
    with model.register_forward_pre_hook(lambda _, args: args[0] - 0.8):
        assert_bounds_match_output(model, x)
        assert verified(model, x, y, 0.02).all() and not verified(model, x, y, 0.04).any()
    model.register_forward_pre_hook(lambda _, args: args[0].masked_fill(args[0] > 0.9, 0))
    with pytest.raises(UnsupportedError, match="gt"):
        verified(model, x, y, 0.1)


def test_a_submodule_named_like_the_compiled_one_is_not_unwrapped():
    class Negation(nn.Module):
        def __init__(self):
            super().__init__()
            self._orig_mod = nn.Linear(3, 2)

        def forward(self, x):
            return -self._orig_mod(x)

    assert_bounds_match_output(Negation(), torch.rand(4, 3))


def test_a_tensor_subclass_may_change_a_function_and_is_refused():
    class Quantized(torch.Tensor):
        pass

    weight, x = torch.rand(2, 3).as_subclass(Quantized), torch.rand(4, 3)
    with pytest.raises(UnsupportedError, match="Quantized"):
        output_bounds(Then(nn.Identity(), lambda z: F.linear(z, weight)), x, x)


def test_a_constant_beyond_the_dtype_is_refused():
    model, x = Then(nn.Identity(), lambda z: z * 1e39), torch.zeros(2, 1)
    assert model(x).isnan().all()
    with pytest.raises(UnsupportedError, match=r"infinite in torch\.float32"):
        output_bounds(model, x, x)
    assert output_bounds(model, x.double(), x.double())[1].isfinite().all()


def test_nan_that_tracing_cannot_see_is_refused():
    model = Then(nn.Identity(), lambda z: z * (1 if len(z) == 2 else math.nan))
    with pytest.raises(UnsupportedError, match="its output is not"):
        output_bounds(model, torch.rand(5, 1), torch.ones(5, 1))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_layer_that_runs_twice_keeps_its_own_lipschitz_bound(norm):
    layer = nn.Linear(1, 1).requires_grad_(False)
    layer.weight.fill_(0.5)
    bound = lipschitz(nn.Sequential(layer, layer), (1,), norm)
    assert (bound.layers["0"], bound.model) == pytest.approx((0.5, 0.25))


def test_a_layer_that_copies_values_keeps_its_own_lipschitz_bound():
    model = nn.Sequential(Then(nn.Identity(), lambda z: z[:, [0, 0, 0, 0]]), nn.Flatten(0, 0))
    model.append(Then(nn.Identity(), lambda z: z.flip(1)))
    assert lipschitz(model, (1,), "l2").layers["0"] == pytest.approx(2)


LOW, HIGH = torch.tensor([0.1, -1, 0.3]), torch.tensor([0.2, 0.6, 2])
CLAMPS = {
    "clamp": lambda x: x.clamp(0.1, 0.7),
    "one side": lambda x: torch.clip(x, max=0.3),
    "in place": lambda x: (2 * x).clamp_(min=0.5),
    "crossed limits": lambda x: x.clamp(0.7, 0.1),
    "tensor limits": lambda x: x.clamp(LOW, HIGH),
    "max and min": lambda x: torch.max(LOW, torch.min(x, HIGH)),
    "maximum and minimum": lambda x: x.maximum(LOW).minimum(HIGH),
    "relu6": lambda x: F.relu6(10 * x),
}


@pytest.mark.parametrize("clamp", CLAMPS.values(), ids=CLAMPS)
def test_bounds_of_a_clamp_are_its_values_at_the_corners(clamp):
    lower = 2 * torch.rand(20, 3) - 0.5
    upper = lower + torch.rand(20, 3)
    actual = output_bounds(Then(nn.Identity(), clamp), lower, upper)
    torch.testing.assert_close(actual, (clamp(lower), clamp(upper)), atol=1e-4, rtol=0)


def test_worst_case_behind_a_clamp_matches_an_exhaustive_search():
    layer = KANLinear(2, 2, 12)
    layer.spline_weight.data.normal_()
    model = first(lambda z: (3 * (0.5 - z)).clamp(-0.6, 0.9) * 1.5, layer)
    x, y = torch.rand(12, 2), torch.zeros(12)
    mesh = torch.cartesian_prod(*[torch.linspace(-0.2, 0.2, 301)] * 2)
    expected = torch.stack([-model((point + mesh).clamp(0, 1)).diff().max() for point in x])
    torch.testing.assert_close(worst_case(model, x, y, 0.2).margin, expected, atol=3e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::kanext.attacks.RobustnessWarning")
def test_an_input_clamp_changes_no_report_and_no_certified_loss():
    model, x = KAN([4, 3], 20), torch.rand(30, 4).mul(1.4).sub(0.2).clamp(0, 1)
    model.layers[0].spline_weight.data.normal_()
    y, clamped = model(x).argmax(1), first(lambda z: z.clamp(0, 1), model)
    expected, actual = (evaluate(each, (x, y), 0.03) for each in (model, clamped))
    assert "CurveSearch" in [result.attack for result in actual.results]
    assert actual.robust_accuracy == expected.robust_accuracy
    assert actual.certified_accuracy == expected.certified_accuracy
    assert 0 < actual.certified_accuracy[0.03] < 1
    losses = [CertifiedTraining(0.03).loss(each, x, y, None) for each in (model, clamped)]
    torch.testing.assert_close(*losses)
