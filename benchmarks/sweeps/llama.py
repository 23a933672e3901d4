"""One pre-training run: the recipe's weights and loop, with none of its files."""

import functools
import math
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

import frugal_opt
from benchmarks.sweeps import contenders
from benchmarks.sweeps.runs import Job, Record, Run
from common.precision import has_fast_products
from corpus.batches import validation_batches
from corpus.sources import open_source
from corpus.token_cache import Corpus, tokenize_once
from pretraining.loop import Loop, Loss, clip_gradients, mean_loss
from pretraining.model import build_skeleton, materialise
from pretraining.optimizers import TRAINER_SAVINGS
from pretraining.settings import Settings

_FLOAT32 = Settings()
_PASSAGES, _PASSAGE_TOKENS = 128, 32
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")


def pretrain(run: Run, data: Path | None, compiled: bool) -> Record:
    """The run's options may also name the recipe's savings, and a count of `micro_batches`."""
    flags = {field.name: run.job[field.name] for field in fields(Settings) if field.name in run.job}
    flags |= {name: value for name, value in run.options.items() if name in TRAINER_SAVINGS}
    options = {name: value for name, value in run.options.items() if name not in TRAINER_SAVINGS}
    if count := options.pop("micro_batches", None):
        flags |= {"micro_steps": True, "grad_accumulation": count}
    recipe, emulated = Settings(**flags, seed=run.seed), not has_fast_products(flags["mixed_precision"])
    corpus = _corpus(data, run.job["vocab_size"], recipe.cache)
    model = build_model(run.job, run.seed, recipe.weights_dtype)
    optimizers = contenders.build(replace(run, options=options), model)
    loop = Loop(model, optimizers, recipe, torch.device("cpu"), _loss(emulated, compiled))

    loss, state_bytes, copying = math.inf, 0, []
    for step in range(1, recipe.steps + 1):
        if not _is_finite_step(loop, corpus, step):
            break
        if step % 10 == 1:  # a block method's state changes with its block
            state_bytes = max(state_bytes, sum(map(frugal_opt.state_bytes, optimizers)))
        if step * 10 % recipe.steps < 10:
            copying.append(round(loss_saved_by_copying(model, corpus), 3))
    else:
        loss = loop.validation_loss(corpus)
    return {
        "score": round(math.exp(loss), 3) if loss < 20 else None,
        "copying": copying if loss < 20 else [],
        "state_bytes": state_bytes,
        "parameters": model.num_parameters(),
        "tokens_digest": corpus.digest[:16],
        "compiled": compiled,
        "precision": "emulated bfloat16" if emulated else recipe.mixed_precision,
    }


@torch.no_grad()
def loss_saved_by_copying(model: Any, corpus: Corpus) -> float:
    """In nats a token, when a held-out passage comes a second time."""
    (windows,) = validation_batches(corpus, _PASSAGES * _PASSAGE_TOKENS, _PASSAGES, _PASSAGE_TOKENS)
    twice = windows[:, :_PASSAGE_TOKENS].repeat(1, 2)
    logits = model(input_ids=twice[:, :-1], use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.mT.float(), twice[:, 1:], reduction="none")
    return float(losses[:, : _PASSAGE_TOKENS - 1].mean() - losses[:, _PASSAGE_TOKENS:].mean())


def build_model(job: Job, seed: int, weights_dtype: str) -> Any:
    config = transformers.LlamaConfig(**{name: job[name] for name in _SIZES})
    model = build_skeleton(config.to_dict(), weights_dtype)
    materialise(model, seed, torch.device("cpu"))
    model.set_attn_implementation("eager")  # on a CPU, the fused kind has a slow backward pass in bfloat16
    return model


@functools.cache
def _corpus(data: Path | None, vocabulary: int, cache: Path) -> Corpus:
    return tokenize_once(open_source(str(data) if data else None, None, "text"), None, vocabulary, {}, cache)


def _is_finite_step(loop: Loop, corpus: Corpus, step: int) -> bool:
    try:
        return math.isfinite(loop.take_step(corpus, step)[1])
    except torch.linalg.LinAlgError:  # a peer's SVD refuses a gradient that is not finite
        if clip_gradients(loop.model, 0).isfinite():
            raise
        return False


class EmulatedAutocast(TorchFunctionMode):
    """For a CPU with no bfloat16 product: rounds a LLaMA's operands and results, and sums in float32, as one would."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.nn.functional.linear, torch.matmul):
            return func(*args, **(kwargs or {}))
        return func(*[each if each is None else each.bfloat16().float() for each in args]).bfloat16()


def _emulated_loss(model: Any, windows: torch.Tensor, settings: Settings) -> torch.Tensor:
    with EmulatedAutocast():
        return mean_loss(model, windows, _FLOAT32)


@functools.cache
def _loss(emulated: bool, compiled: bool) -> Loss:
    """It validates as it trains, which spares compiling a second graph. The model has no dropout."""
    torch._dynamo.config.cache_size_limit = 64  # a graph for each job
    loss = torch.compile(_emulated_loss if emulated else mean_loss, dynamic=False, disable=not compiled)
    return torch.enable_grad()(lambda model, windows, settings: loss(model.train(), windows, settings))
