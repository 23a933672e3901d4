"""Refreshes the matrices of one shape together, in the backend's kernels and with no wait for the device.

`sketch` takes all that is needed of the gradients, and `finish` does the rest. A matrix whose gradient turns out to be
zero or not finite keeps its basis and its momentum. The host learns of that at the matrix's next step, when the answer
has long arrived, and then refreshes it alone.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from frugal_opt.backends.job import Sketch, product_jobs
from frugal_opt.backends.reference import peaks_of, pull_back
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.orthonormal import fix_signs_, takes_float64, try_to_orthonormalize
from frugal_opt.projections.traits import Batched
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, View
from frugal_opt.stepping.context import Sample, StepContext, copy_into, stacked
from frugal_opt.stepping.entry import ParamEntry

# A longer matrix goes through in runs of rows, each with at most this many values of G P.
_PIECE = {"cpu": 2**18, "other": 2**25}
_LEAST_BUDGET, _MOST_BUDGET = 2**21, 80 * 2**20


def follows_step(entry: ParamEntry) -> bool:
    """Whether its refreshes after the first come after the step. No dtype has a say in that."""
    rule, on_refresh = entry.plan.rule, entry.options.step.on_refresh
    # A reset would need the host to know at once. A second moment is carried by a rule of its own.
    keeps_counts = on_refresh == "keep" or (on_refresh == "carry" and rule.stateful != "adam")
    return isinstance(entry.projection, Batched) and rule.subspace == "basis" and keeps_counts


def can_take(entry: ParamEntry) -> bool:
    """Whether those run in batches."""
    return follows_step(entry) and not entry.plan.quantized and entry.param.dtype != torch.float64


def budget_for(entries: list[ParamEntry]) -> int:
    """How many float32 values the sketches and their batches may hold together.

    That is one for a hundred weights, and at most a third of the largest gradient's bytes.
    """
    weights, largest = sum(entry.param.numel() for entry in entries), max(entry.param.nbytes for entry in entries)
    return max(min(weights // 100, largest // 12, _MOST_BUDGET), _LEAST_BUDGET)


def scratch_values(entry: ParamEntry, device_type: str) -> int:
    """Roughly how many float32 values one matrix adds to its batch, with its sketch."""
    (batch, rows, _), rank, sketch = entry.plan.view.whole, entry.plan.rule.rank, sketch_values(entry)
    low = batch * min(rows, _piece_rows(batch, rank, device_type)) * rank
    return max((7 if takes_float64(device_type) else 2) * sketch, low)


def sketch_values(entry: ParamEntry) -> int:
    batch, _, columns = entry.plan.view.whole
    return batch * columns * entry.plan.rule.rank


class Outcome(NamedTuple):
    are_done: Callable[[], bytes]  # the flags of its batch
    place: int


def sketch(context: StepContext) -> Task[tuple[Sample, Tensor]]:
    """This shard's part, and the squared norms of its columns. Only shards of the rows need to keep their peaks."""
    first, states = context.entries[0], [entry.working_state() for entry in context.entries]
    bases, scales = ([state[name] for state in states if name in state] for name in ("basis", "column_scale"))
    call, shard = first.prepared.backend.call, first.shard
    total: Any = None
    for grads, view in _pieces(first, context.grads, shard.view):
        jobs = product_jobs(grads, view, bases, scales)
        if shard.groups[COLUMNS]:
            low = yield from shard.sum(call("project", *jobs).low, COLUMNS)
            total = pull_back(jobs, low, partial(call, "project"))
        else:
            total = _added(total, call("sketch", *jobs))
    kept = (total.pulled, total.peak) if shard.groups[ROWS] else (total.pulled,)
    return context.sample(*kept), total.column_squares


def _added(total: Sketch | None, part: Sketch) -> Sketch:
    if total is None:
        return part
    peak = total.peak.maximum(part.peak)
    pulled = total.pulled.mul_((total.peak / peak) ** 2).addcmul_(part.pulled, (part.peak / peak) ** 2)
    return Sketch(pulled, peak, total.column_squares.add_(part.column_squares))


