"""`kanext report`: its statistics, its page and its tables."""

import base64
import html
import io
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from studies import read_csv, run, write_data

from kanext.cli import main
from kanext.metrics import Outcome
from kanext.study.intervals import compute_interval
from kanext.study.record import Trial
from kanext.study.report import curves, formats, statistics
from kanext.study.report.findings import Findings, Series
from kanext.study.report.pictures import embed
from kanext.study.store import CellStore, Score, write_tensors

NAME = r"[x] <script>a</script> & $\foo{$ | *b* _c #1 50% ~^ --"
STUDY = {
    "models": f"[{{ name = 'kan', widths = [3], label = '{NAME}' }}, 'mlp']",
    "datasets": f"[{{ name = '{NAME}', path = 'shades.npz', validation = 0.2 }}]",
    "trainings": '["standard", { name = "smoothing", votes = 20, draws = 2 }]',
    "seeds": "[0, 1]",
    "attacks": """[
        { name = "fgsm", eps = [0.05, 0.12] },
        { name = "pgd", eps = 0.1, steps = 1, samples = 9 },
        { name = "pgd", eps = 0.1, steps = 2, samples = 9 },
        { name = "certify", eps = [0.05, 0.1], draws = 100 },
    ]""",
}


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(file).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.text += text

    def images(self, kind):
        start = f"data:image/{kind};base64,"
        return [base64.b64decode(s[len(start) :]) for s in self.sources if s.startswith(start)]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("report"))
        write_data()
        assert run(**STUDY) == 0
        Path("shades.npz").unlink()  # the folder is enough
        assert main(["report", "out"]) == 0
        return Path("out").resolve()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()


def test_the_page_is_self_contained_and_has_every_figure(reported):
    page = Page(reported / "report.html")
    assert all(source.startswith(("data:image/", "#")) for source in page.sources)
    assert not page.tags & {"script", "link", "iframe"}
    assert NAME in page.text
    assert "PGD steps=2 0.1" in page.text
    plots = ["".join(ElementTree.fromstring(svg).itertext()) for svg in page.images("svg+xml")]
    assert [("ε" in plot, "L2 radius" in plot, "epoch" in plot) for plot in plots] == [
        *[(True, False, False)] * 2,
        (False, True, False),
        (False, False, True),
    ]
    assert all(NAME in plot for plot in plots)
    assert f"{NAME}, smoothing" in plots[2]
    assert len(page.images("webp")) == 4  # a t-SNE for each model and training
    assert len(page.images("png")) == 4 * (1 + 2 * 4)
    assert Image.open(io.BytesIO(page.images("png")[0])).size == (4, 4)


def test_the_tables_agree_with_the_rows_of_each_seed(reported):
    keys = ("model", "training", "attack", "eps", "settings")
    rows, table = read_csv(reported / "results.csv"), read_csv(reported / "tables/results.csv")
    assert 2 * len(table) == len(rows)
    for mean in table:
        seeds = [row for row in rows if all(row[key] == mean[key] for key in keys)]
        assert (mean["dataset"], mean["n"], mean["seeds"]) == (NAME, seeds[0]["n"], "2")
        for key in ("accuracy", "accuracy_low", "accuracy_high", "sar", "doc"):
            if mean[key]:
                assert float(mean[key]) == pytest.approx(np.mean([float(r[key]) for r in seeds]))
        assert mean["accuracy_seeds_low"] == mean["accuracy_seeds_high"] == ""
    pairs = read_csv(reported / "tables/comparisons.csv")
    assert [pair["accuracy"] for pair in pairs] != [pair["against_accuracy"] for pair in pairs]
    for pair, ours, theirs in zip(pairs, table[::2], table[1::2], strict=True):
        assert (pair["model"], pair["against"]) == (NAME, "mlp")
        gap = float(ours["accuracy"]) - float(theirs["accuracy"])
        assert float(pair["difference"]) == pytest.approx(gap)


