"""Several optimizers on the same weights and batches, each an ordinary run in a folder of its own, and their plot."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from common import ranks, storage
from common.optimizer_spec import parse_spec
from common.plots import Metrics, figure_at, label_count, series
from common.run_folder import RunFolder, Summary
from corpus.token_cache import Corpus
from frugal_opt.reports.render.text import format_bytes

from .memory_page import write_comparison_page
from .processes import run_in_processes
from .settings import RunPlan
from .summary import format_perplexity, format_table

Trainer = Callable[[RunFolder, RunPlan, Corpus, int], Summary]


def compare(train: Trainer, folder: RunFolder, plan: RunPlan, corpus: Corpus) -> list[Summary]:
    """Train the runs that have not ended, then write the table and the plot. A failed run is tried again on resume."""
    specs = plan.settings.optimizer
    runs = {spec: RunFolder(folder.path / name) for spec, name in zip(specs, folder_names(specs), strict=True)}
    pending = [spec for spec in specs if ranks.on_first(runs[spec].read_summary) is None]
    plans = {spec: replace(plan, settings=replace(plan.settings, optimizer=(spec,))) for spec in pending}
    calls = [(train, runs[spec], plans[spec], corpus) for spec in pending]
    errors = {}
    if ranks.are_joined():  # the ranks stay together, and take the runs in turn
        for call in calls:
            _train_member(*call, slot=0)
    else:
        errors = dict(zip(pending, run_in_processes(_train_member, calls, plan.settings.jobs or 1), strict=True))
    return ranks.on_first(_report, folder, runs, errors, plan)


def _report(folder: RunFolder, runs: dict[str, RunFolder], errors: dict[str, Any], plan: RunPlan) -> list[Summary]:
    results = []
    for spec, run in runs.items():
        summary = run.read_summary()
        failure = {"status": "failed", "reason": errors.get(spec), "label": spec, "optimizer": parse_spec(spec)[0]}
        results.append(({**(summary or failure), "folder": run.path.name}, run.read_metrics() if summary else []))
    summaries = [summary for summary, _ in results]
    storage.write_text(folder.path / "comparison.md", format_table(summaries))
    plot_comparison(results, folder.path / "comparison.png")
    write_comparison_page(folder, list(runs.values()), plan.settings)
    folder.write_summary({"runs": summaries})
    return summaries


def folder_names(specs: tuple[str, ...]) -> list[str]:
    """The class's name, numbered from its second use on."""
    names = [parse_spec(spec)[0] for spec in specs]
    uses = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if use == 1 else f"{name}-{use}" for name, use in zip(names, uses, strict=True)]


def _train_member(train: Trainer, run: RunFolder, plan: RunPlan, corpus: Corpus, slot: int) -> None:
    with ranks.held_by_first(run.locked()):
        ranks.on_first(run.write_settings, asdict(plan))
        train(run, plan, corpus, slot)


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
