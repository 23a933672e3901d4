"""Times optimizers on one set of parameters."""

import functools
import gc
import statistics
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, cast

import torch
from torch.optim import Optimizer

from benchmarks.step_timing import contenders
from benchmarks.step_timing.shapes import make_parameters
from frugal_opt import PartitionedOptimizer, describe

Record = dict[str, Any]

_MOST_SAMPLES = 100


class Stopwatch:
    """Wall-clock milliseconds of whole calls, with the device idle before and after each."""

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device, self.seconds = device, seconds

    def once(self, call: Callable[[], object]) -> float:
        self._wait()
        start = perf_counter()
        call()
        self._wait()
        return 1e3 * (perf_counter() - start)

    def sample(self, call: Callable[[], object], least: int = 3) -> Record:
        times: list[float] = []
        while len(times) < least or (sum(times) < 1e3 * self.seconds and len(times) < _MOST_SAMPLES):
            times.append(self.once(call))
        return summary(times)

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def summary(times: list[float]) -> Record:
    low, middle, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return {"ms": round(middle, 4), "quartiles_ms": [round(low, 4), round(high, 4)], "samples": len(times)}


def time_shapes(shapes: str, dtype: torch.dtype, names: list[str], watch: Stopwatch) -> Record:
    named = make_parameters(shapes, watch.device, dtype)
    weights, grads = [param.detach() for _, param in named], [cast(torch.Tensor, param.grad) for _, param in named]
    add = functools.partial(torch._foreach_add_, weights, grads, alpha=1e-5)  # the least that a step can read and write
    add()
    run: Record = {"shapes": shapes, "floor": watch.sample(add), "optimizers": {}}
    for name in names:
        print(f"{shapes}: {name}", file=sys.stderr, flush=True)
        try:
            run["optimizers"][name] = _time_steps(contenders.build(name, named), watch)
        except Exception as error:
            if name in contenders.OURS:
                raise
            run["optimizers"][name] = {"skipped": f"{type(error).__name__}: {error}".splitlines()[0]}
        gc.collect()  # the next optimizer needs the memory
    return run


def _time_steps(optimizers: list[Optimizer], watch: Stopwatch) -> Record:
    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()

    group = optimizers[0].param_groups[0]
    gap_key = "update_proj_gap" if "update_proj_gap" in group else "update_gap"
    gap, has_svd = group.get(gap_key), group.get("projection") == "svd"
    if gap:
        group[gap_key] = 10**9
    if has_svd:  # it takes seconds, and any basis makes the same ordinary step
        group["projection"] = "random"
    first = watch.once(step)
    step()
    ordinary = watch.sample(step)
    record = {"step": ordinary, "average_ms": ordinary["ms"]}
    if gap:
        group[gap_key] = 1
        if gap_key == "update_proj_gap":  # galore-torch keeps the gap that it began with. Its first step is a refresh
            refreshing = summary([first])
        elif has_svd:
            group["projection"] = "svd"
            refreshing = summary([watch.once(step)])
        else:
            step()
            refreshing = watch.sample(step, least=1)
        extra = max(0.0, refreshing["ms"] - ordinary["ms"])
        record |= {"refresh_step": refreshing, "gap": gap, "average_ms": round(ordinary["ms"] + extra / gap, 4)}
    if isinstance(optimizers[0], PartitionedOptimizer):
        record["backends"] = sorted({row.backend.split()[0] for row in describe(optimizers[0]).parameters} - {"-"})
    return record
