"""`load_table`, and the column selection that it shares with `kanext compare`."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from studies import run

from kanext import data
from kanext.compare import protocol, tasks
from kanext.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INDICES = np.arange(60)
TABLE = pd.DataFrame(
    {
        "size": 10.5 + INDICES * 7 % 61,
        "colour": np.array(["red", "Blue", "écru"])[INDICES % 3],
        "plant": INDICES // 4,
        "kind": np.array(["b", "a"])[INDICES // 32],
    }
)


@pytest.fixture(scope="module")
def write_table(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "table.csv"

    def write_table(table=TABLE, **dialect):
        path.write_text(table.to_csv(**{"index": False} | dialect), "utf-8", newline="")
        return path

    return write_table


@pytest.fixture(params=["run", "compare"])
def count_features(request, write_table):
    """Return a function that loads a table as one of the two commands does."""

    def count_features(table, **options):
        if request.param == "run":
            return data.load_table(write_table(table), **options).input_shape[0]
        return tasks.load(str(write_table(table)), tasks.Options(**options)).x.shape[1]

    return count_features


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        (TABLE, {}, "25b3ef122ac825ad"),
        (TABLE, {"group": "plant"}, "646c94b80ae09bd9"),
        (TABLE.assign(kind=INDICES % 3 * 5 + 2), {"ignore": ["colour"]}, "4c45c14b14760e91"),
        (TABLE.assign(split=np.where(INDICES % 5, "train", "test")), {}, "dabcfdbca27e3c64"),
    ],
)
def test_fingerprints_match_study_format_1(write_table, table, options, expected):
    """Cell keys hash the fingerprint, so a change would retrain finished studies."""
    assert data.load_table(write_table(table, index=True), **options).fingerprint()[:16] == expected


def test_table_is_scaled_and_split_by_groups(write_table):
    dataset = data.load_table(write_table(), group="Plant")
    assert (dataset.input_shape, dataset.classes) == ((4,), ("a", "b"))
    assert (dataset.train.images.amin(0).tolist(), dataset.train.images.max()) == ([0] * 4, 1)
    assert len(dataset.test) == 12
    assert not torch.isin(dataset.test.tracks, dataset.train.tracks).any()
    european = data.load_table(write_table(sep=";", decimal=","), group="plant")
    assert european.fingerprint() == dataset.fingerprint()


def test_split_column_and_test_values_beyond_training_range(write_table):
    splits = ["train", "Train", "test", "test"]
    table = pd.DataFrame({"x": [2, 6, 3, 9], "y": [0, 1, 0, 1], "Split": splits})
    with pytest.warns(UserWarning, match="1 test values lie outside the training range"):
        dataset = data.load_table(write_table(table), target="y")
    assert dataset.test.images.tolist() == [[0.25], [1]]


def test_shifted_feature_is_not_clipped(write_table):
    is_test = INDICES >= 40
    table = pd.DataFrame({"shifted": INDICES + 0.5, "constant": is_test * 1.5, "y": INDICES % 2})
    table["split"] = np.where(is_test, "test", "train")
    with pytest.warns(UserWarning, match="1 features are scaled by their range in all rows"):
        dataset = data.load_table(write_table(table))
    x = torch.cat([dataset.train.images, dataset.test.images])
    torch.testing.assert_close(x[:, 0], torch.arange(60) / 59)
    assert not x[:, 1].any()  # no model has learned a weight for it


def test_split_column_is_neither_feature_nor_target(count_features):
    assert count_features(TABLE.assign(split=np.where(INDICES % 5, "train", "test"))) == 5


SHUFFLED = np.random.default_rng(0).permutation(60)
SPARSE = np.random.default_rng(0).integers(10**7, 10**8, 60)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", 1000 + 3 * INDICES + INDICES % 2),
        ("sample_id", SPARSE),
        ("PassengerId", SHUFFLED),
        ("UUID", [f"{value:x}z" for value in SPARSE]),
        ("index", INDICES.astype(float)),
        ("Unnamed: 0.1", INDICES % 30),
    ],
)
def test_unique_identifier_is_left_out(count_features, name, values):
    table = TABLE.assign(**{name: values})
    assert count_features(table[[name, *TABLE]]) == 5
    assert count_features(pd.concat([table[[name, *TABLE]]] * 2)) == 5
    if not name.startswith("Unnamed"):
        assert count_features(table) == 5


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("patient_id", INDICES // 3, "named as an identifier.*group"),
        ("Subject", INDICES // 3, "named as an identifier.*group"),
        ("specimen", np.sort(SPARSE), "may number the rows"),
        ("specimen", 500 + SHUFFLED, "may number the rows"),
        ("Order No.", SPARSE, "may number the rows"),
        ("passengerid", SPARSE, "may number the rows"),
        ("specimen", INDICES.clip(max=58), "may number the rows"),
        ("specimen", SHUFFLED.clip(max=58), "may number the rows"),
        ("animal", INDICES // 2, "each of its 30 values has one target.*group"),
    ],
)
def test_possible_identifier_needs_option(count_features, name, values, message):
    table = TABLE.assign(**{name: values})[[name, *TABLE]]
    with pytest.raises((UserError, data.DataError), match=f"{message}.*ignore.*include"):
        count_features(table)
    assert count_features(table, ignore=[name]) == count_features(table, group=name) == 5
    assert count_features(table, include=[name]) == 6


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ID", SHUFFLED / 7),
        ("heat index", SPARSE),
        ("acid", SPARSE),
        ("NO", INDICES % 25),
        ("age", INDICES % 12 + INDICES // 32 * 12),
        ("dose", INDICES // 3),
    ],
)
def test_measurement_is_not_identifier(count_features, name, values):
    assert count_features(TABLE.assign(**{name: values})[[name, *TABLE]]) == 6


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"size": [None, *TABLE["size"][1:]]}, {}, "'size' has missing values: line 2"),
        ({"kind": [*TABLE["kind"][1:], None]}, {}, "'kind' has missing values: line 61"),
        ({"colour": None}, {}, "'colour' is empty; leave it out"),
        ({"size": "12.5%"}, {}, r"not numbers: line 2 \('12.5%'\)"),
        ({"size": [f"{n} kg" for n in INDICES]}, {}, "different text in most rows.*without units"),
        ({"kind": "a"}, {}, "'kind' is the target, but .* same"),
        ({}, {"target": "kinds"}, "did you mean 'kind'"),
        ({}, {"target": "z"}, "the columns are 'size', 'colour'"),
        ({}, {"target": "kind", "group": "kind"}, "'kind' two roles"),
        ({}, {"ignore": ["size", "colour", "plant"]}, "no column is left"),
        ({}, {"ignore": "size"}, "must be a list of column names"),
        ({}, {"delimiter": "::"}, "delimiter.* must be 'tab' or one character"),
        ({"": TABLE["kind"]}, {}, "the last column has no name"),
    ],
)
def test_error_names_cause(count_features, columns, options, message):
    with pytest.raises((UserError, data.DataError), match=message):
        count_features(TABLE.assign(**columns), **options)


def test_text_that_determines_target_needs_option(count_features):
    table = TABLE.assign(colour=[f"site {index // 2}" for index in INDICES]).iloc[SHUFFLED]
    with pytest.raises((UserError, data.DataError), match="'colour' may identify subjects"):
        count_features(table)
    assert count_features(table, group="colour") == 2
    assert count_features(table, include=["colour"]) == 32
    assert count_features(table.assign(kind=["a", "b"] * 30)) == 32


@pytest.mark.parametrize("label", ["3+", "5more", "more", ">= 3"])
def test_integers_with_open_interval_are_categories(count_features, label):
    assert count_features(TABLE.assign(plant=["0", "1", "2", label] * 15)) == 8
    with pytest.raises((UserError, data.DataError), match="not numbers: line 61"):
        count_features(TABLE.assign(plant=[*INDICES[1:] % 25, label]))


def test_date_error_names_options_for_other_text(write_table):
    path = str(write_table(TABLE.assign(colour=["2010-11", "2011-12", "2012-13"] * 20)))
    with pytest.raises(UserError, match=r"not dates like the others.*--include"):
        tasks.load(path, tasks.Options())
    assert tasks.load(path, tasks.Options(include=["colour"])).x.shape[1] == 5


def test_measurement_as_default_target_is_refused(write_table):
    with pytest.raises(data.DataError, match=r"another class in most rows.*set `target`"):
        data.load_table(write_table(TABLE[["colour", "plant", "size"]]))


def test_too_many_categories_or_classes(count_features):
    names = [f"plot {index % 101}" for index in range(420)]
    table = pd.concat([TABLE] * 7)
    for column, remedy in (("colour", "ignore"), ("kind", "target")):
        with pytest.raises((UserError, data.DataError), match=f"101 distinct values.*{remedy}"):
            count_features(table.assign(**{column: names}))


def test_one_hot_matrix_past_limit_is_refused_before_allocation(count_features, monkeypatch):
    monkeypatch.setattr("kanext.data.tabular.features.MAX_VALUES", 10**6)
    words = np.array([f"w{index}" for index in range(100)])
    table = pd.DataFrame(words[np.random.default_rng(0).integers(0, 100, (4000, 10))])
    table = table.add_prefix("column ").assign(kind=["a", "b"] * 2000)
    tracemalloc.start()
    try:
        with pytest.raises((UserError, data.DataError), match="4,000 rows of 1,000 features"):
            count_features(table)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4000 * 1000 * 8 / 2


def test_study_file_passes_table_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = TABLE.assign(id=INDICES, size="1.250", colour=["Aa", "aa"] * 30)
    Path("t.csv").write_text("a b\nc d\n" + table.to_csv(index=False, sep=":"), "utf-8")
    options = 'delimiter = ":", decimal = ",", header_line = 3, labels = "exact", include = "id"'
    datasets = f'[{{ name = "t", path = "t.csv", target = "kind", {options} }}]'
    assert run("--dry-run", datasets=datasets, models='["mlp"]') == 0
    assert "5 float32" in "".join(capsys.readouterr())


def test_table_with_other_extension_is_refused_with_cause(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.data")
    assert run("--dry-run", datasets='[{ name = "t", path = "t.data" }]') == 1
    assert "a table must be saved as .csv or .tsv" in capsys.readouterr().err


FRAGMENTS = [
    *',;\t|"\n\r .-:#09',
    "",
    "NA",
    "1e999",
    "1,234",
    "Total",
    "id",
    "2020-01-01",
    "Jan-60",
]
SAMPLE = TABLE.assign(day=pd.date_range("2020-01-01", periods=60))[["day", *TABLE]]


@settings(max_examples=150)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 5, 2000]), st.sampled_from(FRAGMENTS)),
        max_size=4,
    ),
    has_dates=st.booleans(),
)
def test_corrupted_file_loads_or_raises_user_error(write_table, edits, has_dates):
    path = write_table(SAMPLE if has_dates else TABLE)
    text = path.read_text("utf-8")
    for position, length, fragment in edits:
        start = int(position * len(text))
        text = text[:start] + fragment + text[start + length :]
    path.write_text(text, "utf-8", newline="")
    try:
        task = tasks.load(str(path), tasks.Options())
        assert all(fold.x.isfinite().all() for fold in protocol.folds(task, 1, 0))
    except UserError:
        pass
    try:
        dataset = data.load_table(path)
        assert all(0 <= s.images.min() <= s.images.max() <= 1 for s in dataset.splits().values())
    except data.DataError:
        pass
