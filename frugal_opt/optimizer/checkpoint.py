"""Reads a saved state dict. Nothing changes until all of it is known to fit, so one that does not costs nothing."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.compat.wrappers import unwrapped
from frugal_opt.layout import LAYOUT_KEYS, label
from frugal_opt.layout.blocks import EVERY_BLOCK, NO_BLOCK
from frugal_opt.layout.roles import ROLES
from frugal_opt.numerics.packing import SCALES
from frugal_opt.numerics.quantization import SCALE_SUFFIX
from frugal_opt.optimizer import versions
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.specs import Group
from frugal_opt.specs.view import COLUMNS
from frugal_opt.stepping import block_schedule, boost, corrections, counters
from frugal_opt.stepping.entry import ParamEntry

# These describe this process, not the training, so a checkpoint does not replace them.
_LOCAL_KEYS = ("params", "backend", "foreach", "fused")

# Each has one entry a parameter.
_LISTS = ("param_names", "param_trained", *LAYOUT_KEYS)
_SECOND_MOMENTS = ("exp_avg_sq", "subset_sq", "column_sq")
# Rounding to bfloat16 or 8 bits may take an entry of a unit vector a little over 1.
_LARGEST_BASIS_ENTRY = 1.01
_PACKED = ("packed_codes", "packed_correction", "packed_scales")


def with_packed_weights(state_dict: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    """A model may be saved in 16 bits, which do not hold a packed weight. So this holds it, as a master copy would."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    for key, param in zip(keys, (param for group in groups for param in group["params"]), strict=False):
        if isinstance(param, PackedWeight) and state_dict["state"]:
            state_dict["state"][key] = state_dict["state"].get(key, {}) | dict(zip(_PACKED, param.parts, strict=True))
    return state_dict


def merge_groups(groups: list[Group], state_dict: dict[str, Any]) -> list[Group]:
    """The saved groups with our parameters. Options that the checkpoint lacks keep their present values."""
    if not isinstance(state_dict, dict) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError("This is not an optimizer's state dict: it needs the keys 'state' and 'param_groups'.")
    saved_groups = state_dict["param_groups"]
    for saved in saved_groups:
        versions.check(saved)
    if len(saved_groups) != len(groups):
        raise ValueError(
            f"The checkpoint has {len(saved_groups)} parameter groups, but this optimizer has {len(groups)}. "
            "Build it with the same groups as the run that saved."
        )

    merged, first = [], 0
    for number, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        if is_of_another_split(group, saved):
            saved = {name: value for name, value in saved.items() if name not in _LISTS}
        _check_parameters(group, saved, number, first)
        if damage := _group_damage(saved):
            raise ValueError(f"Group {number} of the checkpoint is damaged: {damage}. Resume from an earlier one.")
        first += len(group["params"])
        saved = versions.upgraded_group(saved, group)
        kept = {name: value for name, value in saved.items() if name not in _LOCAL_KEYS}
        if _implies_head(group, saved):
            kept["has_head"] = True
        merged.append(group | copy.deepcopy(kept) | {"param_shapes": group["param_shapes"]})
    return merged


def is_by_name(saved: Group) -> bool:
    """torch.distributed.checkpoint puts names in the place of the parameters' numbers."""
    return any(isinstance(key, str) for key in saved["params"])


def is_of_another_split(group: Group, saved: Group) -> bool:
    """A flattened checkpoint gives a pipeline stage the options of the group in which its first parameter was saved."""
    if not is_by_name(saved) or len(saved["params"]) != len(group["params"]):
        return False
    if "param_names" in group and "param_names" in saved:
        return not _have_same_names(group["param_names"], saved["param_names"])
    return "param_shapes" in saved and list(map(tuple, saved["param_shapes"])) != group["param_shapes"]


def _have_same_names(ours: list[str], theirs: list[str]) -> bool:
    """In any order, and up to what wrappers have added."""
    pairs = zip(*(sorted(f".{unwrapped(name)}"[::-1] for name in names) for names in (ours, theirs)), strict=False)
    return len(ours) == len(theirs) and all(one.startswith(other) or other.startswith(one) for one, other in pairs)


