"""Checks options, and turns them into the plain values that a checkpoint can hold."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

import torch

from frugal_opt import quantization
from frugal_opt.layout import LAYOUT_KEYS, Group
from frugal_opt.layout.roles import ROLES
from frugal_opt.method import dtype_name
from frugal_opt.plan import BLOCK_PROJECTIONS
from frugal_opt.projections import PROJECTIONS
from frugal_opt.schedule import BLOCK_ORDERS


class CommonOptions(TypedDict, total=False):
    """The keywords that every class takes."""

    maximize: bool
    seed: int
    backend: str
    role: str | None
    state_dtype: torch.dtype | str | None
    rounding: str
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


COMMON_DEFAULTS: CommonOptions = {
    "maximize": False,
    "seed": 0,
    "backend": "auto",
    "role": None,
    "state_dtype": None,
    "rounding": "auto",
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}

# What the optimizer itself keeps in a group.
BOOKKEEPING_KEYS = (
    "params",
    "param_names",
    *LAYOUT_KEYS,
    "param_trained",
    "has_head",
    "block_turn",
    "block_age",
    "format_version",
    "optimizer",
)
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum", "lr_scale", "name")
# Switched on, each of these would change the mathematics of some other optimizer.
_OTHER_OPTIMIZERS_KEYS = (
    "nesterov",
    "dampening",
    "centered",
    "lr_decay",
    "initial_accumulator_value",
    "learning_rate",
    "eps_before_correction",
)


class Allowed(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def one_of(*choices: Any) -> Allowed:
    def accepts(value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in choices)

    return Allowed("one of " + ", ".join(map(repr, choices)), accepts)


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and math.isfinite(value)
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 1


def _is_beta(value: Any) -> bool:
    return _is_number(value) and 0 <= value < 1


def _is_rank(value: Any) -> bool:
    return _is_count(value) or (type(value) is float and 0 < value <= 1)


def _is_prefixes(value: Any) -> bool:
    def is_block(block: Any) -> bool:
        return isinstance(block, str) or (isinstance(block, tuple) and all(isinstance(part, str) for part in block))

    return isinstance(value, tuple) and len(value) > 0 and all(block and is_block(block) for block in value)


def _some_of(*choices: str) -> Allowed:
    return Allowed(
        "a list of any of " + ", ".join(map(repr, choices)),
        lambda value: isinstance(value, tuple) and all(item in choices for item in value),
    )


def _only_false(reason: str) -> Allowed:
    return Allowed(f"False: {reason}", lambda value: value is False)


_NOT_NEGATIVE = Allowed("a finite number, 0 or more", lambda value: _is_number(value) and value >= 0)
_BETA = Allowed("a number in [0, 1)", _is_beta)
_COUNT = Allowed("an integer, 1 or more", _is_count)
_FLAG = one_of(True, False)
_RANK_TEXT = "an integer, 1 or more, or a fraction of the short side in (0, 1]"
OPTIONAL_RANK = Allowed(f"None, {_RANK_TEXT}", lambda value: value is None or _is_rank(value))

ALLOWED: dict[str, Allowed] = {
    "lr": _NOT_NEGATIVE,
    "eps": _NOT_NEGATIVE,
    "weight_decay": _NOT_NEGATIVE,
    "scale": _NOT_NEGATIVE,
    "state_free_lr_scale": _NOT_NEGATIVE,
    "embedding_lr_scale": _NOT_NEGATIVE,
    "betas": Allowed(
        "two numbers in [0, 1)",
        lambda value: isinstance(value, tuple) and len(value) == 2 and all(map(_is_beta, value)),
    ),
    "momentum": _BETA,
    "alpha": _BETA,
    "rank": Allowed(_RANK_TEXT, _is_rank),
    "density": Allowed("a number in [0, 1]", lambda value: _is_number(value) and 0 <= value <= 1),
    "projection": one_of("svd", "power", "tracking", "random", "topk", "columns"),
    "side": one_of("short", "long", "both"),
    "proj_type": one_of("std", "reverse_std", "left", "right", "full"),
    "update_gap": _COUNT,
    "update_proj_gap": _COUNT,
    "on_refresh": one_of("reset", "keep", "carry"),
    "block_order": one_of(*BLOCK_ORDERS),
    "blocks": Allowed(
        "None, or a list with a name prefix or a list of prefixes for each block",
        lambda value: value is None or _is_prefixes(value),
    ),
    "exclude": _some_of("embedding", "head"),
    "compress": _some_of(*ROLES),
    "role": one_of(None, *ROLES),
    "stateful": one_of("adam", "sgdm", "lion"),
    "state_free": one_of("sign", "sgd"),
    "step_size": one_of(None, "average", "sum"),
    "subset": Allowed(
        "one of 'auto', 'row', 'column', 'tensor', or an integer, 1 or more",
        lambda value: _is_count(value) or one_of("auto", "row", "column", "tensor").accepts(value),
    ),
    "subset_reduction": one_of("mean", "sum"),
    "bias_correction": _FLAG,
    "correct_bias": _FLAG,
    "head_momentum": _FLAG,
    "freeze_inactive": _FLAG,
    "master_weights": _FLAG,
    "maximize": _FLAG,
    "seed": Allowed("an integer", lambda value: type(value) is int),
    "backend": one_of("auto", "torch", "triton", "cpu"),
    "state_dtype": one_of(None, "float32", "bfloat16", "8bit"),
    "rounding": one_of("auto", "stochastic", "nearest", "kahan"),
    "foreach": one_of(None, True, False),
    "fused": one_of(None, True, False),
    "amsgrad": _only_false("AMSGrad is not implemented, since it adds a third full-size state"),
    "capturable": _only_false("a change of subspace cannot be captured in a CUDA graph"),
    "differentiable": _only_false("the step cannot be differentiated through"),
}


def plain(value: Any) -> Any:
    """NumPy numbers, lists and dtypes as Python numbers, tuples and names."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | torch.Tensor):
        return tuple(plain(item) for item in (sorted(value, key=str) if isinstance(value, set | frozenset) else value))
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _unknown(owner: str, name: str, value: Any, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"{owner} has no option {name}={value!r}.{hint} Its options are {', '.join(sorted(known))}."


def reject_unknown_keywords(owner: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in given.items():
        if name not in known:
            raise TypeError(_unknown(owner, name, value, known))


def reject_unknown_group_keys(owner: str, group: Group, known: Collection[str]) -> None:
    """A group may carry the user's own keys, but none that looks like an option and would be ignored."""
    for name, value in group.items():
        if not isinstance(name, str) or name in known or name in BOOKKEEPING_KEYS or name in _SCHEDULER_KEYS:
            continue
        if (
            name in ALLOWED
            or (name in _OTHER_OPTIMIZERS_KEYS and value)
            or any(_is_typo(name, option) for option in known)
        ):
            raise ValueError(_unknown(owner, name, value, known))


def _is_typo(name: str, option: str) -> bool:
    # "lr_mult" or "weight_decay_scale" is a key of the user's own.
    return abs(len(name) - len(option)) <= 2 and difflib.SequenceMatcher(None, name.lower(), option).ratio() >= 0.75


def check_options(options: Group, known: Collection[str], overrides: Mapping[str, Allowed]) -> None:
    """Checks the known options, and replaces them by plain values."""
    for name in known:
        given, allowed = options[name], overrides.get(name, ALLOWED[name])
        value = plain(given)
        if name in ("exclude", "compress") and isinstance(value, str):
            value = (value,)
        if not allowed.accepts(value):
            raise ValueError(f"{name}={given!r} is not allowed. It must be {allowed.description}.")
        options[name] = float(value) if isinstance(value, torch.Tensor) and name != "lr" else value
    _check_combination({name: options[name] for name in known})


def _check_combination(options: Group) -> None:
    projection = options.get("projection")
    if options.get("rank") is not None and projection is not None and projection not in PROJECTIONS:
        remedy = "Set density" if projection in BLOCK_PROJECTIONS else "Leave it out"
        raise ValueError(
            f"rank={options['rank']!r} has no meaning with projection={projection!r}. {remedy}, "
            f"or choose a projection among {', '.join(map(repr, PROJECTIONS))}."
        )
    with_basis = [name for name, kind in PROJECTIONS.items() if kind.subspace == "basis"]
    sides = ("short",) if projection in ("rows", "coordinates") else ("short", "long")
    if projection not in with_basis and options.get("side", "short") not in sides:
        raise ValueError(
            f"side={options['side']!r} is not allowed with projection={projection!r}. "
            f"It needs a projection among {', '.join(map(repr, with_basis))}."
        )
    if projection == "empty" and options["state_free"] is None:
        raise ValueError("state_free=None with projection='empty' would train nothing. Use 'sgd' or 'sign'.")
    if options["state_dtype"] == "8bit":
        quantization.bitsandbytes()
