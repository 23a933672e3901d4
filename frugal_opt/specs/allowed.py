"""The kinds of value that an option may take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Allowed(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def one_of(*choices: Any) -> Allowed:
    def accepts(value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in choices)

    return Allowed("one of " + ", ".join(map(repr, choices)), accepts)


def some_of(*choices: str) -> Allowed:
    return Allowed(
        "a list of any of " + ", ".join(map(repr, choices)),
        lambda value: isinstance(value, tuple) and all(item in choices for item in value),
    )


def either(one: Allowed, other: Allowed) -> Allowed:
    return Allowed(
        f"{one.description}, or {other.description}", lambda value: one.accepts(value) or other.accepts(value)
    )


def only_false(reason: str) -> Allowed:
    return Allowed(f"False: {reason}", lambda value: value is False)


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and math.isfinite(value)
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_prefixes(value: Any) -> bool:
    def is_block(block: Any) -> bool:
        return isinstance(block, str) or (isinstance(block, tuple) and all(isinstance(part, str) for part in block))

    return isinstance(value, tuple) and len(value) > 0 and all(block and is_block(block) for block in value)


NONE = Allowed("None", lambda value: value is None)
FLAG = one_of(True, False)
INTEGER = Allowed("an integer", lambda value: type(value) is int)
COUNT = Allowed("an integer, 1 or more", lambda value: type(value) is int and value >= 1)
NOT_NEGATIVE = Allowed("a finite number, 0 or more", lambda value: _is_number(value) and value >= 0)
POSITIVE = Allowed("a finite number above 0", lambda value: _is_number(value) and value > 0)
SHARE = Allowed("a number in [0, 1]", lambda value: _is_number(value) and 0 <= value <= 1)
RATIO = Allowed("a number in (0, 1]", lambda value: _is_number(value) and 0 < value <= 1)
BETA = Allowed("a number in [0, 1)", lambda value: _is_number(value) and 0 <= value < 1)
BETAS = Allowed(
    "two numbers in [0, 1)",
    lambda value: isinstance(value, tuple) and len(value) == 2 and all(map(BETA.accepts, value)),
)
RANK = either(
    COUNT, Allowed("a fraction of the short side in (0, 1]", lambda value: type(value) is float and 0 < value <= 1)
)
OPTIONAL_RANK = either(NONE, RANK)
PREFIXES = Allowed("a list with a name prefix or a list of prefixes for each block", _is_prefixes)
NAMES = Allowed(
    "a list of name prefixes or roles",
    lambda value: isinstance(value, tuple) and all(name and isinstance(name, str) for name in value),
)
