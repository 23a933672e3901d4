"""`profile`: the memory of a user's own training steps."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from frugal_opt import sharding
from frugal_opt.compat import wrappers
from frugal_opt.reports.inspection import bytes_in, counted_state, tensors_in
from frugal_opt.reports.measure import refreshes
from frugal_opt.reports.measure.allocations import Recording, profiler_is_busy
from frugal_opt.reports.render import page, terminal
from frugal_opt.reports.report import PASSES, UPDATE, Report, Setup, TensorUsage, Usage, largest_tensors


@contextlib.contextmanager
def profile(
    model: Any,
    optimizer: Any = None,
    *,
    steps: int = 2,
    force_refresh: bool = False,
    html: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Iterator[Report]:
    """Measures the training that runs inside the `with` block, and prints a table at its end.

    It records the first optimizer steps, and the next refresh of a subspace or a block if the loop gets that far. In
    between it is off, so the block may hold a whole run. See docs/memory.md#where-it-goes-frugal_optprofile.

    Args:
        model: The module that is trained, or a `transformers.Trainer`.
        optimizer: Any torch optimizer. A Trainer makes its own.
        steps: How many optimizer steps to record at the start.
        force_refresh: Makes the last of those steps a refresh. Only this changes training: one refresh comes early.
            Without it, a block that ends before any refresh warns and says how far off the next is.
        html: A page to write.
        quiet: Prints no table.

    Returns:
        A context manager, whose result is complete after the block. `peak_bytes` is the largest total. `at_peak` and
        `largest` have `weights`, `gradients`, `state`, `activations`, `scratch` and `other`, at the peak and each at
        its own largest. `to_dict()` gives all of it, with the timeline, as JSON data with a `format_version`.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.LeanAdamW(model)
        >>> with frugal_opt.profile(model, optimizer, quiet=True) as memory:
        ...     for _ in range(2):
        ...         model(torch.ones(64)).sum().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> memory.largest.state == frugal_opt.state_bytes(optimizer)
        True
    """
    trainer = model if hasattr(model, "add_callback") and optimizer is None else None
    if trainer is None and (not isinstance(model, nn.Module) or optimizer is None):
        given = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise TypeError(f"profile needs the model and its optimizer, or a Trainer alone, but got {given}.")
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps={steps!r} is not allowed. It must be an integer, 1 or more.")
    if html is not None:
        page.check_destination(html)
    if profiler_is_busy():
        raise RuntimeError("torch runs one profiler at a time. Stop the other one before frugal_opt.profile.")

    report = Report("", "", Setup(""))
    with contextlib.ExitStack() as ending:  # also after an error: running out of memory is when it is needed most

        def watch(model: nn.Module, optimizer: Any) -> None:
            if not report.name:
                ending.callback(_show, report, type(model).__name__, html, quiet)
                ending.callback(_Watcher(report, model, wrappers.unwrap(optimizer), steps, force_refresh).close)

        if trainer is None:
            watch(model, optimizer)
        else:
            from transformers import TrainerCallback

            callback: Any = TrainerCallback()  # by a step's start, all is wrapped, resumed and hooked
            callback.on_step_begin = lambda *_, **__: watch(trainer.model, trainer.optimizer)
            trainer.add_callback(callback)
            ending.callback(trainer.remove_callback, callback)
        yield report


def _show(report: Report, model: str, html: str | os.PathLike[str] | None, quiet: bool) -> None:
    if report.steps and not quiet:
        print(terminal.profile_text(report))
    if report.steps and html is not None:
        try:
            page.write_page(html, [report], f"Memory of {model} with {report.name}")
        except OSError as error:  # what follows the block may well save the model
            warnings.warn(f"frugal_opt.profile could not write {html}: {error}", stacklevel=5)


class _Watcher:
    """Follows the training loop through hooks, and turns recording on for the steps that are wanted."""

    def __init__(self, report: Report, model: nn.Module, optimizer: Optimizer, steps: int, force_refresh: bool) -> None:
        self.model, self.optimizer, self.first_steps, self.force_refresh = model, optimizer, steps, force_refresh
        self.device = _main_device(self._parameters())
        self.report, report.name, report.source = report, type(optimizer).__name__, f"measured on {self.device}"
        self.done = 0
        self.recording: Recording | None = None
        self.recorded: list[tuple[int, str]] = []
        self.gradient_hooks: list[RemovableHandle] = []
        self.gradient_bytes: dict[Tensor, int] = {}
        self.freed_in_backward = False
        # Choosing the first subspace holds less than a later refresh, which also carries the moments over.
        self.wants_refresh = True
        self.refresh_is_due = False
        self.look_again_at = 0
        self._prepare_step()
        self.step_hooks = [
            optimizer.register_step_pre_hook(self._before_update),
            optimizer.register_step_post_hook(self._after_update),
        ]

    def _parameters(self) -> dict[Tensor, str]:
        """With those that only the optimizer has, such as master weights."""
        stepped = (param for group in self.optimizer.param_groups for param in group["params"])
        named = {param: name for name, param in self.model.named_parameters()}
        return {param: f"parameter {index} of the optimizer" for index, param in enumerate(stepped)} | named

    def _tensors(self) -> dict[str, list[Any]]:
        params = list(self._parameters())
        return {
            "weights": [*params, *self.model.buffers()],
            "gradients": [param.grad for param in params],
            "state": list(counted_state(self.optimizer).values()),
        }

    def _prepare_step(self) -> None:
        if self.force_refresh and self.wants_refresh and self.done + 1 >= self.first_steps:
            refreshes.bring_forward(self.optimizer)
            self.look_again_at = 0
        self.refresh_is_due = False
        if self.wants_refresh and self.done >= self.look_again_at:
            wait = refreshes.steps_before_next(self.optimizer)
            self.refresh_is_due = wait == 0
            self.look_again_at = self.done + (wait or 0)
            self.wants_refresh = wait is not None or self.done < self.first_steps

        if self.done >= self.first_steps and not self.refresh_is_due:
            self._stop()
        elif self.recording is None and not profiler_is_busy():
            self.recording = Recording(self.device, self._tensors())
        self._hook_gradients()

    def _hook_gradients(self) -> None:
        """Anew for each step, since a block method may have unfrozen other parameters."""
        while self.gradient_hooks:
            self.gradient_hooks.pop().remove()
        for param in self._parameters() if self.recording else ():
            if param.requires_grad and param.is_leaf:
                self.gradient_hooks += [
                    param.register_hook(lambda grad, param=param: self._before_gradient(param, grad)),
                    param.register_post_accumulate_grad_hook(self._after_gradient),
                ]

    @torch._disable_dynamo
    def _before_gradient(self, param: Tensor, grad: Tensor | None) -> None:
        if self.recording and grad is not None:
            self.gradient_bytes[param] = bytes_in(grad)
            self.recording.label("gradients", grad)
            # An update in the backward pass runs between this hook and the next.
            self.recording.enter(PASSES, scratch=True)

    @torch._disable_dynamo
    def _after_gradient(self, param: Tensor) -> None:
        if self.recording:
            self.freed_in_backward |= param.grad is None and param in self.gradient_bytes
            self.recording.label("gradients", param.grad)
            self.recording.enter(PASSES, scratch=False)

    @torch._disable_dynamo
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        if not self.recording:
            return None
        self._enter_update()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return None

        def watched() -> Any:
            if self.recording:
                self.recording.enter(PASSES, scratch=False)
            loss = closure()
            self._enter_update()
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})

    def _enter_update(self) -> None:
        if self.recording:
            self._label_all(self.recording)
            self.recording.enter(UPDATE, scratch=True)
            self.gradient_bytes |= {each: bytes_in(each.grad) for each in self._parameters() if each.grad is not None}

    def _label_all(self, recording: Recording) -> None:
        for part, tensors in self._tensors().items():
            recording.label(part, tensors)

    @torch._disable_dynamo
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self.done += 1
        if self.recording:
            self._label_all(self.recording)
            self.recording.end_step()
            refreshed = refreshes.just_happened(optimizer)
            self.recorded.append((self.done, "refresh" if refreshed else ""))
            self.wants_refresh &= not self.refresh_is_due
        self._prepare_step()

    def _stop(self) -> None:
        recording, labels, report = self.recording, self.recorded, self.report
        self.recording, self.recorded = None, []
        if recording is None:
            return
        self._label_all(recording)
        try:
            traces = recording.stop()
        except RuntimeError as error:  # training must go on
            self._warn(f"{error} The steps that were being measured are lost.")
            return
        for (number, label), trace in zip([*labels, (self.done + 1, "unfinished")], traces, strict=False):
            # What follows the last whole step matters only if it set the peak, as in running out of memory.
            if label != "unfinished" or not report.steps or max(usage.total for _, usage in trace) > report.peak_bytes:
                report.add_step(number, label, trace)
        self._describe()

    def _describe(self) -> None:
        params, report, state = self._parameters(), self.report, counted_state(self.optimizer)
        report.parameters = sum(param.numel() for param in self.model.parameters())
        tensors = []
        for param, name in params.items():
            usage = Usage(bytes_in(param), self.gradient_bytes.get(param, 0), bytes_in(state.get(param)))
            tensors.append(TensorUsage(name, tuple(param.shape), usage))
        report.tensors = largest_tensors(tensors)
        recomputes = any(vars(part).get("gradient_checkpointing") is True for part in self.model.modules())
        savings = self.optimizer.defaults.get("state_dtype"), self.freed_in_backward, recomputes
        largest = sharding.local(max(params, key=Tensor.numel))  # of a packed weight, its codes
        report.setup = Setup(type(self.optimizer).__name__, largest.element_size(), *savings)

    def _warn(self, note: str) -> None:
        self.report.notes.append(note)
        warnings.warn(note, stacklevel=6)

    def close(self) -> None:
        for handle in (*self.step_hooks, *self.gradient_hooks):
            handle.remove()
        self._stop()
        wait = refreshes.steps_before_next(self.optimizer)
        if not self.done:
            self._warn("No optimizer.step() finished inside frugal_opt.profile, so it saw no whole step.")
        elif wait is not None and not any(step.label == "refresh" for step in self.report.steps):
            self._warn(
                f"No refresh was measured, and its peak may be higher. The next one is {wait + 1} steps away: "
                "profile that many more, or pass force_refresh=True."
            )


def _main_device(params: dict[Tensor, str]) -> torch.device:
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors_in(list(params)):
        sizes[tensor.device] += tensor.nbytes
    # An offloaded model still peaks on its GPU.
    if any(sharding.is_sharded(param) and cast(Any, param).device_mesh.device_type == "cuda" for param in params):
        return torch.device("cuda", torch.cuda.current_device())
    device = max(sizes, key=lambda device: (device.type not in ("cpu", "meta"), sizes[device]))
    if device.type not in ("cpu", "cuda"):
        remedy = " Use `frugal-opt memory` for a model that is not allocated." if device.type == "meta" else ""
        raise ValueError(f"profile measures models on 'cpu' or 'cuda', but this one is on {device.type!r}.{remedy}")
    return device
