"""The arithmetic of `frugal_opt.backends.reference` and `frugal_opt.numerics.rounding`, on one tile in registers."""

import triton.language as tl

from frugal_opt.backends import reference
from frugal_opt.numerics.rounding import STREAMS

from .triton_addressing import by_column, by_row, row_pointers, state_pointers, weight_pointers
from .triton_packing import from_relative, join_weight, load_packed, split_weight, store_packed, to_relative
from .triton_primitives import DeviceFunction, narrow, widen
from .triton_table import (
    BETA1,
    BETA2,
    COMPENSATION,
    CORRECTION1,
    CORRECTION2,
    DECAY,
    EPS,
    GAIN1,
    GAIN2,
    LR,
    MASKS_ZEROS,
    MAX_STEP,
    NESTEROV_SCALE,
    NOISE_KEY,
    SCALE,
    SQUARES,
    START,
    STATE_FREE_LR_SCALE,
    SUBSET_CORRECTION,
    SUBSET_GAIN,
    SUBSET_GUARD,
    SUBSET_KEEP,
    SUBSET_SQ,
    SUBSET_WEIGHT,
    number,
)

LOW_LIMIT = tl.constexpr(reference.LOW_LIMIT)
ROW_SPIKE = tl.constexpr(reference.ROW_SPIKE)
WEIGHT_STREAM = tl.constexpr(STREAMS["weight"])
EXP_AVG_STREAM = tl.constexpr(STREAMS["exp_avg"])
EXP_AVG_SQ_STREAM = tl.constexpr(STREAMS["exp_avg_sq"])
SUBSET_SQ_STREAM = tl.constexpr(STREAMS["subset_sq"])
COMPENSATION_STREAM = tl.constexpr(STREAMS["compensation"])


@DeviceFunction
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@DeviceFunction
def noise_indices(
    job: tl.tensor, place: tl.tuple, rows: tl.tensor, columns: tl.tensor, FIELD: tl.constexpr
) -> tl.tuple:
    """Indices in the whole tensor, modulo 2 ** 32. `rows` and `columns` count from `place`."""
    return (
        (tl.load(job + FIELD) + place[0]).to(tl.uint32),
        (tl.load(job + FIELD + 1) + place[1]).to(tl.uint32) + rows.to(tl.uint32),
        (tl.load(job + FIELD + 2) + place[2]).to(tl.uint32) + columns.to(tl.uint32),
    )


