"""Ties a backward pass to its optimizer: to `step()`, to checkpoints, and to the frameworks around it."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from frugal_opt.backward import clip_history, guards
from frugal_opt.backward.backward_pass import BackwardPass, Core
from frugal_opt.backward.clipping import Clipper
from frugal_opt.backward.overflow import LossScale, Skips
from frugal_opt.compat import ddp, wrappers

# The first group carries what the next step needs of earlier ones, since checkpoints keep nothing but groups and state:
# the norms to clip by, and pairs of a parameter's place and the share of a step that it has left unused.
NORM_KEY, UNUSED_KEY = NOTES = "last_grad_norm", "unused_micro_steps"

_TAKEN = "step_in_backward is already on for these parameters. Call remove() on its handle first."
_DEEPSPEED = (
    "step_in_backward cannot work with DeepSpeed, at any stage: its engine averages, accumulates and clips gradients "
    "after the backward pass, when the weights have already moved. Use FSDP2 (torch.distributed.fsdp.fully_shard), or "
    "do without step_in_backward."
)
_LATE_OPTIONS = (
    "The learning rate or another option of group {number} changed between backward() and step(). With "
    "step_in_backward the update happens in backward(), so this step took the earlier value. Set options before "
    "backward(), and call scheduler.step() after optimizer.step()."
)


class BackwardHandle:
    """What `step_in_backward` returns. The hooks stay until `remove()`, or until the optimizer is gone.

    A copy or a pickle of it, as of a module that holds it, is a removed handle.
    """

    def __init__(
        self,
        given: Any,
        core: Core,
        max_grad_norm: float | None = None,
        clip: str = "global",
        micro_batches: int = 1,
        model: nn.Module | None = None,
    ) -> None:
        optimizer = wrappers.unwrap(given)
        self._undo = undo = contextlib.ExitStack()
        # A strong reference would let a discarded optimizer live in its parameters' hooks and go on training them.
        self._optimizer: Any = weakref.ref(optimizer, functools.partial(_close_unless_exiting, undo))
        self._clipper, self._accumulating, self._has_warned = Clipper(max_grad_norm, clip), False, False
        self._pass = BackwardPass(weakref.proxy(core), self._clipper, self._may_step, self._before_pass)
        self._gradient_state: Any = None
        self._options: list[Any] = []  # as the latest pass found them
        self._complaint: str | None = None
        try:
            self._attach(given, optimizer, micro_batches, model)
        except BaseException:
            undo.close()
            raise

    def _attach(self, given: Any, optimizer: Optimizer, micro_batches: int, model: nn.Module | None) -> None:
        replicas = _replicas_in(model)
        self._pass.split_steps(micro_batches)
        self._before_load(optimizer, {"param_groups": optimizer.param_groups}, forget=False)
        self._follow_accelerate(given)
        self._claim(optimizer, looks_at_stack=model is None)
        for undo in (self._pass.close, lambda: guards.remove(self), lambda: self._end_scaled_step(None)):
            self._undo.callback(undo)
        for wrapper in replicas:
            self._pass.ddp.adopt(wrapper)
        guards.install(self)
        for hook in (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ):
            self._undo.enter_context(hook)
        self._after_load(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return {"grad_norm": self.grad_norm, "skipped": self.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._clipper, self._accumulating = Clipper(None, "global"), False
        self._clipper.last_norm, self._clipper.skips = state["grad_norm"], Skips(state["skipped"])

    @property
    def grad_norm(self) -> Tensor | None:
        """The global norm of the last step's gradients, unscaled and before clipping, as a tensor on the device.

        `optimizer.step()` sets it. It is `None` before the first step.
        """
        return self._clipper.last_norm

    @property
    def skipped(self) -> Tensor:
        """How many steps have left out a gradient as not finite, as an integer tensor on the device.

        `optimizer.step()` adds to it.
        """
        return self._clipper.skips.count()

    @property
    def micro_batches(self) -> int:
        """The most backward passes in a step. It may be set between steps, as for an epoch's short last group."""
        return self._pass.micro.count if self._is_live else 1

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        if self._is_live:
            self._pass.split_steps(count)
            self._average_every_pass()

    @property
    def _is_live(self) -> bool:
        return self in guards.live_handles()

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """Backward passes in this block only add to the gradients. The first one after it steps on the sum.

        Args:
            enabled: With `False` the block has no effect, which suits a step's last pass.
        """
        earlier, self._accumulating = self._accumulating, self._accumulating or enabled
        try:
            yield
        finally:
            self._accumulating = earlier

    def remove(self) -> None:
        """Returns the optimizer to ordinary steps."""
        if self._is_live:
            for key in NOTES:
                self._optimizer().param_groups[0].pop(key, None)
            self._undo.close()

    def _hand_over(self) -> dict[str, Any]:
        """Readies the optimizer for being copied, and returns the arguments for the copy's handle."""
        self._before_save(self._optimizer())
        return self._clipper.arguments | {"micro_batches": self.micro_batches}

    def _claim(self, optimizer: Optimizer, looks_at_stack: bool) -> None:
        params = _params_of(optimizer)

        def rivals() -> list[BackwardHandle]:
            return [handle for handle in guards.live_handles() if handle._pass.watches(params)]

        # Lightning drops the earlier optimizer when it asks for a new one, as after its rate finder.
        self._setup_call = wrappers.lightning_setup_call() if looks_at_stack or rivals() else None
        for rival in rivals():
            if self._setup_call and rival._setup_call is not self._setup_call:
                rival.remove()
        if rivals():
            gc.collect()  # the other optimizer may be garbage
        if rivals():
            raise RuntimeError(_TAKEN)

    def _follow_accelerate(self, prepared: Any) -> None:
        """Its wrapper knows which micro-batch is the last."""
        _refuse_deepspeed(prepared)
        state, count = getattr(prepared, "gradient_state", None), self._pass.micro.count
        if count != 1 and (steps := getattr(state, "num_steps", 1)) not in (1, count):
            raise ValueError(f"micro_batches={count!r} must equal accelerate's gradient_accumulation_steps={steps}.")
        self._gradient_state = state
        self._average_every_pass()

    def _average_every_pass(self) -> None:
        """Otherwise accelerate would have FSDP2 hold whole gradients until the last micro-batch."""
        options = getattr(self._gradient_state, "plugin_kwargs", None)
        if self._pass.micro.count > 1 and options is not None and not options.get("sync_each_batch"):
            options["sync_each_batch"] = True
            self._undo.callback(weakref.finalize(self, options.pop, "sync_each_batch", None))  # they outlive a model

    def _on_prepared(self, prepared: Any) -> None:
        """Under FSDP2 accelerate has swapped the parameters, and the first pass must not find them without hooks."""
        if wrappers.unwrap(prepared) is self._optimizer():
            self._follow_accelerate(prepared)
            self._open_step()

    def _on_scaled(self, scaler: Any) -> None:
        self._clipper.loss_scale = LossScale(scaler, self._optimizer())

    def _end_scaled_step(self, norms: Tensor | None) -> None:
        loss_scale, self._clipper.loss_scale = self._clipper.loss_scale, None
        if loss_scale and self._optimizer():
            loss_scale.finish(norms)

    def _may_step(self) -> bool:
        if self._accumulating or self._pass.micro.count > 1:
            return not self._accumulating
        return getattr(self._gradient_state, "sync_gradients", True) and not self._pass.ddp.is_deferred

    def _before_pass(self) -> None:
        self._options = _options_of(self._optimizer())
        guards.install(self)
        self._has_warned = self._has_warned or guards.warn_of_replicas(self._pass)

    def _open_step(self) -> None:
        self._pass.open_step()
        self._pass.watch_only(params := _params_of(self._optimizer()))
        # Ahead of the pass, since hooks may run on several streams, as FSDP2's do, which do not wait for each other.
        if self._clipper.history and params and not any(param.is_meta for param in params):
            self._clipper.find_limits(params)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._step_the_rest(optimizer)

        def closure_and_the_rest() -> Any:
            loss = closure()
            self._step_the_rest(optimizer)
            return loss

        return args[:1], kwargs | {"closure": closure_and_the_rest}

    @torch._disable_dynamo
    def _step_the_rest(self, optimizer: Optimizer) -> None:
        self._complaint = self._pass.step_the_rest()
        for number, (then, now) in enumerate(zip(self._options, _options_of(optimizer), strict=False)):
            if then != now and not self._pass.stepped.isdisjoint(map(id, optimizer.param_groups[number]["params"])):
                self._complaint = _LATE_OPTIONS.format(number=number)

    @torch._disable_dynamo
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        try:
            self._clipper.finish()
        finally:  # its warning may have been made an error
            self._end_scaled_step(self._clipper.last_norms)
            self._pass.micro.end_step()
            self._open_step()
        if self._complaint:
            raise RuntimeError(self._complaint)

    def _before_save(self, optimizer: Any) -> None:
        group = optimizer.param_groups[0]
        if self._clipper.history:
            group[NORM_KEY] = self._clipper.history.saved()
        if self._pass.micro.unused or UNUSED_KEY in group:
            group[UNUSED_KEY] = tuple(self._pass.micro.unused.items())

    def _before_load(self, optimizer: Any, state_dict: Any, forget: bool = True) -> None:
        for group in state_dict.get("param_groups", ())[:1]:
            clip_history.parse(group.get(NORM_KEY))
        for key in NOTES if forget else ():  # options that a checkpoint lacks keep their values
            if key in optimizer.param_groups[0]:
                optimizer.param_groups[0][key] = None

    def _after_load(self, optimizer: Any) -> None:
        norms, unused = (optimizer.param_groups[0].pop(key, None) for key in NOTES)
        self._clipper.restart(norms, next(iter(_params_of(optimizer)), None))
        self._pass.micro.unused = dict(unused or ())
        self._before_save(optimizer)
        self._open_step()


