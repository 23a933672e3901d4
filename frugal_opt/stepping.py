"""The step loop: allocate state, refresh subspaces, and hand jobs to the backends."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from frugal_opt import backends, counters, intake, lockstep, refresh, sharding
from frugal_opt.backends import reference
from frugal_opt.backends.job import BackendUnavailableError, Job, Sums
from frugal_opt.coefficients import scalars_for
from frugal_opt.lockstep import Task
from frugal_opt.plan import BLOCK_PROJECTIONS
from frugal_opt.slot import SUBSPACE_AXES, Slot
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.view import BATCH, COLUMNS, ROWS

_ROUNDING_KEY = 0

# The axes of the view that each kind of subset adds up.
_SUBSET_AXES: dict[str | None, tuple[int, ...]] = {
    "rows": (COLUMNS,),
    "columns": (ROWS,),
    "tensor": (BATCH, ROWS, COLUMNS),
    "runs": (BATCH, ROWS, COLUMNS),
}


def needs_attention(slot: Slot) -> bool:
    """False in an ordinary step, where `follow_window`, `check` and `allocate` would find nothing to do."""
    grad: Any = slot.param.grad
    return grad.layout is not torch.strided or not slot.is_ready()


def check(slot: Slot) -> None:
    """Raises for anything that would stop this parameter's step. It runs on all before any is written."""
    grad = slot.param.grad
    assert grad is not None
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"{slot.label} has a sparse gradient, which frugal_opt does not support. Build the layer with sparse=False."
        )
    if reason := intake.untrainable(slot.param.dtype):
        raise RuntimeError(f"{slot.label} {reason}")
    check_shards(slot)
    if slot.state and (misfit := slot.misfit(slot.state)):
        raise RuntimeError(
            f"Cannot step {slot.label}: {misfit}. Its shape, or an option that shapes the state, changed during "
            "training. Undo the change, or restart this parameter with `del optimizer.state[parameter]`."
        )
    for name in slot.plan.counters if slot.state else ():
        if flaw := counters.flaw(name, slot.state[name]):
            raise RuntimeError(f"Cannot step {slot.label}: {flaw}. Set it to a whole number, 0 or more.")
    if slot.method.structure.state_dtype == "8bit" and sharding.is_sharded(slot.param):
        raise NotImplementedError(
            f"state_dtype='8bit' does not work with sharded parameters such as {slot.label}, because its blocks could "
            "not be resharded. Use state_dtype='bfloat16'."
        )


def check_shards(slot: Slot) -> None:
    """A shard is addressed by where it begins. Only a rule that treats all rows alike can do without that."""
    rule = slot.plan.rule
    scattered = sharding.interleaved_axes(slot.param, slot.plan.view)
    if not scattered or not (rule.rank or rule.subsets not in (None, "elements")):
        return
    if scattered != {ROWS} or rule.subspace in ("two_sided", "coordinates") or rule.subsets == "runs":
        raise NotImplementedError(
            f"Each shard of {slot.label} is made of several slices, along a side that its subspace or subsets have to "
            "address. Shard it into one slice a rank, or give it a group with role='dense'."
        )


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "frugal_opt cannot step while a CUDA graph is captured: the rate, the step counts and the rounding noise "
            "come from the host, so every replay would repeat this step's. Capture the forward and backward passes "
            "alone, without step_in_backward, and call optimizer.step() after each replay."
        )


def is_dry_run(slots: list[Slot]) -> bool:
    """torch.distributed.checkpoint makes state exist by a step with lr 0 and zero gradients. That must not count."""
    if any(slot.state or slot.method.tuning.lr for slot in slots):
        return False
    return not any(lockstep.run(refresh.peak_of(slot, sharding.local_grad(slot.param)) for slot in slots))


def allocate(slot: Slot) -> None:
    if not slot.state:
        slot.state.update(slot.new_state())
    for name in slot.stale_names():  # the model or its state was moved or cast
        slot.state[name] = slot.copy_of(name, slot.state[name])


