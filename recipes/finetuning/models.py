"""Loads the pretrained model, and adds adapters to it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import frugal_opt
from common.errors import InputError, explained
from corpus import tokenization
from frugal_opt.reports.estimate.config_checks import checked_fields

from .settings import CHAT, LANGUAGE_MODELLING, Settings


def load_tokenizer(settings: Settings) -> Any:
    # Loading even the tokenizer builds the config, however many layers it has.
    if (path := Path(settings.model_name, "config.json")).is_file():
        with explained("Cannot use --model", kinds=ValueError):
            checked_fields(str(path))
    return tokenization.load_tokenizer(settings.model_name, "--model")


def load_model(auto_class: Any, settings: Settings, **config: Any) -> Any:
    dtype = getattr(torch, settings.weights_dtype)
    # Or transformers would fetch binaries from the hub and run them, and ask the hub to convert a model's files.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "YES")
    local_code = {"use_kernels": False, "attn_implementation": None, "trust_remote_code": False}
    try:
        return auto_class.from_pretrained(settings.model_name, dtype=dtype, **local_code, **config)
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]  # the rest lists every kind of model
        raise InputError(f"Cannot load --model {settings.model_name} for --task {settings.task}: {reason}") from error


def load_language_model(settings: Settings) -> Any:
    model = load_model(transformers.AutoModelForCausalLM, settings)
    if not getattr(model.config, "is_decoder", True) and hasattr(model.config, "type_vocab_size"):
        raise InputError(f"--model {settings.model_name} is an encoder, which sees the tokens that it should predict.")
    if settings.chunked_loss:
        try:
            frugal_opt.chunk_loss(model)
        except ValueError as error:  # a preset asks for it whatever the model, and only the memory differs
            print(f"Note: {error} The run goes on with the ordinary loss, which holds all the logits.")
    return model


def in_the_models_order(names: list[str], config: Any) -> list[str]:
    """A classifier that already has these labels keeps its head, so each must keep its output."""
    outputs = {str(name).casefold(): number for number, name in (config.id2label or {}).items()}
    if outputs.keys() != {name.casefold() for name in names}:
        return names
    return sorted(names, key=lambda name: outputs[name.casefold()])


def check_length(model: Any, tokenizer: Any, longest: int, settings: Settings) -> None:
    limit = min(getattr(model.config, "max_position_embeddings", None) or longest, tokenizer.model_max_length)
    if longest > limit:
        raise InputError(f"--model {settings.model_name} takes at most {limit} tokens. Lower --seq-len to that.")


def freeze(model: Any, parts: Sequence[str]) -> None:
    """A part is whole words of a parameter's name, so layer.1 does not reach layer.10."""
    named = list(model.named_parameters(remove_duplicate=False))
    for part in parts:
        if not (found := [param for name, param in named if f".{part.strip('.')}." in f".{name}."]):
            examples = ", ".join(name for name, _ in named[:: max(1, len(named) // 4)])
            raise InputError(f"--freeze {part} is in no parameter's name. The names are like these: {examples}.")
        for param in found:
            param.requires_grad_(False)
    if not any(param.requires_grad for _, param in named):
        raise InputError("--freeze leaves nothing to train. Name fewer parts.")


def with_adapters(model: Any, settings: Settings) -> Any:
    """LoRA on every linear layer. A classifier's head is trained in full."""
    import peft

    task_type = "CAUSAL_LM" if settings.task in (LANGUAGE_MODELLING, CHAT) else "SEQ_CLS"
    rank = settings.lora_rank
    config = peft.LoraConfig(task_type=task_type, r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)
