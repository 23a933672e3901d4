"""The jobs, how each one's baseline is tuned, and the studies that docs/results.md shows."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.sweeps import tuning
from benchmarks.sweeps.runs import Job, Record, Results, Run
from benchmarks.sweeps.small_jobs import SMALL_JOBS
from benchmarks.sweeps.tables import Comparison, Listed, Setting, Untuned, scores_of


def llama(width: int, mlp: int, heads: int, layers: int) -> Job:
    return {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads, "num_hidden_layers": layers}


# A pre-training job holds fields of LlamaConfig and of the recipe's settings. A fine-tuning job holds that recipe's.
_SCHEDULE = {"seq_len": 64, "warmup_ratio": 0.1, "final_lr_ratio": 0.1, "clip": 1.0, "eval_tokens": 65_536}
_PRETRAINING = {"kind": "pretraining", "corpus": "novels", **_SCHEDULE}
SHORT = _PRETRAINING | llama(128, 344, 4, 3)
SHORT |= {"vocab_size": 1024, "steps": 600, "batch_size": 32, "mixed_precision": "bfloat16"}
_LONG = _PRETRAINING | llama(64, 172, 2, 2)
_LONG |= {"vocab_size": 512, "steps": 3200, "batch_size": 16, "mixed_precision": "no"}
_TEXT = {"kind": "finetuning", "corpus": "novels", "task": "causal-lm"}
_TEXT_SCHEDULE = {"steps": 200, "batch_size": 4, "seq_len": 64, "eval_tokens": 8192}
_COLA = {"kind": "finetuning", "corpus": "cola", "task": "cola", "epochs": 1, "batch_size": 32, "seq_len": 128}


def _short(start: int, lead: int, beta2: float, seeds: int, **changes: Any) -> Setting:
    return Setting(SHORT | changes, partial(tuning.two_rates, start=start, lead=lead, beta2=beta2), seeds)


def _long(label: str, **changes: Any) -> dict[str, Setting]:
    return {
        f"{text}, {label}": Setting(_LONG | changes | {"corpus": corpus}, tuning.two_rates_coarsely, 2)
        for text, corpus in (("Novels", "novels"), ("Standard library", "stdlib"))
    }


def _on_text(model: str, start: int) -> Setting:
    return Setting(_TEXT | _TEXT_SCHEDULE | {"model": model}, partial(tuning.finetuning_rate, start=start), 1)


def _a_step_below_width_256(results: Results, job: Job) -> tuning.Tuned:
    tuned = _WIDE.tune(results, _WIDE.job)
    return tuning.Tuned(*(Run(job, "AdamW", tuning.rate(tuning.step_of(run.lr) - 1), run.options) for run in tuned))


def _lean_adamw_itself(results: Results, job: Job) -> tuning.Tuned:
    return tuning.Tuned(run := Run(job, "LeanAdamW", 0.009), run)


def _beside_muon(settings: dict[str, Setting]) -> dict[str, Setting]:
    return {label: own._replace(tune=partial(tuning.muon, adamw=own.tune)) for label, own in settings.items()}


def _lean_adamw_with(*options: str) -> tuple[str, ...]:
    return tuple(f"LeanAdamW:{option}" for option in options)


_NOVELS, _WIDE = _short(2, 3, 0.999, seeds=3), _short(0, 5, 0.95, seeds=1, **llama(256, 688, 4, 3))
_SHORT_RUNS = {"Novels, short": _NOVELS, "Standard library, short": _short(3, 3, 0.95, seeds=3, corpus="stdlib")}
_LARGE_BATCH = _long("8 times the batch", steps=400, batch_size=128)
_LONG_RUNS = _long("20 tokens a parameter") | _LARGE_BATCH
_LARGER = {
    "Width 256": _WIDE,
    "Vocabulary 8,192": _short(1, 4, 0.999, seeds=1, vocab_size=8192),
    "Ten million parameters": Setting(SHORT | llama(384, 1024, 6, 5), _a_step_below_width_256, 1),
}
_ON_TEXT = {"DistilGPT2": _on_text("distilbert/distilgpt2", 1), "Pythia-70M": _on_text("EleutherAI/pythia-70m", -4)}
_ON_COLA = {"CoLA": Setting(_COLA | {"model": "distilbert/distilbert-base-uncased"}, tuning.finetuning_rate, 5)}
_SMALL = {
    f"{name}, {rate}": Setting({"kind": "small", "name": name, "schedule": rate}, partial(tuning.one_rate, seeds=3), 3)
    for name in SMALL_JOBS
    for rate in ("decaying", "constant")
}
_GUARDED = {label: _SMALL[label] for label in ("tabular, decaying", "large-feature, decaying", "autoencoder, decaying")}

_LEAN = ("LeanAdamW", "LeanMuon")
_PAPERS = ("AdamSN", "AdamSNSM", "Frugal", "Frugal:density=0.0", "GaLore")
_OTHERS = ("BAdam", "Muon", "Adafactor", "bitsandbytes", "galore-torch")
_UNGUARDED = _lean_adamw_with(
    "side=short", "nesterov=false", "column_guard=false", "subset_guard=false", "max_step=none"
)
_CHANGED = _lean_adamw_with(
    "rank=0.25", "head_momentum=true", "embedding_lr_scale=1.0", "scale=1.0", "projection=random"
)
_ABLATED = {"Novels": Setting(_LONG | {"steps": 800}, _lean_adamw_itself, 2)}

_AS_SAVED = _TEXT | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "as_saved": True, "eval_tokens": 64}
_AS_SAVED |= {"steps": 64, "batch_size": 8, "grad_accumulation": 8, "seq_len": 32}
_IN_PARTS: dict[str, Any] = {"micro_batches": 8, "chunked_loss": True}
_NARROW: dict[str, Any] = {"weights_dtype": "bfloat16"}


def _at(*rates: float, name: str = "LeanAdamW", **options: Any) -> list[Run]:
    return [Run(_AS_SAVED, name, rate, options) for rate in rates]


def _peak(results: Results, run: Run) -> str:
    briefly = replace(run, job=run.job | {"steps": 2, "as_saved": False, "for_peak": True})
    return f"{results[briefly]['peak_bytes'] / 1e6:,.0f}"


def _perplexity(results: Results, run: Run) -> str:
    return f"{results[run]['score']:.2f}"


def _copying(record: Record) -> str:
    return " ".join(f"{round(saved, 2) + 0:.2f}" for saved in record["copying"])


_FORMATS = Listed(
    {
        "AdamW, float32": _at(5e-5, 1e-4, 2e-4, name="AdamW"),
        "`LeanAdamW`, float32": _at(1e-4, 2e-4, 4e-4, **_IN_PARTS),
        "`LeanAdamW`, bfloat16": _at(2e-4, **_IN_PARTS, **_NARROW),
        "`LeanAdamW`, packed": _at(2e-4, **_IN_PARTS, **_NARROW, pack_weights=True),
        "`LeanAdamW`, no correction": _at(2e-4, **_IN_PARTS, **_NARROW, rounding="stochastic"),
        "LoRA, bfloat16": _at(4e-4, 8e-4, 1.6e-3, 3.2e-3, name="AdamW", **_NARROW, lora_rank=16),
        "QLoRA": _at(8e-4, 1.6e-3, 3.2e-3, name="AdamW", **_NARROW, lora_rank=16, nf4=True),
    },
    {
        "Held-out perplexity": _perplexity,
        "On other text": lambda results, run: f"{results[run]['on_other_text']:.2f}",
        "Peak, MB": _peak,
    },
)
_GCIDE = _LONG | llama(96, 256, 3, 2) | {"vocab_size": 1024, "steps": 4000, "batch_size": 32, "corpus": "dictionary"}
_WORDNET = _GCIDE | {"corpus": "wordnet", "num_attention_heads": 4}


def _on_repeating_text(job: Job, best: int) -> Listed:
    """All take this step of the ladder, and AdamW its neighbours too, with three times that for embedding and head."""

    def at(name: str, step: int, **options: float) -> Run:
        return Run(job, name, tuning.rate(step), tuning.LONG_RUN_OPTIONS | options)

    def worst_seed(results: Results, run: Run) -> Record:
        found = scores_of(results, run, 3).losses
        return results[replace(run, seed=found.index(max(found)))]

    return Listed(
        {"AdamW": [at("AdamW", step, ends_lr=tuning.rate(step + 2)) for step in (best - 1, best, best + 1)]}
        | {f"`{name}`": [at(name, best)] for name in _LEAN},
        {
            "Perplexity": lambda results, run: scores_of(results, run, 3).spread(),
            "Copying at each tenth of the worst seed": lambda results, run: _copying(worst_seed(results, run)),
        },
    )


_AT_SIZE = _GCIDE | llama(192, 576, 3, 3) | {"vocab_size": 4096, "steps": 14_700}
_THREE_MILLION = Listed(
    {
        "AdamW": [Run(_AT_SIZE, "AdamW", 0.0052, tuning.LONG_RUN_OPTIONS | {"ends_lr": 0.027})],
        "`LeanAdamW`": [Run(_AT_SIZE, "LeanAdamW", 0.0052, tuning.LONG_RUN_OPTIONS)],
    },
    {
        "Perplexity": _perplexity,
        "Copying at each tenth": lambda results, run: _copying(results[run]),
    },
)

Study = Comparison | Untuned | Listed
COMPARISON = Comparison(_NOVELS, (*_LEAN, *_PAPERS, *_OTHERS))
STUDIES: dict[str, Study] = {
    "comparison": COMPARISON,
    "short": Untuned(_SHORT_RUNS, _LEAN),
    "long": Untuned(_LONG_RUNS, _LEAN),
    "gcide": _on_repeating_text(_GCIDE, best=4),
    "wordnet": _on_repeating_text(_WORDNET, best=3),
    "three-million": _THREE_MILLION,
    "larger": Untuned(_LARGER, ("LeanAdamW",)),
    "beside-muon": Untuned(_beside_muon(_LONG_RUNS), ("LeanMuon",), aim=0.98),
    "micro-batches": Untuned(_LARGE_BATCH, ("LeanAdamW:micro_batches=8",)),
    "finetuning": Untuned(_ON_TEXT, _LEAN, aim=1.005),
    "finetuning-micro-batches": Untuned({"DistilGPT2": _ON_TEXT["DistilGPT2"]}, ("LeanAdamW:micro_batches=4",), 1.005),
    "cola": Untuned(_ON_COLA, ("LeanAdamW",), aim=0.97),  # the standard error of AdamW's mean is 3%
    "formats": _FORMATS,
    "small-jobs": Untuned(_SMALL, _LEAN, aim=1.1),
    "safeguards": Untuned(_GUARDED, ("LeanAdamW", *_UNGUARDED), aim=1.1),
    "ablations": Untuned(_ABLATED, _CHANGED, aim=math.inf),
}
