"""What every attack promises, whatever the model and the input."""

import dataclasses
import math
from functools import partial

import pytest
import torch
from classifiers import Then, first, linear, points
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kanext.attacks import APGD, BIM, CW, FGSM, PGD, RobustnessWarning, Square

ATTACKS = {
    "FGSM": FGSM(0.1),
    "BIM": BIM(0.1, steps=3),
    "PGD": PGD(0.1, steps=3),
    "PGD-l2": PGD(0.1, steps=3, norm="l2", restarts=2, stop_early=True),
    "APGD": APGD(0.1, steps=5),
    "APGD-dlr": APGD(0.1, steps=5, loss="dlr"),
    "CW": CW(steps=30, rounds=2, c=10, lr=0.1),
    "Square": Square(0.1, queries=10),
}
every_attack = pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
KINDS = [FGSM, BIM, PGD, partial(APGD, steps=6), partial(Square, queries=10)]


class Net(nn.Module):
    """Takes samples of any rank."""

    def __init__(self, features):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(features, 8),
            nn.BatchNorm1d(8),
            nn.Tanh(),
            nn.Dropout(),
            nn.BatchNorm1d(8),
            nn.Linear(8, 3, bias=False),
        )

    def forward(self, x):
        return self.layers(x.reshape(x.shape[0], -1))


def problem(*shape):
    model = Net(math.prod(shape)).eval()
    x = torch.rand(6, *shape)
    return model, x, model(x).argmax(1)


def flags(model):
    return [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    norm=st.sampled_from(["linf", "l2"]),
    eps=st.floats(0, 2) | st.sampled_from([8 / 255, 0.1, 1e-9]),
    values=st.lists(st.floats(-1, 1, width=32), min_size=8, max_size=8),
    scale=st.sampled_from([1.0, 0.1, 255.0, 1e6]),
    bounded=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_examples_are_exactly_inside_budget_and_bounds(
    kind, norm, eps, values, scale, bounded, dtype
):
    x = scale * torch.tensor(values, dtype=dtype).view(2, 4)
    bounds = (x.amin(0), x.amax(0) + scale / 3) if bounded else None
    torch.manual_seed(0)
    adversarial = kind(eps, norm=norm)(
        nn.Linear(4, 3, dtype=dtype), x, torch.tensor([0, 2]), bounds
    )
    for change in (adversarial.double() - x.double()).tolist():
        assert (max(map(abs, change)) if norm == "linf" else math.hypot(*change)) <= eps
    if bounded:
        assert ((bounds[0] <= adversarial) & (adversarial <= bounds[1])).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_zero_budget_returns_the_input(kind, norm):
    model, x, y = problem(5)
    assert torch.equal(kind(0, norm=norm)(model, x, y), x)


@every_attack
@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (3, 4, 4), (1, 2, 2, 2)], ids=str)
def test_any_rank(attack, shape):
    model, x, y = problem(*shape)
    original = x.clone()
    adversarial = attack(model, x.requires_grad_(), y.int())
    flat = attack(model, original.reshape(6, -1), y)
    if not isinstance(attack, Square):  # its windows follow the shape
        assert torch.equal(adversarial, flat.view(x.shape))
    assert adversarial.shape == x.shape
    assert adversarial.data_ptr() != x.data_ptr()
    assert not adversarial.requires_grad
    assert torch.equal(x, original)
    assert x.grad is None


@every_attack
def test_strides_do_not_matter(attack):
    model, x, y = problem(3, 4, 4)
    strided = x.contiguous(memory_format=torch.channels_last)
    assert torch.equal(attack(model, strided, y), attack(model, x, y))


@every_attack
def test_an_empty_batch(attack):
    model, x, y = problem(5)
    assert attack(model, x[:0], y[:0]).shape == (0, 5)


@every_attack
def test_bounds_per_feature(attack):
    model, x, _ = problem(4)
    low, high = torch.tensor([-3.0, 0.0, 0.7, 0.1]), torch.tensor([3.0, 0.01, 0.7, 0.9])
    x = low + x * (high - low)
    adversarial = attack(model, x, model(x).argmax(1), bounds=(low, high.tolist()))
    assert ((low <= adversarial) & (adversarial <= high)).all()
    assert (adversarial != x).any(0).tolist() == [True, True, False, True]


def test_open_bounds():
    model, x, y = problem(20)
    unbounded, positive = FGSM(2)(model, x, y, None), FGSM(2)(model, x, y, (0, None))
    assert unbounded.min() < -1
    assert torch.equal(positive, unbounded.clamp(min=0))
    nearest = CW(steps=100, rounds=4, lr=0.05)(model, x, y, (0, None))
    assert nearest.min() >= 0
    assert (model(nearest).argmax(1) != y).all()


