"""One self-contained HTML page for one report or several: no script, and nothing fetched."""

import os
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import NamedTuple

from frugal_opt.reports.render import charts, terminal
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.style import STYLE
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import Report

_ALL_OPEN_UP_TO = 3


class Verdict(NamedTuple):
    """What fits a budget."""

    budget: int
    sentence: str
    code: str = ""
    chosen: Report | None = None


def check_destination(path: str | os.PathLike[str]) -> None:
    """Fails before the work is done, not after it."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"Cannot write the page to {target}: it is a folder. Name a file, such as memory.html.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write the page to {target}: there is no folder {target.parent}. Create it first.")


def write_page(
    path: str | os.PathLike[str],
    reports: Sequence[Report],
    title: str,
    subtitle: str = "",
    verdict: Verdict | None = None,
) -> None:
    # Names from a file system may hold bytes that are not text.
    Path(path).write_text(render(reports, title, subtitle, verdict), encoding="utf-8", errors="replace")


def render(reports: Sequence[Report], title: str, subtitle: str = "", verdict: Verdict | None = None) -> str:
    if not reports:
        raise ValueError("A memory page needs at least one report.")
    budget = verdict.budget if verdict else None
    if verdict and verdict.chosen:
        reports = [replace(verdict.chosen, name=f"{verdict.chosen.name}, set as above"), *reports]
    legend = charts.legend(terminal.parts_in(reports))
    sources = " ".join(dict.fromkeys(f"{report.parameters:,} parameters, {report.source}." for report in reports))
    body = [f"<h1>{escape(title)}</h1>", _soft(f"{sources} {subtitle}")]
    if verdict:
        statements = verdict.code.replace("; ", "\n")
        code = f'<pre tabindex="0">{escape(statements)}</pre>' if statements else ""
        body.append(f'<div class="finding">{escape(verdict.sentence)}{code}</div>')
    else:
        body.append(_finding(reports[0], named=len(reports) > 1))

    body += [
        "<h2>At the peak</h2>",
        _soft(f"The upright line is the budget of {format_bytes(budget)}.") if budget else "",
        legend,
        charts.bars([(report.name, "", report.at_peak) for report in reports], budget),
    ]
    if len(reports) == 1:
        body.append(_details(reports[0], legend, "h2"))
    else:
        body.append("<h2>One by one</h2>")
        for place, report in enumerate(reports):
            is_open = place == 0 or len(reports) <= _ALL_OPEN_UP_TO
            body.append(
                f"<details{' open' if is_open else ''}><summary>{escape(report.name)}</summary>"
                f"{_finding(report)}{_details(report, legend, 'h3')}</details>"
            )
    body += ["<h2>Figures</h2>", _table(*terminal.comparison(reports, budget)), _soft(terminal.LARGEST_NOTE)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _soft(text: str) -> str:
    return f'<p class="soft">{escape(text.strip())}</p>'


def _finding(report: Report, named: bool = False) -> str:
    name = f"<b>{escape(report.name)}.</b> " if named else ""
    return f'<p class="finding">{name}{escape(advice(report))}</p>'


def _details(report: Report, legend: str, heading: str) -> str:
    tensors = [
        (name, " \N{MULTIPLICATION SIGN} ".join(map(str, shape)), usage) for name, shape, usage in report.tensors
    ]
    return (
        f"<{heading}>Timeline, in the order of events</{heading}>{legend}"
        f"{charts.timeline(report)}{''.join(map(_soft, report.notes))}"
        f"<{heading}>Largest tensors, with their gradients and state</{heading}>{charts.bars(tensors)}"
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f'<th scope="col">{escape(cell)}</th>' for cell in header)
    lines = "".join(
        f'<tr><th scope="row">{escape(name)}</th>{"".join(f"<td>{escape(cell)}</td>" for cell in cells)}</tr>'
        for name, *cells in rows
    )
    return f'<div class="scroll" tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>{lines}</tbody></table></div>'
