"""Momentum in 4 or 8 bits, and weights with a correction, as in `frugal_opt.numerics.packing` and `.correction`.

A tile holds whole blocks of the stored rows, or all of a row that is shorter than a block.
"""

import torch
import triton.language as tl

from frugal_opt.numerics import correction, packing

from .triton_addressing import weight_pointers, within
from .triton_primitives import DeviceFunction, largest, narrow, widen
from .triton_table import COLUMNS, COMPENSATION, EXP_AVG, EXP_AVG_SCALE, ROWS, WEIGHT_SCALE, multiple, pointer

BLOCK_SIZE = tl.constexpr(packing.BLOCK_SIZE)
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
FRESH_CODE = tl.constexpr(correction.FRESH_CODE)
LEAST_CODE = tl.constexpr(correction.LEAST_CODE)
MOST_CODE = tl.constexpr(correction.MOST_CODE)
LEAST_SCALE = tl.constexpr(correction.LEAST_SCALE)
LEAST_BFLOAT16 = tl.constexpr(correction.LEAST_POWER[torch.bfloat16])
LEAST_FLOAT16 = tl.constexpr(correction.LEAST_POWER[torch.float16])
EXPONENT_BITS = tl.constexpr(correction.EXPONENT_BITS)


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
def _code_pointers(
    job: tl.tensor, place: tl.tuple, FIELD: tl.constexpr, BITS: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    VECTOR: tl.constexpr = (F.vector * BITS + 7) // 8
    return _entries(job, place, pointer(job, FIELD, tl.int8, VECTOR), 8 // BITS, VECTOR, F)


@DeviceFunction
def packed_pointers(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Those of a tile's codes and of its scales, each with their mask."""
    codes, in_codes = _code_pointers(job, place, EXP_AVG, F.packed_bits, F)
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
def _scaled(tile: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return tl.reshape(_in_blocks(tile, scales.shape[1]) * scales[:, :, None], tile.shape)


@DeviceFunction
def _peaks(tile: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Magnitudes are compared as integers, among which NaN is the largest."""
    return largest(_in_blocks(tile, BLOCKS).to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)


@DeviceFunction
def _load_codes(pointers: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    codes = tl.load(pointers, mask).to(tl.int32)
    if BITS == 4:
        codes = tl.reshape(tl.join(((codes & 15) ^ 8) - 8, codes >> 4), (codes.shape[0], 2 * codes.shape[1]))
    return codes.to(tl.float32)


@DeviceFunction
def _bytes_of(whole_numbers: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """0 for NaN."""
    codes = tl.where(whole_numbers == whole_numbers, whole_numbers, 0.0).to(tl.int32)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
        codes = (even & 15) | (odd << 4)
    return codes.to(tl.int8)


@DeviceFunction
def load_packed(stored: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return _scaled(_load_codes(stored[0], stored[1], F.packed_bits), tl.load(stored[2], stored[3]))


@DeviceFunction
def store_packed(stored: tl.tuple, values: tl.tensor, mask: tl.tensor, noise: tl.tensor, F: tl.constexpr) -> None:
    TOP: tl.constexpr = 7.0 if F.packed_bits == 4 else 127.0
    values = tl.where(mask, values, 0.0)
    scales = _peaks(values, stored[2].shape[1]) / TOP
    levels = _scaled(values, 1.0 / tl.maximum(scales, TINY, propagate_nan=tl.PropagateNan.ALL))
    levels += noise.to(tl.float32) * (1 / 65536)
    levels = tl.where(levels == levels, tl.minimum(tl.maximum(levels, -TOP), TOP), 0.0)
    codes = _bytes_of(tl.floor(levels), F.packed_bits)
    tl.debug_barrier()  # several warps may read a scale, and one overwrites it
    tl.store(stored[0], codes, stored[1])
    tl.store(stored[2], scales, stored[3])


@DeviceFunction
def _power(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The power of two that sets the spacing of 16-bit weights there."""
    power = (values.to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    return tl.maximum(power, LEAST_BFLOAT16 if F.weight == tl.bfloat16 else LEAST_FLOAT16)


@DeviceFunction
def _scale_pointers(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return _entries(job, place, pointer(job, WEIGHT_SCALE, tl.bfloat16, 1), BLOCK_SIZE, 1, F)


@DeviceFunction
def join_weight(job: tl.tensor, place: tl.tuple, visible: tl.tensor, F: tl.constexpr) -> tl.tensor:
    pointers, mask = _code_pointers(job, place, COMPENSATION, F.correction_bits, F)
    rest = _load_codes(pointers, mask, F.correction_bits) * (1 / 2**F.correction_bits)
    values = widen(visible)
    if F.weight == tl.int8:
        scales, in_scales = _scale_pointers(job, place, F)
        values = _scaled(values + rest, widen(tl.load(scales, in_scales)))
    else:
        rest *= 2.0 ** (-7 if F.weight == tl.bfloat16 else -10)
        values += rest * _power(values + rest * _power(values, F), F)
    return values


@DeviceFunction
def split_weight(
    job: tl.tensor, place: tl.tuple, mask: tl.tensor, values: tl.tensor, noise: tl.tensor, F: tl.constexpr
) -> None:
    FINE: tl.constexpr = 2.0**F.correction_bits
    values = tl.where(mask, values, 0.0)
    # A GPU's division is not exact. So each value is taken from a near multiple of its unit, which is.
    if F.weight == tl.int8:
        pointers, in_scales = _scale_pointers(job, place, F)
        scales = widen(tl.load(pointers, in_scales))
        peaks = _peaks(values, scales.shape[1])
        fresh = tl.maximum(peaks * (1 / FRESH_CODE), LEAST_SCALE, propagate_nan=tl.PropagateNan.ALL)
        suits = (peaks >= scales * LEAST_CODE) & (peaks <= scales * MOST_CODE) & in_scales
        scales = tl.where(suits, scales, widen(narrow(fresh, tl.bfloat16)))
        inverses = FINE / scales
        fine = tl.floor(_scaled(values, inverses) + 0.5)
        rest = _scaled(values - _scaled(fine, scales * (1 / FINE)), inverses)
    else:
        level = _power(values, F) * 2.0 ** (-7 if F.weight == tl.bfloat16 else -10)
        fine = tl.floor(values * (FINE / level) + 0.5)
        rest = (values - fine * (level * (1 / FINE))) * (FINE / level)
    fine += tl.floor(rest + noise.to(tl.float32) * (1 / 65536))
    whole = tl.floor(fine * (1 / FINE) + 0.5)
    visible = _bytes_of(whole, 8) if F.weight == tl.int8 else narrow(whole * level, F.weight)
    if F.correction_bits:
        corrections, in_corrections = _code_pointers(job, place, COMPENSATION, F.correction_bits, F)
        codes = _bytes_of(fine - whole * FINE, F.correction_bits)
        tl.debug_barrier()  # several warps may read a byte or a scale, and one overwrites it
        tl.store(corrections, codes, in_corrections)
    if F.weight == tl.int8:
        tl.store(pointers, narrow(scales, tl.bfloat16), in_scales)
    tl.store(weight_pointers(job, place, F), visible, mask)
