"""A table as CSV, Markdown and LaTeX. Whatever a cell holds stays text."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any, NamedTuple


class Sheet(NamedTuple):
    """Cells as people read them. The first `names` columns hold words, and the rest numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    names: int


@dataclass(frozen=True)
class Table:
    """`records` are for programs: unrounded, with rates as fractions."""

    sheets: list[Sheet]
    records: list[dict[str, Any]]


def as_csv(table: Table) -> str:
    # A name that a spreadsheet would run was refused when run.json was read.
    text = io.StringIO()
    columns = list(dict.fromkeys(key for record in table.records for key in record))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(table.records)
    return text.getvalue()


_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def markdown_text(text: str) -> str:
    # The last two would become links.
    marked = re.sub(r"[\\`*_\[\]|~$#!@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", text)
    return marked.translate(str.maketrans(_ENTITIES))


def as_markdown(table: Table) -> str:
    lines = []
    for title, header, rows, names in table.sheets:
        head, *body = (" | ".join(map(markdown_text, row)) for row in (header, *rows))
        rule = " | ".join(["---"] * names + ["---:"] * (len(header) - names))
        lines += [f"### {markdown_text(title)}", "", *(f"| {r} |" for r in (head, rule, *body)), ""]
    return "\n".join(lines)


_LATEX = (
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*`"}  # after \\, a bracket or star would be an argument
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
    }
)


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))


def as_latex(table: Table) -> str:
    lines = [
        r"% Needs \usepackage{longtable}. Wide tables run off an upright page; for those, add",
        r"% \usepackage[landscape,margin=1cm]{geometry} and \footnotesize.",
    ]
    for title, header, rows, names in table.sheets:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows))
        lines += [
            rf"\begin{{longtable}}{{{'l' * names}{'r' * (len(header) - names)}}}",
            rf"\caption{{{latex_text(title)}}} \\",
            *(r"\hline", head, r"\hline", r"\endhead"),
            *body,
            *(r"\hline", r"\end{longtable}", ""),
        ]
    return "\n".join(lines)


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
