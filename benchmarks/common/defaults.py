"""The options that a result is stored with, so that a change of a default asks for new runs."""

import inspect
from typing import Any

import frugal_opt


def spelt_out(optimizer: str, **options: Any) -> dict[str, Any]:
    """A class's options with today's defaults among them. Those of another library's class stay as they are."""
    if optimizer not in frugal_opt.__all__:
        return options
    arguments = inspect.signature(getattr(frugal_opt, optimizer)).parameters.values()
    return {each.name: each.default for each in arguments if each.kind is each.KEYWORD_ONLY} | options


def own_defaults() -> dict[str, dict[str, Any]]:
    """The papers' classes keep their papers' defaults, which tests/released holds."""
    return {name: spelt_out(name) for name in ("LeanAdamW", "LeanMuon")}
