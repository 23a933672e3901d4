"""An optimizer as a configuration gives it: a class's name, and its options as text."""

import ast
import inspect
import re
from collections.abc import Mapping
from typing import Any

from frugal_opt.optimizer import PartitionedOptimizer, option_checks
from frugal_opt.options import CommonOptions
from frugal_opt.presets import CLASSES

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def class_named(name: str) -> type[PartitionedOptimizer]:
    """In any letter case, and with or without underscores: `lean_adamw` is LeanAdamW."""
    folded = {known.lower(): cls for known, cls in CLASSES.items()}
    if cls := folded.get(name.strip().replace("_", "").lower()):
        return cls
    raise ValueError(f"frugal_opt has no optimizer {name!r}. Choose from {', '.join(CLASSES)}.")


def check_configuration(name: Any, optim_args: str | None, unused: Mapping[str, str]) -> None:
    """For a framework's plugin. `unused` has the keys that are set but would have no effect, each with its remedy."""
    try:
        cls = class_named(str(name))
    except ValueError as error:
        raise ValueError(f"{error} Write one as `optimizer`, or take frugal_opt's plugin out.") from None
    read_optim_args(optim_args, cls)
    if unused:
        raise ValueError(" ".join(f"`{key}` does not work with {cls.__name__}. {way}" for key, way in unused.items()))


def read_optim_args(optim_args: str | None, cls: type) -> dict[str, Any]:
    written = parse_options(optim_args) if optim_args and optim_args.strip() else {}
    known = {*_keywords_of(cls), *preset_keywords(cls), *CommonOptions.__annotations__, "clip"}
    try:
        option_checks.reject_unknown_keywords(cls.__name__, written, known)
    except TypeError as error:
        raise ValueError(f"Cannot use optim_args={optim_args!r}: {error}") from None
    if not isinstance(asked := written.get("step_in_backward", False), bool):
        raise ValueError(f"step_in_backward={asked!r} is not allowed in optim_args. It must be true or false.")
    return written


def joined(written: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `optim_args` and of a call, which must not disagree."""
    for name in sorted(written.keys() & keywords.keys()):
        if option_checks.plain(written[name]) != option_checks.plain(keywords[name]):
            raise ValueError(
                f"optim_args has {name}={written[name]!r}, but configure_trainer was given {name}={keywords[name]!r}. "
                "Remove one of the two."
            )
    return {**written, **keywords}


def preset_keywords(cls: type) -> list[str]:
    """Those of the class, or of ours that it derives from."""
    return _keywords_of(next(base for base in cls.__mro__ if base.__module__.startswith("frugal_opt.")))


def _keywords_of(cls: type) -> list[str]:
    _, *arguments = inspect.signature(cls).parameters.values()
    return [each.name for each in arguments if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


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
        if "," not in text and not text.startswith("["):
            return text
    quoted = re.sub(r"[^][(),\s][^][(),]*", lambda word: repr(_parse_value(word[0].strip())), text)
    try:
        return [*ast.literal_eval(quoted)]
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(f"Cannot read the list {text!r}. Check its brackets and commas, as in [[a,b],[c]].") from None
