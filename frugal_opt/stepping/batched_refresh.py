"""Refreshes the matrices of one shape together, in the backend's kernels and with no wait for the device.

`sketch` takes all that is needed of the gradients, and `finish` does the rest. A matrix whose gradient turns out to be
zero or not finite keeps its basis and its momentum. The host learns of that at the matrix's next step, when the answer
has long arrived, and then refreshes it alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from frugal_opt.backends.job import product_jobs
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.orthonormal import try_to_orthonormalize
from frugal_opt.projections.traits import Batched
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, View
from frugal_opt.stepping.context import Sample, StepContext, copy_into, stacked
from frugal_opt.stepping.entry import ParamEntry

# In float32 values. Batches may hold this much scratch space, or twice the largest parameter if that is more.
LEAST_BUDGET = 2**24
# A longer matrix goes through in runs of rows, each with at most this many values of G P.
_PIECE = {"cpu": 2**18, "other": 2**23}


def follows_step(entry: ParamEntry) -> bool:
    """Whether its refreshes after the first come after the step. No dtype has a say in that."""
    rule, on_refresh = entry.plan.rule, entry.options.step.on_refresh
    # A reset would need the host to know at once. A second moment is carried by a rule of its own.
    keeps_counts = on_refresh == "keep" or (on_refresh == "carry" and rule.stateful != "adam")
    return isinstance(entry.projection, Batched) and rule.subspace == "basis" and keeps_counts


def can_take(entry: ParamEntry) -> bool:
    """Whether those run in batches."""
    return follows_step(entry) and not entry.plan.quantized and entry.param.dtype != torch.float64


def scratch_values(entry: ParamEntry, device_type: str) -> int:
    """Roughly how many float32 values one matrix adds to its batch."""
    (batch, rows, columns), rank = entry.plan.view.whole, entry.plan.rule.rank
    low = batch * min(rows, _piece_rows(batch, rank, device_type)) * rank
    return max(7 * batch * columns * rank, 3 * batch * columns * rank + 3 * low // 2)


def sketch_values(entry: ParamEntry) -> int:
    batch, _, columns = entry.plan.view.whole
    return batch * columns * entry.plan.rule.rank


class Outcome(NamedTuple):
    are_done: Callable[[], bytes]  # the flags of its batch
    place: int


def sketch(context: StepContext) -> Task[Sample]:
    """This shard's part of G^T G P / s, and s, which brings G P to 1 in between so that no square overflows."""
    first, states = context.entries[0], [entry.working_state() for entry in context.entries]
    bases, scales = ([state[name] for state in states if name in state] for name in ("basis", "column_scale"))
    total: Any = None
    scale: Any = torch.finfo(torch.float32).tiny
    for grads, view in _pieces(first, context.grads, first.shard.view):
        low = yield from first.shard.sum(_multiply(first, grads, view, bases, scales), COLUMNS)
        earlier, scale = scale, _peaks(low).clamp_(min=scale)
        part = _multiply(first, grads, view.swapped(), low.div_(scale))
        total = part if total is None else total.mul_(earlier / scale).add_(part)
        del low, part
    return context.sample(total, scale)


def finish(sketches: Sample) -> Task[dict[int, Outcome]]:
    """Returns the outcomes by the parameters' ids. The columns' scales must still be those of the sketch."""
    entries, first = sketches.entries, sketches.entries[0]
    (stack, _, _), rank = first.shard.view.shape, first.plan.rule.rank
    pulled = yield from _whole(sketches)
    is_moved, old = _peaks(pulled) > 0, stacked(entries, "basis", *pulled.shape[1:])
    new, is_sound = try_to_orthonormalize(cast(Batched, first.projection).aim(pulled, old))
    del pulled

    flags = torch.stack([is_moved.flatten(), ~is_sound]).view(2, len(entries), stack).sum(2)
    moved, unsound = yield from first.shard.sum(flags, BATCH)
    is_done = sketches.unless_skipped((moved > 0) & (unsound == 0))
    takes_new = is_done[:, None].expand(-1, stack).reshape(-1, 1, 1)
    new = torch.where(takes_new, new.to(old.dtype), old)
    del old
    bases = [entry.read("basis") for entry in entries]
    if first.options.step.on_refresh == "carry":
        overlap = _multiply(first, bases, View.unsharded((stack, *new.shape[1:]), True, is_stack=True), new.float())
        identity = torch.eye(rank, dtype=overlap.dtype, device=overlap.device)
        yield from _carry(entries, torch.where(takes_new, overlap, identity))
    copy_into(bases, new)

    for entry in entries:
        entry.prepared.subspace_age.value = 1
    done = lockstep.read_later(is_done)
    return {id(entry.param): Outcome(done, place) for place, entry in enumerate(entries)}


def _whole(sketches: Sample) -> Task[Tensor]:
    """A multiple of G^T G P, whole on every shard. It takes their tensors from the sketches."""
    shard, scale, part = sketches.entries[0].shard, sketches.tensors.pop(), sketches.tensors.pop()
    if sketches.entries[0].plan.rule.column_guard:
        part *= stacked(sketches.entries, "column_scale", shard.view.shape[COLUMNS], 1).sqrt()
    if shard.groups[ROWS]:
        part *= scale / (yield from shard.max(scale, ROWS))
    if shard.groups[COLUMNS]:
        own = shard.span(COLUMNS)
        part = torch.nn.functional.pad(part, (0, 0, own.start, shard.view.whole[COLUMNS] - own.stop))
    return (yield from shard.sum(part, ROWS, COLUMNS))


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


def _multiply(
    entry: ParamEntry, tensors: list[Tensor], view: View, factors: Tensor | list[Tensor], scales: Iterable[Tensor] = ()
) -> Tensor:
    """`view.of(tensor) @ factor` for each, as one batch. The factors may be one batch too."""
    if not math.prod(view.shape):
        shape = len(tensors) * view.shape[BATCH], view.shape[ROWS], entry.plan.rule.rank
        return tensors[0].new_zeros(shape, dtype=torch.float32)
    factors = factors if isinstance(factors, list) else [*factors.contiguous().chunk(len(tensors))]
    return entry.prepared.backend.call("project", *product_jobs(tensors, view, factors, scales)).low


def _piece_rows(stack: int, rank: int, device_type: str) -> int:
    return max(1, _PIECE.get(device_type, _PIECE["other"]) // (max(1, stack) * rank * 128)) * 128


def _peaks(matrices: Tensor) -> Tensor:
    if not matrices.numel():
        return matrices.new_zeros(len(matrices), 1, 1)
    if not matrices.is_cpu:  # one launch, where a CPU's loop is slow
        return torch.linalg.vector_norm(matrices, math.inf, dim=(1, 2), keepdim=True)
    return torch.maximum(matrices.amax((1, 2), keepdim=True), -matrices.amin((1, 2), keepdim=True))
