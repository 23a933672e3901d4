"""Checks options, and turns them into the plain values that a checkpoint can hold."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import torch

from frugal_opt.layout import LAYOUT_KEYS
from frugal_opt.numerics import quantization
from frugal_opt.options import ALLOWED
from frugal_opt.projections import LOW_RANK, PROJECTIONS
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import Allowed
from frugal_opt.stepping.block_schedule import GROUP_KEYS

# What the optimizer itself keeps in a group.
_BOOKKEEPING_KEYS = ("params", "param_names", *LAYOUT_KEYS, *GROUP_KEYS, "has_head", "format_version", "optimizer")
SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
# Each of these changes the mathematics of some other optimizer, unless it has this value.
_OTHER_OPTIMIZERS_KEYS: Group = {
    **dict.fromkeys(("nesterov", "dampening", "centered", "lr_decay", "initial_accumulator_value"), False),
    **dict.fromkeys(("eps_before_correction", "step_in_backward", "caution", "cautious", "use_muon"), False),
    **dict.fromkeys(("momentum", "alpha", "beta1", "beta2", "learning_rate", "wd", "algorithm", "use_adam"), None),
    **dict.fromkeys(("ns_steps", "ns_coefficients", "adjust_lr_fn", "muon_lr", "adamw_lr", "adamw_betas"), None),
    **dict.fromkeys(("adamw_eps", "adamw_wd", "is_muon", "muon", "use_adamw", "is_adamw"), None),
    **dict.fromkeys(("decoupled_weight_decay", "adam_w_mode", "weight_decouple"), True),
}
# Where a class lacks the first name, the second has its job. The closest spelling would mislead.
_OTHER_NAMES = {"momentum": "betas", "alpha": "betas", "learning_rate": "lr", "wd": "weight_decay"}
_OTHER_NAMES |= dict.fromkeys(("use_adam", "use_adamw", "is_adamw", "algorithm"), "use_muon")
# BAdam's options that need blocks of whole parameters, with what serves in their place.
_NOT_WITH_A_RATIO = {
    "blocks": "exclude or requires_grad to keep parameters as they are",
    "freeze_inactive": "step_in_backward to save the gradients' memory",
}


def plain(value: Any) -> Any:
    """NumPy numbers, lists and dtypes as Python numbers, tuples and names."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | torch.Tensor):
        return tuple(plain(item) for item in (sorted(value, key=str) if isinstance(value, set | frozenset) else value))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _unknown(owner: str, name: str, value: Any, known: Collection[str]) -> str:
    close = difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"{owner} has no option {name}={value!r}.{hint} Its options are {', '.join(sorted(known))}."


def reject_unknown_keywords(owner: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in given.items():
        if name not in known:
            raise TypeError(_unknown(owner, name, value, known))


def is_ignored_option(name: Any, value: Any) -> bool:
    """Whether a key that a class does not offer asks for other mathematics."""
    return name in _OTHER_OPTIMIZERS_KEYS and value is not None and plain(value) != _OTHER_OPTIMIZERS_KEYS[name]


def reject_ignored_options(owner: str, group: Group, known: Collection[str]) -> None:
    """Scripts also write such keys into a group in mid-run, as when they warm `momentum` up."""
    for name in group.keys() - known:
        if is_ignored_option(name, group[name]) or (name in ALLOWED and name not in _OTHER_OPTIMIZERS_KEYS):
            raise ValueError(_unknown(owner, name, group[name], known))


def reject_unknown_group_keys(owner: str, group: Group, known: Collection[str]) -> None:
    """A group may carry the user's own keys, but none that looks like an option and would be ignored."""
    reject_ignored_options(owner, group, known)
    accepted = {*known, *_OTHER_OPTIMIZERS_KEYS, *_BOOKKEEPING_KEYS, *SCHEDULER_KEYS, "lr_scale", "name"}
    for name in group.keys() - accepted:
        if isinstance(name, str) and any(_is_typo(name, option) for option in known):
            raise ValueError(_unknown(owner, name, group[name], known))


def _is_typo(name: str, option: str) -> bool:
    # "lr_mult" or "weight_decay_scale" is a key of the user's own.
    return abs(len(name) - len(option)) <= 2 and difflib.SequenceMatcher(None, name.lower(), option).ratio() >= 0.75


def check_options(options: Group, known: Collection[str], overrides: Mapping[str, Allowed]) -> None:
    """Checks the known options, and replaces them by plain values."""
    for name in known:
        given, allowed = options[name], overrides.get(name, ALLOWED[name])
        value = plain(given)
        if name in ("exclude", "compress", "always_train") and isinstance(value, str):
            value = (value,)
        if not allowed.accepts(value):
            raise ValueError(f"{name}={given!r} is not allowed. It must be {allowed.description}.")
        options[name] = float(value) if isinstance(value, torch.Tensor) and name != "lr" else value
    _check_combination({name: options[name] for name in known})


def _check_combination(options: Group) -> None:
    if options["state_dtype"] == "8bit":
        quantization.bitsandbytes()
    is_shared = options.get("step_size", True) and options.get("state_free") != "sign"
    is_orthogonal = options.get("orthogonalize") and options.get("state_free") != "sign"
    for name, has_use in (("column_guard", is_shared or is_orthogonal), ("subset_guard", is_shared)):
        if options.get(name) and not has_use:
            raise ValueError(
                f"{name}=True protects a shared step size. It needs a step_size, and no state_free='sign'."
            )
    if options.get("nesterov") and options.get("stateful", "sgdm") != "sgdm":
        raise ValueError(f"nesterov=True has no meaning with stateful={options['stateful']!r}. It needs 'sgdm'.")
    for name, instead in _NOT_WITH_A_RATIO.items():
        if options.get("update_ratio") and options[name]:
            raise ValueError(
                f"{name}={options[name]!r} has no meaning with update_ratio, under which every matrix is trained in "
                f"each turn. Leave it out, and use {instead}."
            )
    if "projection" not in options:
        return
    name, projection = options["projection"], PROJECTIONS[options["projection"]]
    if options.get("rank") is not None and name not in LOW_RANK:
        raise ValueError(
            f"rank={options['rank']!r} has no meaning with projection={name!r}. "
            f"{'Set density' if projection.turns_by else 'Leave it out'}, "
            f"or choose a projection among {', '.join(map(repr, LOW_RANK))}."
        )
    if options.get("state_bits") and projection.subspace != "whole":
        raise ValueError(
            f"state_bits={options['state_bits']!r} is for full-size momentum, which projection={name!r} does not keep. "
            "Use projection='whole', or set state_dtype in its place."
        )
    if (side := options.get("side", "short")) not in projection.sides:
        fitting = [repr(other) for other in LOW_RANK if side in PROJECTIONS[other].sides]
        raise ValueError(
            f"side={side!r} is not allowed with projection={name!r}. It needs a projection among {', '.join(fitting)}."
        )
    if options.get("tucker") and projection.subspace != "basis":
        fitting = [repr(other) for other in LOW_RANK if PROJECTIONS[other].subspace == "basis"]
        raise ValueError(
            f"tucker=True is not allowed with projection={name!r}. It needs a projection among {', '.join(fitting)}."
        )
    if projection.subspace == "empty" and options["state_free"] is None:
        raise ValueError(f"state_free=None with projection={name!r} would train nothing. Use 'sgd' or 'sign'.")
