"""The CSV reader of `kanext run` and `kanext compare`: structure, numbers, labels and dates."""

import csv
import io
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kanext.data.tabular import records
from kanext.data.tabular.categories import parse_categories, parse_classes
from kanext.data.tabular.dates import parse_dates
from kanext.data.tabular.numbers import parse_numbers
from kanext.data.tabular.options import TableOptions
from kanext.data.tabular.reader import read_table
from kanext.data.tabular.table import Column
from kanext.errors import UserError

HEADER = ["size", "colour", "label"]
ROWS = [[f"{n * 7 % 41}.5", "red" if n % 3 else "blue", "xy"[n % 2]] for n in range(40)]


def format_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


CLEAN = format_csv([HEADER, *ROWS])


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tabular") / "table.csv"

    def read_text(text, **options):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, TableOptions(**options))

    return read_text


def get_rows(table):
    return [list(row) for row in zip(*([c.name, *c.cells] for c in table.columns), strict=True)]


def replace_lines(replacements, text=CLEAN):
    lines = text.splitlines()
    return "\n".join(replacements.get(number, line) for number, line in enumerate(lines, 1))


LAYOUTS = {
    "title above a header with fewer cells": "Plants, by size\n" + CLEAN,
    "title of the table's width": "Plants, by size, 2020\n\n" + CLEAN,
    "comments": "# Exported: 2016-02-08\n# 1, 2\n" + CLEAN,
    "metadata": "Exported,2016-02-08\nSource,a nursery\n" + CLEAN,
    "comment of the table's width": "# a, b, c\n" + CLEAN,
    "footer of the table's width": CLEAN + "\nSource: a nursery, Kent, 2020\n",
    "footer of several lines": CLEAN + "\nSource: a nursery\nNote: heights, in cm\n",
    "empty row before the last": "\n\n".join(CLEAN.strip().rsplit("\n", 1)),
    "empty row after the header": CLEAN.replace("\n", "\n\n", 1),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "trailing delimiter on the data only": CLEAN.replace("\n", ",\n").replace("label,", "label"),
    "trailing delimiter on the header only": CLEAN.replace("label", "label,"),
    "repeated header": format_csv([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "two summaries": CLEAN + "Total,,\nAverage:,1,\n",
    "all quoted": format_csv([HEADER, *ROWS], ";", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_clean_table(read_text, layout):
    assert get_rows(read_text(LAYOUTS[layout])) == [HEADER, *ROWS]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "Plants, by size\n\n", "Plants; by size\n\n"])
@pytest.mark.parametrize(
    "rows",
    [
        [["a", "tags", "label"], *([r[0], "p;q" if r[2] == "x" else "r;s", r[2]] for r in ROWS)],
        [["a", "tags", "label"], *([r[0], "p|q,r", r[2]] for r in ROWS)],
        [["size, cm", "label"], *([r[0].replace(".", ","), r[2]] for r in ROWS)],
    ],
    ids=["semicolons", "bars and commas", "decimal commas"],
)
def test_other_delimiters_inside_cells_are_text(read_text, delimiter, title, rows):
    assert get_rows(read_text(title + format_csv(rows, delimiter))) == rows


def test_ambiguous_delimiter_needs_option(read_text):
    text = "a;b,c\n" + "p;q,x\nr;s,y\n" * 9
    with pytest.raises(UserError, match="may be ';' or ','; set `delimiter`"):
        read_text(text)
    assert get_rows(read_text(text, delimiter=","))[:2] == [["a;b", "c"], ["p;q", "x"]]
    assert get_rows(read_text(CLEAN.replace(",", "  "), delimiter=" ")) == [HEADER, *ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (replace_lines({9: '1.5,red,"x'}), "line 9 has an unclosed quote"),
        (replace_lines({9: '1.5,"red,x', 30: '2.5,"red",x'}), "line 9 has an unclosed quote"),
        (replace_lines({9: '1.5,"red,x', 30: '2.5,red",x'}), "line 9 joins the rows up to line 30"),
        (replace_lines({9: '1.5,",x', 10: '2.5,",x'}), "line 9 joins the rows up to line 10"),
        (replace_lines({9: "1.5,red"}), "line 9 has 2"),
        (replace_lines({9: "1,500.5,red,x"}), "line 9 has 4"),
        ("a,b,c\n" + "oak,red,x\n" * 9 + "oak,re", "line 11 has 2"),
        (replace_lines({1: "size,label"}), "line 1 has 2 cells, but most rows have 3"),
        (CLEAN.replace("label\n", "label\ncm,,\n"), "line 2 is unlike the rows below it"),
        (CLEAN.replace("blue", "blé").encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xe9"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("value\n1.5\n2.5\n\n3.5\n4.5\n", "line 4 is empty"),
        ("value\n" + "1,5\n2,25\n" * 20, "2 columns, or one with commas in its numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_malformed_file_error_names_cause(read_text, content, message):
    with pytest.raises(UserError, match=message):
        read_text(content)


def test_quoted_line_breaks_keep_line_numbers(read_text):
    table = read_text(replace_lines({3: '1.5,"dark,\nred",x'}))
    assert table.columns[1].cells[1] == "dark,\nred"
    assert table.columns[1].line_numbers[:3] == [2, 3, 5]


def test_line_longer_than_csv_field_limit(read_text):
    names = [f"gene_{index:040}" for index in range(3000)]
    table = read_text(format_csv([names, *([f"{n}.5"] * len(names) for n in range(3))]))
    assert [column.name for column in table.columns] == names


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_LINES", "MAX_COLUMNS"])
def test_file_limits(read_text, monkeypatch, limit):
    monkeypatch.setattr(records, limit, 2)
    with pytest.raises(UserError, match="limit"):
        read_text(CLEAN)


SPECTRA = [[f"0.{n * 7 % 100:02}", f"0.{n * 13 % 100:02}", "xy"[n % 2]] for n in range(40)]
WORDS = [["oak", "y"], ["elm", "x"], ["elm", "y"]] * 13
NUMBERS = np.random.default_rng(0).integers(0, 900, (40, 7)).astype(str).tolist()


@pytest.mark.parametrize(
    ("first", "rows", "expected"),
    [
        (["400", "410", "label"], SPECTRA, "header"),
        (["0.5", "0.25", "x"], SPECTRA, "data"),
        (["NA", "", "x"], SPECTRA, "data"),
        (["400", "410", "x"], SPECTRA, "data"),
        (["0.5", "0.25", "z"], SPECTRA, "ambiguous"),
        (["0"], [[f"{n / 7 - 2}"] for n in range(40)], "ambiguous"),
        (["tree", "label"], WORDS, "header"),
        (["oak", "x"], WORDS, "data"),
        (list("0123456"), NUMBERS, "ambiguous"),
        ([str(400 + 10 * n) for n in range(7)], NUMBERS, "ambiguous"),
        (list("3141592"), NUMBERS, "data"),
    ],
)
def test_header_is_distinguished_from_data(read_text, first, rows, expected):
    text = format_csv([first, *rows])
    with_header = [first, *rows]
    without_header = [[str(n + 1) for n in range(len(first))], first, *rows]
    if expected == "ambiguous":
        with pytest.raises(UserError, match="names or data; set `header_line` to 1, or to 0"):
            read_text(text)
    else:
        assert (
            get_rows(read_text(text)) == {"header": with_header, "data": without_header}[expected]
        )
    assert get_rows(read_text(text, header_line=1)) == with_header
    assert get_rows(read_text(text, header_line=0)) == without_header


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=3, max_size=30))
def test_headerless_table_loses_no_row(read_text, rows):
    rows = [list(map(str, row)) for row in [*rows, (1, 2)]]
    assert get_rows(read_text(format_csv(rows, ";"), header_line=0))[1:] == rows
    try:
        assert get_rows(read_text(format_csv(rows)))[1:] == rows
    except UserError as error:
        assert "may hold column names or data" in str(error)


def test_header_line_skips_preceding_lines(read_text):
    assert get_rows(read_text('a,"b\nc,d,e\n' + CLEAN, header_line=3)) == [HEADER, *ROWS]
    with pytest.raises(UserError, match="`header_line` is 1, but that line is empty"):
        read_text("\n" + CLEAN, header_line=1)


def test_row_names_of_r_get_unnamed_column(read_text):
    rows = [[str(number), *row] for number, row in enumerate(ROWS, 1)]
    assert get_rows(read_text(format_csv([HEADER, *rows]))) == [["", *HEADER], *rows]


def test_totals_are_recognised_by_value_and_categories_are_kept(read_text):
    rows = [["rating", "a", "b"], *([("Average", "Good")[n % 2], str(n), "2"] for n in range(21))]
    assert get_rows(read_text(format_csv(rows))) == rows
    assert get_rows(read_text(format_csv([*rows, ["Summe", "210", "42"]]))) == rows
    powers = [["value"], *([str(2**n)] for n in range(30))]
    assert get_rows(read_text(format_csv(powers))) == powers


@pytest.mark.parametrize(
    ("cells", "other", "delimiter", "expected"),
    [
        (["1,574.20", "3.5"], "7", ",", [1574.2, 3.5]),
        (["1.574,20", "3,5"], "7", ";", [1574.2, 3.5]),
        (["1\u00a0574,20", "−3"], "7", ";", [1574.2, -3]),
        (["1'574.20", "12,34,567"], "7", ";", [1574.2, 1234567]),
        (["1.574", "987"], "0,5", ";", [1574, 987]),
        (["1.574", "2.000"], "0,5", ",", [1574, 2000]),
        (["1,574", "987"], "0.5", ",", [1574, 987]),
        (["1,574", "2,000"], "0,5", ";", [1.574, 2]),
        (["1.574", "2.000"], "0.5", ";", [1.574, 2]),
        (["1.574", "987"], "7", ",", [1.574, 987]),
        (["1.574", "1.234.567"], "7", ";", [1574, 1234567]),
        (["1,574", "987"], "7", ",", "decimals or thousands.*set `decimal`"),
        (["1,574", "2,000"], "01.2020", ";", "decimals or thousands"),
        (["1.574", "2.000"], "7", ";", "decimals or thousands"),
        (["1.574", "987"], "7", "\t", "decimals or thousands"),
        (["1.5", "2,5"], "7", ";", r"contradict the decimal mark '\.': line 3"),
        (["1.5", "(2.5)"], "7", ",", "not numbers: line 3"),
        (["1.5", "inf"], "7", ",", "not numbers: line 3"),
        (["1.5", "1e999"], "7", ",", "beyond 1e.100: line 3"),
        (["1.5", "NA"], "7", ",", "missing values: line 3"),
    ],
)
def test_decimal_mark_comes_from_whole_file(read_text, cells, other, delimiter, expected):
    table = read_text(format_csv([["a", "b"], *([c, other] for c in cells * 3)], delimiter))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            parse_numbers(table.columns[0], table)
    else:
        assert parse_numbers(table.columns[0], table).tolist() == expected * 3


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1.574), (",", 1574)])
def test_decimal_option(read_text, decimal, expected):
    table = read_text("a;b\n" + "1.574;7\n" * 5, decimal=decimal)
    assert parse_numbers(table.columns[0], table)[0] == expected


