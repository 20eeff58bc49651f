"""Proofs of robustness, worst cases, what is refused, and certified training."""

import base64
import copy
import csv
import gc
import random
import re
import weakref
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from classifiers import Then, digits, digits_mlp, first, some_digits
from torch import nn
from torch.nn.utils import prune

import kanext
from kanext import KAN, KANConv2d, KANLinear, cli, models
from kanext.attacks import APGD, PGD, RobustnessWarning, Square
from kanext.certify import CurveSearch, UnsupportedError, output_bounds, verified, worst_case
from kanext.certify.proofs import all_leads, around
from kanext.certify.propagation import Proof, rounding_for
from kanext.certify.tracing import trace
from kanext.defences import CertifiedTraining, Smoothed
from kanext.evaluation import scoring
from kanext.modes import seeded
from kanext.training import Trainer


@cache
def digits_kan(*hidden, grid_size=5, defence=None, epochs=10):
    with seeded(0):
        kan = KAN([64, *hidden, 10], grid_size)
    model = nn.Sequential(models.Normalize((1, 8, 8)), nn.Flatten(), kan)
    trainer = Trainer(model, lr=0.01, defence=defence)
    for _ in range(epochs):
        trainer.epoch(digits().train)
    return model.eval()


def survives(attack, model, x, y):
    return model(attack(model, x, y)).argmax(1) == y


def every_lead(y, classes):
    return torch.cat(list(all_leads(y, classes)), 2)


def share(mask):
    return mask.float().mean().item()


@pytest.mark.parametrize(
    "make",
    [lambda: digits_kan(32), lambda: digits_kan(16, 16, grid_size=20), digits_mlp],
    ids=["kan", "fine", "mlp"],
)
def test_no_attack_breaks_a_proof(make):
    model, (x, y) = make(), some_digits(100)
    stages, counts = trace(model, x).stages, []
    for eps in (0.01, 0.05):
        # Not through `verified`, which would drop what its own attack breaks.
        with torch.no_grad():
            proof = Proof(stages, around(x, eps, (0, 1)), rounding_for(stages, x), thorough=True)
            least = proof.least(every_lead(y, 10))
        proved = (least > 0).all(1)
        assert torch.equal(proved, verified(model, x, y, eps))
        attacks = [APGD(eps, loss="dlr", stop_early=False, rivals=3), Square(eps, queries=200)]
        for attack in attacks + [CurveSearch(eps)] * (make is not digits_mlp):
            logits = model(attack(model, x, y)).double()
            assert ((logits[:, None] @ every_lead(y, 10))[:, 0] >= least).all()
        counts.append(int(proved.sum()))
    assert counts[0] > max(counts[1], 50)


def test_bounds_limit_the_box_and_ties_prove_nothing():
    model = nn.Linear(1, 2).requires_grad_(False)
    model.weight.copy_(torch.tensor([[1.0], [0]])), model.bias.copy_(torch.tensor([0.1, 0]))
    x, y = torch.tensor([[0.0]]), torch.tensor([0])
    assert verified(model, x, y, 0.5) and not verified(model, x, y, 0.5, bounds=None)
    assert verified(model, x, y, 0.099, None) and not verified(model, x, y, 0.1, None)
    assert not verified(model, x, 1 - y, 0)


def test_the_model_is_left_as_it_was_in_any_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), KANLinear(4, 3))
    before, x = copy.deepcopy(model.state_dict()), torch.rand(5, 4)
    y = model.eval()(x).argmax(1)
    with torch.inference_mode():
        assert verified(model.train(), x.clone(), y, 1e-5).all()
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert verified(model, x[:0], y[:0], 0.1).shape == (0,)
    assert output_bounds(model, x[:0], x[:0])[0].shape == (0, 3)


def test_hooks_and_pruning_are_followed():
    model, x = KAN([3, 4, 2]), torch.rand(4, 3)
    prune.random_unstructured(model.layers[0], "spline_weight", 0.5)
    nn.utils.parametrizations.weight_norm(model.layers[1], "base_weight")
    model.layers[0].register_forward_hook(lambda module, args, y: y * 3 + 1)
    for end in output_bounds(model, x, x):
        torch.testing.assert_close(end, model(x), atol=1e-3, rtol=0)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.numpy())


