"""What `configure_trainer` does while a Trainer trains. This imports transformers."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from frugal_opt import sharding
from frugal_opt.backward.backward_pass import refuse_micro_steps
from frugal_opt.backward.clipping import Clipper
from frugal_opt.backward.handle import NORM_KEY, BackwardHandle
from frugal_opt.foreign import ddp, patches, wrappers
from frugal_opt.optimizer import roster_of
from frugal_opt.optimizer.in_backward import step_in_backward

_MICRO_STEPS = (
    "frugal_opt: with step_in_backward=True, each of a step's %d micro-batches takes a part of the step at once and "
    "frees its gradients. That is another algorithm than accumulating them. For that, leave step_in_backward out."
)
_OFF_POLICY = (
    "GRPO takes the weights to stand still during a step's {count} micro-batches, but with step_in_backward=True each "
    "one moves them, and later completions would be scored as if the new weights had written them. Set "
    "gradient_accumulation_steps=1 and steps_per_generation={count}, where GRPO corrects for that, or leave "
    "step_in_backward out."
)
_ALONE = (
    "Each of the {ranks} ranks would train alone, on its own share of the data: Trainer has not wrapped the model in "
    "DDP. accelerate leaves that out once evaluate() or predict() has run on the model. Call them after train(), and "
    "set eval_on_start=True for a score before training."
)


class RanksTrainTogether(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        accelerator, model = self._trainer.accelerator, self._trainer.model_wrapped
        is_split = any(map(sharding.is_sharded, model.parameters())) or (getattr(model, "tp_size", None) or 1) > 1
        needs_ddp = accelerator.num_processes > 1 and accelerator.distributed_type.startswith("MULTI_") and not is_split
        if needs_ddp and not any(isinstance(part, DistributedDataParallel) for part in model.modules()):
            raise RuntimeError(_ALONE.format(ranks=accelerator.num_processes))


class StepInBackward(TrainerCallback):
    def __init__(self, trainer: Any, clip: str) -> None:
        self._trainer, self._clip = weakref.proxy(trainer), clip
        self._is_grpo = wrappers.is_kind_of(trainer, "GRPOTrainer")
        self._handle: BackwardHandle | None = None
        self._norm_to_log, self._has_said = torch.zeros(()), False
        self._check()

    def _max_grad_norm(self) -> float | None:
        max_grad_norm = self._trainer.args.max_grad_norm
        return max_grad_norm if max_grad_norm and max_grad_norm > 0 else None

    def _check(self) -> Clipper:
        count = self._trainer.args.gradient_accumulation_steps
        if count > 1 and self._is_grpo:
            raise ValueError(_OFF_POLICY.format(count=count))
        return Clipper(self._max_grad_norm(), self._clip)

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """A distributed checkpoint restores only the keys that the new optimizer has, and loads before we attach."""
        if self._check().history:
            optimizer.param_groups[0][NORM_KEY] = None
        if self._trainer.args.gradient_accumulation_steps > 1:
            refuse_micro_steps(roster_of(optimizer, "configure_trainer").records)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.stop()  # auto_find_batch_size begins again within one train()
        self._check()
        trainer, count = self._trainer, self._trainer.args.gradient_accumulation_steps
        self._handle = step_in_backward(
            trainer.optimizer, self._max_grad_norm(), self._clip, micro_batches=count, model=trainer.model_wrapped
        )
        if count > 1 and trainer.is_world_process_zero() and not self._has_said:
            logging.getLogger("frugal_opt").warning(_MICRO_STEPS, count)
            self._has_said = True
        # Trainer asks for the norm before the step and reads it after, by when this tensor has been filled.
        self._unpatch = patches.wrap("accelerate_clip", lambda *_, **__: self._norm_to_log, self._trainer.accelerator)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """An epoch's last group may be short, and Trainer then divides the loss by fewer."""
        if self._handle:
            self._handle.micro_batches = self._trainer.current_gradient_accumulation_steps

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._handle and self._handle.grad_norm is not None:
            self._norm_to_log.data = self._handle.grad_norm

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.stop()

    def train_and_stop(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Trainer wraps the model before training begins, and DDP's buckets might not fit even for that moment.
        unpatch = patches.wrap("ddp_buckets", lambda _, wrapper, *args, **kwargs: ddp.drop_buckets(wrapper))
        try:
            return train(*args, **kwargs)
        finally:
            self.stop()
            unpatch()

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()
            self._unpatch()
        self._handle = None
