"""What comes before a parameter's first step, and again when one of its tensors has moved: checks and allocation."""

import math

import torch

from frugal_opt import sharding
from frugal_opt.foreign import wrappers
from frugal_opt.numerics import lockstep, packing
from frugal_opt.specs.view import COLUMNS, ROWS
from frugal_opt.stepping import counters, refresh, turns
from frugal_opt.stepping.record import ParameterRecord


def check(records: list[ParameterRecord]) -> None:
    """Raises for anything that would stop one of these steps, before any of them is written."""
    for record in records:
        _check(record)
    fresh = [record for record in records if not record.state]
    for group in {id(record.group): record.group for record in fresh}.values():
        wrappers.refuse_flattened(group)
    turns.check_freezing(fresh)


def _check(record: ParameterRecord) -> None:
    grad = record.param.grad
    assert grad is not None
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"{record.label} has a sparse gradient, which frugal_opt does not support. "
            "Build the layer with sparse=False."
        )
    if reason := untrainable(record.param.dtype):
        raise RuntimeError(f"{record.label} {reason}")
    check_shards(record)
    if record.state and (mismatch := record.state_mismatch()):
        raise RuntimeError(
            f"Cannot step {record.label}: {mismatch}. Its shape, or an option that shapes the state, changed during "
            "training. Undo the change, or restart this parameter with `del optimizer.state[parameter]`."
        )
    for name in record.plan.counters if record.state else ():
        if flaw := counters.flaw(name, record.state[name]):
            raise RuntimeError(f"Cannot step {record.label}: {flaw}. Set it to a whole number, 0 or more.")
    if record.options.state.state_dtype == "8bit" and sharding.is_sharded(record.param):
        raise NotImplementedError(
            f"state_dtype='8bit' does not work with sharded parameters such as {record.label}, because its blocks "
            "could not be resharded. Use state_dtype='bfloat16'."
        )


def untrainable(dtype: torch.dtype) -> str | None:
    """What to say of a parameter of this dtype, if it cannot be trained."""
    if dtype.is_complex:
        return "is complex. Store it as a real parameter, with torch.view_as_real."
    if dtype.is_floating_point and dtype.itemsize == 1:
        return (
            f"is {dtype}, in which nearly every update would round away. Train it in bfloat16 or float32 and cast it "
            "in the forward pass, or freeze it."
        )
    return None


def check_shards(record: ParameterRecord) -> None:
    """A shard is addressed by where it begins. Only a rule that treats all rows alike can do without that."""
    rule = record.plan.rule
    if rule.packed_bits and record.shard.stored_groups[COLUMNS]:
        _check_blocks(record)
    scattered = sharding.interleaved_axes(record.param, record.plan.view)
    if not scattered or not (rule.rank or rule.column_guard or rule.subsets not in (None, "elements")):
        return
    if scattered != {ROWS} or rule.subspace in ("two_sided", "tucker", "coordinates") or rule.subsets == "runs":
        raise NotImplementedError(
            f"Each shard of {record.label} is made of several slices, along a side that its subspace or subsets have "
            "to address. Shard it into one slice a rank, or give it a group with role='dense'."
        )


def _check_blocks(record: ParameterRecord) -> None:
    """A block of packed momentum shares one scale, so no cut may run through it."""
    view, shards = record.plan.view, math.prod(group.size() for group in record.shard.stored_groups[COLUMNS])
    width = sharding.largest_box(record.param)[COLUMNS]
    is_scattered = (ROWS if view.transposed else COLUMNS) in sharding.interleaved_axes(record.param, view)
    if is_scattered or width % packing.BLOCK_SIZE or width * shards != view.stored[COLUMNS]:
        raise NotImplementedError(
            f"The {view.stored[COLUMNS]} columns of {record.label} are cut into {shards} shards, and momentum in "
            f"{record.plan.rule.packed_bits} bits needs each to be one slice with the same multiple of "
            f"{packing.BLOCK_SIZE} columns. Shard its rows, as FSDP2 does, or give it a group with state_bits=32."
        )


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "frugal_opt cannot step while a CUDA graph is captured: the rate, the step counts and the rounding noise "
            "come from the host, so every replay would repeat this step's. Capture the forward and backward passes "
            "alone, without step_in_backward, and call optimizer.step() after each replay."
        )


def is_dry_run(records: list[ParameterRecord]) -> bool:
    """torch.distributed.checkpoint makes state exist by a step with lr 0 and zero gradients. That must not count."""
    if any(record.state or record.group["lr"] for record in records):
        return False
    return not any(lockstep.run(refresh.peak_of(record, sharding.local_grad(record.param)) for record in records))


def allocate(record: ParameterRecord) -> None:
    if not record.state:
        record.states.setdefault(record.param, {}).update(record.new_state())
    for name in record.stale_names():  # the model or its state was moved or cast
        record.state[name] = record.copy_of(name, record.state[name])
