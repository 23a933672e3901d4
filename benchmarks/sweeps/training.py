"""Makes one run of any kind. Its score is None if it diverged."""

import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common import machine
from benchmarks.sweeps import finetuning, llama
from benchmarks.sweeps.runs import Record, Run
from benchmarks.sweeps.small_jobs import SMALL_JOBS
from common.optimizer_spec import optimizer_classes

_EVALUATED = 1024
_EVALUATIONS = 8  # over the last tenth of a small job, since at a constant rate the loss jumps about


def train(run: Run, data: Path | None, compiled: bool = True) -> tuple[Run, Record]:
    """`data` holds the job's corpus. It is None for the standard library and for the small jobs."""
    torch.set_num_threads(1)
    started = time.perf_counter()
    if run.job["kind"] == "pretraining":
        outcome = llama.pretrain(run, data, compiled)
    else:
        outcome = finetuning.train(run, data) if run.job["kind"] == "finetuning" else train_small(run)
    versions = machine.describe(torch.device("cpu"))["versions"] | {"transformers": transformers.__version__}
    return run, outcome | {"seconds": round(time.perf_counter() - started), "versions": versions}


def train_small(run: Run) -> Record:
    """The plainest loop: bare parameters and no clipping. The score is the loss on a fixed sample of the examples."""
    job = SMALL_JOBS[run.job["name"]]
    inputs, targets = job.examples()
    sample = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:_EVALUATED]
    torch.manual_seed(run.seed)
    model = job.model()
    classes: dict[str, Any] = optimizer_classes()
    optimizer = classes[run.optimizer](model.parameters(), lr=run.lr, **run.options)
    decays = run.job["schedule"] == "decaying"
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _cosine(step / job.steps) if decays else 1)
    gap, losses = job.steps // (10 * _EVALUATIONS), []
    for left in reversed(range(job.steps)):
        batch = torch.randint(len(inputs), (job.batch_size,))
        job.loss(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if left % gap == 0 and left < gap * _EVALUATIONS:
            with torch.no_grad():
                losses.append(job.loss(model(inputs[sample]), targets[sample]).item())
    loss = float(f"{statistics.fmean(losses):.5g}")
    return {"score": loss if math.isfinite(loss) else None}


def _cosine(progress: float) -> float:
    """Down to zero, after 5% of warm-up."""
    return min(1.0, 0.01 + progress / 0.05) * (1 + math.cos(math.pi * progress)) / 2