def follow_window(slots: list[Slot], moved: bool = False) -> None:
    """Gives each parameter the state that its place in a block schedule needs, freeing before it allocates.

    A window also shifts without moving on, when a parameter is unfrozen or added, or an option changes.
    """
    changing = [
        slot
        for slot in slots
        if slot.state and (slot.has_changed_turn() or (moved and slot.method.tuning.on_refresh == "reset"))
    ]
    for slot in changing:
        for name, spec in slot.plan.tensors.items():
            if name.startswith("exp_avg") or slot.state[name].shape != spec.shape:
                del slot.state[name]
    for slot in changing:
        counters.write(slot.state, "moment_step", 0)
        for name, spec in slot.plan.tensors.items():
            if name not in slot.state:
                slot.state[name] = sharding.allocate(slot.param, spec, slot.plan.view)


def step(slots: list[Slot]) -> None:
    """Steps parameters that have a gradient, have passed `check` and have state."""
    moving = [(slot, slot.backend().name, sharding.local_grad(slot.param)) for slot in slots if slot.plan.moves]
    if not moving:
        return
    budget = 2 * max(slot.param.numel() for slot, _, _ in moving)
    _refresh([(slot, grad) for slot, _, grad in moving if slot.plan.rule.rank], budget)

    scalars: dict[tuple[int, int, int], StepScalars] = {}
    batches: dict[tuple[str, str, torch.device], list[Job]] = defaultdict(list)
    reduced: list[tuple[Task[None], int]] = []
    for slot, backend, grad in moving:
        job = _job(slot, grad, scalars)
        if _needs_reduction(slot):
            batch, rows, _ = slot.plan.view.whole
            reduced.append((_step_with_reductions(slot, job, backend), 3 * batch * rows * (job.rule.rank + 1)))
        elif slot.plan.quantized:  # one at a time, so that only one is ever held in float32
            _run(backend, slot.group["backend"], [job])
            _requantize(slot, job)
        elif grad.numel():
            batches[backend, slot.group["backend"], grad.device].append(job)
    for (backend, requested, _), jobs in batches.items():
        _run(backend, requested, jobs)
    for wave in lockstep.waves(reduced, budget):
        lockstep.run(wave)
    torch.autograd.graph.increment_version([slot.param for slot, _, _ in moving])
    for backend, device in {(name, grad.device) for slot, name, grad in moving if slot.group["backend"] == "auto"}:
        backends.confirm(backend, device)


def _refresh(low_rank: list[tuple[Slot, Tensor]], budget: int) -> None:
    due = []
    for slot, grad in low_rank:
        if refresh.is_due(slot):
            if not refresh.age_of(slot):
                _notice_zeroed_state(slot)
            due.append((slot, grad))
        else:
            counters.write(slot.state, "subspace_age", refresh.age_of(slot) + 1)
    if due:
        refresh.refresh(due, budget)


def _job(slot: Slot, grad: Tensor, scalars: dict[tuple[int, int, int], StepScalars]) -> Job:
    """Counts the step. Parameters with the same options and counts share one `StepScalars`."""
    rule = slot.plan.rule
    counts = (id(slot.method), *_count_step(slot))
    if counts not in scalars:
        scalars[counts] = scalars_for(slot.method, *counts[1:])
    noisy = rule.stochastic_weight or rule.stochastic_state or slot.plan.quantized
    noise_key = slot.key(_ROUNDING_KEY) >> 32 if noisy else 0
    weight, moment_start = sharding.local(slot.param), slot.moment_box()[1] if any(slot.shard.groups) else (0, 0, 0)
    tensors = weight, grad, slot.working_state()
    return Job(*tensors, rule, slot.shard.view, scalars[counts], noise_key, moment_start, slot.skip)