def finish(sketches: Sample) -> Task[dict[int, Outcome]]:
    """Takes the tensors from the sketches. Returns the outcomes by the parameters' ids."""
    entries, first, shard = sketches.entries, sketches.entries[0], sketches.entries[0].shard
    stack, pulled = shard.view.shape[BATCH], sketches.tensors.pop(0)
    if shard.groups[ROWS]:
        peak = sketches.tensors.pop()
        pulled *= (peak / (yield from shard.max(peak, ROWS))) ** 2
    pulled = yield from shard.sum(shard.among_all_columns(pulled), ROWS, COLUMNS)
    sizes, old = peaks_of(pulled).flatten(), stacked(entries, "basis", *pulled.shape[1:])
    new, is_sound = try_to_orthonormalize(cast(Batched, first.projection).aim(pulled, old))
    del pulled

    # A stack is refreshed if all of its matrices are sound, and any has a gradient.
    sizes = yield from shard.sum(sizes.masked_fill_(~is_sound, torch.nan).view(len(entries), stack).sum(1), BATCH)
    is_done = sketches.unless_skipped(sizes > 0)
    takes_new = is_done[:, None].expand(-1, stack).reshape(-1, 1, 1)
    carries = first.options.step.on_refresh == "carry"  # and then no sign changes a step
    new = (new if carries else fix_signs_(new)).to(old.dtype)
    torch.where(takes_new, new, old, out=new)
    del old
    bases, view = [entry.read("basis") for entry in entries], View.unsharded((stack, *new.shape[1:]), True, True)
    overlap = _multiply(first, bases, view, new) if carries else None
    copy_into(bases, new)
    del new
    if overlap is not None:
        identity = torch.eye(overlap.shape[2], dtype=overlap.dtype, device=overlap.device)
        yield from _carry(entries, torch.where(takes_new, overlap, identity, out=overlap))

    for entry in entries:
        entry.prepared.subspace_age.value = 1
    done = lockstep.read_later(is_done)
    return {id(entry.param): Outcome(done, place) for place, entry in enumerate(entries)}


def _carry(entries: list[ParamEntry], overlap: Tensor) -> Task[None]:
    """M = M P_old^T P_new."""
    first = entries[0]
    own, view = first.rank_span(), View.unsharded(first.moment_box()[0], False, is_stack=True)
    for moments, piece in _pieces(first, [entry.read("exp_avg") for entry in entries], view):
        carried = yield from first.shard.sum(_multiply(first, moments, piece, overlap[:, own]), COLUMNS)
        copy_into(moments, carried[:, :, own])
        del carried


def _pieces(entry: ParamEntry, tensors: list[Tensor], view: View) -> Iterator[tuple[list[Tensor], View]]:
    stack, rows, columns = view.shape
    most = _piece_rows(stack, entry.plan.rule.rank, tensors[0].device.type)
    if rows <= most or entry.shard.groups[COLUMNS]:  # every rank must ask for the same number of sums
        yield tensors, view
        return
    dim = -1 if view.transposed else -2
    parts = ((tensor if tensor.ndim == 2 else tensor.reshape(view.stored)).split(most, dim) for tensor in tensors)
    for alike in zip(*parts, strict=True):
        yield list(alike), view._replace(shape=(stack, alike[0].shape[dim], columns))


def _multiply(entry: ParamEntry, tensors: list[Tensor], view: View, factors: Tensor) -> Tensor:
    """`view.of(tensor) @ factor` for each, as one batch."""
    jobs = product_jobs(tensors, view, factors.contiguous().chunk(len(tensors)))
    return entry.prepared.backend.call("project", *jobs).low


def _piece_rows(stack: int, rank: int, device_type: str) -> int:
    return max(1, _PIECE.get(device_type, _PIECE["other"]) // (max(1, stack) * rank * 128)) * 128
