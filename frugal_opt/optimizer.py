"""The core that every named optimizer is a preset of."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from frugal_opt import checkpoint, freezing, intake, layout, options, schedule, sharding, stepping, wrappers
from frugal_opt.layout import Group
from frugal_opt.method import Method
from frugal_opt.options import COMMON_DEFAULTS, OPTIONAL_RANK, Allowed, CommonOptions, one_of
from frugal_opt.plan import BLOCK_PROJECTIONS, Plan, make_plan
from frugal_opt.projections import PROJECTIONS
from frugal_opt.schedule import Member, Rotation
from frugal_opt.sharding import Shard
from frugal_opt.slot import Slot

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Loss = TypeVar("Loss")

# Inferring roles and blocks reads all groups. Beyond this many, it waits until they are needed.
_MOST_GROUPS_LAID_OUT_AT_ONCE = 16


class Survey(NamedTuple):
    """The optimizer as its options stand now."""

    slots: list[Slot]
    rotations: list[Rotation]


def _awaits_layout(group: Group) -> bool:
    return "format_version" in group and "param_shapes" not in group


def _gets_gradients(group: Group, position: int) -> bool:
    param = group["params"][position]
    return param.requires_grad or param.grad is not None or freezing.is_managed(group, position)


class PartitionedOptimizer(Optimizer):
    """Splits each gradient into a part that gets optimizer state and a remainder that gets none.

        L = down(G)
        R = G - up(L)
        U = scale * up(stateful(L)) + state_free_lr_scale * state_free(R)
        U = U / (sqrt(v) + eps)                  only with a `step_size`, where each subset shares one v
        W = W * (1 - lr * weight_decay) - lr * U

    Any combination is allowed, and each parameter group may have its own. With the defaults this is AdamW. A role
    outside `compress` gets the same rules with nothing saved: the whole space, and one subset per coordinate.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.PartitionedOptimizer(model, projection="power", rank=8, state_free="sign")
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    # Where a class allows other values than `options.ALLOWED` does.
    _allowed: ClassVar[dict[str, Allowed]] = {
        "projection": one_of("whole", "empty", *BLOCK_PROJECTIONS, *PROJECTIONS),
        "rank": OPTIONAL_RANK,
        "state_free": one_of(None, "sgd", "sign"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        compress: Iterable[str] = ("matrix",),
        projection: str = "whole",
        rank: int | float | None = None,
        density: float = 0.25,
        side: str = "short",
        update_gap: int = 200,
        on_refresh: str = "reset",
        block_order: str = "descending",
        blocks: Iterable[str | Iterable[str]] | None = None,
        stateful: str = "adam",
        scale: float = 1.0,
        state_free: str | None = "sgd",
        state_free_lr_scale: float = 1.0,
        step_size: str | None = None,
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        bias_correction: bool = True,
        **common: Unpack[CommonOptions],
    ) -> None:
        self._set_up(
            params,
            common,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            compress=compress,
            projection=projection,
            rank=rank,
            density=density,
            side=side,
            update_gap=update_gap,
            on_refresh=on_refresh,
            block_order=block_order,
            blocks=blocks,
            stateful=stateful,
            scale=scale,
            state_free=state_free,
            state_free_lr_scale=state_free_lr_scale,
            step_size=step_size,
            subset=subset,
            subset_reduction=subset_reduction,
            bias_correction=bias_correction,
        )

    def _method(self, group: Group, role: str) -> Method:
        """The one thing that a preset decides: what a role gets, given the group's options."""
        if role in group["compress"]:
            return Method.of(group)
        if group["projection"] == "empty":
            return Method.of(group, subset=1)
        return Method.of(group, projection="whole", subset=1, scale=1.0)

    def _role(self, group: Group, position: int) -> str:
        return group["role"] or group["param_roles"][position]

    def _set_up(self, params: Params, common: CommonOptions, **own: Any) -> None:
        wrappers.refuse_zero_redundancy()
        options.reject_unknown_keywords(type(self).__name__, common, [*own, *COMMON_DEFAULTS])
        defaults = {**own, **COMMON_DEFAULTS, **common}
        options.check_options(defaults, list(defaults), self._allowed)
        if isinstance(params, nn.Module):
            params = [self._group_of(params)]
        self._constructing = True
        super().__init__(params, defaults)
        self._constructing = False
        freezing.take_over(self.param_groups)
        self._lay_out()

    def _group_of(self, module: nn.Module) -> Group:
        return intake.group_of(module)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), nn.Module):
            param_group = param_group | self._group_of(param_group["params"])
        earlier, self.param_groups = self.param_groups, []
        try:
            # Shown no other group, torch accepts a nameless one beside those that a module gave names to.
            super().add_param_group(param_group)
        finally:
            self.param_groups = earlier
        self._adopt(param_group)
        self.param_groups.append(param_group)
        if getattr(self, "_constructing", False):
            return
        try:
            freezing.take_over([param_group])
            if len(self.param_groups) <= _MOST_GROUPS_LAID_OUT_AT_ONCE:
                self._lay_out()
            elif not _awaits_layout(self.param_groups[-2]):
                freezing.release(self.param_groups)  # whose turn it is stays open until then
            self.__dict__.get("_on_new_parameters", lambda: None)()  # set by `step_in_backward`
        except Exception:
            self.param_groups.pop()
            raise

    def _adopt(self, group: Group) -> None:
        options.reject_unknown_group_keys(type(self).__name__, group, self.defaults)
        options.check_options(group, list(self.defaults), self._allowed)
        if "_roster" not in self.__dict__:
            self._roster = intake.Roster(self.param_groups)
        self._roster.check(group, self.param_groups)
        # Subclasses and wrappers share checkpoints with the class that defines the mathematics.
        preset = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("frugal_opt."))
        group.update(optimizer=preset.__name__, format_version=checkpoint.FORMAT_VERSION, block_turn=0, block_age=0)

    def _lay_out(self) -> None:
        layout.lay_out(self.param_groups)
        slots, rotations = self._survey()
        trainable = [slot for slot in slots if slot.param.requires_grad]
        moving = [slot for slot in trainable if slot.plan.moves]
        if trainable and not moving and not any(rotation.units and rotation.width for rotation in rotations):
            warnings.warn("These options leave no parameter to train. frugal_opt.describe shows why.", stacklevel=4)
        for rotation in rotations:
            if reason := rotation.idle_reason():
                warnings.warn(reason, stacklevel=4)
        self._refuse_overlap()
        for slot in moving:
            stepping.check_shards(slot)
            if slot.group["backend"] != "auto" and not slot.param.is_meta:
                slot.backend()
        freezing.check(slots)
        freezing.apply(slots)

    def _refuse_overlap(self) -> None:
        intake.refuse_overlap(
            (group, position, place)
            for place, (group, position) in enumerate(layout.members(self.param_groups))
            if _gets_gradients(group, position)
        )

    def _notice_replaced_parameters(self) -> None:
        """Wrappers swap a group's parameters, and users resize them. Roles then have to be inferred again."""
        self.__dict__.pop("_roster", None)
        if stale := [group for group in self.param_groups if not layout.is_current(group)]:
            for group in stale:
                if "param_shapes" not in group and not _awaits_layout(group):
                    raise ValueError("A group was put into param_groups directly. Add it with add_param_group.")
                wrappers.refuse_flattened(group)
            for group in stale:
                before = [len(shape) for shape in group.get("param_shapes", ())]
                if before != [param.ndim for param in group["params"][: len(before)]]:
                    group["param_roles"] = []
            if any(map(_awaits_layout, stale)):
                self._lay_out()
            else:
                layout.lay_out(self.param_groups)

    def _notice_changed_options(self) -> None:
        """Checks what was written into the groups since the last look. The rate may lie on a GPU, so it is left out."""
        names = [name for name in self.defaults if name != "lr"]
        checked = self.__dict__.setdefault("_checked_options", {})
        for number, group in enumerate(self.param_groups):
            values = [group[name] for name in names]
            if number not in checked or not all(map(operator.is_, values, checked[number].values())):
                options.check_options(group, names, self._allowed)
                if number in checked and group.get("blocks") != checked[number].get("blocks"):
                    layout.lay_out(self.param_groups)
                checked[number] = {name: group[name] for name in names}

    def _members(self, groups: list[Group]) -> Iterator[Member]:
        place = 0
        for group in groups:
            method_for = functools.cache(functools.partial(self._method, group))
            for position in range(len(group["params"])):
                role = self._role(group, position)
                yield Member(place, group, position, role, method_for(role))
                place += 1

    def _survey(self, groups: list[Group] | None = None, has_state: Callable[[int], bool] | None = None) -> Survey:
        """Reads the options as they are now. With `groups`, it shows what those would give, such as a checkpoint's."""
        if groups is None:
            self._notice_replaced_parameters()
            self._notice_changed_options()
        members = list(self._members(self.param_groups if groups is None else groups))

        def is_trained(member: Member) -> bool:
            if _gets_gradients(member.group, member.position):
                return True
            param = member.group["params"][member.position]
            return bool(self.state.get(param)) if has_state is None else has_state(member.place)

        taking_turns = [member for member in members if member.method.structure.projection in BLOCK_PROJECTIONS]
        rotations = schedule.rotations(taking_turns, is_trained)
        resting = {member.place for member in taking_turns}
        for rotation in rotations:
            resting -= rotation.active(rotation.turn)

        slots = []
        for place, group, position, role, method in members:
            param = group["params"][position]
            plan = make_plan(method.structure, group["param_shapes"][position], param.dtype, place not in resting)
            state = self.state.get(param, {})
            slots.append(Slot(param, group, position, place, role, method, plan, self._shard(param, plan), state))
        return Survey(slots, rotations)

    def _shard(self, param: Any, plan: Plan) -> Shard:
        if not sharding.is_sharded(param):
            return Shard(plan.view)
        # Not an attribute set in __init__, since a pickle keeps none.
        known = self.__dict__.setdefault("_shards", {})
        key = (param._spec, plan.view)
        if key not in known:
            known[key] = Shard.of(param, plan.view)
        return known[key]

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. A closure is called first, and its result returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        survey = self._survey()
        slots = [slot for slot in survey.slots if slot.param.grad is not None]
        counts = self._step_slots(slots)
        # Parameters may also have been stepped already, during the backward pass.
        counts |= self.__dict__.pop("_stepped_early", False)
        self.__dict__.pop("_memory_is_checked", None)
        if any(group.get("freeze_inactive") for group in self.param_groups):
            self._tend_frozen_blocks(survey.slots, was_dry_run=bool(slots) and not counts)
        if counts:
            self._count_step(survey)
        return loss

    def _tend_frozen_blocks(self, slots: list[Slot], was_dry_run: bool) -> None:
        if self.state:
            # A frozen block has had no gradient, but a checkpoint's keys must not depend on whose turn it has been.
            frozen = [slot for slot in slots if freezing.is_managed(slot.group, slot.position)]
            self._allocate([slot.in_turn(False) for slot in frozen if not self.state.get(slot.param)])
        if was_dry_run:
            # torch is about to save or load, and would load no state for a frozen parameter. Both freeze them again.
            freezing.release(self.param_groups)
            self._is_thawed = True
        else:
            self._freeze_again(slots)
            freezing.relieve_starved_block(slots, self.state)

    def _freeze_again(self, slots: list[Slot]) -> None:
        if self.__dict__.pop("_is_thawed", False):
            freezing.apply(slots)

    @torch.no_grad()
    def _step_slots(self, slots: list[Slot], may_be_dry_run: bool = True) -> bool:
        """Steps these parameters, which have gradients. Returns whether that counts as a step."""
        if not slots:
            return False
        stepping.refuse_capture()
        unready = [slot for slot in slots if stepping.needs_attention(slot)]
        stepping.follow_window(unready)
        for slot in unready:
            stepping.check(slot)
        if unready and "_memory_is_checked" not in self.__dict__:
            self._refuse_overlap()
            self._memory_is_checked = True  # until `step` ends, since a backward pass comes here for each parameter
        if fresh := [slot for slot in unready if not slot.state]:
            for group in {id(slot.group): slot.group for slot in fresh}.values():
                wrappers.refuse_flattened(group)
            freezing.check(fresh)
        # The step's arithmetic is float32 even inside a user's autocast block.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            dry_run = may_be_dry_run and stepping.is_dry_run(slots)
            if dry_run:
                # With no block active, a checkpoint that torch broadcasts whole fits whichever block it has.
                self._allocate([slot.in_turn(False) for slot in unready])
            else:
                self._allocate(unready)
                stepping.step(slots)
        return not dry_run

    def _count_step(self, survey: Survey) -> None:
        """Moves the windows that are due. That happens after a step, so that the next backward pass can be spared."""
        moved = [rotation for rotation in survey.rotations if rotation.count_step()]
        if not moved:
            return
        slots = self._survey().slots
        turning = [slots[member.place] for rotation in moved for member in rotation.members]
        stepping.follow_window(turning, moved=True)
        freezing.apply(turning)

    def _has_stepped(self) -> bool:
        cursors = (group["block_turn"] or group["block_age"] for group in self.param_groups)
        return any(cursors) or any(state.get("step") for state in self.state.values())

    def _allocate(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.state = self.state[slot.param]
            stepping.allocate(slot)

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # a bad option stops the next step, but never a save
            if self._has_stepped():
                stepping.follow_window(self._survey().slots)
            if "_is_thawed" in self.__dict__ or any(map(_awaits_layout, self.param_groups)):
                self._freeze_again(self._survey().slots)
        return super().state_dict()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over a checkpoint's state and options. If it does not fit, this raises and changes nothing."""
        # torch's own method would cast every tensor to the parameter's dtype and alias the caller's tensors.
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replaced = pre_hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced

        self._notice_replaced_parameters()
        groups = checkpoint.merge_groups(self.param_groups, state_dict)
        for group in groups:
            options.check_options(group, list(self.defaults), self._allowed)
        saved_states = checkpoint.saved_states(state_dict)
        slots = self._survey(groups, has_state=lambda place: bool(saved_states[place])).slots
        if any(map(checkpoint.is_by_name, state_dict["param_groups"])):
            freezing.refuse_dropped_state(slots, saved_states)
        restored = checkpoint.restore_states(slots, saved_states)

        freezing.release(self.param_groups)
        self.__dict__.pop("_is_thawed", None)
        self.state.clear()
        self.state.update(restored)
        checkpoint.replace_options(self.param_groups, groups)
        freezing.apply(self._survey().slots)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)
