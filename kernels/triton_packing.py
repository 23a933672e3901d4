"""Momentum in 4 or 8 bits, in the layout of `frugal_opt.numerics.packing`.

A tile holds whole blocks of the stored rows, or all of a row that is shorter than a block.
"""

import torch
import triton.language as tl

from frugal_opt.numerics import packing

from .triton_addressing import within
from .triton_primitives import DeviceFunction, largest
from .triton_table import COLUMNS, EXP_AVG, EXP_AVG_SCALE, ROWS, multiple, pointer

BLOCK_SIZE = tl.constexpr(packing.BLOCK_SIZE)
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@DeviceFunction
def _entries(
    job: tl.tensor, place: tl.tuple, first: tl.tensor, GROUP: tl.constexpr, VECTOR: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """Pointers and their mask, for a contiguous tensor with an entry for every GROUP values of a stored row."""
    LINES: tl.constexpr = F.block_columns if F.transposed else F.block_rows
    WIDTH: tl.constexpr = ((F.block_rows if F.transposed else F.block_columns) + GROUP - 1) // GROUP
    lines = tl.load(job + (COLUMNS if F.transposed else ROWS))
    width = multiple((tl.load(job + (ROWS if F.transposed else COLUMNS)) + (GROUP - 1)) // GROUP, VECTOR)
    line = place[2] if F.transposed else place[1]
    at = multiple((place[1] if F.transposed else place[2]) // GROUP, VECTOR)
    starts = first + ((place[0] * lines + line) * width + at) + tl.arange(0, LINES).to(tl.int64) * width
    mask = within(lines, line, LINES, 1)[:, None] & within(width, at, WIDTH, VECTOR)[None, :]
    return starts[:, None] + tl.arange(0, WIDTH)[None, :], mask


@DeviceFunction
def packed_pointers(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Those of a tile's codes and of its scales, each with their mask."""
    VECTOR: tl.constexpr = (F.vector * F.packed_bits + 7) // 8
    codes, in_codes = _entries(job, place, pointer(job, EXP_AVG, tl.int8, VECTOR), 8 // F.packed_bits, VECTOR, F)
    scales, in_scales = _entries(job, place, pointer(job, EXP_AVG_SCALE, tl.float32, 1), BLOCK_SIZE, 1, F)
    return codes, in_codes, scales, in_scales


@DeviceFunction
def from_relative(stored: tl.tensor, second: tl.tensor) -> tl.tensor:
    return stored * tl.sqrt(tl.minimum(tl.maximum(second, TINY), LARGEST))


@DeviceFunction
def to_relative(momentum: tl.tensor, second: tl.tensor) -> tl.tensor:
    return momentum * tl.rsqrt(tl.maximum(second, TINY))


@DeviceFunction
def _in_blocks(tile: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0], BLOCKS, tile.shape[1] // BLOCKS))


@DeviceFunction
def load_packed(stored: tl.tuple, F: tl.constexpr) -> tl.tensor:
    codes = tl.load(stored[0], stored[1]).to(tl.int32)
    scales = tl.load(stored[2], stored[3])
    if F.packed_bits == 4:
        codes = tl.reshape(tl.join(((codes & 15) ^ 8) - 8, codes >> 4), (codes.shape[0], 2 * codes.shape[1]))
    return tl.reshape(_in_blocks(codes.to(tl.float32), scales.shape[1]) * scales[:, :, None], codes.shape)


@DeviceFunction
def store_packed(stored: tl.tuple, values: tl.tensor, mask: tl.tensor, noise: tl.tensor, F: tl.constexpr) -> None:
    TOP: tl.constexpr = 7.0 if F.packed_bits == 4 else 127.0
    blocks = _in_blocks(tl.where(mask, values, 0.0), stored[2].shape[1])
    # Magnitudes are compared as integers, among which NaN is the largest.
    scales = largest(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True) / TOP
    inverses = 1.0 / tl.maximum(scales, TINY, propagate_nan=tl.PropagateNan.ALL)
    levels = tl.reshape(blocks * inverses[:, :, None], values.shape) + noise.to(tl.float32) * (1 / 65536)
    codes = tl.floor(tl.where(levels == levels, tl.minimum(tl.maximum(levels, -TOP), TOP), 0.0)).to(tl.int32)
    if F.packed_bits == 4:
        even, odd = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
        codes = (even & 15) | (odd << 4)
    tl.debug_barrier()  # several warps may read a scale, and one overwrites it
    tl.store(stored[0], codes.to(tl.int8), stored[1])
    tl.store(stored[2], scales, stored[3])
