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


def step_name(number: int, label: str) -> str:
    return f"step {number} ({label})" if label else f"step {number}"


def profile_text(report: Report) -> str:
    parts = parts_in([report])

    def row(name: str, usage: Usage, total: str) -> list[str]:
        return [name, *(format_bytes(getattr(usage, part)) for part in parts), total]

    rows = []
    for number, label, moments in report.steps:
        peak = max((moment.usage for moment in moments), key=sum)
        rows.append(row(f"peak of {step_name(number, label)}", peak, format_bytes(peak.total)))
    rows.append(row("largest of each part", report.largest, ""))
    heading = f"{report.name}, {report.parameters:,} parameters, {report.source}"
    return "\n".join([heading, table(["", *parts, "total"], rows), advice(report), *report.notes])
