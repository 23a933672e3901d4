"""Measures, unscales and clips gradients as they arrive, with no wait for the device."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.backends.job import CLIPPING_BACKEND
from frugal_opt.backward.agreement import Agreement
from frugal_opt.backward.clip_history import EPS, ClipHistory
from frugal_opt.backward.gradients import own_gradient, widen_gradient
from frugal_opt.backward.overflow import LossScale, Skips, is_not_finite
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.rule import arithmetic_dtype
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS
from frugal_opt.stepping import allocation
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry

CPU_PIECE, _TINY = 2**18, 2**11


class Clipper:
    """A step is `open`, any number of `take`, and `finish`. The result does not depend on the order of arrivals.

    Limits and norms are those of a whole step. One of k micro-batches counts at sqrt(k) times its norm, which is the
    norm of the sum if the others are as large and unrelated to it.
    """

    def __init__(self, max_grad_norm: float | None, clip: str) -> None:
        if clip not in ("global", "tensor"):
            raise ValueError(f"clip={clip!r} is not allowed. It must be 'global' or 'tensor'.")
        is_number = isinstance(max_grad_norm, Real) and not isinstance(max_grad_norm, bool)
        if max_grad_norm is not None and not (is_number and max_grad_norm > 0):
            raise ValueError(f"max_grad_norm={max_grad_norm!r} is not allowed. It must be None or a number above 0.")
        self._max_norm = None if max_grad_norm in (None, math.inf) else float(max_grad_norm or 0)
        self.history = ClipHistory(self._max_norm) if self._max_norm is not None and clip == "global" else None
        self.arguments = {"max_grad_norm": self._max_norm, "clip": clip}
        self.last_norm: Tensor | None = None
        self.skips = Skips()
        self.loss_scale: LossScale | None = None
        self._norms: list[Tensor] = []
        self._places: list[int] = []  # of each value in `_norms`, in a table of parameters by micro-steps
        self._clips: dict[Any, Tensor] = {}  # with the other norms, which kernels write
        self._agreement, self._parts = Agreement(), 1
        self._entries: list[ParamEntry] = []
        self._opened_for: Any = None
        self._zero = torch.zeros((), device="cpu")  # has the device and dtype in which the norms meet
        self._limits: tuple[Tensor, Tensor] | None = None
        self._limits_found = 0

    def open(self, entries: list[ParamEntry]) -> None:
        """Takes all of the optimizer's parameters."""
        self._entries = entries
        self.find_limits([entry.param for entry in entries])

    @torch.no_grad()
    def find_limits(self, params: list[Tensor]) -> None:
        """Calling it again within a step does nothing unless they have changed."""
        like = next((param for param in params if param.requires_grad), params[0])
        opened_for = [param.requires_grad for param in params], like.dtype, sharding.local(like).device
        if opened_for != self._opened_for:
            self._opened_for, self._zero = opened_for, _zero_for(like)
            self._limits = self.history.limits(params, self._zero) if self.history else None
            self._limits_found += 1

    @torch.no_grad()
    def take(self, context: StepContext, micro_batches: int) -> None:
        """Has these gradients measured, unscaled and clipped, or skipped: by their kernels, or else here, in place."""
        self._parts, entries = micro_batches, context.entries
        for entry in entries if self.loss_scale else ():
            if entry.param.grad is not None and entry.param.grad.dtype == torch.float16:
                widen_gradient(entry.param)
        grads = [sharding.local_grad(entry.param) for entry in entries]
        if {grad.layout for grad in grads} != {torch.strided}:
            allocation.check(entries)
        if micro_batches > 1:
            self._agreement.add(entries, grads)
        here = dict(enumerate(grads))
        # With no limit, only the ordinary kernels are sure to give the ordinary bits.
        for at in () if self._max_norm is None else _with_clipping_backend(entries):
            context.clips[at] = self._clips_on(here.pop(at).device)[self._place(context, at)]
            context.clipper = self._take_in_place
        self._take_in_place(context, here)

    def _place(self, context: StepContext, at: int) -> int:
        return context.entries[at].index_in_optimizer * self._parts + context.micro_steps[at].earlier

    @property
    def _inverse(self) -> Tensor | None:
        return self.loss_scale.inverse if self.loss_scale and not self.loss_scale.is_undone else None

    def _clips_on(self, device: torch.device) -> Tensor:
        """A `Job.clip` for each place, which says what `_factors` does."""
        if (key := (device, self._inverse is None, len(self._entries), self._limits_found)) not in self._clips:
            inverse, root = self._inverse, math.sqrt(self._parts)
            scale, caps = self._limits or (1.0, self._max_norm or 0.0)
            columns = 1.0 if inverse is None else inverse, caps / root, 0.0 if self._limits else EPS / root, scale
            clips = torch.zeros(len(self._entries), self._parts, 5, dtype=torch.float32, device=device)
            for column, value in zip(clips.permute(2, 1, 0), columns, strict=False):
                column.copy_(value) if isinstance(value, Tensor) else column.fill_(value)
            self._clips[key] = clips.view(-1, 5)
        return self._clips[key]

    def _take_in_place(self, context: StepContext, grads: dict[int, Tensor]) -> None:
        kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for at, grad in grads.items():
            entry = context.entries[at]
            # The whole shape, since every rank must group alike.
            kinds[entry.param.shape if grad.is_cpu else grad.device, grad.dtype, entry.shard.groups][at] = grad
        lockstep.run(self._take_alike(context, [*alike], [*alike.values()]) for alike in kinds.values())

    def _take_alike(self, context: StepContext, own: list[int], grads: list[Tensor]) -> Task[None]:
        entries = [context.entries[at] for at in own]
        norms, shard = _norms_of(grads), entries[0].shard
        if any(shard.groups):  # every rank must clip and skip alike
            norms = (yield from shard.sum(norms.square(), BATCH, ROWS, COLUMNS)).sqrt()
        inverse = None if self._inverse is None else self._inverse.to(norms)
        norms = norms if inverse is None else norms * inverse
        places = tuple([entry.index_in_optimizer for entry in entries])
        self._norms.append(norms)
        self._places += places if self._parts == 1 else [self._place(context, at) for at in own]
        if self._parts > 1:
            norms = norms * math.sqrt(self._parts)

        # On a CPU, flags and factors can be read with no wait. That spares the work where they change nothing.
        if not (norms.is_cpu and math.isfinite(sum(norms.tolist()))):
            for at, skip in zip(own, is_not_finite(norms).unbind(), strict=True):
                context.skips[at] = skip if not norms.is_cpu or skip.tolist() else None
        factors = self._factors(norms, places)
        if inverse is not None:
            factors = inverse.expand_as(norms) if factors is None else factors * inverse
        if factors is None:
            return
        distinct = {*factors.tolist()} if norms.is_cpu else ()
        if distinct != {1}:
            grads = [own_gradient(entry.param) for entry in entries]
            torch._foreach_mul_(grads, factors[0] if len(distinct) == 1 else factors.unbind())

    def _factors(self, norms: Tensor, places: tuple[int, ...]) -> Tensor | None:
        if self._limits is None:
            return None if self._max_norm is None else (self._max_norm / (norms + EPS)).clamp_(max=1.0)
        scale, caps = (limit.to(norms) for limit in self._limits)
        return torch.minimum(caps[_index(places, norms.device)] / norms, scale)

    @torch.no_grad()
    def finish(self, is_whole: bool = True) -> None:
        """Ends a step. A pass that was cut short has seen only some gradients, so it says nothing of their norm."""
        entries, self._entries, self.skips.in_last_step = self._entries, [], None
        if not (self._norms or self._clips):
            return
        found = self._zero.new_zeros(len(entries) * self._parts)
        if self._norms:
            places = _index(tuple(self._places), found.device)
            found.index_copy_(0, places, torch.cat([norms.to(found) for norms in self._norms]))
        for clips in self._clips.values():
            found[: len(clips)].add_(clips[: len(found), -1].to(found))
        agreement, self._agreement, self._norms, self._places, self._clips = self._agreement, Agreement(), [], [], {}
        by_part = found.view(-1, self._parts)
        self.skips.note(by_part.T, lambda place: entries[place].label)
        if not is_whole:
            return
        norms = largest = by_part[:, 0]
        if self._parts > 1:
            largest = by_part.amax(1) * math.sqrt(self._parts)
            norms = torch.linalg.vector_norm(by_part, dim=1) * agreement.factors(len(entries), found)
        self.last_norm = torch.linalg.vector_norm(norms)
        if self.history:
            self.history.learn(largest, self.last_norm)
            self._opened_for = None

    def restart(self, saved: Any, like: Tensor | None) -> None:
        """Goes on from what `history.saved()` gave."""
        self.finish(is_whole=False)
        self._opened_for = None
        latest = self.history.restore(saved) if self.history else None
        self.last_norm = None if latest is None or like is None else _zero_for(like).fill_(latest)


