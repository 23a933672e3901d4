"""Measures, unscales and clips gradients as they arrive, with no wait for the device."""

import functools
import math
from collections import defaultdict
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from frugal_opt import sharding
from frugal_opt.backends import BackendChoice
from frugal_opt.backward.agreement import Agreement
from frugal_opt.backward.clip_history import EPS, ClipHistory
from frugal_opt.backward.gradients import own_gradient, widen_gradient
from frugal_opt.backward.overflow import LossScale, Skips, is_not_finite
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.rule import arithmetic_dtype
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry

CPU_PIECE = 2**18


class _Clips:
    """A `Job.clip` for each parameter and micro-step. It serves step after step, since its rows are slow to make."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device, count: int, parts: int) -> None:
        table = torch.zeros(count, parts, 5, dtype=torch.float32, device=device)
        self.rows, self.norms = table.view(-1, 5).unbind(), table.view(-1, 5)[:, -1]
        self._columns, self._root = table.permute(2, 1, 0).unbind(), math.sqrt(parts)
        self._values: tuple[Any, ...] = (None,) * 4

    def fill(self, *values: Tensor | float) -> None:
        """Takes the first four columns as they are for a whole step, and writes those that have changed."""
        for at, (value, old) in enumerate(zip(values, self._values, strict=True)):
            if value is not old:
                value, column = value / self._root if at in (1, 2) and self._root > 1 else value, self._columns[at]
                column.copy_(value) if isinstance(value, Tensor) else column.fill_(value)
        self._values = values


class Clipper:
    """A step is `open`, any number of `attach` and `clip`, and `finish`. The order of arrivals changes no result.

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
        self.last_norms: Tensor | None = None  # of each gradient
        self.skips = Skips()
        self.loss_scale: LossScale | None = None
        self._norms: list[Tensor] = []
        self._places: list[int] = []  # of each value in `_norms`, in a table of parameters by micro-steps
        self._clips: dict[Any, _Clips] = {}  # with the other norms, which kernels write
        self._last_clips: dict[Any, _Clips] = {}
        self._agreement, self._parts = Agreement(), 1
        self._entries: list[ParamEntry] = []
        self._zero = torch.zeros((), device="cpu")  # has the device and dtype in which the norms meet
        self._limits: tuple[Tensor, Tensor] | None = None

    def open(self, entries: list[ParamEntry], params: list[Tensor]) -> None:
        """Takes all of the optimizer's parameters."""
        self._entries = entries
        self.find_limits(params)

    def find_limits(self, params: list[Tensor]) -> None:
        self._zero = _zero_for(next((param for param in params if param.requires_grad), params[0]), self._zero)
        self._limits = self.history.limits(params, self._zero) if self.history else None

    def attach(self, context: StepContext, micro_batches: int) -> None:
        """Comes before their step, which calls `clip` once it knows its kernels."""
        self._parts, entries, context.clipper = micro_batches, context.entries, self
        for entry in entries if self.loss_scale else ():
            if entry.param.grad is not None and entry.param.grad.dtype == torch.float16:
                widen_gradient(entry.param)

    def clip(self, context: StepContext, by_kernels: dict[BackendChoice | None, list[int]]) -> None:
        """Has these gradients measured, unscaled and clipped, or skipped: by their kernels, or else in place."""
        if self._parts > 1:
            self._agreement.add(context.entries)
        places, rest = self._places_of(context), []
        for kernels, own in by_kernels.items():
            # Triton clips in kernels of its own, and with no limit a step must give the ordinary bits.
            if not kernels or (kernels.backend == "triton" and self._max_norm is None):
                rest += own
                continue
            rows, clips = self._clips_on(kernels.device).rows, context.clips
            for at in own:
                clips[at] = rows[places[at]]
        if rest:
            self.clip_in_place(context, sorted(rest))

    def _places_of(self, context: StepContext) -> list[int]:
        places = [entry.index_in_optimizer for entry in context.entries]
        if self._parts == 1:
            return places
        return [at * self._parts + part.earlier for at, part in zip(places, context.micro_steps, strict=True)]

    @property
    def _inverse(self) -> Tensor | None:
        return self.loss_scale.inverse if self.loss_scale and not self.loss_scale.is_undone else None

    def _clips_on(self, device: torch.device) -> _Clips:
        """They say what `_factors` does."""
        stream = device.type == "cpu" or torch.accelerator.current_stream(device)  # which sees only its own writes
        if (key := (device, len(self._entries), self._parts, stream)) not in self._clips:
            self._clips[key] = self._last_clips.get(key) or _Clips(*key[:3])
        inverse, (scale, caps) = self._inverse, self._limits or (1.0, self._max_norm or math.inf)
        self._clips[key].fill(1.0 if inverse is None else inverse, caps, 0.0 if self._limits else EPS, scale)
        return self._clips[key]

    def clip_in_place(self, context: StepContext, places: list[int]) -> None:
        kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for at in places:
            grad = sharding.local_grad(context.entries[at].param)
            kinds[grad.device, grad.dtype, context.entries[at].shard.groups][at] = grad
        lockstep.run(self._clip_alike(context, [*alike], [*alike.values()]) for alike in kinds.values())

    def _clip_alike(self, context: StepContext, own: list[int], grads: list[Tensor]) -> Task[None]:
        entries = [context.entries[at] for at in own]
        norms, shard = _norms_of(grads), entries[0].shard
        if any(shard.groups):  # every rank must clip and skip alike
            norms = (yield from shard.sum(norms.square(), BATCH, ROWS, COLUMNS)).sqrt()
        inverse = None if self._inverse is None else self._inverse.to(norms)
        norms = norms if inverse is None else norms * inverse
        self._norms.append(norms)
        self._places += self._places_of(context.select(own))
        if self._parts > 1:
            norms = norms * math.sqrt(self._parts)

        # On a CPU, flags and factors can be read with no wait. That spares the work where they change nothing.
        if not (norms.is_cpu and math.isfinite(sum(norms.tolist()))):
            for at, skip in zip(own, is_not_finite(norms).unbind(), strict=True):
                context.skips[at] = skip if not norms.is_cpu or skip.tolist() else None
        factors = self._factors(norms, entries)
        if inverse is not None:
            factors = inverse.expand_as(norms) if factors is None else factors * inverse
        if factors is not None and not (norms.is_cpu and {*factors.tolist()} == {1}):
            torch._foreach_mul_([own_gradient(entry.param) for entry in entries], factors.unbind())

    def _factors(self, norms: Tensor, entries: list[ParamEntry]) -> Tensor | None:
        if self._limits is None:
            return None if self._max_norm is None else (self._max_norm / (norms + EPS)).clamp_(max=1.0)
        scale, caps = (limit.to(norms) for limit in self._limits)
        places = _index(tuple([entry.index_in_optimizer for entry in entries]), norms.device)
        return torch.minimum(caps[places] / norms, scale)

    def finish(self, is_whole: bool = True) -> None:
        """Ends a step. A pass that was cut short has seen only some gradients, so it says nothing of their norm."""
        entries, self._entries, self.last_norms = self._entries, [], None
        if not (self._norms or self._clips):
            return
        norms = largest = self.last_norms = self._take_norms(len(entries) * self._parts)
        agreement, self._agreement = self._agreement, Agreement()
        self.skips.note(norms, entries)
        if not is_whole:
            return
        if self._parts > 1:
            by_part = norms.view(-1, self._parts)
            largest = by_part.amax(1) * math.sqrt(self._parts)
            norms = torch.linalg.vector_norm(by_part, dim=1) * agreement.factors(len(entries), norms)
        self.last_norm = torch.linalg.vector_norm(norms)
        if self.history:
            self.history.learn(largest, self.last_norm)

    def _take_norms(self, count: int) -> Tensor:
        """All of the step's, by their places."""
        found = [clips.norms.to(self._zero, copy=True) for clips in self._clips.values()]
        for clips in self._clips.values():
            clips.norms.zero_()
        if self._norms:
            places, norms = tuple(self._places), torch.cat([norms.to(self._zero) for norms in self._norms])
            found.append(norms.new_zeros(count).index_copy_(0, _index(places, norms.device), norms))
        self._norms, self._places, self._clips, self._last_clips = [], [], {}, self._clips
        # Groups may have been added within the step.
        found = [each if len(each) == count else F.pad(each, (0, count - len(each))) for each in found]
        return functools.reduce(torch.add, found)

    def restart(self, saved: Any, like: Tensor | None) -> None:
        """Goes on from what `history.saved()` gave."""
        self.finish(is_whole=False)
        latest = self.history.restore(saved) if self.history else None
        self.last_norm = None
        if latest is not None and like is not None:
            self.last_norm = torch.full_like(_zero_for(like, self._zero), latest)


def _zero_for(param: Tensor, known: Tensor) -> Tensor:
    dtype, device = arithmetic_dtype(param.dtype), sharding.local(param).device
    return known if (known.dtype, known.device) == (dtype, device) else torch.zeros((), dtype=dtype, device=device)


@functools.lru_cache(maxsize=1024)
def _index(places: tuple[int, ...], device: torch.device) -> Tensor:
    """It is kept, since most passes fill the same buckets."""
    return torch.tensor(places, device="cpu").to(device, non_blocking=True)


def _norms_of(grads: list[Tensor]) -> Tensor:
    dtype = arithmetic_dtype(grads[0].dtype)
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
