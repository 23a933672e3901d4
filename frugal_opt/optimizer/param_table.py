"""One entry for each of an optimizer's parameters, and the one way from the rest of the package into its core."""

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from frugal_opt import layout, sharding
from frugal_opt.layout import fused
from frugal_opt.layout.roles import Finding
from frugal_opt.optimizer import checkpoint, intake, option_checks
from frugal_opt.plan import make_plan
from frugal_opt.sharding import Shard
from frugal_opt.specs import Group
from frugal_opt.stepping import allocation, block_schedule, corrections, freezing, job_cache, step
from frugal_opt.stepping.block_schedule import BlockSchedule
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry
from frugal_opt.stepping.job_cache import JobCache
from frugal_opt.stepping.refresher import Refresher

States = dict[Tensor, dict[str, Any]]

# What an entry is made from, of the keys in a group that are no options.
_NOTES = (*layout.LAYOUT_KEYS, "has_head", "use_muon", *block_schedule.WINDOW_NOTES)


class ParamTable:
    """It is never pickled. It refers to its optimizer weakly, so that deleting that frees its state at once."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        # The rate may lie on a GPU, so it is left out. Each step reads it anew.
        self._option_names = [name for name in optimizer.defaults if name != "lr"]
        self._layout_options: list[Any] = []
        self._known: intake.KnownParameters | None = None
        self.module_findings: dict[int, Finding] = {}  # by a parameter's id, for `describe`
        self._memory_is_checked = False
        self.schedule = BlockSchedule()
        self.first_rates: dict[int, float] = {}  # by a group's id
        self.forget_entries()

    def forget_entries(self) -> None:
        self._entries: list[ParamEntry] = []
        self._made_from: object = None
        self._options: list[Any] = []  # kept alive, so that none of the ids in `_made_from` is used again
        self.schedule.windows, self._refresher, self._jobs = [], Refresher(), JobCache()

    def belongs_to(self, optimizer: Any) -> bool:
        return self._optimizer is weakref.proxy(optimizer)  # an object has only one proxy

    @property
    def groups(self) -> list[Group]:
        return self._optimizer.param_groups

    @property
    def entries(self) -> list[ParamEntry]:
        """For a look between steps. Before the first, they would keep alive the parameters that a wrapper swaps out."""
        entries = self.sync()
        if not self._optimizer.state:
            self.forget_entries()
        return entries

    def sync(self) -> list[ParamEntry]:
        """The entries, in the optimizer's order. Here alone is a change of groups, options or parameters noticed."""
        if self._made_from != self._sources():
            self._made_from = None
            self._check_groups()
            freezing.thaw_turned_off(self.groups)
            earlier = {id(entry.param): entry for entry in self._entries}
            self._entries = self.preview(self.groups, self._optimizer.state)
            self.schedule.windows = block_schedule.windows_of(self._entries)
            self._refresher.entries = self._entries
            for entry in self._entries:
                entry.take_over_from(earlier.get(id(entry.param)))
            self._options = [[*map(group.get, self._option_names)] for group in self.groups]
            self._made_from = self._sources()
        self._known = None  # a wrapper may swap parameters before the next group is added
        return self._entries

    def _sources(self) -> object:
        """All that the entries are made from. They keep groups and parameters alive, so no id is used twice."""
        sources: list[Any] = [id(self._optimizer.state), self.schedule.windows and self.schedule.trained()]
        for group in self.groups:
            params, options = group["params"], [*map(id, map(group.get, self._option_names))]
            notes = [[*note] if type(note) is list else note for note in map(group.get, _NOTES)]
            # Betas that are tensors may have been changed in place.
            betas = [beta.item() for beta in group.get("betas", ()) if type(beta) is Tensor]
            sources += id(group), len(group), options, betas, notes, [*map(id, params)], [*map(type, params)]
            sources += [param.shape for param in params], [param.dtype for param in params]
        return sources

    def _check_groups(self) -> None:
        self.notice_replaced_parameters()
        for group in self.groups:
            option_checks.reject_ignored_options(group["optimizer"], group, self._optimizer._keys)
            option_checks.check_options(group, self._option_names, self._optimizer._allowed)
        layout_options = [*map(layout.options_of, self.groups)]
        if layout_options[: len(self._layout_options)] != self._layout_options:
            layout.lay_out(self.groups)
        self._layout_options = layout_options

    def preview(self, groups: list[Group], states: States) -> list[ParamEntry]:
        """What other groups and states would give, such as a checkpoint's. The optimizer is left as it is."""
        entries: list[ParamEntry] = []
        for group in groups:
            options_for = functools.cache(functools.partial(self._optimizer._options_for, group))
            for position, (param, shape) in enumerate(zip(group["params"], group["param_shapes"], strict=True)):
                options = options_for(role := self._optimizer._role(group, position))
                options = corrections.with_format(options, param, states.get(param, {}))
                plan = make_plan(options.state, shape, param.dtype)
                shard = Shard.of(param, plan.view)
                entries.append(ParamEntry(param, group, position, len(entries), role, options, plan, shard, states))
        if orthogonal := [entry for entry in entries if entry.plan.rule.orthogonal]:
            shapes = [each for own in layout.entries_by_group(groups) for each in own]
            parts = fused.parts_of(shapes, self._optimizer._head_sizes)
            for entry in orthogonal:
                entry.parts = parts.get(entry.index_in_optimizer) if sharding.joins_in_order(entry.param) else None
        block_schedule.rest_outside_windows(entries)
        return entries

    def learn_from(self, module: nn.Module) -> None:
        """What neither names nor shapes tell, and the groups have no key for. A pickle keeps it."""
        self._optimizer._head_sizes = {**self._optimizer._head_sizes, **fused.head_sizes_in(module)}
        self._made_from = None

    def notice_replaced_parameters(self) -> None:
        """Wrappers swap a group's parameters, and users resize them. Roles then have to be inferred again."""
        if stale := [group for group in self.groups if not layout.is_current(group)]:
            intake.forget_stale_roles(stale)
            if any(map(intake.awaits_layout, stale)):
                self.lay_out()
            else:
                layout.lay_out(self.groups)

    def check_options(self, group: Group) -> None:
        option_checks.check_options(group, list(self._optimizer.defaults), self._optimizer._allowed)

    def check_parameters(self, group: Group) -> None:
        self._known = self._known or intake.KnownParameters(self.groups)
        self._known.check(group, self.groups)

    def lay_out(self) -> None:
        """Infers roles and blocks, and refuses or warns of whatever can be seen before the first step."""
        layout.lay_out(self.groups)
        entries = self.entries
        windows = block_schedule.windows_of(entries)
        trainable = [entry for entry in entries if entry.param.requires_grad]
        moving = [entry for entry in trainable if entry.plan.moves]
        if trainable and not moving and not any(window.units and window.width for window in windows):
            warnings.warn("These options leave no parameter to train. frugal_opt.describe shows why.", stacklevel=5)
        for reason in filter(None, (window.idle_reason() for window in windows)):
            warnings.warn(reason, stacklevel=5)
        intake.refuse_overlap(entries)
        for entry in moving:
            allocation.check_shards(entry)
            if entry.options.step.backend != "auto" and not entry.param.is_meta:
                entry.backend()
        freezing.check(entries)
        freezing.freeze(entries)

    def step_all(self) -> None:
        """What `optimizer.step()` does: it steps whatever still has a gradient."""
        rest = []
        # A backward pass that has taken every gradient has also synchronised the table.
        if not self._jobs.is_used or any(param.grad is not None for group in self.groups for param in group["params"]):
            rest = [entry for entry in self.sync() if entry.param.grad is not None]
        if rest:
            self.step(StepContext.of(rest), may_be_dry_run=True)
        self.finish_refreshes()
        has_stepped, self._memory_is_checked = self._jobs.is_used, False
        self._jobs.end_step()
        if self.schedule.windows:
            self.schedule.end_step(
                has_stepped, was_dry_run=bool(rest) and not has_stepped, sync=self.sync, settle=self.settle
            )
        if not self._optimizer.state:
            self.forget_entries()

    @torch.no_grad()
    def step(self, context: StepContext, may_be_dry_run: bool = False) -> None:
        """Steps any entries that have gradients. `step_all` follows once, after all of a step's entries."""
        allocation.refuse_capture()
        with torch._C._DisableAutocast():  # the step's arithmetic is float32 even inside a user's autocast block
            jobs = self._jobs_for(context.entries, may_be_dry_run)
            if jobs and context.clipper:
                context.clipper.clip(context, jobs.by_clipping_kernels)
                if jobs.has_strided_grads:  # one that was copied to be clipped may lie otherwise now
                    jobs = self._jobs_for(context.entries, may_be_dry_run)
            if jobs:
                step.step(context, jobs, self._refresher)

    def _jobs_for(self, entries: list[ParamEntry], may_be_dry_run: bool) -> job_cache.PackedJobs | None:
        """None if there is no real step to take. The cache misses in a first step, and after a tensor has moved."""
        if jobs := self._jobs.find(entries):
            return jobs
        unready = [entry for entry in entries if not job_cache.is_prepared(entry)]
        self.settle(unready)
        block_schedule.reshape_state(unready)
        allocation.check(unready)
        if unready and not self._memory_is_checked:
            intake.refuse_overlap(self._entries)
            self._memory_is_checked = True
        if may_be_dry_run and allocation.is_dry_run(entries):
            # With no block active, a checkpoint that torch broadcasts whole fits whichever block it has.
            allocation.allocate([entry.in_turn(False) for entry in unready])
            return None
        allocation.allocate(unready)
        for entry in unready:
            job_cache.prepare(entry)
        return self._jobs.add(entries)

    def finish_refreshes(self) -> None:
        if self._refresher.is_waiting:
            with torch.no_grad(), torch._C._DisableAutocast():
                self._refresher.finish()

    def settle(self, entries: list[ParamEntry]) -> None:
        """Decides which weights keep a correction."""
        corrections.settle(entries, self.first_rates, self._micro_batches)

    def foreseen(self) -> list[ParamEntry]:
        """The entries as the next step would settle them."""
        return [corrections.foreseen(entry, self.first_rates, self._micro_batches) for entry in self.entries]

    @property
    def _micro_batches(self) -> int:
        return getattr(self._optimizer.backward_handle, "micro_batches", 1)

    def confirm_refreshes(self) -> None:
        self._refresher.confirm(self._entries)

    def prepare_to_save(self) -> None:
        groups, states = self.groups, self._optimizer.state.values()
        if any(map(block_schedule.has_counted, groups)) or any(state.get("step") for state in states):
            block_schedule.reshape_state(self.entries)
        if self.schedule.is_thawed or any(map(intake.awaits_layout, groups)):
            self.schedule.freeze_again(self.entries)

    def replace(self, groups: list[Group], states: States) -> None:
        """Goes on from other options and states, which `preview` has shown to fit."""
        freezing.thaw(self.groups)
        self.schedule.is_thawed = False
        self.forget_entries()
        self._optimizer.state.clear()
        self._optimizer.state.update(states)
        self.first_rates = {} if states else self.first_rates  # they are not that run's
        checkpoint.replace_options(self.groups, groups)
        freezing.freeze(self.entries)
