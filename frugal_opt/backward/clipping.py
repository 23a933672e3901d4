"""Measures and clips gradients as they arrive, with no full-size temporary and no wait for the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.backward.clip_history import EPS, ClipHistory
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.sharding import Shard
from frugal_opt.specs.rule import arithmetic_dtype
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS
from frugal_opt.stepping import preparation
from frugal_opt.stepping.record import ParameterRecord

_CPU_PIECE = 2**18

_Kind = tuple[torch.device, torch.dtype]


class Clipper:
    """A step is `open`, any number of `take`, and `finish`. The result does not depend on the order of arrivals."""

    def __init__(self, max_grad_norm: float | None, clip: str) -> None:
        if clip not in ("global", "tensor"):
            raise ValueError(f"clip={clip!r} is not allowed. It must be 'global' or 'tensor'.")
        is_number = isinstance(max_grad_norm, Real) and not isinstance(max_grad_norm, bool)
        if max_grad_norm is not None and not (is_number and max_grad_norm > 0):
            raise ValueError(f"max_grad_norm={max_grad_norm!r} is not allowed. It must be None or a number above 0.")
        self._max_norm = None if max_grad_norm in (None, math.inf) else float(max_grad_norm or 0)
        self.history = ClipHistory(self._max_norm) if self._max_norm is not None and clip == "global" else None
        self.last_norm: Tensor | None = None
        self.skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        self._norms: dict[int, Tensor] = {}
        self._count = 0
        self._opened_for: Any = None
        self._zero = torch.zeros((), device="cpu")  # has the device and dtype in which the norms meet
        self._limits: tuple[Tensor, Tensor] | None = None
        self._limits_by_kind: dict[_Kind, tuple[Tensor, Sequence[Tensor]]] = {}

    @torch.no_grad()
    def open(self, params: list[Tensor]) -> None:
        """Takes all of the optimizer's parameters. Calling it again does nothing unless they have changed."""
        like = next((param for param in params if param.requires_grad), params[0])
        opened_for = [param.requires_grad for param in params], like.dtype, sharding.local(like).device
        if opened_for == self._opened_for:
            return
        self._opened_for, self._count, self._zero = opened_for, len(params), _zero_for(like)
        self._limits = self.history.limits(params, self._zero) if self.history else None
        self._limits_by_kind.clear()

    @torch.no_grad()
    def take(self, records: list[ParameterRecord]) -> None:
        """Notes these gradients' norms, clips them in place, and sets `skip` where one is not finite."""
        for record in records:
            grad: Any = record.param.grad
            if grad.layout != torch.strided:
                preparation.check([record])
        norms = [norm_of(sharding.local_grad(record.param)) for record in records]
        if any(any(record.shard.groups) for record in records):  # every rank must clip and skip alike
            norms = lockstep.run(_whole_norm(record.shard, norm) for record, norm in zip(records, norms, strict=True))
        kinds: dict[_Kind, list[ParameterRecord]] = defaultdict(list)
        for record, norm in zip(records, norms, strict=True):
            self._norms[record.index_in_optimizer] = norm
            kinds[norm.device, norm.dtype].append(record)
        for kind, alike in kinds.items():
            self._clip(kind, alike)

    def _clip(self, kind: _Kind, records: list[ParameterRecord]) -> None:
        norms = _joined([self._norms[record.index_in_optimizer] for record in records])
        for record, skip in zip(records, _parted(_is_not_finite(norms)), strict=True):
            record.skip = skip
        if self._max_norm is None:
            return
        if self._limits is None:
            factors = (self._max_norm / (norms + EPS)).clamp_(max=1.0)
        else:
            if kind not in self._limits_by_kind:
                self._limits_by_kind[kind] = self._limits[0].to(*kind), self._limits[1].to(*kind).unbind()
            scale, caps = self._limits_by_kind[kind]
            factors = torch.minimum(_joined([caps[record.index_in_optimizer] for record in records]) / norms, scale)
        for record, factor in zip(records, _parted(factors), strict=True):
            sharding.local(record.param.grad).mul_(factor)

    @torch.no_grad()
    def finish(self, is_whole: bool = True) -> None:
        """Ends a step. A pass that was cut short has seen only some gradients, so it says nothing of their norm."""
        if not self._norms:
            return
        found, self._norms, zero = self._norms, {}, self._zero
        norms = torch.stack([found.get(index, zero).to(zero) for index in range(self._count)])
        self.skipped = self.skipped + _is_not_finite(norms).sum()
        if is_whole:
            self.last_norm = torch.linalg.vector_norm(norms)
            if self.history:
                self.history.learn(norms, self.last_norm)
                self._opened_for = None

    def restart(self, saved: Any, like: Tensor | None) -> None:
        """Goes on from what `history.saved()` gave."""
        self.finish(is_whole=False)
        self._opened_for = None
        latest = self.history.restore(saved) if self.history else None
        self.last_norm = None if latest is None or like is None else _zero_for(like).fill_(latest)


def _zero_for(param: Tensor) -> Tensor:
    return torch.zeros((), dtype=arithmetic_dtype(param.dtype), device=sharding.local(param).device)


def _is_not_finite(norms: Tensor) -> Tensor:
    return (norms < math.inf).logical_not_()  # half the kernels of `~isfinite`


def _joined(scalars: list[Tensor]) -> Tensor:
    return scalars[0] if len(scalars) == 1 else torch.stack(scalars)


def _parted(joined: Tensor) -> Sequence[Tensor]:
    return joined.unbind() if joined.ndim else (joined,)


def norm_of(tensor: Tensor) -> Tensor:
    """The 2-norm, in float32 or better. A GPU converts as it reads; a CPU would copy the whole tensor first."""
    if tensor.is_cpu and tensor.numel() > _CPU_PIECE:
        outermost = max(range(tensor.ndim), key=lambda dim: (tensor.shape[dim] > 1, tensor.stride(dim)))
        length = max(1, _CPU_PIECE * tensor.shape[outermost] // tensor.numel())
        pieces, dtype = tensor.split(length, outermost), arithmetic_dtype(tensor.dtype)
        if tensor.dtype != dtype and pieces[0].numel() <= _CPU_PIECE:
            # One buffer for all: between the small results, glibc could not reuse the space of a copy for each.
            buffer = torch.empty_like(pieces[0], dtype=dtype)
            norms = [norm_of(buffer.narrow(outermost, 0, piece.shape[outermost]).copy_(piece)) for piece in pieces]
        else:
            norms = [norm_of(piece) for piece in pieces]
        tensor = torch.stack(norms)
    return torch.linalg.vector_norm(tensor, dtype=arithmetic_dtype(tensor.dtype))


def _whole_norm(shard: Shard, norm: Tensor) -> Task[Tensor]:
    if not any(shard.groups):
        return norm
    return (yield from shard.sum(norm.square(), BATCH, ROWS, COLUMNS)).sqrt()
