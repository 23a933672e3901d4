"""The owner of an optimizer's per-parameter records, and the one way from the rest of the package into its core."""

import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from frugal_opt import layout, sharding
from frugal_opt.layout import fused
from frugal_opt.layout.evidence import Finding
from frugal_opt.optimizer import checkpoint, intake, option_checks
from frugal_opt.options import RoleOptions
from frugal_opt.plan import make_plan
from frugal_opt.sharding import Shard
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import Allowed
from frugal_opt.stepping import batched_refresh, preparation, turns
from frugal_opt.stepping.record import ParameterRecord
from frugal_opt.stepping.step_loop import Squad

States = dict[Tensor, dict[str, Any]]

# What a record is made from, of the keys that the optimizer itself keeps in a group.
_NOTES = (*layout.LAYOUT_KEYS, "has_head", "use_muon", *turns.WINDOW_NOTES)


class Choices(NamedTuple):
    """What a class decides."""

    role: Callable[[Group, int], str]
    options: Callable[[Group, str], RoleOptions]
    allowed: Mapping[str, Allowed]
    head_sizes: Callable[[], Mapping[tuple[int, ...], int]]
    group_keys: tuple[str, ...]


class Lineup(NamedTuple):
    records: list[ParameterRecord]
    windows: list[turns.Window]


