"""The results as a Markdown table."""

from typing import Any

from frugal_opt.reports.render.text import table

FORMAT_VERSION = 1
TOLERANCE = 0.10


def error_of(row: dict[str, Any]) -> float:
    return row["estimate_bytes"] / row["peak_bytes"] - 1


def render(results: dict[str, Any]) -> str:
    models = list(dict.fromkeys(row["model"] for row in results["rows"]))
    rows = {(row["setting"], row["model"]): row for row in results["rows"]}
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
