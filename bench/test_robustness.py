"""Attacks and `evaluate` beside other libraries, on models trained on Belgian traffic signs."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import kanext
from bench import duels, peers, trained
from bench.duels import Duel
from bench.results import KANEXT

for package in ("torchattacks", "foolbox", "pyautoattack"):
    pytest.importorskip(package, reason=f"{package} is not installed")
from bench import attackers  # noqa: E402

SIGNS = Path(__file__).resolve().parents[2] / "shared/data/btsd-32.npz"
EPS, EPS_L2 = 8 / 255, 1.0
BUDGETS = [2 / 255, 4 / 255, 8 / 255, 16 / 255]
# Name -> each library's attack on a model, and the number of test images.
ATTACKS = {
    "fgsm": (partial(attackers.fgsm, eps=EPS), 512),
    "bim": (partial(attackers.bim, eps=EPS), 512),
    "pgd": (partial(attackers.pgd, eps=EPS), 512),
    "pgd_l2": (partial(attackers.pgd, eps=EPS_L2, norm="l2"), 512),
    "apgd": (partial(attackers.apgd, eps=EPS), 256),
    "apgd_l2": (partial(attackers.apgd, eps=EPS_L2, norm="l2"), 256),
    "apgd_dlr": (partial(attackers.apgd_dlr, eps=EPS), 256),
    "square": (partial(attackers.square, eps=2 * EPS), 256),
    "square_l2": (partial(attackers.square, eps=3 * EPS_L2, norm="l2"), 128),
    "cw_search": (attackers.cw_search, 128),
    "cw_fixed": (attackers.cw_fixed, 128),
}


@pytest.fixture
def load(request, device):
    """A function from a model's name and a count to the model and that many test images."""
    if not SIGNS.exists():
        pytest.skip("../shared is absent")
    torch.set_num_threads(2)
    signs = trained.signs(SIGNS)

    def load(name, count):
        model = trained.model(name, signs, request.config.cache.mkdir("trained"))
        return model.to(device), *signs.test.batch(signs.test.sample(count, seed=0), device)

    return load


@pytest.fixture
def show(request):
    return request.config.stash.setdefault(duels.KEY, []).append


@torch.no_grad()
def right(model, x, y):
    return model(x).argmax(1) == y


def percent(model, examples, y):
    """The mean accuracy over a list of attacked batches."""
    return 100 * sum(int(right(model, x, y).sum()) for x in examples) / (len(examples) * len(y))


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_attack(name, attack, load, show, rounds, device):
    build, count = ATTACKS[attack]
    model, x, y = load(name, count)
    calls = {library: partial(call, x, y) for library, call in build(model).items()}
    seconds, found = duels.race(calls, rounds, device, warm_up=count == 512)
    results = {library: [percent(model, found[library], y)] for library in found}
    if attack.startswith("cw"):
        won = torch.stack([~right(model, runs[0], y) for runs in found.values()]).all(0)
        won &= right(model, x, y)
        for library, runs in found.items():
            results[library].append((runs[0] - x)[won].flatten(1).norm(dim=1).mean().item())
    show(Duel(f"{attack}-{name}-{count}", seconds, results, duels.ATTACK_SPEEDUP))

    if attack in ("fgsm", "bim"):
        # In float32 the others' cross-entropy gradient is mostly rounding on confident samples.
        model, x = copy.deepcopy(model).double(), x.double()
        mine, theirs = (build(model)[library](x, y, 0) for library in (KANEXT, "torchattacks"))
        resolved = nn.functional.cross_entropy(model(x), y, reduction="none") > 1e-9
        assert resolved.float().mean() > 0.9
        torch.testing.assert_close(mine[resolved], theirs[resolved], rtol=0, atol=1e-12)


def sweep(model, x, y, budgets, attack_at):
    """What a user of another library does: attack at each budget, and predict."""
    return lambda seed: [percent(model, [attack_at(eps)(x, y, seed)], y) for eps in budgets]


