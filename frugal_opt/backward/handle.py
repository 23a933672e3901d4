"""Updates each parameter as its gradient arrives, so that the gradients are never all in memory."""

import contextlib
import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from frugal_opt import sharding
from frugal_opt.backward import clip_history, guards, segments
from frugal_opt.backward.clipping import Clipper
from frugal_opt.foreign import wrappers
from frugal_opt.optimizer import roster_of
from frugal_opt.optimizer.roster import Roster
from frugal_opt.stepping import preparation
from frugal_opt.stepping.record import ParameterRecord

# The first group carries the norms that the next step clips by, since checkpoints keep nothing but groups and state.
# They all go under this one key: torch.distributed.checkpoint would not load an older checkpoint that lacks another.
NORM_KEY = "last_grad_norm"

_SECOND_PASS = (
    "step_in_backward has already updated the weights in an earlier backward pass, and optimizer.step() has not been "
    "called since. To accumulate gradients, run every backward pass but the last under `with handle.accumulate():`, "
    "which keeps all gradients in memory. Otherwise call optimizer.step() first. This pass has changed no weight."
)
_SECOND_GRADIENT = (
    "step_in_backward has already updated {label}, and now it has another gradient. If a backward pass was cut short, "
    "call optimizer.zero_grad() before the next. If the parameter is shared between reentrant checkpoint segments, "
    "use torch.utils.checkpoint with use_reentrant=False."
)
_LATE_GRADIENT = (
    "{label} was given a gradient between backward() and step(), as by code that averages .grad over ranks. With "
    "step_in_backward it had already moved by this rank's own gradient, and the new one was dropped. Change or average "
    "gradients in Tensor.register_hook, use FSDP2, or do without step_in_backward."
)
_TAKEN = "step_in_backward is already on for these parameters. Call remove() on its handle first."
_LATE_OPTIONS = (
    "The learning rate or another option of {label} changed between backward() and step(). With step_in_backward the "
    "update happens in backward(), so this step took the earlier value. Set options before backward(), and call "
    "scheduler.step() after optimizer.step()."
)


def step_in_backward(optimizer: Any, max_grad_norm: float | None = None, clip: str = "global") -> "BackwardHandle":
    """Updates each parameter during `backward()` and frees its gradient. Keep calling `step()` and the scheduler.

    The whole gradient's norm is not known until the pass is over. So with `max_grad_norm`, `clip="global"` scales by
    the last step's global norm and stops a spike by each tensor's own recent norms, while `clip="tensor"` clips each
    tensor to `max_grad_norm`. A gradient that is not finite is skipped, and counted in the handle's `skipped`.
    GradScaler, DDP, DeepSpeed and torch's clipping functions are refused.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.LeanAdamW(model)
        >>> handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> model.weight.grad is None, round(float(handle.grad_norm))
        (True, 64)
        >>> handle.remove()
    """
    roster_of(optimizer, "step_in_backward")
    clipper = Clipper(max_grad_norm, clip)
    # accelerate's wrapper knows its scaler, and which micro-batch is the last.
    guards.refuse_scaler(getattr(optimizer, "scaler", None))
    return BackwardHandle(wrappers.unwrap(optimizer), clipper, getattr(optimizer, "gradient_state", None))


