"""The turning of blocks, for the methods that give whole matrices or layers their turn at holding state.

Only this module touches a window's cursor, reshapes state at a turn, and sets `requires_grad` for `freeze_inactive`.
Groups with the same schedule share one window. Its cursor, `block_turn` and `block_age`, lies in each of them.
"""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from frugal_opt import layout, sharding
from frugal_opt.foreign import patches, wrappers
from frugal_opt.layout.blocks import EVERY_BLOCK, NO_BLOCK
from frugal_opt.numerics import randomness
from frugal_opt.plan import make_plan
from frugal_opt.projections.orders import ring
from frugal_opt.specs import Group
from frugal_opt.stepping import counters
from frugal_opt.stepping.record import ParameterRecord

CURSOR = ("block_turn", "block_age")
# What this module keeps in a group, and those of the keys that decide which parameters are active.
GROUP_KEYS = (*CURSOR, "param_trained")
WINDOW_NOTES = ("block_turn", "param_trained")
WINDOW_OPTIONS = ("block_order", "density", "seed", "update_gap", "exclude", "always_train", "update_ratio")

# A managed parameter carries the `requires_grad` that we gave it, so that a later optimizer knows whose doing it is.
_MARK = "_frugal_opt_requires_grad"


class Window(NamedTuple):
    members: list[ParameterRecord]
    units: dict[int, list[int]]  # block or matrix -> the places of its parameters in the optimizer
    width: int
    order: str
    seed: int
    gap: int
    always: set[int]  # the places of those that are active in every turn

    @property
    def turn(self) -> int:
        return self.members[0].group["block_turn"]

    @property
    def age(self) -> int:
        """The steps taken in this turn."""
        return self.members[0].group["block_age"]

    def active(self, turn: int) -> set[int]:
        units = sorted(self.units)
        chosen = _chosen_units(len(units), self.width, turn, self.order, self.seed)
        return self.always | {place for index in chosen for place in self.units[units[index]]}

    def marks(self) -> list[bool]:
        """Freezing or thawing a parameter shifts the window."""
        return [member.param.requires_grad or _is_trained(member) for member in self.members]

    def idle_reason(self) -> str | None:
        """Why taking turns comes to nothing, as in an optimizer that holds one parameter."""
        options, count = self.members[0].options.state, len(self.units)
        if self.members[0].projection.turns_by == "layer" and count == 1 and sum(map(len, self.units.values())) == 1:
            return (
                "This optimizer's only block is one parameter, so it is always active and keeps AdamW's whole state. "
                "Blocks take turns within one optimizer: give it the whole model."
            )
        if count and options.density and not self.width:
            return (
                f"density={options.density} selects none of this optimizer's {count} matrices, so they only get the "
                "state-free rule. Give one optimizer the whole model, raise density, or pass projection='columns'."
            )
        return None

    def count_step(self) -> bool:
        """Returns whether the window has moved."""
        turns, age = divmod(min(self.age + 1, self.gap), self.gap)
        self._set_cursor(self.turn + turns, age)
        return bool(turns)

    def bring_forward(self) -> None:
        """Makes the next step the last of this turn."""
        self._set_cursor(self.turn, self.gap - 1)

    def _set_cursor(self, turn: int, age: int) -> None:
        for group in {id(member.group): member.group for member in self.members}.values():
            group.update(block_turn=turn, block_age=age)


def start_cursor(group: Group) -> None:
    group.update(dict.fromkeys(CURSOR, 0))


def has_counted(group: Group) -> bool:
    return any(map(group.get, CURSOR))


def random_key(record: ParameterRecord, purpose: int, step: int) -> int:
    if record.projection.turns_by == "layer":  # a sharded checkpoint drops a frozen block's step count
        step = record.group["block_turn"] << 32 | record.group["block_age"]
    parameter = randomness.parameter_key(record.options.step.seed, record.index_in_optimizer)
    return randomness.key_of(step, purpose, key=parameter)