@pytest.mark.parametrize("marker", ["NA", "-", "n.d."])
def test_numbers_among_many_markers_do_not_become_categories(read_text, marker):
    cells = [marker if n % 4 else f"{n}.5" for n in range(60)]
    table = read_text(format_csv([["a", "b"], *([cell, "1"] for cell in cells)]))
    assert table.columns[0].is_numeric


@pytest.mark.parametrize(
    ("labels", "default", "exact", "normalized"),
    [
        (["AA", "Aa", "aa", "Bb"], None, 4, 2),
        (["1.1", "1.10", "1.2"], None, 3, 2),
        (["01", "1", "2"], None, 3, 2),
        (["9007199254740992", "9007199254740993"], None, 2, 1),
        ([">50K", ">50K.", "<=50K"], None, 3, 2),
        (["oak", "ｏａｋ", "oak\u200b", "elm"], None, 4, 2),
        (["café", unicodedata.normalize("NFD", "café"), "x"], 2, 2, 2),
        (["true", "TRUE", "False"], 2, 3, 2),
        (["1", "1.0", "2"], 2, 3, 2),
        (["EU", "NA", "SA"], 3, 3, 3),
    ],
)
def test_label_identity(read_text, labels, default, exact, normalized):
    text = format_csv([["a", "label"], *(["0.5", label] for label in labels * 4)])

    def count_classes(mode):
        table = read_text(text, labels=mode)
        return len(parse_classes(table.columns[1], table, "").names)

    assert (count_classes("exact"), count_classes("normalized")) == (exact, normalized)
    if default is None:
        with pytest.raises(
            UserError, match=r"differ only in spelling: line 2 .* line 3 .*`labels`"
        ):
            count_classes(None)
    else:
        assert count_classes(None) == default