@every_attack
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_modes(attack, mode):
    model, x, y = problem(5)
    with mode():
        adversarial = attack(model, x.clone(), y.clone(), (torch.zeros(5), torch.ones(5)))
        assert not torch.is_grad_enabled()
    assert torch.equal(adversarial, attack(model, x, y))
    assert not torch.equal(adversarial, x)


@every_attack
def test_the_model_is_frozen_meanwhile_and_then_as_before(attack):
    model, x, y = problem(5)
    model.train()
    model.layers[1].eval().requires_grad_(False)
    model.layers[0].weight.grad = torch.ones(8, 5)
    before = flags(model)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.extend(map(any, flags(model))))

    attack(model, x, y)

    assert set(seen) == {False}
    assert flags(model) == before
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    given_before, *others = (p.grad for p in model.parameters())
    assert torch.equal(given_before, torch.ones(8, 5))
    assert all(grad is None for grad in others)
    assert torch.equal(torch.get_rng_state(), random_state)


@every_attack
def test_the_model_is_restored_after_an_interrupt(attack):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x, y = problem(5)
    model.train().layers[1].eval()
    before = flags(model)
    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        attack(model, x, y)
    assert flags(model) == before


@every_attack
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("half_input", [False, True])
def test_half_models_get_a_float32_perturbation(attack, half, half_input):
    model, x, y = problem(5)
    x = x.to(half) if half_input else x
    adversarial = attack(model.to(half), x, y)
    assert adversarial.dtype == torch.float32
    assert 0 < (adversarial.double() - x.double()).abs().max() <= getattr(attack, "eps", 1)


@every_attack
@pytest.mark.parametrize("write", [lambda x: x.mul_(2) / 2, lambda x: (x.data.neg_(), -x)[1]])
def test_a_model_that_works_in_place(attack, write):
    model, x, y = problem(5)
    original = x.clone()
    model.register_forward_pre_hook(lambda _, inputs: write(inputs[0]))
    expected = attack(first(torch.clone, model), x, y)
    assert torch.equal(attack(model, x, y), expected)
    assert torch.equal(x, original)


@every_attack
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_exported_and_frozen_models(attack):
    model, x, y = problem(5)
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    wrapped = nn.Sequential(exported.module(), nn.Dropout())
    frozen = [torch.jit.freeze(torch.jit.trace(model, x))] if hasattr(torch.jit, "freeze") else []
    for fixed in (wrapped[0], wrapped, *frozen):
        torch.testing.assert_close(attack(fixed, x, y), attack(model, x, y), rtol=0, atol=1e-3)
    assert wrapped[1].training


@every_attack
def test_labels_as_a_column_or_as_whole_floats(attack):
    model, x, y = problem(5)
    assert torch.equal(attack(model, x, y[:, None].float()), attack(model, x, y))


@pytest.mark.filterwarnings("error")
def test_steps_that_cannot_reach_the_budget_warn():
    BIM(0.07, steps=7, step_size=0.01)
    with pytest.warns(UserWarning, match="7 steps of 0.01 reach only 0.07 of eps = 0.1"):
        PGD(0.1, steps=7, step_size=0.01)


@pytest.mark.filterwarnings("ignore:1 steps")
def test_pgd_is_seeded():
    model, x, y = problem(5)
    attack = PGD(0.1, steps=1, step_size=0.001)
    first = attack(model, x, y)
    assert torch.equal(attack(model, x, y), first)
    assert not torch.equal(dataclasses.replace(attack, seed=1)(model, x, y), first)
    generator = torch.Generator().manual_seed(0)
    assert torch.equal(attack(model, x, y, generator=generator), first)
    assert not torch.equal(attack(model, x, y, generator=generator), first)


@every_attack
def test_a_random_model_is_seeded_by_the_attack(attack):
    model, x, y = problem(5)
    noisy, state = Then(model, lambda z: z + 0.1 * torch.randn_like(z)), torch.get_rng_state()
    found = attack(noisy, x, y)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(attack(noisy, x, y), found)


def test_zero_gradients_warn():
    model, x, y = problem(5)
    with pytest.warns(RobustnessWarning, match="every input gradient was zero"):
        assert torch.equal(BIM(0.1)(first(torch.round, model), x, y), x)


