"""`kanext.evaluate`: its numbers, its checks of itself, and its report."""

import importlib.util
import math
import subprocess
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from classifiers import (
    Then,
    counted,
    digits_mlp,
    distance_to_boundary,
    first,
    linear,
    points,
    some_digits,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from kanext import evaluate
from kanext.attacks import APGD, BIM, CW, FGSM, PGD, RobustnessWarning, Square
from kanext.metrics import Outcome

pytestmark = pytest.mark.filterwarnings("error")  # a sound model must not set off a check
ROOT = Path(__file__).parents[1]


def problem(count=60, classes=2, seed=0):
    """A linear model whose first 5 labels are wrong, and each sample's L-infinity margin."""
    model, x = linear(12, classes, seed), points(count, 12)
    y = model(x).argmax(1)
    margin = distance_to_boundary(model, x, y, norm="linf")
    y[:5], margin[:5] = (y[:5] + 1) % classes, 0
    return model, (x, y), margin


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_suite_finds_the_exact_worst_case_of_a_linear_model(device, request):
    model, data, margin = problem(classes=10)
    model.to(request.getfixturevalue("gpu") if device == "gpu" else device)
    report = evaluate(model, data, [0.04, 0.01, 0.01])
    assert list(report.robust_accuracy) == [0.01, 0.04]
    assert report.clean_accuracy == 55 / 60
    for eps, outcome in report.worst.items():
        assert torch.equal(outcome.correct_after, margin > eps)
        assert outcome.sar == pytest.approx(report.clean_accuracy - outcome.accuracy)
        assert 0 < outcome.doc <= eps * 12**0.5
    assert not report.masked_gradients


@settings(max_examples=25)
@given(
    budgets=st.lists(st.floats(0, 0.2), min_size=1, max_size=4),
    batch_size=st.integers(3, 40),
    exhaustive=st.booleans(),
    seed=st.integers(0, 100),
)
def test_batches_and_shortcuts_change_no_verdict(budgets, batch_size, exhaustive, seed):
    model, data, margin = problem(30, seed=seed)
    options = {"batch_size": batch_size, "exhaustive": exhaustive, "seed": seed}
    report = evaluate(model, data, budgets, attacks=[FGSM(0), PGD(0)], **options)
    for eps in budgets:
        clear = (margin - eps).abs() > 1e-5
        assert torch.equal(report.worst[eps].correct_after[clear], (margin > eps)[clear])
    sizes = torch.tensor(report.samples()["size"].tolist())
    assert (sizes >= margin - 1e-6).all()
    assert torch.equal(sizes.isinf(), report.worst[max(budgets)].correct_after)


def test_every_form_of_data_gives_the_same_report():
    model, (x, y), _ = problem()
    dataset, state = TensorDataset(x, y), torch.get_rng_state()
    stream = (batch for batch in zip(x.split(25), y.split(25), strict=True))
    frames = [
        evaluate(model, data, 0.03, attacks=PGD(0, steps=2), batch_size=25).to_frame()
        for data in ((x, y), dataset, DataLoader(dataset, 25), stream)
    ]
    assert all(frame.equals(frames[0]) for frame in frames)
    assert torch.equal(torch.get_rng_state(), state)


def test_no_batch_outlives_the_next_one():
    model, (x, y), _ = problem()
    seen, alive = [], []
    watched = first(lambda x: seen.append(weakref.ref(x.untyped_storage())) or x, model)

    def stream():
        for _ in range(6):
            batch = x.clone()
            seen.append(weakref.ref(batch.untyped_storage()))
            alive.append(sum(reference() is not None for reference in seen))
            yield batch, y

    assert evaluate(watched, stream(), [0.01, 0.02], attacks=PGD(0)).n == 6 * 60
    assert max(alive) == 2


def test_each_attack_gets_only_the_survivors():
    model, data, margin = problem()
    report = evaluate(model, data, [0.05, 0.02], attacks=[PGD(0), FGSM(0)], exhaustive=False)
    tried = [result.tried.tolist() for result in report.results]
    assert tried == [(margin > eps).tolist() for eps in (0, 0.02, 0.02, 0.05)]


def test_the_model_never_gets_more_than_a_batch():
    model, data, _ = problem(classes=10)
    watched, sizes = counted(model)
    evaluate(watched, data, attacks=APGD(0.03, steps=5, loss="dlr"), batch_size=16)
    assert max(sizes) == 16


@dataclass(frozen=True, kw_only=True)
class Shift(FGSM):
    """Moves every input by `by` budgets, inside its ball or not."""

    by: float = 1

    def _search(self, task, ball):
        return task.x + self.by * self.eps


def test_the_worst_case_is_taken_for_each_sample():
    band = Then(torch.nn.Identity(), lambda x: torch.cat([0.2 - (x - 0.5).abs(), 0 * x], 1))
    data = torch.tensor([[0.35], [0.45], [0.65], [0.68]]), torch.zeros(4)
    report = evaluate(band, data, attacks=[Shift(0.2, by=0.5), Shift(0.2, by=-0.5)])
    assert [result.outcome.accuracy for result in report.results] == [0.5, 0.75]
    assert report.robust_accuracy == {0.2: 0.25}
    assert list(report.samples()["attack"]) == ["Shift by=-0.5", "", *["Shift by=0.5"] * 2]


@pytest.mark.parametrize(("eps", "by", "message"), [(0.1, 2, "over its budget"), (0.9, 0.9, "bou")])
def test_an_attack_is_not_trusted(eps, by, message):
    model, data, _ = problem()
    with pytest.raises(ValueError, match=message):
        evaluate(model, data, attacks=Shift(eps, by=by))


def test_cw_counts_at_each_budget_that_its_examples_meet():
    model, (x, y), _ = problem(30)
    margin = distance_to_boundary(model, x, y)
    report = evaluate(model, (x, y), 0.1, attacks=CW(steps=200, rounds=6))
    clear = (margin - 0.1).abs() > 0.003
    assert torch.equal(report.worst[0.1].correct_after[clear], (margin > 0.1)[clear])
    assert (report.norm, report.robust_accuracy[math.inf]) == ("l2", 0)


def test_transfer():
    model, source, (x, y) = digits_mlp(), digits_mlp(seed=1), some_digits(100)
    report = evaluate(model, (x, y), attacks=BIM(0.1), source=source)
    expected = model(BIM(0.1)(source, x, y)).argmax(1) == y
    assert torch.equal(report.results[0].outcome.correct_after, expected)
    direct = evaluate(model, (x, y), attacks=APGD(0.1)).robust_accuracy[0.1]
    # The target's gradients are never asked for.
    report = evaluate(first(torch.detach, model), (x, y), 0.1, source=source)
    assert direct < report.robust_accuracy[0.1] < report.clean_accuracy - 0.2
    assert "another model" in repr(report)


def failed_checks(*arguments, **options):
    with pytest.warns(RobustnessWarning) as caught:
        report = evaluate(*arguments, **options)
    assert [str(warning.message) for warning in caught] == list(report.warnings.values())
    assert repr(report).count("WARNING") == report._repr_html_().count("Warning") == len(caught)
    return set(report.warnings)


def test_gradients_that_point_the_wrong_way_are_flagged():
    model, data, margin = problem()
    misleading = first(lambda x: 2 * x.detach() - x, model)
    assert failed_checks(misleading, data, 0.05) == {"gradient-free"}
    with pytest.warns(RobustnessWarning):
        assert torch.equal(
            evaluate(misleading, data, 0.05).worst[0.05].correct_after, margin > 0.05
        )


def test_one_step_that_beats_many_is_flagged():
    model, (x, _), _ = problem()
    x = (x * 4).round() / 4
    # The gradient is true on a grid, where the inputs lie, and reversed everywhere else.
    ragged = first(lambda x: torch.where(x * 4 % 1 == 0, x, 2 * x.detach() - x), model)
    data = x, model(x).argmax(1)
    assert failed_checks(ragged, data, 0.05, attacks=[PGD(0), FGSM(0)]) == {"one-step"}


def test_settings_that_flatter_are_flagged():
    model, (x, y), _ = problem()
    assert failed_checks(model, (x, y), attacks=CW(steps=2, rounds=1)) == {"unbounded"}
    short = PGD(0.01, steps=2, step_size=0.01)
    assert failed_checks(model, (x, y), 0.1, attacks=short) == {"short-steps"}
    in_levels = first(lambda x: x / 255, model)
    options = {"attacks": FGSM(8 / 255), "bounds": (0, 255)}
    assert failed_checks(in_levels, (x * 255, y), **options) == {"units"}
    rounded = first(torch.round, model)
    assert failed_checks(rounded, (x, y), attacks=FGSM(0.1)) == {"zero-gradient"}


@pytest.mark.parametrize(("generator", "scale"), [(None, 1e-8), (torch.Generator(), 1)])
def test_randomness_is_noticed_however_faint_and_from_any_generator(generator, scale):
    model, data, _ = problem()
    noisy = Then(model, lambda z: scale * (z + torch.randn(z.shape, generator=generator)))
    assert failed_checks(noisy, data, attacks=FGSM(0.1)) == {"random"}


def test_a_model_from_inference_mode_is_refused():
    _, data, _ = problem()
    with torch.inference_mode():
        model = linear(12, 2)
    with pytest.raises(ValueError, match="build or load it outside"):
        evaluate(model, data, 0.1)


def test_nan_is_an_error():
    model, data, _ = problem()
    with pytest.raises(FloatingPointError, match="clean input holds NaN"):
        evaluate(Then(model, torch.sqrt), data, 0.1)


@given(total=st.integers(2, 300), share=st.floats(0, 1), confidence=st.floats(0.5, 0.999))
def test_intervals_equal_scipys(total, share, confidence):
    after = torch.arange(total) < round(share * total)
    distance = torch.linspace(100, 101, total, dtype=torch.float64)
    outcome = Outcome(torch.ones(total, dtype=torch.bool), after, distance)
    for metric, hits in (("accuracy", after), ("sar", ~after), ("sar_correct", ~after)):
        exact = stats.binomtest(int(hits.sum()), total).proportion_ci(confidence)
        assert outcome.interval(metric, confidence) == pytest.approx(tuple(exact), abs=1e-9)
    low, high = stats.ttest_1samp(distance, 0).confidence_interval(confidence)
    assert outcome.interval("doc", confidence) == pytest.approx((max(low, 0), high))


def test_the_report_as_text_html_and_table():
    model, data, _ = problem()
    report = evaluate(model, data, 8 / 255, attacks=[FGSM(0), PGD(0, steps=3)], confidence=0.9)
    frame = report.to_frame()
    assert list(frame["attack"]) == ["none", "FGSM", "PGD steps=3", "worst"]
    worst = frame.iloc[-1]
    assert worst["accuracy"] == report.robust_accuracy[8 / 255]
    for metric in ("accuracy", "sar", "sar_correct", "doc"):
        assert worst[f"{metric}_low"] < worst[metric] < worst[f"{metric}_high"]
    cell = "{:.1f} ({:.1f}-{:.1f})".format(
        *100 * worst[["accuracy", "accuracy_low", "accuracy_high"]]
    )
    for shown in (repr(report), report._repr_html_()):
        assert all(part in shown for part in ("90% intervals", "eps 8/255", "PGD steps=3", cell))
    assert max(map(len, repr(report).splitlines())) <= 88


def test_a_model_that_is_always_wrong():
    model, (x, y), _ = problem()
    report = evaluate(model, (x[:5], y[:5]), 0.1)
    assert (report.clean_accuracy, report.worst[0.1].sar_correct) == (0, None)
    assert "0.0 (0.0-52.2)" in repr(report)
    assert report.to_frame()["sar_correct"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": None}, "give the budgets"),
        ({"eps": []}, "eps is empty"),
        ({"eps": "8/255"}, "eps must be a number"),
        ({"eps": [0.1, -0.1]}, "at least 0"),
        ({"attacks": []}, "nothing would test eps"),
        ({"attacks": "pgd"}, "attacks must be a list"),
        ({"attacks": [PGD]}, "attacks must be a list"),
        ({"attacks": [PGD(1), Square(1, norm="l2")]}, "each norm apart"),
        ({"norm": "L2"}, "norm must be"),
        ({"source": print}, "source must be a torch.nn.Module"),
        ({"confidence": 95}, "confidence must be"),
        ({"uint8": True, "bounds": None}, "uint8=True is for images"),
        ({"data": torch.zeros(3, 12)}, r"data must be \(x, y\)"),
        ({"data": (torch.zeros(3, 12), torch.zeros(4))}, r"y has shape \(4,\)"),
        ({"data": (torch.zeros(3, 12), torch.ones(3) * 2)}, "the model has 2 classes"),
        ({"data": DataLoader(torch.zeros(3, 12))}, "each batch must be a pair"),
        ({"data": []}, "no samples"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model, data, _ = problem()
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(**{"model": model, "data": data, "eps": 0.1} | options)


def test_heavy_packages_load_only_on_use():
    code = "import sys, kanext; kanext.evaluate, kanext.defences; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    loaded = set(done.stdout.split())
    assert "kanext.evaluation" in loaded
    assert not loaded & {"pandas", "scipy", "pydantic", "sklearn"}


def test_the_example(capsys):
    # Not runpy: its modules have no __spec__, for which Python 3.15's tracebacks emit a warning.
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples/evaluate_a_model.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    report = example.report
    assert report.clean_accuracy > report.robust_accuracy[8 / 255] > report.robust_accuracy[0.1]
    assert repr(report) in capsys.readouterr().out
