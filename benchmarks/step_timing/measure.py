"""Times one optimizer, the floor and the bare matrix products on one set of parameters."""

import gc
import importlib.util
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.optim import Optimizer

from benchmarks.step_timing.contenders import Contender
from benchmarks.step_timing.shapes import NamedParameters, is_layer_matrix, quarter_rank
from frugal_opt import PartitionedOptimizer
from frugal_opt.optimizer import roster_of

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
        return summary(times)

    def apart(self, call: Callable[[], object], ms: float) -> Record:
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


@torch.no_grad()
def time_floor(named: NamedParameters, watch: Stopwatch) -> Record:
    """`w += g`: the least that a step of every weight can read and write."""
    weights: list[Any] = [param for _, param in named]
    grads = [param.grad for param in weights]

    def add() -> None:
        torch._foreach_add_(weights, grads, alpha=1e-5)

    add()
    return watch.sample(add)


def time_products(named: NamedParameters, watch: Stopwatch) -> Record:
    rank = quarter_rank(named)
    return watch.sample(two_products(named, rank)) | {"rank": rank}


def two_products(named: NamedParameters, rank: int) -> Callable[[], None]:
    """`L = G P` and `L P^T` for every layer matrix by `torch.mm`, into outputs that already exist."""
    grads = [param.grad for name, param in named if is_layer_matrix(name, param) and param.grad is not None]
    buffers = {
        grad.shape: (grad.new_ones(min(grad.shape), rank), grad.new_empty(max(grad.shape), rank), grad.clone())
        for grad in {grad.shape: grad for grad in grads}.values()
    }

    def multiply() -> None:
        for grad in grads:
            basis, low, full = buffers[grad.shape]
            if len(grad) >= grad.shape[1]:
                torch.mm(torch.mm(grad, basis, out=low), basis.T, out=full)
            else:
                torch.mm(basis, torch.mm(grad.T, basis, out=low).T, out=full)

    multiply()
    return multiply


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


def time_in_turns(ours: Contender, theirs: Contender, named: NamedParameters, watch: Stopwatch) -> Record:
    """Our ordinary step over theirs. Taking turns cancels a drift in the memory's speed, which a shared machine has."""
    (first,), second = ours.build(named), _stepper(theirs.build(named))
    if ours.gap_option:
        first.param_groups[0][ours.gap_option] = 10**9
    pairs = [(watch.once(first.step), watch.once(second)) for _ in range(2)]
    while len(pairs) < 5 or (sum(map(sum, pairs[2:])) < 2e3 * watch.seconds and len(pairs) < _MOST_SAMPLES):
        pairs.append((watch.once(first.step), watch.once(second)))
    ratios = summary([mine / other for mine, other in pairs[2:]])
    return {"ratio": ratios["ms"], "quartiles": ratios["quartiles_ms"], "samples": ratios["samples"]}


def _stepper(optimizers: list[Optimizer]) -> Callable[[], None]:
    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()

    return step


def _time_steps(contender: Contender, optimizers: list[Optimizer], watch: Stopwatch, svd: bool) -> Record:
    step, option = _stepper(optimizers), contender.gap_option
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
    if watch.device.type == "cuda":
        ordinary |= watch.apart(step, ordinary["ms"])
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
            if watch.device.type == "cuda":
                refreshing |= watch.apart(step, refreshing["ms"])
        extra = max(0.0, refreshing["ms"] - ordinary["ms"])
        record |= {"refresh_step": refreshing, "gap": gap, "average_ms": round(ordinary["ms"] + extra / gap, 4)}
    if isinstance(optimizers[0], PartitionedOptimizer):
        records = roster_of(optimizers[0], "the benchmark").records
        record["backends"] = sorted({record.backend().name for record in records if record.plan.moves})
    return record