def test_missing_marker_is_category_of_feature_but_not_class(read_text):
    text = "a,b\n" + "1,yes\n2,NA\n3,no\n" * 4
    table = read_text(text)
    assert parse_categories(table.columns[1], table, "").names == ("NA", "no", "yes")
    with pytest.raises(UserError, match=r"missing values: line 3 .* set `labels` to 'exact'"):
        parse_classes(table.columns[1], table, "")
    table = read_text(text, labels="exact")
    assert parse_classes(table.columns[1], table, "").names == ("NA", "no", "yes")


def parse_date_cells(cells):
    return parse_dates(Column("date", list(cells), range(2, len(cells) + 2)))


@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled"])
@pytest.mark.parametrize(
    ("start", "frequency", "date_format"),
    [
        ("1960-01-01", "MS", "%b-%y"),
        ("1960-01-01", "MS", "%B %Y"),
        ("1960-01-01", "MS", "%Y-%m"),
        ("1960-01-01", "MS", "%m.%Y"),
        ("2024-01-10", "D", "%d%m%Y"),
        ("1968-06-01", "3D", "%m/%d/%y"),
        ("1999-06-01", "3D", "%d-%b-%y"),
        ("2024-01-10", "D", "%A, %d %B %Y"),
        ("2024-01-10", "D", "%Y年%m月%d日"),
        ("2024-01-10", "h", "%Y-%m-%d %H:%M:%S UTC"),
        ("2024-01-10", "h", "%Y-%m-%d %H:%M EST"),
        ("2024-01-10", "h", "%m/%d/%Y %I:%M:%S %p"),
        ("2024-01-10", "h", "%m/%d/%y %I:%M%p"),
        ("2024-01-10", "h", "%d.%m.%Y, %H:%M"),
        ("2024-01-10", "h", "%a %b %d %H:%M:%S %Y"),
        ("2024-01-10", "h", "%Y%m%dT%H%M%SZ"),
        ("2024-01-10", "250ms", "%Y-%m-%dT%H:%M:%S.%fZ"),
    ],
)
def test_date_formats_keep_intervals(start, frequency, date_format, order):
    expected = pd.date_range(start, periods=240, freq=frequency)
    if order != "ascending":
        shuffled = np.random.default_rng(0).permutation(240)
        expected = expected[::-1] if order == "descending" else expected[shuffled]
    actual = parse_date_cells(expected.strftime(date_format))
    # A two-digit year leaves the century open, and with it one leap day.
    tolerance = np.timedelta64(int("%y" in date_format and frequency != "h"), "D")
    assert (np.abs(np.diff(actual) - np.diff(expected.to_numpy())) <= tolerance).all()


