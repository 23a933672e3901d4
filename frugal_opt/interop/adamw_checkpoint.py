"""Reads an AdamW checkpoint, and finds which of its entries belongs to each of our parameters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from frugal_opt.foreign import wrappers
from frugal_opt.specs import Group
from frugal_opt.specs.rule import MOMENTS
from frugal_opt.stepping import turns
from frugal_opt.stepping.record import ParameterRecord

_REMEDY = (
    "Build this optimizer with the same groups as the AdamW, or load the checkpoint into an AdamW over this model and "
    "pass that to convert."
)


class Saved(NamedTuple):
    """One parameter in the checkpoint."""

    group: Group
    state: Mapping[str, Any]  # empty if it never had a gradient
    name: str | None


def match(source: Any, records: list[ParameterRecord]) -> list[Saved | None]:
    """By identity for a live optimizer, else by name, by place in equal groups, or by shape where that is certain."""
    if not isinstance(source, Mapping) and isinstance(getattr(source, "optimizer", source), Optimizer):
        live = wrappers.unwrap(source)
        source = live.state_dict()
        params = [param for group in live.param_groups for param in group["params"]]
        by_identity = dict(zip(params, _read(source), strict=True))
        if any(record.param in by_identity for record in records):
            return _checked([by_identity.get(record.param) for record in records], records)
    entries = _read(source)

    names = [_name_of(record) for record in records]
    by_name = {entry.name: entry for entry in entries}
    if None not in by_name and None not in names and by_name.keys() & set(names):
        if stray := next((name for name, entry in by_name.items() if entry.state and name not in names), None):
            raise ValueError(f"The checkpoint has state for {stray!r}, which this optimizer does not have. {_REMEDY}")
        return _checked([by_name.get(name) for name in names], records)
    if _group_starts([entry.group for entry in entries]) == _group_starts([record.group for record in records]):
        return _checked(list(entries), records)
    return _checked(_by_shape(entries, records), records)


def _read(state_dict: Any) -> list[Saved]:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "convert needs a torch.optim.AdamW or its state dict, with the keys 'state' and 'param_groups', "
            "as its first argument."
        )
    entries = []
    for group in state_dict["param_groups"]:
        if "format_version" in group:
            raise ValueError("This checkpoint was written by frugal_opt. Load it with optimizer.load_state_dict.")
        if "betas" not in group:
            raise ValueError("This is not an AdamW checkpoint: its parameter groups have no 'betas'.")
        for position, key in enumerate(group["params"]):
            # torch.distributed.checkpoint puts names in the place of numbers.
            name = group["param_names"][position] if group.get("param_names") else key
            state = state_dict["state"].get(key, {})
            if state and not ("step" in state and all(_is_moment(state.get(moment)) for moment in MOMENTS)):
                raise ValueError(
                    f"This is not an AdamW checkpoint: parameter {name!r} has {sorted(state)}, but 'step' and "
                    "floating-point 'exp_avg' and 'exp_avg_sq' are needed."
                )
            entries.append(Saved(group, state, wrappers.unwrapped(name) if isinstance(name, str) else None))
    return entries


def _is_moment(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _name_of(record: ParameterRecord) -> str | None:
    names = record.group.get("param_names")
    return wrappers.unwrapped(names[record.index_in_group]) if names else None


def _group_starts(groups: list[Group]) -> list[bool]:
    return [place == 0 or group is not groups[place - 1] for place, group in enumerate(groups)]


def _by_shape(entries: list[Saved], records: list[ParameterRecord]) -> list[Saved | None]:
    """A group keeps the model's order. So parameters of one shape pair up, if neither side spreads them over groups."""
    theirs: dict[tuple[int, ...], list[Saved]] = defaultdict(list)
    ours: dict[tuple[int, ...], list[ParameterRecord]] = defaultdict(list)
    for entry in entries:
        if entry.state:
            theirs[tuple(entry.state["exp_avg"].shape)].append(entry)
    for record in records:
        if record.param.requires_grad or turns.is_managed(record):
            ours[tuple(record.param.shape)].append(record)

    matched: list[Saved | None] = [None] * len(records)
    for shape in theirs | ours:
        if len(theirs[shape]) != len(ours[shape]):
            raise ValueError(
                f"The checkpoint has state for {len(theirs[shape])} parameters of shape {shape}, but this optimizer "
                f"trains {len(ours[shape])}. {_REMEDY}"
            )
        if any(len({id(item.group) for item in side}) > 1 for side in (theirs[shape], ours[shape])):
            raise ValueError(
                f"The checkpoint has other groups than this optimizer and no names in common with it, so there is no "
                f"telling which state belongs to {ours[shape][0].label}. {_REMEDY}"
            )
        for entry, record in zip(theirs[shape], ours[shape], strict=True):
            matched[record.index_in_optimizer] = entry
    return matched


def _checked(matched: list[Saved | None], records: list[ParameterRecord]) -> list[Saved | None]:
    for entry, record in zip(matched, records, strict=True):
        for name in MOMENTS if entry and entry.state else ():
            if entry and entry.state[name].shape != record.param.shape:
                raise ValueError(
                    f"The checkpoint does not fit {record.label}: its {name!r} has shape "
                    f"{tuple(entry.state[name].shape)}. It must come from torch.optim.AdamW on the same model, with "
                    "the parameters in the same order."
                )
    return matched
