"""`kanext compare`: reading tables, keeping the test part apart, and the report."""

import csv
import errno
import io
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from kanext import atomic, cli
from kanext.compare import candidates, protocol, report, tasks
from kanext.errors import UserError

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "Day": pd.date_range("2020-01-01", periods=40),
        "Size": RANDOM.normal(size=40).round(2),
        "Kind": RANDOM.choice(["oak", "elm"], 40),
        "Price": RANDOM.normal(size=40).round(2),
    }
)
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture
def load(tmp_path):
    def load(text, task=None, **options):
        (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tasks.load(str(tmp_path / "data.csv"), tasks.Options(task, **options))

    return load


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(protocol, "STEPS", 1)
    monkeypatch.setattr(candidates, "WEIGHT_DECAYS", (1e-3,))


SPELLINGS = {
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "Excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "title": "Prices, by day\n\n" + CLEAN,
    "padded title": "Prices,,,\n" + CLEAN,
    "title with a year": "2020 prices\n" + CLEAN,
    "footer": CLEAN + "\nSource: a sawmill, 2020\n",
    "total": CLEAN + "Total,3.5,,1.5\n",
    "no header": TABLE.to_csv(index=False, header=False),
    "index": TABLE.to_csv(),
    "upper case": CLEAN.upper(),
    "newest first": TABLE[::-1].to_csv(index=False),
    "shuffled": TABLE.sample(frac=1, random_state=0).to_csv(index=False),
    **{
        pattern: TABLE.to_csv(index=False, date_format=pattern)
        for pattern in (
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y",
            "%d/%m/%y",
            "%d-%b-%y",
            "%B %d, %Y",
            "%Y/%m/%d %H:%M",
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y%m%d",
        )
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_as_people_save_them_give_the_clean_result(load, spelling):
    task = load(SPELLINGS[spelling])
    assert (task.kind, task.is_chronological) == ("regression", True)
    assert task.y.tolist() == TABLE["Price"].tolist()
    assert task.x.tolist() == [
        [size, kind == "elm", kind == "oak"] for size, kind in TABLE[["Size", "Kind"]].values
    ]
    assert any("left out as a" in note for note in task.notes) == any(
        word in spelling for word in ("title", "footer", "index", "total")
    )


def with_line(number, text):
    lines = CLEAN.splitlines()
    lines[number - 1] = text
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            with_line(5, "2020-01-04,?0.2,oak,1.5"),
            {},
            r"'Size' has cells that are not numbers: line 5 \('\?0.2'\)",
        ),
        (with_line(5, "2020-01-04,,oak,1.5"), {}, "line 5"),
        (with_line(5, "2020-01-04,1,,1.5"), {}, "missing values: line 5"),
        (with_line(5, "2020-01-04,1,OAK,1.5"), {}, "only in spelling.*line 5.*--labels"),
        (with_line(5, "2020-01-04,1,oak"), {}, "line 5 has 3"),
        (with_line(41, "2020-02-09"), {}, "line 41 has 1"),
        (with_line(5, "soon,1,oak,1.5"), {}, "not dates like the others: line 5"),
        (with_line(5, '2020-01-04,"1,2,3",oak,1.5'), {}, "not numbers: line 5"),
        (with_line(5, "2020-01-03,1,oak,1.5"), {"task": "forecast"}, "time twice: line 5"),
        (with_line(5, "2020-01-04,1,ash,1.5"), {"target": "kind"}, "fewer than 5 rows: line 5"),
        (TABLE.assign(Day=range(1970, 2010)).to_csv(index=False), {}, "'Day' may be the time"),
        (
            TABLE.assign(Day=[f"week {n}" for n in range(40)]).to_csv(index=False),
            {},
            "different text in most rows.*--ignore",
        ),
        (TABLE.assign(Size="12.5%").to_csv(index=False), {}, "not numbers: line 2"),
        (
            "Size,Name\n" + "".join(f"{n / 2},plot {n}\n" for n in range(101)),
            {},
            "101 distinct values.*see --target",
        ),
        (CLEAN, {"group": "Kind"}, "--group needs random splits"),
        (CLEAN, {"task": "forecast", "window": 10**30}, "exceed the limit.*--window"),
        (CLEAN, {"target": "Prise"}, "unknown column 'Prise'.*Price"),
        ("Size\n" + "1,5\n2,25\n" * 20, {}, "one with commas in its numbers; set --delimiter"),
        (CLEAN[:200], {}, "samples|cells"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
        ("", {}, "non-empty rows or more, got 0"),
        (
            TABLE.assign(Day=1).round(0).to_csv(index=False),
            {},
            "--task classification or --task regression",
        ),
        (
            TABLE.assign(Day=[f"{n % 7 + 1:02}/{n % 11 + 1:02}/2020" for n in range(40)]).to_csv(
                index=False
            ),
            {},
            "ambiguous dates",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_what_is_unclear_is_named(load, text, options, message):
    with pytest.raises(UserError, match=message):
        load(text, **options)


def test_a_forecast_sees_only_earlier_rows(load):
    task = load(CLEAN, "forecast", ignore=["KIND"], window=2)
    assert task.x[7].tolist() == TABLE[["Price", "Size"]][7:9].T.values.tolist()
    assert task.y[7] == TABLE["Price"][9]


def test_melbourne(shared):
    def melbourne(name):
        return tasks.load(str(shared / "data" / name), tasks.Options())

    with pytest.raises(UserError, match=r"line 567 .* line 568 .* line 1292"):
        melbourne("daily-minimum-temperatures-in-me.csv")
    (fold,) = protocol.folds(melbourne("daily-min-temperatures.csv"), 1, 0)
    errors = {
        name: np.mean(list(fold.compute_errors(model)))
        for name, model in fold.fit_baselines().items()
    }
    assert (errors["last value"], errors["linear"]) == pytest.approx((6.15, 5.39), abs=0.01)


@pytest.mark.parametrize("kind", ["regression", "forecast"])
def test_the_test_part_does_not_reach_training_or_tuning(load, quick, kind):
    task = load(CLEAN, kind, ignore=["day"])
    fold = next(protocol.folds(task, 1, 0))
    test = np.concatenate(fold.tests)
    assert sorted([*fold.fitting, *fold.tuning, *test]) == list(range(len(task.y)))
    task.x[test], task.y[test] = 1e6, -1e6
    states = [
        [
            model.state_dict()
            for model in (
                *each.fit_baselines().values(),
                *map(each.tune_network, candidates.generate_networks(task)),
            )
        ]
        for each in (fold, next(protocol.folds(task, 1, 0)))
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert {len(network.variants) for network in candidates.generate_networks(task)} == {2}


def test_the_cheapest_of_those_as_good_as_the_best():
    errors = {
        "best": [1, 2, 3, 4, 5],
        "close": [1.5, 1.6, 3.5, 3.6, 5],
        "always a little worse": [1.1, 2.1, 3.1, 4.1, 5.1],
        "once far worse": [1, 2, 3, 4, 500],
    }
    scores = [
        protocol.Score(name, "", each, 1, 9 - n, None, 1)
        for n, (name, each) in enumerate(errors.items())
    ]
    assert [score.name for score in protocol.recommend(scores)] == ["best", "close"]


def test_naming_the_time_or_shuffling(load):
    text = TABLE.assign(Day=range(1970, 2010))[::-1].to_csv(index=False)
    assert load(text, time="day").y.tolist() == TABLE["Price"].tolist()
    shuffled = load(text, shuffle=True)
    assert not shuffled.is_chronological and shuffled.x.shape == (40, 4)


@pytest.mark.parametrize("source", ["wine", "squares", "$[red]{.csv"])
def test_the_command(tmp_path, monkeypatch, capsys, quick, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "$[red]{.csv").write_text(
        "[/b]\n" + "\n".join(str(np.sin(n / 3)) for n in range(99))
    )
    arguments = ["compare", source, "--out", "out", "--repeats", "1"]
    assert cli.main(arguments) == 0
    with open("out/comparison.csv") as file:
        errors = {row["name"]: float(row["error"]) for row in csv.DictReader(file)}
    naive = errors.get("mean") or errors["commonest class"]
    for family in ("KAN bspline", "KAN rbf", "KAN rswaf", "MLP"):
        assert min(error for name, error in errors.items() if name.startswith(family)) < naive / 8
    assert "Cheapest within" in capsys.readouterr().out
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main(arguments) == 1 and "earlier comparison" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["classification", "regression"])
@pytest.mark.parametrize("group", [None, "site"])
def test_duplicates_and_groups_stay_in_one_part(load, kind, group):
    indices = np.arange(160)
    table = pd.DataFrame({"id": indices, "site": indices % 20, "x": indices % 40 / 8})
    table = table.assign(y=RANDOM.integers(0, 2, 160), zero=np.where(indices < 80, 0.0, -0.0))
    options = {"group": group} if group else {"ignore": ["site"]}
    task = load(table.to_csv(index=False), kind, target="y", **options)
    keys, test_indices = table[group or "x"].to_numpy(), []
    for fold in protocol.folds(task, repeats=2, seed=0):
        parts = [set(keys[rows]) for rows in (fold.fitting, fold.tuning, *fold.tests)]
        assert all(parts) and sum(map(len, parts)) == len(set(keys))
        test_indices += fold.tests[0].tolist()
    assert sorted(test_indices) == sorted([*indices] * 2)


def test_folds_without_duplicates_match_scikit_learn():
    from sklearn.model_selection import RepeatedStratifiedKFold

    task = tasks.load("wine", tasks.Options())
    expected = RepeatedStratifiedKFold(n_repeats=2, random_state=3).split(task.x, task.y)
    for fold, (train, test) in zip(protocol.folds(task, 2, 3), expected, strict=True):
        assert fold.tests[0].tolist() == test.tolist()
        shuffled = np.random.default_rng(fold.seed).permutation(train)
        assert [*fold.fitting, *fold.tuning] == shuffled.tolist()


def test_rows_with_equal_time_stay_in_one_part(load):
    task = load(TABLE.loc[np.arange(13 * 7) // 7].to_csv(index=False))
    (fold,) = protocol.folds(task, 1, 0)
    assert [len(fold.fitting), len(fold.tuning), sum(map(len, fold.tests))] == [56, 14, 21]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[["Kind", "Price"]], "2 groups of equal inputs"),
        (TABLE.assign(Day="2020-01-01"), "1 distinct times"),
        (TABLE.assign(Size=[*TABLE["Size"][1:], 9.97e36]), r"the value 9.97e\+36 lies"),
        (TABLE.assign(Price=[*TABLE["Price"][1:], 1e60]), r"the value 1e\+60 lies"),
    ],
)
def test_unusable_split_is_refused_before_training(load, monkeypatch, table, message):
    monkeypatch.delattr(protocol, "fit")
    with pytest.raises(UserError, match=message):
        protocol.compare(load(table.to_csv(index=False)), 1, 0, print)


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_linear_baseline_matches_least_squares_in_any_unit_with_collinear_inputs(load, unit):
    x = np.random.default_rng(1).normal(size=(40, 2))
    y = x @ [1, 2] + np.random.default_rng(2).normal(size=40)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": x.sum(1)}).mul(unit).assign(y=y)
    design = np.column_stack([x, np.ones(40)])
    for fold in protocol.folds(load(table.to_csv(index=False)), 1, 0):
        coefficients = np.linalg.lstsq(design[fold.train], y[fold.train])[0]
        expected = np.mean((design @ coefficients - y)[fold.tests[0]] ** 2)
        (actual,) = fold.compute_errors(fold.fit_baselines()["linear"])
        assert actual == pytest.approx(expected, rel=1e-4)


def test_counter_is_accepted_as_only_input_of_regression(load):
    task = load("x,y\n" + "".join(f"{x},{x**0.5}\n" for x in range(40)))
    assert task.x[:, 0].tolist() == list(range(40))


@pytest.fixture
def fixed_scores(monkeypatch):
    scores = [protocol.Score("mean", "baseline", [1.0, 2.0], 1, 1, None, 1.0)]
    monkeypatch.setattr(protocol, "compare", lambda *_: scores)


@pytest.mark.parametrize("failing_name", report.FILES)
def test_failed_write_leaves_no_file(tmp_path, monkeypatch, capsys, fixed_scores, failing_name):
    def write_or_fail(path, content, write=atomic.write):
        if path.name == failing_name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    arguments = ["compare", "squares", "--out", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "write", write_or_fail)
        assert cli.main(arguments) == 1
    assert not list(tmp_path.iterdir())
    assert "Best: mean" in capsys.readouterr().out
    assert cli.main(arguments) == 0


def test_ascii_standard_output(tmp_path, monkeypatch, fixed_scores):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["compare", "squares", "--out", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "file/out"], "cannot write to the output directory"),
        (["--out", "out", "--repeats", "1000000000"], "--repeats must be from 1 to 1000"),
        (["--out", "out", "--header-line", "0"], "--header-line is for a CSV file"),
    ],
)
def test_invalid_arguments_fail_before_training(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(protocol, "compare")
    (tmp_path / "file").touch()
    assert cli.main(["compare", "squares", *arguments]) == 1
    assert message in capsys.readouterr().err
