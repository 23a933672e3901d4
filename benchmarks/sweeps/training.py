"""One run: the recipe's weights and loop, with none of its files."""

import functools
import math
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import frugal_opt
from benchmarks.common import machine
from benchmarks.sweeps import contenders
from benchmarks.sweeps.bfloat16 import EmulatedAutocast
from benchmarks.sweeps.runs import Record, Run, Setting
from common.cpu_precision import has_fast_products
from corpus.sources import open_source
from corpus.token_cache import Corpus, tokenize_once
from pretraining.gradients import clip_gradients
from pretraining.loop import Loop, Loss, mean_loss
from pretraining.model import build_skeleton, materialise
from pretraining.savings import TRAINER_SAVINGS
from pretraining.settings import Settings

_FLOAT32 = Settings()


def train(run: Run, data: Path | None, compiled: bool = True) -> Record:
    """`data` is the text of `run.setting.corpus`, and None for the standard library."""
    setting = run.setting
    precision = setting.mixed_precision if has_fast_products(setting.mixed_precision) else "emulated bfloat16"
    shared = {field.name: getattr(setting, field.name) for field in fields(Settings) if hasattr(setting, field.name)}
    shared |= {name: value for name, value in run.options.items() if name in TRAINER_SAVINGS}
    options = {name: value for name, value in run.options.items() if name not in TRAINER_SAVINGS}
    if count := options.pop("micro_batches", None):
        shared |= {"micro_steps": True, "grad_accumulation": count}
    recipe = Settings(**shared, seed=run.seed)
    corpus, model = _corpus(data, setting.vocabulary, recipe.cache), _model(setting, run.seed, recipe.weights_dtype)
    optimizers = contenders.build(replace(run, options=options), model)
    loop = Loop(model, optimizers, recipe, torch.device("cpu"), _loss(precision == "emulated bfloat16", compiled))
    validated_steps = {round(setting.steps * count / run.validations) for count in range(1, run.validations + 1)}

    started, state_bytes = time.perf_counter(), 0
    curve: list[tuple[int, float | None]] = []
    for step in range(1, setting.steps + 1):
        if not _is_finite_step(loop, corpus, step):
            curve.append((step * recipe.tokens_per_step, None))
            break
        if step % 10 == 1:  # a block method's state changes with its block
            state_bytes = max(state_bytes, sum(map(frugal_opt.state_bytes, optimizers)))
        if step in validated_steps:
            loss = loop.validation_loss(corpus)
            curve.append((step * recipe.tokens_per_step, round(math.exp(loss), 3) if loss < 20 else None))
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


def _model(setting: Setting, seed: int, weights_dtype: str = "float32") -> Any:
    config = transformers.LlamaConfig(
        hidden_size=setting.width,
        intermediate_size=setting.mlp,
        num_attention_heads=setting.heads,
        num_hidden_layers=setting.layers,
        vocab_size=setting.vocabulary,
    )
    model = build_skeleton(config.to_dict(), weights_dtype)
    materialise(model, seed, torch.device("cpu"))
    model.set_attn_implementation("eager")  # on a CPU, the fused kind has a slow backward pass in bfloat16
    return model


def _is_finite_step(loop: Loop, corpus: Corpus, step: int) -> bool:
    try:
        return math.isfinite(loop.take_step(corpus, step)[1])
    except torch.linalg.LinAlgError:  # a peer's SVD refuses a gradient that is not finite
        if clip_gradients(loop.model, 0).isfinite():
            raise
        return False


def _emulated_loss(model: Any, windows: torch.Tensor, settings: Settings) -> torch.Tensor:
    with EmulatedAutocast():
        return mean_loss(model, windows, _FLOAT32)


@functools.cache
def _loss(emulated: bool, compiled: bool) -> Loss:
    """It validates as it trains, which spares compiling a second graph. The model has no dropout."""
    loss = torch.compile(_emulated_loss if emulated else mean_loss, dynamic=False, disable=not compiled)
    return torch.enable_grad()(lambda model, windows, settings: loss(model.train(), windows, settings))
