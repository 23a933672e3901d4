"""Hands jobs that were made for one step to their backends."""

from collections import defaultdict
from collections.abc import Iterable

from frugal_opt import backends
from frugal_opt.backends import reference
from frugal_opt.backends.job import Job, Sums
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.view import COLUMNS, ROWS
from frugal_opt.stepping.entry import ParamEntry


def budget_for(entries: list[ParamEntry]) -> int:
    """How many float32 values of scratch space their refreshes or reductions may hold at once."""
    return 2 * max(entry.param.numel() for entry in entries)


def run(jobs: Iterable[tuple[ParamEntry, Job]], budget: int) -> None:
    """Takes each job as it is made, so that only one parameter's 8-bit state is ever held in float32."""
    together = []
    reduced: list[tuple[Task[None], int]] = []
    for entry, job in jobs:
        if entry.needs_reduction:
            stack, rows, _ = entry.plan.view.whole
            reduced.append((_step_with_reductions(entry, job), 3 * stack * rows * (job.rule.rank + 1)))
        elif entry.plan.quantized:
            entry.prepared.backend.call("step", [job])
            _requantize(entry, job)
        else:
            together.append((entry, job))
    step_together(together)
    for wave in lockstep.waves(reduced, budget):
        lockstep.run(wave)


def step_together(jobs: Iterable[tuple[ParamEntry, Job]]) -> None:
    batches: dict[backends.BackendChoice, list[Job]] = defaultdict(list)
    for entry, job in jobs:
        if job.grad.numel():
            batches[entry.prepared.backend].append(job)
    for backend, batch in batches.items():
        backend.call("step", batch)


def _requantize(entry: ParamEntry, job: Job) -> None:
    noise_key = None if entry.options.state.rounding == "nearest" else job.noise_key
    second = job.state.get(job.rule.second_moment or "")
    for name in entry.plan.quantized:
        if not name.endswith("basis"):
            entry.write(name, job.state.pop(name), noise_key, job.skip, second)


def _step_with_reductions(entry: ParamEntry, job: Job) -> Task[None]:
    """The three phases apart, with sums over the shards between them."""
    shard, backend = entry.shard, entry.prepared.backend
    low, subset_squares, row_squares = backend.call("project", job)
    matrix_squares = None
    if subset_squares is not None:
        subset_squares = yield from shard.sum(subset_squares, *entry.subset_axes)
    if row_squares is not None:
        row_squares = yield from shard.sum(row_squares, COLUMNS)
        matrix_squares = yield from shard.sum(row_squares.sum(1), ROWS)
    if low is not None:
        low = yield from shard.sum(low, *entry.low_axes)

    own_low = low[:, :, entry.rank_span()] if entry.has_sharded_rank else low
    direction = reference.update(job, Sums(own_low, subset_squares, row_squares), matrix_squares)
    if direction.delta is not None and entry.has_sharded_rank:
        delta = yield from shard.sum(entry.with_whole_rank(direction.delta), COLUMNS)
        direction = direction._replace(delta=delta, low=None if direction.low is None else reference.saturated(low))
    backend.call("apply", job, direction)
