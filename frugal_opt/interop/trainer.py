"""Puts one of our optimizers into a `transformers.Trainer`."""

import warnings
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from frugal_opt.backward.backward_pass import refuse_micro_steps
from frugal_opt.interop import by_name
from frugal_opt.interop.conversion import convert
from frugal_opt.interop.packed_models import is_packed
from frugal_opt.optimizer import PartitionedOptimizer, intake, param_table_of
from frugal_opt.presets.lean import LeanAdamW
from frugal_opt.specs import Group
from frugal_opt.stepping import freezing


def configure_trainer(
    trainer: Any,
    optimizer_class: type[PartitionedOptimizer] | str = LeanAdamW,
    *,
    step_in_backward: bool | None = None,
    clip: str | None = None,
    **options: Any,
) -> None:
    """Makes a `transformers.Trainer` train with one of frugal_opt's optimizers. Call it before `train()`.

    `learning_rate`, `weight_decay` and `adam_*` come from the `TrainingArguments`. Their `optim_args`, such as
    "rank=8,step_in_backward=true", and the keywords given here win over those. An option that has two values, one in
    each, raises an error. Resuming from a checkpoint that AdamW wrote converts it, with a warning. See
    docs/frameworks.md#trainer.

    Args:
        trainer: A Trainer, or a subclass such as TRL's, that was built without `optimizers`.
        optimizer_class: The class, or its name.
        step_in_backward: `True` steps during the backward pass, and logs the true gradient norm.
            `gradient_accumulation_steps` then becomes `micro_batches`. It takes no dict. It is off by default.
        clip: How `max_grad_norm` is applied with `step_in_backward`: `"global"`, the default, or `"tensor"`.
        **options: Keywords for the optimizer.
    """
    from transformers import Trainer

    from frugal_opt.interop.trainer_callback import Configured, Factory, StepInBackward

    if not isinstance(trainer, Trainer):
        raise TypeError(f"configure_trainer needs a transformers.Trainer, but got {type(trainer).__name__}.")
    cls = by_name.class_named(optimizer_class) if isinstance(optimizer_class, str) else optimizer_class
    if not (isinstance(cls, type) and issubclass(cls, PartitionedOptimizer)):
        raise TypeError(f"Expected one of frugal_opt's optimizer classes, such as LeanAdamW, not {cls!r}.")
    if trainer.optimizer is not None:
        raise ValueError(
            "This Trainer already has an optimizer. Call configure_trainer before train(), on a Trainer that was "
            "built without `optimizers`."
        )
    if isinstance(step_in_backward, Mapping):
        raise ValueError(
            "Here step_in_backward must be True or False. Set max_grad_norm and gradient_accumulation_steps in the "
            "TrainingArguments, and pass clip to configure_trainer."
        )
    if trainer.args.n_gpu > 1 and is_packed(trainer.model):
        raise ValueError(
            "On several cards Trainer would use DataParallel, which copies every packed weight in 16 bits. Start it "
            "with torchrun for DDP, or show it one card with CUDA_VISIBLE_DEVICES=0."
        )
    written = by_name.read_optim_args(trainer.args.optim_args, cls)
    given = {"step_in_backward": step_in_backward, "clip": clip}
    options = by_name.joined(written, options | {name: value for name, value in given.items() if value is not None})
    step_in_backward, clip = options.pop("step_in_backward", False), options.pop("clip", "global")
    if clip != "global" and not step_in_backward:
        raise ValueError(f"clip={clip!r} needs step_in_backward=True. Without it, Trainer clips by the global norm.")
    callback = StepInBackward(trainer, clip) if step_in_backward else None

    def build(model: nn.Module) -> PartitionedOptimizer:
        chosen = _options_from(trainer.args, cls) | options
        optimizer = cls(_groups(model, set(trainer.get_decay_parameter_names(model))), **chosen)
        param_table_of(optimizer, "configure_trainer").learn_from(model)
        optimizer.register_load_state_dict_pre_hook(_convert_foreign)
        if callback and trainer.args.gradient_accumulation_steps > 1:
            refuse_micro_steps(param_table_of(optimizer, "configure_trainer").entries)
        return optimizer

    cast(Any, trainer).optimizer_cls_and_kwargs = (Factory(cls.__name__, build, callback), {})
    Configured.mix_into(trainer)
    trainer.pop_callback(StepInBackward)
    if callback:
        trainer.add_callback(callback)


def optimizer_of(trainer: Any) -> Any:
    """The one that it has, or else one like the one that it would build. The Trainer is left as it was."""
    if trainer.optimizer is not None:
        return trainer.optimizer
    try:
        optimizer = trainer.create_optimizer()
    finally:
        trainer.optimizer = None
    if isinstance(optimizer, PartitionedOptimizer):
        freezing.thaw(optimizer.param_groups)
        if optimizer.backward_handle:
            optimizer.backward_handle.remove()
    return optimizer


def _options_from(args: Any, optimizer_class: type) -> dict[str, Any]:
    given = {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "betas": (args.adam_beta1, args.adam_beta2),
        "momentum": args.adam_beta1,
        "alpha": args.adam_beta2,
        "eps": args.adam_epsilon,
    }
    return {name: value for name, value in given.items() if name in by_name.preset_keywords(optimizer_class)}


def _groups(model: nn.Module, decayed: set[str]) -> list[Group]:
    """The two groups that Trainer would make, with the names and roles that the whole module shows."""
    whole = intake.group_of(model)
    groups: list[Group] = [{"params": [], "param_roles": []}, {"params": [], "param_roles": [], "weight_decay": 0.0}]
    for (name, param), role in zip(whole["params"], whole["param_roles"], strict=True):
        if param.requires_grad or freezing.is_marked(param):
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
