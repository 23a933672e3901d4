"""Times ordinary steps and refreshes apart."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from benchmarks.step_timing.contenders import set_gap
from frugal_opt import PartitionedOptimizer, describe
from frugal_opt.check import seconds_of

Record = dict[str, Any]

NEVER = 10**9
_MOST_SAMPLES = 100


class Stopwatch(NamedTuple):
    device: torch.device
    seconds: float  # to sample a figure for

    def sample(self, call: Callable[[], object], least: int = 3, most: int = _MOST_SAMPLES) -> Record:
        times: list[float] = []
        while len(times) < least or (sum(times) < 1e3 * self.seconds and len(times) < most):
            times.append(1e3 * seconds_of(call, self.device))
        low, middle, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
        return {"ms": round(middle, 4), "quartiles_ms": [round(low, 4), round(high, 4)], "samples": len(times)}


def time_steps(step: Callable[[], object], optimizer: Optimizer, watch: Stopwatch) -> Record:
    """`step` is any call that steps the optimizer once."""
    gap, group = set_gap(optimizer, NEVER), optimizer.param_groups[-1]
    if has_svd := group.get("projection") == "svd":  # it takes seconds, and any basis makes the same ordinary step
        group["projection"] = "random"
    first = watch.sample(step, 1, 1)
    step()
    ordinary = watch.sample(step)
    record = {"step": ordinary, "average_ms": ordinary["ms"]}
    if gap:
        set_gap(optimizer, 1)
        if "update_proj_gap" in group:  # galore-torch keeps the gap that it began with. Its first step is a refresh
            refreshing = first
        elif has_svd:
            group["projection"] = "svd"
            refreshing = watch.sample(step, 1, 1)
        else:
            step()
            refreshing = watch.sample(step, least=1)
        extra = max(0.0, refreshing["ms"] - ordinary["ms"])
        record |= {"refresh_step": refreshing, "gap": gap, "average_ms": round(ordinary["ms"] + extra / gap, 4)}
    if isinstance(optimizer, PartitionedOptimizer):
        record["backends"] = sorted({row.backend.split()[0] for row in describe(optimizer).parameters} - {"-"})
    return record
