"""Lets torch.distributed.checkpoint load a run that has other rules, roles or active blocks than the optimizer.

torch takes the loading optimizer's state dict for a template, and needs each of its keys and shapes in the checkpoint.
It makes that template before it sees the checkpoint, and shows the optimizer none of it until all has been read. So
three of its functions are patched, from when a template may have been made until the optimizer's next step. They only
get the stored values as far as `load_state_dict`, which checks them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from frugal_opt.backward import handle
from frugal_opt.compat import patches
from frugal_opt.optimizer.versions import ADDED_OPTIONS

Flat = dict[str, Any]

_VERSION_KEY = re.compile(r"(?P<group>(?P<root>.*?)param_groups\..+\.)format_version")
# Keys of a group that either side may lack. `has_head` is LeanAdamW's, and decides an embedding's state.
_NOTES = ("has_head", *handle.NOTES)
_OPTIONAL = (*ADDED_OPTIONS, *_NOTES)
_ABSENT = object()


def _our_groups(flat: Flat) -> dict[str, str]:
    """How the keys of each of our groups begin, with how those of its optimizer do."""
    matches = (_VERSION_KEY.fullmatch(key) for key in flat if str(key).endswith("format_version"))
    return {found["group"]: found["root"] for found in matches if found and f"{found['group']}optimizer" in flat}


def _by_owner(flat: Flat, start: str) -> dict[str, Flat]:
    """The entries of each parameter, under the part of the key that they share."""
    owners: dict[str, Flat] = defaultdict(dict)
    for key, value in flat.items():
        if key.startswith(start):
            owner, _, name = key.rpartition(".")
            owners[f"{owner}."][name] = value
    return owners


def _plan(original: Callable[[Any], Any], planner: Any) -> Any:
    """Fits the template to the folder. The planner has a flat copy of it, and the caller the nested original."""
    groups, changes = _our_groups(planner.state_dict), []
    if not groups or planner.metadata is None:
        return original(planner)
    for start, known, values in [*_misfits(planner.state_dict, planner.metadata.state_dict_metadata, groups)]:
        *path, last = planner.mappings.get(start + known, (start + known,))
        changes.append((path, inner_start := last.removesuffix(known), values))
        planner.mappings.update({start + name: (*path, inner_start + name) for name in values})
        _put(planner.state_dict, start, values)
    plan = original(planner)  # if this refuses the checkpoint, the caller's state dict is as it was
    for path, start, values in changes:
        _put(_follow(planner.original_state_dict, path), start, values)
    return plan


def _misfits(template: Flat, stored: Flat, groups: dict[str, str]) -> Iterator[tuple[str, str, Flat]]:
    """For each group and parameter: how its keys begin, one that it has, and the values that must change."""
    for group in groups:
        lacking = {name: _ABSENT for name in _OPTIONAL if group + name not in stored}
        yield group, "format_version", lacking | {name: None for name in _NOTES if name not in lacking}
    weights = {id(state.get("step")): param for each in _PATCHES.holders() for param, state in each.state.items()}
    for root in {root for group, root in groups.items() if f"{group}format_version" in stored}:
        saved = _by_owner(stored, f"{root}state.")
        for owner, own in _by_owner(template, f"{root}state.").items():
            if "step" in own and owner in saved:
                lacking = dict.fromkeys(own.keys() - saved[owner].keys(), _ABSENT)
                yield owner, "step", lacking | dict(_as_stored(saved[owner], own, weights.get(id(own["step"]))))


def _as_stored(saved: Flat, own: Flat, weight: Tensor | None) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a parameter's template lacks, or has in another shape or dtype.

    Each is sharded like the weight if it has that shape, as a block's moments do, or else read whole.
    """
    for name, entry in saved.items():
        if not hasattr(entry, "size"):
            continue
        ours: Any = own.get(name)
        dtype = entry.properties.dtype
        like = next((each for each in (ours, weight) if isinstance(each, Tensor) and each.shape == entry.size), None)
        if like is None:
            yield name, torch.empty(entry.size, dtype=dtype, device="cpu")
        elif like is not ours or ours.dtype != dtype:
            yield name, torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def _put(holder: Flat, start: str, values: Flat) -> None:
    for name, value in values.items():
        if value is _ABSENT:
            holder.pop(start + name, None)
        else:
            holder[start + name] = value


def _follow(node: Any, path: list[Any]) -> Any:
    for key in path:  # in which torch has turned the parameters' numbers into strings
        node = node[int(key) if isinstance(node, Mapping) and key not in node else key]
    return node


class _Lenient(Flat):
    """Answers for what the loading optimizer has, and the checkpoint may lack."""

    def __missing__(self, key: str) -> Any:
        if key.startswith("state.") or key.rpartition(".")[2] in _OPTIONAL:
            return _ABSENT
        raise KeyError(key)


def _are_ours(groups: Any) -> bool:
    return bool(groups) and all("format_version" in group and "optimizer" in group for group in groups)


def _unflatten(original: Callable[..., Any], optimizer: Any, flat: Flat, *rest: Any) -> Any:
    if not _are_ours(optimizer.param_groups):
        return original(optimizer, flat, *rest)
    nested, saved = original(optimizer, _Lenient(flat), *rest), _by_owner(flat, "state.")
    groups = [{key: value for key, value in group.items() if value is not _ABSENT} for group in nested["param_groups"]]
    for group in groups:
        start = f"param_groups.{group['params'][0]}."
        group.update({name: flat[start + name] for name in _NOTES if start + name in flat})
    states = {name: saved.get(f"state.{name}.", state) for name, state in nested["state"].items()}
    return {"state": states, "param_groups": groups}


def _flatten(original: Callable[[Any], tuple[Flat, Flat]], nested: dict[str, Any]) -> tuple[Flat, Flat]:
    """Keeps the groups whole, and each parameter's counts together, since the two sides' keys there may differ."""
    if not _are_ours(nested.get("param_groups")):
        return original(nested)
    values: dict[tuple[Any, ...], Any] = {("param_groups",): nested["param_groups"]}
    for owner, state in nested["state"].items():
        counts = values["state", owner] = {}
        for name, value in state.items():
            if isinstance(value, Tensor) and value.ndim:
                values["state", owner, name] = value.contiguous()  # gloo would misread a strided view
            else:
                counts[name] = value.cpu() if isinstance(value, Tensor) else value
    paths = {".".join(map(str, path)): path for path in values}
    return _TakingAnyShape({key: values[path] for key, path in paths.items()}), paths


class _TakingAnyShape(Flat):
    """torch pairs a shard with the whole tensor that it has broadcast, to cut that. A lone tensor it leaves whole."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value[1] if isinstance(value, tuple) and value[0].shape != value[1].shape else value)


# They reach only a program that has imported torch's loading functions.
_PATCHES = patches.Shared(dcp_plan=_plan, dcp_unflatten=_unflatten, dcp_flatten=_flatten)
expect_load, expect_no_load = _PATCHES.hold, _PATCHES.release
