"""Puts one of our optimizers into a `transformers.Trainer`."""

import functools
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from torch import nn

from frugal_opt.foreign import patches
from frugal_opt.interop.conversion import convert
from frugal_opt.interop.sharded_checkpoint import prepare_load
from frugal_opt.optimizer import PartitionedOptimizer, intake
from frugal_opt.presets.lean import LeanAdamW
from frugal_opt.specs import Group
from frugal_opt.stepping import turns


def configure_trainer(
    trainer: Any,
    optimizer_class: type[PartitionedOptimizer] = LeanAdamW,
    *,
    step_in_backward: bool = False,
    clip: str = "global",
    **options: Any,
) -> None:
    """Makes a `transformers.Trainer` train with `optimizer_class`. Call it before `trainer.train()`.

    `learning_rate`, `weight_decay` and `adam_*` come from the `TrainingArguments`, unless `options` name them. With
    `step_in_backward`, `max_grad_norm` is applied as `clip` says (see `frugal_opt.step_in_backward`), and the true norm
    is logged. `gradient_accumulation_steps` then becomes its `micro_batches`. Resuming from a checkpoint that AdamW
    wrote converts it, with a warning.
    """
    from transformers import Trainer

    from frugal_opt.interop.trainer_callback import StepInBackward

    if not isinstance(trainer, Trainer):
        raise TypeError(f"configure_trainer needs a transformers.Trainer, but got {type(trainer).__name__}.")
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, PartitionedOptimizer)):
        raise TypeError(f"Expected one of frugal_opt's optimizer classes, such as LeanAdamW, not {optimizer_class!r}.")
    if trainer.optimizer is not None:
        raise ValueError(
            "This Trainer already has an optimizer. Call configure_trainer before train(), on a Trainer that was "
            "built without `optimizers`."
        )
    if clip != "global" and not step_in_backward:
        raise ValueError(f"clip={clip!r} needs step_in_backward=True. Without it, Trainer clips by the global norm.")
    callback = StepInBackward(trainer, clip) if step_in_backward else None

    def build(model: nn.Module) -> PartitionedOptimizer:
        chosen = _options_from(trainer.args, optimizer_class) | options
        optimizer = optimizer_class(_groups(model, set(trainer.get_decay_parameter_names(model))), **chosen)
        optimizer.register_load_state_dict_pre_hook(_convert_foreign)
        if callback:
            callback.prepare(optimizer)
        return optimizer

    # Trainer takes anything but an optimizer class for a factory, and calls `factory()(model)`.
    cast(Any, trainer).optimizer_cls_and_kwargs = (lambda: build, {})
    patches.wrap("trainer_load", functools.partial(_prepare_and_load, trainer), trainer)
    trainer.pop_callback(StepInBackward)
    if callback:
        trainer.add_callback(callback)
        patches.wrap("trainer_train", callback.train_and_stop, trainer)


def _prepare_and_load(trainer: Any, load: Callable[[str | None], None], checkpoint: str | None) -> None:
    """Under FSDP2 Trainer loads a sharded checkpoint itself, which leaves its user no place for `prepare_load`."""
    if checkpoint is not None and (folder := Path(checkpoint, "optimizer_0")).is_dir():
        prepare_load(trainer.optimizer, folder)
    load(checkpoint)


def _options_from(args: Any, optimizer_class: type) -> dict[str, Any]:
    given = {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "betas": (args.adam_beta1, args.adam_beta2),
        "momentum": args.adam_beta1,
        "alpha": args.adam_beta2,
        "eps": args.adam_epsilon,
    }
    preset = next(cls for cls in optimizer_class.__mro__ if cls.__module__.startswith("frugal_opt."))
    return {name: value for name, value in given.items() if name in inspect.signature(preset).parameters}


def _groups(model: nn.Module, decayed: set[str]) -> list[Group]:
    """The two groups that Trainer would make, with the names and roles that the whole module shows."""
    whole = intake.group_of(model)
    groups: list[Group] = [{"params": [], "param_roles": []}, {"params": [], "param_roles": [], "weight_decay": 0.0}]
    for (name, param), role in zip(whole["params"], whole["param_roles"], strict=True):
        if param.requires_grad or turns.is_marked(param):
            group = groups[0] if name in decayed else groups[1]
            group["params"].append((name, param))
            group["param_roles"].append(role)
    return groups


def _convert_foreign(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """Trainer loads the checkpoint itself, which leaves its user no place to call `convert`."""
    if all("format_version" in group for group in state_dict.get("param_groups", ())):
        return None
    convert(state_dict, optimizer)
    warnings.warn(f"The checkpoint's AdamW state was converted for {type(optimizer).__name__}.", stacklevel=2)
    return optimizer.state_dict()
