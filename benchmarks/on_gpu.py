"""The parts of gpu_check.py: the time and memory of training a LLaMA with random weights, on random tokens."""

import gc
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import frugal_opt
from benchmarks.common.models import random_llama, random_loss
from benchmarks.step_timing import contenders
from benchmarks.step_timing.measure import NEVER, Record, Stopwatch, time_steps
from common.flags import presets
from frugal_opt.check import half_dtype
from frugal_opt.interop.model_shapes import PRESETS, PUBLISHED
from frugal_opt.reports.estimate import estimate_peak
from frugal_opt.reports.estimate.workload import Workload

FAILURE = "Failure"
_SECONDS = 3  # to sample each figure for
_TOY: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 300}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


class Run(NamedTuple):
    device: torch.device
    is_toy: bool
    deadline: float


def preset(run: Run) -> Iterator[Record]:
    for preset, gibibytes in (("8b-16gb", 16), ("7b-24gb", 24)):
        name, workload = presets("finetune")[preset]["optimizer"], _workload(preset, run)
        estimated, _ = estimate_peak("llama-tiny" if run.is_toy else "llama-3-8b", name, {}, **workload._asdict())
        for label, cap in [(f"`{preset}`", None), (f"Capped at {gibibytes} GiB", gibibytes * 2**30)]:
            yield {"": label} | _row("llama-3-8b", name, workload, run, cap) | {"Estimate, GB": estimated / 1e9}


def steps(model: str, run: Run) -> Iterator[Record]:
    for label in ("AdamW-fused", "LeanAdamW", "LeanAdamW in backward", "Muon", "LeanMuon", "LeanMuon in backward"):
        workload = _workload("7b-24gb", run)._replace(step_in_backward=label.endswith("backward"))
        yield {"": label} | _row(model, label.split()[0], workload, run)


def _workload(preset: str, run: Run) -> Workload:
    """With that preset's rate, batch and savings, which the recipe names as `Workload` does."""
    settings = {name: value for name, value in presets("finetune")[preset].items() if name in Workload._fields}
    dtype = str(half_dtype(run.device)).removeprefix("torch.")
    return Workload(dtype, seq_len=8 if run.is_toy else 1024, device=run.device.type, **settings)


def _row(model: str, name: str, workload: Workload, run: Run, cap: int | None = None) -> Record:
    gc.collect()
    if run.device.type == "cuda":
        _empty_card(cap)
    try:
        return _measure(_TOY if run.is_toy else (PRESETS | PUBLISHED)[model], name, workload, run)
    except Exception as error:  # the other rows are still worth the card's time
        traceback.print_exc()
        return {FAILURE: "out of memory" if isinstance(error, torch.OutOfMemoryError) else repr(error)}


def _empty_card(cap: int | None) -> None:
    """With a cap, it is as a card of that size, which must also hold the context and the libraries' code."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(max(0.0, min(1.0, (cap - context) / total)) if cap else 1.0)


def _measure(sizes: dict[str, Any], name: str, workload: Workload, run: Run) -> Record:
    model = random_llama(sizes, workload)
    optimizers = contenders.build(name, [*model.named_parameters()], workload.lr)
    if workload.step_in_backward:
        frugal_opt.step_in_backward(optimizers[0], max_grad_norm=1.0)

    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()

    def pass_and_step() -> None:
        if time.monotonic() > run.deadline:
            raise TimeoutError("out of time")
        model.zero_grad()
        random_loss(model, sizes["vocab_size"], workload).backward()
        step()

    watch = Stopwatch(run.device, 0 if run.is_toy else _SECONDS)
    times = time_steps(pass_and_step, optimizers[0], watch)
    whole = times["step"]["ms"]
    row = {"Tokens a second": round(1000 * workload.batch_size * workload.seq_len / whole), "Pass and step, ms": whole}
    if "refresh_step" in times:
        row["A refresh adds, ms"] = times["refresh_step"]["ms"] - whole
    if not workload.step_in_backward:  # the last pass has left its gradients
        contenders.set_gap(optimizers[0], NEVER)
        row["Step, ms"] = watch.sample(step)["ms"]
    if run.device.type == "cuda":
        row["Peak, GB"] = torch.cuda.max_memory_allocated() / 1e9
        row["Reserved, GB"] = torch.cuda.max_memory_reserved() / 1e9
    if backends := times.get("backends"):
        row |= {"Backends": ", ".join(backends)} | ({FAILURE: "a kernel is not used"} if "torch" in backends else {})
    return row
