"""Reads an optimizer as the command line names it: NAME or NAME:KEY=VALUE,KEY=VALUE."""

import ast
import re
from typing import Any

import torch

import frugal_opt
from frugal_opt.optimizer.versions import CHANGED_CLASS, FIRST_RULE

from .errors import InputError

# What an optimizer raises for an option that it cannot take.
OPTION_ERRORS = (ValueError, TypeError, IndexError, ImportError, RuntimeError)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def optimizer_classes() -> dict[str, type[torch.optim.Optimizer]]:
    public = {name: getattr(frugal_opt, name) for name in frugal_opt.__all__}
    ours = {
        name: cls for name, cls in public.items() if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
    }
    return {"AdamW": torch.optim.AdamW, **ours}


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Split NAME or NAME:KEY=VALUE,KEY=VALUE into the class's name and its options."""
    name, _, options = spec.partition(":")
    known = {known.lower(): known for known in optimizer_classes()}
    if name.lower() not in known:
        raise InputError(f"--optimizer {name} is unknown. Choose from {', '.join(known.values())}.")
    return known[name.lower()], parse_options(options) if options else {}


def earlier_defaults(spec: str, settings_version: int) -> list[str]:
    """As KEY=VALUE, the defaults that a run of this version began with, where today's differ and `spec` is silent."""
    name, own = parse_spec(spec)
    earlier = FIRST_RULE if (name, settings_version) == (CHANGED_CLASS, 1) else {}
    return [f"{key}={value}" for key, value in earlier.items() if key not in own]


def parse_options(text: str) -> dict[str, Any]:
    # Only a comma before the next KEY= separates options, so betas=0.9,0.95 needs no quoting.
    pairs = [pair.partition("=") for pair in re.split(r",\s*(?=[A-Za-z_][\w-]*\s*=)", text)]
    options = {}
    for key, _, value in pairs:
        key = key.strip().replace("-", "_")
        if not key.isidentifier() or not value.strip():
            raise InputError(f"Cannot read the optimizer option {text!r}. Write KEY=VALUE, as in rank=8.")
        if key in options:
            raise InputError(f"The optimizer option {key} is given twice in {text!r}.")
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
