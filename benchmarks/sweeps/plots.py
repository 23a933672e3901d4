"""The comparison's three plots: perplexity against state, tokens and rate."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.sweeps.runs import Results
from benchmarks.sweeps.studies import ADAMW, LEAN, LOW_BETA, TWO_RATES, Entry
from benchmarks.sweeps.tables import bytes_a_parameter
from pretraining.plots import figure_at, label_tokens

_COLOURS = {LEAN: "#d1495b", ADAMW: "#222222", TWO_RATES: "#222222", LOW_BETA: "#222222"}
_OTHER_COLOURS = ("C0", "C1", "C2", "C4", "C5", "C6", "C7", "C8", "C9", "navy", "darkgreen", "indigo")
_DASHES = {ADAMW: ":", LOW_BETA: "--"}
_PERPLEXITY = "Validation perplexity (lower is better)"


def draw_all(results: Results, entries: dict[str, Entry], folder: Path) -> None:
    others = iter(_OTHER_COLOURS)
    styles = {
        label: {
            "color": _COLOURS.get(label) or next(others),
            "linestyle": _DASHES.get(label, "-"),
            "linewidth": 2.5 if label == LEAN else 1.2,
            "label": label,
        }
        for label in entries
    }
    for name, draw in {"state": _against_state, "tokens": _against_tokens, "rate": _against_rate}.items():
        with figure_at(folder / f"perplexity-{name}.png", 8, 4.6) as figure:
            axes = figure.subplots()
            draw(axes, results, entries, styles)
            axes.set_ylabel(_PERPLEXITY)
            axes.grid(alpha=0.25)


def _plain_ticks(axis: Any, ticks: list[float]) -> None:
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def _against_state(axes: Any, results: Results, entries: dict[str, Entry], styles: dict[str, Any]) -> None:
    points = {}
    for label, (_, seeds) in entries.items():
        values = [results.perplexity(run) for run in seeds]
        size, mean = bytes_a_parameter(results, seeds[0]), statistics.mean(values)
        spread = [[mean - min(values)], [max(values) - mean]]
        axes.errorbar(size, mean, spread, fmt="o", color=styles[label]["color"], markersize=8 if label == LEAN else 5)
        points[label] = (size, mean)
    axes.set(
        xscale="log",
        xlim=(min(size for size, _ in points.values()) / 1.4, 150),
        xlabel="Optimizer state, bytes a parameter",
    )
    _plain_ticks(axes.xaxis, [0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8])

    # Crowded points get their names in a column at the right, each at least a line above the one before.
    bottom, top = axes.get_ylim()
    height = bottom
    for label, (size, mean) in sorted(points.items(), key=lambda item: item[1][1]):
        style = {"color": styles[label]["color"], "va": "center"}
        if size < 1:
            weight = "bold" if label == LEAN else "normal"
            axes.annotate(label, (size, mean), (8, 0), textcoords="offset points", weight=weight, **style)
        else:
            height = max(mean, height + (top - bottom) / 24)
            line = {"arrowstyle": "-", "color": style["color"], "alpha": 0.3, "relpos": (0, 0.5)}
            axes.annotate(label, (size, mean), (11, height), arrowprops=line, fontsize=9, **style)
    axes.set_title("A LLaMA of 0.86M parameters on 1.2M tokens: three seeds at the best rate", loc="left", fontsize=10)


def _against_tokens(axes: Any, results: Results, entries: dict[str, Entry], styles: dict[str, Any]) -> None:
    for label, (_, seeds) in entries.items():
        curves = [results[run]["curve"] for run in seeds if run.validations > 1]
        points = [(each[0][0], statistics.mean(value for _, value in each)) for each in zip(*curves, strict=True)]
        axes.plot(*zip(*points, strict=True), **styles[label])
    _finish_lines(axes)
    label_tokens(axes)


def _against_rate(axes: Any, results: Results, entries: dict[str, Entry], styles: dict[str, Any]) -> None:
    for label, (grid, _) in entries.items():
        axes.plot([run.lr for run in grid], [results.perplexity(run) for run in grid], marker=".", **styles[label])
    _finish_lines(axes)
    axes.set(xscale="log", xlabel="Peak rate of the layers")
    _plain_ticks(axes.xaxis, [0.001, 0.003, 0.01, 0.03, 0.1])


def _finish_lines(axes: Any) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    _plain_ticks(axes.yaxis, [tick for tick in (30, 35, 40, 50, 60, 80, 100, 150, 200) if low <= tick <= high])
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
