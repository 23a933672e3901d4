"""The settings that both recipes have."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from frugal_opt.interop.model_shapes import PRESETS

from .errors import InputError
from .flags import FRACTION, NOT_NEGATIVE, POSITIVE, SEED, flag, setting

_HALVES = ("bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class SharedSettings:
    """One field for each flag. None stands for a default that depends on the machine, the model or the data."""

    weight_decay: float = setting(0.0, "optimizer", "decoupled weight decay", NOT_NEGATIVE)
    text_field: str = setting("text", "data", "for plain text, the field that holds it")
    data_config: str | None = setting(None, "data", "for plain text, a hub data set's configuration (C4: en)")
    cache_dir: str | None = setting(None, "data", "for tokens (default: ~/.cache/frugal_opt/tokens)", metavar="DIR")
    batch_size: int = setting(32, "training", "examples in one optimizer step, over all passes and ranks", POSITIVE)
    warmup_ratio: float = setting(0.1, "training", "share of the steps that warm up", FRACTION)
    clip: float = setting(1.0, "training", "largest global gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    seed: int = setting(0, "training", "seed of new weights, the examples' order, dropout and the optimizer", SEED)
    eval_tokens: int = setting(32_768, "training", "tokens in a language model's validation", POSITIVE)
    weights_dtype: str = setting("float32", "memory", "of weights and gradients", choices=("float32", *_HALVES))
    mixed_precision: str = setting("no", "memory", "compute in this over float32 weights", choices=("no", *_HALVES))
    step_in_backward: bool = setting(False, "memory", "update each parameter as its gradient arrives, and free that")
    micro_steps: bool = setting(False, "memory", "step in backward in each pass of a step, as finetune always does")
    activation_checkpointing: bool = setting(False, "memory", "recompute activations in the backward pass")
    chunked_loss: bool = setting(False, "memory", "compute a language model's loss in pieces, to hold no logits")

    def __post_init__(self) -> None:
        for each in fields(self):
            value, rule = getattr(self, each.name), each.metadata["rule"]
            if isinstance(each.default, tuple):  # argparse and JSON give lists
                object.__setattr__(self, each.name, tuple(value) if isinstance(value, list | tuple) else (value,))
            if rule and (value is not None or each.default is not None) and not rule[1](value):
                raise InputError(f"{flag(each.name)} must be {rule[0]}, not {value}.")
        if (passes := vars(self)["grad_accumulation"] or 1) > (size := self.batch_size):
            problem = f"--grad-accumulation {passes} cannot exceed --batch-size {size}, which counts a whole step"
            raise InputError(f"{problem}. For passes of {size}, give --batch-size {size * passes}.")
        object.__setattr__(self, "step_in_backward", self.step_in_backward or self.micro_steps)

    def check_precision(self) -> None:
        if self.weights_dtype != "float32" and self.mixed_precision not in ("no", self.weights_dtype):
            problem = f"{self.weights_dtype} weights cannot go with --mixed-precision {self.mixed_precision}"
            raise InputError(f"{problem}. Leave one of them out.")

    @property
    def scales_loss(self) -> bool:
        return "float16" in (self.mixed_precision, self.weights_dtype)

    @property
    def cache(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "frugal_opt", "tokens")
        return Path(self.cache_dir or default).expanduser().absolute()


def with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """Make local paths absolute, so that a run resumes from any working directory. Hub names and presets stay."""
    result = dict(given)
    for name in filter(given.get, ("data", "model", "tokenizer", "chat_template", "cache_dir")):
        result[name] = os.fspath(given[name])
        if name == "model" and result[name].lower() in PRESETS:
            result[name] = result[name].lower()
        elif os.path.exists(path := os.path.expanduser(result[name])) or name == "cache_dir":
            result[name] = os.path.abspath(path)
    if files := given.get("validation"):
        listed = files if isinstance(files, list | tuple) else [files]
        result["validation"] = [os.path.abspath(os.path.expanduser(file)) for file in listed]
    return result
