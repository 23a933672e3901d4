"""The step loop: refresh the subspaces that are due, count the step, and hand jobs to the backends."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from frugal_opt import backends, sharding
from frugal_opt.backends import reference
from frugal_opt.backends.job import Job, Sums
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import COLUMNS, ROWS
from frugal_opt.stepping import batched_refresh, counters, refresh, turns
from frugal_opt.stepping.coefficients import scalars_for
from frugal_opt.stepping.record import SUBSPACE_AXES, ParameterRecord

_ROUNDING_KEY = 0


def step(records: list[ParameterRecord]) -> None:
    """Steps records that have a gradient and need no preparation."""
    moving = [record for record in records if record.plan.moves]
    _refresh(moving)

    scalars: dict[tuple[int, int, int], StepScalars] = {}
    batches: dict[tuple[str, str, torch.device], list[Job]] = defaultdict(list)
    reduced: list[tuple[Task[None], int]] = []
    for record in moving:
        job, known = _job(record, scalars), record.preparation
        batch = batches[known.batch]
        if known.needs_reduction:
            stack, rows, _ = record.plan.view.whole
            reduced.append((_step_with_reductions(record, job), 3 * stack * rows * (job.rule.rank + 1)))
        elif record.plan.quantized:  # one at a time, so that only one is ever held in float32
            backends.call(*known.batch[:2], "step", [job])
            _requantize(record, job)
        elif 0 not in job.view.shape:
            batch.append(job)
    for (backend, requested, _), jobs in batches.items():
        backends.call(backend, requested, "step", jobs)
    for wave in lockstep.waves(reduced, refresh.budget_for(moving) if reduced else 0):
        lockstep.run(wave)
    torch.autograd.graph.increment_version([record.param for record in moving])
    for backend, requested, device in batches:
        if requested == "auto":
            backends.confirm(backend, device)


def _refresh(records: list[ParameterRecord]) -> None:
    together: list[tuple[ParameterRecord, Tensor]] = []
    alone: list[tuple[ParameterRecord, Tensor]] = []
    for record in records:
        if not record.plan.rule.rank:
            continue
        if record.unconfirmed:
            batched_refresh.confirm(record)
        _, moment_step, age = record.preparation.counts
        steps, gap = age.value, record.options.step.update_gap
        if 0 < steps < gap:
            age.value = steps + 1
            continue
        if not steps and not moment_step.value:  # an age of 0 means that no subspace has been chosen yet
            _restart_step_count(record)
        is_routine = steps == gap and batched_refresh.can_take(record)
        (together if is_routine else alone).append((record, sharding.local_grad(record.param)))
    for refresher, due in ((batched_refresh, together), (refresh, alone)):
        if due:
            refresher.refresh(due, refresh.budget_for(records))


def _job(record: ParameterRecord, scalars: dict[tuple[int, int, int], StepScalars]) -> Job:
    """Counts the step. Parameters of one group and role share their `StepScalars`, if their counts agree."""
    param: Any = record.param
    known, rule, step, moment_step = record.preparation, record.plan.rule, *_count_step(record)
    shared = scalars.get(key := (id(record.options), step, moment_step))
    if shared is None:
        shared = scalars[key] = scalars_for(record.options, float(record.group["lr"]), step, moment_step)
    is_noisy = rule.stochastic_weight or rule.stochastic_state or record.plan.quantized
    noise_key = turns.random_key(record, _ROUNDING_KEY, step) >> 32 if is_noisy else 0
    if known.is_plain:
        weight, grad, state = param, param.grad, record.states[param]
    else:
        weight, grad, state = sharding.local(param), sharding.local_grad(param), record.working_state()
    skip, record.skip = record.skip, None
    return Job(weight, grad, state, rule, record.shard.view, shared, noise_key, known.moment_start, skip, known.memo)


def _count_step(record: ParameterRecord) -> tuple[int, int]:
    counts = record.preparation.counts
    step, moment_step = int(counts[0].value), int(counts[1].value)
    if moment_step != step or not step:
        step, moment_step = _follow_edits(record, step, moment_step)
    if step < counters.LARGEST_IN_FLOAT32:
        counts[0].value, counts[1].value = step + 1, moment_step + 1
    else:
        counters.write(record.state, "step", step + 1)
        counters.write(record.state, "moment_step", moment_step + 1)
    return step + 1, moment_step + 1


def _follow_edits(record: ParameterRecord, step: int, moment_step: int) -> tuple[int, int]:
    """Code written for AdamW sets `step` alone, and the state that it does not know of has to follow."""
    restarts = record.plan.rule.rank or record.projection.turns_by
    if not restarts and not moment_step and _restart_step_count(record):
        step = 0
    if not step and "subset_sq" in record.plan.tensors:
        record.restart("subset_sq")
    return step, min(step, moment_step) if restarts else step


def _restart_step_count(record: ParameterRecord) -> bool:
    """If all but `step` was zeroed, an uncorrected second moment would make the next steps some 30 times too long."""
    if has_subsets := "subset_sq" in record.plan.tensors:
        record.preparation.counts[0].value = 0
    return has_subsets


def _requantize(record: ParameterRecord, job: Job) -> None:
    noise_key = None if record.options.state.rounding == "nearest" else job.noise_key
    for name in record.plan.quantized:
        if name not in SUBSPACE_AXES:
            record.write(name, job.state.pop(name), noise_key, job.skip)


def _step_with_reductions(record: ParameterRecord, job: Job) -> Task[None]:
    """The three phases apart, with sums over the shards between them."""
    shard, backend = record.shard, record.preparation.batch[:2] if math.prod(job.view.shape) else ("torch", "torch")
    low, subset_squares, row_squares = backends.call(*backend, "project", job)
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
    backends.call(*backend, "apply", job, direction)
