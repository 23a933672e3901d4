"""An optimizer as a configuration gives it: a class's name, and its options as text."""

import ast
import re
from typing import Any

from frugal_opt.optimizer import PartitionedOptimizer
from frugal_opt.presets.table import CLASSES

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def class_named(name: str) -> type[PartitionedOptimizer]:
    """In any letter case, and with or without underscores: `lean_adamw` is LeanAdamW."""
    folded = {known.lower(): cls for known, cls in CLASSES.items()}
    if cls := folded.get(name.strip().replace("_", "").lower()):
        return cls
    raise ValueError(f"frugal_opt has no optimizer {name!r}. Choose from {', '.join(CLASSES)}.")


def parse_options(text: str) -> dict[str, Any]:
    """Reads KEY=VALUE,KEY=VALUE."""
    # Only a comma before the next KEY= separates options, so betas=0.9,0.95 needs no quoting.
    pairs = [pair.partition("=") for pair in re.split(r",\s*(?=[A-Za-z_][\w-]*\s*=)", text)]
    options = {}
    for key, _, value in pairs:
        key = key.strip().replace("-", "_")
        if not key.isidentifier() or not value.strip():
            raise ValueError(f"Cannot read the optimizer option {text!r}. Write KEY=VALUE, as in rank=8.")
        if key in options:
            raise ValueError(f"The optimizer option {key} is given twice in {text!r}.")
        options[key] = _parse_value(value.strip())
    return options


def _parse_value(text: str) -> Any:
    """A Python literal, or else bare words: `power` is a string and `[a.b,c]` a list of two."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if "," in text or text.startswith("["):
            return [_parse_value(item.strip()) for item in re.split(r"[][(),]", text) if item.strip()]
        return text
