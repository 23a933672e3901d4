"""Reports as tables of text."""

import textwrap
from collections.abc import Sequence

from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.reports.report import Budget, Findings, Report, Row, Usage

LARGEST_NOTE = "Each part is shown at its own largest. They do not all coincide, so the peak can be below their sum."
ASSUMPTIONS = (
    "The figures are computed. They agree with peaks measured on CPUs, and no GPU has checked them yet.",
    "The CUDA context and fragmentation are not counted. A budget keeps headroom for them, by a rule of thumb.",
    "DDP is not counted. Unless you step in backward, its buckets hold another copy of the gradients.",
    "A GPU fuses attention where transformers asks it to, no row is padded, and the loop keeps only the loss.",
    "On a GPU our steps run in the Triton kernels. Add --backend torch where they cannot.",
    "torch's AdamW cannot step in backward or change its state's dtype, and neither can the other peers.",
    "LeanMuon cannot step in backward over several passes.",
    "LoRA trains float32 adapters on each linear layer but the head. QLoRA also keeps those layers in 4 bits.",
    "At their defaults, PartitionedOptimizer is AdamW and GaLoreAdamW compresses nothing.",
)
_GLUE = "\N{NO-BREAK SPACE}"


def parts_in(reports: Sequence[Report]) -> tuple[str, ...]:
    return Usage._fields if any(report.largest.other for report in reports) else Usage._fields[:-1]


def comparison(reports: Sequence[Report], budget: Budget | None = None) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each report."""
    parts = parts_in(reports)
    header = ["optimizer", *parts, "peak", "bytes/param", *(["room" if budget.is_unsure else "fits"] if budget else [])]
    rows = [
        [
            report.name,
            *(format_bytes(getattr(report.largest, part)) for part in parts),
            format_bytes(report.peak_bytes),
            f"{report.peak_bytes / max(report.parameters, 1):.2f}",
            *([budget.answer(report.peak_bytes)] if budget else []),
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

    fullest = [(step.name, max((moment.usage for moment in step.moments), key=sum)) for step in report.steps]
    rows = [row(f"peak of {name}", peak, format_bytes(peak.total)) for name, peak in fullest]
    figures = table(["", *parts, "total"], [*rows, row("largest of each part", report.largest, "")])
    return "\n".join([f"{report.name}, {heading(report)}", figures, advice(report), *report.notes])


def estimate_text(model: str, findings: Findings, everything: bool) -> str:
    """It leads with the verdict and a few rows. The rest is one paragraph, unless `everything` is asked for."""
    budget, reports = findings.budget, [row.report for row in findings.rows]
    parts = [
        _wrapped(f"{model}: {heading(findings.classes[0])}. {findings.workload}"),
        _wrapped(*findings.remarks),
        peaks(findings.rows, budget) if budget else table(*comparison(reports)),
        *(f"{title}:\n{program}" for title, program in findings.programs.items()),
    ]
    if not everything:
        others = [report for report in findings.classes if report.name not in [each.name for each in reports]]
        figures = ", ".join(f"{each.name} {format_bytes(each.peak_bytes)}".replace(" ", _GLUE) for each in others)
        hint = "No figure counts DDP. --all shows the parts and the assumptions."
        hint += " --budget 24GB says what fits." * (not budget)
        return "\n\n".join([*parts, _wrapped(f"Other classes, with {findings.flags}: {figures}.", hint)])
    parts += [f"What each saving gives:\n{peaks(findings.savings, budget)}"] if budget else []
    parts.append(f"Every class, with {findings.flags}:\n{table(*comparison(findings.classes, budget))}\n{LARGEST_NOTE}")
    return "\n\n".join([*parts, _wrapped("Assumptions:", *(f"- {each}" for each in ASSUMPTIONS))])


def _wrapped(*paragraphs: str) -> str:
    lines = (textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False) for text in paragraphs)
    return "\n".join(lines).replace(_GLUE, " ")


def peaks(rows: Sequence[Row], budget: Budget, models: Sequence[str] = ()) -> str:
    """Each row is named by its optimizer, or else by its model."""
    cells = [
        [name, f"{format_bytes(report.peak_bytes):>9}", budget.answer(report.peak_bytes), settings]
        for name, (report, settings) in zip(models or [row.report.name for row in rows], rows, strict=True)
    ]
    header = ["model" if models else "optimizer", f"{'peak':>9}", "room" if budget.is_unsure else "fits", "with"]
    return table(header, cells, right_from=4)
