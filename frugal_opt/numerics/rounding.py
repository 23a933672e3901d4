"""Stochastic rounding to bfloat16, with noise that every backend and every shard can reproduce.

In unsigned 32-bit arithmetic, the noise of element (b, i, j) of a whole tensor is

    k = mix(key + stream)
    noise = (mix(mix(k + b) + i) + mix(~k + j)) >> 16

It is uniform and pairwise independent, and costs one addition an element. The noise is added to the bits of the
float32 value, and the low 16 bits are dropped.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from frugal_opt.specs.view import Triple

STREAMS = {"weight": 0, "exp_avg": 1, "exp_avg_sq": 2, "subset_sq": 3, "compensation": 4}

Bits = TypeVar("Bits", int, Tensor)

_MASK = 0xFFFFFFFF
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def mix(value: Bits) -> Bits:
    """An integer hash on 32 bits. Tensors are int64, so that no product overflows."""
    value = value & _MASK
    value = ((value ^ (value >> 16)) * _MULTIPLIERS[0]) & _MASK
    value = ((value ^ (value >> 15)) * _MULTIPLIERS[1]) & _MASK
    return value ^ (value >> 15)


def noise(shape: Sequence[int], start: Triple, key: int, name: str, device: torch.device) -> Tensor:
    """Integers in [0, 65536) for the box of `shape` that begins at `start`."""
    batches, rows, columns = (torch.arange(at, at + size, device=device) for at, size in zip(start, shape, strict=True))
    stream_key = mix(key + STREAMS[name])
    by_row = mix(mix(batches + stream_key)[:, None] + rows).to(torch.int32)
    by_column = mix(columns + (~stream_key & _MASK)).to(torch.int32)
    return (by_row[:, :, None] + by_column).bitwise_right_shift_(16).bitwise_and_(0xFFFF)


def round_stochastically(value: Tensor, start: Triple, key: int, name: str) -> Tensor:
    """The float32 `value` moved to one of its two bfloat16 neighbours, without bias."""
    bits = noise(value.shape, start, key, name, value.device)
    rounded = bits.add_(value.view(torch.int32)).bitwise_and_(-65536).view(torch.float32)
    # Noise could carry a NaN's payload into its sign bit and turn it into a zero.
    return torch.where(value.isnan(), value, rounded)