class BackwardHandle:
    """What `step_in_backward` returns. The hooks stay until `remove()`, or until the optimizer is gone.

    A copy or a pickle of it, as of a module that holds it, is a removed handle.
    """

    def __init__(self, optimizer: Optimizer, clipper: Clipper, gradient_state: Any) -> None:
        # A strong reference would let a discarded optimizer live in its parameters' hooks and go on training them.
        self._optimizer: Any = weakref.proxy(optimizer)
        self._roster = cast(Roster, weakref.proxy(roster_of(optimizer, "step_in_backward")))
        self._clipper, self._gradient_state = clipper, gradient_state
        self._accumulating = False
        self._lock = threading.RLock()  # autograd runs one thread a device
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._setup_call = guards.lightning_setup_call()
        self._has_warned = False
        self._open_step()

        self._claim(self._params())
        self._watch_parameters()
        guards.install_guards(self)
        self._roster.on_new_parameters = self._watch_parameters
        self._optimizer_hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]
        self._finalizer: Any = weakref.finalize(optimizer, self._unhook)
        self._after_load(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return {"grad_norm": self.grad_norm, "skipped": self.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._clipper, self._accumulating, self._finalizer = Clipper(None, "global"), False, None
        self._clipper.last_norm, self._clipper.skipped = state["grad_norm"], state["skipped"]

    @property
    def grad_norm(self) -> Tensor | None:
        """The global norm of the last step's gradients before clipping. `optimizer.step()` sets it."""
        return self._clipper.last_norm

    @property
    def skipped(self) -> Tensor:
        """How many gradients, one a tensor and step, were left out as not finite. `optimizer.step()` adds to it."""
        return self._clipper.skipped

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """Backward passes in this block only add to the gradients. The first one after it steps on the sum."""
        earlier, self._accumulating = self._accumulating, self._accumulating or enabled
        try:
            yield
        finally:
            self._accumulating = earlier

    def remove(self) -> None:
        """Returns the optimizer to ordinary steps."""
        if self._finalizer and self._finalizer.alive:
            self._roster.on_new_parameters = None
            self._optimizer.param_groups[0].pop(NORM_KEY, None)
            self._finalizer()

    def _unhook(self) -> None:
        for hook in [*self._hooks.values(), *self._optimizer_hooks]:
            hook.remove()
        self._hooks.clear()
        self._open_step()
        guards.remove_guards(self)

    def _claim(self, params: list[Tensor]) -> None:
        clip_history.parse(self._optimizer.param_groups[0].get(NORM_KEY))
        for other in guards.watchers(params):
            # Lightning drops the earlier optimizer when it asks for a new one, as after its rate finder.
            if self._setup_call and other._setup_call and other._setup_call is not self._setup_call:
                other.remove()
        if guards.watchers(params):
            gc.collect()  # the other optimizer may be garbage
        if guards.watchers(params):
            raise RuntimeError(_TAKEN)

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _watch_parameters(self) -> None:
        """Follows the optimizer's parameters. One that is missed for a step is stepped by `step()`, just as exactly."""
        params = dict.fromkeys(param for param in self._params() if param.is_floating_point())
        if new := [param for param in params if param not in self._hooks]:
            guards.refuse_late_averaging(new)
        for param in new:
            # torch refuses a hook on a frozen parameter, but keeps it through freezing and thawing.
            trainable = param.requires_grad
            self._hooks[param] = param.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
            param.requires_grad_(trainable)
        for param in [param for param in self._hooks if param not in params]:
            self._hooks.pop(param).remove()

    def _open_step(self) -> None:
        self._records: dict[Tensor, ParameterRecord] = {}
        self._stepped: set[Tensor] = set()
        self._held: set[Tensor] = set()
        self._graph_tasks: set[int] = set()
        self._pass_is_over = False
        self._complaint: str | None = None

    @torch._disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            if self._stepped and (self._pass_is_over or param in self._stepped):
                if param not in self._held:
                    param.grad = None
                reason = (
                    _SECOND_PASS if self._pass_is_over else _SECOND_GRADIENT.format(label=self._records[param].label)
                )
                raise RuntimeError(reason)
            if param.grad is None or self._accumulating or not getattr(self._gradient_state, "sync_gradients", True):
                return
            self._await_end_of_pass()
            if param in self._held or segments.expects_more(param):
                self._held.add(param)
                return
            if not self._stepped:
                self._begin_pass()
            if record := self._records.get(param):
                sharding.await_offload(param)
                self._step([record])
                self._stepped.add(param)
                if param.is_cpu and param.nbytes >= 2**20 and (trim := _malloc_trim()):
                    trim(0)

    def _begin_pass(self) -> None:
        guards.cover_libraries()
        self._has_warned = self._has_warned or guards.warn_of_replicas(self._hooks)
        self._records = {record.param: record for record in self._roster.records}
        self._rates = self._read_rates()
        self._pass_is_over = False
        self._clipper.open(self._params())

    def _read_rates(self) -> dict[int, float]:
        return {id(group): float(group["lr"]) for group in self._optimizer.param_groups}

    def _prepare_clipping(self) -> None:
        """Ahead of the pass, since FSDP2 calls hooks on a stream of its own, which other hooks would not wait for."""
        if self._hooks and not any(param.is_meta for param in self._hooks):
            self._clipper.open(self._params())

    def _step(self, records: list[ParameterRecord]) -> None:
        self._clipper.take(records)
        self._roster.step(records)
        for record in records:
            record.param.grad = None

    def _was_cut_short(self) -> bool:
        return bool(self._graph_tasks) and not self._pass_is_over and torch._C._current_graph_task_id() < 0

    def _abandon_pass(self) -> None:
        """The steps that it took stand, and the next pass starts afresh."""
        self._clipper.finish(is_whole=False)
        self._open_step()
        segments.forget(self._hooks)

    def _await_end_of_pass(self) -> None:
        task = torch._C._current_graph_task_id()
        if task >= 0 and task not in self._graph_tasks:
            self._graph_tasks.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_of_graph_task)

    def _end_of_graph_task(self) -> None:
        # Reentrant checkpointing runs inner passes, which end inside a node of the outer one.
        if torch._C._current_autograd_node() is None:
            self._pass_is_over = True

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._take_the_rest()
            return None

        def closure_and_the_rest() -> Any:
            loss = closure()
            self._take_the_rest()
            return loss

        return args[:1], kwargs | {"closure": closure_and_the_rest}

    @torch._disable_dynamo
    def _take_the_rest(self) -> None:
        """Steps the gradients that are still there, since the ordinary step would neither clip nor skip them."""
        records, rates = self._roster.records, self._read_rates()
        for record in records:
            if record.param in self._stepped and record.param.grad is not None:
                self._complaint, record.param.grad = self._complaint or _LATE_GRADIENT.format(label=record.label), None
            elif record.param in self._stepped and (record.options, rates[id(record.group)]) != (
                self._records[record.param].options,
                self._rates.get(id(record.group)),
            ):
                self._complaint = self._complaint or _LATE_OPTIONS.format(label=record.label)
        rest = [record for record in records if record.param.grad is not None]
        preparation.check(rest)
        if rest and (self._stepped or not preparation.is_dry_run(rest)):
            self._clipper.open(self._params())
            self._step(rest)

    @torch._disable_dynamo
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        complaint = self._complaint
        self._clipper.finish()
        self._open_step()
        segments.forget(self._hooks)
        self._watch_parameters()
        for param in self._hooks:
            param.grad = None
        self._prepare_clipping()
        if complaint:
            raise RuntimeError(complaint)

    def _before_save(self, optimizer: Any) -> None:
        if self._clipper.history:
            optimizer.param_groups[0][NORM_KEY] = self._clipper.history.saved()

    def _before_load(self, optimizer: Any, state_dict: Any) -> None:
        for group in state_dict.get("param_groups", ())[:1]:
            clip_history.parse(group.get(NORM_KEY))
        if NORM_KEY in optimizer.param_groups[0]:
            optimizer.param_groups[0][NORM_KEY] = None

    def _after_load(self, optimizer: Any) -> None:
        self._clipper.restart(optimizer.param_groups[0].pop(NORM_KEY, None), like=next(iter(self._hooks), None))
        self._before_save(optimizer)
        self._open_step()
        self._watch_parameters()
        self._prepare_clipping()


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    """glibc keeps freed gradients resident unless it is told not to, which would undo part of the saving."""
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
