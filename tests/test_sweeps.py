"""A study's folder: what is reused, what is redone, and what survives."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from studies import read_csv, run, snapshot, write_data, write_study

import kanext
from kanext import atomic, data, models
from kanext.attacks import FGSM
from kanext.cli import main
from kanext.study import launchers, loading, plan, worker
from kanext.study.scoring import Examiner
from kanext.training import Trainer

ROOT = Path(__file__).parents[1]
VERSION_1 = ROOT / "tests/formats/study-1"
NETS = """
import os, signal
from pathlib import Path
from torch import nn
from sizes import HIDDEN

class Net(nn.Sequential):
    def forward(self, x):
        if self.training and Path(f"raise-{self.tag}").exists():
            raise RuntimeError("out of luck")
        if self.training and Path(f"die-{self.tag}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)

def small(input_shape, num_classes, tag="a"):
    hidden = nn.Linear(16, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.Dropout(0.2)
    net = Net(nn.Flatten(), *hidden, nn.Linear(HIDDEN, num_classes))
    net.tag = tag
    return net

def narrow(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 1))

def text(input_shape, num_classes):
    return "a model"
"""
OWN = '["nets:small", { name = "nets:small", options = { tag = "b" } }, "mlp"]'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    write_data()
    Path("nets.py").write_text(NETS)
    Path("sizes.py").write_text("HIDDEN = 4")


@pytest.fixture
def work(monkeypatch):
    """The epochs and attacks that run, by name."""
    done, epoch, scores = [], Trainer.epoch, Examiner.scores
    monkeypatch.setattr(Trainer, "epoch", lambda *a: done.append("epoch") or epoch(*a))
    monkeypatch.setattr(Examiner, "scores", lambda e, s: done.append(s.name) or scores(e, s))
    return done


def test_a_second_run_does_nothing(work):
    run()
    first = snapshot("out")
    work.clear()
    assert run() == 0
    assert (work, snapshot("out")) == ([], first)
    assert not Path("out/previous").exists()


def test_new_attacks_budgets_and_names_retrain_nothing(work):
    run()
    earlier = read_csv()
    work.clear()
    keys = {
        "attacks": '[{ name = "bim", eps = 0.1 }, { name = "fgsm", eps = [0.3, 0.1] }]',
        "models": '[{ name = "mlp", widths = [4], label = "renamed" }]',
        "datasets": '[{ name = "moved", path = "moved.npz" }]',
    }
    os.rename("shades.npz", "moved.npz")
    assert run(**keys) == 0
    assert work == ["bim", "fgsm"]
    assert read_csv("out/previous/1/results.csv") == earlier
    run(out="fresh", **keys)
    assert read_csv() == read_csv("fresh/results.csv")


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": "2"},
        {"lr": "0.01"},
        {"batch_size": "8"},
        {"seeds": "[1]"},
        {"augment": "true"},
        {"trainings": '["smoothing"]'},
        {"models": '[{ name = "kan", widths = [2], label = "kan" }]'},
        {"datasets": '[{ name = "shades", path = "shades.npz", epochs = 1 }]'},
        {"datasets": '[{ name = "shades", path = "shades.npz", validation = 0.2 }]'},
        {"attacks": '[{ name = "pgd", eps = 0.2, samples = 9, steps = 1 }]'},
        {"attacks": '[{ name = "pgd", eps = 0.2, samples = 8 }]'},
    ],
    ids=str,
)
def test_a_changed_setting_gives_what_a_fresh_folder_does(change):
    run()
    earlier = read_csv()
    assert run(**change) == run(out="fresh", **change) == 0
    assert snapshot("fresh").items() <= snapshot("out").items()
    assert read_csv() != earlier


def test_votes_change_the_scores_and_not_the_weights(work):
    run(trainings='[{ name = "smoothing", votes = 20 }]')
    work.clear()
    run(trainings='[{ name = "smoothing", votes = 30 }]')
    assert work == ["none", "fgsm", "pgd"] * 2


def test_one_changed_pixel_retrains(work):
    run()
    work.clear()
    write_data(first_pixel=1)
    run()
    assert work.count("epoch") == 6


def test_weights_load_and_samples_add_up():
    run()
    test = data.load_npz([Path("shades.npz")]).test
    x, y = test.batch(torch.arange(20), torch.device("cpu"))
    cell = json.loads(Path("out/run.json").read_text())["cells"][0]
    folder = Path("out/cells", cell["key"])
    model = kanext.load(folder / "model.safetensors")
    attacked = FGSM(0.1)(model, x, y)
    score = load_file(folder / "scores" / f"{cell['trials'][1]['key']}.safetensors")
    assert torch.equal(score["correct_after"], model(attacked).argmax(1) == y)
    assert torch.equal(score["changes"], (attacked - x).half())
    assert torch.equal(score["features"], model.features(attacked).half())
    assert float(read_csv()[1]["accuracy"]) == score["correct_after"].sum().item() / 20


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(gaps=st.lists(st.integers(0, 9), min_size=1, max_size=3))
def test_a_run_stopped_at_any_write_ends_like_an_unbroken_one(monkeypatch, gaps):
    keys = {
        "models": '["nets:small", { name = "kan", widths = [3] }]',
        "trainings": '[{ name = "adversarial", steps = 2 }]',
        "augment": "true",
    }
    run(out="unbroken", **keys)
    shutil.rmtree("out", ignore_errors=True)
    for gap in gaps:
        left, replace = iter(range(gap, -1, -1)), Path.replace

        def stop(source, target, left=left, replace=replace):
            if next(left) == 0:
                raise KeyboardInterrupt
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(worker, "CHECKPOINT_SECONDS", 0)
            patch.setattr(Path, "replace", stop)
            run(**keys)
    assert run(**keys) == 0
    assert snapshot("out") == snapshot("unbroken")
    assert not Path("out/previous").exists()


def test_training_goes_on_from_a_checkpoint(monkeypatch, work):
    with monkeypatch.context() as patch:
        patch.setattr(worker, "CHECKPOINT_SECONDS", 0)
        patch.setattr(
            worker.Worker, "_save", lambda *_: signal.default_int_handler(signal.SIGINT, None)
        )
        assert run(models='["nets:small"]') == 130
    work.clear()
    run(models='["nets:small"]')
    assert work.count("epoch") == 1


def test_kill_9_and_a_second_run_on_the_same_folder(capsys):
    keys = {"seeds": str(list(range(8))), "epochs": "10"}
    write_study(**keys)
    command = [sys.executable, "-m", "kanext", "run", "study.toml", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not list(Path("out").glob("cells/*/scores/fgsm*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            assert run(**keys) == 1
            assert "another run is using out" in capsys.readouterr().err
        finally:
            process.kill()
    assert len(read_csv()) < 48
    assert run(**keys) == run(out="unbroken", **keys) == 0
    assert snapshot("out") == snapshot("unbroken")
    assert not list(Path("out").rglob("*.partial"))


def test_a_failed_cell_is_named_and_the_rest_go_on(capsys, work):
    Path("raise-a").touch()
    assert run(models=OWN) == 1
    assert {row["model"] for row in read_csv()} == {"nets:small tag=b", "mlp"}
    message = capsys.readouterr().err
    assert "1 of 3 cells failed" in message
    assert "seed 0: training failed: RuntimeError: out of luck (out/cells/nets-small-" in message
    assert "Traceback" in next(Path("out").rglob("error.txt")).read_text()
    assert main(["report", "out"]) == 0
    assert "out of luck" in Path("out/report.html").read_text()

    Path("raise-a").unlink()
    work.clear()
    assert run(models=OWN) == 0
    assert (work.count("epoch"), len(read_csv())) == (3, 9)
    assert not list(Path("out").rglob("error.txt"))


def test_a_failed_attack_leaves_the_others(monkeypatch):
    monkeypatch.setattr(FGSM, "_search", lambda *_: 1 / 0)
    assert run() == 1
    assert [row["attack"] for row in read_csv()] == ["none", "pgd"] * 2


def test_edited_code_retrains_only_its_own_model(work):
    Path("other.py").write_text(NETS.replace("from sizes import HIDDEN", "HIDDEN = 3"))
    run(models='["nets:small", "mlp"]')
    work.clear()
    run(models='["other:small", "nets:small", "mlp"]')
    assert work.count("epoch") == 3
    Path("sizes.py").write_text("HIDDEN = 12")
    run(models='["other:small", "nets:small", "mlp"]')
    assert work.count("epoch") == 6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ('"nest:small"', "No module named 'nest'"),
        ('"nets:smal"', "has no attribute 'smal'"),
        ('"nets:text"', "it returned str, not a torch.nn.Module"),
        ('"nets:narrow"', "expected logits of the shape (2, 2)"),
        ('{ name = "nets:small", options = { size = 1 } }', "unexpected keyword argument 'size'"),
    ],
)
def test_an_unusable_own_model_stops_the_run_at_once(capsys, model, message):
    assert run(models=f'["mlp", {model}]') == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_users_files_are_set_aside_and_never_overwritten():
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    Path("out/run.json").write_text("[]")
    run()
    assert Path("out/previous/1/results.csv").read_text() == "mine"
    with open("out/results.csv", "a") as file:
        file.write("a note\n")
    run()
    assert Path("out/previous/2/results.csv").read_text().endswith("a note\n")


def test_a_damaged_file_is_named_and_deleted_weights_take_their_scores_along(capsys, work):
    run()
    first = snapshot("out")
    (score,) = Path("out").glob("cells/kan-*/scores/fgsm*")
    score.write_bytes(score.read_bytes()[:-9])
    assert run() == 1
    assert f"{score} is damaged" in capsys.readouterr().err
    score.unlink()
    (score.parents[1] / "model.safetensors").unlink()
    work.clear()
    assert run() == 0
    assert work == ["epoch"] * 3 + ["none", "fgsm", "pgd"]
    assert snapshot("out") == first


@pytest.mark.parametrize("has_checksum", [True, False])
def test_zeroed_score_payload_is_never_reported(capsys, has_checksum):
    shutil.copytree(VERSION_1, "out")
    command = ["run", "out/study.toml", "--data", ".", "--out", "out"]
    if has_checksum:
        shutil.rmtree("out/cells")
    assert main(command) == 0
    expected = read_csv()
    (path,) = Path("out").glob("cells/kan-*/scores/none*")
    content = path.read_bytes()
    header_size = 8 + int.from_bytes(content[:8], "little")
    assert (b"crc32" in content[:header_size]) == has_checksum
    # With a checksum, the last booleans are enough; they leave the file plausible.
    kept_size = len(content) - 60 if has_checksum else header_size
    path.write_bytes(content[:kept_size].ljust(len(content), b"\0"))
    assert main(command) == main(["report", "out"]) == 1
    assert capsys.readouterr().err.count(f"{path} is damaged") == 2
    assert read_csv() == expected


@pytest.mark.parametrize("model", ['["mlp"]', '["nets:small"]'])
def test_corrupt_weights_are_never_attacked(capsys, model):
    assert run(models=model, attacks="[]") == 0
    (path,) = Path("out").glob("cells/*/model.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    assert run(models=model) == 1
    assert f"{path} is damaged" in capsys.readouterr().err
    assert [row["attack"] for row in read_csv()] == ["none"]


@pytest.mark.parametrize("blocking_file", ["out", "out/cells"])
def test_unwritable_output_fails_before_training(capsys, work, blocking_file):
    Path(blocking_file).parent.mkdir(exist_ok=True)
    Path(blocking_file).touch()
    assert run() == 1
    assert "cannot write to the output directory" in capsys.readouterr().err
    assert work == []


def test_private_outputs_stay_private_when_study_changes():
    names = ["results.csv", "run.json", "report.html"]
    assert run(attacks="[]") == main(["report", "out"]) == 0
    for name in names:
        os.chmod(f"out/{name}", 0o600)
    assert run(attacks="[]", epochs="1") == main(["report", "out"]) == 0
    paths = [path for name in names for path in Path("out").rglob(name)]
    assert [p.stat().st_mode & 0o777 for p in paths if p.parent.name != "tables"] == [0o600] * 6


def test_a_failed_write_leaves_the_old_file():
    atomic.write(Path("file"), b"old")
    with pytest.raises(ZeroDivisionError), atomic.replacing(Path("file")) as unfinished:
        unfinished.write_bytes(bytes(1))
        raise ZeroDivisionError
    assert [path.read_bytes() for path in Path().glob("file*")] == [b"old"]


def test_a_dry_run_lists_what_is_left_and_writes_nothing(capsys):
    assert run("--dry-run") == 0
    assert (
        "kan on shades, standard training, seed 0: train, score 3 of 3" in capsys.readouterr().out
    )
    assert not Path("out").exists()
    run()
    before = snapshot("out")
    run("--dry-run", seeds="[0, 1]", attacks='[{ name = "fgsm", eps = [0.1, 0.2] }]')
    assert "4 cells: 2 to train, 8 rows to score" in capsys.readouterr().out
    assert snapshot("out") == before


@pytest.mark.parametrize("preset", ["paper", "paper-budget"])
def test_the_papers_presets_have_72_cells_and_say_where_the_data_is(preset, capsys):
    assert main(["run", preset, "--dry-run"]) == 1
    out, err = capsys.readouterr()
    assert "72 cells: 72 to train" in out
    assert all(source.page in err for source in data.SOURCES.values())
    study, _ = loading.load(preset)
    assert [model.name for model in study.models] == list(models.NAMES)
    assert [attack.name for attack in study.attacks[:4]] == ["fgsm", "bim", "pgd", "cw"]
    assert {tuple(attack.eps) for attack in study.attacks[:3]} == {(0.005, 0.05, 0.5)}


def test_format_1_stays_readable_and_its_cells_stay_valid(work):
    shutil.copytree(VERSION_1, "out")
    stored = read_csv()
    assert main(["report", "out"]) == 0
    assert [r["accuracy"] for r in read_csv("out/tables/results.csv") if r["model"] == "kan"] == [
        r["accuracy"] for r in stored if r["model"] == "kan"
    ]
    text = (VERSION_1 / "study.toml").read_text()
    Path("more.toml").write_text(text.replace("eps = 0.1 }", "eps = [0.1, 0.4] }"))
    assert main(["run", "more.toml", "--out", "out"]) == 0
    assert work == ["fgsm", "fgsm"]
    keys = ("model", "attack", "eps", "n", "accuracy", "sar")
    assert [[r[k] for k in keys] for r in read_csv() if r["eps"] != "0.4"] == [
        [r[k] for k in keys] for r in stored
    ]


def test_a_later_format_is_left_alone(capsys):
    Path("out").mkdir()
    Path("out/run.json").write_text('{"format_version": 2}')
    assert run() == main(["report", "out"]) == 1
    assert capsys.readouterr().err.count("has format version 2, not 1; upgrade kanext") == 2
    assert Path("out/run.json").read_text() == '{"format_version": 2}'


def test_one_process_for_each_device_and_a_crash_in_one(monkeypatch, capsys):
    keys = {"models": OWN}
    run(out="here", **keys)
    monkeypatch.setattr(plan, "devices", lambda name: [torch.device("cpu")] * 2)
    Path("die-a").touch()
    assert run(**keys) == 1
    assert "its process ended with the status -9" in capsys.readouterr().err
    assert read_csv() == read_csv("here/results.csv")[3:]
    assert len(list(Path("out").glob("cells/*/log.txt"))) == 3


def test_every_usable_gpu_gets_a_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(plan.ops, "cuda_problem", lambda index: "too old" * (index == 1))
    assert list(map(str, plan.devices("auto"))) == ["cuda:0", "cuda:2"]
    assert list(map(str, plan.devices("cuda:2"))) == ["cuda:2"]
    with pytest.raises(plan.UserError, match="too old"):
        plan.devices("cuda")


def test_jobs_through_submitit_give_the_same_files():
    keys = {"models": '["nets:small", "mlp"]', "slurm": '{ cluster = "local" }'}
    assert run(out="here", **keys) == run("--slurm", **keys) == 0
    assert snapshot("out") == snapshot("here")
    assert len(list(Path("out").glob("cells/*/log.txt"))) == 2


def test_a_job_waits_for_its_cell_and_refuses_data_that_changed():
    write_study()
    study, home = loading.load("study.toml")
    ready = plan.prepare(study, plan.Places(home, home))
    job = launchers.Job(study, ready.places, ready.tasks[0], Path("out"), {})
    store = launchers.CellStore(Path("out"), ready.tasks[0].cell)
    with store.claim(), pytest.raises(TimeoutError):
        FileLock(store.path / ".lock", blocking=False).acquire()
    write_data(first_pixel=1)
    job()
    assert "changed after the run began" in store.failure()
    assert len(store.missing()) == 3
