"""Times optimizers on one set of parameters."""

import functools
import gc
import importlib.util
import statistics
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, cast

import torch
from torch.optim import Optimizer

from benchmarks.step_timing.contenders import CONTENDERS, Contender
from benchmarks.step_timing.shapes import NamedParameters, make_parameters
from frugal_opt import PartitionedOptimizer, describe

Record = dict[str, Any]

_MOST_SAMPLES = 100
_CYCLES_PER_MS = 4e6  # more than any GPU has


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
        return summary(times) | (self._apart(call, statistics.median(times)) if self.device.type == "cuda" else {})

    def _apart(self, call: Callable[[], object], ms: float) -> Record:
        """The host's and the GPU's share of a call that takes `ms`. A busy GPU lets the host run ahead of it."""
        host, device = [], []
        for _ in range(7):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(int(ms * _CYCLES_PER_MS))
            start.record()
            began = perf_counter()
            call()
            host.append(1e3 * (perf_counter() - began))
            end.record()
            self._wait()
            device.append(start.elapsed_time(end))
        return {"host_ms": summary(host)["ms"], "device_ms": summary(device)["ms"]}

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def summary(times: list[float]) -> Record:
    low, middle, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return {"ms": round(middle, 4), "quartiles_ms": [round(low, 4), round(high, 4)], "samples": len(times)}


def time_shapes(shapes: str, dtype: torch.dtype, names: list[str], watch: Stopwatch, svd: bool) -> Record:
    named = make_parameters(shapes, watch.device, dtype)
    weights, grads = [param.detach() for _, param in named], [cast(torch.Tensor, param.grad) for _, param in named]
    add = functools.partial(torch._foreach_add_, weights, grads, alpha=1e-5)  # the least that a step can read and write
    add()
    run: Record = {"shapes": shapes, "floor": watch.sample(add), "optimizers": {}}
    for name in names:
        print(f"{shapes}: {name}", file=sys.stderr, flush=True)
        run["optimizers"][name] = time_contender(CONTENDERS[name], named, watch, svd)
    return run


def time_contender(contender: Contender, named: NamedParameters, watch: Stopwatch, svd: bool = True) -> Record:
    """The timings, or `skipped` with the reason. Only a peer is ever skipped: a fault of ours is raised."""
    if importlib.util.find_spec(contender.package) is None:
        return {"skipped": "not installed"}
    if contender.gpu_only and watch.device.type != "cuda":
        return {"skipped": "needs a GPU"}
    try:
        return _time_steps(contender, contender.build(named), watch, svd)
    except Exception as error:
        if contender.package == "frugal_opt":
            raise
        return {"skipped": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"}
    finally:
        gc.collect()  # the next optimizer needs the memory


def _time_steps(contender: Contender, optimizers: list[Optimizer], watch: Stopwatch, svd: bool) -> Record:
    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()

    option = contender.gap_option
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if option in group]
    gap = groups[0][option] if option else None

    def set_option(name: str | None, value: object) -> None:
        for group in groups:
            group[str(name)] = value

    set_option(option, 10**9)
    our_svd = contender.svd and isinstance(optimizers[0], PartitionedOptimizer)
    if our_svd:  # any basis makes the same ordinary step
        set_option("projection", "random")
    first = watch.once(step)
    step()
    ordinary = watch.sample(step)
    record = {"step": ordinary, "average_ms": ordinary["ms"]}
    if our_svd:
        set_option("projection", "svd")
    if gap and (svd or not our_svd):
        set_option(option, 1)
        if contender.svd:  # a peer keeps the gap that it began with, but its first step is a refresh
            refreshing = summary([watch.once(step) if our_svd else first])
        else:
            step()
            refreshing = watch.sample(step, least=1)
        extra = max(0.0, refreshing["ms"] - ordinary["ms"])
        record |= {"refresh_step": refreshing, "gap": gap, "average_ms": round(ordinary["ms"] + extra / gap, 4)}
    if isinstance(optimizers[0], PartitionedOptimizer):
        record["backends"] = sorted({row.backend.split()[0] for row in describe(optimizers[0]).parameters} - {"-"})
    return record
