"""Line plots, as SVG so that the browser's fonts draw the names."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kanext.data.sets import Array
from kanext.study.report.findings import Findings, Series, grouped
from kanext.study.report.statistics import estimate

_STYLE = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "kanext",  # or each report would have new ids
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
# Matplotlib's usual ten, then their pale twins.
_COLOURS = matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
_MARKERS = "os^Dv<>P"
_COLUMNS = 3


class Picture(NamedTuple):
    caption: str
    source: str


class _Line(NamedTuple):
    model: str
    x: Array
    y: Array
    band: Array | None = None  # (2, len(x))
    dashed: bool = False


class _Panel(NamedTuple):
    title: str
    x_label: str
    lines: list[_Line]
    ticks: dict[float, str] | None = None


def embedded(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def against_budget(found: Findings) -> list[Picture]:
    pictures = []
    for (dataset, training), series in found.blocks().items():
        budgeted = [s for s in series if s.budget and not s.trial.is_proof]
        panels = [
            _Panel(
                title + " (!)" * any(each.checks for each in group),
                "ε",
                [_budget_line(own) for own in grouped(group, lambda each: each.model).values()],
                _ticks(group),
            )
            for title, group in _by_attack(budgeted).items()
        ]
        attacks = [s for s in budgeted if "norm=l2" not in s.trial.settings]
        for title, group in _by_attack([s for s in series if s.trial.attack == "verify"]).items():
            proofs = grouped(group, lambda each: each.model).values()
            lines = [line for own in proofs for line in _between(own, attacks)]
            name = title.replace("VERIFY", "unfooled, and certified (dashed)")
            panels.append(_Panel(name, "ε", lines, _ticks(group)))
        if panels:
            source = _draw(panels, "accuracy", found.models)
            pictures.append(Picture(f"{dataset}, {training} training", source))
    return pictures


def _by_attack(series: list[Series]) -> dict[str, list[Series]]:
    """By a panel's title. A line through results on different samples would mislead."""
    panels = {}
    for same in grouped(series, lambda each: (each.trial.attack, each.trial.settings)).values():
        by_size = grouped(same, lambda each: each.n)
        for n, group in by_size.items():
            name = group[0].attack.partition(" samples=")[0]
            panels[name + f", n = {n}" * (len(by_size) > 1)] = group
    return panels


def _ticks(series: list[Series]) -> dict[float, str]:
    return {0.0: "0"} | {each.trial.eps or 0.0: each.budget for each in series}


def _between(proofs: list[Series], attacks: list[Series]) -> list[_Line]:
    """The band from one model's certified accuracy up to what no attack has fooled."""
    below = _budget_line(proofs)
    proofs = sorted(proofs, key=lambda each: each.trial.eps or 0)
    above = np.array([below.y[0], *(_unfooled(proof, attacks) for proof in proofs)])
    return [
        _Line(below.model, below.x, above, np.array([below.y, above])),
        _Line(below.model, below.x, below.y, dashed=True),
    ]


def _unfooled(proof: Series, attacks: list[Series]) -> float:
    """On the proof's own samples and seeds: an accuracy on others could lie below the proved."""
    # What fools a sample within one budget does so within every larger one.
    budget = proof.trial.eps or 0
    within = [s for s in attacks if s.model == proof.model and (s.trial.eps or 0) <= budget]
    shares = []
    for seed, score in proof.scores.items():
        rows, standing = (score.tensors[key].numpy() for key in ("rows", "correct_before"))
        for other in (each.scores[seed].tensors for each in within if seed in each.scores):
            standing = standing & ~np.isin(rows, other["rows"][~other["correct_after"]].numpy())
        shares.append(standing.mean())
    return float(np.mean(shares))


def _budget_line(series: list[Series]) -> _Line:
    series = sorted(series, key=lambda each: each.trial.eps or 0)
    # At 0, the clean accuracy on the attacked samples.
    points = [estimate(series[0], "clean_accuracy")]
    points += [estimate(each, "accuracy") for each in series]
    values = np.array([(point.mean, *point.samples) for point in points if point]).T
    budgets = np.array([0, *(each.trial.eps for each in series)])
    return _Line(series[0].model, budgets, values[0], values[1:])


