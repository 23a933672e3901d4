"""BAdam's `freeze_inactive`: only the active block asks for gradients."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from frugal_opt import counters, layout, sharding, wrappers
from frugal_opt.layout import Group
from frugal_opt.layout.blocks import NO_BLOCK
from frugal_opt.slot import Slot

# A managed parameter carries the `requires_grad` that we gave it, so that a later optimizer knows whose doing it is.
_MARK = "_frugal_opt_requires_grad"


def is_managed(group: Group, position: int) -> bool:
    """Whether the optimizer sets this parameter's `requires_grad`. Those that the user froze stay frozen."""
    return bool(group.get("freeze_inactive")) and group["param_trained"][position]


def check(slots: list[Slot]) -> None:
    managed = [slot.param for slot in slots if is_managed(slot.group, slot.position)]
    if managed and (any(map(sharding.is_sharded, managed)) or wrappers.under_ddp(managed)):
        raise RuntimeError(
            "freeze_inactive=True cannot work with DDP or FSDP2: they settle which gradients to synchronise when they "
            "wrap the model, so later blocks would train out of step. Pass freeze_inactive=False, which takes the "
            "same steps."
        )


def apply(slots: list[Slot]) -> None:
    for slot in slots:
        if is_managed(slot.group, slot.position):
            _set(slot.param, slot.plan.moves)
            if not slot.plan.moves:
                slot.param.grad = None


def _set(param: Tensor, requires_grad: bool) -> None:
    setattr(param.requires_grad_(requires_grad), _MARK, requires_grad)


def release(groups: list[Group]) -> None:
    _thaw(group["params"][position] for group, position in layout.members(groups) if is_managed(group, position))


def is_marked(param: Tensor) -> bool:
    """Whether some optimizer, and not the user, has last set `requires_grad`."""
    return hasattr(param, _MARK)


def release_marked(params: Iterable[Tensor]) -> None:
    _thaw(filter(is_marked, params))


def _thaw(params: Iterable[Tensor]) -> None:
    for param in params:
        vars(param.requires_grad_(True)).pop(_MARK, None)


def take_over(groups: list[Group]) -> None:
    """Notes which parameters of new groups are trained, once an earlier optimizer's freezing is undone."""
    marked = [param for group in groups for param in group["params"] if is_marked(param)]
    frozen = [param for param in marked if not param.requires_grad]
    if marked:
        # Where the user has frozen the active block too, there is no telling which others they meant.
        is_as_left = not any(getattr(param, _MARK) for param in frozen)
        outcome = "ask for gradients again" if is_as_left else "stay frozen, since more has been frozen by hand"
        warnings.warn(
            "An earlier BAdam(freeze_inactive=True) has left this model's inactive blocks frozen. "
            f"The {len(frozen)} such parameters that this optimizer was given {outcome}, and any others stay frozen. "
            "Call frugal_opt.unfreeze(model) before you choose the parameters for a new optimizer.",
            stacklevel=4,
        )
        for param in marked:
            delattr(param.requires_grad_(is_as_left or param.requires_grad), _MARK)
    for group in groups:
        if "freeze_inactive" in group:
            group["param_trained"] = [param.requires_grad for param in group["params"]]


def relieve_starved_block(slots: list[Slot], states: Mapping[Tensor, dict[str, Any]]) -> None:
    """Follows a step. If the active block's turn has brought its matrices no gradient, that would go on for good."""
    managed = [slot for slot in slots if is_managed(slot.group, slot.position)]
    active = [slot for slot in managed if slot.plan.moves]
    watched = [slot for slot in active if slot.param.ndim > 1] or active
    if not watched or any(
        states.get(slot.param) and counters.read(states[slot.param], "moment_step") for slot in watched
    ):
        return
    blocks = [slot.group["param_blocks"][slot.position] for slot in managed]
    first = min(block for block in blocks if block != NO_BLOCK)
    frozen = [
        slot.param
        for slot, block in zip(managed, blocks, strict=True)
        if (block == first or slot.plan.moves) and not slot.param.requires_grad
    ]
    if frozen:
        warnings.warn(
            f"BAdam's active block, with {watched[0].label}, got no gradient. Reentrant activation checkpointing does "
            "that when everything before it is frozen, so the first block asks for gradients until this turn ends. "
            "Checkpoint with use_reentrant=False, or pass freeze_inactive=False.",
            stacklevel=2,
        )
    for param in frozen:
        _set(param, True)


def refuse_dropped_state(slots: list[Slot], states: list[dict[str, Any]]) -> None:
    """torch's `set_state_dict` drops the state of what is frozen now, which may be the checkpoint's active block."""
    for slot, saved in zip(slots, states, strict=True):
        is_mid_turn = slot.plan.moves and slot.group["block_age"] and is_managed(slot.group, slot.position)
        if is_mid_turn and not saved and not slot.param.requires_grad:
            raise ValueError(
                f"The state of {slot.label}, whose turn it is in the checkpoint, is missing: torch's set_state_dict "
                "leaves out frozen parameters. Call frugal_opt.unfreeze(optimizer) first. Loading freezes them again."
            )