def handle_of(optimizer: Optimizer) -> BackwardHandle | None:
    return next((handle for handle in guards.live_handles() if handle._optimizer() is optimizer), None)


@contextlib.contextmanager
def hooked_anew(model: nn.Module) -> Iterator[None]:
    """Around a replacement of the model's parameters, since hooks belong to the tensors that go."""
    handles = [handle for handle in guards.live_handles() if handle._pass.watches(model.parameters())]
    for handle in handles:
        handle._pass.watch_only([])
    try:
        yield
    finally:
        for handle in handles:
            handle._open_step()


def _close_unless_exiting(undo: contextlib.ExitStack, _: Any, exits: Callable[[], bool] = sys.is_finalizing) -> None:
    """At the interpreter's exit, this module and those that `undo` calls may already be empty."""
    if not exits():
        undo.close()


def _params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _options_of(optimizer: Optimizer) -> list[Any]:
    names = [name for name in optimizer.defaults if name != "lr"]
    return [(float(group["lr"]), [*map(group.get, names)]) for group in optimizer.param_groups]


def _refuse_deepspeed(wrapper: Any) -> None:
    if wrappers.is_kind_of(wrapper, "DeepSpeedEngine") or wrappers.is_kind_of(wrapper, "DeepSpeedOptimizerWrapper"):
        raise RuntimeError(_DEEPSPEED)


def _replicas_in(model: nn.Module | None) -> list[nn.Module]:
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be the module that you train, but got {type(model).__name__}.")
    _refuse_deepspeed(model)
    return [] if model is None else ddp.wrappers_in(model)
