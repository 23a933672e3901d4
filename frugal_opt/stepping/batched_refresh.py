"""Refreshes the matrices of one shape together, in the backend's kernels and with no wait for the device.

A matrix whose gradient turns out to be zero or not finite keeps its basis and its momentum. The host learns of that at
the matrix's next step, when the answer has long arrived, and then refreshes it alone.
"""

import ctypes
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.orthonormal import try_to_orthonormalize
from frugal_opt.projections.traits import Batched
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, View
from frugal_opt.stepping.entry import ParamEntry

# In float32 values. Batches may hold this much scratch space, or twice the largest parameter if that is more.
LEAST_BUDGET = 2**24
# A longer matrix goes through in runs of rows, each with at most this many values of G P.
_PIECE = {"cpu": 2**18, "other": 2**23}


def can_take(entry: ParamEntry) -> bool:
    """Whether this parameter's refreshes run in batches, once it has a basis."""
    plan, on_refresh = entry.plan, entry.options.step.on_refresh
    is_plain = plan.rule.subspace == "basis" and not plan.quantized and entry.param.dtype != torch.float64
    # A reset would need the host to know at once. A second moment is carried by a rule of its own.
    keeps_counts = on_refresh == "keep" or (on_refresh == "carry" and plan.rule.stateful != "adam")
    return isinstance(entry.projection, Batched) and is_plain and keeps_counts


