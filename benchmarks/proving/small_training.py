"""One run of a small job, in the plainest loop: bare parameters, AdamW's defaults and no clipping."""

import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.proving.small_jobs import SMALL_JOBS
from benchmarks.sweeps.runs import Record
from common.optimizer_spec import optimizer_classes

_EVALUATED = 1024
_EVALUATIONS = 8  # over the last tenth of a run, since at a constant rate the loss jumps about


@dataclass(frozen=True)
class SmallRun:
    job: str
    schedule: str  # "decaying": a cosine to zero after 5% of warm-up; or "constant"
    optimizer: str
    lr: float
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0


def train(run: SmallRun) -> Record:
    """The loss is the one that is minimised, on a fixed sample of the training examples."""
    job, started = SMALL_JOBS[run.job], time.perf_counter()
    inputs, targets = job.examples()
    sample = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:_EVALUATED]
    torch.manual_seed(run.seed)
    model = job.model()
    classes: dict[str, Any] = optimizer_classes()
    optimizer = classes[run.optimizer](model.parameters(), lr=run.lr, **run.options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate_factor(run.schedule, step / job.steps))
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
    return {"loss": loss if math.isfinite(loss) else None, "seconds": round(time.perf_counter() - started)}


def _rate_factor(schedule: str, progress: float) -> float:
    if schedule == "constant":
        return 1.0
    return min(1.0, 0.01 + progress / 0.05) * (1 + math.cos(math.pi * progress)) / 2