def evaluation(model, x, y, budgets, attacks=None):
    def call(seed):
        options = {"attacks": attacks, "exhaustive": False, "batch_size": len(x), "seed": seed}
        report = kanext.evaluate(model, (x, y), budgets, certify=False, **options)  # as the others
        assert not report.warnings
        return [100 * report.robust_accuracy[eps] for eps in budgets]

    return call


def auto_attack(model):
    def at(eps):
        attack = attackers.auto_attack(model, eps)
        return lambda x, y, seed: attack.run_standard_evaluation(x, y, batch_size=len(x))[0]

    return at


def compare(name, calls, rounds, device, *target, warm_up=False):
    seconds, found = duels.race(calls, rounds, device, warm_up=warm_up)
    means = {
        key: torch.tensor(runs, dtype=torch.float64).mean(0).tolist() for key, runs in found.items()
    }
    return Duel(name, seconds, means, *target)


@pytest.mark.parametrize(("attack", "count"), [("pgd", 512), ("apgd", 256)])
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_four_budgets(name, attack, count, load, show, rounds, device):
    model, x, y = load(name, count)
    build = partial(getattr(attackers, attack), model)
    mine = {"pgd": kanext.attacks.PGD, "apgd": kanext.attacks.APGD}[attack](0)
    calls = {KANEXT: evaluation(model, x, y, BUDGETS, [mine])}
    for library in list(build(EPS))[1:]:
        calls[library] = sweep(model, x, y, BUDGETS, lambda eps, key=library: build(eps)[key])
    row = f"four-budgets-{attack}-{name}-{count}"
    show(compare(row, calls, rounds, device, duels.EVALUATION_SPEEDUP, warm_up=attack == "pgd"))


@pytest.mark.parametrize(
    ("name", "count", "budgets"),
    [
        ("mlp", 64, BUDGETS),
        ("cnn", 64, BUDGETS),
        ("defended-mlp", 400, [2 * EPS]),
        ("kan", 200, [EPS]),
    ],
    ids=["mlp", "cnn", "defended", "kan"],
)
def test_suite(name, count, budgets, load, show, device):
    model, x, y = load(name, count)
    calls = {
        KANEXT: evaluation(model, x, y, budgets),
        "pyautoattack": sweep(model, x, y, budgets, auto_attack(model)),
    }
    row = f"suite-{name}-{count}"
    duel = compare(row, calls, 1, device, duels.EVALUATION_SPEEDUP, duels.SUITE_MARGIN)
    show(duel)
    for mine, theirs in zip(*duel.results.values(), strict=True):
        assert mine <= theirs + 100 * duels.SUITE_MARGIN


@pytest.mark.parametrize("what", ["pgd", "suite"])
def test_efficient_kan(what, load, show, rounds, device):
    """The paper's KAN here, against the same weights in efficient-kan under another library."""
    pytest.importorskip("convkan", reason="efficient-kan (convkan) is not installed")
    model, x, y = load("kan", 256 if what == "pgd" else 16)
    layers = [m for m in model.modules() if isinstance(m, kanext.KANLinear)]
    twins = [peers.efficient_kan(layer.state_dict()) for layer in layers]
    twin = nn.Sequential(model.normalize, nn.Flatten(), *twins).eval().requires_grad_(False)
    torch.testing.assert_close(twin(x[:8]), model(x[:8]), rtol=1e-4, atol=1e-4)
    if what == "pgd":
        theirs = sweep(twin, x, y, BUDGETS, lambda eps: attackers.pgd(twin, eps)["torchattacks"])
        mine = evaluation(model, x, y, BUDGETS, [kanext.attacks.PGD(0)])
        calls = {KANEXT: mine, "ekan + torchattacks": theirs}
    else:
        theirs = sweep(twin, x, y, [EPS], auto_attack(twin))
        calls = {KANEXT: evaluation(model, x, y, [EPS]), "ekan + pyautoattack": theirs}
    row = f"{'four-budgets-' * (what == 'pgd')}{what}-ekan-{len(x)}"
    margin = duels.SUITE_MARGIN * (what == "suite")
    show(compare(row, calls, rounds, device, duels.KAN_SPEEDUP, margin))
