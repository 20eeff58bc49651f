"""A report as plain text, as HTML and as a plot."""

import math
import textwrap
from html import escape
from typing import TYPE_CHECKING

from kanext.metrics import Metric, Outcome

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from kanext.evaluation.report import Report

METRICS: tuple[Metric, ...] = ("accuracy", "sar", "sar_correct", "doc")
_HEADER = ["", "Accuracy %", "SAR %", "SAR* %", "DoC"]
_WIDTH = 88


def budget_label(eps: float) -> str:
    """A budget as people write it, such as 8/255 or 0.1."""
    levels = round(eps * 255)
    is_fraction = eps == levels / 255 and eps != round(eps, 4)
    return f"{levels}/255" if is_fraction else f"{eps:.4g}"


def text(report: "Report") -> str:
    table = [
        _HEADER,
        *([name if lead else f"  {name}", *rest] for lead, name, *rest in _rows(report)),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in table
    ]
    blocks = ["\n".join([_title(report), *lines]), textwrap.fill(_legend(report), _WIDTH)]
    blocks += [textwrap.fill(f"WARNING: {message}", _WIDTH) for message in report.warnings.values()]
    return "\n\n".join(blocks)


def html(report: "Report") -> str:
    def row(cells: list[str], tag: str, indent: int = 0) -> str:
        first = f'<{tag} style="text-align:left;padding-left:{indent}em">{escape(cells[0])}</{tag}>'
        rest = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells[1:])
        return f"<tr>{first}{rest}</tr>"

    body = [row(cells, "th") if lead else row(cells, "td", 2) for lead, *cells in _rows(report)]
    warnings = [f"<p><b>Warning:</b> {escape(message)}</p>" for message in report.warnings.values()]
    return (
        f"<div>{''.join(warnings)}<table><caption>{escape(_title(report))}</caption>"
        f"<thead>{row(_HEADER, 'th')}</thead><tbody>{''.join(body)}</tbody></table>"
        f"<p><small>{escape(_legend(report))}</small></p></div>"
    )


def plot(report: "Report", axes: "Axes | None") -> "Axes":
    from matplotlib import pyplot
    from matplotlib.ticker import PercentFormatter

    axes = axes or pyplot.subplots(layout="constrained")[1]
    attacked = {0.0: report.clean_accuracy} | report.robust_accuracy
    attacked.pop(math.inf, None)
    budgets, above = list(attacked), list(attacked.values())
    (line,) = axes.plot(budgets, above, "o-", label="attacked", clip_on=False)
    if report.certified:
        below = [report.certified_accuracy.get(eps, report.clean_accuracy) for eps in budgets]
        axes.plot(budgets, below, ":", color=line.get_color(), label="certified")
        axes.fill_between(budgets, below, above, color=line.get_color(), alpha=0.2, lw=0)
    axes.set(xlabel="ε", ylabel="accuracy", ylim=(0, 1))
    axes.set_xticks(budgets, list(map(budget_label, budgets)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return axes


def _title(report: "Report") -> str:
    norm = "L2" if report.norm == "l2" else "L-infinity"
    return f"{report.n} samples, {norm} budgets, {100 * report.confidence:g}% intervals"


def _legend(report: "Report") -> str:
    parts = [
        "SAR: turned from right to wrong, of all samples. SAR*: of those that were right.",
        "DoC: mean L2 norm of the change. A budget's row is each sample's worst case.",
    ]
    if not report.exhaustive:
        parts.append("Each attack ran on the samples left, so its row includes those above it.")
    if report.certified:
        parts.append("Certified: proved robust. The truth lies between that and the budget's row.")
    return " ".join([*parts, *report.notes])


def _rows(report: "Report") -> list[list[str]]:
    """Each row's cells, after one that is empty unless the row leads a group."""

    def cells(outcome: Outcome) -> list[str]:
        return [_cell(outcome, metric, report.confidence) for metric in METRICS]

    rows = [["lead", "clean", cells(report.clean)[0], "", "", ""]]
    for eps, outcome in report.worst.items():
        name = "no budget" if eps == math.inf else f"eps {budget_label(eps)}"
        rows.append(["lead", name, *cells(outcome)])
        for result in report.results:
            if result.eps == eps and result.tried.any():
                rows.append(["", result.attack, *cells(result.outcome)])
        if eps in report.certified:
            rows.append(["", "certified", cells(report.certified[eps])[0], "", "", ""])
    return rows


def _cell(outcome: Outcome, metric: Metric, confidence: float) -> str:
    if (value := getattr(outcome, metric)) is None:
        return ""
    low, high = outcome.interval(metric, confidence)
    if metric == "doc":
        return f"{value:.3f} +-{high - value:.3f}"
    return f"{100 * value:.1f} ({100 * low:.1f}-{100 * high:.1f})"