def _implies_head(group: Group, saved: Group) -> bool:
    """A lean class notes `has_head` only where it is False, and this one may have seen less than the saved one."""

    def has_embedding(group: Group) -> bool:
        roles: list[str] = [group["role"]] if group.get("role") else group.get("param_roles", [])
        return "embedding" in roles

    is_unaware = group.get("has_head") is False or not has_embedding(group)
    return "head_momentum" in group and "has_head" not in saved and has_embedding(saved) and is_unaware


def _group_damage(saved: Group) -> str | None:
    for name in block_schedule.CURSOR:
        if type(saved.get(name, 0)) is not int or saved.get(name, 0) < 0:
            return f"its {name!r} is {saved[name]!r}, which is no count"
    for name in _LISTS:
        if name in saved and len(saved[name]) != len(saved["params"]):
            return f"its {name!r} has {len(saved[name])} entries for {len(saved['params'])} parameters"
    if any(role not in ROLES for role in saved.get("param_roles", ())):
        return "its 'param_roles' are not all roles"
    least = EVERY_BLOCK if saved.get("always_train") else NO_BLOCK
    if any(type(block) is not int or block < least for block in saved.get("param_blocks", ())):
        return "its 'param_blocks' are not all numbers of blocks"
    return None


def _check_parameters(group: Group, saved: Group, number: int, first: int) -> None:
    # Another class's state may fit by chance, and would then go on under other mathematics.
    if saved.get("optimizer", group["optimizer"]) != group["optimizer"]:
        subject = label(group, 0, first) if group["params"] else f"group {number}"
        raise ValueError(
            f"The checkpoint does not fit {subject}: it was saved by {saved['optimizer']}, and this is "
            f"{group['optimizer']}. Load it into the class that saved it."
        )
    shapes, saved_shapes = group["param_shapes"], saved.get("param_shapes", [])
    for position, (shape, saved_shape) in enumerate(zip(shapes, saved_shapes, strict=False)):
        if shape != tuple(saved_shape):
            raise ValueError(
                f"The checkpoint does not fit {label(group, position, first + position)}: it was saved with shape "
                f"{tuple(saved_shape)}. Build the same model, in the same order, as the run that saved."
            )
    count, saved_count = len(group["params"]), len(saved["params"])
    if count != saved_count:
        extra = f", so it lacks {label(group, saved_count, first + saved_count)}" if saved_count < count else ""
        raise ValueError(
            f"Group {number} has {count} parameters, but the checkpoint has {saved_count}{extra}. "
            "Build the same model and groups as the run that saved."
        )
    # A wrapper may add to the names, but the same names in another order would swap states of equal shape.
    names, saved_names = group.get("param_names", []), list(saved.get("param_names", []))
    if names != saved_names and sorted(names) == sorted(saved_names):
        position = next(place for place, name in enumerate(names) if name != saved_names[place])
        raise ValueError(
            f"The checkpoint does not fit {label(group, position, first + position)}: it has "
            f"{saved_names[position]!r} in that place. Pass the parameters in the same order as the run that saved."
        )


def saved_states(state_dict: dict[str, Any], groups: list[Group]) -> dict[Tensor, dict[str, Any]]:
    """Each of these groups' parameters with its saved state."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    if stray := state_dict["state"].keys() - set(keys):
        raise ValueError(
            f"The checkpoint has state under {min(stray, key=str)!r}, which is no parameter of its groups. "
            "If it went through JSON, turn its keys back into integers."
        )
    params = (param for group in groups for param in group["params"])
    return {param: dict(state_dict["state"].get(key, {})) for param, key in zip(params, keys, strict=True)}


@torch.no_grad()
def restore_states(entries: list[ParamEntry]) -> dict[Tensor, dict[str, Any]]:
    """Private copies of a preview's saved states, made once all of them are known to fit."""
    weights = [pair for entry in entries for pair in _take_packed_weight(entry)]
    for entry in entries:
        if entry.state:
            versions.upgrade_keys(entry)
            corrections.drop_unused(entry)
    entries = [_as_saved(entry) for entry in entries if entry.state]
    for entry in entries:
        _drop_leftovers(entry)
        if misfit := entry.state_mismatch():
            raise ValueError(
                f"The checkpoint does not fit {entry.label}: {misfit}. Load it into a model with the same dtype as "
                "the run that saved."
            )
        if damage := _damage(entry, entry.state):
            raise ValueError(f"The checkpoint of {entry.label} is damaged: {damage}. Resume from an earlier one.")
    for entry in entries:
        entry.states[entry.param] = entry.restored()
        versions.upgrade_values(entry)
    for part, saved in weights:
        part.copy_(saved)
    return {entry.param: entry.state for entry in entries}


