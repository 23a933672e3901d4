"""Updates parameters as their gradients arrive, so that the gradients are never all in memory."""

import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from frugal_opt.backward import clip_history, guards
from frugal_opt.backward.clipping import Clipper
from frugal_opt.backward.stepper import Stepper
from frugal_opt.foreign import wrappers
from frugal_opt.optimizer import option_checks, roster_of
from frugal_opt.optimizer.roster import Roster

# The first group carries the norms that the next step clips by, since checkpoints keep nothing but groups and state.
# They all go under this one key: torch.distributed.checkpoint would not load an older checkpoint that lacks another.
NORM_KEY = "last_grad_norm"

_TAKEN = "step_in_backward is already on for these parameters. Call remove() on its handle first."

_live_handles: list["BackwardHandle"] = []


def step_in_backward(
    optimizer: Any, max_grad_norm: float | None = None, clip: str = "global", *, micro_batches: int = 1
) -> "BackwardHandle":
    """Updates parameters during `backward()` and frees their gradients. Keep calling `step()` and the scheduler.

    A gradient that is not finite is skipped, and counted in the handle's `skipped`. Under DDP the gradients are
    averaged a bucket at a time, and DDP keeps no copy of them. GradScaler, DeepSpeed and torch's clipping functions are
    refused. See docs/step-in-backward.md.

    Args:
        optimizer: One of frugal_opt's optimizers.
        max_grad_norm: The limit to clip gradients to, in place of `clip_grad_norm_`. `None` does not clip.
        clip: How to clip, since the whole gradient's norm is not known until the pass is over. `"global"` scales by the
            last step's global norm, and stops a spike by each tensor's own recent norms. `"tensor"` clips each tensor
            to `max_grad_norm`.
        micro_batches: The backward passes in one step. For k of them, the loop is the accumulating one: k passes of the
            loss divided by k, and then one `step()`. Each pass takes a part of the step at once and frees its
            gradients. That is another algorithm than accumulation, which `handle.accumulate` gives exactly. The rate
            and the other options stay those of the whole step. `LeanMuon` and 4-bit or 8-bit state are refused.

    Returns:
        A handle, with `grad_norm`, `skipped`, `micro_batches`, `accumulate()` and `remove()`.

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
    clipper, gradient_state = Clipper(max_grad_norm, clip), _gradient_state_of(optimizer, micro_batches)
    return BackwardHandle(wrappers.unwrap(optimizer), clipper, gradient_state, micro_batches)


def _attach_handle(optimizer: Optimizer, asked: Any) -> None:
    """For the `step_in_backward` keyword of every class."""
    if asked is not True and not isinstance(asked, Mapping):
        raise ValueError(
            f"step_in_backward={asked!r} is not allowed. It must be True, False, or a dict of the arguments of "
            "frugal_opt.step_in_backward, such as {'max_grad_norm': 1.0}."
        )
    arguments = {} if asked is True else dict(asked)
    _, *known = inspect.signature(step_in_backward).parameters
    option_checks.reject_unknown_keywords("step_in_backward", arguments, known)
    step_in_backward(optimizer, **arguments)


Roster.attach_handle = _attach_handle


def _gradient_state_of(optimizer: Any, micro_batches: int) -> Any:
    """accelerate's wrapper knows its scaler, and which micro-batch is the last."""
    guards.refuse_scaler(getattr(optimizer, "scaler", None))
    gradient_state = getattr(optimizer, "gradient_state", None)
    if micro_batches != 1 and (steps := getattr(gradient_state, "num_steps", 1)) not in (1, micro_batches):
        raise ValueError(
            f"micro_batches={micro_batches!r} must equal accelerate's gradient_accumulation_steps={steps}."
        )
    return gradient_state


