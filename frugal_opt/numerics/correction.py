"""A weight as a visible part, which the model reads, and a correction, which holds its next few bits.

    value = visible + correction * level / 2 ** bits           correction in [-2 ** bits / 2, 2 ** bits / 2)

A level is the spacing of the visible part. That is a 16-bit float, or in a packed weight an int8 code times the
bfloat16 scale of its run of 64 values. A new value is rounded once, to a multiple of `level / 2 ** bits`, and its
visible part is the level nearest to that. Corrections and runs lie along the stored rows, as in `packing`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from frugal_opt.numerics import packing

# A new scale gives the run's largest value this code. The run keeps it while that code stays between the other two.
FRESH_CODE, LEAST_CODE, MOST_CODE = 96, 48, 127
LEAST_SCALE = 2.0**-60
# Below these, the levels are evenly spaced. bfloat16's own would be subnormal in float32.
LEAST_POWER = {torch.bfloat16: 2.0**-100, torch.float16: 2.0**-14}
EXPONENT_BITS = 0x7F800000


class Parts(NamedTuple):
    visible: Tensor
    correction: Any  # None with no bits
    scales: Any = None  # of a packed weight


def join(parts: Parts, bits: int) -> Tensor:
    """The values, which float32 holds exactly."""
    values, columns = parts.visible.float(), parts.visible.shape[-1]
    if parts.correction is None:
        return values
    rest = packing.codes_of(parts.correction, columns, bits).float().mul_(2.0**-bits)
    if parts.scales is not None:
        return packing.scaled_(rest.add_(values), parts.scales.float())
    # Below a power of two the levels are half as far apart, so a first guess finds on which side the value lies.
    guess = _level(values, parts.visible.dtype).mul_(rest).add_(values)
    return values.addcmul_(rest, _level(guess, parts.visible.dtype))


def split(values: Tensor, dtype: torch.dtype, bits: int, noise: Tensor | int = 2**15) -> Parts:
    """Into 16-bit weights. With `noise` uniform in [0, 65536) the rounding has no bias, and else it is to nearest."""
    level = _level(values, dtype)
    levels, correction = _rounded(values / level, bits, noise)
    return Parts(levels.mul_(level).to(dtype), correction)


def rest_of(values: Tensor, dtype: torch.dtype, bits: int) -> Tensor:
    """The nearest correction for `values.to(dtype)`."""
    levels = (values - values.to(dtype)).div_(_level(values, dtype)).mul_(2**bits).round_()
    return packing.bytes_of(levels.nan_to_num_(0).clamp_(max=2**bits / 2 - 1).to(torch.int8), bits)


def pack(values: Tensor, bits: int, noise: Tensor | int = 2**15, scales: Tensor | None = None) -> Parts:
    """Into codes. Of the given `scales` it renews those that no longer suit their run, so nothing is clipped."""
    blocks = packing.blocks_of(values)
    peaks = blocks.abs().amax(-1)
    fresh = (peaks * (1 / FRESH_CODE)).clamp_(min=LEAST_SCALE).bfloat16()
    if scales is not None:
        fresh = torch.where(
            (peaks >= LEAST_CODE * scales.float()) & (peaks <= MOST_CODE * scales.float()), scales, fresh
        )
    levels, correction = _rounded((blocks / fresh[..., None].float()).flatten(-2)[..., : values.shape[-1]], bits, noise)
    return Parts(levels.nan_to_num_(0).to(torch.int8), correction, fresh)  # a run that is not finite shows in its scale


def repack(values: Tensor, old: Parts, bits: int) -> Parts:
    """A run that is unchanged keeps the bits that the dtype of `values` lacks.

    One that comes from another packed weight, as in DDP's broadcast, finds that one's scale beside the fresh one.
    """
    best = fresh = pack(values.float(), bits)
    scales = [(fresh.scales.view(torch.int16) + by).view(torch.bfloat16) for by in (-1, 1)]
    for parts in (*(pack(values.float(), bits, scales=each) for each in scales), fresh, old):
        differs = packing.blocks_of(join(parts, bits).to(values.dtype) != values).any(-1)
        masks = (differs.repeat_interleave(size, -1) for size in (packing.BLOCK_SIZE, 8 * bits, 1))
        choices = zip(masks, best, parts, strict=True)
        best = Parts(*(torch.where(mask[:, : one.shape[1]], one, other) for mask, one, other in choices))
    return best


def _level(values: Tensor, dtype: torch.dtype) -> Tensor:
    powers = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    return powers.clamp_(min=LEAST_POWER[dtype]).mul_(torch.finfo(dtype).eps)


def _rounded(levels: Tensor, bits: int, noise: Tensor | int) -> tuple[Tensor, Tensor | None]:
    """Whole levels and their corrections. It overwrites `levels`."""
    fine = levels.mul_(2**bits).floor()
    fine += levels.sub_(fine).add_(noise, alpha=2**-16).floor_()  # added to the whole value, the noise would be rounded
    if not bits:
        return fine, None
    whole = torch.mul(fine, 2.0**-bits, out=levels).add_(0.5).floor_()
    return whole, packing.bytes_of(fine.sub_(whole, alpha=2**bits).nan_to_num_(0).to(torch.int8), bits)
