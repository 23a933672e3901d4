"""The results as Markdown tables."""

from collections import defaultdict
from typing import Any

from benchmarks.peak_memory.settings import LARGE_VOCABULARIES
from frugal_opt.reports.render.text import table

FORMAT_VERSION = 1
TOLERANCE = 0.10


def error_of(row: dict[str, Any]) -> float:
    return row["estimate_bytes"] / row["peak_bytes"] - 1


def by_name(results: dict[str, Any]) -> dict[str, str]:
    """The tables that have any row, under their names in the docs."""
    parts: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in results["rows"]:
        parts["large-vocabulary" if row["model"] in LARGE_VOCABULARIES else "measurements"].append(row)
    return {name: _render(rows) for name, rows in parts.items()}


def _render(measured: list[dict[str, Any]]) -> str:
    models = list(dict.fromkeys(row["model"] for row in measured))
    rows = {(row["setting"], row["model"]): row for row in measured}
    header = ["Setting"]
    for model in models:
        header += [f"{model}: peak, MB", "estimate", "bytes a parameter"]
    lines = [
        [f"`{setting}`", *(cell for model in models for cell in _cells(rows.get((setting, model))))]
        for setting in dict.fromkeys(setting for setting, _ in rows)
    ]
    return table(header, lines, markdown=True)


def _cells(row: dict[str, Any] | None) -> list[str]:
    if row is None or "error" in row:
        return ["failed" if row else "", "", ""]
    estimate = f"{row['estimate_bytes'] / 1e6:.0f} ({error_of(row):+.1%})"
    return [
        f"{row['peak_bytes'] / 1e6:.0f}",
        estimate if abs(error_of(row)) <= TOLERANCE else f"**{estimate}**",
        f"{row['peak_bytes'] / row['parameters']:.2f}",
    ]
