"""What `frugal-opt memory` prints."""

import textwrap
from collections.abc import Sequence

from frugal_opt.reports.render import terminal
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.reports.report import Budget, Findings, Row

_WIDTH = 120
_GLUE = "\N{NO-BREAK SPACE}"


def estimate_text(model: str, findings: Findings, everything: bool) -> str:
    """It leads with the verdict and a few rows. The rest is one paragraph, unless `everything` is asked for."""
    verdict, reports = findings.verdict, [row.report for row in findings.rows]
    flags = "" if verdict else f" With {findings.flags}."
    parts = [_wrapped(f"{model}: {terminal.heading(findings.classes[0])}. {findings.workload}{flags}")]
    if verdict:
        parts += ["\n".join(map(_wrapped, [verdict.sentence, *verdict.remarks])), _peaks(findings.rows, verdict.budget)]
        parts += [f"{heading}:\n{program}" for heading, program in verdict.programs.items()]
    else:
        parts += [table(*terminal.comparison(reports)), _wrapped(f"{reports[0].name}: {advice(reports[0])}")]

    if not everything:
        others = [report for report in findings.classes if report.name not in [each.name for each in reports]]
        peaks = ", ".join(f"{each.name} {format_bytes(each.peak_bytes)}".replace(" ", _GLUE) for each in others)
        hint = "No figure counts DDP. --all shows the parts and the assumptions."
        hint += " --budget 24GB says what fits." * (not verdict)
        lines = [*reports[0].notes, f"Other classes, with {findings.flags}: {peaks}.", hint]
        return "\n\n".join([*parts, "\n".join(map(_wrapped, lines)).replace(_GLUE, " ")])
    if verdict:
        parts.append(f"What each saving gives:\n{_peaks(findings.savings, verdict.budget)}")
    figures = terminal.comparison(findings.classes, verdict.budget.usable if verdict else None)
    parts.append(f"Every class, with {findings.flags}:\n{table(*figures)}\n{terminal.LARGEST_NOTE}")
    return "\n\n".join([*parts, "\n".join(["Assumptions:", *(_wrapped(f"- {each}") for each in findings.assumptions)])])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _peaks(rows: Sequence[Row], budget: Budget) -> str:
    peaks = [format_bytes(report.peak_bytes) for report, _ in rows]
    width = max(map(len, peaks))
    cells = [
        [report.name, peak.rjust(width), "yes" if report.peak_bytes <= budget.usable else "no", settings]
        for (report, settings), peak in zip(rows, peaks, strict=True)
    ]
    return table(["optimizer", "peak".rjust(width), "fits", "with"], cells, right_from=4)