def open_windows(records: list[ParameterRecord]) -> list[Window]:
    """Finds the windows, and gives the records that lie outside them a resting parameter's plan."""
    pools: dict[tuple[bool, float, str, int, int], list[ParameterRecord]] = defaultdict(list)
    for record in records:
        if unit := record.projection.turns_by:
            density, step = 0 if unit == "layer" else record.options.state.density, record.options.step
            pools[unit == "layer", density, step.block_order, step.seed, step.update_gap].append(record)

    windows = []
    for (by_layer, density, order, seed, gap), pool in pools.items():
        trained = [record for record in pool if _is_trained(record)]
        units = (
            _layers(trained) if by_layer else {each.index_in_optimizer: [each.index_in_optimizer] for each in trained}
        )
        always = {record.index_in_optimizer for record in trained if record.block == EVERY_BLOCK}
        windows.append(Window(pool, units, 1 if by_layer else round(density * len(units)), order, seed, gap, always))
        active = windows[-1].active(windows[-1].turn)
        for record in pool:
            if record.index_in_optimizer not in active:
                record.plan = in_turn(record, False).plan
    return windows


@functools.lru_cache(maxsize=64)
def _chosen_units(count: int, width: int, turn: int, order: str, seed: int) -> tuple[int, ...]:
    """The window moves by its own width and wraps around. A random order is drawn anew for each lap."""
    if not count:
        return ()
    lap, first = divmod(turn * width, count)
    sequence = ring(count, order, seed, lap)
    return tuple(sequence[(first + offset) % count] for offset in range(width))


def _layers(members: list[ParameterRecord]) -> dict[int, list[int]]:
    blocks: dict[int, list[ParameterRecord]] = defaultdict(list)
    for member in members:
        if member.block not in (NO_BLOCK, EVERY_BLOCK):
            blocks[member.block].append(member)

    units = {}
    for number, block in blocks.items():
        kept = [member for member in block if member.role not in member.group.get("exclude", ())]
        # The norm that is left of BERT's excluded embeddings is not worth a turn.
        if len(kept) == len(block) or any(member.role != "dense" for member in kept):
            units[number] = [member.index_in_optimizer for member in kept]
    return units


def in_turn(record: ParameterRecord, active: bool) -> ParameterRecord:
    """This parameter inside or outside a window. For the methods that have none it is itself."""
    if not record.projection.turns_by:
        return record
    plan = make_plan(record.options.state, tuple(record.param.shape), record.param.dtype, active)
    return replace(record, plan=plan, preparation=None)


def has_changed_turn(record: ParameterRecord) -> bool:
    """Whether the state is that of an active block while the plan is an inactive one's, or the reverse."""
    plan, state = record.plan, record.state
    if not record.projection.turns_by or state.keys() != {*plan.tensors, *plan.counters}:
        return False
    return (state["exp_avg"].numel() > 0) != (plan.tensors["exp_avg"].bytes > 0)


def reshape_state(records: list[ParameterRecord], moved: bool = False) -> None:
    """Gives each parameter the state that its place in a block schedule needs, freeing before it allocates.

    A window also shifts without moving on, when a parameter is unfrozen or added, or an option changes.
    """

    def restarts(record: ParameterRecord) -> bool:
        return moved and record.options.step.on_refresh == "reset" and record.block != EVERY_BLOCK

    changing = [record for record in records if record.state and (has_changed_turn(record) or restarts(record))]
    for record in changing:
        for name, spec in record.plan.tensors.items():
            if name.startswith("exp_avg") or record.state[name].shape != spec.shape:
                del record.state[name]
    for record in changing:
        counters.write(record.state, "moment_step", 0)
        for name, spec in record.plan.tensors.items():
            if name not in record.state:
                record.state[name] = sharding.allocate(record.param, spec, record.plan.view)


def gets_gradients(record: ParameterRecord) -> bool:
    return record.param.requires_grad or record.param.grad is not None or is_managed(record)


def _is_trained(record: ParameterRecord) -> bool:
    return gets_gradients(record) or bool(record.state)


