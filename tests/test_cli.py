"""`kanext run`, as a user meets it."""

import csv
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from kanext import models
from kanext.attacks import CW, FGSM, PGD
from kanext.cli import main
from kanext.defences import TRADES, AdversarialTraining, Augment, NoiseTraining
from kanext.training import Trainer

ROOT = Path(__file__).parents[1]
STUDY = """
models = ["kan", "mlp"]
datasets = [{ name = 'my [b]signs, "é"', path = "signs.npz" }]
epochs = 2
device = "cpu"
attacks = [
    { name = "fgsm", eps = [0, "8/255"] },
    { name = "pgd", eps = 0.5, steps = 2, samples = 10 },
    { name = "cw", samples = 4, steps = 10, rounds = 2 },
]
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A study of dark and bright images, in a folder below the working directory."""
    monkeypatch.chdir(tmp_path)
    folder = Path("project")
    folder.mkdir()
    y = np.arange(200) // 100
    x = np.random.default_rng(0).integers(0, 190, (200, 4, 4, 3)) + 60 * y[:, None, None, None]
    np.savez(folder / "signs.npz", x_train=x[1::2], y_train=y[1::2], x_test=x[::4], y_test=y[::4])
    (folder / "study.toml").write_text(STUDY, encoding="utf-8")
    return folder / "study.toml"


def run(study, *options):
    return main(["run", str(study), "--out", "out", *options])


def edit(study, old, new):
    study.write_text(STUDY.replace(old, new), encoding="utf-8")


