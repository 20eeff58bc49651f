"""The report's tables."""

from statistics import fmean
from typing import Any

from kanext.metrics import Metric
from kanext.study.report.findings import Findings, Series, grouped
from kanext.study.report.formats import Sheet, Table
from kanext.study.report.statistics import (
    Difference,
    Estimate,
    Interval,
    difference,
    estimate,
    holm,
)

_METRICS: dict[Metric, str] = {
    "accuracy": "Acc %",
    "sar": "SAR %",
    "sar_correct": "SAR* %",
    "doc": "DoC",
}
_LEVEL = 0.05
_ABREAST = 4  # models in one table of the overview


def data(found: Findings) -> Table:
    keys = {
        "samples": "Samples",
        "distinct": "Distinct",
        "copies": "With a copy in train",
        "tracks": "With a track in train",
    }
    records = [
        {"dataset": name, "split": split, "classes": len(facts.classes)}
        | {key: counts.get(key) for key in keys}
        for name, facts in found.record.datasets.items()
        for split, counts in facts.splits.items()
    ]
    rows = [["" if value is None else str(value) for value in r.values()] for r in records]
    header = ["Data set", "Split", "Classes", *keys.values()]
    return Table([Sheet("Samples and duplicates", header, rows, 2)], records)


def models(found: Findings) -> Table:
    records, rows = [], []
    for place, histories in found.histories.items():
        first, loss = histories[0], fmean(history["loss"][-1] for history in histories)
        facts = dict(zip(("dataset", "training", "model"), place, strict=True)) | {
            "parameters": int(first["parameters"]),
            "epochs": len(first["loss"]),
            "seeds": len(histories),
        }
        seconds = fmean(sum(history["seconds"]) for history in histories)
        records.append(facts | {"loss": loss, "seconds": seconds})
        rows.append([*map(str, facts.values()), f"{loss:.3f}", f"{seconds:.1f}"])
    header = ["Data set", "Training", "Model", "Parameters", "Epochs", "Seeds", "Loss", "Seconds"]
    return Table([Sheet("Models and their training", header, rows, 3)], records)


def overview(found: Findings) -> Table:
    """The paper's layout: a column for each model."""
    sheets, records = [], []
    for dataset, series in grouped(found.series, lambda each: each.dataset).items():
        rows = []
        for (training, _), group in grouped(series, lambda s: (s.training, s.trial)).items():
            cells = dict.fromkeys(found.models, "")
            for each in group:
                means = {
                    m: e.mean if e else None
                    for m, e in _estimates(each).items()
                    if m != "sar_correct"
                }
                numbers = [_number(mean, m) for m, mean in means.items() if mean is not None]
                cells[each.model] = " / ".join(numbers)
                cells[each.model] += " (!)" * bool(each.checks)
                if (seeds := len(each.scores)) < found.seeds:  # unlike the means beside it
                    cells[each.model] += f" ({seeds} of {found.seeds} seeds)"
                doubts = {"seeds": seeds, "warnings": " ".join(each.checks)}
                records.append(_identity(each) | {"n": each.n} | means | doubts)
            first = group[0]
            rows.append([training, first.label, str(first.n), *cells.values()])
        for start in range(0, len(found.models), _ABREAST):
            header = ["Training", "Attack", "n", *found.models[start:][:_ABREAST]]
            part = [row[:3] + row[3 + start :][:_ABREAST] for row in rows]
            sheets.append(Sheet(f"{dataset}: Acc % / SAR % / DoC", header, part, 2))
    return Table(sheets, records)


def results(found: Findings) -> Table:
    sheets, records = [], []
    for (dataset, training), series in found.blocks().items():
        rows, several = [], any(len(each.scores) > 1 for each in series)
        for each in series:
            sizes = {"n": each.n, "seeds": len(each.scores)}
            row = [each.label + " (!)" * bool(each.checks), each.model, *map(str, sizes.values())]
            record = _identity(each) | sizes
            for metric, value in _estimates(each).items():
                row += _cells(value, metric, seeds=several and metric != "sar_correct")
                record |= _fields(metric, value)
            rows.append(row)
            records.append(record | {"warnings": " ".join(each.checks)})
        header = ["Attack", "Model", "n", "Seeds"]
        for metric, name in _METRICS.items():
            header += [name, *["over seeds"] * (several and metric != "sar_correct")]
        sheets.append(Sheet(f"{dataset}, {training} training", header, rows, 2))
    return Table(sheets, records)


