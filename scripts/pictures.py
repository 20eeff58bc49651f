"""Draws the docs' pictures: `python scripts/pictures.py speed|certified|paper CSV`.

The first takes the benchmark's timings.csv, and the others a study's results.csv.
"""

import sys
from pathlib import Path

import pandas
from matplotlib import pyplot, ticker

FOLDER = Path(__file__).parents[1] / "docs/pictures"
COLOURS = {"kan": "#1f6fb2", "mlp": "#d9730d"}


def speed(timings):
    times = timings.pivot(index=["row", "pass"], columns="contender", values="median_ms")
    peers = times.drop(columns=["kanext", "matmul", "nn.Linear"]).min(axis=1)
    ratios = (peers / times.kanext).reset_index(name="ratio")
    kinds = {
        "convolutions": "conv",
        "RBF and RSWAF layers": "rbf|rswaf|fast",
        "B-spline layers": "bspline",
    }
    figure, axes = pyplot.subplots(figsize=(4.6, 2.6), layout="constrained")
    for place, pattern in enumerate(kinds.values()):
        own = ratios.ratio[ratios.row.str.match(pattern)].to_numpy()
        mean = own.prod() ** (1 / len(own))
        spread = [place + (n % 7 - 3) / 20 for n in range(len(own))]
        axes.plot(own, spread, ".", color=COLOURS["kan"], alpha=0.5)
        axes.plot([mean] * 2, [place - 0.25, place + 0.25], color="black")
        axes.text(mean, place + 0.28, f"{mean:.1f}×", ha="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", ylim=(-0.5, 2.6), xlabel="times as fast as the fastest other library")
    axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
    axes.set_yticks(range(3), kinds)
    axes.minorticks_off()
    return figure


def certified(results):
    figure, panels = pyplot.subplots(1, 2, figsize=(4.6, 2.6), sharey=True, layout="constrained")
    for axes, (training, rows) in zip(panels, results.groupby("training", sort=False), strict=True):
        for model, own in rows.groupby("model"):
            above, below = (own[own.attack == name] for name in ("suite", "verify"))
            budgets, colour = 255 * above.eps, COLOURS[model]
            axes.plot(budgets, above.accuracy, "o-", color=colour, ms=3, label=model.upper())
            axes.plot(budgets, below.accuracy, "--", color=colour)
            axes.fill_between(
                budgets, below.accuracy, above.accuracy, color=colour, alpha=0.15, lw=0
            )
        axes.set(title=f"{training} training", xlabel="ε · 255", xticks=budgets, ylim=(0, 1))
    panels[0].set_ylabel("attacked; certified (dashed)")
    panels[0].yaxis.set_major_formatter(ticker.PercentFormatter(1))
    panels[1].legend(frameon=False, loc="lower left")
    return figure


def paper(results):
    figure, grid = pyplot.subplots(1, 3, figsize=(9.5, 3.2), sharey=True, layout="constrained")
    for axes, (dataset, rows) in zip(grid, results.groupby("dataset", sort=False), strict=True):
        for number, (training, own) in enumerate(rows.groupby("training", sort=False)):
            attacked = own[(own.attack == "pgd") & (own.eps == 0.05)]
            places = [n + (number - 1) / 4 for n in range(len(attacked))]
            ends = attacked[["accuracy_low", "accuracy_high"]]
            errors = ends.sub(attacked.accuracy, axis=0).abs().T
            axes.errorbar(
                attacked.accuracy, places, xerr=errors, fmt="os^"[number], ms=4, label=training
            )
        axes.set(title=dataset.upper(), xlabel="accuracy under PGD", xlim=(-0.02, 0.86))
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    grid[0].set_yticks(range(len(attacked)), attacked.model)
    grid[0].invert_yaxis()
    grid[-1].legend(frameon=False, title="training")
    return figure


if __name__ == "__main__":
    name, file = sys.argv[1:]
    style = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with pyplot.rc_context(style | {"svg.fonttype": "none", "svg.hashsalt": "kanext"}):
        draw = {"speed": speed, "certified": certified, "paper": paper}[name]
        draw(pandas.read_csv(file)).savefig(FOLDER / f"{name}.svg", metadata={"Date": None})