def _with_clipping_backend(entries: list[ParamEntry]) -> Iterator[int]:
    """Their places. The step may still call `clip_now`, and a gradient that is then copied must keep its strides."""
    for at, entry in enumerate(entries):
        name = entry.prepared.backend.backend if entry.prepared else entry.plan.moves and entry.backend().name
        grad = entry.param.grad if name == CLIPPING_BACKEND and entry.plan.moves else None
        if type(grad) is Tensor and grad.is_contiguous() and not grad.is_neg():
            yield at


def _zero_for(param: Tensor) -> Tensor:
    return torch.zeros((), dtype=arithmetic_dtype(param.dtype), device=sharding.local(param).device)


@functools.lru_cache(maxsize=1024)
def _index(places: tuple[int, ...], device: torch.device) -> Tensor:
    """It is kept, since most passes fill the same buckets."""
    return torch.tensor(places, device="cpu").to(device, non_blocking=True)


def _norms_of(grads: list[Tensor]) -> Tensor:
    """On a CPU they have one shape. There `_foreach_norm` is a loop, which costs more than copying tiny tensors."""
    dtype, size = arithmetic_dtype(grads[0].dtype), grads[0].numel()
    if grads[0].is_cpu and size <= _TINY:
        return torch.linalg.vector_norm(torch.stack(grads).reshape(len(grads), size), dim=1, dtype=dtype)
    return torch.stack([*map(norm_of, grads)] if grads[0].is_cpu else torch._foreach_norm(grads, 2, dtype))


def norm_of(tensor: Tensor) -> Tensor:
    """The 2-norm, in float32 or better. A GPU converts as it reads; a CPU would copy the whole tensor first."""
    if tensor.is_cpu and tensor.numel() > CPU_PIECE:
        outermost = max(range(tensor.ndim), key=lambda dim: (tensor.shape[dim] > 1, tensor.stride(dim)))
        length = max(1, CPU_PIECE * tensor.shape[outermost] // tensor.numel())
        pieces, dtype = tensor.split(length, outermost), arithmetic_dtype(tensor.dtype)
        if tensor.dtype != dtype and pieces[0].numel() <= CPU_PIECE:
            # One buffer for all: between the small results, glibc could not reuse the space of a copy for each.
            buffer = torch.empty_like(pieces[0], dtype=dtype)
            norms = [norm_of(buffer.narrow(outermost, 0, piece.shape[outermost]).copy_(piece)) for piece in pieces]
        else:
            norms = [norm_of(piece) for piece in pieces]
        tensor = torch.stack(norms)
    return torch.linalg.vector_norm(tensor, dtype=arithmetic_dtype(tensor.dtype))
