"""Draws the accuracy of the sync methods: plot.py FIGURES_AS_JSON FILE."""

import json
import sys

from matplotlib import pyplot, rcParams


def main(figures: str, file: str) -> None:
    study = json.loads(figures)
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plot"})
    figure, grid = pyplot.subplots(2, 2, figsize=(9, 6.5), sharex=True, layout="constrained")
    for axes, (title, lines) in zip(grid.flat, study["panels"].items(), strict=True):
        for name, accuracies in lines.items():
            label = f"block momentum, {name}" if "/" in name else name
            axes.plot(study["workers"], accuracies, marker="o", markersize=4, label=label)
        axes.set_xscale("log", base=2)
        axes.set_xticks(study["workers"], map(str, study["workers"]))
        axes.set_title(title)
        axes.grid(alpha=0.3)
    grid[0, 0].legend()
    figure.supxlabel("workers")
    figure.supylabel("test accuracy, %")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
