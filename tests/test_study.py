"""Study files, the metrics and the table."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kanext import evaluate
from kanext.attacks import BIM, CW, FGSM, PGD
from kanext.data import Split
from kanext.errors import UserError
from kanext.metrics import Outcome
from kanext.study.attack_specs import FGSMSpec
from kanext.study.loading import load
from kanext.study.results import Row
from kanext.study.table import print_tables, trial_labels


def read(folder, **keys):
    keys = {"models": '["mlp"]', "datasets": '["digits"]'} | keys
    file = folder / "study.toml"
    file.write_text("".join(f"{key} = {value}\n" for key, value in keys.items() if value))
    return load(str(file))[0]


def test_a_file_becomes_attacks(tmp_path):
    study = read(
        tmp_path,
        attacks="""[
            { name = "fgsm", eps = [0, 0.005, "8/255"] },
            { name = "bim", eps = 1 },
            { name = "pgd", eps = "2 / 255", steps = 7, step_size = "1/255" },
            { name = "cw", samples = 200, kappa = 2 },
        ]""",
    )
    assert [attack for spec in study.attacks for _, attack in spec.build()] == [
        FGSM(0),
        FGSM(0.005),
        FGSM(8 / 255),
        BIM(1),
        PGD(2 / 255, steps=7, step_size=1 / 255),
        CW(kappa=2),
    ]


@pytest.mark.parametrize("source", ["demo", Path(__file__).parents[1] / "examples/gtsrb.toml"])
def test_the_shipped_studies_compare_both_models_under_all_attacks(source):
    study, _ = load(str(source))
    assert [model.title for model in study.models] == ["kan", "mlp"]
    assert [spec.name for spec in study.attacks] == ["fgsm", "bim", "pgd", "cw"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("epoch", "3", "unknown key 'epoch'; did you mean 'epochs'?"),
        ("colour", "3", "unknown key 'colour'; choose from models, datasets"),
        ("epochs", "0", "epochs: should be greater than 0, got 0"),
        ("epochs", "true", "epochs: should be a valid integer, got True"),
        ("epochs", "= 3", "is not valid TOML"),
        ("models", None, "the key 'models' is missing"),
        ("models", "[]", "models: the list is empty"),
        ("models", '["mlp", "KAN"]', "models[1]: unknown model 'KAN'; did you mean 'kan'?"),
        ("models", '["mlp", { name = "mlp" }]', "models: 'mlp' occurs twice"),
        ("models", '["mlp", { name = "kan", label = "mlp" }]', "models: 'mlp' occurs twice"),
        ("models", '[{ name = "kan", label = "=A1" }]', "as a formula"),
        ("models", '[{ name = "kan", width = [3] }]', "key 'width'; did you mean 'widths'?"),
        ("models", '[{ name = "kan", widths = [0] }]', "models[0].widths[0]: should be greater"),
        ("models", '[{ name = "mlp", match = "kna" }]', "match: expected a model's name or a"),
        ("models", '[{ name = "mlp_mixer", patch_size = 0 }]', "patch_size: expected a size"),
        ("batch_size", "0", "batch_size: should be greater than 0"),
        ("lr", "0", "lr: should be greater than 0"),
        ("seeds", "[1, 1]", "seeds: 1 occurs twice"),
        ("seeds", "3", "seeds: write a list: [3] is that one seed"),
        ("attacks", '[{ name = "pgd", eps = [0.1, 8/255] }]', 'needs quotes: "8/255"'),
        ("seeds", "[-1]", "seeds[0]: should be greater than or equal to 0"),
        ("trainings", '["trade"]', "unknown training 'trade'; did you mean 'trades'?"),
        ("trainings", '["trades", "trades"]', "'trades' occurs twice"),
        ("trainings", '[{ name = "trades", sigma = 1 }]', "this training takes no 'sigma'"),
        ("trainings", '[{ name = "trades", eps = 8 }]', "trainings[0].eps: pixels span 0 to 1"),
        ("trainings", '[{ name = "trades", norm = "l2" }]', "needs an eps"),
        ("trainings", '[{ name = "adversarial", attack = "fgsm", steps = 3 }]', "one step"),
        ("augment", "{ flips = true }", "unknown key 'flips'; did you mean 'flip'?"),
        ("augment", "1", "expected true, false or a table"),
        ("attacks", '[{ name = "certify", eps = 0.1 }]', 'needs "smoothing"'),
        ("device", '"gpu"', "unknown device 'gpu'"),
        ("datasets", '["gtrsb"]', "needs a path (unknown data set 'gtrsb'; did you mean 'gtsrb'?"),
        ("datasets", '[{ name = "digits", validation = 20 }]', "less than or equal to 0.5"),
        ("models", '["nets.py:small"]', 'is no "module:function"'),
        ("models", '[{ name = "nets:small", depth = 2 }]', "options = { depth = ... }"),
        ("models", '[{ name = "mlp", options = { a = 1 } }]', "only your own models take options"),
        ("models", '[{ name = "a:b", options = { c = ";=1" } }]', "as a formula"),
        ("models", '[{ name = "kan", against = "mpl" }, "mlp"]', "did you mean 'mlp'?"),
        ("slurm", '{ partiton = "gpu" }', "unknown key 'partiton'; did you mean 'partition'?"),
        ("slurm", r'{ partition = "gpu\necho" }', "slurm.partition: String should match"),
        ("slurm", "true", "expected a table"),
        ("datasets", "[3]", "datasets[0]: expected a table with a name"),
        ("datasets", '[{ name = "a", pth = "a" }]', "unknown key 'pth'; did you mean 'path'?"),
        ("datasets", '["digits", { name = "digits", path = "a" }]', "'digits' occurs twice"),
        ("datasets", '[{ name = "=1+1", path = "a" }]', "as a formula"),
        ("datasets", '[{ name = " @a", path = "a" }]', "as a formula"),
        ("datasets", '[{ name = "a;-1", path = "a" }]', "as a formula"),
        ("datasets", r'[{ name = "a\u001b[2J", path = "a" }]', "control character"),
        ("attacks", '["fgsm"]', "attacks[0]: expected a table with a name"),
        ("attacks", "[{ eps = 0.1 }]", "attacks[0]: expected a table with a name"),
        ("attacks", '[{ name = "fsgm" }]', "unknown attack 'fsgm'; did you mean 'fgsm'?"),
        ("attacks", '[{ name = "pgd" }]', "attacks[0]: the key 'eps' is missing"),
        ("attacks", '[{ name = "pgd", eps = 8 }]', "attacks[0].eps[0]: pixels span 0 to 1, so 8"),
        ("attacks", '[{ name = "pgd", eps = nan }]', "finite"),
        ("attacks", '[{ name = "pgd", eps = "-1/255" }]', "greater than or equal to 0"),
        ("attacks", '[{ name = "pgd", eps = "1/0" }]', "'1/0' is neither a number nor"),
        ("attacks", '[{ name = "pgd", eps = 0.1, step = 3 }]', "did you mean 'steps'?"),
        ("attacks", '[{ name = "pgd", eps = 0.1, step_size = 0 }]', "greater than 0"),
        ("attacks", '[{ name = "cw", eps = 0.1 }]', "takes no 'eps', only name, samples, steps"),
        ("attacks", '[{ name = "certify", eps = 0.1, draws = 9 }]', "can certify nothing"),
        ("attacks", '[{ name = "pgd", eps = "1e999999999" }]', "finite"),
        ("attacks", '[{ name = "pgd", eps = "1e-999999999/2" }]', "is neither a number nor"),
        ("models", '[{ name = "mlp_mixer", depth = 1000000000 }]', "less than or equal to 256"),
        ("models", '[{ name = "mlp", widths = [10000000000] }]', "less than or equal to 1048576"),
        pytest.param("models", "[" * 5000 + "]" * 5000, "too deeply", id="nesting"),
        pytest.param("epochs", "9" * 5000, "is not valid TOML", id="digits"),
        pytest.param("seeds", str(list(range(10_001))), "the limit is 10000", id="list length"),
        pytest.param("epochs", "1 #" + " " * 2**20, "may have 1,048,576", id="file size"),
    ],
)
def test_mistakes_are_named(tmp_path, key, value, message):
    with pytest.raises(UserError) as caught:
        read(tmp_path, **{key: value})
    assert message in str(caught.value)


def test_cell_count_limit_and_tiny_exponent(tmp_path):
    trainings = ", ".join(f'{{ name = "trades", steps = {steps} }}' for steps in range(1, 12))
    with pytest.raises(UserError, match=r"has 110,000 cells .* the limits are 100,000 cells"):
        read(tmp_path, seeds=list(range(10_000)), trainings=f"[{trainings}]")
    assert read(tmp_path, attacks='[{ name = "fgsm", eps = "1e-999999999" }]').attacks[0].eps == [0]


def test_table_names_l2_norm_when_it_is_the_only_norm(capsys):
    print_tables([Row("d", "m", "t", 0, "pgd", 0.5, 9, 1, 0, 0, 0, 1, "norm=l2 steps=3", 0, 1, "")])
    assert "PGD norm=l2 0.5" in " ".join(capsys.readouterr().out.split())


def test_all_mistakes_are_named_at_once(tmp_path):
    with pytest.raises(UserError, match=r"(?s)epochs.*'sample'.*'seed'"):
        read(tmp_path, epochs="-1", seed="0", attacks='[{ name = "cw", sample = 3 }]')


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(levels=st.integers(0, 255))
def test_a_budget_is_shown_as_it_can_be_typed(levels):
    _, shown = trial_labels("fgsm", levels / 255)
    assert FGSMSpec(name="fgsm", eps=shown).eps == [levels / 255]


def test_the_metrics_follow_their_definitions():
    before, after = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 0]]).bool()
    outcome = Outcome(before, after, torch.tensor([1.0, 2.0, 0.0, 0.0, 2.0]))
    assert (outcome.n, outcome.clean_accuracy, outcome.accuracy) == (5, 3 / 5, 2 / 5)
    assert (outcome.sar, outcome.sar_correct, outcome.doc) == (2 / 5, 2 / 3, 1)
    assert Outcome(before[3:], after[3:], torch.zeros(2)).sar_correct is None


def test_the_metrics_on_a_threshold():
    brightness = nn.Linear(100, 2)  # class 1 where the mean pixel is above 0.5
    brightness.load_state_dict(
        {"weight": torch.tensor([[0.0], [0.01]]).repeat(1, 100), "bias": torch.tensor([0.5, 0])}
    )
    images = torch.tensor([0.2, 0.45, 0.55, 0.58, 0.8]).view(5, 1, 1, 1).repeat(1, 1, 10, 10)
    split = Split(images, torch.tensor([0, 0, 0, 1, 1]))
    model = nn.Sequential(nn.Flatten(), brightness)
    outcome = evaluate(model, split, attacks=FGSM(0.1), batch_size=2).results[0].outcome
    assert outcome.correct_before.tolist() == [True, True, False, True, True]
    assert outcome.correct_after.tolist() == [True, False, False, False, True]
    assert 1 - 1e-5 < outcome.doc <= 1  # eps * sqrt(d)


def test_the_table_fits_80_columns_and_names_stay_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    cell = ("[bold]signs[/red] :smile:", "mlp", "standard", 0)
    print_tables(
        [
            Row(
                *cell,
                "pgd",
                16 / 255,
                126_300,
                1.0,
                1.0,
                55.4256,
                1.0,
                1.0,
                f"steps={n} lr=1",
                1,
                1,
                "",
            )
            for n in (10, 1000)
        ]
    )
    out = capsys.readouterr().out
    assert "[bold]signs[/red] :smile:" in out
    assert max(map(len, out.splitlines())) <= 80
    assert "mlp PGD steps=1000 16/255 126300 100.00 100.00 100.00 55.426" in " ".join(out.split())
