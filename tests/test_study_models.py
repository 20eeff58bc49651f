"""A user's model in a study: which edits retrain it, and that one seed gives one result."""

import os
import sys
from pathlib import Path
from textwrap import indent

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from studies import list_keys, read_csv, run, snapshot, write_data, write_study

import kanext
from kanext.study.scoring import Examiner
from kanext.training import Trainer

TEMPLATE = """
import importlib, json, random, runpy, sys
import numpy as np, safetensors.torch, torch
import kanext
{module}

class Net(torch.nn.Linear):
    def forward(self, x):
{forward}
        return super().forward(x.flatten(1))

def build(input_shape, num_classes):
    model = Net(16, num_classes)
{factory}
    return model
"""
MODELS = '["user_net:build"]'


@pytest.fixture(autouse=True)
def study_directory(tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    monkeypatch.chdir(tmp_path / "study")
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_data()
    write_study(models=MODELS)
    yield
    for name in ("outside_part", "installed_net", "installed_net.part", "installed_library"):
        sys.modules.pop(name, None)


def write_model(module="", factory="", forward="", path="user_net.py"):
    bodies = {"factory": indent(factory, " " * 4), "forward": indent(forward, " " * 8)}
    Path(path).write_text(TEMPLATE.format(module=module, **bodies))


def write_dependency(name, value):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(value)
    writers = {
        ".pt": lambda: torch.save(layer.state_dict(), path),
        ".npy": lambda: np.save(path, [value]),
        ".safetensors": lambda: save_file(layer.state_dict(), path),
        ".kanext": lambda: kanext.save(layer, path),
        ".json": lambda: path.write_text(str(value)),
        ".py": lambda: path.write_text(f"VALUE = {value}\n"),
    }
    writers[path.suffix]()


def get_cell_keys():
    return list(list_keys("study.toml")["cells"].values())


@pytest.mark.parametrize(
    ("section", "code", "dependency"),
    [
        ("module", "import part", "part.py"),
        ("factory", "from part import VALUE", "part.py"),
        ("factory", "from namespace import part", "namespace/part.py"),
        ("factory", "importlib.import_module('pa' + 'rt')", "part.py"),
        ("factory", "runpy.run_path('config.py')", "config.py"),
        ("forward", "importlib.import_module('part')", "part.py"),
        ("forward", "np.load('scale.npy')", "scale.npy"),
        ("forward", "if self.training: import namespace.part", "namespace/part.py"),
        ("module", "sys.path.append('../lib'); import outside_part", "../lib/outside_part.py"),
        ("module", "with open('config.json') as file: json.load(file)", "config.json"),
        ("factory", "torch.load('../weights.pt')", "../weights.pt"),
        ("factory", "np.load('mean.npy')", "mean.npy"),
        ("factory", "safetensors.torch.load_file('w.safetensors')", "w.safetensors"),
        ("factory", "kanext.load('w.kanext')", "w.kanext"),
    ],
)
def test_key_follows_content_of_dependency(section, code, dependency):
    write_model(**{section: code})
    keys = []
    for value in (1, 2, 1):
        write_dependency(dependency, value)
        keys += get_cell_keys()
    assert keys[0] == keys[2] != keys[1]


def test_key_covers_transitive_relative_import_that_only_training_reaches():
    write_model(forward="if self.training: import package.first")
    write_dependency("package/second.py", 1)
    Path("package/first.py").write_text("from .second import VALUE")
    expected = get_cell_keys()
    write_dependency("package/second.py", 2)
    assert get_cell_keys() != expected


def test_key_covers_installed_package_of_factory_but_no_other_library():
    directory = Path("../site-packages").resolve()
    sys.path.append(str(directory))
    write_dependency(directory / "installed_net/part.py", 1)
    write_dependency(directory / "installed_library.py", 1)
    imports = "from . import part; import installed_library"
    write_model(module=imports, path=directory / "installed_net/__init__.py")
    write_study(models='["installed_net:build"]')
    expected = get_cell_keys()
    write_dependency(directory / "installed_library.py", 2)
    assert get_cell_keys() == expected
    write_dependency(directory / "installed_net/part.py", 2)
    assert get_cell_keys() != expected


def test_key_ignores_unused_modules_logs_and_caches():
    write_model(
        module="if __name__ == '__main__': import plots",
        factory="with open('log', 'a') as file: file.write('built')\n"
        "with open('log') as log, open('.cache/index.json') as cache: pass",
    )
    keys = []
    for value in (1, 2):
        for name in ("plots.py", "unused.py", ".cache/index.json"):
            write_dependency(name, value)
        keys += get_cell_keys()
    assert keys[0] == keys[1]


def test_key_does_not_depend_on_other_models():
    write_dependency("namespace/part.py", 1)
    for path in ("user_net.py", "other_net.py"):
        write_model(factory="importlib.import_module('namespace.part')", path=path)
    (expected,) = get_cell_keys()
    write_study(models='["other_net:build", "user_net:build"]')
    assert get_cell_keys()[1] == expected


def test_edit_of_same_size_and_time_gives_results_of_fresh_directory(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write_model(forward="from part import VALUE\nx = x * VALUE")
    for value in (0, 9):
        write_dependency("part.py", value)
        os.utime("part.py", (0, 0))
        assert run(models=MODELS, attacks="[]") == 0
    write_model(forward="x = x * 9")
    assert run(models=MODELS, attacks="[]", out="expected") == 0
    assert set(snapshot("expected").values()) <= set(snapshot("out").values())


def test_data_file_that_changes_during_run_fails_later_cells(monkeypatch, capsys):
    write_dependency("mean.npy", 1)
    write_model(factory="np.load('mean.npy')")
    compute_scores = Examiner.scores
    monkeypatch.setattr(
        Examiner, "scores", lambda *args: write_dependency("mean.npy", 2) or compute_scores(*args)
    )
    assert run(models=MODELS, attacks="[]", seeds="[0, 1]") == 1
    assert "mean.npy changed after the run began" in capsys.readouterr().err
    assert [row["seed"] for row in read_csv()] == ["0"]


def test_trained_state_outside_state_dict_is_refused(capsys):
    write_model(
        factory="model.register_buffer('mean', torch.zeros(()), persistent=False)",
        forward="if self.training: self.mean = x.mean()\nx = x - self.mean",
    )
    assert run(models=MODELS) == 1
    assert "when the model is rebuilt from its state_dict" in capsys.readouterr().err
    assert read_csv() == []


def test_model_with_own_random_generator_is_accepted():
    write_model(factory="model.rng = random.Random(0)", forward="x = x + self.rng.random()")
    assert run(models=MODELS, attacks="[]") == 0


def test_seed_covers_numpy_and_python_generators():
    write_model(
        module="SCALE = np.random.rand()",
        factory="model.bias.data += np.random.rand() + random.random()",
        forward="if self.training: x = x * SCALE + np.random.rand() * random.random()",
    )
    assert run(models=MODELS) == 0
    np.random.seed(1)
    assert run(models=MODELS, out="second") == 0
    assert snapshot("out") == snapshot("second")
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_worker_uses_deterministic_kernels_and_restores_settings(monkeypatch):
    def get_settings():
        cudnn = torch.backends.cudnn
        return torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.benchmark

    observed, train, score = [], Trainer.epoch, Examiner.scores
    monkeypatch.setattr(Trainer, "epoch", lambda *a: observed.append(get_settings()) or train(*a))
    monkeypatch.setattr(Examiner, "scores", lambda *a: observed.append(get_settings()) or score(*a))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert run(models='["mlp"]', epochs="1", attacks="[]") == 0
    assert observed == [(True, True, False)] * 2
    assert get_settings() == (False, False, True)


def test_same_seed_gives_same_study_on_gpu(gpu):
    keys = {
        "models": '["kan", "kan_mixer", "convnet_mlp", "kanconv_kan"]',
        "datasets": '["digits"]',
        "trainings": '[{ name = "adversarial", steps = 2 }]',
        "augment": "true",
        "epochs": "1",
        "batch_size": "256",
        "lr": "0.001",
        "device": '"cuda:0"',
    }
    assert run(**keys) == run(out="second", **keys) == 0
    assert snapshot("out") == snapshot("second")
