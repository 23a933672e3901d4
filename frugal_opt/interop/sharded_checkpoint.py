"""Lets torch.distributed.checkpoint load a block method, whose state moves from parameter to parameter."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from frugal_opt.foreign.older_torch import load_alone
from frugal_opt.foreign.wrappers import unwrap, unwrapped
from frugal_opt.layout import LAYOUT_KEYS
from frugal_opt.optimizer import roster_of, templates
from frugal_opt.optimizer.checkpoint import is_of_another_split
from frugal_opt.optimizer.roster import Roster
from frugal_opt.specs import Group
from frugal_opt.stepping import turns
from frugal_opt.stepping.record import ParameterRecord

# All that decides which parameters are active, and under which rule.
_WINDOW_KEYS = (
    *turns.GROUP_KEYS,
    *turns.WINDOW_OPTIONS,
    "role",
    "has_head",
    *(key for key in LAYOUT_KEYS if key != "param_shapes"),
)
_CURSOR = re.compile(rf"(?P<key>.*?)\.?param_groups\.(?P<group>.+)\.{turns.CURSOR[0]}")


def prepare_load(optimizer: Any, checkpoint_id: str | os.PathLike[str], key: str | None = None) -> None:
    """Gives the optimizer the state tensors that a torch.distributed.checkpoint folder is loaded into.

    Call it on every rank before `get_state_dict`, and load as usual. The block methods need it, since their state must
    belong to the saved window. It also spares any method the full set of gradients that torch would allocate to make
    the state. See docs/distributed.md#sharded-checkpoints.

    Args:
        optimizer: One of frugal_opt's optimizers, which is about to be loaded.
        checkpoint_id: The checkpoint's folder.
        key: The optimizer's place in the saved dict, such as `"optimizers.0"`, where the folder holds several.
    """
    roster = roster_of(optimizer, "prepare_load")
    templates.expect_load(unwrap(optimizer))
    roster.notice_replaced_parameters()
    try:
        folder = _Folder(checkpoint_id, key)
        names = _stored_names(roster.groups, folder)
        windows = _read_windows(roster.groups, names, folder)
    except (ValueError, OSError):
        if roster.windows:
            raise
        # With no window to take over, the optimizer's own roles serve. What does not fit, the load will name.
        _allocate(roster, roster.records)
        return
    groups = zip(roster.groups, windows, names, strict=True)
    if folder.is_flattened and any(is_of_another_split(ours, saved | {"params": own}) for ours, saved, own in groups):
        _prepare_other_split(roster, [name for own in names for name in own], folder)
    else:
        _prepare_same_split(roster, windows, folder)


class _Folder:
    """One optimizer's part of a checkpoint."""

    def __init__(self, checkpoint_id: str | os.PathLike[str], key: str | None) -> None:
        import torch.distributed.checkpoint as dcp

        self.path = checkpoint_id
        self.stored: dict[str, Any] = dcp.FileSystemReader(checkpoint_id).read_metadata().state_dict_metadata
        cursors = [match for name in self.stored if (match := _CURSOR.fullmatch(name))]
        keys = sorted({match["key"] for match in cursors})
        if not keys:
            raise ValueError(f"{checkpoint_id} holds no checkpoint of a frugal_opt optimizer.")
        if key not in keys and (key is not None or len(keys) > 1):
            raise ValueError(f"key={key!r} names no single optimizer in {checkpoint_id}. It must be one of {keys}.")
        key = keys[0] if key is None else key
        self.root = f"{key}." if key else ""
        # The groups' numbers. Flattened, each parameter has a copy of its group's options under its own name.
        self.owners = [match["group"] for match in cursors if match["key"] == key]
        self.is_flattened = not all(owner.isdigit() for owner in self.owners)

    def option(self, owner: str, name: str) -> str:
        return f"{self.root}param_groups.{owner}.{name}"

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these small values that are stored."""
        import torch.distributed.checkpoint as dcp

        def template(stored: Any) -> Tensor | None:
            is_tensor = isinstance(stored, dcp.TensorStorageMetadata)
            return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu") if is_tensor else None

        values = {name: template(self.stored[name]) for name in names if name in self.stored}
        load_alone(values, self.path)
        return values


def _stored_names(groups: list[Group], folder: _Folder) -> list[list[str]]:
    """For each group, the names under which its options are stored: its number, or its parameters' names."""
    if not folder.is_flattened:
        if len(folder.owners) == len(groups):
            return [[number] for number in sorted(folder.owners, key=int)]
        raise ValueError(f"The optimizer in {folder.path} has other groups. Build the same as the run that saved.")

    # The folder may hold a whole pipeline, and may know the model by a longer name than the optimizer does.
    endings = defaultdict(list)
    for owner in folder.owners:
        parts = owner.split(".")
        for start in range(len(parts)):
            endings[".".join(parts[start:])].append(owner)
    endings.update({owner: [owner] for owner in folder.owners})
    found = [[endings[unwrapped(name)] for name in group.get("param_names", ())] for group in groups]
    unique = {owners[0] for own in found for owners in own if len(owners) == 1}
    count = sum(len(group["params"]) for group in groups)
    if len(unique) == count:
        return [[owners[0] for owners in own] for own in found]
    if len(folder.owners) == count:  # the metadata lists them in order
        remaining = iter(folder.owners)
        return [[next(remaining) for _ in group["params"]] for group in groups]
    raise ValueError(
        f"The optimizer in {folder.path} has other parameters than this one. Build the same groups as the run that "
        "saved. For a stage of a pipeline, build the optimizer from its module or its named_parameters()."
    )


