"""Estimates the norm of a sum of gradients that are never in memory together.

The squared norm of the sum is the sum of the squared norms, which are measured whole, times a factor for how far the
gradients agree: 1 if they are unrelated, and their count if they are equal. That factor is taken from a fixed sample of
each tensor, which is small enough to add up.
"""

import functools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.sharding import Shard, local_grad
from frugal_opt.specs.rule import arithmetic_dtype
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS
from frugal_opt.stepping.entry import ParamEntry

_LEAST_SAMPLE = 4096


class Agreement:
    """Serves one step. Dicts go by a parameter's place in the optimizer."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._squares: dict[int, Tensor] = {}
        self._shards: dict[int, Shard] = {}

    def add(self, entries: list[ParamEntry]) -> None:
        places = [entry.index_in_optimizer for entry in entries]
        samples = [_sample_of(local_grad(entry.param)) for entry in entries]
        for entry, place, sample in zip(entries, places, samples, strict=True):
            if place not in self._sums:
                self._sums[place], self._squares[place] = torch.zeros_like(sample), sample.new_zeros(())
                self._shards[place] = entry.shard
        norms = torch._foreach_norm(samples)
        torch._foreach_add_([self._sums[place] for place in places], samples)
        torch._foreach_addcmul_([self._squares[place] for place in places], norms, norms)

    def factors(self, count: int, like: Tensor) -> Tensor:
        """For each of `count` parameters, the norm of its sum over the root of its summed squares."""
        alike: dict[Any, list[int]] = defaultdict(list)
        for place, total in sorted(self._sums.items()):
            alike[total.device, total.dtype, self._shards[place].groups].append(place)
        factors = [like.new_ones(())] * count
        for places, found in zip(alike.values(), lockstep.run(map(self._factors_of, alike.values())), strict=True):
            for place, factor in zip(places, found.to(like).unbind(), strict=True):
                factors[place] = factor
        return torch.stack(factors)

    def _factors_of(self, places: list[int]) -> Task[Tensor]:
        of_sums = torch.stack(torch._foreach_norm([self._sums[place] for place in places])).square_()
        both = torch.stack([of_sums, torch.stack([self._squares[place] for place in places])])
        of_sums, squares = yield from self._shards[places[0]].sum(both, BATCH, ROWS, COLUMNS)
        return torch.where(squares > 0, (of_sums / squares).sqrt_(), 1)


def _sample_of(grad: Tensor) -> Tensor:
    if not grad.is_contiguous():  # in the order of its memory, which spares a copy of the whole
        grad = grad.permute(sorted(range(grad.ndim), key=grad.stride, reverse=True))
    return grad.reshape(-1)[:: _stride_for(grad.shape)].to(arithmetic_dtype(grad.dtype), copy=True)


@functools.cache
def _stride_for(shape: tuple[int, ...]) -> int:
    """It meets every row and every column of a matrix, since a few of them often make up most of the norm."""
    size = math.prod(shape)
    stride = max(1, size // max((_LEAST_SAMPLE, *shape)))
    while math.gcd(stride, size) > 1:
        stride -= 1
    return stride