class BackwardHandle:
    """What `step_in_backward` returns. The hooks stay until `remove()`, or until the optimizer is gone.

    A copy or a pickle of it, as of a module that holds it, is a removed handle.
    """

    def __init__(self, optimizer: Optimizer, clipper: Clipper, gradient_state: Any, micro_batches: int) -> None:
        # A strong reference would let a discarded optimizer live in its parameters' hooks and go on training them.
        self._optimizer: Any = weakref.proxy(optimizer)
        self._roster = cast(Roster, weakref.proxy(roster_of(optimizer, "step_in_backward")))
        self._clipper, self._gradient_state, self._accumulating = clipper, gradient_state, False
        self._stepper = Stepper(self._roster, clipper, self._is_last_pass, self._before_pass)
        self._setup_call = wrappers.lightning_setup_call()
        self._complaint: str | None = None
        self._has_warned = False
        self._unchecked: list[Tensor] = []
        self._deferring: dict[str, Any] | None = None  # accelerate's own options, while ours stand in their place

        self._stepper.split_steps(micro_batches)
        clip_history.parse(optimizer.param_groups[0].get(NORM_KEY))
        self._claim(self._params())
        self._meet_wrappers(self._params())
        self._stepper.watch(self._params())
        _live_handles.append(self)
        guards.install_guards(self._stepper, self._follow_accelerate)
        self._roster.on_new_parameters, self._roster.backward_handle = self._watch_new_group, self
        self._optimizer_hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]
        self._finalizer: Any = weakref.finalize(optimizer, self._unhook)
        self._after_load(optimizer)
        self.micro_batches = micro_batches

    def __getstate__(self) -> dict[str, Any]:
        return {"grad_norm": self.grad_norm, "skipped": self.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._clipper, self._accumulating, self._finalizer = Clipper(None, "global"), False, None
        self._clipper.last_norm, self._clipper.skipped = state["grad_norm"], state["skipped"]

    @property
    def grad_norm(self) -> Tensor | None:
        """The global norm of the last step's gradients before clipping, as a tensor on the device.

        `optimizer.step()` sets it. It is `None` before the first step.
        """
        return self._clipper.last_norm

    @property
    def skipped(self) -> Tensor:
        """How many gradients were left out as not finite, as an integer tensor on the device.

        Each tensor counts once a step. `optimizer.step()` adds to it.
        """
        return self._clipper.skipped

    @property
    def micro_batches(self) -> int:
        """The most backward passes in a step. It may be set between steps, as for an epoch's short last group."""
        return self._stepper.micro_batches if self._is_live else 1

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        if not self._is_live:
            return
        self._stepper.split_steps(count)
        if count > 1 and self._gradient_state is not None and self._deferring is None:
            # Otherwise accelerate would have FSDP2 hold whole gradients until the last micro-batch.
            self._deferring = self._gradient_state.plugin_kwargs
            self._gradient_state.plugin_kwargs = self._deferring | {"sync_each_batch": True}

    @property
    def _is_live(self) -> bool:
        return bool(self._finalizer and self._finalizer.alive)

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
            self._roster.on_new_parameters = self._roster.backward_handle = None
            self._optimizer.param_groups[0].pop(NORM_KEY, None)
            self._finalizer()

    def _hand_over(self) -> dict[str, Any]:
        """Readies the optimizer for being copied, and returns the arguments for the copy's handle."""
        self._before_save(self._optimizer)
        return self._clipper.arguments | {"micro_batches": self.micro_batches}

    def _unhook(self) -> None:
        for hook in self._optimizer_hooks:
            hook.remove()
        self._stepper.open_step()
        self._stepper.keep_only([])
        self._stepper.averager.release()
        self._unchecked = []
        if self._deferring is not None:
            self._gradient_state.plugin_kwargs = self._deferring
        _live_handles.remove(self)
        guards.remove_guards(self._stepper)

    def _claim(self, params: list[Tensor]) -> None:
        for other in [other for other in _live_handles if other._stepper.watches(params)]:
            # Lightning drops the earlier optimizer when it asks for a new one, as after its rate finder.
            if self._setup_call and other._setup_call and other._setup_call is not self._setup_call:
                other.remove()
        if guards.watches(params):
            gc.collect()  # the other optimizer may be garbage
        if guards.watches(params):
            raise RuntimeError(_TAKEN)

    def _meet_wrappers(self, params: list[Tensor]) -> None:
        guards.refuse_deepspeed(params)
        self._stepper.averager.adopt(wrappers.ddp_around(params))

    def _follow_accelerate(self, prepared: Any) -> None:
        """Under FSDP2 it has swapped the parameters, and the first pass must not find them without hooks."""
        if wrappers.unwrap(prepared).param_groups is self._optimizer.param_groups:
            self._gradient_state = _gradient_state_of(prepared, self.micro_batches)
            self.micro_batches = self.micro_batches  # which passes it on
            self._open_step()

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _watch_new_group(self) -> None:
        self._unchecked += self._stepper.watch(self._optimizer.param_groups[-1]["params"])

    def _is_last_pass(self) -> bool:
        if self._accumulating or self._stepper.micro_batches > 1:
            return not self._accumulating
        return getattr(self._gradient_state, "sync_gradients", True) and not self._stepper.averager.is_deferred

    def _before_pass(self) -> None:
        if self._unchecked:  # this searches the whole heap, so it runs once for any number of added groups
            self._meet_wrappers(self._unchecked)
            self._unchecked = []
        guards.cover_libraries()
        unaveraged = (param for param in self._stepper.params if id(param) not in self._stepper.averager)
        self._has_warned = self._has_warned or guards.warn_of_replicas(unaveraged)

    def _open_step(self) -> None:
        params, self._complaint = self._params(), None
        self._stepper.open_step()
        if [*map(id, params)] != [*map(id, self._stepper.params)]:
            self._unchecked += self._stepper.watch(params)
            self._stepper.keep_only(params)
        # Ahead of the pass, since FSDP2 calls hooks on a stream of its own, which other hooks would not wait for.
        if params and not any(param.is_meta for param in params):
            self._clipper.open(params)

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
        self._complaint = self._stepper.take_the_rest()

    @torch._disable_dynamo
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        complaint = self._complaint
        self._clipper.finish()
        self._open_step()
        for param in self._stepper.params:
            param.grad = None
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
        self._clipper.restart(optimizer.param_groups[0].pop(NORM_KEY, None), next(iter(self._stepper.params), None))
        self._before_save(optimizer)
        self._open_step()