def _read_windows(groups: list[Group], names: list[list[str]], folder: _Folder) -> list[Group]:
    """A flattened checkpoint has nothing for an empty group."""
    keys = (*_WINDOW_KEYS, "param_shapes", "param_names")
    wanted = [{option: folder.option(own[0], option) for option in keys} if own else {} for own in names]
    values = folder.read(name for options in wanted for name in options.values())
    return [
        {
            option: values[name]
            for option, name in options.items()
            if name in values and (option in group or option == "has_head")
        }
        for group, options in zip(groups, wanted, strict=True)
    ]


def _prepare_same_split(roster: Roster, windows: list[Group], folder: _Folder) -> None:
    for number, (group, window) in enumerate(zip(roster.groups, windows, strict=True)):
        if "param_roles" in window and len(window["param_roles"]) != len(group["params"]):
            raise ValueError(
                f"Group {number} has {len(group['params'])} parameters, but it has {len(window['param_roles'])} in "
                f"{folder.path}. Build the same model and groups as the run that saved."
            )
    turns.thaw(roster.groups)
    for group, window in zip(roster.groups, windows, strict=True):
        group.update({option: window[option] for option in _WINDOW_KEYS if option in window})
    records = roster.records
    turns.freeze(records)
    # Before the first step, no block has state.
    has_stepped = any(map(turns.has_counted, windows))
    if roster.windows and not has_stepped:
        steps = (name for name in folder.stored if name.startswith(f"{folder.root}state.") and name.endswith(".step"))
        has_stepped = any(folder.read(steps).values())
    _allocate(roster, records if has_stepped else [turns.in_turn(record, False) for record in records])


def _prepare_other_split(roster: Roster, names: list[str], folder: _Folder) -> None:
    """Each stage had a window of its own. State is loaded as it was stored, and follows the new window afterwards."""

    def as_stored(record: ParameterRecord) -> ParameterRecord:
        stored = folder.stored.get(f"{folder.root}state.{names[record.index_in_optimizer]}.exp_avg")
        return turns.in_turn(record, stored is not None and stored.size.numel() > 0)

    records = roster.records
    for record in records:
        record.states.pop(record.param, None)
    for group in roster.groups:
        turns.start_cursor(group)
    turns.thaw(roster.groups)  # torch loads no state for a frozen parameter
    _allocate(roster, [as_stored(record) for record in records])


def _allocate(roster: Roster, records: list[ParameterRecord]) -> None:
    trained = [record for record in records if record.param.requires_grad or turns.is_managed(record)]
    for record in trained:  # the checkpoint's roles may differ from those that this state was made for
        if record.state and not turns.has_changed_turn(record) and record.state_mismatch():
            record.state.clear()
    turns.reshape_state(trained)
    roster.allocate(trained)