def freezes_blocks(groups: list[Group]) -> bool:
    return any(group.get("freeze_inactive") for group in groups)


def is_managed(record: ParameterRecord) -> bool:
    """Whether the optimizer sets this parameter's `requires_grad`. Those that the user froze stay frozen."""
    return _manages(record.group, record.index_in_group)


def _manages(group: Group, position: int) -> bool:
    return bool(group.get("freeze_inactive")) and group["param_trained"][position]


def check_freezing(records: list[ParameterRecord]) -> None:
    managed = [record.param for record in records if is_managed(record)]
    if managed and (any(map(sharding.is_sharded, managed)) or wrappers.ddp_around(managed)):
        raise RuntimeError(
            "freeze_inactive=True cannot work with DDP or FSDP2: they settle which gradients to synchronise when they "
            "wrap the model, so later blocks would train out of step. Pass freeze_inactive=False, which takes the "
            "same steps."
        )


def freeze(records: list[ParameterRecord]) -> None:
    for record in records:
        if is_managed(record):
            _set(record.param, record.plan.moves)
            if not record.plan.moves:
                record.param.grad = None


def _set(param: Tensor, requires_grad: bool) -> None:
    if not is_marked(param):
        weakref.finalize(param, _while_frozen.release, id(param))
    _while_frozen.hold(id(param))
    setattr(param.requires_grad_(requires_grad), _MARK, requires_grad)


def _name_the_remedy(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        backward(*args, **kwargs)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise RuntimeError(
            f"{error}. BAdam(freeze_inactive=True) has frozen all but one block, and the loss has no gradient for that "
            "one. Reentrant activation checkpointing does this: checkpoint with use_reentrant=False. If the loss does "
            "not use the block, freeze it before you build the optimizer. freeze_inactive=False serves in either case."
        ) from None


_while_frozen = patches.Shared(backward=_name_the_remedy)


def thaw(groups: list[Group]) -> None:
    _thaw(group["params"][position] for group, position in layout.members(groups) if _manages(group, position))


def is_marked(param: Tensor) -> bool:
    """Whether some optimizer, and not the user, has last set `requires_grad`."""
    return hasattr(param, _MARK)


def thaw_marked(params: Iterable[Tensor]) -> None:
    _thaw(filter(is_marked, params))


def _thaw(params: Iterable[Tensor]) -> None:
    for param in params:
        _unmark(param.requires_grad_(True))


def _unmark(param: Tensor) -> None:
    vars(param).pop(_MARK, None)
    _while_frozen.release(id(param))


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
            _unmark(param.requires_grad_(is_as_left or param.requires_grad))
    for group in groups:
        if "freeze_inactive" in group:
            group["param_trained"] = [param.requires_grad for param in group["params"]]


def relieve_starved_block(records: list[ParameterRecord]) -> None:
    """Follows a step. If the active block's turn has brought its matrices no gradient, that would go on for good."""
    managed = [record for record in records if is_managed(record) and record.block != EVERY_BLOCK]
    active = [record for record in managed if record.plan.moves]
    watched = [record for record in active if record.param.ndim > 1] or active
    if not watched or any(record.state and counters.read(record.state, "moment_step") for record in watched):
        return
    first = min(record.block for record in managed if record.block != NO_BLOCK)
    needed = (record.param for record in managed if record.block == first or record.plan.moves)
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


def refuse_dropped_state(records: list[ParameterRecord]) -> None:
    """torch's `set_state_dict` drops the state of what is frozen now, which may be the checkpoint's active block."""
    for record in records:
        has_begun = has_counted(record.group) if record.block == EVERY_BLOCK else record.group["block_age"]
        if (
            record.plan.moves
            and has_begun
            and is_managed(record)
            and not record.state
            and not record.param.requires_grad
        ):
            raise ValueError(
                f"The state of {record.label}, whose turn it is in the checkpoint, is missing: torch's set_state_dict "
                "leaves out frozen parameters. Call frugal_opt.unfreeze(optimizer) first. Loading freezes them again."
            )
