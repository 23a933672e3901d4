"""One fine-tuning run, through the recipe itself."""

import contextlib
import ctypes
import io
import itertools
import math
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers

from benchmarks.sweeps.runs import Record, Run
from common.precision import has_fast_products
from corpus.sources import open_source
from finetune import finetune
from finetuning import models
from finetuning.settings import Settings

_SCORED_TOKENS, _PIECE = 4096, 2**18
_OF_THE_SWEEP = ("kind", "corpus", "as_saved", "for_peak")
_M_MMAP_THRESHOLD = -3


def train(run: Run, data: Path | None) -> Record:
    """The score is the Matthews correlation on CoLA, and else the perplexity.

    The run's options may also name the recipe's settings, a count of `micro_batches`, and `nf4` for QLoRA.
    """
    flags = {name: value for name, value in run.job.items() if name not in _OF_THE_SWEEP}
    options = dict(run.options)
    flags |= {each.name: options.pop(each.name) for each in fields(Settings) if each.name in options}
    if count := options.pop("micro_batches", None):
        flags |= {"micro_steps": True, "grad_accumulation": count}
    is_quantized = options.pop("nf4", False)
    spec = f"{run.optimizer}:{','.join(f'{name}={value}' for name, value in options.items())}".rstrip(":")
    flags |= {"optimizer": spec, "lr": run.lr, "seed": run.seed, "checkpoint_every": 0, "eval_every": 0}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        with (
            _products_in(flags.get("weights_dtype", "float32")),
            _as_qlora() if is_quantized else contextlib.nullcontext(),
            _returning_freed_memory() if run.job.get("for_peak") else contextlib.nullcontext(),
        ):
            summary = finetune(out, data=str(data), device="cpu", **flags)
        score = summary["validation"].get("matthews_correlation" if run.job["corpus"] == "cola" else "perplexity")
        record = {"score": score, "state_bytes": summary["optimizer_state_bytes"]}
        if run.job.get("as_saved") and score is not None:
            model = _saved(Path(out), run.job["model"], is_quantized)
            own, other = (_perplexity(model, run, text) for text in (str(data), None))
            record |= {"score": own, "on_other_text": other}
        if run.job.get("for_peak"):
            record["peak_bytes"] = summary["peak_memory_bytes"]
    return record | {"parameters": summary["trained_parameters"]}


@contextlib.contextmanager
def _returning_freed_memory() -> Iterator[None]:
    """Left alone, glibc keeps hundreds of megabytes of freed tensors resident, and a different amount in each run."""
    set_option = ctypes.CDLL(None).mallopt
    set_option(_M_MMAP_THRESHOLD, 2**14)
    try:
        yield
    finally:
        set_option(_M_MMAP_THRESHOLD, 2**25)


def _nf4(compute: torch.dtype) -> Any:
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": compute}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)


@contextlib.contextmanager
def _as_qlora() -> Iterator[None]:
    """The recipe's LoRA over bitsandbytes' weights. Merging would round the adapter away, so it is saved alone."""

    def load(task: Any, settings: Settings, source: str) -> tuple[Any, set[str]]:
        options = {"dtype": (dtype := getattr(torch, settings.weights_dtype)), "quantization_config": _nf4(dtype)}
        return transformers.AutoModelForCausalLM.from_pretrained(source, device_map="cpu", **options), set()

    def adapt(model: Any, task: Any, settings: Settings, *_: Any) -> Any:
        sizes: dict[str, Any] = {"r": settings.lora_rank, "lora_alpha": 2 * settings.lora_rank}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes))

    def save(model: Any, task: Any, settings: Settings, run: Path) -> None:
        models.save_model(model, task, settings, run / "adapter")

    with mock.patch.multiple(models, _pretrained=load, _adapted=adapt), mock.patch("finetune.save_result", save):
        yield


def _saved(folder: Path, base: str, is_quantized: bool) -> Any:
    """In float32 arithmetic, so that only the stored weights differ."""
    if not is_quantized:
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    options = {"dtype": torch.float32, "quantization_config": _nf4(torch.float32), "device_map": "cpu"}
    return peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, **options), folder / "adapter"
    )


@torch.no_grad()
def _perplexity(model: Any, run: Run, data: str | None) -> float:
    """On a window from the middle of each held-out passage. With no `data` they are the standard library's."""
    tokenizer, length = transformers.AutoTokenizer.from_pretrained(run.job["model"]), run.job["seq_len"]
    passages = (tokenizer(each.text).input_ids for each in open_source(data, None, "text").passages("validation"))
    windows = (ids[len(ids) // 2 :][:length] for ids in passages if len(ids) >= 2 * length)
    batches = torch.tensor([*itertools.islice(windows, _SCORED_TOKENS // length)]).split(16)
    total = sum(len(batch) * model.eval()(input_ids=batch, labels=batch).loss.item() for batch in batches)
    return round(math.exp(total / sum(map(len, batches))), 3)


@contextlib.contextmanager
def _products_in(dtype: str) -> Iterator[None]:
    """Where the CPU has no kernel for that dtype, its products are summed in float32 and rounded, as one's would be."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        if not has_fast_products(dtype):
            library.impl("mm", _product, "CPU")
    try:
        yield
    finally:
        library._destroy()


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In pieces, so that the float32 copies add little to the peak."""
    out = left.new_empty(len(left), right.shape[1])
    if left.dtype == torch.float32:
        return torch.mm(left, right, out=out)
    short, long, target = (right.T, left.T, out.T) if len(left) > right.shape[1] else (left, right, out)
    short, count = short.float(), max(64, _PIECE // max(short.shape))
    for piece, place in zip(long.split(count, 1), target.split(count, 1), strict=True):
        turned = place.stride(1) != 1
        wide = short.new_empty(place.T.shape if turned else place.shape)
        place.copy_(
            torch.mm(piece.T.float(), short.T, out=wide).T if turned else torch.mm(short, piece.float(), out=wide)
        )
    return out