def _take_packed_weight(entry: ParamEntry) -> list[tuple[Tensor, Tensor]]:
    """Each part of the weight, with its saved value. An unpacked weight has come with its model."""
    saved = [entry.state.pop(name) for name in _PACKED if name in entry.state]
    if not saved or not isinstance(entry.param, PackedWeight):
        return []
    if [(each.shape, each.dtype) for each in saved] != [(part.shape, part.dtype) for part in entry.param.parts]:
        raise ValueError(f"The checkpoint does not fit {entry.label}: pack it in as many bits as the run that saved.")
    if flaw := _bad_values(_PACKED[-1], saved[-1]):
        raise ValueError(f"The checkpoint of {entry.label} is damaged: it holds {flaw}. Resume from an earlier one.")
    return [*zip(entry.param.parts, saved, strict=True)]


def _as_saved(entry: ParamEntry) -> ParamEntry:
    """A block window is elsewhere until the model is frozen as it was. The next step sorts that out."""
    return entry.in_turn(entry.state["exp_avg"].numel() > 0) if block_schedule.has_changed_turn(entry) else entry


def _drop_leftovers(entry: ParamEntry) -> None:
    """To a full state dict torch adds what only the loading optimizer has: the guard's state, or scales."""
    for name in entry.state.keys() - entry.plan.tensors.keys():
        if name in ("column_sq", "column_scale", SCALES) or name.removesuffix(SCALE_SUFFIX) in entry.plan.tensors:
            del entry.state[name]


def _damage(entry: ParamEntry, saved: dict[str, Any]) -> str | None:
    for name in entry.plan.counters:
        if flaw := counters.flaw(name, saved[name]):
            return flaw
    if saved.get("boost", 0) > boost.OF_TABLES.most:
        return f"its 'boost' is above {boost.OF_TABLES.most}"
    for name in entry.plan.tensors:
        if flaw := _bad_values(name, sharding.local(saved[name])):
            return f"its {name!r} holds {flaw}"
    rule = entry.plan.rule
    largest = rule.rank if rule.subspace == "columns" else entry.plan.view.whole[COLUMNS]
    for name in {"slots", "shifts"} & saved.keys():  # kernels index by these
        indices = sharding.local(saved[name])
        if ((indices < 0) | (indices > largest)).any():
            return f"its {name!r} has indices outside 0 to {largest}"
    if rule.subspace == "columns" and saved["subspace_age"]:
        slots = sharding.local(saved["slots"])
        is_chosen = slots < rule.rank
        if (is_chosen & (slots != is_chosen.cumsum(-1) - 1)).any():
            return "its 'slots' are not in rising order"
    return None


def _bad_values(name: str, tensor: Tensor) -> str | None:
    if not tensor.is_floating_point() or not tensor.numel() or tensor.is_meta:
        return None
    least, most = torch.stack(tensor.aminmax()).tolist()
    if math.isnan(least) or math.isnan(most):
        return "NaN"
    if name.startswith(_SECOND_MOMENTS):  # as in AdamW, these overflow in a run that goes on
        return "a negative value" if least < 0 else None
    if name == "column_scale" and least < 0:
        return "a negative value"
    if "basis" in name and max(-least, most) > _LARGEST_BASIS_ENTRY:
        return "a value that no unit vector has"
    return "an infinity" if math.isinf(least) or math.isinf(most) else None


def replace_options(groups: list[Group], loaded_groups: list[Group]) -> None:
    """Changes the groups in place, since wrappers hold on to them, and to a rate that is a tensor."""
    filled: dict[Tensor, float] = {}
    for group, loaded in zip(groups, loaded_groups, strict=True):
        rate, saved_rate = group["lr"], float(loaded["lr"])
        group.update(loaded, format_version=versions.FORMAT_VERSION)
        if isinstance(rate, Tensor):
            # Groups share a default rate's tensor, which can hold only one value.
            shared = filled.setdefault(rate, saved_rate) != saved_rate
            group["lr"] = (rate.clone() if shared else rate).fill_(saved_rate)
