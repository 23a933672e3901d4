"""The searches that tune a job's baseline. Each begins at the steps that it is given, on a ladder of rates."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks.sweeps.runs import Job, Results, Run, each

_SECOND_BETAS = (0.999, 0.95)
LONG_RUN_OPTIONS = {"betas": [0.9, 0.95], "weight_decay": 0.1}


class Tuned(NamedTuple):
    baseline: Run
    one_rate: Run  # a contender takes its rate and options, and is not tuned


Search = Callable[[Results, Job], Tuned]


def rate(step: int) -> float:
    """The ladder: 0.001 at step 0, and three times as much every two steps."""
    return float(f"{1e-3 * 3 ** (step / 2):.2g}")


def step_of(lr: float) -> int:
    return round(2 * math.log(lr / 1e-3, 3))


def best_of(results: Results, runs: list[Run], seeds: int = 1) -> Run:
    losses = each(lambda run: sum(each(results.loss, (replace(run, seed=seed) for seed in range(seeds)))), runs)
    return runs[losses.index(min(losses))]


def descend(results: Results, run_at: Callable[..., Run], *point: int, seeds: int = 1) -> Run:
    """Moves one step along one axis at a time, to a run that no neighbour beats."""
    moves = [(*point[:axis], point[axis] + by, *point[axis + 1 :]) for axis in range(len(point)) for by in (-1, 1)]
    runs = [run_at(*near) for near in (point, *moves)]
    best = runs.index(best_of(results, runs, seeds))
    return descend(results, run_at, *moves[best - 1], seeds=seeds) if best else runs[0]


def one_rate(results: Results, job: Job, start: int = 4, seeds: int = 1) -> Tuned:
    best = descend(results, lambda step: Run(job, "AdamW", rate(step)), start, seeds=seeds)
    return Tuned(best, best)


def two_rates(results: Results, job: Job, start: int, lead: int, beta2: float) -> Tuned:
    """Also searches beta2, and the `lead` in steps that embedding and head have over the layers."""

    def adamw(step: int, lead: int, beta: int) -> Run:
        betas = {"betas": [0.9, _SECOND_BETAS[1]]} if beta % 2 else {}
        return Run(job, "AdamW", rate(step), {"ends_lr": rate(step + lead)} | betas)

    tuned = descend(results, adamw, start, lead, _SECOND_BETAS.index(beta2))
    return Tuned(tuned, one_rate(results, job, start).baseline)


def two_rates_coarsely(results: Results, job: Job, start: int = 4) -> Tuned:
    """For long runs. The second rate is 1, 3 or 9 times the first."""

    def adamw(step: int, lead: int = 0) -> Run:
        return Run(job, "AdamW", rate(step), LONG_RUN_OPTIONS | ({"ends_lr": rate(step + lead)} if lead else {}))

    single = descend(results, adamw, start)
    tripled = best_of(results, [adamw(step_of(single.lr) + by, 2) for by in (0, -1, 1)])
    return Tuned(best_of(results, [single, tripled, adamw(step_of(tripled.lr), 4)]), single)


def finetuning_rate(results: Results, job: Job, start: int = 0) -> Tuned:
    """On a ladder that doubles."""
    best = descend(results, lambda step: Run(job, "AdamW", 5e-5 * 2**step), start)
    return Tuned(best, best)


def muon(results: Results, job: Job, adamw: Search) -> Tuned:
    """Muon's rate is searched, and embedding and head keep tuned AdamW's. A contender gets Muon's rate alone."""
    tuned, single = adamw(results, job)
    options = {"ends_lr": tuned.lr} | tuned.options
    best = descend(results, lambda step: Run(job, "Muon", rate(step), options), step_of(single.lr) + 1)
    return Tuned(best, replace(single, lr=best.lr))
