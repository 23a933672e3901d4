"""Sizes and tables for the terminal and for Markdown."""

from collections.abc import Sequence

# A cell stays text: it neither ends early nor opens a tag.
_ESCAPES = str.maketrans({"|": r"\|", "<": r"\<"})


def format_bytes(count: float) -> str:
    """In decimal units: 1 GB is 10 ** 9 bytes."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


def format_budget(count: int) -> str:
    """A card's size is a round number of GiB."""
    return format_bytes(count) if count % 2**29 else f"{count / 2**30:g} GiB ({format_bytes(count)})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right_from: int = 1, markdown: bool = False) -> str:
    """Columns from `right_from` on are aligned to the right. Markdown lines up in a terminal too."""
    lines = [[cell.translate(_ESCAPES) if markdown else cell for cell in line] for line in (header, *rows)]
    widths = [max(3 if markdown else 0, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = [":" if markdown and place >= right_from else "" for place in range(len(widths))]
    lines.insert(1, [end.rjust(width, "-") for end, width in zip(rule, widths, strict=True)])

    def joined(cells: Sequence[str]) -> str:
        aligned = (
            cell.rjust(width) if place >= right_from else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(aligned)} |" if markdown else "  ".join(aligned).rstrip()

    return "\n".join(map(joined, lines))
