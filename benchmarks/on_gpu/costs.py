"""The time and memory of training a LLaMA with random weights, on random tokens."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

import frugal_opt
from benchmarks.common.models import random_model
from common.flags import presets
from common.language_models import checkpoint_activations
from frugal_opt.check import half_dtype, seconds_of
from frugal_opt.interop.model_shapes import PRESETS, PUBLISHED
from frugal_opt.reports.estimate import estimate_peak

from .run import Row, Run

_PASSES = 5  # that are timed, after three that compile the kernels
_TOY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 300}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


class Job(NamedTuple):
    """Its fields are named as the recipe's settings are."""

    model: str
    optimizer: str
    step_in_backward: bool = False
    activation_checkpointing: bool = True
    chunked_loss: bool = True
    batch_size: int = 2
    seq_len: int = 1024
    pack_weights: bool = False


def sizes_of(name: str, run: Run) -> dict[str, Any]:
    sizes = {key: value for key, value in (PRESETS | PUBLISHED)[name].items() if key != "model_type"}
    return sizes | _TOY if run.is_toy else sizes


def llama(name: str, dtype: torch.dtype, run: Run, is_packed: bool = False) -> Any:
    return random_model(transformers.LlamaConfig(**sizes_of(name, run), use_cache=False), dtype, run.device, is_packed)


def optimizers_for(name: str, model: Any, lr: float) -> list[Any]:
    if name == "Muon":
        matrices = {param: None for param in model.model.layers.parameters() if param.ndim == 2}
        rest = [param for param in model.parameters() if param not in matrices]
        return [torch.optim.Muon([*matrices], lr=lr), torch.optim.AdamW(rest, lr=lr, fused=True)]
    if name == "AdamW":
        return [torch.optim.AdamW(model.parameters(), lr=lr, fused=True)]
    return [getattr(frugal_opt, name)(model, lr=lr)]


def measure(job: Job, run: Run) -> Row:
    """Medians of some ordinary passes, and of as many in which the subspaces are refreshed."""
    model = llama(job.model, half_dtype(run.device), run, job.pack_weights)
    if job.activation_checkpointing:
        checkpoint_activations(model)
    if job.chunked_loss:
        frugal_opt.chunk_loss(model)
    optimizers = optimizers_for(job.optimizer, model, lr=1e-5)
    if job.step_in_backward:
        frugal_opt.step_in_backward(optimizers[0], max_grad_norm=1.0)

    shape = job.batch_size, 8 if run.is_toy else job.seq_len
    has_gap = "update_gap" in optimizers[0].defaults  # LeanMuon's one subspace, its head's, has no such option

    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def timed(passes: int, gap: int) -> tuple[float, float]:
        for group in optimizers[0].param_groups if has_gap else ():
            group["update_gap"] = gap
        times = []
        for _ in run.steps(1 if run.is_toy else passes):
            tokens = torch.randint(model.config.vocab_size, shape, device=run.device)
            passing = seconds_of(lambda: model(tokens, labels=tokens).loss.backward(), run.device)  # noqa: B023
            stepping = seconds_of(step, run.device)
            times.append((1000 * stepping, 1000 * (passing + stepping)))
        return statistics.median(time[0] for time in times), statistics.median(time[1] for time in times)

    timed(3, gap=1)
    refresh, ordinary = timed(_PASSES, gap=1) if has_gap else None, timed(_PASSES, gap=1000)
    row: Row = {"Tokens a second": round(1000 * shape[0] * shape[1] / ordinary[1])}
    row |= {} if job.step_in_backward else {"Step, ms": ordinary[0]}
    row |= {"Pass and step, ms": ordinary[1]}
    row |= {"A refresh adds, ms": refresh[1] - ordinary[1]} if refresh else {}
    if job.optimizer.startswith("Lean"):
        row |= {"Backends": ", ".join(sorted({each.backend for each in frugal_opt.describe(optimizers[0]).parameters}))}
    if run.device.type == "cuda":
        row["Peak, GB"] = torch.cuda.max_memory_allocated(run.device) / 1e9
        row["Reserved, GB"] = torch.cuda.max_memory_reserved(run.device) / 1e9
    return row


def estimate(job: Job, device: torch.device) -> float:
    workload = {name: getattr(job, name) for name in Job._fields[2:]}
    dtype = str(half_dtype(device)).removeprefix("torch.")
    return estimate_peak(job.model, job.optimizer, {}, dtype=dtype, device=device.type, **workload)[0] / 1e9


def preset(run: Run) -> Iterator[Row]:
    for preset, gibibytes in (("8b-16gb", 16), ("7b-24gb", 24)):
        settings = presets("finetune")[preset]
        job = Job("llama-3-8b", **{name: settings[name] for name in Job._fields[1:] if name in settings})
        estimated = estimate(job._replace(model="llama-tiny") if run.is_toy else job, run.device)
        for label, cap in [(f"`{preset}`", None), (f"Capped at {gibibytes} GiB", gibibytes * 2**30)]:
            with run.capped(cap):
                yield run.row(label, measure, job) | {"Estimate, GB": estimated}


def steps(model: str, run: Run) -> Iterator[Row]:
    for name in ("AdamW", "LeanAdamW", "LeanAdamW in backward", "Muon", "LeanMuon", "LeanMuon in backward"):
        yield run.row(name, measure, Job(model, name.split()[0], name.endswith("backward")))
