"""A model that clamps its input to the bounds is attacked as strongly as one that does not."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from classifiers import Then, accuracy, counted, digits, digits_mlp, first, linear, some_digits
from torch import nn

from kanext import evaluate
from kanext.attacks import APGD, BIM, CW, FGSM, PGD
from kanext.defences import TRADES, AdversarialTraining

pytestmark = pytest.mark.filterwarnings("error")

# Each is the identity on [0, 1], up to rounding.
CLAMPS = {
    "clamp": lambda x: x.clamp(0, 1),
    "hardtanh": lambda x: F.hardtanh(x, 0, 1),
    "relu": torch.relu,
    "upper limit": lambda x: x.clamp(max=1),
    "normalised": lambda x: ((x - 0.5) / 0.25).clamp(-2, 2) * 0.25 + 0.5,
    "levels": lambda x: (x * 255).clip(0, 255) / 255,
    "some features": lambda x: torch.cat([x[..., :4].clamp(0, 1), x[..., 4:]], -1),
    "tensor limits": lambda x: x.maximum(torch.tensor(0.0)).minimum(torch.tensor(1.0)),
}
ATTACKS = {
    "FGSM": FGSM(0.1),
    "BIM": BIM(0.1),
    "PGD": PGD(0.1),
    "APGD": APGD(0.1, steps=10),
    "APGD-dlr": APGD(0.1, steps=10, loss="dlr", rivals=2),
    "FGSM-l2": FGSM(0.6, norm="l2"),
    "PGD-l2": PGD(0.6, norm="l2"),
    "APGD-l2": APGD(0.6, steps=10, norm="l2"),
}


def measure_robust_accuracy(attack, model, x, y, **options):
    return accuracy(model, attack(model, x, y, **options), y)


@pytest.mark.parametrize("clamp", CLAMPS.values(), ids=CLAMPS)
@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
def test_clamp_does_not_raise_robust_accuracy(attack, clamp):
    model, (x, y) = digits_mlp(), some_digits(200)
    expected = measure_robust_accuracy(attack, model, x, y)
    assert expected < 0.8
    assert measure_robust_accuracy(attack, first(clamp, model), x, y) <= expected + 0.0051


@pytest.mark.parametrize(
    "clamp",
    [
        lambda x: x.half().clamp(0, 1).float(),
        lambda x: x.bfloat16().clamp(0, 1).float(),
        lambda x: x.clamp(1e-4, 1 - 1e-4),
        lambda x: (x + 100).clamp(100, 101) - 100,
    ],
    ids=["float16", "bfloat16", "narrower limits", "offset"],
)
@pytest.mark.parametrize("name", ["FGSM", "BIM", "PGD", "APGD", "PGD-l2"])
def test_clamp_that_also_blocks_values_near_the_bounds(name, clamp):
    model, (x, y), attack = digits_mlp(), some_digits(200), ATTACKS[name]
    x = x.round()
    expected = measure_robust_accuracy(attack, model, x, y)
    assert measure_robust_accuracy(attack, first(clamp, model), x, y) <= expected + 0.0051


def test_clamp_is_detected_when_only_later_iterates_reach_a_bound():
    # The loss peaks at 0.1, and the first step overshoots to the bound.
    model = Then(nn.Identity(), lambda x: torch.cat([(x - 0.1).square(), 0 * x - 1], 1))
    x, y, attack = torch.tensor([[0.15]] * 2), torch.zeros(2), BIM(0.5, steps=4, step_size=0.16)
    expected = attack(model, x, y)
    torch.testing.assert_close(attack(first(CLAMPS["clamp"], model), x, y), expected)


@pytest.mark.parametrize("bounds", [(0, 1), (0, None)], ids=str)
def test_clamp_does_not_lengthen_cw_perturbations(bounds):
    model, (x, y), attack = digits_mlp(), some_digits(10), CW(steps=100, rounds=4, c=0.1, lr=0.05)
    expected, actual = (
        (attack(each, x, y, bounds) - x).flatten(1).norm(dim=1)
        for each in (model, first(torch.relu, model))
    )
    assert expected.count_nonzero() >= 9
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_cw_leaves_an_exact_tie():
    model = Then(nn.Identity(), lambda x: torch.cat([x - 0.5, 0.5 - x], 1))
    x, y = torch.tensor([[0.5]]), torch.tensor([0])
    assert CW(steps=20, rounds=1, c=1)(model, x, y, None) < 0.5


def test_clamp_replaces_missing_bounds():
    model, (x, y) = digits_mlp(), some_digits(200)
    expected = measure_robust_accuracy(PGD(0.1), model, x, y)
    clamped = first(CLAMPS["clamp"], model)
    assert measure_robust_accuracy(PGD(0.1), clamped, x, y, bounds=None) <= expected + 0.011


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_clamp_in_other_precisions(dtype):
    model, x = linear(16, 3).to(dtype), torch.rand(20, 16).round().to(dtype)
    y = model(x).argmax(1)
    expected, actual = (FGSM(0.1)(each, x, y) for each in (model, first(CLAMPS["clamp"], model)))
    assert (actual == expected).float().mean() > 0.99
    assert (actual < x).any() and (actual > x).any()


def test_clamp_in_a_compiled_model():
    warnings.filterwarnings("ignore", module="torch")  # the compiler's own
    plain, (x, y) = digits_mlp(), some_digits(50)
    model = nn.Sequential(nn.Hardtanh(0, 1), plain).eval()
    compiled = torch.compile(model, backend="aot_eager")
    assert (FGSM(0.1)(compiled, x, y) == FGSM(0.1)(plain, x, y)).float().mean() > 0.999


def test_black_and_white_images_have_a_gradient_in_evaluate():
    model, (x, y) = digits_mlp(), some_digits(50)
    expected, actual = (
        evaluate(each, (x.round(), y), attacks=PGD(0.1))
        for each in (model, first(CLAMPS["clamp"], model))
    )
    assert actual.robust_accuracy == expected.robust_accuracy and not actual.warnings


@pytest.mark.parametrize("defence", [AdversarialTraining(PGD(0.1, steps=5)), TRADES(0.1, steps=5)])
def test_clamp_does_not_change_the_training_loss(defence):
    model, (x, y) = copy.deepcopy(digits_mlp()), digits().train.batch(torch.arange(64), "cpu")
    expected, actual = (
        defence.loss(each, x, y, torch.Generator().manual_seed(0))
        for each in (model, first(CLAMPS["clamp"], model))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1)], ids=["on a bound", "inside"])
def test_an_infinite_gradient_gives_a_finite_step(norm, bounds):
    model = Then(nn.Identity(), lambda x: torch.cat([0.1 + 0 * x[:, :1], x[:, :1].sqrt()], 1))
    x, y = torch.tensor([[0.0, 0.5]]), torch.tensor([0])
    torch.testing.assert_close(
        FGSM(0.1, norm=norm)(model, x, y, bounds), x + torch.tensor([0.1, 0])
    )


def test_success_is_judged_on_the_bound_itself():
    # Class 1 wins just inside the lower bound of feature 0, and wherever feature 1 exceeds 0.55.
    def compute_logits(x):
        indicator, value = x.clamp(0, 1).split(1, 1)
        return torch.cat([0 * value, (indicator > 0).float() - 20 * indicator + value - 0.55], 1)

    model, x = Then(nn.Identity(), compute_logits), torch.tensor([[0.0, 0.5]])
    adversarial = BIM(0.1, stop_early=True)(model, x, torch.tensor([0]))
    assert model(adversarial).argmax(1) == 1


def test_a_model_without_a_clamp_gets_no_further_calls():
    (model, batch_sizes), (x, y) = counted(digits_mlp()), some_digits(20)
    PGD(0.1, steps=10)(model, x, y)
    assert batch_sizes == [20] * 10