def test_names_stay_text_in_markdown(reported):
    from markdown_it import MarkdownIt  # comes with rich

    for name in ("overview", "results", "comparisons"):
        text = (reported / f"tables/{name}.md").read_text("utf-8")
        shown = MarkdownIt().enable(["table", "strikethrough"]).render(text)
        assert set(re.findall(r"<(\w+)", shown)) == {
            "h3",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        assert f">{html.escape(NAME)}</t" in shown


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)))
def test_latex_keeps_no_active_character(text):
    commands = r"\\[&%$#_{}]|\\text[a-z]+\{(\\char34)?\}|\{[][*`]?\}"
    assert not re.search(r"[][\\&%$#_{}~^<>|]|--", re.sub(commands, " ", formats.latex_text(text)))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(reported, tmp_path):
    body = "".join(file.read_text("utf-8") for file in reported.glob("tables/*.tex"))
    start = r"\documentclass{article}\usepackage{longtable}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{start}\n{body}\\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "all"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1000:]


def test_a_second_report_keeps_only_what_was_edited(project):
    run(attacks="[]")
    main(["report", "out"])
    Path("out/tables/results.tex").write_text("mine")
    assert main(["report", "out"]) == 0
    assert [f.read_text() for f in Path("out/previous").rglob("*.*")] == ["mine"]


def test_show_picks_the_attack_of_the_maps(project, capsys):
    run(attacks='[{ name = "fgsm", eps = [0, 0.1] }]')
    assert main(["report", "out", "--show", "fgsm 0"]) == 0
    assert "<h3>shades, standard training, FGSM 0</h3>" in Path("out/report.html").read_text()
    assert main(["report", "out", "--show", "fgsm 0.12"]) == 1
    assert "did you mean 'fgsm 0.1'?" in capsys.readouterr().err


def test_the_tables_keep_missing_seeds_and_failed_checks_in_sight(project):
    run(seeds="[0, 1]", attacks='[{ name = "fgsm", eps = 0.1 }]')
    kan, _, _, mlp = (CellStore(Path("out"), c) for c in Findings(Path("out")).record.cells)
    fgsm = kan.cell.trials[1]
    write_tensors(kan.file(fgsm), kan.score(fgsm).tensors, {"odd": "a message"})
    mlp.file(fgsm).unlink()
    assert main(["report", "out"]) == 0
    *_, clean, attacked = Path("out/tables/overview.md").read_text().splitlines()
    assert "seeds" not in clean
    assert attacked.count("seeds") == 1 and attacked.endswith("(1 of 2 seeds) |")
    overview, pairs = (read_csv(f"out/tables/{name}.csv") for name in ("overview", "comparisons"))
    assert [row["seeds"] for row in overview] == ["2", "2", "2", "1"]
    assert ["odd" in row["warnings"] for row in overview] == [False, False, True, False]
    assert ["odd" in row["warnings"] for row in pairs] == [False, True]


@pytest.fixture
def panels(project, monkeypatch):
    """Run a study, and give its panels of accuracy against eps by title."""

    def panels(**keys):
        drawn = {}
        monkeypatch.setattr(curves, "_draw", lambda ps, *_: drawn.update({p.title: p for p in ps}))
        assert run(models='[{ name = "mlp", widths = [4] }]', **keys) == 0
        curves.against_budget(Findings(Path("out")))
        return drawn

    return panels


def test_a_line_joins_only_results_on_the_same_samples(panels):
    attacks = """[
        { name = "fgsm", eps = [0.01, 0.02], samples = 5 },
        { name = "fgsm", eps = [0.02, 0.03] },
    ]"""
    drawn = panels(attacks=attacks)
    assert {title: panel.lines[0].x.tolist() for title, panel in drawn.items()} == {
        "FGSM, n = 5": [0, 0.01, 0.02],
        "FGSM, n = 20": [0, 0.02, 0.03],
    }


