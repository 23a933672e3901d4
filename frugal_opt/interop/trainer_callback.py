"""Keeps `step_in_backward` on while a Trainer trains. This imports transformers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from frugal_opt.backward import guards
from frugal_opt.backward.clipping import Clipper
from frugal_opt.backward.handle import NORM_KEY, BackwardHandle, step_in_backward
from frugal_opt.foreign import patches


class StepInBackward(TrainerCallback):
    def __init__(self, trainer: Any, clip: str) -> None:
        self._trainer, self._clip = weakref.proxy(trainer), clip
        self._handle: BackwardHandle | None = None
        self._norm_to_log = torch.zeros(())
        self._check()

    def _max_grad_norm(self) -> float | None:
        max_grad_norm = self._trainer.args.max_grad_norm
        return max_grad_norm if max_grad_norm and max_grad_norm > 0 else None

    def _check(self) -> Clipper:
        if (steps := self._trainer.args.gradient_accumulation_steps) > 1:
            raise ValueError(
                f"step_in_backward=True saves nothing with gradient_accumulation_steps={steps}, since accumulating "
                "keeps every gradient in memory. Set it to 1 and use activation checkpointing to fit a larger "
                "batch, or do without step_in_backward."
            )
        guards.refuse_scaler(self._trainer.accelerator.scaler)
        return Clipper(self._max_grad_norm(), self._clip)

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """A distributed checkpoint restores only the keys that the new optimizer has, and loads before we attach."""
        if self._check().history:
            optimizer.param_groups[0][NORM_KEY] = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.stop()  # auto_find_batch_size begins again within one train()
        self._check()
        self._handle = step_in_backward(self._trainer.optimizer, self._max_grad_norm(), self._clip)
        # Trainer asks for the norm before the step and reads it after, by when this tensor has been filled.
        self._unpatch = patches.wrap("trainer_clip", lambda *_, **__: self._norm_to_log, self._trainer.accelerator)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._handle and self._handle.grad_norm is not None:
            self._norm_to_log.data = self._handle.grad_norm

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.stop()

    def train_and_stop(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:
            self.stop()

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()
            self._unpatch()
        self._handle = None
