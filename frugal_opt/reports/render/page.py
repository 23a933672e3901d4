"""One self-contained HTML page for one report or several: no script, and nothing fetched."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frugal_opt.reports.render import terminal
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import Findings, Report, Row, Usage


def check_destination(path: str | os.PathLike[str]) -> None:
    """Fails before the work is done, not after it."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"Cannot write the page to {target}: it is a folder. Name a file, such as memory.html.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write the page to {target}: there is no folder {target.parent}. Create it first.")


def write_page(path: str | os.PathLike[str], reports: Sequence[Report], title: str, subtitle: str = "") -> None:
    _write(path, "page.html", title=title, subtitle=subtitle, reports=reports, rows=list(map(Row, reports)))


def write_estimate(path: str | os.PathLike[str], findings: Findings, title: str) -> None:
    _write(path, "estimate.html", title=title, findings=findings)


def _write(path: str | os.PathLike[str], template: str, **content: Any) -> None:
    import jinja2

    loader, strict = jinja2.PackageLoader(__package__), jinja2.StrictUndefined
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=strict, trim_blocks=True)
    environment.filters.update(
        bytes=format_bytes,
        heading=terminal.heading,
        row_bar=lambda row: (row.report.name, row.settings, row.report.at_peak),
        tensor_bar=lambda tensor: (tensor.name, " \N{MULTIPLICATION SIGN} ".join(map(str, tensor.shape)), tensor.usage),
    )
    environment.globals.update(
        advice=advice,
        axis_ticks=_axis_ticks,
        spread_over_width=_spread_over_width,
        parts_in=terminal.parts_in,
        comparison=terminal.comparison,
        assumptions=terminal.ASSUMPTIONS,
        largest_note=terminal.LARGEST_NOTE,
    )
    # Names from a file system may hold bytes that are not text.
    Path(path).write_text(environment.get_template(template).render(content), encoding="utf-8", errors="replace")


def _spread_over_width(report: Report) -> list[tuple[float, Usage]]:
    """Each moment's place from 0 to 1."""
    steps = list(enumerate(report.steps))
    return [((index + at) / len(steps), usage) for index, step in steps for at, _, usage in step.moments]


def _axis_ticks(peak: int) -> dict[float, str]:
    """Round numbers from zero and their labels, with room above the peak for its own."""
    least = max(peak, 10) * 1.1
    power = 10 ** math.floor(math.log10(least / 5))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= least)
    ticks = [spacing * index for index in range(math.ceil(least / spacing) + 1)]
    number, unit = format_bytes(ticks[-1]).split()
    return {tick: f"{tick * float(number) / ticks[-1]:g} {unit}" if tick else "0" for tick in ticks}
