"""What `configure_trainer` does while a Trainer trains. This imports transformers."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from frugal_opt import sharding
from frugal_opt.backward.clipping import Clipper
from frugal_opt.compat import ddp, patches, wrappers
from frugal_opt.interop.packed_models import is_packed
from frugal_opt.interop.sharded_checkpoint import prepare_load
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
_NOT_OURS = (
    "configure_trainer has chosen {name}, but this Trainer would train with another optimizer. Do not assign "
    "trainer.optimizer, and let a subclass's create_optimizer call that of Trainer."
)

_Base: Any = object  # and not Trainer, so that a mixin comes before every base of the user's class


@dataclass
class Factory:
    """Trainer takes anything but an optimizer class for a factory, and calls `factory()(model)`."""

    name: str
    build: Callable[[torch.nn.Module], torch.optim.Optimizer]
    in_backward: "StepInBackward | None"

    def __call__(self) -> Callable[..., torch.optim.Optimizer]:
        return lambda model, arguments=None: self.build(model)  # Axolotl passes the Trainer's arguments too


class Configured(_Base):
    """What no callback can do: none precedes a load or a save, or is told of an exception."""

    @classmethod
    def mix_into(cls, trainer: Any) -> None:
        if not isinstance(trainer, cls):
            trainer.__class__ = type(type(trainer).__name__, (cls, type(trainer)), {})
            trainer.add_callback(_TrainsAsConfigured(trainer))

    @property
    def _our_factory(self) -> Factory | None:
        factory = (self.optimizer_cls_and_kwargs or [None])[0]
        return factory if isinstance(factory, Factory) else None

    @contextlib.contextmanager
    def _under_our_name(self) -> Iterator[None]:
        """Loggers and the model card read `optim`. It is put back, since the arguments may serve another Trainer."""
        arguments, earlier = self.args, self.args.optim
        arguments.optim = self._our_factory.name if self._our_factory else earlier
        try:
            yield
        finally:
            arguments.optim = earlier

    def train(self, *args: Any, **kwargs: Any) -> Any:
        callback = self._our_factory and self._our_factory.in_backward
        with self._under_our_name(), callback.training() if callback else contextlib.nullcontext():
            return super().train(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Trainer hands a plain module's tensors to safetensors as they are, which a packed one cannot be."""
        model: Any = self.model
        if state_dict is None and is_packed(model) and not hasattr(model, "save_pretrained"):
            state_dict = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
        with self._under_our_name():
            super()._save(output_dir, state_dict)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with self._under_our_name():
            super().create_model_card(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Under FSDP2 Trainer loads a sharded checkpoint itself, which leaves its user no place for `prepare_load`."""
        if checkpoint is not None and (folder := Path(checkpoint, "optimizer_0")).is_dir():
            prepare_load(self.optimizer, folder)
        if checkpoint is None or not is_packed(self.model) or not Path(checkpoint, OPTIMIZER_NAME).exists():
            return super()._load_optimizer_and_scheduler(checkpoint)
        # The state holds the packed weights too. Trainer would read a second copy of them, under DDP onto the card.
        for part, name in ((self.optimizer, OPTIMIZER_NAME), (self.lr_scheduler, SCHEDULER_NAME)):
            part.load_state_dict(torch.load(Path(checkpoint, name), "cpu", weights_only=True, mmap=True))


class _TrainsAsConfigured(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        factory, groups = self._trainer._our_factory, self._trainer.optimizer.param_groups
        if factory and not any("format_version" in group for group in groups):
            raise RuntimeError(_NOT_OURS.format(name=factory.name))
        accelerator, model = self._trainer.accelerator, self._trainer.model_wrapped
        is_split = any(map(sharding.is_sharded, model.parameters())) or (getattr(model, "tp_size", None) or 1) > 1
        needs_ddp = accelerator.num_processes > 1 and accelerator.distributed_type.startswith("MULTI_") and not is_split
        if needs_ddp and not any(isinstance(part, DistributedDataParallel) for part in model.modules()):
            raise RuntimeError(_ALONE.format(ranks=accelerator.num_processes))


class StepInBackward(TrainerCallback):
    def __init__(self, trainer: Any, clip: str) -> None:
        self._trainer, self._clip = weakref.proxy(trainer), clip
        self._is_grpo = wrappers.is_kind_of(trainer, "GRPOTrainer")
        self._undo, self._norm_to_log, self._has_said = contextlib.ExitStack(), torch.zeros(()), False
        Clipper(self._checked_arguments()[0], clip)  # refuses a bad value before any training

    def _checked_arguments(self) -> tuple[float | None, int]:
        max_grad_norm, count = self._trainer.args.max_grad_norm, self._trainer.args.gradient_accumulation_steps
        if count > 1 and self._is_grpo:
            raise ValueError(_OFF_POLICY.format(count=count))
        return max_grad_norm if max_grad_norm and max_grad_norm > 0 else None, count

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        # Trainer wraps the model before training begins, and DDP's buckets might not fit even for that moment.
        unpatch = patches.wrap("ddp_buckets", lambda _, wrapper, *args, **kwargs: ddp.drop_buckets(wrapper))
        try:
            yield
        finally:
            self._undo.close()
            unpatch()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()  # auto_find_batch_size begins again within one train()
        trainer, (max_grad_norm, count) = self._trainer, self._checked_arguments()
        self._handle = step_in_backward(
            trainer.optimizer, max_grad_norm, self._clip, micro_batches=count, model=trainer.model_wrapped
        )
        self._undo.callback(self._handle.remove)
        # Trainer asks for the norm before the step and reads it after, by when this tensor has been filled.
        self._undo.callback(patches.wrap("accelerate_clip", lambda *_, **__: self._norm_to_log, trainer.accelerator))
        if count > 1 and trainer.is_world_process_zero() and not self._has_said:
            logging.getLogger("frugal_opt").warning(_MICRO_STEPS, count)
            self._has_said = True

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """An epoch's last group may be short, and Trainer then divides the loss by fewer."""
        self._handle.micro_batches = self._trainer.current_gradient_accumulation_steps

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._handle.grad_norm is not None:
            self._norm_to_log.data = self._handle.grad_norm

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()
