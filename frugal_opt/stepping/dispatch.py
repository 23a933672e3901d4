"""Hands jobs that were made for one step to their backends."""

from collections import defaultdict
from collections.abc import Iterable

from frugal_opt import backends
from frugal_opt.backends import reference
from frugal_opt.backends.job import Job, Sums
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.view import COLUMNS, ROWS
from frugal_opt.stepping.record import ParameterRecord


def run(entries: Iterable[tuple[ParameterRecord, Job]], budget: int) -> None:
    """Takes each job as it is made, so that only one parameter's 8-bit state is ever held in float32."""
    together = []
    reduced: list[tuple[Task[None], int]] = []
    for record, job in entries:
        if record.needs_reduction:
            stack, rows, _ = record.plan.view.whole
            reduced.append((_step_with_reductions(record, job), 3 * stack * rows * (job.rule.rank + 1)))
        elif record.plan.quantized:
            record.preparation.backend.call("step", [job])
            _requantize(record, job)
        else:
            together.append((record, job))
    step_together(together)
    for wave in lockstep.waves(reduced, budget):
        lockstep.run(wave)


def step_together(entries: Iterable[tuple[ParameterRecord, Job]]) -> None:
    batches: dict[backends.BackendChoice, list[Job]] = defaultdict(list)
    for record, job in entries:
        if job.grad.numel():
            batches[record.preparation.backend].append(job)
    for backend, jobs in batches.items():
        backend.call("step", jobs)


def _requantize(record: ParameterRecord, job: Job) -> None:
    noise_key = None if record.options.state.rounding == "nearest" else job.noise_key
    second = job.state.get(job.rule.second_moment or "")
    for name in record.plan.quantized:
        if not name.endswith("basis"):
            record.write(name, job.state.pop(name), noise_key, job.skip, second)


def _step_with_reductions(record: ParameterRecord, job: Job) -> Task[None]:
    """The three phases apart, with sums over the shards between them."""
    shard, backend = record.shard, record.preparation.backend
    if 0 in job.view.shape:
        backend = backends.backend_choice("torch", "torch", backend.device)
    low, subset_squares, row_squares = backend.call("project", job)
    matrix_squares = None
    if subset_squares is not None:
        subset_squares = yield from shard.sum(subset_squares, *record.subset_axes)
    if row_squares is not None:
        row_squares = yield from shard.sum(row_squares, COLUMNS)
        matrix_squares = yield from shard.sum(row_squares.sum(1), ROWS)
    if low is not None:
        low = yield from shard.sum(low, *record.low_axes)

    own_low = low[:, :, record.rank_span()] if record.has_sharded_rank else low
    direction = reference.update(job, Sums(own_low, subset_squares, row_squares), matrix_squares)
    if direction.delta is not None and record.has_sharded_rank:
        delta = yield from shard.sum(record.with_whole_rank(direction.delta), COLUMNS)
        direction = direction._replace(delta=delta, low=None if direction.low is None else reference.saturated(low))
    backend.call("apply", job, direction)