@DeviceFunction
def tile_indices(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tuple:
    rows = by_row(tl.arange(0, F.block_rows), F)
    return noise_indices(job, place, rows, by_column(tl.arange(0, F.block_columns), F), START)


@DeviceFunction
def _noise(job: tl.tensor, indices: tl.tuple, STREAM: tl.constexpr) -> tl.tensor:
    key = _mix(tl.load(job + NOISE_KEY).to(tl.uint32) + STREAM)
    return (_mix(_mix(key + indices[0]) + indices[1]) + _mix((key ^ 0xFFFFFFFF) + indices[2])) >> 16


@DeviceFunction
def _rounded(
    job: tl.tensor, values: tl.tensor, indices: tl.tuple, STREAM: tl.constexpr, DTYPE: tl.constexpr, NOISY: tl.constexpr
) -> tl.tensor:
    if NOISY and tl.bfloat16 == DTYPE:
        noise = _noise(job, indices, STREAM)
        bits = (values.to(tl.uint32, bitcast=True) + noise) & 0xFFFF0000
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return narrow(values, DTYPE)


@DeviceFunction
def sign(values: tl.tensor) -> tl.tensor:
    """0 for NaN, as in torch."""
    return tl.where(values > 0, 1.0, tl.where(values < 0, -1.0, 0.0))


@DeviceFunction
def is_masked(job: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(values == 0, number(job, MASKS_ZEROS), 0.0) != 0


@DeviceFunction
def saturated(low: tl.tensor) -> tl.tensor:
    return tl.where(low == low, tl.minimum(tl.maximum(low, -LOW_LIMIT), LOW_LIMIT), 0.0)


@DeviceFunction
def stateful(
    job: tl.tensor, grad: tl.tensor, moments: tl.tuple, mask: tl.tensor, indices: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Updates the moments behind these two tiles of pointers, and returns `scale` times the rule's direction.

    With packed bits, `packed_pointers` stand in for the first tile, and the tile's place follows the second.
    """
    SPANS_SUBSETS: tl.constexpr = F.subsets == "elements" or (F.subsets == "rows" and F.transposed)
    RELATIVE: tl.constexpr = F.packed_bits != 0 and (F.stateful == "adam" or (F.stateful == "sgdm" and SPANS_SUBSETS))
    stored = load_packed(moments[0], F) if F.packed_bits else tl.load(moments[0], mask)
    if F.stateful == "adam":
        before = widen(tl.load(moments[1], mask))
        second = before * number(job, BETA2) + number(job, GAIN2) * grad * grad
        tl.store(moments[1], _rounded(job, second, indices, EXP_AVG_SQ_STREAM, F.exp_avg_sq, F.stochastic_state), mask)
    elif RELATIVE:
        before, second = _subset_moments(job, grad, moments[2], mask, F)
    old = from_relative(stored, before) if RELATIVE else widen(stored)
    blend = old * number(job, BETA1) + grad * number(job, GAIN1)
    first = old * number(job, BETA2) + grad * number(job, GAIN2) if F.stateful == "lion" else blend
    if F.packed_bits:
        kept = to_relative(first, second) if RELATIVE else first
        store_packed(moments[0], kept, mask, _noise(job, indices, EXP_AVG_STREAM), F)
    else:
        tl.store(moments[0], _rounded(job, first, indices, EXP_AVG_STREAM, F.exp_avg, F.stochastic_state), mask)
    if F.stateful == "adam":
        denominator = tl.sqrt(second) * tl.rsqrt(number(job, CORRECTION2)) + number(job, EPS)
        direction = first / denominator * (number(job, SCALE) / number(job, CORRECTION1))
    elif F.stateful == "lion":
        direction = sign(blend) * number(job, SCALE)
    else:
        direction = first * (number(job, SCALE) / number(job, CORRECTION1))
        ahead = number(job, NESTEROV_SCALE)
        direction = tl.where(ahead == 0, direction, direction + grad * ahead)  # 0 times infinity would be NaN
    return direction


@DeviceFunction
def _subset_moments(job: tl.tensor, grad: tl.tensor, place: tl.tuple, mask: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """A tile's `subset_sq` before this step and after it."""
    if F.subsets == "elements":
        before = widen(tl.load(state_pointers(job, place, SUBSET_SQ, F.subset_sq, F), mask))
        after, _ = _shared_step_size(job, before, grad * grad)
    else:
        earlier, in_rows = row_pointers(job, place[0], place[1], SQUARES, F)
        later, in_rows = row_pointers(job, place[0], place[1], SUBSET_SQ, F)
        before, after = by_row(tl.load(earlier, in_rows), F), by_row(tl.load(later, in_rows), F)
    return before, after


@DeviceFunction
def low_rank_delta(
    job: tl.tensor, lows: tl.tuple, moments: tl.tuple, mask: tl.tensor, indices: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Takes L, and L as it enters the moments."""
    low, clipped = lows
    delta = stateful(job, clipped, moments, mask, indices, F)
    if F.state_free == "sgd":
        delta -= low * number(job, STATE_FREE_LR_SCALE)
    return delta


@DeviceFunction
def _shared_step_size(job: tl.tensor, stored: tl.tensor, squares: tl.tensor) -> tl.tuple:
    second = stored * number(job, SUBSET_KEEP) + squares * (number(job, SUBSET_GAIN) * number(job, SUBSET_WEIGHT))
    return second, _denominator(job, second)


@DeviceFunction
def _denominator(job: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.sqrt(second) * tl.rsqrt(number(job, SUBSET_CORRECTION)) + number(job, EPS)


@DeviceFunction
def row_step(job: tl.tensor, old: tl.tensor, squares: tl.tensor, CLIPS: tl.constexpr) -> tl.tuple:
    """Some rows' new `subset_sq`, their denominators, and what clipping leaves of their gradients."""
    own = tl.sqrt(squares * number(job, SUBSET_WEIGHT)) * number(job, SUBSET_GUARD)  # with no guard, 0 or NaN
    kept = tl.full(old.shape, 1.0, tl.float32)
    if CLIPS:
        limit = _denominator(job, old) * ROW_SPIKE
        is_spike = (own > limit) & (old > 0)
        root = limit / number(job, SUBSET_GUARD)
        squares = tl.where(is_spike, root * root / number(job, SUBSET_WEIGHT), squares)
        kept = tl.where(is_spike, limit / own, 1.0)
        kept = tl.where(is_masked(job, squares), 0.0, kept)
    second, denominator = _shared_step_size(job, old, squares)
    least = own + number(job, EPS)
    return second, tl.where(least > denominator, least, denominator), kept


@DeviceFunction
def update_row_subsets(
    job: tl.tensor, batch: tl.tensor, row: tl.tensor, squares: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Updates `subset_sq`, and returns the rows' denominators."""
    pointers, mask = row_pointers(job, batch, row, SUBSET_SQ, F)
    old = tl.load(pointers, mask, other=1.0)
    second, denominator, _ = row_step(job, old, squares, False)
    tl.debug_barrier()  # several warps read each of these few values, and one overwrites it
    tl.store(pointers, second, mask)
    if F.packed_bits != 0 and F.transposed:  # the second pass reads momentum that was stored relative to this
        earlier, mask = row_pointers(job, batch, row, SQUARES, F)
        tl.store(earlier, old, mask)
    return denominator


@DeviceFunction
def move_weight(
    job: tl.tensor,
    place: tl.tuple,
    mask: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    change: tl.tensor,
    F: tl.constexpr,
) -> None:
    indices = tile_indices(job, place, F)
    if F.subsets == "elements":
        subsets = state_pointers(job, place, SUBSET_SQ, F.subset_sq, F)
        second, denominator = _shared_step_size(job, widen(tl.load(subsets, mask)), grad * grad)
        change /= denominator
        tl.store(subsets, _rounded(job, second, indices, SUBSET_SQ_STREAM, F.subset_sq, F.stochastic_state), mask)
    change = tl.minimum(change, number(job, MAX_STEP), propagate_nan=tl.PropagateNan.ALL)
    change = tl.maximum(change, -number(job, MAX_STEP), propagate_nan=tl.PropagateNan.ALL)

    exact = join_weight(job, place, weight, F) if F.correction_bits else widen(weight)
    if F.compensated:
        compensations = state_pointers(job, place, COMPENSATION, F.compensation, F)
        exact += widen(tl.load(compensations, mask))
    exact = exact * number(job, DECAY) - change * number(job, LR)
    if F.correction_bits != 0 or (F.stochastic_weight and F.weight == tl.float16):
        split_weight(job, place, mask, exact, _noise(job, indices, WEIGHT_STREAM), F)
    else:
        stored = _rounded(job, exact, indices, WEIGHT_STREAM, F.weight, F.stochastic_weight)
        tl.store(weight_pointers(job, place, F), stored, mask)
    if F.compensated:
        lost = _rounded(job, exact - widen(stored), indices, COMPENSATION_STREAM, F.compensation, F.stochastic_state)
        tl.store(compensations, lost, mask)
