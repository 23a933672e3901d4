"""Fills the docs with stored results."""

import re
from collections.abc import Callable
from pathlib import Path


def filled_page(page: Path, text_of: Callable[[str], str], names: str = r"[\w.-]+") -> str:
    """The page's text, with `text_of(NAME)` between each `<!-- NAME -->` that `names` matches and `<!-- end -->`."""
    marked = re.compile(rf"<!-- ({names}) -->.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda found: f"<!-- {found[1]} -->\n{text_of(found[1])}\n<!-- end -->", page.read_text("utf-8"))
