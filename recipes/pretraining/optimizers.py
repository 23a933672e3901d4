"""Builds the optimizer."""

import math
from typing import Any

import torch

from common.errors import explained
from common.optimizer_spec import OPTION_ERRORS, optimizer_classes, parse_spec
from frugal_opt.backward.backward_pass import refuse_micro_steps
from frugal_opt.optimizer import roster_of

from .savings import CLASS_SAVINGS, TRAINER_SAVINGS, settings_of
from .settings import Settings


def resolve_options(spec: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    """The class's name and all its arguments. Its own options win over --option, and that over --lr and the like."""
    name, own, defaults = parse_spec(spec)[0], settings_of(spec, settings), Settings()
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if name != "AdamW":
        options |= {"seed": settings.seed, "backend": settings.backend}
    options |= {key: getattr(own, key) for key in CLASS_SAVINGS if getattr(own, key) != getattr(defaults, key)}
    return name, options | {
        key: value for key, value in settings.given_options(spec).items() if key not in TRAINER_SAVINGS
    }


def build_optimizer(spec: str, settings: Settings, model: torch.nn.Module) -> torch.optim.Optimizer:
    name, options = resolve_options(spec, settings)
    cls: Any = _adamw if name == "AdamW" else optimizer_classes()[name]
    is_shared = settings.option and len(settings.optimizer) > 1
    hint = "--option goes to every optimizer; write NAME:KEY=VALUE for one of them." if is_shared else ""
    given = ", ".join(f"{key}={value!r}" for key, value in options.items())
    with explained(f"Cannot build {name}({given})", hint, OPTION_ERRORS):
        optimizer = cls(model, **options)
        if settings_of(spec, settings).micro_steps and settings.grad_accumulation > 1:
            refuse_micro_steps(roster_of(optimizer, "--micro-steps").records)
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