def test_the_certified_band_is_on_the_samples_of_the_proof(panels):
    attacks = """[
        { name = "fgsm", eps = [0.05, 0.1, 0.15] },
        { name = "fgsm", eps = [0.05, 0.1, 0.15], samples = 3 },
        { name = "verify", eps = [0.05, 0.1, 0.15], samples = 7 },
    ]"""
    above, below = panels(attacks=attacks)["unfooled, and certified (dashed)"].lines
    _, *scores = (each.scores[0].tensors for each in Findings(Path("out")).series)
    expected = [s["correct_after"][scores[-1]["rows"]].double().mean().item() for s in scores[:3]]
    assert above.y[1:] == pytest.approx(expected)
    assert (above.y >= below.y).all() and above.y[-1] < above.y[0]


def test_twenty_models_have_a_colour_and_a_name_each():
    names = [f"_model {n}" for n in range(20)]  # a legend may drop names that start like this
    lines = [curves._Line(name, np.arange(9), np.ones(9)) for name in names]
    source = curves._draw([curves._Panel("", "epoch", lines)], "loss", names)
    svg = base64.b64decode(source.partition(",")[2]).decode()
    assert len(set(re.findall(r"stroke: (#\w+); stroke-width: 1.4", svg))) == 20
    assert all(f">{name}<" in svg for name in names)


def test_a_table_with_duplicates_and_the_suite(project):
    rows = [
        f"{n % 7},{n % 2 * 3 + n % 3},{'ab'[n % 2]},{'train' if n < 50 else 'test'}"
        for n in range(60)
    ]
    Path("t.csv").write_text("\n".join(["u,v,kind,split", *rows]))
    attacks = '[{ name = "fgsm", eps = 0.2 }, { name = "suite", eps = [0.9, 1], samples = 2 }]'
    assert run(datasets='[{ name = "t", path = "t.csv" }]', attacks=attacks) == 0
    assert main(["report", "out"]) == 0
    train, test = read_csv("out/tables/data.csv")
    assert (train["samples"], train["distinct"], test["copies"]) == ("50", "42", "10")
    page = Page("out/report.html")
    assert "10 of 10 test samples are also training samples" in page.text
    assert (len(page.images("webp")), len(page.images("png"))) == (2, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model": "=A1"}, "as a formula"), ({"key": "../elsewhere"}, "cells.0.key")],
)
def test_an_edited_record_is_checked(project, capsys, change, message):
    assert main(["report", "out"]) == 1
    assert "it has no run.json" in capsys.readouterr().err
    run(attacks="[]")
    record = json.loads(Path("out/run.json").read_text())
    record["cells"][0] |= change
    Path("out/run.json").write_text(json.dumps(record))
    assert main(["report", "out"]) == 1
    assert message in capsys.readouterr().err


@given(st.lists(st.integers(-4, 4), max_size=9))
def test_the_sign_flip_test_counts_every_flip(sums):
    totals = [abs(np.dot(signs, sums)) for signs in product((-1, 1), repeat=len(sums))]
    expected = np.mean(np.array(totals) >= abs(sum(sums)))
    assert statistics.sign_flip_test(np.array(sums)) == pytest.approx(expected)


def series(*by_seed, groups):
    trial = Trial(attack="none", eps=0, samples=None, settings="", key="k")
    keys = ("correct_before", "correct_after", "distance")
    scores = [Score(dict.fromkeys(keys, right) | {"groups": groups}, {}) for right in by_seed]
    return Series("d", "t", "m", "clean", trial, dict(enumerate(scores)))