def certified(found: Findings) -> list[Picture]:
    panels = []
    for place, series in found.blocks().items():
        for title, group in _by_attack([s for s in series if s.trial.attack == "certify"]).items():
            # One set of radii answers every eps.
            lines = [_radius_line(own[0]) for own in grouped(group, lambda s: s.model).values()]
            panels.append(
                _Panel(", ".join(place) + title.removeprefix("CERTIFY"), "L2 radius", lines)
            )
    if not panels:
        return []
    return [Picture("Smoothed models", _draw(panels, "certified accuracy", found.models))]


def _radius_line(series: Series) -> _Line:
    radii = np.concatenate([score.tensors["radius"].numpy() for score in series.scores.values()])
    steps = np.unique(radii.clip(min=0))
    at_least = 1 - np.searchsorted(np.sort(radii), steps) / len(radii)
    # Each radius still counts at its own value, and drops out just after it.
    return _Line(series.model, np.r_[0, steps.repeat(2)], np.r_[at_least.repeat(2), 0])


def losses(found: Findings) -> list[Picture]:
    pictures = []
    for dataset, places in grouped(found.histories, lambda place: place[0]).items():
        panels = []
        for training, own in grouped(places, lambda place: place[1]).items():
            lines = []
            for place in own:
                for key in ("loss", "validation_loss"):
                    values = np.array([history[key] for history in found.histories[place]])
                    if values.size:
                        epochs = np.arange(1, values.shape[1] + 1)
                        band = np.array([values.min(0), values.max(0)])
                        lines.append(_Line(place[2], epochs, values.mean(0), band, key != "loss"))
            panels.append(_Panel(f"{training} training", "epoch", lines))
        pictures.append(Picture(dataset, _draw(panels, "loss", found.models)))
    return pictures


def _draw(panels: Sequence[_Panel], y_label: str, models: list[str]) -> str:
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    # Matplotlib's own font may lack a name's letters, but it only measures with it.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure((3.4 * columns, 2.8 * rows), layout="constrained")
        handles: dict[str, Line2D] = {}
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            for model, x, y, band, dashed in panel.lines:
                index = models.index(model)
                colour = _COLOURS[index % len(_COLOURS)]
                dotted = panel.ticks or (y_label == "loss" and len(x) < 6)
                marker = _MARKERS[index % len(_MARKERS)] if dotted else None
                style: dict[str, Any] = {
                    "color": colour,
                    "marker": marker,
                    "ls": "--" if dashed else "-",
                }
                handles.setdefault(model, *axes.plot(x, y, ms=4, lw=1.4, clip_on=False, **style))
                if band is not None:
                    axes.fill_between(x, *band, color=colour, alpha=0.12, lw=0)
            _label(axes, panel, y_label)
        beside: dict[str, Any] = {
            "loc": "upper left",
            "bbox_to_anchor": (1, 0.95),
            "frameon": False,
        }
        figure.legend(list(handles.values()), list(handles), **beside)
        stream = io.BytesIO()
        figure.savefig(stream, format="svg", bbox_inches="tight", metadata={"Date": None})
    return embedded(stream.getvalue(), "svg+xml")


def _label(axes: Axes, panel: _Panel, y_label: str) -> None:
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=y_label)
    if y_label == "loss":
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if panel.ticks:
        least = min(filter(None, panel.ticks), default=1)
        if max(panel.ticks) > 5 * least:
            axes.set_xscale("symlog", linthresh=least, linscale=0.5)
            axes.minorticks_off()
            axes.set_xlim(-0.1 * least, 1.2 * max(panel.ticks))
        axes.set_xticks(list(panel.ticks), list(panel.ticks.values()))
        axes.tick_params("x", labelrotation=45 * (len(panel.ticks) > 5))
