"""A comparison as a table on the terminal, a CSV file and a plot."""

import csv
import io
import os
from operator import attrgetter
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from kanext import atomic
from kanext.compare.protocol import Score, recommend
from kanext.compare.tasks import TabularTask
from kanext.errors import UserError

FILES = ("comparison.csv", "comparison.png")
_COLUMNS = "name", "family", "error", "spread", "parameters", "flops", "paper_flops", "microseconds"


def print_table(task: TabularTask, scores: list[Score]) -> None:
    classifies = task.kind == "classification"
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Model", overflow="fold")
    std, latency = ("sd", "us") if console.options.ascii_only else ("± sd", "µs")
    for header in ("Accuracy %" if classifies else "MSE", std, "Params", "FLOPs", "Eq. 6", latency):
        table.add_column(header, justify="right", no_wrap=True)
    for s in scores:
        quality = (
            (f"{100 * (1 - s.error):.1f}", f"{100 * s.spread:.1f}")
            if classifies
            else (f"{s.error:.4g}", f"{s.spread:.2g}")
        )
        paper = "" if s.paper_flops is None else str(s.paper_flops)
        table.add_row(
            s.name, *quality, str(s.parameters), str(s.flops), paper, f"{s.microseconds:.0f}"
        )
    best, cheapest = recommend(scores)
    console.print(table)
    console.print(f"\nBest: {best.name}")
    console.print(f"Cheapest within one standard error of it: {cheapest.name}", style="bold")


def check_no_report(output_directory: Path) -> None:
    if any(os.path.lexists(output_directory / name) for name in FILES):
        raise UserError(f"{output_directory} holds an earlier comparison; give another --out")


def write_files(task: TabularTask, scores: list[Score], output_directory: Path) -> None:
    """Write both files or neither, because a remaining one would block the retry."""
    text, image = io.StringIO(), io.BytesIO()
    csv.writer(text).writerows([_COLUMNS, *map(attrgetter(*_COLUMNS), scores)])
    _build_figure(task, scores).savefig(image, format="png", dpi=130)
    check_no_report(output_directory)  # another comparison may have finished during this one
    try:
        for name, content in zip(FILES, (text.getvalue().encode(), image.getvalue()), strict=True):
            atomic.write(output_directory / name, content)
    except BaseException:
        for name in FILES:
            (output_directory / name).unlink(missing_ok=True)
        raise


def _build_figure(task: TabularTask, scores: list[Score]) -> Figure:
    classifies = task.kind == "classification"
    figure = Figure((8, 4.8), layout="constrained")
    axes = figure.add_subplot(
        xlabel="FLOPs for one sample",
        ylabel="fraction misclassified" if classifies else "mean squared error",
    )
    groups: dict[str, list[Score]] = {}
    for score in scores:
        groups.setdefault(score.name if score.family == "baseline" else score.family, []).append(
            score
        )
    for label, group in groups.items():
        points = [score.flops for score in group], [score.error for score in group]
        axes.plot(*points, "s" if group[0].family == "baseline" else "o-", label=label)
    cheapest = recommend(scores)[1]
    axes.plot(cheapest.flops, cheapest.error, "ko", ms=14, mfc="none", label="cheapest of the best")
    axes.set_xscale("symlog", linthresh=10)
    axes.set_xlim(left=-1)
    axes.set_yscale("log" if all(score.error > 0 for score in scores) else "linear")
    axes.set_title(task.name, parse_math=False)
    figure.legend(loc="outside right upper")
    return figure
