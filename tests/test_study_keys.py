"""Cell and score keys are a stored format: a finished study must recompute nothing."""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from pydantic import create_model
from studies import list_keys, snapshot, write_data

from kanext.cli import main
from kanext.study import cells
from kanext.study.attack_specs import ATTACKS
from kanext.study.loading import load
from kanext.study.training_specs import TRAININGS

FIXTURE_DIRECTORY = Path(__file__).parent / "formats/study-1-all-specs"


@pytest.fixture(autouse=True)
def study_directory(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_data()


def test_finished_study_with_every_spec_recomputes_nothing(capsys):
    study = json.loads(Path("run.json").read_text())["study"]
    assert [training["name"] for training in study["trainings"]] == list(TRAININGS)
    assert [attack["name"] for attack in study["attacks"]] == list(ATTACKS)
    assert main(["run", "study.toml", "--out", "."]) == 0
    assert "5 of 5 cells are done already" in capsys.readouterr().err
    actual, expected = snapshot("."), snapshot(FIXTURE_DIRECTORY)
    # The last digits of its intervals depend on SciPy's version.
    del actual[Path("results.csv")], expected[Path("results.csv")]
    assert actual == expected
    assert main(["report", "."]) == 0


def test_keys_of_non_default_options_match_format_1():
    assert list_keys("options.toml") == json.loads(Path("options.json").read_text())


@pytest.mark.parametrize("table", ["models", "trainings", "attacks", "augment"])
def test_new_field_changes_keys_only_when_not_at_its_default(table):
    study, _ = load("options.toml")

    def compute_keys(specs):
        changed_study = study.model_copy(update={table: specs})
        tasks = cells.tasks(changed_study, defaultdict(str), defaultdict(str))
        return [(task.cell.key, task.cell.trials) for task in tasks]

    def add_field(spec, value):
        cls = create_model("Extended", __base__=type(spec), new_field=(int, 3))
        return cls.model_construct(**dict(spec), new_field=value)

    is_list = table != "augment"
    for spec in getattr(study, table) if is_list else [study.augment]:
        if not getattr(spec, "is_own", False):  # a user's model has all arguments in `options`
            variants = spec, add_field(spec, 3), add_field(spec, 4)
            original, default, changed = (compute_keys([v] if is_list else v) for v in variants)
            assert original == default != changed
