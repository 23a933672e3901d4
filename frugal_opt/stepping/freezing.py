"""BAdam's `freeze_inactive`. Only this module sets `requires_grad`."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from frugal_opt import layout, sharding
from frugal_opt.compat import ddp, patches
from frugal_opt.layout.blocks import EVERY_BLOCK, NO_BLOCK
from frugal_opt.specs import Group
from frugal_opt.stepping import counters
from frugal_opt.stepping.entry import ParamEntry

# A managed parameter carries the `requires_grad` that we gave it, so that a later optimizer knows whose doing it is.
_MARK = "_frugal_opt_requires_grad"

NEEDS_ONE_RANK = (
    "freeze_inactive=True cannot work with DDP or FSDP2: they settle which gradients to synchronise when they wrap the "
    "model, so later blocks would train out of step. Pass freeze_inactive=False, which takes the same steps."
)


def gets_gradients(entry: ParamEntry) -> bool:
    return entry.param.requires_grad or entry.param.grad is not None or is_managed(entry)


def is_managed(entry: ParamEntry) -> bool:
    """Whether the optimizer sets this parameter's `requires_grad`. Those that the user froze stay frozen."""
    return _manages(entry.group, entry.index_in_group)


def _manages(group: Group, position: int) -> bool:
    return bool(group.get("freeze_inactive")) and group["param_trained"][position]


def check(entries: list[ParamEntry]) -> None:
    if any(is_managed(entry) and sharding.is_sharded(entry.param) for entry in entries):
        raise RuntimeError(NEEDS_ONE_RANK)


def freeze(entries: list[ParamEntry]) -> None:
    for entry in entries:
        if is_managed(entry):
            _set(entry.param, entry.plan.moves)
            if not entry.plan.moves:
                entry.param.grad = None


def _set(param: Tensor, requires_grad: bool) -> None:
    _while_frozen.hold(param)
    setattr(param.requires_grad_(requires_grad), _MARK, requires_grad)


@torch._disable_dynamo
def _refuse_ddp(prepare: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and any(map(is_marked, ddp.params_of(wrapper))):
        raise RuntimeError(NEEDS_ONE_RANK)
    return prepare(wrapper, *args, **kwargs)


_while_frozen = patches.Shared(ddp_forward=_refuse_ddp)


def note_unpickled(groups: Iterable[Group]) -> None:
    for param in (param for group in groups if group.get("freeze_inactive") for param in group["params"]):
        if is_marked(param):
            _while_frozen.hold(param)


def thaw(groups: list[Group]) -> None:
    for group, position in layout.members(groups):
        if _manages(group, position):
            _unmark(group["params"][position])


def thaw_turned_off(groups: list[Group]) -> None:
    thaw_marked(param for group in groups if group.get("freeze_inactive") is False for param in group["params"])


def is_marked(param: Tensor) -> bool:
    """Whether some optimizer, and not the user, has last set `requires_grad`."""
    return hasattr(param, _MARK)


def thaw_marked(params: Iterable[Tensor]) -> None:
    for param in filter(is_marked, params):
        _unmark(param)


def _unmark(param: Tensor, requires_grad: bool = True) -> None:
    vars(param.requires_grad_(requires_grad)).pop(_MARK, None)
    _while_frozen.release(param)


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
            stacklevel=5,
        )
        for param in marked:
            _unmark(param, is_as_left or param.requires_grad)
    for group in groups:
        if "freeze_inactive" in group:
            group["param_trained"] = [param.requires_grad for param in group["params"]]


def relieve_starved_block(entries: list[ParamEntry]) -> None:
    """Follows a step. If the active block's turn has brought its matrices no gradient, that would go on for good."""
    managed = [entry for entry in entries if is_managed(entry) and entry.block != EVERY_BLOCK]
    active = [entry for entry in managed if entry.plan.moves]
    watched = [entry for entry in active if entry.param.ndim > 1] or active
    if not watched or any(entry.state and counters.read(entry.state, "moment_step") for entry in watched):
        return
    first = min(entry.block for entry in managed if entry.block != NO_BLOCK)
    needed = (entry.param for entry in managed if entry.block == first or entry.plan.moves)
    frozen = [param for param in needed if not param.requires_grad]
    if frozen:
        warnings.warn(
            f"BAdam's active block, with {watched[0].label}, got no gradient. Reentrant activation checkpointing does "
            "that when everything before it is frozen, so the first block asks for gradients until this turn ends. "
            "Checkpoint with use_reentrant=False, or pass freeze_inactive=False.",
            stacklevel=2,
        )
    for param in frozen:
        _set(param, True)
