"""Reports as tables of text."""

from collections.abc import Sequence

from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.reports.report import Report, Usage

LARGEST_NOTE = "Each part is shown at its own largest. They do not all coincide, so the peak can be below their sum."


def parts_in(reports: Sequence[Report]) -> tuple[str, ...]:
    return Usage._fields if any(report.largest.other for report in reports) else Usage._fields[:-1]


def comparison(reports: Sequence[Report], budget: int | None = None) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each report."""
    parts = parts_in(reports)
    header = ["optimizer", *parts, "peak", "bytes/param", *(["fits"] if budget else [])]
    rows = [
        [
            report.name,
            *(format_bytes(getattr(report.largest, part)) for part in parts),
            format_bytes(report.peak_bytes),
            f"{report.peak_bytes / max(report.parameters, 1):.2f}",
            *(["yes" if report.peak_bytes <= budget else "no"] if budget else []),
        ]
        for report in reports
    ]
    return header, rows


def heading(report: Report) -> str:
    return f"{report.parameters:,} parameters, {report.source}"


def profile_text(report: Report) -> str:
    parts = parts_in([report])

    def row(name: str, usage: Usage, total: str) -> list[str]:
        return [name, *(format_bytes(getattr(usage, part)) for part in parts), total]

    peaks = [(step.name, max((moment.usage for moment in step.moments), key=sum)) for step in report.steps]
    rows = [row(f"peak of {name}", peak, format_bytes(peak.total)) for name, peak in peaks]
    figures = table(["", *parts, "total"], [*rows, row("largest of each part", report.largest, "")])
    return "\n".join([f"{report.name}, {heading(report)}", figures, advice(report), *report.notes])
