"""The Accuracy / SAR / DoC table for a terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table

from kanext.evaluation.display import budget_label
from kanext.study.results import Row

_LEGEND = """\
SAR: turned from right to wrong, of all n. SAR*: of those that were right.
DoC: mean L2 norm of the change. eps and DoC are in pixel units, 0 to 1."""


def trial_labels(attack: str, eps: float | None) -> tuple[str, str]:
    """How an attack and its budget are shown, such as ("PGD", "8/255")."""
    if attack == "none":
        return "clean", ""
    if eps is None:
        return attack.upper(), ""
    return attack.upper(), budget_label(eps)


def print_tables(rows: Sequence[Row]) -> None:
    """Print a table for each data set, training and seed."""
    console = Console(markup=False, emoji=False, highlight=False)
    for (dataset, training, seed), group in groupby(
        rows, lambda r: (r.dataset, r.training, r.seed)
    ):
        console.print(f"\n{dataset}, {training} training, seed {seed}", style="bold")
        console.print(_table(list(group)))
    if rows:
        console.print(f"\n{_LEGEND}", style="dim")
    if checks := sorted({check for row in rows for check in row.warnings.split()}):
        console.print(f"(!): may look more robust than it is ({', '.join(checks)}).", style="bold")


def _table(rows: Sequence[Row]) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for header in ("Model", "Attack"):
        table.add_column(header, overflow="fold")
    for header in ("eps", "n", "Accuracy %", "SAR %", "SAR* %", "DoC"):
        table.add_column(header, justify="right", no_wrap=True)
    for _, group in groupby(rows, lambda row: row.model):
        for row in group:
            attack, eps = trial_labels(row.attack, row.eps)
            others = [other.settings for other in rows if other.attack == row.attack]
            attack = " ".join([attack, *distinctive(row.attack, row.settings, others)])
            attack += " (!)" * bool(row.warnings)
            doc = "" if row.doc is None else f"{row.doc:.3f}"
            effect = (_percent(row.sar), _percent(row.sar_correct), doc)
            shown = () if row.attack == "none" else effect
            table.add_row(row.model, attack, eps, str(row.n), _percent(row.accuracy), *shown)
        table.add_section()
    return table


def distinctive(attack: str, settings: str, others: Sequence[str]) -> list[str]:
    """The items of `settings` that one of `others` lacks, and the norm unless it is the default."""
    return [
        item
        for item in settings.split()
        if (item == "norm=l2" and attack != "certify") or any(item not in o.split() for o in others)
    ]


def _percent(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.2f}"
