"""Checks the settings of training, splits a step into passes that fit, and builds the Trainer."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import integrations

import frugal_opt
from common import ranks
from common.errors import InputError, explained
from common.language_models import checkpoint_activations
from common.optimizer_spec import OPTION_ERRORS, optimizer_classes, parse_spec
from common.precision import LossScaler
from frugal_opt.reports.estimate import estimate_peak
from frugal_opt.reports.render.text import format_bytes

from .settings import CHAT, LANGUAGE_MODELLING, Settings
from .task import Task
from .trainers import ChatTrainer, LengthGroupingTrainer, TextTrainer

_TOKENS_IN_A_PASS = 4096
TO_FIT = (
    "Raise --grad-accumulation for smaller passes, save memory with --preset 7b-24gb or 8b-16gb, or cut with --seq-len."
)


def optimizer_options(settings: Settings) -> tuple[str, dict[str, Any]]:
    name, own = parse_spec(settings.optimizer)
    shared: dict[str, Any] = {"fused": True} if name == "AdamW" else {"seed": settings.seed}
    return name, {"lr": settings.lr, "weight_decay": settings.weight_decay} | shared | own


def check_training(settings: Settings, began_with_ranks: int | None) -> None:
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
    if name == "AdamW" and settings.weights_dtype == "bfloat16" and not settings.lora_rank:
        print("Note: AdamW rounds bfloat16 weights to nearest, which loses most updates at a fine-tuning rate.")
    with explained("Cannot use --report-to", kinds=(ValueError, RuntimeError, ImportError)):
        for logger in integrations.get_reporting_integration_callbacks(_loggers(settings)):
            logger()

    count, passes = ranks.count(), settings.grad_accumulation or 1
    if began_with_ranks not in (None, count):
        raise InputError(f"Cannot resume on {count} ranks: the run began on {began_with_ranks}. Use as many again.")
    if settings.batch_size % (count * passes):
        parts = f"{f'{count} ranks times ' * (count > 1)}the {passes} passes of --grad-accumulation"
        raise InputError(f"--batch-size {settings.batch_size} is a whole step, so it must be a multiple of {parts}.")
    if count > 1 and options.get("freeze_inactive"):
        raise InputError("freeze_inactive cannot work with DDP. Leave it out, or run without torchrun.")


def _loggers(settings: Settings) -> list[str]:
    return [name.lower() for name in settings.report_to if name.lower() != "none"]


def build_trainer(model: Any, task: Task, settings: Settings, staging: Path) -> Any:
    name, options = optimizer_options(settings)
    passes = settings.grad_accumulation or 1
    steps = settings.steps or settings.epochs * math.ceil(len(task.train) / settings.batch_size)
    # A warm-up begins at a rate of zero, so one of under a step would only waste what may be the run's only step.
    warms_up = steps * settings.warmup_ratio >= 1 or task.is_older
    arguments = transformers.TrainingArguments(
        output_dir=str(staging),
        run_name=staging.parent.name,
        learning_rate=options["lr"],
        weight_decay=options["weight_decay"],
        num_train_epochs=settings.epochs,
        max_steps=settings.steps or -1,
        per_device_train_batch_size=settings.batch_size // (ranks.count() * passes),
        per_device_eval_batch_size=settings.batch_size // (ranks.count() * passes),
        gradient_accumulation_steps=passes,
        warmup_steps=min(settings.warmup_ratio, 0.999) * warms_up,  # below 1 it is a share
        max_grad_norm=settings.clip,
        seed=settings.seed,
        bf16=settings.mixed_precision == "bfloat16",
        fp16=settings.scales_loss,
        use_cpu=settings.device == "cpu",
        logging_nan_inf_filter=False,
        prediction_loss_only=task.compute_metrics is None,
        dataloader_pin_memory=settings.device != "cpu",
        disable_tqdm=True,
        report_to=_loggers(settings),
    )
    if settings.activation_checkpointing:
        with explained(f"--model {settings.model_name}", "Add --no-activation-checkpointing.", ValueError):
            checkpoint_activations(model)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would replicate the model on every GPU that it sees
    trainer = {LANGUAGE_MODELLING: TextTrainer, CHAT: ChatTrainer}.get(settings.task, LengthGroupingTrainer)(
        model,
        arguments,
        data_collator=task.collator,
        train_dataset=task.train,
        eval_dataset=task.validation,
        processing_class=task.tokenizer,
        compute_metrics=task.compute_metrics,
        optimizer_cls_and_kwargs=(torch.optim.AdamW, options) if name == "AdamW" else None,
    )
    trainer.model_accepts_loss_kwargs = True  # or it would divide by the passes again
    trainer.remove_callback(transformers.PrinterCallback)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, integrations.TensorBoardCallback):  # Trainer's own folder is deleted at the end
            callback.logging_dir = callback.logging_dir or str(staging.with_name("tensorboard"))
    if settings.scales_loss:  # accelerate's own scaler refuses float16 weights, and it makes none for a CPU
        # It starts low, since the examples of a step that overflows may never come again.
        scaler = LossScaler(str(settings.device), init_scale=1024, growth_interval=200)
        trainer.accelerator.scaler, trainer.accelerator.native_amp = scaler, True
    if name != "AdamW":
        frugal_opt.configure_trainer(trainer, name, step_in_backward=settings.step_in_backward, **options)
    with explained(f"Cannot build --optimizer {settings.optimizer}", kinds=OPTION_ERRORS):
        trainer.create_optimizer()
    return trainer


def with_passes(settings: Settings, task: Task, is_resumed: bool) -> Settings:
    """Fills in --grad-accumulation. With no --seq-len the data has set the length, so this stops if it cannot fit."""
    share = settings.batch_size // ranks.count()
    # Stepping in backward, several passes are another algorithm than one, which is for the user to choose.
    is_open = not (settings.grad_accumulation or settings.step_in_backward or settings.seq_len)
    choices = [n for n in range(1, share) if share % n == 0 and share // n * task.longest <= _TOKENS_IN_A_PASS]
    free = psutil.virtual_memory().available if settings.device == "cpu" else torch.cuda.mem_get_info()[0]
    for passes in [*choices, share] if is_open else [settings.grad_accumulation or 1]:
        peak, caveat = _estimate(settings, task, min(share // passes, len(task.train)), passes)
        if peak <= free:
            break
    on_ranks = f" on each of {ranks.count()} ranks" if ranks.count() > 1 else ""
    split = f"{passes} pass{'es' * (passes > 1)} of {share // passes}{on_ranks}"
    print(f"A step takes at most {settings.batch_size} examples of up to {task.longest:,} tokens, in {split}.")
    estimate = f"Estimated peak of a pass: {format_bytes(peak) if peak else 'unknown'}{caveat}"
    verdict = f"{estimate}. Free on the {'CPU' if settings.device == 'cpu' else 'card'}: {format_bytes(free)}."
    if peak > free and not (settings.seq_len or is_resumed):
        flags = f"--grad-accumulation {passes} --seq-len {task.longest}"
        raise InputError(f"{verdict} {TO_FIT} To try all the same, add {flags}, which cuts nothing.")
    print(f"{verdict} It may not fit. {TO_FIT}" if peak > free else verdict, flush=True)
    return replace(settings, grad_accumulation=passes)


def _estimate(settings: Settings, task: Task, examples: int, passes: int) -> tuple[int, str]:
    name, options = optimizer_options(settings)
    is_mixed = settings.weights_dtype == "float32" and settings.mixed_precision != "no"
    savings = ("step_in_backward", "activation_checkpointing", "chunked_loss", "lora_rank", "pack_weights", "device")
    workload = {key: getattr(settings, key) for key in savings} | {"is_classifier": not settings.generates}
    workload |= {"batch_size": examples, "grad_accumulation": passes, "seq_len": task.longest}
    name, options = ("fused AdamW", {}) if name == "AdamW" else (name, options)
    try:
        peak, left_out = estimate_peak(
            settings.model_name, name, options, dtype="mixed" if is_mixed else settings.weights_dtype, **workload
        )
    except ValueError as error:
        return 0, f" ({str(error).rstrip('.')})"
    return peak, ", without the activations" if "activations" in left_out else ""
