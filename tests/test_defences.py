"""Robust training, augmentation, and the smoothed classifier."""

import copy
import math

import pytest
import torch
from classifiers import digits, digits_mlp, distance_to_boundary, first, linear, points, some_digits
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from kanext import evaluate
from kanext.attacks import APGD, FGSM, PGD
from kanext.data import Split
from kanext.defences import (
    ABSTAIN,
    TRADES,
    AdversarialTraining,
    Augment,
    NoiseTraining,
    Smoothed,
)
from kanext.training import Trainer

EPS = 0.15
DEFENCES = [
    AdversarialTraining(FGSM(EPS)),
    AdversarialTraining(PGD(EPS, steps=3)),
    TRADES(EPS, steps=3),
    NoiseTraining(0.3),
]


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("defence", DEFENCES[:3], ids=["fgsm", "pgd", "trades"])
def test_training_on_attacks_raises_robust_accuracy(defence):
    plain, defended = (
        evaluate(digits_mlp(choice), digits().test, attacks=APGD(EPS)) for choice in (None, defence)
    )
    assert defended.robust_accuracy[EPS] > plain.robust_accuracy[EPS] + 0.25
    assert defended.clean_accuracy > 0.9 > defended.robust_accuracy[EPS]


def test_noise_training_raises_certified_accuracy():
    x, y = some_digits(100)

    def certified(model):
        labels, radius = Smoothed(model, 0.5).certify(x, draws=500)
        return ((labels == y) & (radius > 0.25)).float().mean()

    assert certified(digits_mlp(NoiseTraining(0.5))) > certified(digits_mlp()) + 0.05


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_the_adversarial_loss_mixes_clean_and_attacked_inputs(share):
    model, x, y = linear(8, 3), points(10, 8), torch.arange(10) % 3
    clean, attacked = (F.cross_entropy(model(z), y) for z in (x, FGSM(0.1)(model, x, y)))
    loss = AdversarialTraining(FGSM(0.1), clean_share=share).loss(model, x, y, generator())
    torch.testing.assert_close(loss, share * clean + (1 - share) * attacked)


def test_trades_follows_its_formula_and_attacks_in_eval_mode():
    model, x, y = linear(8, 2), points(10, 8), torch.arange(10) % 2
    calls = []
    watched = first(lambda z: calls.append((model.training, z.detach().clone())) or z, model)
    loss = TRADES(0.1, steps=4, beta=2).loss(watched, x, y, generator())
    assert [training for training, _ in calls] == [False] * 5 + [True]
    adversarial = calls[-1][1][10:]
    # Along the normal of the boundary, the divergence rises all the way to a corner.
    along = (adversarial - x) * (model.weight[0] - model.weight[1]).sign()
    torch.testing.assert_close(along.sum(1).abs(), torch.full((10,), 0.8))
    p, q = model(x).log_softmax(1), model(adversarial).log_softmax(1)
    expected = F.nll_loss(p, y) + 2 * F.kl_div(q, p, reduction="batchmean", log_target=True)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, model.weight) for v in (loss, expected)))


def test_training_noise_has_the_deviation_sigma_and_is_not_clipped():
    seen = []
    model = first(lambda z: seen.append(z) or z, linear(100, 2))
    NoiseTraining(0.25).loss(model, torch.zeros(200, 100), torch.zeros(200).long(), generator())
    assert (seen[0].mean(), seen[0].std()) == pytest.approx((0, 0.25), abs=0.005)


@pytest.mark.parametrize("defence", DEFENCES, ids=["fgsm", "pgd", "trades", "noise"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_seed_gives_all_of_a_trainings_random_numbers(defence, device, request):
    start = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10))
    start.to(request.getfixturevalue("gpu") if device == "gpu" else device)
    data, state = Split(*some_digits(40)), torch.get_rng_state()

    def weights(seed):
        model = copy.deepcopy(start)
        Trainer(model, seed=seed, batch_size=20, defence=defence, augment=Augment()).epoch(data)
        assert model[1].num_batches_tracked == 2  # the attacks' passes do not count
        return model[3].weight

    assert torch.equal(weights(0), weights(0))
    assert not torch.equal(weights(0), weights(1))
    assert torch.equal(torch.get_rng_state(), state)


@given(
    size=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    rotation=st.floats(0, 180),
    scale=st.floats(0, 0.9),
    noise=st.floats(0, 1),
)
def test_augmented_images_keep_their_shape_and_range(size, rotation, scale, noise):
    x = torch.rand(3, *size, generator=generator())
    before = x.clone()
    changed = Augment(rotation=rotation, scale=scale, noise=noise, flip=True)(x, generator())
    assert changed.shape == x.shape
    assert 0 <= changed.min() <= changed.max() <= 1
    assert torch.equal(x, before)


def test_augmentation_turns_and_scales_within_its_limits_and_flips_only_on_request():
    x = torch.zeros(300, 1, 41, 61)
    x[:, :, 19:22, 44:47] = 1  # a dot 15 pixels right of the middle

    def dots(augment):
        images = augment(x, generator())[:, 0]
        across, down = (
            images.sum(1) @ torch.arange(-30.0, 31),
            images.sum(2) @ torch.arange(-20.0, 21),
        )
        return torch.complex(across, down) / images.sum((1, 2))

    moved = dots(Augment(rotation=30, scale=0.2, noise=0))
    assert [v.item() for v in moved.angle().rad2deg().aminmax()] == pytest.approx([-30, 30], abs=1)
    assert [v.item() for v in moved.abs().aminmax()] == pytest.approx([12, 18], abs=0.3)
    flipped = dots(Augment(rotation=0, scale=0, noise=0, flip=True))
    assert set(flipped.real.tolist()) == {-15, 15}


