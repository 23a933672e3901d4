"""Momentum in 4 or 8 bits, in a layout that a kernel reads in one pass and that a shard of rows holds whole.

Each stored row is cut into blocks of 64 values, of which the last may be short. A block has one float32 scale, and

    value = code * scale        code in [-top, top], top = 7 or 127, scale = the block's largest magnitude / top

so nothing is clipped and zero is exact. Codes are two's complement, in int8. At 4 bits an even column takes the low
half of a byte and the next column the high half. Each row begins a new byte, and a half that is left over is zero.

Under `UpdateRule.relative_momentum` a value is the momentum over the root of its stored second moment.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_SIZE = 64
SCALES = "exp_avg_scale"


def widths(columns: int, bits: int) -> tuple[int, int]:
    """How many bytes of codes and how many scales these columns take."""
    return math.ceil(columns * bits / 8), math.ceil(columns / BLOCK_SIZE)


def unpack(codes: Tensor, scales: Tensor, columns: int, bits: int) -> Tensor:
    return scaled_(codes_of(codes, columns, bits).to(scales.dtype), scales)


def codes_of(stored: Tensor, columns: int, bits: int) -> Tensor:
    """One a byte."""
    return torch.stack([(stored << 4) >> 4, stored >> 4], dim=-1).flatten(-2)[..., :columns] if bits == 4 else stored


def bytes_of(codes: Tensor, bits: int) -> Tensor:
    """As they are stored."""
    if bits == 4:
        codes = pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
        codes = (codes[..., ::2] & 15) | (codes[..., 1::2] << 4)
    return codes


def scaled_(values: Tensor, scales: Any) -> Tensor:
    """Each block times its scale. It may overwrite `values`."""
    return blocks_of(values).mul_(scales[..., None]).flatten(-2)[..., : values.shape[-1]]


def pack(values: Tensor, noise: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales. `noise` is uniform in [0, 65536), which leaves the rounding without bias."""
    top, columns = 2 ** (bits - 1) - 1, values.shape[-1]
    blocks = blocks_of(values)
    scales = blocks.abs().amax(-1).div_(top)
    inverses = scales.clamp(min=torch.finfo(scales.dtype).tiny).reciprocal_()
    levels = (blocks * inverses[..., None]).flatten(-2)[..., :columns]
    # A block that is not finite keeps that in its scale.
    return bytes_of(
        levels.add_(noise, alpha=2**-16).floor_().nan_to_num_(0).clamp_(-top, top).to(torch.int8), bits
    ), scales


def to_relative_(momentum: Tensor, second: Tensor) -> Tensor:
    """Divides by the root of a second moment. Where that has overflowed, no momentum is left."""
    return momentum.div_(second.to(momentum.dtype).clamp(min=torch.finfo(momentum.dtype).tiny).sqrt_())


def from_relative_(stored: Tensor, second: Tensor) -> Tensor:
    limits = torch.finfo(stored.dtype)
    return stored.mul_(second.to(stored.dtype).clamp(limits.tiny, limits.max).sqrt_())


def blocks_of(values: Tensor) -> Tensor:
    missing = -values.shape[-1] % BLOCK_SIZE
    return (pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, BLOCK_SIZE))
