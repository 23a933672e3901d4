"""The torch.optim class that every named optimizer is a preset of. Pickles name it by this path."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from frugal_opt.backward.handle import BackwardHandle, handle_of
from frugal_opt.compat import wrappers
from frugal_opt.optimizer import checkpoint, intake, option_checks, option_help, savings, templates, versions
from frugal_opt.optimizer.param_table import ParamTable
from frugal_opt.options import ALLOWED, COMMON_DEFAULTS, UNCOMPRESSED, CommonOptions, RoleOptions
from frugal_opt.projections import PROJECTIONS
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import OPTIONAL_RANK, Allowed, one_of
from frugal_opt.stepping import block_schedule, freezing

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Loss = TypeVar("Loss")

# Inferring roles and blocks reads all groups. Beyond this many, it waits until they are needed.
_MOST_GROUPS_LAID_OUT_AT_ONCE = 16


def param_table_of(optimizer: Any, caller: str) -> ParamTable:
    """Looks through accelerate's and Lightning's wrappers."""
    core = wrappers.unwrap(optimizer)
    if not isinstance(core, PartitionedOptimizer):
        raise TypeError(f"{caller} needs one of frugal_opt's optimizers, but got {type(core).__name__}.")
    return core._param_table


def _preset_of(optimizer: Optimizer) -> type:
    """Subclasses and wrappers share checkpoints with the class that defines the mathematics."""
    return next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("frugal_opt."))


class PartitionedOptimizer(Optimizer):
    """Splits each gradient into a part that gets optimizer state and a remainder that gets none.

        L = down(G)
        R = G - up(L)
        U = scale * up(stateful(L)) + state_free_lr_scale * state_free(R)
        U = U / (sqrt(v) + eps)                  only with a `step_size`, where each subset shares one v
        U = update_rms * sqrt(long side) * NewtonSchulz(U)      only with `orthogonalize`
        W = W * (1 - lr * weight_decay) - lr * U

    Any combination is allowed, and each parameter group may have its own. With the defaults this is AdamW. A role
    outside `compress` gets the same rules with nothing saved: the whole space, and one subset per coordinate.

    Args:
        projection: Also `"rows"` and `"coordinates"`, columns in turn (`"cycle"`), whole matrices in turn
            (`"blocks"`), one layer at a time (`"layers"`), everything (`"whole"`) and nothing (`"empty"`).
        state_free: `None` drops the remainder.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.PartitionedOptimizer(model, projection="power", rank=8, state_free="sign")
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    # Where a class allows other values than `options.ALLOWED` does.
    _allowed: ClassVar[dict[str, Allowed]] = {
        "projection": one_of(*PROJECTIONS),
        "rank": OPTIONAL_RANK,
        "state_free": one_of(None, "sgd", "sign"),
    }
    _group_keys: ClassVar[tuple[str, ...]] = ()  # those that a class honours in a group, and not as keywords
    _head_sizes: Mapping[tuple[int, ...], int] = {}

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
        nesterov: bool = False,
        column_guard: bool = False,
        subset_guard: bool = False,
        max_step: float | None = None,
        orthogonalize: bool = False,
        update_rms: float = 0.25,
        state_bits: int | None = None,
        tucker: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, compress=compress)
        own |= dict(projection=projection, rank=rank, density=density, side=side, update_gap=update_gap)
        own |= dict(on_refresh=on_refresh, block_order=block_order, blocks=blocks, stateful=stateful, scale=scale)
        own |= dict(state_free=state_free, state_free_lr_scale=state_free_lr_scale, step_size=step_size, subset=subset)
        own |= dict(subset_reduction=subset_reduction, bias_correction=bias_correction, nesterov=nesterov)
        own |= dict(column_guard=column_guard, subset_guard=subset_guard, max_step=max_step)
        own |= dict(orthogonalize=orthogonalize, update_rms=update_rms, state_bits=state_bits, tucker=tucker)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        """The one thing that a preset decides: what a role gets, given the group's options."""
        if role in group["compress"]:
            return RoleOptions.of(group)
        if PROJECTIONS[group["projection"]].subspace == "empty":
            return RoleOptions.of(group, subset=1, **UNCOMPRESSED)
        return RoleOptions.of(group, projection="whole", subset=1, scale=1.0, **UNCOMPRESSED)

    def _role(self, group: Group, position: int) -> str:
        return group["role"] or group["param_roles"][position]

    @property
    def _keys(self) -> set[str]:
        return {*self.defaults, *self._group_keys}

    def _group_of(self, module: nn.Module) -> Group:
        self._param_table.learn_from(module)
        return intake.group_of(module, self._param_table.module_findings)

    @property
    def _param_table(self) -> ParamTable:
        """Lightning's wrapper inherits this, and shares the table of the optimizer whose state it shows."""
        inner = wrappers.unwrap(self)
        if inner is not self and isinstance(inner, PartitionedOptimizer) and inner.state is self.state:
            return inner._param_table
        param_table = vars(self).get("_own_param_table")
        if param_table is None or not param_table.belongs_to(self):  # other wrappers copy the attributes
            param_table = self._own_param_table = ParamTable(self)
        return param_table

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state" and "_own_param_table" in vars(self):  # the entries would keep the old one alive
            self._own_param_table.forget_entries()
        super().__setattr__(name, value)

    def _set_up(self, params: Params, own: dict[str, Any], common: CommonOptions) -> None:
        """Takes the options that a class offers, and those that all do."""
        wrappers.refuse_zero_redundancy()
        option_checks.reject_unknown_keywords(type(self).__name__, common, [*own, *CommonOptions.__annotations__])
        in_backward = common.pop("step_in_backward", False)
        defaults = {**own, **COMMON_DEFAULTS, **common}
        option_checks.check_options(defaults, list(defaults), self._allowed)
        self.defaults, self._constructing = defaults, True
        super().__init__([self._group_of(params)] if isinstance(params, nn.Module) else params, defaults)
        self._constructing = False
        freezing.take_over(self.param_groups)
        self._param_table.lay_out()
        savings.warn_of_none(type(self).__name__, self._param_table.entries, self._options_for)
        try:
            if in_backward is not False:
                self._step_in_backward(in_backward)
        except Exception:
            freezing.thaw(self.param_groups)
            raise

    def _step_in_backward(self, asked: Any) -> None:
        """A handle that the constructor has made is part of the optimizer, so a copy or a pickle gets one too."""
        if asked is not True and not isinstance(asked, Mapping):
            raise ValueError(
                f"step_in_backward={asked!r} is not allowed. It must be True, False, or a dict of the arguments of "
                "frugal_opt.step_in_backward, such as {'max_grad_norm': 1.0}."
            )
        arguments = {} if asked is True else dict(asked)
        _, _, *known = inspect.signature(BackwardHandle).parameters
        option_checks.reject_unknown_keywords("step_in_backward", arguments, known)
        self._own_handle = BackwardHandle(self, self._param_table, **arguments)

    @property
    def backward_handle(self) -> Any:
        """What `step_in_backward` has returned for this optimizer, or None while it takes ordinary steps."""
        return handle_of(wrappers.unwrap(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, in time proportional to their number.

        Up to 16 groups, it infers roles and blocks at once. Beyond that, this waits for the next step, save or
        `describe`, and so does an error about `blocks` or `backend`.

        Args:
            param_group: A dict with `"params"`, which may be a module, and any options.
        """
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
                self._param_table.lay_out()
            elif not intake.awaits_layout(self.param_groups[-2]):
                freezing.thaw(self.param_groups)  # whose turn it is stays open until then
            if handle := self.backward_handle:
                handle._pass.watch(param_group["params"])
        except Exception:
            self.param_groups.pop()
            raise

    def _adopt(self, group: Group) -> None:
        option_checks.reject_unknown_group_keys(type(self).__name__, group, self._keys)
        self._param_table.check_options(group)
        self._param_table.check_parameters(group)
        group.update(optimizer=_preset_of(self).__name__, format_version=versions.FORMAT_VERSION)
        block_schedule.start_cursor(group)
        self._param_table.first_rates[id(group)] = float(group["lr"])

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient.

        Sparse, complex and float8 gradients raise an error. So do trained weights that share memory: one made by
        `expand`, or two `Parameter`s on overlapping memory. That is checked at construction, and before any step that
        allocates or moves state. Views of one buffer that share no element are fine, and so is one `Parameter` used in
        two places.

        Args:
            closure: It is called first, and its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.state or any(group["lr"] for group in self.param_groups):
            templates.expect_no_load(self)
        else:  # this may be the step with which torch begins a load
            templates.expect_load(self)
        self._param_table.step_all()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        self._param_table.confirm_refreshes()
        handle = self.backward_handle
        is_own = handle and handle is vars(self).get("_own_handle")
        return (
            super().__getstate__()
            | {"_head_sizes": self._head_sizes}
            | ({"step_in_backward": handle._hand_over()} if is_own else {})
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._upgrade_pickled()
        freezing.note_unpickled(vars(self).get("param_groups", ()))
        if arguments := vars(self).pop("step_in_backward", None):
            self._step_in_backward(arguments)

    def _upgrade_pickled(self) -> None:
        """In place, since a scheduler or a wrapper in the same pickle may share the groups."""
        groups = [group for group in vars(self).get("param_groups", ()) if "format_version" in group]
        if all(group["format_version"] == versions.FORMAT_VERSION for group in groups):
            return
        offered = inspect.signature(_preset_of(self)).parameters.values()
        fresh = {each.name: each.default for each in offered if each.name in ALLOWED}
        version = groups[0]["format_version"]
        for options in (*groups, self.defaults):
            versions.check({"format_version": version} | options)
            upgraded = versions.upgraded_group({"format_version": version} | options, fresh)
            options.clear()
            options.update(upgraded)
        del self.defaults["format_version"]
        versions.upgrade_in_place(self._param_table.entries)
        for group in groups:
            group["format_version"] = versions.FORMAT_VERSION

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        templates.expect_load(self)
        self._param_table.confirm_refreshes()
        with contextlib.suppress(ValueError):  # a bad option stops the next step, but never a save
            self._param_table.prepare_to_save()
        return checkpoint.with_packed_weights(super().state_dict(), self.param_groups)

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over a checkpoint's state and options. If it does not fit, this raises and changes nothing.

        Args:
            state_dict: What `state_dict()` of the same class returned. For one of AdamW, use `convert`.
        """
        # torch's own method would cast every tensor to the parameter's dtype and alias the caller's tensors.
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replaced = pre_hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced

        self._param_table.notice_replaced_parameters()
        groups = checkpoint.merge_groups(self.param_groups, state_dict)
        for group in groups:
            self._param_table.check_options(group)
        entries = self._param_table.preview(groups, checkpoint.saved_states(state_dict, groups))
        if any(map(checkpoint.is_by_name, state_dict["param_groups"])):
            block_schedule.refuse_dropped_state(entries)
        self._param_table.replace(groups, checkpoint.restore_states(entries))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


option_help.complete_docstring(PartitionedOptimizer)