@settings(max_examples=25)
@given(wins=st.integers(1, 400), losses=st.integers(0, 400), repeats=st.integers(2, 4))
def test_the_paired_test_is_mcnemars_and_repeats_add_no_certainty(wins, losses, repeats):
    ours = torch.tensor([True] * wins + [False] * losses + [True] * 5)
    theirs, groups = torch.cat([~ours[:-5], ours[-5:]]), torch.arange(len(ours))
    plain = statistics.difference(series(ours, groups=groups), series(theirs, groups=groups))
    assert plain.p_samples == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    assert plain.p_seeds is None
    copied = [series(r.repeat(repeats), groups=groups.repeat(repeats)) for r in (ours, theirs)]
    seeded = [series(*[r] * repeats, groups=groups) for r in (ours, theirs)]
    for gap in (statistics.difference(*copied), statistics.difference(*seeded)):
        assert gap.p_samples == pytest.approx(plain.p_samples)
        assert gap.estimate.samples == pytest.approx(plain.estimate.samples)


def test_the_interval_of_a_difference_covers_the_truth():
    groups = torch.arange(60)
    gaps = [
        statistics.difference(*(series(torch.rand(60) < p, groups=groups) for p in (0.97, 0.92)))
        for _ in range(400)
    ]
    assert np.mean([g.estimate.samples[0] <= 0.05 <= g.estimate.samples[1] for g in gaps]) > 0.93


def compare_seeds(lead_counts):
    """Return the difference of two models, one ahead on these numbers of samples out of 20."""
    groups = torch.arange(20)
    first = series(*(groups < 10 + count for count in lead_counts), groups=groups)
    second = series(*[groups < 10] * len(lead_counts), groups=groups)
    return statistics.difference(first, second)


@pytest.mark.parametrize(
    ("lead_counts", "p_value"), [([1, 1], 0.5), ([9, 10], 0.5), ([1, -2], 1), ([1] * 3, 0.25)]
)
def test_no_interval_over_two_seeds_or_equal_results(lead_counts, p_value):
    difference = compare_seeds(lead_counts)
    assert difference.estimate.seeds is None
    assert difference.p_seeds == pytest.approx(p_value)


@given(st.lists(st.integers(-3, 3), min_size=3, max_size=8).filter(lambda x: len(set(x)) > 1))
def test_interval_over_seeds_matches_scipy_and_p_value(lead_counts):
    difference = compare_seeds(lead_counts)
    expected = stats.ttest_1samp(np.array(lead_counts) / 20, 0).confidence_interval()
    low, high = difference.estimate.seeds
    assert (low, high) == pytest.approx(tuple(expected))
    assert (difference.p_seeds < 0.05) == (not low <= 0 <= high)


@pytest.mark.parametrize("metric", ["accuracy", "clean_accuracy", "sar", "sar_correct", "doc"])
@pytest.mark.parametrize("robust_count", [0, 7, 30])
def test_copies_do_not_narrow_interval_over_samples(metric, robust_count):
    indices = torch.arange(30)
    tensors = indices < max(20, robust_count), indices < robust_count, torch.rand(30)
    repeated = Outcome(*(tensor.repeat(4) for tensor in tensors))
    actual = compute_interval(repeated, indices.repeat(4), metric)
    assert actual == pytest.approx(Outcome(*tensors).interval(metric), abs=1e-6)


def test_interval_covers_true_accuracy_with_unequal_groups():
    groups = torch.arange(60).repeat_interleave(torch.tensor([1, 1, 2, 12] * 15))
    draws = [(torch.rand(60) < 0.8)[groups] for _ in range(300)]
    intervals = [compute_interval(Outcome(x, x, x.float()), groups, "accuracy") for x in draws]
    assert np.mean([low <= 0.8 <= high for low, high in intervals]) >= 0.94


def test_holm():
    assert statistics.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_both_sets_of_features_share_one_map():
    clean = np.random.default_rng(0).normal(size=(20, 5)) + 30 * (np.arange(20) % 2)[:, None]
    attacked = np.concatenate([clean[:1] + 30, clean[1:]])  # the first joins the other cluster
    starts, ends = embed(clean, attacked)
    assert np.array_equal(starts[1:], ends[1:])
    assert np.linalg.norm(starts - ends[0], axis=1).argmin() % 2 == 1
    assert np.isfinite(embed(np.zeros((5, 3)), np.zeros((5, 3)))).all()