def _unseen(x):
    with torch._C.DisableTorchFunctionSubclass():
        return x * 1


def _rectify_unseen(x):
    with torch._C.DisableTorchFunctionSubclass():
        x.relu_()
    return x


@torch.library.custom_op("kanext_tests::relu", mutates_args=())
def _namesake(x: torch.Tensor) -> torch.Tensor:
    return x.abs()


def _after(function):
    return Then(KANLinear(4, 4), function)


REFUSED = {
    "gelu in GELU 'base_activation'": lambda: KANLinear(4, 2, base_activation=nn.GELU),
    "layer_norm in LayerNorm 'layers.0.layernorm'": lambda: kanext.FastKAN([4, 2]),
    "tanh in Tanh '1'": lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
    "degree 8": lambda: KANLinear(4, 2, spline_order=9),
    "used twice": lambda: _after(lambda y: y + y.relu()),
    "mul in Then.*twice": lambda: _after(lambda y: y * y),
    "flip in Then.*mixes": lambda: _after(lambda y: y.flip(0)),
    "mean in Then.*mixes": lambda: _after(lambda y: y.mean(0)),
    "add in Then.*differently": lambda: _after(lambda y: y + torch.arange(2)[:, None]),
    "no running statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "dropout.*random": lambda: _after(lambda y: F.dropout(y)),
    "Then: it is random": lambda: _after(lambda y: y + torch.randn(4)),
    "Smoothed": lambda: Smoothed(nn.Linear(4, 2), 0.1),
    "numpy": lambda: _after(_Doubled.apply),
    "NaN or infinite": lambda: _after(lambda y: y + _unseen(y)),
    "div.*NaN or infinite": lambda: _after(lambda y: y / 0),
    "must return one tensor": lambda: _after(lambda y: (y, y)),
    "same dtype": lambda: _after(lambda y: y.to(torch.float16)),
    "transpose_": lambda: _after(lambda y: y.transpose_(0, 1)),
    "max in Then": lambda: _after(lambda y: y if y.max() > 0 else -y),
    "changed in place": lambda: _after(lambda y: _rectify_unseen(y) + 1),
    "kanext_tests.relu": lambda: _after(torch.ops.kanext_tests.relu),
    "its output is not": lambda: _after(lambda y: y * (_unseen(y) > 0)),
    "Then: its output": lambda: _after(lambda y: y / len(y)),
    "is not what the torch": lambda: _after(lambda y: y + random.random()),
    "it rounds": lambda: _after(lambda y: y.div(2, rounding_mode="floor")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_anything_else_is_refused_by_name(message):
    x = torch.rand(2, 4)
    with pytest.raises(UnsupportedError, match=message):
        output_bounds(REFUSED[message](), x, x)


def test_tracing_leaves_nothing_broken_behind():
    kept, total, x = [], torch.zeros(4), torch.rand(2, 4)
    output_bounds(_after(lambda y: kept.append(y) or y), x, x)
    assert torch.cat(copy.deepcopy(kept)).shape == (5, 4)
    with pytest.raises(UnsupportedError, match="first argument"):
        output_bounds(_after(lambda y: total.add_(y)), x, x)
    assert not total.any()


def test_stages_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        stage = weakref.ref(trace(KAN([4, 3, 2]), torch.rand(2, 4)).stages[0])
        assert stage() is None
    finally:
        gc.enable()


def test_a_model_without_gradients_is_still_proved():
    model, (x, y) = digits_kan(32), some_digits(50)
    proved = verified(Then(model, lambda logits: logits.detach()), x, y, 0.05)
    assert torch.equal(proved, verified(model, x, y, 0.05)) and 0 < share(proved) < 1


def test_bad_arguments():
    model, x, y = KANLinear(4, 3), torch.rand(2, 4), torch.tensor([0, 1])
    for error, message, call in [
        (ValueError, r"lower exceeds upper at \[0, 0\]", lambda: output_bounds(model, x + 1, x)),
        (ValueError, "upper holds NaN", lambda: output_bounds(model, x, x / 0)),
        (ValueError, "but upper is", lambda: output_bounds(model, x, x[:1])),
        (ValueError, "4 features", lambda: output_bounds(model, x[:, :3], x[:, :3])),
        (TypeError, "float64", lambda: verified(model, x.double(), y, 0.1)),
        (ValueError, "outside the bounds", lambda: verified(model, x - 1, y, 0.1)),
        (ValueError, "3 classes", lambda: verified(model, x, y + 2, 0.1)),
        (ValueError, "eps", lambda: verified(model, x, y, -0.1)),
        (UnsupportedError, "bfloat16", lambda: verified(model, x.bfloat16(), y, 0.1)),
        (
            UnsupportedError,
            "'layers.1' is not linear",
            lambda: worst_case(KAN([4, 3, 3]), x, y, 0.1),
        ),
        (UnsupportedError, "start with a KAN", lambda: worst_case(nn.Linear(4, 3), x, y, 0.1)),
    ]:
        with pytest.raises(error, match=message):
            call()
    with torch.autocast("cpu"), pytest.raises(UnsupportedError, match="autocast"):
        verified(model, x, y, 0.1)


@pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])
def test_the_worst_case_is_that_of_an_exhaustive_search(basis):
    layer = KANLinear(2, 4, 12, basis=basis, bias=True)
    layer.spline_weight.data.normal_(), layer.bias.data.normal_(std=0.1)
    model = first(lambda z: (0.5 - z.flip(1)) * torch.tensor([2.0, 3.0]), layer)
    x, y = torch.rand(6, 2), torch.randint(4, (6,))
    worst = worst_case(model, x, y, 0.2)
    assert ((worst.x - x).abs() <= 0.2).all() and ((worst.x >= 0) & (worst.x <= 1)).all()
    mesh = torch.cartesian_prod(*[torch.linspace(-0.2, 0.2, 301)] * 2)
    for n in range(6):
        logits = model((x[n] + mesh).clamp(0, 1)).double()
        least = (logits @ every_lead(y[n : n + 1], 4)[0]).min()
        assert least - 2e-3 < worst.margin[n] < least + 2e-4


