"""The plot of a comparison."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.plots import Metrics, figure_at, label_count, series
from common.run_folder import Summary
from frugal_opt.reports.render.text import format_bytes

from .summary import format_perplexity


def plot_comparison(runs: Sequence[tuple[Summary, Metrics]], path: Path) -> None:
    """Validation curves above, and below them one bar a run for final perplexity, state and peak memory."""
    labels = [textwrap.fill(summary["label"], 30) for summary, _ in runs]
    colours = [f"C{index % 10}" for index in range(len(runs))]
    bars_height = 0.8 + 0.2 * len(runs) * (1 + max(label.count("\n") for label in labels)) + 0.15 * len(runs)
    with figure_at(path, 10, 4 + bars_height) as figure:
        top, bottom = figure.subfigures(2, 1, height_ratios=[4, bars_height])
        _plot_curves(top.subplots(), runs, labels, colours)
        panels = [
            ("Final perplexity", "validation_perplexity", format_perplexity),
            ("Optimizer state", "optimizer_state_bytes", format_bytes),
            ("Peak memory", "peak_memory_bytes", format_bytes),
        ]
        for axes, (title, key, show) in zip(bottom.subplots(1, 3, sharey=True), panels, strict=True):
            values = [summary[key] if summary["status"] == "finished" else 0 for summary, _ in runs]
            texts = [show(run[key]) if run["status"] == "finished" else run["status"] for run, _ in runs]
            axes.bar_label(axes.barh(range(len(runs)), values, color=colours, height=0.7), texts, padding=3)
            axes.set(xticks=[], xlim=(0, 1.35 * (max(values) or 1)), ylim=(len(runs) - 0.5, -0.5))
            axes.set_title(title, loc="left")
            axes.set_yticks(range(len(runs)), labels)
            axes.spines["bottom"].set_visible(False)


def _plot_curves(axes: Any, runs: Sequence[tuple[Summary, Metrics]], labels: list[str], colours: list[str]) -> None:
    from matplotlib.ticker import LogFormatter

    for index, (summary, metrics) in enumerate(runs):
        if summary["status"] == "finished":
            # The untrained model's perplexity would flatten the rest.
            curve = series([row for row in metrics if row["step"]], "tokens", "validation_perplexity")
            style = "-" if index < 10 else "--"
            axes.plot(*curve, style, marker="o", markersize=4, color=colours[index], label=labels[index])
    axes.set_title("Validation perplexity (lower is better)", loc="left")
    label_count(axes, "Training tokens")
    if axes.lines:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
        axes.grid(which="minor", axis="y", alpha=0.25)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