def comparisons(found: Findings) -> Table:
    pairs = [
        (first, second, gap)
        for group in grouped(found.series, lambda s: (s.dataset, s.training, s.trial)).values()
        for first in group
        for second in group
        if second.model in found.against[first.model] and (gap := difference(first, second))
    ]
    several = any(gap.seeds > 1 for _, _, gap in pairs)
    header = ["Attack", "Model", "Against", "Ahead", "n", "Seeds", "Acc %", "Its acc %"]
    header += ["Difference", *["over seeds"] * several, "p samples", *["p seeds"] * several]
    sheets: dict[str, Sheet] = {}
    records = []
    for (first, second, gap), p in zip(pairs, holm([g.p_samples for *_, g in pairs]), strict=True):
        ahead, checks = _ahead(first, second, gap, p), sorted({*first.checks, *second.checks})
        title = f"{first.dataset}, {first.training} training"
        sheets.setdefault(title, Sheet(title, header, [], 4)).rows.append(
            [
                first.label + " (!)" * bool(checks),
                *(first.model, second.model, ahead, str(gap.n), str(gap.seeds)),
                *(_number(accuracy, "accuracy") for accuracy in gap.accuracies),
                *_cells(gap.estimate, "accuracy", seeds=several),
                *(_chance(value) for value in [p, *[gap.p_seeds] * several]),
            ]
        )
        records.append(
            _identity(first)
            | {"against": second.model, "n": gap.n, "seeds": gap.seeds}
            | dict(zip(("accuracy", "against_accuracy"), gap.accuracies, strict=True))
            | _fields("difference", gap.estimate)
            | {"p_samples": gap.p_samples, "p_samples_holm": p, "p_seeds": gap.p_seeds}
            | {"ahead": ahead, "warnings": " ".join(checks)}
        )
    return Table(list(sheets.values()), records)


def _ahead(first: Series, second: Series, gap: Difference, adjusted: float) -> str:
    if adjusted >= _LEVEL or (gap.p_seeds is not None and gap.p_seeds >= _LEVEL):
        return ""
    return first.model if gap.estimate.mean > 0 else second.model


def _estimates(series: Series) -> dict[Metric, Estimate | None]:
    attacked = series.trial.attack != "none" and not series.trial.is_proof
    return {m: estimate(series, m) if attacked or m == "accuracy" else None for m in _METRICS}


def _identity(series: Series) -> dict[str, Any]:
    names = {"dataset": series.dataset, "model": series.model, "training": series.training}
    return names | series.trial.model_dump(include={"attack", "eps", "settings"})


def _fields(name: str, value: Estimate | None) -> dict[str, float | None]:
    keys = [name + end for end in ("", "_low", "_high", "_seeds_low", "_seeds_high")]
    if value is None:
        return dict.fromkeys(keys)
    return dict(
        zip(keys, (value.mean, *value.samples, *(value.seeds or (None, None))), strict=True)
    )


def _cells(value: Estimate | None, metric: Metric, *, seeds: bool) -> list[str]:
    if value is None:
        return [""] * (1 + seeds)
    mean = f"{_number(value.mean, metric)} {_interval(value.samples, metric)}"
    return [mean, *[_interval(value.seeds, metric) or "n/a"] * seeds]


def _number(value: float, metric: Metric) -> str:
    return f"{value:.3f}" if metric == "doc" else f"{100 * value:z.2f}"


def _interval(ends: Interval | None, metric: Metric) -> str:
    return "" if ends is None else "({}, {})".format(*(_number(end, metric) for end in ends))


def _chance(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
