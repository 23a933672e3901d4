"""The step loop: refresh the subspaces that are due, count the step, and hand jobs to the backends."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from frugal_opt import backends, sharding
from frugal_opt.backends import replicas
from frugal_opt.backends.job import Inputs
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.stepping import batched_refresh, boost, column_guard, counters, dispatch, orthogonal, refresh, turns
from frugal_opt.stepping.coefficients import scalars_for
from frugal_opt.stepping.fingerprint import Fingerprint
from frugal_opt.stepping.micro_steps import MicroStep
from frugal_opt.stepping.record import ParameterRecord

_ROUNDING_KEY = 0


class Squad:
    """Prepared records that step together. Their jobs are packed once, and serve while the fingerprint holds."""

    def __init__(self, records: list[ParameterRecord]) -> None:
        self.fingerprint = Fingerprint([record.param for record in records], records[0].states)
        packed: dict[backends.BackendChoice, dict[int, Any]] = defaultdict(dict)
        others = []
        for place, record in enumerate(records):
            if record.preparation.packed:
                packed[record.preparation.backend][place] = record.preparation.packed
            elif record.plan.moves:
                others.append(place)
        self._repeaters = [
            (route, len(jobs), backends.load(route.backend).repeater([*jobs.values()]))
            for route, jobs in packed.items()
        ]
        # The places in `records` of those that move: each repeater's, and then the others.
        self._order = [place for jobs in packed.values() for place in jobs] + others
        moving = [records[place] for place in self._order]
        self._params = [record.param for record in moving]
        self._is_plain = not others and not any(map(sharding.is_sharded, self._params))
        self._noisy = [at for at, record in enumerate(moving) if record.plan.is_noisy]
        # These add up over shards, so they go in the order of `records`: an empty shard is not packed, and comes last.
        as_given = sorted(range(len(moving)), key=self._order.__getitem__)
        self._guarded = [at for at in as_given if moving[at].plan.rule.column_guard]
        self._guarded = [at for at in self._guarded if not moving[at].plan.rule.orthogonal]
        self._tables = [at for at in as_given if moving[at].options.state.is_table]

    def step(self, records: list[ParameterRecord]) -> None:
        """Takes the same parameters' records, whose options may have changed."""
        moving = [records[place] for place in self._order]
        grads: Any = [param.grad if self._is_plain else sharding.local_grad(param) for param in self._params]
        column_guard.update(moving, grads, self._guarded)
        _refresh(records)
        inputs = Inputs(grads, _count_step(moving), [0] * len(moving), [record.skip for record in moving])
        for at in self._tables:
            inputs.scalars[at] = boost.boosted(moving[at], inputs.scalars[at])
        for at in self._noisy:
            step = counters.read(moving[at].state, "step")
            purpose = _ROUNDING_KEY - moving[at].part.earlier  # each micro-step has noise of its own
            inputs.noise_keys[at] = turns.random_key(moving[at], purpose, step) >> 32
        for record in records:
            record.skip = None

        start = 0
        for backend, count, repeat in self._repeaters:
            own = inputs.between(start, start + count)
            one_by_one = functools.partial(_step_one_by_one, moving[start : start + count], own)
            backend.attempt(functools.partial(repeat, own), instead=one_by_one)
            start += count
        if start < len(moving):
            _step_one_by_one(moving[start:], inputs.between(start, len(moving)))
        torch.autograd.graph.increment_version(self._params)
        replicas.confirm()


def _refresh(records: list[ParameterRecord]) -> None:
    together: list[tuple[ParameterRecord, Tensor]] = []
    alone: list[tuple[ParameterRecord, Tensor]] = []
    for record in records:
        age = record.preparation.subspace_age
        if age is None or record.part.earlier:
            continue
        if record.unconfirmed:
            batched_refresh.confirm(record)
        steps, gap = age.value // 1, record.options.step.update_gap
        if 0 < steps < gap:
            age.value = steps + 1
            continue
        if not steps and not record.preparation.moment_step.value:  # at an age of 0, no subspace has been chosen
            _restart_step_count(record)
        is_routine = steps == gap and batched_refresh.can_take(record)
        (together if is_routine else alone).append((record, sharding.local_grad(record.param)))
    for refresher, due in ((batched_refresh, together), (refresh, alone)):
        if due:
            refresher.refresh(due, refresh.budget_for(records))


def _count_step(records: list[ParameterRecord]) -> list[StepScalars]:
    """Returns each one's scalars. Parameters of one group and role share theirs, if their counts agree."""
    scalars: list[StepScalars] = []
    shared: dict[tuple[int, float, float, MicroStep], StepScalars] = {}
    options, part = None, None  # the last record's
    usual: Any = None  # and its counts, if they needed nothing but to go up by one
    for record in records:
        known = record.preparation
        if record.options is options and record.part == part and known.step.value == usual == known.moment_step.value:
            known.step.value = known.moment_step.value = usual + 1
            scalars.append(scalars[-1])
            continue
        options, part, usual = record.options, record.part, None
        step, moment_step = _counts_with_this_step(record)
        if step <= counters.LARGEST_IN_FLOAT32:
            known.step.value, known.moment_step.value = step, moment_step
            usual = step - 1 if step == moment_step > 1 and not part.earlier else None
        else:
            counters.write(record.state, "step", int(step))
            counters.write(record.state, "moment_step", int(moment_step))
        if (key := (id(options), step, moment_step, part)) not in shared:
            shared[key] = scalars_for(options, float(record.group["lr"]), int(step), int(moment_step), part)
        scalars.append(shared[key])
    return scalars


def _counts_with_this_step(record: ParameterRecord) -> tuple[float, float]:
    known = record.preparation
    step, moment_step = known.step.value // 1, known.moment_step.value // 1  # a loop may have scaled them
    if record.part.earlier:  # the first micro-step has counted it
        return max(step, 1), max(moment_step, 1)
    if moment_step != step or step <= 0:
        return _follow_edits(record, max(step + 1, 1), max(moment_step + 1, 1))
    return step + 1, moment_step + 1


def _follow_edits(record: ParameterRecord, step: float, moment_step: float) -> tuple[float, float]:
    """Code written for AdamW sets `step` alone, and the state that it does not know of has to follow."""
    restarts = record.plan.rule.rank or record.projection.turns_by
    if not restarts and moment_step == 1 and _restart_step_count(record):
        step = 1
    if step == 1 and "subset_sq" in record.plan.tensors:
        record.restart("subset_sq")
    return step, min(step, moment_step) if restarts else step


def _restart_step_count(record: ParameterRecord) -> bool:
    """If all but `step` was zeroed, an uncorrected second moment would make the next steps some 30 times too long."""
    if has_subsets := "subset_sq" in record.plan.tensors:
        record.preparation.step.value = 0
    return has_subsets


def _step_one_by_one(records: list[ParameterRecord], inputs: Inputs) -> None:
    """Each job is made anew."""
    entries = [*zip(records, zip(*inputs, strict=True), strict=True)]
    budget = refresh.budget_for(records)
    dispatch.run(((record, record.job(*own)) for record, own in entries if not record.plan.rule.orthogonal), budget)
    if entries := [entry for entry in entries if entry[0].plan.rule.orthogonal]:
        orthogonal.step(entries, budget)