def _count_step(slot: Slot) -> tuple[int, int]:
    """Code written for AdamW sets `step` alone, and the state that it does not know of has to follow."""
    state = slot.state
    restarts = slot.plan.rule.rank or slot.method.structure.projection in BLOCK_PROJECTIONS
    if not restarts:
        _notice_zeroed_state(slot)
    step, moment_step = counters.read(state, "step"), counters.read(state, "moment_step")
    if not step and "subset_sq" in state:
        slot.restart("subset_sq")
    moment_step = min(step, moment_step) if restarts else step
    counters.write(state, "step", step + 1)
    counters.write(state, "moment_step", moment_step + 1)
    return step + 1, moment_step + 1


def _notice_zeroed_state(slot: Slot) -> None:
    """If all but `step` was zeroed, an uncorrected second moment would make the next steps some 30 times too long."""
    if "subset_sq" in slot.state and not counters.read(slot.state, "moment_step"):
        counters.write(slot.state, "step", 0)


def _requantize(slot: Slot, job: Job) -> None:
    noise_key = None if slot.method.structure.rounding == "nearest" else job.noise_key
    for name in slot.plan.quantized:
        if name not in SUBSPACE_AXES:
            slot.write(name, job.state.pop(name), noise_key, job.skip)


def _run(backend: str, requested: str, jobs: list[Job]) -> None:
    try:
        backends.load(backend).step(jobs)
    except BackendUnavailableError as error:
        _give_up(backend, requested, error)
        reference.step(jobs)


def _give_up(backend: str, requested: str, error: BackendUnavailableError) -> None:
    if requested != "auto":
        raise error
    backends.give_up(backend, error)


def _low_axes(slot: Slot) -> tuple[int, ...]:
    rule = slot.plan.rule
    return () if not rule.rank else (ROWS, COLUMNS) if rule.subspace == "two_sided" else (COLUMNS,)


def _needs_reduction(slot: Slot) -> bool:
    if not any(slot.shard.groups):
        return False
    rule = slot.plan.rule
    axes: Iterable[int] = (
        *_low_axes(slot),
        *_SUBSET_AXES.get(rule.subsets, ()),
        *([ROWS] if rule.sign_tolerance else []),
    )
    return any(slot.shard.groups[axis] for axis in axes)


def _step_with_reductions(slot: Slot, job: Job, backend: str) -> Task[None]:
    """The three phases apart, with sums over the shards between them."""
    shard, rule = slot.shard, job.rule
    if not math.prod(job.view.shape):
        backend = "torch"
    try:
        low, subset_squares, row_squares = backends.load(backend).project(job)
    except BackendUnavailableError as error:
        _give_up(backend, slot.group["backend"], error)
        backend = "torch"
        low, subset_squares, row_squares = reference.project(job)

    sharded_rank = _low_axes(slot) == (COLUMNS,) and bool(shard.groups[COLUMNS])
    matrix_squares = None
    if subset_squares is not None:
        subset_squares = yield from shard.sum(subset_squares, *_SUBSET_AXES[rule.subsets])
    if row_squares is not None:
        row_squares = yield from shard.sum(row_squares, COLUMNS)
        matrix_squares = yield from shard.sum(row_squares.sum(1), ROWS)
    if low is not None:
        low = yield from shard.sum(low, *_low_axes(slot))

    own_low = low[:, :, slot.rank_span()] if low is not None and sharded_rank else low
    direction = reference.update(job, Sums(own_low, subset_squares, row_squares), matrix_squares)
    if low is not None and direction.delta is not None and sharded_rank:
        delta = yield from shard.sum(slot.with_whole_rank(direction.delta), COLUMNS)
        direction = direction._replace(delta=delta, low=None if direction.low is None else reference.saturated(low))

    try:
        backends.load(backend).apply(job, direction)
    except BackendUnavailableError as error:
        _give_up(backend, slot.group["backend"], error)
        reference.apply(job, direction)
