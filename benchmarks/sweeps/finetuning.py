"""The fine-tuning studies. Each run is one of the recipe itself."""

import contextlib
import io
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.sweeps.runs import Record, Results
from benchmarks.sweeps.search import Study
from benchmarks.sweeps.studies import SEEDS, SMALLEST, Entry, lean
from common.run_folder import installed_versions

_COLA = {"task": "cola", "model": "distilbert/distilbert-base-uncased", "epochs": 1, "batch_size": 32}
_NOVELS = {"task": "causal-lm", "model": "distilbert/distilgpt2", "steps": 200, "batch_size": 4, "seq_len": 64}
_FULL_RATES = (5e-5, 1e-4)
_LEAN = "LeanAdamW:" + ",".join(f"{name}={value}" for name, value in lean(SMALLEST, 1.0).options.items())
# The flags and the two rates of each. Those that train fewer weights at the full rate need higher ones.
_ON_COLA: dict[str, tuple[dict[str, Any], tuple[float, float]]] = {
    "AdamW": ({"optimizer": "AdamW"}, _FULL_RATES),
    "LeanAdamW": ({"optimizer": _LEAN}, _FULL_RATES),
    "LoRA, rank 8": ({"optimizer": "AdamW", "lora_rank": 8}, (5e-4, 1e-3)),
    "AdamSNSM, rank 8": ({"optimizer": "AdamSNSM:rank=8"}, _FULL_RATES),
    "Frugal, 8 columns": ({"preset": "frugal-paper"}, (2e-4, 4e-4)),
    "GaLore, rank 8": ({"optimizer": "GaLore:rank=8,scale=4"}, _FULL_RATES),
    "BAdam": ({"optimizer": "BAdam:freeze_inactive=true"}, (1e-4, 2e-4)),
}


@dataclass(frozen=True)
class Finetuning:
    corpus: str
    flags: dict[str, Any]  # of recipes/finetune.py


def score(results: Results, run: Finetuning) -> float:
    """Matthews correlation or perplexity."""
    validation = results[run]["validation"]
    if run.corpus == "cola":
        return validation.get("matthews_correlation", 0.0)
    return validation.get("perplexity") or math.inf


def _rates(corpus: str, flags: dict[str, Any], rates: tuple[float, float]) -> list[Finetuning]:
    return [Finetuning(corpus, {"lr": lr, "seed": 0} | flags) for lr in rates]


def _seeds(run: Finetuning, **flags: Any) -> list[Finetuning]:
    return [replace(run, flags=run.flags | flags | {"seed": seed}) for seed in SEEDS]


def cola(results: Results) -> Study[dict[str, Entry]]:
    """DistilBERT on CoLA."""
    rates = {name: _rates("cola", _COLA | flags, lrs) for name, (flags, lrs) in _ON_COLA.items()}
    yield rates["AdamW"]
    best = max(rates["AdamW"], key=lambda run: score(results, run))
    seeds = {"AdamW": _seeds(best), "LeanAdamW": _seeds(best, optimizer=_LEAN)}
    yield [run for runs in (*seeds.values(), *rates.values()) for run in runs]
    return {name: Entry(runs, seeds.get(name, [])) for name, runs in rates.items()}


def language_model(results: Results) -> Study[dict[str, Entry]]:
    """DistilGPT2 on the novels. LeanAdamW has one run, at AdamW's best rate."""
    rates = _rates("novels", _NOVELS | {"eval_tokens": 8192, "optimizer": "AdamW"}, (1e-4, 2e-4))
    yield rates
    seeds = _seeds(min(rates, key=lambda run: score(results, run)))
    ours = _seeds(seeds[0], optimizer=_LEAN)[0]
    yield [*seeds, ours]
    return {"AdamW": Entry(rates, seeds), "LeanAdamW": Entry([ours], [])}


def train(run: Finetuning, data: Path) -> Record:
    from finetune import finetune

    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        summary = finetune(out, data=str(data), device="cpu", checkpoint_every=0, **run.flags)
    kept = ("status", "options", "trained_parameters", "steps", "initial_validation", "validation")
    return {key: summary[key] for key in kept} | {
        "state_bytes": summary["optimizer_state_bytes"],
        "seconds": round(time.perf_counter() - started),
        "versions": {name: version for name, version in installed_versions().items() if name != "platform"},
    }
