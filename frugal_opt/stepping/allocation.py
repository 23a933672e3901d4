"""What comes before a parameter's first step, and again when one of its tensors has moved: checks and allocation."""

import math

import torch

from frugal_opt import sharding
from frugal_opt.compat import wrappers
from frugal_opt.numerics import lockstep, packing
from frugal_opt.specs.view import COLUMNS, ROWS, is_stack
from frugal_opt.stepping import counters, freezing, refresh
from frugal_opt.stepping.entry import ParamEntry


def check(entries: list[ParamEntry]) -> None:
    """Raises for anything that would stop one of these steps, before any of them is written."""
    for entry in entries:
        _check(entry)
    fresh = [entry for entry in entries if not entry.state]
    for group in {id(entry.group): entry.group for entry in fresh}.values():
        wrappers.refuse_flattened(group)
    freezing.check(fresh)


def _check(entry: ParamEntry) -> None:
    grad = entry.param.grad
    assert grad is not None
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"{entry.label} has a sparse gradient, which frugal_opt does not support. "
            "Build the layer with sparse=False."
        )
    if reason := untrainable(entry.param.dtype):
        raise RuntimeError(f"{entry.label} {reason}")
    check_shards(entry)
    if entry.state and (mismatch := entry.state_mismatch()):
        raise RuntimeError(
            f"Cannot step {entry.label}: {mismatch}. Its shape, or an option that shapes the state, changed during "
            "training. Undo the change, or restart this parameter with `del optimizer.state[parameter]`."
        )
    for name in entry.plan.counters if entry.state else ():
        if flaw := counters.flaw(name, entry.state[name]):
            raise RuntimeError(f"Cannot step {entry.label}: {flaw}. Set it to a whole number, 0 or more.")
    if entry.options.state.state_dtype == "8bit" and sharding.is_sharded(entry.param):
        raise NotImplementedError(
            f"state_dtype='8bit' does not work with sharded parameters such as {entry.label}, because its blocks "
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


def check_shards(entry: ParamEntry) -> None:
    """A shard is addressed by where it begins. Only a rule that treats all rows alike can do without that."""
    rule = entry.plan.rule
    if rule.packed_bits and cuts_runs(entry, packing.BLOCK_SIZE):
        _refuse_cut(
            entry, f"momentum in {rule.packed_bits} bits", packing.BLOCK_SIZE, "give it a group with state_bits=32"
        )
    if rule.weight_format.bits and cuts_runs(entry, 2):
        _refuse_cut(entry, "its checkpoint's correction", 2, "delete its state's 'compensation'")
    if _cuts_channels_unevenly(entry):
        raise NotImplementedError(
            f"The input channels of {entry.label} are cut into uneven shards, which its state cannot follow. Shard its "
            "first dimension, as FSDP2 does, or give it a group with role='dense'."
        )
    scattered = sharding.interleaved_axes(entry.param, entry.plan.view)
    if not scattered or not (rule.rank or rule.column_guard or rule.subsets not in (None, "elements")):
        return
    if scattered != {ROWS} or rule.subspace in ("two_sided", "tucker", "coordinates") or rule.subsets == "runs":
        raise NotImplementedError(
            f"Each shard of {entry.label} is made of several slices, along a side that its subspace or subsets have "
            "to address. Shard it into one slice a rank, or give it a group with role='dense'."
        )


def _cuts_channels_unevenly(entry: ParamEntry) -> bool:
    """State that runs along a kernel's flattened inputs is cut evenly, and the weight only between channels."""
    shape, view = entry.param.shape, entry.plan.view
    axis, shards = ROWS if view.transposed else COLUMNS, _column_shards(entry)
    if shards == 1 or len(shape) < 3 or is_stack(shape) or shape[1] == view.whole[axis] or not shape[1] % shards:
        return False
    specs = entry.plan.tensors.values()
    return any((axis, view.whole[axis]) in zip(spec.axes or (), spec.shape, strict=False) for spec in specs)


def _column_shards(entry: ParamEntry) -> int:
    return math.prod(group.size() for group in entry.shard.stored_groups[COLUMNS])


def cuts_runs(entry: ParamEntry, length: int) -> bool:
    """Whether a shard may end within a run of this many values of a stored row, which share a scale or a byte."""
    view, shards = entry.plan.view, _column_shards(entry)
    if shards == 1:
        return False
    width = sharding.largest_box(entry.param)[COLUMNS]
    is_scattered = (ROWS if view.transposed else COLUMNS) in sharding.interleaved_axes(entry.param, view)
    return is_scattered or width % length > 0 or width * shards != view.stored[COLUMNS]


def _refuse_cut(entry: ParamEntry, what: str, length: int, remedy: str) -> None:
    shards = _column_shards(entry)
    raise NotImplementedError(
        f"The {entry.plan.view.stored[COLUMNS]} columns of {entry.label} are cut into {shards} shards, and {what} "
        f"needs each to be one slice with the same multiple of {length} columns. Shard its rows, as FSDP2 does, or "
        f"{remedy}."
    )


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "frugal_opt cannot step while a CUDA graph is captured: the rate, the step counts and the rounding noise "
            "come from the host, so every replay would repeat this step's. Capture the forward and backward passes "
            "alone, without step_in_backward, and call optimizer.step() after each replay."
        )


def is_dry_run(entries: list[ParamEntry]) -> bool:
    """torch.distributed.checkpoint makes state exist by a step with lr 0 and zero gradients. That must not count."""
    if any(entry.state or entry.group["lr"] for entry in entries):
        return False
    return not any(lockstep.run(refresh.peak_of(entry, sharding.local_grad(entry.param)) for entry in entries))


def allocate(entries: list[ParamEntry]) -> None:
    for entry in entries:
        if not entry.state:
            entry.states.setdefault(entry.param, {}).update(entry.new_state())
        for name in entry.stale_names():  # the model or its state was moved or cast
            entry.state[name] = entry.copy_of(name, entry.state[name])
