"""Lets torch.distributed.checkpoint load a run that has other rules, roles or active blocks than the optimizer.

torch takes the loading optimizer's state dict for a template, and needs each of its keys and shapes in the checkpoint.
It makes that template before it sees the checkpoint, and shows the optimizer none of it until all has been read. So
four of its functions are patched, from when a template may have been made until the optimizer's next step. They only
get the stored values as far as `load_state_dict`, which checks them.
"""

import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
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

_releases: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()


def expect_load(optimizer: Any) -> None:
    """It patches only a program that has imported torch's loading functions."""
    _PATCHES.hold(id(optimizer))
    if optimizer not in _releases:
        _releases[optimizer] = weakref.finalize(optimizer, _PATCHES.release, id(optimizer))


def expect_no_load(optimizer: Any) -> None:
    if release := _releases.pop(optimizer, None):
        release()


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
    template, groups = planner.state_dict, _our_groups(planner.state_dict)
    if not groups or planner.metadata is None:
        return original(planner)
    stored, refitted = planner.metadata.state_dict_metadata, []
    notes = {group + name for group in groups for name in _NOTES}
    unread = [_path_of(planner, key) for key in notes & (template.keys() - stored.keys())]
    for group in groups:
        for key in {group + name for name in _OPTIONAL} - stored.keys():
            template.pop(key, None)
        *path, key = _path_of(planner, f"{group}format_version")
        for name in [name for name in _NOTES if group + name in stored]:
            template[group + name] = None
            planner.mappings[group + name] = (*path, key.removesuffix("format_version") + name)
    weights = {id(state.get("step")): param for each in _releases for param, state in each.state.items()}
    for root in {root for group, root in groups.items() if f"{group}format_version" in stored}:
        saved = _by_owner(stored, f"{root}state.")
        for owner, own in _by_owner(template, f"{root}state.").items():
            if "step" in own and (fitted := _like(saved[owner], own, weights.get(id(own["step"])))):
                _refit(template, owner, own, fitted)
                refitted.append((_path_of(planner, f"{owner}step"), own, fitted))
    plan = original(planner)  # if this refuses the checkpoint, the caller's state dict is as it was
    for *path, key in unread:
        del _follow(planner.original_state_dict, path)[key]
    for (*path, key), own, fitted in refitted:
        _refit(_follow(planner.original_state_dict, path), key.removesuffix("step"), own, fitted)
    return plan


def _path_of(planner: Any, key: str) -> tuple[Any, ...]:
    """Where a key of the flat copy lies in the original."""
    return planner.mappings.get(key, (key,))


def _like(saved: Flat, own: Flat, weight: Tensor | None) -> Flat:
    """A parameter's template with the stored keys, shapes and dtypes.

    What it lacks is sharded like the weight if it has that shape, as a block's moments do, or else read whole.
    """
    fitted = {name: value for name, value in own.items() if name in saved}
    for name, entry in saved.items():
        if not hasattr(entry, "size"):
            continue
        ours: Any = own.get(name)
        dtype = entry.properties.dtype
        like = next((each for each in (ours, weight) if isinstance(each, Tensor) and each.shape == entry.size), None)
        if like is None:
            fitted[name] = torch.empty(entry.size, dtype=dtype, device="cpu")
        elif like is not ours or ours.dtype != dtype:
            fitted[name] = torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return fitted


def _refit(holder: Flat, start: str, own: Flat, fitted: Flat) -> None:
    for name in own.keys() - fitted.keys():
        del holder[start + name]
    holder.update({start + name: value for name, value in fitted.items() if value is not own.get(name)})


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
    return {key: values[path] for key, path in paths.items()}, paths


def _take_broadcast(original: Callable[..., None], local: Flat, keys: list[str], *rest: Any, **named: Any) -> None:
    """`local` pairs each shard with the whole tensor that has just been broadcast. A lone tensor is left as it is."""
    for key in keys:
        pair = local.get(key)
        if isinstance(pair, tuple) and pair[0].shape != pair[1].shape and _are_ours(local.get("param_groups")):
            local[key] = pair[1]
    original(local, keys, *rest, **named)


_PATCHES = patches.Shared(dcp_plan=_plan, dcp_unflatten=_unflatten, dcp_flatten=_flatten, dcp_broadcast=_take_broadcast)
