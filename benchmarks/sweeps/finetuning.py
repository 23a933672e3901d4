"""The fine-tuning studies. Each run is one of the recipe itself."""

import contextlib
import io
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.defaults import spelt_out
from benchmarks.sweeps.runs import Record, Results
from benchmarks.sweeps.search import Study, all_of, walk
from benchmarks.sweeps.studies import Entry
from common.run_folder import installed_versions


class Task(NamedTuple):
    corpus: str
    flags: dict[str, Any]
    first_rate: float  # where the search for AdamW's begins
    seeds: int


_TEXT = {"task": "causal-lm", "steps": 40, "batch_size": 4, "seq_len": 64, "eval_tokens": 4096}
_BERT = {"task": "cola", "model": "distilbert/distilbert-base-uncased", "epochs": 1, "batch_size": 32}
SMOLLM2 = Task("novels", _TEXT | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, 2e-4, 2)
DISTILGPT2 = Task("novels", _TEXT | {"model": "distilbert/distilgpt2"}, 2e-4, 2)
COLA = Task("cola", _BERT, 5e-5, 3)

_FULL_RATES = (5e-5, 1e-4)
# The flags and the two rates of each. Those that train fewer weights at the full rate need higher ones.
_ON_COLA: dict[str, tuple[dict[str, Any], tuple[float, float]]] = {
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


def _rates(corpus: str, flags: dict[str, Any], rates: tuple[float, ...]) -> list[Finetuning]:
    return [Finetuning(corpus, {"lr": lr, "seed": 0} | flags) for lr in rates]


def spec_of(optimizer: str, **options: Any) -> str:
    """As the recipe's --optimizer takes it."""
    given = ",".join(f"{name}={value}" for name, value in spelt_out(optimizer, **options).items())
    return f"{optimizer}:{given}" if given else optimizer


def tuning(results: Results, task: Task) -> Study[list[Finetuning]]:
    """Three of AdamW's rates, a factor of 2 apart, with the best in the middle."""

    def at(step: int) -> list[Finetuning]:
        return _rates(task.corpus, task.flags | {"optimizer": "AdamW"}, (task.first_rate * 2**step,))

    (best,) = yield from walk(at, lambda run: score(results, run) * (-1 if run.corpus == "cola" else 1), 0)
    return [run for step in (best - 1, best, best + 1) for run in at(step)]


def seeds_of(run: Finetuning, task: Task, **flags: Any) -> list[Finetuning]:
    return [replace(run, flags=run.flags | flags | {"seed": seed}) for seed in range(task.seeds)]


def _beside_adamw(results: Results, task: Task) -> Study[dict[str, Entry]]:
    """LeanAdamW has only AdamW's best rate."""
    rates = yield from tuning(results, task)
    theirs, ours = seeds_of(rates[1], task), seeds_of(rates[1], task, optimizer=spec_of("LeanAdamW"))
    yield [*theirs, *ours]
    return {"AdamW": Entry(rates, theirs), "LeanAdamW": Entry(ours[:1], ours)}


def cola(results: Results) -> Study[dict[str, Entry]]:
    """DistilBERT on CoLA."""
    found = yield from _beside_adamw(results, COLA)
    others = yield from all_of({name: _rates("cola", COLA.flags | own, lrs) for name, (own, lrs) in _ON_COLA.items()})
    return found | {name: Entry(runs, []) for name, runs in others.items()}


def language_model(results: Results) -> Study[dict[str, Entry]]:
    """DistilGPT2 on the novels."""
    return _beside_adamw(results, DISTILGPT2)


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