def test_the_certified_radius_approaches_a_linear_models_margin_from_below():
    model, x = linear(10, 2), points(20, 10)
    y = model(x).argmax(1)
    margin, gaps = distance_to_boundary(model, x, y), []
    for draws in (100, 2000, 40_000):
        labels, radius = Smoothed(model, 0.2).certify(x, draws=draws, batch_size=20_000)
        assert ((labels == y) | (labels == ABSTAIN)).all()
        assert torch.equal(labels == ABSTAIN, radius == 0)
        assert (radius <= margin).all()
        gaps.append((margin - radius).mean().item())
    assert gaps[0] > 3 * gaps[1] > 9 * gaps[2]
    assert gaps[2] < 0.005


def test_a_unanimous_vote_gives_the_largest_radius_that_its_draws_allow():
    model, x = linear(4, 3), points(2, 4)
    with torch.no_grad():
        model.bias[2] += 1000
    labels, radius = Smoothed(model, 0.5).certify(x, draws=100, alpha=0.01, batch_size=7)
    expected = 0.5 * math.sqrt(2) * torch.erfinv(torch.tensor(2 * 0.01 ** (1 / 100) - 1))
    assert labels.tolist() == [2, 2]
    torch.testing.assert_close(radius, expected.expand(2))


def test_a_tie_abstains_and_counts_as_wrong():
    model = linear(10, 2)
    x = torch.cat([torch.full((30, 10), 0.5), 0.5 + 0.3 * model.weight.diff(dim=0).detach().sign()])
    smoothed, state = Smoothed(model, 0.2), torch.get_rng_state()
    assert smoothed.predict(x).tolist() == [ABSTAIN] * 30 + [1]
    assert smoothed.certify(x, draws=500).labels.tolist() == [ABSTAIN] * 30 + [1]
    assert evaluate(smoothed, (x, torch.ones(31)), attacks=[]).clean_accuracy == 1 / 31
    assert torch.equal(torch.get_rng_state(), state)
    assert smoothed.predict(x[:0]).shape == smoothed.certify(x[:0]).radius.shape == (0,)


@pytest.mark.filterwarnings("error")
def test_attacks_through_the_noise_break_a_smoothed_model_but_no_certificate():
    smoothed, (x, y) = Smoothed(digits_mlp(NoiseTraining(0.25)), 0.25), some_digits(40)
    labels, radius = smoothed.certify(x, draws=2000)
    report = evaluate(smoothed, (x, y), 0.5, attacks=PGD(0, norm="l2", steps=20), votes=1000)
    certain = (labels == y) & (radius > 0.55)  # room for a vote to be decisive
    assert certain.sum() > 5
    assert report.worst[0.5].correct_after[certain].all()
    assert report.robust_accuracy[0.5] < report.clean_accuracy - 0.2


@pytest.mark.filterwarnings("error")
def test_the_default_suite_on_a_smoothed_linear_model():
    model, x = linear(10, 2), points(30, 10)
    y = model(x).argmax(1)
    margin = distance_to_boundary(model, x, y)
    robust = evaluate(Smoothed(model, 0.05), (x, y), 0.1, norm="l2").worst[0.1].correct_after
    assert not robust[margin < 0.1].any()
    assert robust[margin > 0.13].all()
    assert 0 < robust.sum() < 30


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AdversarialTraining("pgd"), "attack must be an attack"),
        (lambda: AdversarialTraining(clean_share=50), "clean_share must be at most 1"),
        (lambda: TRADES(beta=-1), "beta must be"),
        (lambda: TRADES(norm="l1"), "norm must be"),
        (lambda: NoiseTraining(0), "sigma must be"),
        (lambda: Smoothed(linear(2, 2), -1), "sigma must be"),
        (lambda: Smoothed(linear(2, 2), 1).certify(points(1, 2), alpha=0.999), "alpha must be"),
        (lambda: Smoothed(linear(2, 2), 1).predict(points(1, 2) * math.nan), "NaN"),
        (lambda: Augment(scale=1.1), "scale must be"),
        (lambda: Augment()(points(1, 2), generator()), r"needs images \(N, C, H, W\)"),
        (lambda: Augment()(-torch.ones(1, 1, 2, 2), generator()), "outside the bounds"),
        (lambda: Trainer(linear(2, 2), defence="trades"), "defence must be"),
        (lambda: Trainer(linear(2, 2), augment=True), "augment must be"),
        (lambda: Trainer(linear(2, 2)).epoch(some_digits(2)), r"Split\(x, y\), got tuple"),
        (lambda: Trainer(linear(2, 2)).epoch(Split(points(3, 2), torch.ones(2))), "3 inputs and 2"),
        (lambda: Trainer(linear(2, 2), batch_size=0), "batch_size must be"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("alpha", [0.5, 0.25, 0.05, 2.0**-7, 0.001, 1e-12])
@pytest.mark.parametrize(("method", "tail_count"), [("predict", 2), ("certify", 1)])
def test_draws_are_refused_exactly_when_a_unanimous_vote_would_abstain(method, tail_count, alpha):
    # The one-sided p-value of n unanimous votes is 2**-n.
    minimum = next(n for n in range(1, 100) if 2.0**-n < alpha / tail_count)
    call = getattr(Smoothed(torch.nn.Identity(), 0.01), method)
    result = call(torch.eye(3), draws=minimum, alpha=alpha)
    assert getattr(result, "labels", result).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=f"draws must be at least {minimum} for alpha"):
        call(torch.eye(3), draws=minimum - 1, alpha=alpha)
