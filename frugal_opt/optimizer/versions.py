"""The versions of the stored state, and how a run of an older one goes on under the rule that it began with."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from frugal_opt.specs import Group
from frugal_opt.stepping import counters

# Kept in each group: torch.distributed.checkpoint drops every other place.
FORMAT_VERSION = 2

# The options that version 2 gave to a class of version 1, each with the value at which it changes nothing.
ADDED_OPTIONS = {"side": "short", "nesterov": False, "column_guard": False, "subset_guard": False, "max_step": None}
ADDED_OPTIONS |= {"orthogonalize": False, "update_rms": 0.25, "state_bits": None}
ADDED_OPTIONS |= {"tucker": False, "update_ratio": None, "always_train": ()}

# Only this class's defaults changed. With these options a new run takes the steps of version 1.
CHANGED_CLASS = "LeanAdamW"
_FIRST_PARTS = {name: ADDED_OPTIONS[name] for name in ("side", "nesterov", "column_guard", "subset_guard", "max_step")}
FIRST_RULE = _FIRST_PARTS | {"embedding_lr_scale": 8.0}


def check(saved: Group) -> None:
    version = saved.get("format_version")
    if version is None:
        raise ValueError(
            "This checkpoint was not written by frugal_opt. To go on from a torch.optim.AdamW checkpoint, "
            "call frugal_opt.convert(state_dict, optimizer)."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The checkpoint has format version {version}, but this frugal_opt reads versions 1 to {FORMAT_VERSION}. "
            "Upgrade frugal_opt."
        )


def is_old(saved: Group) -> bool:
    return saved.get("format_version") == 1


def _added_options(class_name: str, offered: Collection[str]) -> Group:
    """Those of a class's options that version 1 lacked. The other classes that offer `side` always have."""
    names = [name for name in ADDED_OPTIONS if name in offered and (name != "side" or class_name == CHANGED_CLASS)]
    return {name: ADDED_OPTIONS[name] for name in names}


def upgraded_group(saved: Group, class_name: str, offered: Collection[str]) -> Group:
    """An added option that an old group does hold is not the run's: torch fills gaps from the loading optimizer."""
    if not is_old(saved):
        return saved
    return saved | _added_options(class_name, offered) | {"format_version": FORMAT_VERSION}


def upgrade_states(group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
    """Gives the tables of an old group their count for the boost. Version 1's rule never reads it."""
    if group.get("optimizer") == CHANGED_CLASS:
        for param, inferred in zip(group["params"], group.get("param_roles", ()), strict=False):
            if states.get(param) and (group["role"] or inferred) in ("embedding", "head"):
                states[param]["boost"] = counters.new()


def upgrade_pickled(attributes: dict[str, Any], class_name: str, offered: Collection[str]) -> None:
    """In place, since a scheduler or a wrapper in the same pickle may share the groups."""
    for group in attributes.get("param_groups", ()):
        if "format_version" in group:
            check(group)
        if is_old(group):
            attributes["defaults"].update(_added_options(class_name, offered))
            upgrade_states(group, attributes["state"])
            group.update(upgraded_group(group, class_name, offered))
        for name, value in _added_options(class_name, offered).items():  # some came later than version 2 did
            group.setdefault(name, attributes["defaults"].setdefault(name, value))


def pass_on_first_rule(groups: list[Group], defaults: Group) -> None:
    """If a loaded run is under version 1's rule, so is a group that it adds later, however often it is resumed."""

    def follows(group: Group) -> bool:
        is_changed = group["optimizer"] == CHANGED_CLASS
        return is_changed and _FIRST_PARTS.items() <= group.items() and group["embedding_lr_scale"] != "auto"

    if all(map(follows, groups)):
        defaults.update(FIRST_RULE if defaults["embedding_lr_scale"] == "auto" else _FIRST_PARTS)
