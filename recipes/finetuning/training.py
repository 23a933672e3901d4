"""Builds the Trainer, and watches it train."""

import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import frugal_opt
from common import ranks
from common.activations import checkpoint_activations
from common.errors import InputError, explained
from common.optimizer_spec import OPTION_ERRORS, optimizer_classes, parse_spec
from common.precision import LossScaler
from common.signals import StopRequest

from .chat_trainer import ChatTrainer
from .checkpoints import ResumingTrainer
from .progress import Progress
from .sampling import LengthGroupingTrainer, ResumedEpoch
from .settings import CHAT, LANGUAGE_MODELLING, Settings
from .tasks import Task

_TRAINERS = {LANGUAGE_MODELLING: ResumingTrainer, CHAT: ChatTrainer}


def optimizer_options(settings: Settings) -> tuple[str, dict[str, Any]]:
    name, own = parse_spec(settings.optimizer)
    shared: dict[str, Any] = {"fused": True} if name == "AdamW" else {"seed": settings.seed}
    if settings.weights_dtype == "float16":  # rounding to nearest would lose most updates
        shared["rounding"] = "kahan"
    return name, {"lr": settings.lr, "weight_decay": settings.weight_decay} | shared | own


def check_optimizer(settings: Settings) -> None:
    """Tries the options before any long work."""
    name, options = optimizer_options(settings)
    if name == "AdamW" and settings.step_in_backward:
        raise InputError("--step-in-backward is only for frugal_opt's optimizers. Change --optimizer.")
    if name == "AdamW" and settings.weights_dtype == "float16":
        raise InputError("AdamW's moments would round to zero in float16. Use --mixed-precision float16 with it.")
    if "step_in_backward" in options:
        raise InputError("Here step_in_backward is a flag of its own, --step-in-backward. Take it out of --optimizer.")
    if options.get("blocks"):
        options = options | {"blocks": None}  # these name parts of the real model
    with explained(f"Cannot build --optimizer {settings.optimizer}", kinds=OPTION_ERRORS):
        optimizer_classes()[name](torch.nn.Linear(64, 64, device="meta").parameters(), **options)
    if name == "AdamW" and settings.weights_dtype == "bfloat16":
        print("Note: AdamW rounds bfloat16 weights to nearest, which loses most updates at a fine-tuning rate.")


def check_ranks(settings: Settings, began_with: int | None) -> None:
    count = ranks.count()
    if began_with not in (None, count):
        raise InputError(f"Cannot resume on {count} ranks: the batches are those of {began_with}. Use as many again.")
    if settings.batch_size % (count * settings.grad_accumulation):
        raise InputError(
            f"--batch-size {settings.batch_size} counts the examples of all ranks, so it must be a multiple of "
            f"{count} ranks times --grad-accumulation {settings.grad_accumulation}."
        )
    if count > 1 and optimizer_options(settings)[1].get("freeze_inactive"):
        raise InputError("freeze_inactive cannot work with DDP. Leave it out, or run without torchrun.")


def build_trainer(task: Task, settings: Settings, staging: Path) -> Any:
    name, options = optimizer_options(settings)
    micro_batch = settings.batch_size // (ranks.count() * settings.grad_accumulation)
    arguments = transformers.TrainingArguments(
        output_dir=str(staging),
        learning_rate=options["lr"],
        weight_decay=options["weight_decay"],
        num_train_epochs=settings.epochs,
        max_steps=settings.steps or -1,
        per_device_train_batch_size=micro_batch,
        per_device_eval_batch_size=micro_batch,
        gradient_accumulation_steps=settings.grad_accumulation,
        warmup_steps=min(settings.warmup_ratio, 0.999),  # below 1 it is a share
        max_grad_norm=settings.clip,
        seed=settings.seed,
        bf16=settings.mixed_precision == "bfloat16",
        fp16=settings.scales_loss,
        use_cpu=settings.device == "cpu",
        save_strategy="steps" if settings.checkpoint_every else "no",
        save_steps=settings.checkpoint_every or 1,
        logging_steps=10,
        logging_nan_inf_filter=False,
        prediction_loss_only=task.compute_metrics is None,
        dataloader_pin_memory=settings.device != "cpu",
        disable_tqdm=not sys.stderr.isatty(),
        report_to=[],
    )
    if settings.activation_checkpointing:
        with explained(f"--model {settings.model_name}", "Add --no-activation-checkpointing.", ValueError):
            checkpoint_activations(task.model)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would replicate the model on every GPU that it sees
    trainer = _TRAINERS.get(settings.task, LengthGroupingTrainer)(
        task.model,
        arguments,
        data_collator=task.collator,
        train_dataset=task.train,
        eval_dataset=task.validation,
        processing_class=task.tokenizer,
        compute_metrics=task.compute_metrics,
        callbacks=[ResumedEpoch(), Progress()],
        optimizer_cls_and_kwargs=(torch.optim.AdamW, options) if name == "AdamW" else None,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if settings.scales_loss:  # accelerate's own scaler refuses float16 weights, and it makes none for a CPU
        trainer.accelerator.scaler, trainer.accelerator.native_amp = LossScaler(str(settings.device)), True
    if name != "AdamW":
        chosen: Any = optimizer_classes()[name]
        frugal_opt.configure_trainer(trainer, chosen, step_in_backward=settings.step_in_backward, **options)
    with explained(f"Cannot build --optimizer {settings.optimizer}", kinds=OPTION_ERRORS):
        trainer.create_optimizer()
    return trainer


class NoStepsLeft(Exception):
    """Resumed after its last step, Trainer would take one more, and a callback cannot ask it not to."""


class Watcher(transformers.TrainerCallback):
    """Notes the largest state, ends a run that diverges, and turns a signal into a checkpoint and a stop."""

    def __init__(self, stop: StopRequest) -> None:
        self.stop = stop
        self.state_bytes, self.steps, self.seconds, self._step_began = 0, 0, 0.0, 0.0
        self.diverged = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.state_bytes = frugal_opt.state_bytes(kwargs["optimizer"])
        if state.global_step >= state.max_steps:
            raise NoStepsLeft

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps, self.seconds = self.steps + 1, self.seconds + time.perf_counter() - self._step_began
        self.state_bytes = max(self.state_bytes, frugal_opt.state_bytes(kwargs["optimizer"]))
        if self.stop.is_set():
            control.should_save = control.should_training_stop = True
        # The loss is logged only every few steps, and lags the weights by one.
        if control.should_save and not all(param.detach().sum().isfinite() for param in kwargs["model"].parameters()):
            self._diverge(control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not math.isfinite(kwargs["logs"].get("loss", 0.0)):
            self._diverge(control)

    def _diverge(self, control: Any) -> None:
        self.diverged = control.should_training_stop = True
        control.should_save = False  # it would replace the last sound checkpoint
