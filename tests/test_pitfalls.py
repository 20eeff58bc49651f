"""The inputs on which attacks tend to fail quietly, and flatter the model."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from classifiers import (
    Then,
    accuracy,
    counted,
    digits_mlp,
    distance_to_boundary,
    first,
    linear,
    points,
    some_digits,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kanext import KAN, evaluate
from kanext.attacks import APGD, CW, FGSM, PGD, RobustnessWarning, Square, to_uint8
from kanext.defences import Smoothed

pytestmark = pytest.mark.filterwarnings("error")  # a sound model must not set off a check
EPS = 0.1


@pytest.fixture(scope="module")
def plain():
    """A model, its test data, and its robust accuracy under the default suite."""
    model, data = digits_mlp(), some_digits(100)
    robust = evaluate(model, data, EPS).robust_accuracy[EPS]
    assert 0.2 < robust < 0.7
    return model, data, robust


def test_normalised_images_are_refused_even_at_zero_budget(plain):
    model, (x, y), _ = plain
    with pytest.raises(ValueError, match=r"spans \[-1.0, 1.0\], outside the bounds \[0.0, 1.0\]"):
        evaluate(model, (2 * x - 1, y), 0)
    with pytest.raises(ValueError, match=r"spans \[-1.0, 1.0\]"):
        evaluate(model, [(x, y), (2 * x - 1, y)], attacks=[])


def test_a_zero_budget_changes_nothing(plain):
    model, (x, y), _ = plain
    report = evaluate(model[1:], (2 * x - 1, y), 0, bounds=(-1, 1))
    assert report.robust_accuracy[0] == report.clean_accuracy > 0.9
    assert report.worst[0].doc == 0


@pytest.mark.parametrize(
    "change",
    [lambda z: z - 100, lambda z: z * 1000, lambda z: z.softmax(1), lambda z: z.log_softmax(1)],
    ids=["shifted", "scaled", "softmax", "log_softmax"],
)
def test_the_form_of_the_output_does_not_matter(plain, change):
    model, data, robust = plain
    assert evaluate(Then(model, change), data, EPS).robust_accuracy[EPS] == robust


def test_cw_on_black_and_white_images(plain):
    model, (x, y), _ = plain
    report = evaluate(model, (x[:10].round(), y[:10]), attacks=CW(rounds=5))
    assert report.results[0].outcome.accuracy == 0
    assert 0 < report.results[0].outcome.doc < 2


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.1)])
def test_few_classes_and_bounds_per_feature_give_the_exact_answer(classes, norm, eps):
    model, offset = linear(6, classes), torch.tensor([-50.0, 0, 3, 10, -1, 7])
    x = points(60, 6)
    y = model(x).argmax(1)
    shifted, bounds = first(lambda row: row - offset, model), (offset, offset + 1)
    report = evaluate(shifted, (x + offset, y), eps, norm=norm, bounds=bounds)
    safe = distance_to_boundary(model, x, y, norm=norm) > eps
    assert 5 < safe.sum() < 55
    assert torch.equal(report.worst[eps].correct_after, safe)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_switched_off_by_the_caller(plain, mode):
    model, (x, y), robust = plain
    with mode():
        assert evaluate(model, (x.clone(), y.clone()), EPS).robust_accuracy[EPS] == robust


def test_a_model_in_train_mode_with_one_frozen_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.BatchNorm1d(6), linear(6, 3))
    x = points(40, 6)
    y = model.eval()(x).argmax(1)
    expected = evaluate(model, (x, y), 0.05, attacks=PGD(0)).to_frame()
    model.train()[2].eval().requires_grad_(False)
    model[3].bias.grad = torch.ones(3)
    state = copy.deepcopy(model.state_dict())

    assert evaluate(model, (x, y), 0.05, attacks=PGD(0)).to_frame().equals(expected)

    assert [module.training for module in model] == [True, True, False, True]
    assert [p.requires_grad for p in model.parameters()] == [True, True, False, False, True, True]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [p.grad is None for p in model.parameters()] == [True] * 5 + [False]
    assert torch.equal(model[3].bias.grad, torch.ones(3))


def test_a_bfloat16_model(plain):
    model, (x, y), robust = plain
    half = copy.deepcopy(model).bfloat16()
    change = PGD(0.001)(half, x, y).double() - x  # less than bfloat16's spacing above 0.25
    assert 0.000999 < change.abs().max() <= 0.001
    assert evaluate(half, (x, y), EPS).robust_accuracy[EPS] == pytest.approx(robust, abs=0.021)


@pytest.mark.parametrize(
    "hide", [lambda x: (x * 255).round() / 255, torch.detach], ids=["round", "detach"]
)
def test_zero_gradients_are_flagged_and_square_decides(plain, hide):
    model, data, robust = plain
    with pytest.warns(RobustnessWarning):
        report = evaluate(first(hide, model), data, EPS)
    assert report.masked_gradients
    assert "Square decides" in report.warnings["zero-gradient"]
    assert report.results[0].outcome.accuracy > robust + 0.3
    assert report.robust_accuracy[EPS] == pytest.approx(robust, abs=0.031)


def test_a_random_model_is_attacked_through_its_noise_and_judged_by_vote():
    model, x = linear(20, 2), points(100, 20)
    y = model(x).argmax(1)
    # Each call points in another direction, but the vote is the linear model's.
    noisy = Then(nn.Identity(), lambda x: model(x) + (x - x.detach()) @ torch.randn(20, 2) * 3)
    noisy = Then(noisy, lambda z: z + 0.3 * torch.randn_like(z))
    margin = distance_to_boundary(model, x, y, norm="linf")

    def robust(attack):
        with pytest.warns(RobustnessWarning, match="output is random"):
            report = evaluate(noisy, (x, y), attacks=attack)
        assert report.clean.correct_before[margin > 0.005].all()
        return report.robust_accuracy[0.03]

    exact = (margin > 0.03).float().mean().item()
    assert robust(APGD(0.03)) == pytest.approx(exact, abs=0.04)
    assert robust(FGSM(0.03)) + 0.1 < robust(FGSM(0.03, draws=1))


@given(
    levels=st.lists(st.integers(0, 255), min_size=6, max_size=6),
    eps=st.floats(0, 0.2) | st.sampled_from([n / 255 for n in range(20)]),
    norm=st.sampled_from(["linf", "l2"]),
)
def test_8_bit_examples_stay_inside_the_budget(levels, eps, norm):
    original = torch.tensor(levels).view(2, 3)
    x = original / 255
    saved = to_uint8(PGD(eps, norm=norm)(linear(3, 2), x, torch.tensor([0, 1])), x, eps, norm)
    change = (saved - original).double().norm(2 if norm == "l2" else torch.inf, dim=1)
    assert saved.dtype == torch.uint8
    assert change.max() <= eps * 255 + 1e-9


def test_8_bit_examples_are_checked_again():
    model, x = linear(20, 2), (points(200, 20) * 255).round() / 255
    y = model(x).argmax(1)
    margin = distance_to_boundary(model, x, y, norm="linf")
    for eps, reach in ((7.9 / 255, 7 / 255), (8 / 255, 8 / 255)):
        report = evaluate(model, (x, y), eps, attacks=PGD(0), uint8=True)
        assert torch.equal(report.worst[eps].correct_after, margin > reach)
    assert not torch.equal(margin > 7 / 255, margin > 7.9 / 255)
    with pytest.warns(RobustnessWarning, match="rounding undoes"):
        evaluate(model, (x, y), attacks=FGSM(0.003), uint8=True)
    with pytest.raises(ValueError, match="not an 8-bit image"):
        evaluate(model, (points(200, 20), y), 8 / 255, uint8=True)


SQUEEZES = {
    "output": lambda model: Then(model, torch.squeeze),
    "features": lambda model: first(
        torch.squeeze, nn.Sequential(nn.BatchNorm1d(6, eps=1e-12), model).eval()
    ),
}


@pytest.mark.parametrize("wrap", SQUEEZES.values(), ids=SQUEEZES)
def test_squeeze_survives_a_batch_that_shrinks_to_one_sample(wrap):
    model, x = linear(6, 3), points(9, 6)
    y = model(x).argmax(1)
    margin = distance_to_boundary(model, x, y, norm="linf")
    eps = float(margin.topk(2).values.mean())  # exactly one sample is robust
    squeezing = wrap(model)
    for data in ((x, y), DataLoader(TensorDataset(x, y), 4)):
        report = evaluate(squeezing, data, eps, batch_size=4)
        assert torch.equal(report.worst[eps].correct_after, margin > eps)
        assert torch.equal(report.certified[eps].correct_after, margin > eps)
    for attack in (PGD(eps, stop_early=True, restarts=2), APGD(eps), Square(eps, queries=200)):
        torch.testing.assert_close(attack(squeezing, x, y), attack(model, x, y))
    assert (model(CW(steps=100, rounds=5, c=1)(squeezing, x, y)).argmax(1) != y).all()
    votes = Smoothed(squeezing, 1e-4).predict(x[:1], draws=21, batch_size=4)
    assert torch.equal(votes, y[:1])


def test_a_single_sample_is_not_duplicated_past_the_batch_limit():
    model, x = linear(6, 3), points(1, 6)
    y, (watched, batch_sizes) = model(x).argmax(1), counted(model)
    squeezing = Then(watched, torch.squeeze)
    assert torch.equal(PGD(0.1)(squeezing, x, y), PGD(0.1)(model, x, y))
    assert evaluate(squeezing, (x, y), attacks=PGD(1e-5), batch_size=1).robust_accuracy[1e-5] == 1
    assert set(batch_sizes) == {1}


def test_a_model_that_mixes_samples_is_refused():
    model = nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), nn.Linear(6, 3))
    x = points(40, 6)
    y = model(x).argmax(1)
    assert evaluate(model, (x, y), attacks=[]).clean_accuracy == 1
    with pytest.raises(ValueError, match="other samples of its batch"):
        evaluate(model, (x, y), 0.01)
    with pytest.raises(ValueError, match="other samples of its batch"):
        Smoothed(model, 0.1).certify(x[:1])


@pytest.mark.parametrize("seed", range(6))
def test_a_model_that_is_random_in_few_calls_is_detected(seed):
    model, x = linear(6, 3), points(10, 6)
    flaky = Then(model, lambda z: -z if torch.rand(()) < 0.2 else z)
    with pytest.warns(RobustnessWarning, match="output is random"):
        report = evaluate(flaky, (x, model(x).argmax(1)), attacks=[], seed=seed)
    assert report.clean_accuracy == 1


def test_logits_that_look_like_probabilities_keep_their_order():
    x, y = torch.tensor([[0.25, 0.75], [-2.0, -1.0]]), torch.tensor([1, 1])
    assert Smoothed(nn.Identity(), 1e-6).predict(x, batch_size=1, draws=11).tolist() == y.tolist()


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1000), (torch.bfloat16, 1000), (torch.float16, 8)], ids=str
)
@pytest.mark.parametrize("attack", [FGSM(EPS), PGD(EPS), APGD(EPS, steps=10)], ids=repr)
def test_a_saturated_softmax_does_not_raise_robust_accuracy(attack, dtype, scale):
    model, (x, y) = (
        Then(copy.deepcopy(digits_mlp()).to(dtype), lambda z: z * scale),
        some_digits(100),
    )
    saturated = nn.Sequential(model, nn.Softmax(1))
    assert (saturated(x.to(dtype)).amax(1) == 1).sum() > 80
    expected, actual = (
        accuracy(each, attack(each, x, y).to(dtype), y) for each in (model, saturated)
    )
    assert actual <= expected + 0.011 < 0.8


def test_a_saturated_softmax_behind_kernels_or_compilation():
    warnings.filterwarnings("ignore", module="torch")  # the compiler's own
    model, x = Then(KAN([6, 3]), lambda z: z * 1e6), points(20, 6)
    y, saturated = model(x).argmax(1), Then(model, lambda z: z.softmax(-1))
    expected = FGSM(EPS)(model, x, y)
    for each in (saturated, torch.compile(saturated, backend="aot_eager")):
        assert torch.equal(FGSM(EPS)(each, x, y), expected)


@pytest.mark.parametrize("source", ["python", "numpy", "attribute"])
def test_attacks_average_over_noise_from_other_generators(source):
    draw_number = {
        "python": random.random,
        "numpy": np.random.rand,
        "attribute": lambda: noisy.generator.random(),
    }[source]
    noisy = Then(linear(6, 3), lambda z: z + draw_number())
    noisy.generator = np.random.default_rng(0) if source == "attribute" else None
    watched, batch_sizes = counted(noisy)
    FGSM(EPS)(watched, points(4, 6), torch.zeros(4))
    assert len(batch_sizes) == 16 + 1  # the extra call confirms that the output varies