def test_the_worst_case_of_a_convolution_meets_its_bound():
    model = nn.Sequential(KANConv2d(1, 2, 3, padding=1), nn.Flatten(), nn.Linear(32, 2)).double()
    model[0].spline_weight.data.normal_()
    x, y = torch.rand(3, 1, 4, 4).double(), torch.zeros(3).long()
    lead = Then(model, lambda z: F.linear(z, torch.tensor([[1.0, -1.0]]).double()))
    low, _ = output_bounds(lead, (x - 0.2).clamp(min=0), (x + 0.2).clamp(max=1))
    gap = worst_case(model, x, y, 0.2).margin - low[:, 0]
    assert gap.min() >= 0 and gap.max() < 1e-3


def test_fine_grids_hide_from_gradients_but_not_from_the_suite():
    model, (x, y) = digits_kan(grid_size=20), some_digits(100)
    truth = worst_case(model, x, y, 0.05).margin > 0
    assert share(survives(APGD(0.05), model, x, y)) > share(truth) + 0.03
    report = kanext.evaluate(model, (x, y), 0.05)
    assert torch.equal(report.worst[0.05].correct_after, truth)
    assert report.certified_accuracy[0.05] >= share(truth) - 0.011


def test_curve_search_beats_apgd_on_two_fine_layers():
    model, (x, y) = digits_kan(32, grid_size=20), some_digits(100)
    ours, theirs = (share(survives(kind(0.06), model, x, y)) for kind in (CurveSearch, APGD))
    assert ours < theirs - 0.02


def test_evaluate_reports_the_band():
    model, data = digits_kan(32), some_digits(60)
    report = kanext.evaluate(model, data, [0.01, 0.06], batch_size=25)
    for eps in (0.01, 0.06):
        assert torch.equal(report.certified[eps].correct_after, verified(model, *data, eps))
    assert 0 < report.certified_accuracy[0.06] < report.robust_accuracy[0.06]
    assert report.to_frame().certified.dropna().tolist() == [*report.certified_accuracy.values()]
    assert str(report).count("  certified") == 2
    band = report.plot().collections[0].get_paths()[0].vertices
    assert {y for x, y in band if x == 0.06} == {
        report.certified_accuracy[0.06],
        report.robust_accuracy[0.06],
    }


