"""The closing table and summary, as Markdown."""

from statistics import geometric_mean

from bench import targets
from bench.results import KANEXT, LINEAR, MATMUL, peer_names

PASS_TITLES = {"forward": "forward", "input gradient": "+ input grad", "backward": "+ backward"}
MISS = " ✗"
LEGEND = (
    "Times are kanext's medians. A ratio is the other's time over kanext's, so above 1 kanext is "
    "faster: × peer for the fastest peer, × mm / lin for the bare matmul and nn.Linear (or the "
    "bare convolution and nn.Conv). Peak MB is "
    f"for a full backward.{MISS} marks a missed target, and ? a median (kanext's or the peer's) "
    "over 1.5 times its best sample. ekan is efficient-kan; -c is torch.compile."
)


def lines(results, device):
    tools = [result for result in results if result.family in targets.TOOL_FAMILIES]
    layers = [result for result in results if result not in tools]
    text = (
        [*_table(layers, device), "", LEGEND, "", *_summary(layers, device), ""] if layers else []
    )
    return text + ([*_tools_table(tools), ""] if tools else [])


def _tools_table(results):
    body = []
    for result in results:
        if race := result.races.get("call"):
            cells = [_number(1e3 * race.seconds(name)) for name in (KANEXT, "pykan")]
            cells += [
                _number(race.speedup("pykan")),
                " / ".join(f"{result.errors[name]:.1e}" for name in (KANEXT, "pykan")),
            ]
        else:
            cells = [f"peak {result.peaks[KANEXT] / 1e6:.0f} MB", "", "", ""]
        body.append([result.name + MISS * targets.tool_missed(result), *cells])
    return markdown(["row", "kanext ms", "pykan ms", "×", "RMSE: kanext / pykan"], body)


def _table(results, device):
    header = ["row"]
    for title in PASS_TITLES.values():
        header += [f"{title} ms", "× peer", "× mm / lin"]
    header.append("peak MB: kanext / peer / lin")
    body = []
    for result in results:
        cells = [result.name]
        for label in PASS_TITLES:
            race = result.races.get(label)
            cells += _race_cells(result, race, device) if race else ["", "", ""]
        body.append([*cells, _memory_cell(result)])
    return markdown(header, body)


def markdown(header, body):
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (header, rule, *body)]


def _race_cells(result, race, device):
    def ratio(name):
        return _number(race.speedup(name)) if name in race.samples else "-"

    # The end-to-end target is set against the eager peer, so those rows show both forms.
    shown = peer_names(race.samples) if result.family == "end-to-end" else [race.fastest_peer]
    peers = ", ".join(f"{ratio(name)} {_short(name)}" for name in shown if name) or "no peer"
    unsteady = any(race.unsteady(name) for name in (KANEXT, *shown) if name)
    return [
        _number(1e3 * race.seconds(KANEXT)) + " ?" * unsteady,
        peers + MISS * targets.race_missed(result, race, device),
        f"{ratio(MATMUL)} / {ratio(LINEAR)}",
    ]


def _memory_cell(result):
    if not result.peaks:
        return ""
    names = [KANEXT, next(iter(peer_names(result.peaks)), None), LINEAR]
    sizes = [f"{result.peaks[name] / 1e6:.1f}" if name else "-" for name in names]
    return " / ".join(sizes) + MISS * targets.memory_missed(result)


def _summary(results, device):
    """For each basis family, the geometric mean and the worst of the ratios to the fastest peer."""
    summary = []
    families = {
        family: [result for result in results if result.family == family]
        for family in ("bspline", "rbf", "rswaf", "convolution")
    }
    if device.type == "cuda":
        families["float32"] = [r for r in results if targets.is_large_float32(r.row)]
    for family, members in families.items():
        ratios = [
            (race.speedup(race.fastest_peer), result.name, label)
            for result in members
            for label, race in result.races.items()
            if race.fastest_peer
        ]
        if not ratios:
            continue
        mean = geometric_mean(ratio for ratio, _, _ in ratios)
        by_pass = ", ".join(
            f"{label} {_number(geometric_mean(r for r, _, other in ratios if other == label))}"
            for label in PASS_TITLES
        )
        worst, name, label = min(ratios)
        summary.append(
            f"- {family}: geometric mean {_number(mean)}×"
            f"{MISS * targets.mean_missed(family, mean, device)} ({by_pass}); "
            f"worst {_number(worst)}× ({name}, {label})"
        )
    if kept := [(r.kept["efficient-kan"] / r.kept[KANEXT], r.name) for r in results if r.kept]:
        ratio, name = min(kept)
        summary.append(
            f"- Activations kept for backward: efficient-kan's are at least {_number(ratio)}× "
            f"kanext's{MISS * (ratio < targets.ACTIVATION_RATIO)} ({name})"
        )
    return summary


def _short(name):
    return name.replace("efficient-kan", "ekan").replace("-compiled", "-c")


def _number(value):
    """About three digits, never in exponent form."""
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:.{decimals}f}"