class Waits(TorchDispatchMode):
    """Counts the ops for whose result the host would wait on a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(args[1], list | tuple)
        by_mask = by_mask and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.count += by_mask or name in ("_local_scalar_dense", "nonzero", "equal")
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda n: PGD(0.01, steps=n), 1),
        (lambda n: PGD(0.01, steps=n, norm="l2", stop_early=True), 3),
        (lambda n: APGD(0.01, steps=n), 3),
        (lambda n: Square(0.01, queries=n), 2),
        (lambda n: CW(steps=n, rounds=1, c=1e4), 4),
    ],
)
def test_steps_do_not_wait_for_the_host(build, most):
    model, x, counts = linear(5, 2), points(4, 5), []
    with torch.no_grad():
        model.bias[0] += 100  # no sample ends early
    for steps in (64, 128):
        with Waits() as waits:
            build(steps)(model, x, torch.zeros(4, dtype=torch.long))
        counts.append(waits.count)
    assert counts[0] > 0
    assert counts[1] - counts[0] <= most


def test_an_attack_is_a_value():
    assert len({PGD(0.1), PGD(eps=0.1, steps=10), BIM(0.1), PGD(0.2)}) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        PGD(0.1).eps = 0.2


@every_attack
@pytest.mark.parametrize(
    ("value", "bounds", "message"),
    [
        (-0.75, (0, 1), r"x spans \[-0.75, 0.5\], outside the bounds \[0.0, 1.0\]"),
        (1.0000001, (0, 1), r"x spans \[0.5, 1.0000001\]"),
        (0.75, (0, [1, 0.6]), r"feature \[1\] spans \[0.5, 0.75\], outside .*\[0.0, 0.6\]"),
        (math.nan, (0, 1), "NaN"),
        (math.inf, None, "infinite"),
        (0.5, (1, 0), "low <= high"),
        (0.5, (0, math.nan), "no NaN"),
        (0.5, 1, r"must be \(low, high\)"),
        (0.5, (torch.zeros(3), 1), r"shape \(3,\) do not broadcast"),
    ],
)
def test_bad_ranges_are_errors(attack, value, bounds, message):
    x = torch.tensor([[0.5, 0.5], [0.5, value]])
    with pytest.raises(ValueError, match=message):
        attack(Net(2), x, torch.tensor([0, 1]), bounds)


@every_attack
def test_bad_arguments_are_named(attack):
    model, x, y = problem(5)
    cases = [
        (TypeError, "torch.nn.Module", (model.forward, x, y)),
        (TypeError, "ndarray", (model, x.numpy(), y)),
        (TypeError, "torch.uint8", (model, x.byte(), y)),
        (ValueError, "whole class numbers", (model, x, y + 0.5)),
        (ValueError, r"\(6, 3\); expected \(6,\)", (model, x, torch.eye(3)[y])),
        (ValueError, "negative label -1", (model, x, torch.full_like(y, -1))),
        (ValueError, "label 3, but the model has 3", (model, x, torch.full_like(y, 3))),
        (ValueError, r"at least 2 classes, got \(6, 1\)", (nn.Linear(5, 1), x, y * 0)),
    ]
    for error, message, arguments in cases:
        with pytest.raises(error, match=message):
            attack(*arguments)


@pytest.mark.parametrize("attack", [a for a in ATTACKS.values() if a.uses_gradients], ids=repr)
def test_a_model_without_usable_gradients_is_an_error(attack):
    model, x, y = problem(5)
    hook = model.register_forward_hook(lambda _, __, logits: logits.detach())
    with pytest.raises(ValueError, match="no gradient"):
        attack(model, x, y)
    hook.remove()
    model.register_forward_hook(lambda _, __, logits: logits + (logits * 0).sqrt())
    with pytest.raises(FloatingPointError, match="NaN"):
        attack(model, x, y)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (FGSM, "eps", -0.1),
        (FGSM, "eps", math.nan),
        (BIM, "eps", "8/255"),
        (BIM, "steps", 0),
        (PGD, "steps", 2.5),
        (PGD, "step_size", 0),
        (PGD, "seed", None),
        (PGD, "norm", "L2"),
        (PGD, "restarts", 0),
        (PGD, "draws", 0),
        (APGD, "loss", "DLR"),
        (APGD, "rivals", 0),
        (Square, "queries", 0),
        (Square, "p", 1.5),
        (CW, "c", 0),
        (CW, "kappa", -1),
        (CW, "rounds", True),
    ],
)
def test_bad_settings_are_named(kind, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        kind(**({} if kind is CW else {"eps": 0.1}) | {name: value})