def scratch_values(entry: ParamEntry, device_type: str) -> int:
    """Roughly how many float32 values one matrix adds to its batch."""
    (batch, rows, columns), rank = entry.plan.view.whole, entry.plan.rule.rank
    low = batch * min(rows, _piece_rows(batch, rank, device_type)) * rank
    return max(7 * batch * columns * rank, 3 * batch * columns * rank + 3 * low // 2)


def refresh(due: list[tuple[ParamEntry, Tensor]], budget: int) -> dict[int, "Outcome"]:
    """Returns the outcomes by the parameters' ids."""
    alike = defaultdict(list)
    for entry, grad in due:
        alike[entry.batch_key(grad), entry.options.step.on_refresh].append((entry, grad))
    budget, batches = max(budget, LEAST_BUDGET), []
    for members in alike.values():
        cost = scratch_values(members[0][0], members[0][1].device.type)
        size = max(1, budget // cost)
        for start in range(0, len(members), size):
            entries, grads = zip(*members[start : start + size], strict=True)
            batches.append((_Batch(list(entries), list(grads)).refresh(), cost * len(entries)))
    done = (outcomes for wave in lockstep.waves(batches, budget) for outcomes in lockstep.run(wave))
    return {key: outcome for outcomes in done for key, outcome in outcomes.items()}


class _Flags:
    """One flag for each parameter of a batch, on its way to the host."""

    def __init__(self, flags: Tensor) -> None:
        self._flags = flags.to("cpu", non_blocking=True)
        self._arrival = None if flags.is_cpu else torch.accelerator.current_stream(flags.device).record_event()

    @functools.cached_property
    def on_host(self) -> bytes:
        if self._arrival:
            self._arrival.synchronize()
        return ctypes.string_at(self._flags.data_ptr(), self._flags.nbytes)


class Outcome(NamedTuple):
    flags: _Flags
    place: int

    @property
    def is_done(self) -> bool:
        return bool(self.flags.on_host[self.place])


class _Batch:
    """Below, a tensor's first dimension runs over the parameters, and within each over its stack of matrices."""

    def __init__(self, entries: list[ParamEntry], grads: list[Tensor]) -> None:
        self.entries, self.grads, self.first = entries, grads, entries[0]
        self.shard, self.rank = self.first.shard, self.first.plan.rule.rank

    def refresh(self) -> Task[dict[int, Outcome]]:
        (stack, _, _), columns = self.shard.view.shape, self.shard.view.whole[COLUMNS]
        bases = [entry.read("basis") for entry in self.entries]
        old = torch.stack(bases).view(len(bases) * stack, columns, self.rank).float()
        pulled = yield from self._pull(old)
        is_moved = _peaks(pulled) > 0
        new, is_sound = try_to_orthonormalize(cast(Batched, self.first.projection).aim(pulled, old))
        del pulled

        flags = torch.stack([is_moved.flatten(), ~is_sound]).view(2, len(bases), stack).sum(2)
        moved, unsound = yield from self.shard.sum(flags, BATCH)
        is_done = (moved > 0) & (unsound == 0)
        takes_new = is_done[:, None].expand(-1, stack).reshape(-1, 1, 1)
        new = torch.where(takes_new, new.to(bases[0].dtype), old)  # float32, with the rounding that is stored
        del old
        if self.first.options.step.on_refresh == "carry":
            overlap = self._multiply(bases, View.unsharded((stack, columns, self.rank), True, is_stack=True), new)
            yield from self._carry(
                torch.where(takes_new, overlap, torch.eye(self.rank, dtype=new.dtype, device=new.device))
            )
        _copy_into(bases, new)

        for entry in self.entries:
            entry.prepared.subspace_age.value = 1
        done = _Flags(is_done)
        return {id(entry.param): Outcome(done, place) for place, entry in enumerate(self.entries)}

    def _pull(self, basis: Tensor) -> Task[Tensor]:
        """A multiple of G^T G P, whole on every shard. G P is scaled to 1 in between, so that no square overflows."""
        own, tiny = self.shard.span(COLUMNS), torch.finfo(torch.float32).tiny
        total, scale = torch.zeros_like(basis), basis.new_full((len(basis), 1, 1), tiny)
        roots = self._roots_of_column_scales()
        for grads, view in self._pieces(self.grads, self.shard.view):
            factors = basis[:, own] if roots is None else basis[:, own] * roots
            low = yield from self.shard.sum(self._multiply(grads, view, factors), COLUMNS)
            del factors
            earlier, scale = scale, torch.maximum(scale, _peaks(low))
            total.mul_(earlier / scale)[:, own].add_(self._multiply(grads, view.swapped(), low.div_(scale)))
            del low
        if roots is not None:
            total[:, own] *= roots
        if self.shard.groups[ROWS]:
            total *= scale / (yield from self.shard.max(scale, ROWS))
        return (yield from self.shard.sum(total, ROWS, COLUMNS))

    def _roots_of_column_scales(self) -> Tensor | None:
        """Under the column guard, the subspace is that of G times these."""
        if not self.first.plan.rule.column_guard:
            return None
        stack, _, columns = self.shard.view.shape
        scales = torch.stack([entry.read("column_scale") for entry in self.entries])
        return scales.view(len(self.entries) * stack, columns, 1).sqrt_()

    def _carry(self, overlap: Tensor) -> Task[None]:
        """M = M P_old^T P_new."""
        own, view = self.first.rank_span(), View.unsharded(self.first.moment_box()[0], False, is_stack=True)
        for moments, piece in self._pieces([entry.read("exp_avg") for entry in self.entries], view):
            carried = yield from self.shard.sum(self._multiply(moments, piece, overlap[:, own]), COLUMNS)
            _copy_into(moments, carried[:, :, own])
            del carried

    def _pieces(self, tensors: list[Tensor], view: View) -> Iterator[tuple[list[Tensor], View]]:
        stack, rows, columns = view.shape
        most = _piece_rows(stack, self.rank, tensors[0].device.type)
        if rows <= most or self.shard.groups[COLUMNS]:  # every rank must ask for the same number of sums
            yield tensors, view
            return
        dim = -1 if view.transposed else -2
        parts = ((tensor if tensor.ndim == 2 else tensor.reshape(view.stored)).split(most, dim) for tensor in tensors)
        for alike in zip(*parts, strict=True):
            yield list(alike), view._replace(shape=(stack, alike[0].shape[dim], columns))

    def _multiply(self, tensors: list[Tensor], view: View, factors: Tensor) -> Tensor:
        if not math.prod(view.shape):
            return factors.new_zeros(len(factors), view.shape[ROWS], self.rank)
        return self.first.prepared.backend.call("multiply", tensors, view, factors.contiguous())


def _piece_rows(stack: int, rank: int, device_type: str) -> int:
    return max(1, _PIECE.get(device_type, _PIECE["other"]) // (max(1, stack) * rank * 128)) * 128


def _peaks(matrices: Tensor) -> Tensor:
    if not matrices.numel():
        return matrices.new_zeros(len(matrices), 1, 1)
    if not matrices.is_cpu:  # one launch, where a CPU's loop is slow
        return torch.linalg.vector_norm(matrices, math.inf, dim=(1, 2), keepdim=True)
    return torch.maximum(matrices.amax((1, 2), keepdim=True), -matrices.amin((1, 2), keepdim=True))


def _copy_into(targets: list[Tensor], joined: Tensor) -> None:
    torch._foreach_copy_(targets, joined.reshape(len(targets), *targets[0].shape).unbind())
