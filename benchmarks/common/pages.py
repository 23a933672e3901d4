"""Fills the docs with stored results."""

import re
from collections.abc import Callable
from pathlib import Path

from frugal_opt.reports.render.text import table


def table_of(rows: list[dict[str, str]]) -> str:
    """Each row has its cells under their columns' titles. A column that no row fills is left out."""
    titles = dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row)
    header = [title for title in titles if any(row.get(title) for row in rows)]
    return table(header, [[row.get(title, "") for title in header] for row in rows], markdown=True)


def filled_page(page: Path, text_of: Callable[[str], str], names: str = r"[\w.-]+") -> str:
    """The page's text, with `text_of(NAME)` between each `<!-- NAME -->` that `names` matches and `<!-- end -->`."""
    marked = re.compile(rf"<!-- ({names}) -->.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda found: f"<!-- {found[1]} -->\n{text_of(found[1])}\n<!-- end -->", page.read_text("utf-8"))
