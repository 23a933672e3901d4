"""Reads an optimizer as the command line names it: NAME or NAME:KEY=VALUE,KEY=VALUE."""

import math
from typing import Any

from torch.optim import AdamW, Optimizer

import frugal_opt
from frugal_opt.interop import by_name

from .errors import InputError

# What an optimizer raises for an option that it cannot take.
OPTION_ERRORS = (ValueError, TypeError, IndexError, ImportError, RuntimeError)


def optimizer_classes() -> dict[str, type[Optimizer]]:
    public = {"AdamW": AdamW} | {name: getattr(frugal_opt, name) for name in frugal_opt.__all__}
    return {name: cls for name, cls in public.items() if isinstance(cls, type) and issubclass(cls, Optimizer)}


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Split NAME or NAME:KEY=VALUE,KEY=VALUE into the class's name and its options."""
    name, _, options = spec.partition(":")
    known = {known.lower(): known for known in optimizer_classes()}
    if name.lower() not in known:
        raise InputError(f"--optimizer {name} is unknown. Choose from {', '.join(known.values())}.")
    return known[name.lower()], parse_options(options) if options else {}


def parse_options(text: str) -> dict[str, Any]:
    try:
        options = by_name.parse_options(text)
    except ValueError as error:
        raise InputError(str(error)) from None
    if math.inf in options.values():
        raise InputError(f"The optimizer option {text!r} holds an infinite number. Give a finite one.")
    return options
