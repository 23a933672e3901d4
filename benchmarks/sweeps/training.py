"""One run: the recipe's weights, batches, schedule and clipping, with none of its files."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
import transformers
from pretraining.batches import training_batch, validation_batches
from pretraining.cpu_precision import has_fast_products
from pretraining.gradients import clip_gradients
from pretraining.model import build_skeleton, materialise
from pretraining.optimizers import lr_factor
from pretraining.settings import Settings
from pretraining.sources import open_source
from pretraining.token_cache import Corpus, tokenize_once

from benchmarks.common import machine
from benchmarks.sweeps import contenders
from benchmarks.sweeps.bfloat16 import EmulatedAutocast
from benchmarks.sweeps.runs import Record, Run, Setting

Loss = Callable[[Any, torch.Tensor, str], torch.Tensor]


def train(run: Run, data: Path | None, compiled: bool = True) -> Record:
    """`data` is the text of `run.setting.corpus`, and None for the standard library."""
    setting = run.setting
    shared = {field.name for field in fields(Settings)}
    recipe = Settings(**{name: value for name, value in asdict(setting).items() if name in shared})
    corpus = _corpus(data, setting.vocabulary, recipe.cache)
    model = _model(setting, run.seed)
    optimizers = contenders.build(run, model)
    groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    mean_loss = _compiled_loss() if compiled else _mean_loss
    precision = setting.mixed_precision if has_fast_products(setting.mixed_precision) else "emulated bfloat16"
    validated_steps = {round(setting.steps * count / run.validations) for count in range(1, run.validations + 1)}

    started, state_bytes = time.perf_counter(), 0
    curve: list[tuple[int, float | None]] = []
    for step in range(1, setting.steps + 1):
        for group, peak_rate in groups:
            group["lr"] = peak_rate * lr_factor(step, recipe)
        batch = training_batch(corpus, run.seed, step - 1, setting.batch_size, setting.seq_len)
        mean_loss(model, batch, precision).backward()
        if not math.isfinite(clip_gradients(model, setting.clip)):
            curve.append((step * recipe.tokens_per_step, None))
            break
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if step % 10 == 1:  # a block method's state changes with its block
            state_bytes = max(state_bytes, contenders.state_bytes(optimizers))
        if step in validated_steps:
            curve.append((step * recipe.tokens_per_step, _perplexity(model, corpus, setting, mean_loss, precision)))
    return {
        "perplexity": curve[-1][1],
        "curve": curve,
        "state_bytes": state_bytes,
        "parameters": model.num_parameters(),
        "tokens_digest": corpus.digest[:16],
        "compiled": compiled,
        "precision": precision,
        "seconds": round(time.perf_counter() - started),
        "versions": machine.describe(torch.device("cpu"))["versions"] | {"transformers": transformers.__version__},
    }


@functools.cache
def _corpus(data: Path | None, vocabulary: int, cache: Path) -> Corpus:
    return tokenize_once(open_source(str(data) if data else None, None, "text"), None, vocabulary, {}, cache)


def _model(setting: Setting, seed: int) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=setting.width,
        intermediate_size=setting.mlp,
        num_attention_heads=setting.heads,
        num_hidden_layers=setting.layers,
        vocab_size=setting.vocabulary,
    )
    model = build_skeleton(config.to_dict())
    materialise(model, seed, torch.device("cpu"))
    model.set_attn_implementation("eager")  # on a CPU, the fused kind has a slow backward pass in bfloat16
    return model


def _mean_loss(model: Any, windows: torch.Tensor, precision: str) -> torch.Tensor:
    autocast = torch.autocast("cpu", dtype=torch.bfloat16, enabled=precision == "bfloat16")
    with EmulatedAutocast() if precision == "emulated bfloat16" else autocast:
        logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


@functools.cache
def _compiled_loss() -> Loss:
    return torch.compile(_mean_loss, dynamic=False)


def _perplexity(model: Any, corpus: Corpus, setting: Setting, mean_loss: Loss, precision: str) -> float | None:
    """Gradients stay on, which spares compiling a second graph."""
    batches = list(validation_batches(corpus, setting.eval_tokens, setting.batch_size, setting.seq_len))
    total = sum(mean_loss(model, batch, precision).item() * len(batch) for batch in batches)
    loss = total / sum(map(len, batches))
    return round(math.exp(loss), 3) if loss < 20 else None
