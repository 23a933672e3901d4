"""The block methods give whole matrices or layers their turn at holding state. Other classes have no window.

Groups with the same schedule share one window. Its cursor, `block_turn` and `block_age`, lies in each of them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from frugal_opt import sharding
from frugal_opt.layout.blocks import EVERY_BLOCK, NO_BLOCK
from frugal_opt.projections.orders import ring
from frugal_opt.specs import Group
from frugal_opt.stepping import allocation, counters, freezing
from frugal_opt.stepping.entry import ParamEntry

CURSOR = ("block_turn", "block_age")
# What this module keeps in a group, and those of the keys that decide which parameters are active.
GROUP_KEYS = (*CURSOR, "param_trained")
WINDOW_NOTES = ("block_turn", "param_trained")


class Window(NamedTuple):
    members: list[ParamEntry]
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
        """The window moves by its own width and wraps around. A random order is drawn anew for each lap."""
        if not (units := sorted(self.units)):
            return self.always
        lap, first = divmod(turn * self.width, len(units))
        twice = 2 * ring(len(units), self.order, self.seed, lap)
        return self.always.union(*(self.units[units[index]] for index in twice[first : first + self.width]))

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


class BlockSchedule:
    """An optimizer's windows."""

    def __init__(self) -> None:
        self.windows: list[Window] = []
        self.is_thawed = False

    def trained(self) -> list[bool]:
        """Freezing or thawing a parameter shifts a window."""
        return [each.param.requires_grad or _is_trained(each) for window in self.windows for each in window.members]

    def end_step(
        self,
        has_stepped: bool,
        was_dry_run: bool,
        sync: Callable[[], list[ParamEntry]],
        settle: Callable[[list[ParamEntry]], None],
    ) -> None:
        """Windows move after a step and not before the next, so that its backward pass can be spared."""
        members = [member for window in self.windows for member in window.members]
        if managed := [*filter(freezing.is_managed, members)]:
            self._tend_frozen(managed, was_dry_run, settle)
        if has_stepped and (moved := [window for window in self.windows if window.count_step()]):
            entries = sync()
            turning = [entries[member.index_in_optimizer] for window in moved for member in window.members]
            reshape_state(turning, moved=True)
            freezing.freeze(turning)

    def _tend_frozen(
        self, managed: list[ParamEntry], was_dry_run: bool, settle: Callable[[list[ParamEntry]], None]
    ) -> None:
        if managed[0].states and (fresh := [each for each in managed if not each.state]):
            settle(fresh)  # now, since a run that resumes from their state knows no first rate
            # A frozen block has had no gradient, but a checkpoint's keys must not depend on whose turn it has been.
            allocation.allocate([each.in_turn(False) for each in fresh])
        if was_dry_run:
            # torch is about to save or load, and would load no state for a frozen parameter. Both freeze them again.
            freezing.thaw_marked(each.param for each in managed)
            self.is_thawed = True
        else:
            self.freeze_again(managed)
            freezing.relieve_starved_block(managed)

    def freeze_again(self, entries: list[ParamEntry]) -> None:
        if self.is_thawed:
            self.is_thawed = False
            freezing.freeze(entries)


def start_cursor(group: Group) -> None:
    group.update(dict.fromkeys(CURSOR, 0))


def has_counted(group: Group) -> bool:
    return any(map(group.get, CURSOR))


def rest_outside_windows(entries: list[ParamEntry]) -> None:
    """Gives those whose turn it is not a resting parameter's plan."""
    for window in windows_of(entries):
        active = window.active(window.turn)
        for entry in window.members:
            if entry.index_in_optimizer not in active:
                entry.plan = entry.in_turn(False).plan


def windows_of(entries: list[ParamEntry]) -> list[Window]:
    pools: dict[tuple[bool, float, str, int, int], list[ParamEntry]] = defaultdict(list)
    for entry in entries:
        if unit := entry.projection.turns_by:
            density, step = 0 if unit == "layer" else entry.options.state.density, entry.options.step
            pools[unit == "layer", density, step.block_order, step.seed, step.update_gap].append(entry)

    windows = []
    for (by_layer, density, order, seed, gap), pool in pools.items():
        trained = [entry for entry in pool if _is_trained(entry)]
        units = (
            _layers(trained) if by_layer else {each.index_in_optimizer: [each.index_in_optimizer] for each in trained}
        )
        always = {entry.index_in_optimizer for entry in trained if entry.block == EVERY_BLOCK}
        windows.append(Window(pool, units, 1 if by_layer else round(density * len(units)), order, seed, gap, always))
    return windows


def _layers(members: list[ParamEntry]) -> dict[int, list[int]]:
    blocks: dict[int, list[ParamEntry]] = defaultdict(list)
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


def has_changed_turn(entry: ParamEntry) -> bool:
    """Whether the state is that of an active block while the plan is an inactive one's, or the reverse."""
    plan, state = entry.plan, entry.state
    if not entry.projection.turns_by or state.keys() != {*plan.tensors, *plan.counters}:
        return False
    return (state["exp_avg"].numel() > 0) != (plan.tensors["exp_avg"].bytes > 0)


def reshape_state(entries: list[ParamEntry], moved: bool = False) -> None:
    """Gives each parameter the state that its place in a block schedule needs, freeing before it allocates.

    A window also shifts without moving on, when a parameter is unfrozen or added, or an option changes.
    """

    def restarts(entry: ParamEntry) -> bool:
        return moved and entry.options.step.on_refresh == "reset" and entry.block != EVERY_BLOCK

    changing = [entry for entry in entries if entry.state and (has_changed_turn(entry) or restarts(entry))]
    for entry in changing:
        for name, spec in entry.plan.tensors.items():
            if name.startswith("exp_avg") or entry.state[name].shape != spec.shape:
                del entry.state[name]
    for entry in changing:
        counters.write(entry.state, "moment_step", 0)
        for name, spec in entry.plan.tensors.items():
            if name not in entry.state:
                entry.state[name] = sharding.allocate(entry.param, spec, entry.plan.view)


def _is_trained(entry: ParamEntry) -> bool:
    return freezing.gets_gradients(entry) or bool(entry.state)


def refuse_dropped_state(entries: list[ParamEntry]) -> None:
    """torch's `set_state_dict` drops the state of what is frozen now, which may be the checkpoint's active block."""
    for entry in entries:
        has_begun = has_counted(entry.group) if entry.block == EVERY_BLOCK else entry.group["block_age"]
        if (
            entry.plan.moves
            and has_begun
            and freezing.is_managed(entry)
            and not entry.state
            and not entry.param.requires_grad
        ):
            raise ValueError(
                f"The state of {entry.label}, whose turn it is in the checkpoint, is missing: torch's set_state_dict "
                "leaves out frozen parameters. Call frugal_opt.unfreeze(optimizer) first. Loading freezes them again."
            )