def test_timestamps_with_utc_offsets_and_varying_precision():
    expected = pd.date_range("2023-10-28", periods=60, freq="h", tz="Europe/Berlin")
    actual = parse_date_cells([timestamp.isoformat() for timestamp in expected])
    assert (actual == expected.tz_convert(None).to_numpy()).all()
    cells = ["2020-01-01", "2020-01-01 00:00:00.5", "2020-01-01 00:01", "2020-01-01 1:00 AM"]
    assert (np.diff(parse_date_cells(cells)) / np.timedelta64(1, "s")).tolist() == [0.5, 59.5, 3540]


@pytest.mark.parametrize(
    "cells",
    [
        pd.date_range("1880-01-01", periods=1700, freq="MS").strftime("%b-%y"),
        pd.date_range("2021-01-01", periods=300).strftime("%b-%d"),
        pd.date_range("2021-01-01", periods=800).strftime("%y/%m/%d"),
        [f"{year}Q{quarter}" for year in range(1990, 2000) for quarter in (1, 2, 3, 4)],
    ],
    ids=["two-digit years over 140 years", "no year", "year first", "quarters"],
)
def test_sorted_dates_stay_sorted(cells):
    assert (np.diff(parse_date_cells(cells)) > np.timedelta64(0, "s")).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2020", "03/01/2020", "02/03/2020"], "ambiguous dates"),
        (pd.date_range("2020-11-01", periods=90).strftime("%b %d"), "ambiguous dates"),
        ([f"Jan-{year % 100:02}" for year in range(1950, 2020)] * 2, "without a four-digit year"),
        (["2020-11-01 01:30 EDT", "2020-11-01 01:10 EST"], "not dates like the others"),
        (["2020-01-01 10:00", "2020-01-01 25:00", "2020-01-02 10:00"], "others: line 3"),
        (["2020-02-28", "2020-02-30", "2020-03-01"], "others: line 3"),
    ],
)
def test_ambiguous_or_invalid_dates_are_refused(cells, message):
    with pytest.raises(UserError, match=message):
        parse_date_cells(cells)


@pytest.mark.parametrize("cells", [["may", "june"], ["1.2.3", "1.2.4"], ["20-29", "30-39"], ["A1"]])
def test_other_text_is_not_dates(cells):
    assert parse_date_cells(cells * 5) is None


@settings(max_examples=60)
@given(
    values=st.lists(st.integers(-(10**9), 10**9), min_size=4, max_size=12),
    words=st.lists(st.text("ab,;|\"' é", max_size=6), min_size=1, max_size=3),
    delimiter=st.sampled_from(",;\t|"),
    number_format=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), ("\u00a0", ",")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_written_table_is_read_back(read_text, values, words, delimiter, number_format, quoting):
    separators = str.maketrans(dict(zip(",.", number_format, strict=True)))
    texts = [f"w{words[index % len(words)]}w" for index in range(len(values))]
    amounts = [f"{value / 100:,.2f}".translate(separators) for value in values]
    rows = [["text", "amount"], *zip(texts, amounts, strict=True)]
    table = read_text(format_csv(rows, delimiter, quoting=quoting), header_line=1)
    assert list(table.columns[0].cells) == texts
    assert parse_numbers(table.columns[1], table).tolist() == [value / 100 for value in values]