class Roster:
    """It derives each record once, and again only when an option, a tensor or a block window has changed.

    It is never pickled. It refers to its optimizer weakly, so that deleting that frees its state at once.
    """

    def __init__(self, optimizer: Optimizer, choices: Choices) -> None:
        self._optimizer, self._choices = weakref.proxy(optimizer), choices
        self._lineup = Lineup([], [])
        self._marks: object = None
        # The rate may lie on a GPU, so it is left out. Each step reads it anew.
        self._option_names = [name for name in optimizer.defaults if name != "lr"]
        self._read_options = operator.itemgetter(*self._option_names)
        self._checked_options: dict[int, tuple[Any, ...]] = {}
        self._known: intake.KnownParameters | None = None
        self.module_findings: dict[int, Finding] = {}  # by a parameter's id, for `describe`
        # This step's and the last one's, each under its records' preparations.
        self._squads: dict[tuple[Any, ...], Squad] = {}
        self._last_squads: dict[tuple[Any, ...], Squad] = {}
        self._is_thawed = self._memory_is_checked = False

    def belongs_to(self, optimizer: Optimizer) -> bool:
        return self._optimizer is weakref.proxy(optimizer)  # an object has only one proxy

    @property
    def groups(self) -> list[Group]:
        return self._optimizer.param_groups

    @property
    def records(self) -> list[ParameterRecord]:
        """One for each parameter, in the optimizer's order, as things stand now."""
        return self._current().records

    @property
    def windows(self) -> list[turns.Window]:
        return self._current().windows

    def preview(self, groups: list[Group], states: States) -> Lineup:
        """What other groups and states would give, such as a checkpoint's. The optimizer is left as it is."""
        records: list[ParameterRecord] = []
        for group in groups:
            options_for = functools.cache(functools.partial(self._choices.options, group))
            for position, (param, shape) in enumerate(zip(group["params"], group["param_shapes"], strict=True)):
                options = options_for(role := self._choices.role(group, position))
                plan = make_plan(options.state, shape, param.dtype)
                shard = Shard.of(param, plan.view)
                records.append(
                    ParameterRecord(param, group, position, len(records), role, options, plan, shard, states)
                )
        if orthogonal := [record for record in records if record.plan.rule.orthogonal]:
            entries = [entry for own in layout.entries_by_group(groups) for entry in own]
            parts = fused.parts_of(entries, self._choices.head_sizes())
            for record in orthogonal:
                record.parts = parts.get(record.index_in_optimizer) if sharding.joins_in_order(record.param) else None
        return Lineup(records, turns.open_windows(records))

    def _current(self, for_step: bool = False) -> Lineup:
        if self._marks != self._take_marks():
            self._marks = None
            self.notice_replaced_parameters()
            known = {*self._optimizer.defaults, *self._choices.group_keys}
            for group in self.groups:
                option_checks.reject_ignored_options(group["optimizer"], group, known)
        self._notice_changed_options()
        self._known = None  # a wrapper may swap parameters before the next group is added
        if self._marks is None:
            lineup = self.preview(self.groups, self._optimizer.state)
            if not (for_step or self._optimizer.state):  # it would keep alive the parameters that a wrapper swaps out
                self.forget_records()
                return lineup
            earlier = {id(record.param): record for record in self._lineup.records}
            for record in lineup.records:
                if id(record.param) in earlier:
                    record.take_over_from(earlier[id(record.param)])
            self._lineup = lineup
            self._marks = self._take_marks()
        return self._lineup

    def _take_marks(self) -> object:
        """Changes when the records would. They keep groups and parameters alive, so no id is used twice."""
        marks: list[Any] = [id(self._optimizer.state), [window.marks() for window in self._lineup.windows]]
        for group in self.groups:
            params = group["params"]
            notes = [[*note] if type(note) is list else note for note in map(group.get, _NOTES)]
            marks += id(group), len(group), notes, [*map(id, params)], [*map(type, params)]
            marks += [param.shape for param in params], [param.dtype for param in params]
        return marks

    def _notice_changed_options(self) -> None:
        """Checks what was written into the groups since the last look."""
        for number, group in enumerate(self.groups):
            before = self._checked_options.get(number)
            if before is None or not all(map(operator.is_, self._read_options(group), before)):
                self._marks = None
                option_checks.check_options(group, self._option_names, self._choices.allowed)
                earlier = before and dict(zip(self._option_names, before, strict=True))
                if earlier and layout.options_of(group) != layout.options_of(earlier):
                    layout.lay_out(self.groups)
                self._checked_options[number] = self._read_options(group)
            elif Tensor in map(type, group.get("betas", ())):  # they may have been changed in place
                self._marks = None

    def notice_replaced_parameters(self) -> None:
        """Wrappers swap a group's parameters, and users resize them. Roles then have to be inferred again."""
        groups = self.groups
        if stale := [group for group in groups if not layout.is_current(group)]:
            intake.forget_stale_roles(stale)
            if any(map(intake.awaits_layout, stale)):
                self.lay_out()
            else:
                layout.lay_out(groups)

    def check_options(self, group: Group) -> None:
        option_checks.check_options(group, list(self._optimizer.defaults), self._choices.allowed)

    def check_parameters(self, group: Group) -> None:
        self._known = self._known or intake.KnownParameters(self.groups)
        self._known.check(group, self.groups)

    def lay_out(self) -> None:
        """Infers roles and blocks, and refuses or warns of whatever can be seen before the first step."""
        layout.lay_out(self.groups)
        records, windows = self._current()
        trainable = [record for record in records if record.param.requires_grad]
        moving = [record for record in trainable if record.plan.moves]
        if trainable and not moving and not any(window.units and window.width for window in windows):
            warnings.warn("These options leave no parameter to train. frugal_opt.describe shows why.", stacklevel=5)
        for reason in filter(None, (window.idle_reason() for window in windows)):
            warnings.warn(reason, stacklevel=5)
        intake.refuse_overlap(records)
        for record in moving:
            preparation.check_shards(record)
            if record.options.step.backend != "auto" and not record.param.is_meta:
                record.backend()
        turns.check_freezing(records)
        turns.freeze(records)

    def allocate(self, records: list[ParameterRecord]) -> None:
        for record in records:
            preparation.allocate(record)

    def begin_step(self) -> list[ParameterRecord]:
        """The records to give to `step`, which are kept even before there is any state. It may be called again."""
        return self._current(for_step=True).records

    @torch.no_grad()
    def step(self, records: list[ParameterRecord], may_be_dry_run: bool = False) -> None:
        """Steps any records that have gradients. `finish_step` follows once, after all of a step's records."""
        if not records:
            return
        preparation.refuse_capture()
        key = tuple([record.preparation for record in records])
        squad = self._squads.get(key) or self._last_squads.get(key)
        with torch._C._DisableAutocast():  # the step's arithmetic is float32 even inside a user's autocast block
            if not (squad and squad.fingerprint.holds(self._optimizer.state)):
                if not self._prepare(records, may_be_dry_run):
                    return
                key, squad = tuple(record.preparation for record in records), Squad(records)
            squad.step(records)
        self._squads[key] = squad

    def _prepare(self, records: list[ParameterRecord], may_be_dry_run: bool) -> bool:
        """Returns whether there is a real step to take."""
        unready = [record for record in records if record.needs_preparation()]
        turns.reshape_state(unready)
        preparation.check(unready)
        if unready and not self._memory_is_checked:
            intake.refuse_overlap(self._lineup.records)
            self._memory_is_checked = True
        if may_be_dry_run and preparation.is_dry_run(records):
            # With no block active, a checkpoint that torch broadcasts whole fits whichever block it has.
            self.allocate([turns.in_turn(record, False) for record in unready])
            return False
        self.allocate(unready)
        for record in unready:
            record.prepare()
        return True

    def finish_step(self) -> None:
        """Steps what still has a gradient, and then moves the windows, so that the next backward pass can be spared."""
        rest = []
        # A backward pass that has taken every gradient has also had the records checked.
        if not self._squads or any(param.grad is not None for group in self.groups for param in group["params"]):
            rest = [record for record in self.begin_step() if record.param.grad is not None]
            self.step(rest, may_be_dry_run=True)
        has_stepped, (records, windows) = bool(self._squads), self._lineup
        self._last_squads, self._squads, self._memory_is_checked = self._squads, {}, False
        if turns.freezes_blocks(self.groups):
            self._tend_frozen_blocks(records, was_dry_run=bool(rest) and not has_stepped)
        if has_stepped and (moved := [window for window in windows if window.count_step()]):
            records = self.records
            turning = [records[member.index_in_optimizer] for window in moved for member in window.members]
            turns.reshape_state(turning, moved=True)
            turns.freeze(turning)
        if not self._optimizer.state:
            self.forget_records()

    def _tend_frozen_blocks(self, records: list[ParameterRecord], was_dry_run: bool) -> None:
        if self._optimizer.state:
            # A frozen block has had no gradient, but a checkpoint's keys must not depend on whose turn it has been.
            self.allocate([turns.in_turn(each, False) for each in records if turns.is_managed(each) and not each.state])
        if was_dry_run:
            # torch is about to save or load, and would load no state for a frozen parameter. Both freeze them again.
            turns.thaw(self.groups)
            self._is_thawed = True
        else:
            self._freeze_again(records)
            turns.relieve_starved_block(records)

    def _freeze_again(self, records: list[ParameterRecord]) -> None:
        if self._is_thawed:
            self._is_thawed = False
            turns.freeze(records)

    def confirm_refreshes(self) -> None:
        for record in self._lineup.records:
            batched_refresh.confirm(record)

    def prepare_to_save(self) -> None:
        groups, states = self.groups, self._optimizer.state.values()
        if any(map(turns.has_counted, groups)) or any(state.get("step") for state in states):
            turns.reshape_state(self.records)
        if self._is_thawed or any(map(intake.awaits_layout, groups)):
            self._freeze_again(self.records)

    def forget_records(self) -> None:
        self._lineup, self._marks = Lineup([], []), None

    def replace(self, groups: list[Group], states: States) -> None:
        """Goes on from other options and states, which `preview` has shown to fit."""
        turns.thaw(self.groups)
        self._is_thawed = False
        self.forget_records()
        self._optimizer.state.clear()
        self._optimizer.state.update(states)
        checkpoint.replace_options(self.groups, groups)
        turns.freeze(self.records)
