"""Figures, and the loss curves of a run."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import storage

Metrics = list[dict[str, Any]]


@contextmanager
def figure_at(path: Path, width: float, height: float) -> Iterator[Any]:
    # Imported late, to stay out of the measured peak. Figure needs no display, unlike pyplot.
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with storage.atomic(path) as partial:
            figure.savefig(partial, format="png", dpi=120)


def series(metrics: Metrics, across: str, key: str) -> tuple[list[int], list[float]]:
    rows = [row for row in metrics if row.get(key) is not None]
    return [row[across] for row in rows], [row[key] for row in rows]


def label_count(axes: Any, label: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(integer=True), label_text=label)
    axes.grid(alpha=0.25)


def plot_loss(metrics: Metrics, across: str, validation_key: str, title: str, path: Path) -> None:
    with figure_at(path, 7, 4.2) as figure:
        axes = figure.subplots()
        axes.plot(*series(metrics, across, "loss"), ".-", markersize=2, linewidth=0.8, alpha=0.6, label="Training")
        axes.plot(*series(metrics, across, validation_key), marker="o", label="Validation")
        axes.set(title=textwrap.fill(title, 70), ylabel="Loss")
        label_count(axes, across.capitalize())
        axes.legend(frameon=False)
