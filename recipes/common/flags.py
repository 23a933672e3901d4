"""Turns a dataclass of settings into checked values, command-line flags and presets."""

import argparse
import difflib
import math
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NoReturn

from .errors import InputError
from .precision import check_device, has_fast_products

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Rule = tuple[str, Callable[[Any], bool]]
POSITIVE: Rule = ("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE: Rule = ("0 or more", lambda value: 0 <= value < math.inf)
FRACTION: Rule = ("from 0 to 1", lambda value: 0 <= value <= 1)
SEED: Rule = ("from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32)

PRESET_FOLDER = Path(__file__).resolve().parent.parent / "presets"


def setting(default: Any, group: str, help: str, rule: Rule | None = None, **argument: Any) -> Any:
    """One with a `rule` is a number, of its default's type or else whole."""
    if isinstance(default, bool):
        argument["action"] = argparse.BooleanOptionalAction  # so that a preset's switch can be turned off
        rule = ("true or false", lambda value: isinstance(value, bool))
    elif rule:
        argument |= {"type": float, "metavar": "X"} if isinstance(default, float) else {"type": int, "metavar": "N"}
    elif choices := argument.get("choices"):
        rule = (f"one of {', '.join(choices)}", choices.__contains__)
    else:
        argument = {"metavar": "NAME", "nargs": "+" if isinstance(default, tuple) else None} | argument
    return field(default=default, metadata={"group": group, "help": help, "rule": rule, "argument": argument})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _tables(recipe: str) -> dict[str, dict[str, Any]]:
    return tomllib.loads((PRESET_FOLDER / f"{recipe}.toml").read_text(encoding="utf-8"))


def presets(recipe: str) -> dict[str, dict[str, Any]]:
    """Each table of the recipe's file, with the settings of the tables that it is `based_on`."""
    tables = _tables(recipe)

    def resolved(name: str) -> dict[str, Any]:
        own = dict(tables[name])
        return {key: value for base in own.pop("based_on", ()) for key, value in resolved(base).items()} | own

    return {name: resolved(name) for name in tables if not name.startswith("_")}


def with_preset(given: dict[str, Any], recipe: str) -> dict[str, Any]:
    """Replaces the key `preset` by its settings, in a precision that the card has. Those that were given win."""
    own, known = dict(given), presets(recipe)
    if (name := own.pop("preset", None)) is None:
        return own
    if name.lower() not in known:
        raise InputError(f"--preset {name} is unknown. Choose from {', '.join(known)}.")
    preset = known[name.lower()]
    if "bfloat16" in preset.values() and own.keys().isdisjoint(("weights_dtype", "mixed_precision")):
        device = check_device(own.get("device"))
        if device != "cpu" and not has_fast_products("bfloat16", device):
            print(f"Note: this card has no bfloat16 arithmetic, so --preset {name} computes in float16.")
            preset |= _tables(recipe)["_without-bfloat16"]
    return preset | own


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")  # said once, however many ranks there are


def parse_flags(
    settings_class: Any, argv: Sequence[str] | None, description: str | None, program: str | None = None
) -> dict[str, Any]:
    """Only the flags that were given, so that a resumed run can tell them from defaults."""
    if program and description:  # an installed command, which the examples should then name
        description = re.sub(r"python recipes/\w+\.py", program, description)
        description = re.sub(r"recipes/\w+\.py", f"--no-python {program}", description)  # under torchrun
    layout: Any = {"usage": "%(prog)s [flags]", "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = _Parser(program, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False, **layout)
    parser.add_argument("--out", metavar="DIR", help="a new or empty folder for the results (default: runs/DATE-TIME)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out with its stored settings")
    parser.add_argument("--preset", metavar="NAME", help="start from a preset's settings; other flags win")
    titles = ("task", "model", "data", "optimizer", "training", "memory", "hardware")
    groups = {title: parser.add_argument_group(title) for title in titles}
    for each in sorted(fields(settings_class), key=lambda each: each.kw_only is True):  # the recipe's own first
        text, default = each.metadata["help"], each.default
        text += f" (default: {_show(default)})" if default not in (None, ()) and not isinstance(default, bool) else ""
        groups[each.metadata["group"]].add_argument(flag(each.name), help=text, **each.metadata["argument"])
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{_likely_flag(unknown[0], settings_class)}")
    if "resume" in given and not vars(given).get("out"):
        raise InputError("--resume needs --out, the folder of the run to continue.")
    return vars(given)


def _likely_flag(given: str, settings_class: Any) -> str:
    """One that is spelt alike, or whose help has these words, as that of --lr has "learning rate"."""
    name = given.partition("=")[0].strip("-").replace("-", "_")
    helps = {each.name: each.metadata["help"] for each in fields(settings_class)}
    likely = difflib.get_close_matches(name, [*helps, "out", "resume", "preset"], cutoff=0.75)
    likely += [other for other, text in helps.items() if "_" in name and name.replace("_", " ") in text]
    return f" (did you mean {flag(likely[0])}?)" if likely else ""


def resumed_settings(stored: Any, given: dict[str, Any], free: Collection[str]) -> Any:
    """The stored settings, after checking that nothing in `given` contradicts them, but for the `free` ones."""
    # None stands for a default, which the run has filled in.
    given = {name: value for name, value in given.items() if value is not None}
    merged = type(stored)(**{**vars(stored), **given})
    conflicts = [
        f"{flag(name)} {_show(getattr(merged, name))} (the run has {_show(getattr(stored, name))})"
        for name in given
        if name not in free and getattr(merged, name) != getattr(stored, name)
    ]
    if conflicts:
        remedy = "Leave them out to continue, or start a new run with another --out."
        raise InputError(f"Cannot resume with other settings: {'; '.join(conflicts)}. {remedy}")
    return merged


def _show(value: Any) -> str:
    return "none" if value in (None, ()) else " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
