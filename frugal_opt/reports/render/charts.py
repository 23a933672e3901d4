"""Charts as inline SVG. The shapes stretch to the page's width; their labels are HTML, so they stay legible."""

import math
from collections.abc import Sequence
from html import escape

from frugal_opt.reports.render.terminal import step_name
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import Report, Usage

_WIDTH, _HEIGHT = 1000, 300


def legend(parts: Sequence[str]) -> str:
    items = "".join(f'<li><i class="{part}"></i>{part}</li>' for part in parts)
    return f'<ul class="legend">{items}</ul>'


def bars(rows: Sequence[tuple[str, str, Usage]], budget: int | None = None) -> str:
    """One stacked bar for each (name, detail, usage), on one scale."""
    scale = max(1, budget or 0, *(usage.total for _, _, usage in rows))
    lines = []
    for name, detail, usage in rows:
        shapes, spoken, start = [], [], 0.0
        for part, size in usage._asdict().items():
            if size:
                width = _WIDTH * size / scale
                spoken.append(f"{part} {format_bytes(size)}")
                shapes.append(
                    f'<rect class="{part}" x="{start:.2f}" width="{width:.2f}" height="10">'
                    f"<title>{spoken[-1]}</title></rect>"
                )
                start += width
        if budget:
            shapes.append(f'<path class="limit" d="M{_WIDTH * budget / scale:.2f} -3v16"/>')
        small = f" <small>{escape(detail)}</small>" if detail else ""
        over = " over" if budget and usage.total > budget else ""
        lines.append(
            f'<span class="name">{escape(name)}{small}</span>'
            f'<span class="value{over}">{format_bytes(usage.total)}</span>'
            f'<svg viewBox="0 0 {_WIDTH} 10" preserveAspectRatio="none" role="img" aria-label="{", ".join(spoken)}">'
            f"{''.join(shapes)}</svg>"
        )
    return f'<div class="bars">{"".join(lines)}</div>'


def timeline(report: Report) -> str:
    """Stacked areas, with an equal width for each step."""
    count, ticks = len(report.steps), _ticks(report.peak_bytes)
    points = [
        (_WIDTH * (index + moment.position) / count, moment.usage)
        for index, step in enumerate(report.steps)
        for moment in step.moments
    ]

    def height(size: float) -> float:
        return _HEIGHT * (1 - size / ticks[-1])

    shapes = [f'<path class="grid" d="M0 {height(tick):.1f}H{_WIDTH}"/>' for tick in ticks]
    # What stays lies at the bottom. The tallest outline is painted first, and each lower one over it.
    order = ("other", "weights", "state", "gradients", "activations", "scratch")
    for depth in range(len(order), 0, -1):
        if getattr(report.largest, order[depth - 1]):
            outline = "".join(
                f"H{x:.1f}V{height(sum(getattr(usage, part) for part in order[:depth])):.1f}" for x, usage in points
            )
            shapes.append(
                f'<path class="{order[depth - 1]}" d="M0 {_HEIGHT}{outline}H{_WIDTH}V{_HEIGHT}Z">'
                f"<title>{order[depth - 1]}</title></path>"
            )
    shapes += [f'<path class="divider" d="M{_WIDTH * index / count:.1f} 0V{_HEIGHT}"/>' for index in range(1, count)]

    x, peak = max(points, key=lambda point: point[1].total)
    place = f"left:{100 * x / _WIDTH:.1f}%;top:{100 * height(peak.total) / _HEIGHT:.1f}%"
    side = "flipped" if x > _WIDTH / 2 else ""
    labels = "".join(f"<span>{_tick_label(tick, ticks[-1])}</span>" for tick in reversed(ticks))
    names = "".join(f"<span>{escape(step_name(step.number, step.label))}</span>" for step in report.steps)
    return (
        f'<div class="timeline"><div class="ticks">{labels}</div><div class="plot">'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        f'aria-label="Memory over time, with a peak of {format_bytes(peak.total)}">{"".join(shapes)}</svg>'
        f'<b class="peak {side}" style="{place}"><span>peak {format_bytes(peak.total)}</span></b>'
        f'</div><div class="steps">{names}</div></div>'
    )


def _ticks(peak: int) -> list[float]:
    """Round numbers from zero, with room above the peak for its label."""
    top = max(peak, 10) * 1.1
    power = 10 ** math.floor(math.log10(top / 5))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= top)
    return [spacing * index for index in range(math.ceil(top / spacing) + 1)]


def _tick_label(tick: float, top: float) -> str:
    number, unit = format_bytes(top).split()
    return f"{tick * float(number) / top:g} {unit}" if tick else "0"