def results(folder="out"):
    with open(f"{folder}/results.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_study_from_end_to_end(study, capsys):
    random_state = torch.get_rng_state()
    assert run(study) == 0
    assert torch.equal(torch.get_rng_state(), random_state)

    rows = results()
    assert ",".join(rows[0]).startswith("dataset,model,training,seed,attack,eps,n,accuracy,sar,doc")
    assert {row["dataset"] for row in rows} == {'my [b]signs, "é"'}
    trials = [("none", "0.0", "50"), ("fgsm", "0.0", "50"), ("fgsm", str(8 / 255), "50")]
    trials += [("pgd", "0.5", "10"), ("cw", "", "4")]
    assert [(r["model"], r["attack"], r["eps"], r["n"]) for r in rows] == [
        (model, *trial) for model in ("kan", "mlp") for trial in trials
    ]
    for clean, unmoved, weak, strong, _ in (rows[:5], rows[5:]):
        assert float(clean["accuracy"]) > 0.9
        assert (unmoved["accuracy"], unmoved["doc"]) == (clean["accuracy"], "0.0")
        assert 0 < float(weak["doc"]) <= 8 / 255 * 48**0.5
        assert (strong["accuracy"], strong["sar_correct"]) == ("0.0", "1.0")

    record = json.loads(Path("out/run.json").read_text())
    assert record["format_version"] == 1
    assert record["study"]["seeds"] == [0]
    assert record["study"]["attacks"][0]["eps"] == [0, 8 / 255]
    assert record["datasets"]['my [b]signs, "é"']["files"] == [
        str(Path("project/signs.npz").resolve())
    ]

    out, err = capsys.readouterr()
    assert 'my [b]signs, "é"' in out
    assert 'my [b]signs, "é"' in err
    assert f"{100 * float(rows[0]['accuracy']):.2f}" in out
    assert err.count("epoch 2/2") == 2


@pytest.fixture
def trainers(monkeypatch):
    """Every Trainer that runs an epoch."""
    seen, epoch = [], Trainer.epoch
    monkeypatch.setattr(Trainer, "epoch", lambda self, *a: seen.append(self) or epoch(self, *a))
    return seen


def test_all_eight_models_train_with_the_papers_settings(study, trainers):
    study.write_text(f"models = {list(models.NAMES)}\ndatasets = 'digits'\nepochs = 1")
    assert run(study) == 0
    assert [row["model"] for row in results()] == list(models.NAMES)
    settings = [(t.batch_size, t.optimizer.defaults["weight_decay"]) for t in trainers]
    assert settings == [(64, 1e-4)] * 4 + [(512, 0)] * 4


def test_model_options_and_training_overrides(study, trainers):
    study.write_text("""
        models = [
            { name = "kanconv_mlp", label = "small", widths = [2, 1, 3], batch_norm = true },
            { name = "kan", widths = [5, 4], basis = "rbf" },
            { name = "mlp", match = 3010 },
        ]
        datasets = "digits"
        epochs = 1
        batch_size = 358  # leaves one of the 1,433 images over, which batch norm would refuse
        lr = 0.01
    """)
    assert run(study) == 0
    titles = ["small", "kan widths=[5,4] basis=rbf", "mlp match=3010"]
    assert [row["model"] for row in results()] == titles
    assert {(t.batch_size, t.optimizer.defaults["lr"]) for t in trainers} == {(358, 0.01)}
    small, kan, mlp = (trainer.model for trainer in trainers)
    assert (small.head.in_features, kan.head.in_features, kan.head.basis) == (3, 4, "rbf")
    assert models.count_parameters(mlp) == pytest.approx(3010, rel=0.02)


def test_every_defence_and_attack_in_one_study(study, trainers, capsys):
    study.write_text("""
        models = [{ name = "mlp", label = "mlp", widths = [16] }]
        datasets = "digits"
        trainings = [
            "standard",
            { name = "adversarial", attack = "fgsm", eps = 0.1 },
            { name = "adversarial", eps = 0.1 },
            { name = "trades", steps = 2, beta = 3 },
            { name = "smoothing", sigma = 0.2, votes = 50 },
        ]
        augment = { rotation = 5 }
        epochs = 1
        lr = 0.03
        attacks = [
            { name = "apgd", eps = 1.5, norm = "l2", steps = 10, samples = 20 },
            { name = "square", eps = 0.3, queries = 20, samples = 20 },
            { name = "certify", eps = [0, 0.2, 9], draws = 200, samples = 20 },
        ]
    """)
    assert run(study) == 0
    assert [trainer.defence for trainer in trainers] == [
        None,
        AdversarialTraining(FGSM(0.1)),
        AdversarialTraining(PGD(0.1, steps=7)),
        TRADES(steps=2, beta=3),
        NoiseTraining(0.2),
    ]
    assert {trainer.augment for trainer in trainers} == {Augment(rotation=5)}
    rows = results()
    names = ["standard", "adversarial attack=fgsm", "adversarial attack=pgd", "trades", "smoothing"]
    assert [row["training"] for row in rows if row["attack"] == "none"] == names
    for row in rows:
        assert float(row["accuracy_low"]) <= float(row["accuracy"]) <= float(row["accuracy_high"])
        if row["attack"] in ("apgd", "square"):
            assert float(row["accuracy"]) < float(row["clean_accuracy"])
    certified = [(r["training"], float(r["accuracy"])) for r in rows if r["attack"] == "certify"]
    assert certified[0] > certified[1] > certified[2] == ("smoothing", 0)
    assert "CERTIFY" in capsys.readouterr().out


def test_the_suite_and_failed_checks_reach_the_results(study, capsys):
    edit(study, '"fgsm", eps = [0, "8/255"]', '"suite", eps = [0.5, "1/255"], samples = 10')
    assert run(study) == 0
    _, large, small, _, cw = results()[5:]
    assert (large["attack"], large["accuracy"], large["warnings"]) == ("suite", "0.0", "")
    assert float(small["accuracy"]) > 0.5
    assert cw["warnings"] == "unbounded"
    out, err = capsys.readouterr()
    assert "CW (!)" in out
    assert "warning: An attack with no budget failed" in err


def test_a_cell_does_not_depend_on_those_before_it(study):
    run(study)
    first = results()
    edit(study, 'models = ["kan", "mlp"]', 'models = ["mlp"]\nseeds = [1, 0]')
    run(study, "--out", "other")
    assert results("other")[5:] == first[5:]
    assert [r["doc"] for r in results("other")[:5]] != [r["doc"] for r in first[5:]]


def test_every_model_meets_the_same_random_samples(study, monkeypatch):
    seen = []
    monkeypatch.setattr(CW, "_perturb", lambda _, task: seen.append(task.x.clone()) or task.x)
    edit(study, "samples = 4", "samples = 20")
    run(study)
    assert torch.equal(*seen)
    assert 0 < (seen[0].mean(1) > 0.49).sum() < 20  # the file's first 25 are all dark


def test_finished_rows_are_on_disk_before_an_interrupt(study, monkeypatch, capsys):
    on_disk = []

    def interrupt(*_):
        on_disk.extend(results())
        raise KeyboardInterrupt

    monkeypatch.setattr(CW, "_perturb", interrupt)
    assert run(study) == 130
    assert [row["attack"] for row in on_disk] == ["none", "fgsm", "fgsm", "pgd"]
    assert results() == on_disk
    assert "PGD" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rounds", "round", "attacks[2]: unknown key 'round'; did you mean 'rounds'?"),
        ('"mlp"', '{ name = "mlp", depth = 3 }', "'mlp' takes no 'depth'"),
        ('"kan"', '{ name = "kan", basis = "rfb" }', "'rfb'"),
        ('"kan"', '{ name = "kan_mixer", patch_size = 3 }', "model 'kan_mixer patch_size=3' on"),
        ('"kan"', '"kanconv_kan"', "need sizes of 8 or more, not (4, 4)"),
        ('"mlp"', '{ name = "mlp", widths = [1000000, 1000000] }', "parameters; the limit is"),
        ('"cpu"', '"cuda:99"', "asks for the device 'cuda:99'"),
        ("signs.npz", "other.npz", "Relative paths start at the study file's folder"),
        ("signs.npz", "project/signs.npz", "pass `--data .`"),
        ("signs.npz", "~no-such-user/signs.npz", "no file matches"),
        ("signs.npz", ".", "That is a folder of .npz files"),
        ('.npz" }', '.npz" }, { name = "b", path = "study.toml" }', "data set 'b': "),
    ],
)
def test_a_mistake_stops_the_run_before_it_touches_anything(study, capsys, old, new, message):
    edit(study, old, new)
    assert run(study) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_data_summary_and_warnings_come_before_training(study, capsys):
    edit(study, "steps = 2", "steps = 2, step_size = 0.1")
    assert run(study) == 0
    before, after = capsys.readouterr().err.split("[1/2]")
    assert "4x4x3 uint8; train 100 in 2 classes, pixels 0 to 249; test 50" in before
    assert "kanext: warning: 2 steps of 0.1 reach only 0.2 of eps = 0.5" in before
    assert "reach only" not in after
    assert "reach only" in json.loads(Path("out/run.json").read_text())["warnings"][0]


def test_data_moves_the_start_of_relative_paths(study):
    edit(study, '"kan", ', "")
    Path("project/signs.npz").rename("signs.npz")
    assert run(study) == 1
    assert run(study, "--data", ".") == 0


def test_a_mistyped_preset_and_an_unusable_folder(study, capsys):
    assert run("dmeo") == 1
    assert "did you mean 'demo'?" in capsys.readouterr().err
    Path("out").write_text("mine")
    assert run(study) == 1
    assert "'out'" in capsys.readouterr().err
    assert Path("out").read_text() == "mine"


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kanext", "run", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--out DIR" in done.stdout
    assert " torch\n" not in done.stderr


def test_the_attack_example(capsys):
    runpy.run_path(str(ROOT / "examples/attack_a_model.py"))
    assert "CW     accuracy   0%" in capsys.readouterr().out
