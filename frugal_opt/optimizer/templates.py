"""Lets torch.distributed.checkpoint load a run that has another rule, or other roles, than the loading optimizer.

torch takes the loading optimizer's state dict for a template, and needs each of its keys and shapes in the checkpoint.
It makes that template before it sees the checkpoint, and shows the optimizer none of it until all has been read. So
five of its functions are patched. They only get the stored values as far as `load_state_dict`, which checks them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from frugal_opt.foreign import patches
from frugal_opt.optimizer.versions import ADDED_OPTIONS

Flat = dict[str, Any]

_VERSION_KEY = re.compile(r"(?P<group>(?P<root>.*?)param_groups\..+\.)format_version")
_NOTE = "has_head"  # LeanAdamW's. It decides an embedding's state, and either side may lack it
_OPTIONAL = (*ADDED_OPTIONS, _NOTE)
_TORCHS_LISTS = ("params", "param_names", "betas")  # AdamW's checkpoints have these too
_ABSENT = object()
_patched: set[str] = set()


def patch_loaders() -> None:
    """Once, and only in a program that has imported them."""
    arounds: dict[str, Callable[..., Any]] = {
        "dcp_plan": _plan,
        "dcp_unflatten": _unflatten,
        "dcp_flatten": _flatten,
        "dcp_full": _take_full,
        "dcp_broadcast": _take_broadcast,
    }
    for name, around in arounds.items():
        if name not in _patched and patches.exists(name):
            _patched.add(name)
            patches.wrap(name, around)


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
    unread = [_path_of(planner, key) for key in {group + _NOTE for group in groups} & (template.keys() - stored.keys())]
    for group in groups:
        for key in {group + name for name in _OPTIONAL} - stored.keys():
            template.pop(key, None)
        if group + _NOTE in stored:
            *path, key = _path_of(planner, f"{group}format_version")
            template[group + _NOTE] = None
            planner.mappings[group + _NOTE] = (*path, key.removesuffix("format_version") + _NOTE)
    for root in {root for group, root in groups.items() if f"{group}format_version" in stored}:
        saved = _by_owner(stored, f"{root}state.")
        for owner, own in _by_owner(template, f"{root}state.").items():
            if "step" in own and (fitted := _like(saved[owner], own)):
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


def _like(saved: Flat, own: Flat) -> Flat | None:
    """A parameter's template with the stored keys, shapes and dtypes. What has another shape is read whole."""
    fitted = {name: value for name, value in own.items() if name in saved}
    for name, entry in saved.items():
        if not hasattr(entry, "size"):
            continue
        ours, dtype = own.get(name), entry.properties.dtype
        if not isinstance(ours, Tensor) or ours.shape != entry.size:
            if isinstance(ours, Tensor) and 0 in (*ours.shape, *entry.size):
                return None  # a block's state is as large as its weights, so it is left to `prepare_load`
            fitted[name] = torch.empty(entry.size, dtype=dtype, device="cpu")
        elif ours.dtype != dtype:
            fitted[name] = torch.empty_like(ours, dtype=dtype)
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


def _unflatten(original: Callable[..., Any], optimizer: Any, flat: Flat, *rest: Any) -> Any:
    if not all("format_version" in group and "optimizer" in group for group in optimizer.param_groups):
        return original(optimizer, flat, *rest)
    nested, saved = original(optimizer, _Lenient(flat), *rest), _by_owner(flat, "state.")
    groups = [{key: value for key, value in group.items() if value is not _ABSENT} for group in nested["param_groups"]]
    for group in groups:
        if (key := f"param_groups.{group['params'][0]}.{_NOTE}") in flat:
            group[_NOTE] = flat[key]
    states = {name: saved.get(f"state.{name}.", state) for name, state in nested["state"].items()}
    return {"state": states, "param_groups": groups}


def _flatten(original: Callable[[Any], tuple[Flat, Flat]], nested: dict[str, Any]) -> tuple[Flat, Flat]:
    """Keeps each list in our groups whole, since the template may have None there, as it has for clipping's norms."""
    groups = nested.get("param_groups", ())
    if not groups or not all("format_version" in group and "optimizer" in group for group in groups):
        return original(nested)
    hollow = [{key: value if key in _TORCHS_LISTS else None for key, value in group.items()} for group in groups]
    flat, paths = original(nested | {"param_groups": hollow})
    for number, group in enumerate(groups):
        flat |= {f"param_groups.{number}.{key}": value for key, value in group.items() if key not in _TORCHS_LISTS}
    return flat, paths


def _take_full(original: Callable[..., None], full: Flat, local: Flat, *rest: Any, **named: Any) -> None:
    """Holds back what the template lacks, such as version 1's `has_head`. torch then adds it in the right place."""
    known = {key: value for key, value in full.items() if key in local} if _our_groups(local) else full
    original(known, local, *rest, **named)


def _take_broadcast(original: Callable[..., None], local: Flat, keys: list[str], *rest: Any, **named: Any) -> None:
    """`local` pairs each shard with the whole tensor that has just been broadcast. A lone tensor is left as it is."""
    for key in keys:
        pair = local.get(key)
        if isinstance(pair, tuple) and pair[0].shape != pair[1].shape and _our_groups(local):
            local[key] = pair[1]
    original(local, keys, *rest, **named)
