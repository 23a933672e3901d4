"""Reads an AdamW checkpoint, and finds which of its entries belongs to each of our parameters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from frugal_opt.compat import wrappers
from frugal_opt.specs import Group
from frugal_opt.specs.rule import MOMENTS
from frugal_opt.stepping import freezing
from frugal_opt.stepping.entry import ParamEntry

_REMEDY = (
    "Build this optimizer with the same groups as the AdamW, or load the checkpoint into an AdamW over this model and "
    "pass that to convert."
)


class Saved(NamedTuple):
    """One parameter in the checkpoint."""

    group: Group
    state: Mapping[str, Any]  # empty if it never had a gradient
    name: str | None


def match(source: Any, entries: list[ParamEntry]) -> list[Saved | None]:
    """By identity for a live optimizer, else by name, by place in equal groups, or by shape where that is certain."""
    if not isinstance(source, Mapping) and isinstance(getattr(source, "optimizer", source), Optimizer):
        live = wrappers.unwrap(source)
        source = live.state_dict()
        params = [param for group in live.param_groups for param in group["params"]]
        by_identity = dict(zip(params, _read(source), strict=True))
        if any(entry.param in by_identity for entry in entries):
            return _checked([by_identity.get(entry.param) for entry in entries], entries)
    stored = _read(source)

    names = [_name_of(entry) for entry in entries]
    by_name = {saved.name: saved for saved in stored}
    if None not in by_name and None not in names and by_name.keys() & set(names):
        if stray := next((name for name, saved in by_name.items() if saved.state and name not in names), None):
            raise ValueError(f"The checkpoint has state for {stray!r}, which this optimizer does not have. {_REMEDY}")
        return _checked([by_name.get(name) for name in names], entries)
    if _group_starts([saved.group for saved in stored]) == _group_starts([entry.group for entry in entries]):
        return _checked(list(stored), entries)
    return _checked(_by_shape(stored, entries), entries)


def _read(state_dict: Any) -> list[Saved]:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "convert needs a torch.optim.AdamW or its state dict, with the keys 'state' and 'param_groups', "
            "as its first argument."
        )
    stored = []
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
            stored.append(Saved(group, state, wrappers.unwrapped(name) if isinstance(name, str) else None))
    return stored


def _is_moment(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _name_of(entry: ParamEntry) -> str | None:
    names = entry.group.get("param_names")
    return wrappers.unwrapped(names[entry.index_in_group]) if names else None


def _group_starts(groups: list[Group]) -> list[bool]:
    return [place == 0 or group is not groups[place - 1] for place, group in enumerate(groups)]


def _by_shape(stored: list[Saved], entries: list[ParamEntry]) -> list[Saved | None]:
    """A group keeps the model's order. So parameters of one shape pair up, if neither side spreads them over groups."""
    theirs: dict[tuple[int, ...], list[Saved]] = defaultdict(list)
    ours: dict[tuple[int, ...], list[ParamEntry]] = defaultdict(list)
    for saved in stored:
        if saved.state:
            theirs[tuple(saved.state["exp_avg"].shape)].append(saved)
    for entry in entries:
        if entry.param.requires_grad or freezing.is_managed(entry):
            ours[tuple(entry.param.shape)].append(entry)

    matched: list[Saved | None] = [None] * len(entries)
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
        for saved, entry in zip(theirs[shape], ours[shape], strict=True):
            matched[entry.index_in_optimizer] = saved
    return matched


def _checked(matched: list[Saved | None], entries: list[ParamEntry]) -> list[Saved | None]:
    for saved, entry in zip(matched, entries, strict=True):
        for name in MOMENTS if saved and saved.state else ():
            if saved and saved.state[name].shape != entry.param.shape:
                raise ValueError(
                    f"The checkpoint does not fit {entry.label}: its {name!r} has shape "
                    f"{tuple(saved.state[name].shape)}. It must come from torch.optim.AdamW on the same model, with "
                    "the parameters in the same order."
                )
    return matched
