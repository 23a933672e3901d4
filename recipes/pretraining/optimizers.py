"""Builds each optimizer with its memory savings. What cannot apply is said, and what cannot work is refused."""

import math
from dataclasses import replace
from typing import Any

import torch

from common.errors import InputError, explained
from common.flags import flag
from common.optimizer_spec import OPTION_ERRORS, optimizer_classes, parse_spec
from frugal_opt.backward.backward_pass import refuse_micro_steps
from frugal_opt.optimizer import param_table_of

from .settings import Settings

CLASS_SAVINGS = ("rounding", "state_dtype", "freeze_inactive", "master_weights")  # arguments of the optimizer's class
# The trainer carries these out. They too may follow one optimizer's name.
TRAINER_SAVINGS = ("weights_dtype", "micro_steps", "step_in_backward", "backward_clip", "chunked_loss")
_SAVINGS = (*TRAINER_SAVINGS, *CLASS_SAVINGS)
_BADAM_SAVINGS = ("freeze_inactive", "master_weights")
_DEFAULTS = Settings()


def applies(saving: str, value: Any, optimizer: str) -> bool:
    if value == getattr(_DEFAULTS, saving) or saving == "chunked_loss":
        return True
    if saving in _BADAM_SAVINGS:
        return optimizer == "BAdam"
    # torch's AdamW keeps its moments in the weights' dtype, and in float16 they and eps round to zero.
    return optimizer != "AdamW" or (saving, value) == ("weights_dtype", "bfloat16")


def settings_of(spec: str, settings: Settings) -> Settings:
    """The settings of one optimizer's run: with its own savings, and without the flags that cannot apply to it."""
    name, own = parse_spec(spec)[0], settings.given_options(spec)
    savings = {saving: getattr(_DEFAULTS, saving) for saving in _left_out(spec, settings)}
    for saving in own.keys() & set(_SAVINGS):
        if not applies(saving, own[saving], name):
            raise InputError(f"{saving}={own[saving]} cannot apply to {name}. Put it after another optimizer's name.")
        savings[saving] = own[saving]
    if own.get("step_in_backward") is False:  # or --micro-steps would turn it on again
        savings.setdefault("micro_steps", False)
    return replace(settings, **savings)


def check_savings(settings: Settings) -> None:
    for saving in _SAVINGS:
        if all(saving in _left_out(spec, settings) for spec in settings.optimizer):
            takers = "BAdam" if saving in _BADAM_SAVINGS else "frugal_opt's optimizers"
            raise InputError(f"{_shown(saving, settings)} is only for {takers}. Leave it out, or change --optimizer.")
    runs = [settings_of(spec, settings) for spec in settings.optimizer]
    for own in runs:
        own.check_precision()
    clipped = [own for own in runs if own.backward_clip != _DEFAULTS.backward_clip]
    if clipped and not (settings.clip and any(own.step_in_backward for own in clipped)):
        raise InputError("--backward-clip needs --step-in-backward, and a --clip above 0.")


def savings_notes(spec: str, settings: Settings) -> list[str]:
    """What this optimizer does not get of what was asked for."""
    own, notes = settings_of(spec, settings), []
    if left_out := _left_out(spec, settings):
        notes.append(f"runs without {', '.join(_shown(saving, settings) for saving in left_out)}: not for this class")
    if parse_spec(spec)[0] == "AdamW" and own.weights_dtype == "bfloat16":
        notes.append("rounds its bfloat16 weights and state to nearest, which loses small updates")
    if own.weights_dtype == "float32" and own.master_weights:
        notes.append("has float32 weights, so master weights change nothing")
    if own.weights_dtype == "float32" and own.rounding == "kahan":
        notes.append("has float32 weights, so Kahan compensation changes nothing")
    if own.step_in_backward and own.grad_accumulation > 1 and not own.micro_steps:
        notes.append("holds all gradients between passes, so stepping in backward saves little: see --micro-steps")
    return notes


def _left_out(spec: str, settings: Settings) -> list[str]:
    return [saving for saving in _SAVINGS if not applies(saving, getattr(settings, saving), parse_spec(spec)[0])]


def _shown(saving: str, settings: Settings) -> str:
    value = getattr(settings, saving)
    return flag(saving) if value is True else f"{flag(saving)} {value}"


def resolve_options(spec: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    """The class's name and all its arguments. Its own options win over --option, and that over --lr and the like."""
    name, own = parse_spec(spec)[0], settings_of(spec, settings)
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if name != "AdamW":
        options |= {"seed": settings.seed, "backend": settings.backend}
    options |= {key: getattr(own, key) for key in CLASS_SAVINGS if getattr(own, key) != getattr(_DEFAULTS, key)}
    options |= {key: value for key, value in settings.given_options(spec).items() if key not in TRAINER_SAVINGS}
    return name, options


def build_optimizer(spec: str, settings: Settings, model: torch.nn.Module) -> torch.optim.Optimizer:
    name, options = resolve_options(spec, settings)
    cls: Any = _adamw if name == "AdamW" else optimizer_classes()[name]
    is_shared = settings.option and len(settings.optimizer) > 1
    hint = "--option goes to every optimizer; write NAME:KEY=VALUE for one of them." if is_shared else ""
    given = ", ".join(f"{key}={value!r}" for key, value in options.items())
    with explained(f"Cannot build {name}({given})", hint, OPTION_ERRORS):
        optimizer = cls(model, **options)
        if settings_of(spec, settings).micro_steps and settings.grad_accumulation > 1:
            refuse_micro_steps(param_table_of(optimizer, "--micro-steps").entries)
        return optimizer


def _adamw(model: Any, lr: float, embedding_lr_scale: float = 1.0, **options: Any) -> torch.optim.AdamW:
    """torch's AdamW with LeanAdamW's second rate, so that the baseline can be tuned as hard."""
    if type(embedding_lr_scale) not in (int, float) or not 0 <= embedding_lr_scale < math.inf:
        raise ValueError("embedding_lr_scale must be a number, 0 or more")
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    body = [(name, param) for name, param in model.named_parameters() if param not in ends]
    embeddings = [(name, param) for name, param in model.named_parameters() if param in ends]
    groups: list[dict[str, Any]] = [{"params": body}, {"params": embeddings, "lr": lr * embedding_lr_scale}]
    return torch.optim.AdamW(groups, lr, **options)