def test_evaluate_proves_where_it_can_or_is_told_to():
    model, data, attacks = digits_mlp(), some_digits(10), [PGD(0.01)]
    assert not kanext.evaluate(model, data, attacks=attacks).certified
    assert kanext.evaluate(model, data, attacks=attacks, certify=True).certified_accuracy[0.01] > 0
    assert not kanext.evaluate(model, data, 0.5, certify=False).certified
    other = Then(model, lambda logits: logits.log_softmax(1))
    report = kanext.evaluate(other, data, 0.5)
    assert not report.certified and "log_softmax" in report.notes[0]
    with pytest.raises(UnsupportedError, match="log_softmax"):
        kanext.evaluate(other, data, 0.5, certify=True)
    with pytest.raises(ValueError, match="linf"):
        kanext.evaluate(model, data, 0.5, norm="l2", certify=True)


def test_evaluate_notices_a_false_proof(monkeypatch):
    monkeypatch.setattr(scoring, "verified", lambda model, x, y, *_: torch.ones_like(y).bool())
    attacks = [PGD(0.1, steps=1, step_size=0.1), APGD(0.1)]
    with pytest.warns(RobustnessWarning, match="proved robust"):
        report = kanext.evaluate(digits_mlp(), some_digits(100), attacks=attacks, certify=True)
    assert report.certified_accuracy == {}


def test_certified_training_gives_certificates():
    x, y = some_digits(100)
    plain, trained = digits_kan(32), digits_kan(32, defence=CertifiedTraining(0.1))
    before, after = (share(verified(model, x, y, 0.1)) for model in (plain, trained))
    assert after > max(0.6, before + 0.25)


def test_the_warmup_goes_on_after_a_restore():
    def trainer():
        with seeded(0):
            model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), KAN([64, 4, 10]))
        return Trainer(model, defence=CertifiedTraining(0.05, warmup=2), batch_size=512)

    assert [CertifiedTraining(0.5, warmup=2).after(n).eps for n in (0, 1, 3)] == [0, 0.25, 0.5]
    unbroken, resumed = trainer(), trainer()
    unbroken.epoch(digits().train)
    resumed.restore(copy.deepcopy(unbroken.state()))
    assert resumed.epoch(digits().train) == unbroken.epoch(digits().train)


STUDY = """
models = [{ name = "kan", widths = [8] }, "MODEL"]
datasets = ["digits"]
trainings = ["standard", { name = "certified", eps = 0.03, warmup = 1 }]
epochs = 2
attacks = [
    { name = "pgd", eps = [0.01, 0.03], samples = 40 },
    { name = "verify", eps = [0.01, 0.03], samples = 40 },
]
"""


def test_a_study_verifies_and_its_report_draws_the_band(tmp_path, capsys):
    file, out = tmp_path / "study.toml", str(tmp_path / "out")
    file.write_text(STUDY.replace("MODEL", "mlp_mixer"))
    assert cli.main(["run", str(file), "--out", out]) == 1
    assert "'mlp_mixer' on 'digits': proofs do not cover" in capsys.readouterr().err
    file.write_text(STUDY.replace("MODEL", "mlp"))
    assert not cli.main(["run", str(file), "--out", out]) and not cli.main(["report", out])
    rows = list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))
    attacked, proved = ([row for row in rows if row["attack"] == a] for a in ("pgd", "verify"))
    assert len(proved) == 8 and not any(row["sar"] or row["doc"] for row in proved)
    for above, below in zip(attacked, proved, strict=True):
        assert 0 < float(below["accuracy"]) <= float(above["accuracy"])
    pages = re.findall(r"svg\+xml;base64,([^\"]+)", (tmp_path / "out/report.html").read_text())
    assert sum(b"certified (dashed)" in base64.b64decode(page) for page in pages) == 2
