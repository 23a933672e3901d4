"""The kernels. Each takes the table, the word at which its jobs begin, their count, and a compile-time `Form`.

With `F.fused` they also do the update of the small state between the passes. Without it they only read the gradient
(`project`) or only write the weight (`apply`). Every sum belongs to one program and has a fixed order.

With `F.sketches` the first pass keeps L and its peaks in the scratch space, and the second multiplies back.

With `F.clips` the first pass writes no state, but partial sums of squares. The second adds those up to the gradient's
norm, and from then on the gradient is multiplied by the clipping factor as it is read.
"""

import triton.language as tl

from .triton_addressing import (
    by_row,
    column_scales,
    grad_pointers,
    open_column_scales,
    open_matrix,
    rank_of,
    row_pointers,
    selection,
    split_index,
    state_pointers,
    thin_pointers,
    tile_mask,
    tile_place,
    tile_pointers,
    weight_pointers,
    within,
)
from .triton_packing import packed_pointers
from .triton_primitives import (
    DeviceFunction,
    add_up,
    largest,
    load_again,
    load_or_zero,
    loop_bound,
    narrow,
    product,
    widen,
)
from .triton_rules import (
    is_masked,
    low_rank_delta,
    move_weight,
    noise_indices,
    row_step,
    saturated,
    sign,
    stateful,
    tile_indices,
    update_row_subsets,
)
from .triton_table import (
    BASIS,
    CLIP,
    COLUMN_SCALE,
    COLUMNS,
    DELTA,
    DENOMINATOR,
    EXP_AVG,
    EXP_AVG_SQ,
    FACTOR,
    GRAD,
    GRAD_STRIDES,
    LOW,
    MASKS_ZEROS,
    MOMENT_START,
    NORM_COUNT,
    PARTIAL_LOW,
    PARTIAL_NORMS,
    PARTIAL_SQUARES,
    PULLED,
    ROWS,
    SIGN_FLOOR,
    SIGN_TOLERANCE,
    SKIP,
    SPAN,
    SPLITS,
    SQUARES,
    STATE_FREE_LR_SCALE,
    SUBSET_GUARD,
    SUBSET_SQ,
    find_job,
    is_skipped,
    multiple,
    number,
    pointer,
)

_LARGEST_FLOAT, _SMALLEST_FLOAT = tl.constexpr(3.4e38), tl.constexpr(2.0**-126)


@DeviceFunction
def elementwise_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """One tile's step, for every rule that has no matrix product."""
    job, index = find_job(table + start, count, F)
    if is_skipped(job):
        return
    place = tile_place(job, index, F)
    _elementwise_step(job, place, _row_scales(job, place, F), F)


@DeviceFunction
def row_norm_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """Both passes over a few contiguous rows, so that the second finds the gradient in the cache."""
    job, index = find_job(table + start, count, F)
    if is_skipped(job):
        return
    batch, row = split_index(index, tl.load(job + ROWS), F.block_rows)
    batch = batch.to(tl.int64)
    denominator = update_row_subsets(job, batch, row, _read_rows(job, batch, row, F), F)
    scales = by_row(1.0 / denominator, F)
    for column in range(0, loop_bound(tl.load(job + COLUMNS)), F.block_columns):
        _elementwise_step(job, (batch, row, column), scales, F)


@DeviceFunction
def row_sums_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """The first pass where there is no basis."""
    job, index = find_job(table + start, count, F)
    if F.fused and is_skipped(job):
        return
    batch, row = split_index(index, tl.load(job + ROWS), F.block_rows)
    batch = batch.to(tl.int64)
    _store_row_sums(job, batch, row, _read_rows(job, batch, row, F), F)


@DeviceFunction
def project_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """A block of L = G P, and the rows' sums of squares from the same read. Fused, it leaves D in place of L."""
    job, program = find_job(table + start, count, F)
    if F.fused and is_skipped(job):
        return
    rank = rank_of(job, F)
    index, slot = split_index(program, rank, F.block_rank)
    batch, row = split_index(index, tl.load(job + ROWS), F.block_rows)
    place = (batch.to(tl.int64), row, slot)
    CLIPS: tl.constexpr = F.fused and F.subsets == "rows" and not F.signed_remainder
    kept = tl.full((F.block_rows,), 1.0, tl.float32)
    span = (tl.full((), 0, tl.int64), tl.load(job + COLUMNS))
    if F.subsets == "rows" or F.signed_remainder:
        # Two loops, so that the blocks further along the rank pay for the squares only if they have to clip.
        if tl.where(slot == 0, 1.0, (number(job, SUBSET_GUARD) + number(job, MASKS_ZEROS)) * CLIPS) != 0:
            low, squares, _ = _project_block(job, place, span, True, F)
            if CLIPS:
                kept = _clip_rows(job, place, squares, F)
            else:
                _store_row_sums(job, place[0], row, squares, F)
        else:
            low, _, _ = _project_block(job, place, span, False, F)
    else:
        low, _, _ = _project_block(job, place, span, False, F)

    if F.sketches:
        tl.store(pointer(job, PARTIAL_NORMS, tl.float32, 1) + program, largest(largest(tl.abs(low), 1), 0))
    if F.block_rank < 128:
        _store_low(job, place, low, kept, F.block_rank, F)
    else:  # half at a time, or the moments would not fit in registers beside L
        left, right = tl.split(tl.permute(tl.reshape(low, (F.block_rows, 2, F.block_rank // 2)), (0, 2, 1)))
        _store_low(job, place, left, kept, F.block_rank // 2, F)
        _store_low(job, (place[0], row, slot + F.block_rank // 2), right, kept, F.block_rank // 2, F)


@DeviceFunction
def pull_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """A block of G^T L over the square of L's peak, and the columns' sums of squares from the same read."""
    job, index = find_job(table + start, count, F)
    rows = tl.load(job + ROWS)
    columns = tl.load(job + COLUMNS)
    rank = rank_of(job, F)
    index, slot = split_index(index, rank, F.block_rank)
    batch, column = split_index(index, columns, F.block_columns)
    batch = batch.to(tl.int64)
    peak = _peak_of_low(job, batch)
    inverse = 1.0 / peak
    grads = open_matrix(job, batch, GRAD, GRAD_STRIDES, F.grad, F)
    lows = pointer(job, LOW, tl.float32, F.rank_vector) + (batch * rows * rank + slot)
    in_rank = within(rank, slot, F.block_rank, F.rank_vector)[None, :]
    pulled = tl.full((F.block_columns, F.block_rank), 0.0, tl.float32)
    squares = _zero_tile(F)
    for row in range(0, loop_bound(rows), F.block_rows):
        mask = tile_mask(rows, columns, row, column, F)
        pointers = tile_pointers(job, grads, row, column, GRAD_STRIDES, F)
        grad = load_or_zero(pointers, mask)
        in_low = within(rows, row, F.block_rows, 1)[:, None] & in_rank
        low = load_or_zero(thin_pointers(lows + row * rank.to(tl.int64), rank, F.block_rows, F.block_rank), in_low)
        pulled = product(grad if F.transposed else tl.trans(grad), low * inverse, pulled, F.down_operands, F)
        wide = widen(load_again(pointers, mask))
        squares += wide * wide

    pulled *= inverse
    own = batch * columns + column
    lines, in_columns = tl.arange(0, F.block_columns), within(columns, column, F.block_columns, 1)
    if F.column_guard:
        pulled *= tl.sqrt(load_or_zero(pointer(job, COLUMN_SCALE, tl.float32, 1) + own + lines, in_columns))[:, None]
    first = pointer(job, PULLED, tl.float32, F.rank_vector) + (own * rank + slot)
    tl.store(thin_pointers(first, rank, F.block_columns, F.block_rank), pulled, in_columns[:, None] & in_rank)
    sums = pointer(job, SQUARES, tl.float32, 1) + (own + batch)  # each matrix's peak follows its squares
    column_squares = add_up(squares, 1 if F.transposed else 0)
    if slot == 0:
        tl.store(sums + lines, column_squares, in_columns)
    if column + slot == 0:
        tl.store(sums + columns, peak)


@DeviceFunction
def partial_project_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """What one span of the columns adds to a block of L, to the rows' sums of squares, and to the squared norm."""
    job, index = find_job(table + start, count, F)
    rank = rank_of(job, F)
    rows = tl.load(job + ROWS)
    block, slot = split_index(index, rank, F.block_rank)
    part, row = split_index(block, rows, F.block_rows)
    batch, split = split_index(part, tl.load(job + SPLITS), 1)
    first = multiple(split * tl.load(job + SPAN), F.block_columns)
    span = (first, tl.minimum(first + tl.load(job + SPAN), tl.load(job + COLUMNS)))
    place = (batch.to(tl.int64), row, slot)
    if slot == 0:
        low, squares, total = _project_block(job, place, span, True, F)
        sums, in_rows = row_pointers(job, part.to(tl.int64), row, PARTIAL_SQUARES, F)
        tl.store(sums, squares, in_rows)
        tl.store(pointer(job, PARTIAL_NORMS, tl.float32, 1) + block, total)
    else:
        low, _, _ = _project_block(job, place, span, False, F)
    lows, mask = _partial_low(job, (part.to(tl.int64), row, slot), F)
    tl.store(lows, low, mask)


@DeviceFunction
def update_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """Adds up the spans of a block, clips it, and goes on as the fused `project_kernel` does."""
    job, index = find_job(table + start, count, F)
    factor, skips = _find_factor(job, index)
    if skips:
        return
    index, slot = split_index(index, rank_of(job, F), F.block_rank)
    batch, row = split_index(index, tl.load(job + ROWS), F.block_rows)
    place = (batch.to(tl.int64), row, slot)
    splits = tl.load(job + SPLITS)
    low = tl.full((F.block_rows, F.block_rank), 0.0, tl.float32)
    squares = tl.full((F.block_rows,), 0.0, tl.float32)
    for split in range(loop_bound(splits)):
        lows, mask = _partial_low(job, (place[0] * splits + split, row, slot), F)
        low += load_or_zero(lows, mask)
        sums, in_rows = row_pointers(job, place[0] * splits + split, row, PARTIAL_SQUARES, F)
        squares += load_or_zero(sums, in_rows)
    squares = tl.minimum(squares, _LARGEST_FLOAT) * factor * factor  # the guard may scale a finite spike up
    kept = tl.full((F.block_rows,), 1.0, tl.float32)
    if F.subsets == "rows" and not F.signed_remainder:
        kept = _clip_rows(job, place, squares, F)
    elif slot == 0:
        _store_row_sums(job, place[0], row, squares, F)
    _store_low(job, place, low * factor, kept, F.block_rank, F)


@DeviceFunction
def partial_norm_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """What one tile adds to the squared norm, where there is no basis."""
    job, index = find_job(table + start, count, F)
    place = tile_place(job, index, F)
    mask = tile_mask(tl.load(job + ROWS), tl.load(job + COLUMNS), place[1], place[2], F)
    grad = widen(load_or_zero(grad_pointers(job, place, F), mask))
    tl.store(pointer(job, PARTIAL_NORMS, tl.float32, 1) + index, add_up(add_up(grad * grad, 1), 0))


@DeviceFunction
def factor_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    job, index = find_job(table + start, count, F)
    _find_factor(job, index)


@DeviceFunction
def sign_floor_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """For each row of one matrix, the larger of its own root mean square and the matrix's."""
    job, batch = find_job(table + start, count, F)
    if is_skipped(job):
        return
    rows = tl.load(job + ROWS)
    totals = tl.full((F.block_rows,), 0.0, tl.float32)
    for row in range(0, loop_bound(rows), F.block_rows):
        squares, mask = row_pointers(job, batch, row, SQUARES, F)
        totals += load_or_zero(squares, mask)
    mean_row = add_up(totals, 0) / rows.to(tl.float32)
    for row in range(0, loop_bound(rows), F.block_rows):
        squares, mask = row_pointers(job, batch, row, SQUARES, F)
        larger = tl.maximum(tl.load(squares, mask), mean_row, propagate_nan=tl.PropagateNan.ALL)
        floors, mask = row_pointers(job, batch, row, SIGN_FLOOR, F)
        tl.store(floors, tl.sqrt(larger / tl.load(job + COLUMNS).to(tl.float32)), mask)


@DeviceFunction
def apply_kernel(table: tl.tensor, start: tl.tensor, count: tl.tensor, F: tl.constexpr) -> None:
    """A tile of D P^T, and of L P^T for the remainder's sign, combined with G and written to W."""
    job, index = find_job(table + start, count, F)
    if is_skipped(job):
        return
    place = tile_place(job, index, F)
    mask = tile_mask(tl.load(job + ROWS), tl.load(job + COLUMNS), place[1], place[2], F)
    # These arrive while the product runs. Where the rule drops the remainder, the compiler drops the second load.
    weight = tl.load(weight_pointers(job, place, F), mask)
    grad = tl.load(grad_pointers(job, place, F), mask)
    change, kept = _lift_tile(job, place, F)
    grad = _clipped(job, grad, F)
    if F.column_guard:  # the gradient takes the root twice, which needs fewer registers than a root and a scale
        roots = tl.sqrt(column_scales(open_column_scales(job, place[0], F), place[2], F))
        grad *= roots

    if F.state_free == "sgd":
        change += grad * number(job, STATE_FREE_LR_SCALE)
        change = tl.where(is_masked(job, grad), 0.0, change)
    elif F.state_free == "sign":
        floors, in_rows = row_pointers(job, place[0], place[1], SIGN_FLOOR, F)
        floor = by_row(tl.load(floors, in_rows) * number(job, SIGN_TOLERANCE), F)
        remainder = grad - kept
        change += tl.where(tl.abs(remainder) <= floor, 0.0, sign(remainder)) * number(job, STATE_FREE_LR_SCALE)
    if F.column_guard:
        change *= roots
    if F.subsets == "rows":
        change *= _row_scales(job, place, F)
    move_weight(job, place, mask, weight, grad, change, F)
    if F.fused and F.subsets == "rows" and not F.signed_remainder:  # see `_clip_rows`
        waiting, in_rows = row_pointers(job, place[0], place[1], SQUARES, F)
        subsets, in_rows = row_pointers(job, place[0], place[1], SUBSET_SQ, F)
        if place[2] == 0:
            tl.store(subsets, tl.load(waiting, in_rows), in_rows)


@DeviceFunction
def _find_factor(job: tl.tensor, index: tl.tensor) -> tl.tuple:
    """What `Job.clip` says, and whether to skip. Each program finds the same, and a job's first stores it."""
    count = tl.load(job + NORM_COUNT)
    partials = pointer(job, PARTIAL_NORMS, tl.float32, 1) + tl.arange(0, 1024)
    totals = tl.full((1024,), 0.0, tl.float32)
    for first in range(0, loop_bound(count), 1024):
        totals += load_or_zero(partials + first, within(count, first, 1024, 1))
    clip = pointer(job, CLIP, tl.float32, 1)
    norm = tl.sqrt(add_up(totals, 0)) * tl.load(clip)
    factor = tl.minimum(tl.load(clip + 1) / (norm + tl.load(clip + 2)), tl.load(clip + 3)) * tl.load(clip)
    skips = tl.where(norm <= _LARGEST_FLOAT, 0, 1)
    if index == 0:
        tl.store(clip + 4, norm)
        tl.store(job.to(tl.pointer_type(tl.float32)) + FACTOR, factor)
        tl.store(pointer(job, SKIP, tl.int8, 1), skips.to(tl.int8))
    return factor, skips != 0


@DeviceFunction
def _peak_of_low(job: tl.tensor, batch: tl.tensor) -> tl.tensor:
    count = tl.load(job + NORM_COUNT)
    partials = pointer(job, PARTIAL_NORMS, tl.float32, 1) + batch * count + tl.arange(0, 1024)
    peaks = tl.full((1024,), _SMALLEST_FLOAT, tl.float32)
    for first in range(0, loop_bound(count), 1024):
        peaks = tl.maximum(peaks, load_or_zero(partials + first, within(count, first, 1024, 1)))
    return largest(peaks, 0)


@DeviceFunction
def _clipped(job: tl.tensor, grad: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return widen(grad) * number(job, FACTOR) if F.clips else widen(grad)


@DeviceFunction
def _partial_low(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Pointers and their mask. Each span of each matrix counts as one of the batch."""
    part, row, slot = place
    rows = tl.load(job + ROWS)
    rank = rank_of(job, F)
    first = pointer(job, PARTIAL_LOW, tl.float32, F.rank_vector) + ((part * rows + row) * rank + slot)
    mask = within(rows, row, F.block_rows, 1)[:, None] & within(rank, slot, F.block_rank, F.rank_vector)[None, :]
    return thin_pointers(first, rank, F.block_rows, F.block_rank), mask


@DeviceFunction
def _row_scales(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tensor:
    if F.subsets == "rows":
        denominators, mask = row_pointers(job, place[0], place[1], DENOMINATOR, F)
        scales = by_row(1.0 / tl.load(denominators, mask, other=1.0), F)
    else:
        scales = 1.0
    return scales


@DeviceFunction
def _elementwise_step(job: tl.tensor, place: tl.tuple, row_scales: tl.tensor, F: tl.constexpr) -> None:
    mask = tile_mask(tl.load(job + ROWS), tl.load(job + COLUMNS), place[1], place[2], F)
    weight = tl.load(weight_pointers(job, place, F), mask)
    grad = _clipped(job, tl.load(grad_pointers(job, place, F), mask), F)
    if F.column_guard:
        grad *= column_scales(open_column_scales(job, place[0], F), place[2], F)
    if F.subspace == "whole":
        moments = (
            packed_pointers(job, place, F) if F.packed_bits else state_pointers(job, place, EXP_AVG, F.exp_avg, F),
            state_pointers(job, place, EXP_AVG_SQ, F.exp_avg_sq, F),
            place,
        )
        change = stateful(job, grad, moments, mask, tile_indices(job, place, F), F)
    elif F.subspace == "empty":
        change = (sign(grad) if F.state_free == "sign" else grad) * number(job, STATE_FREE_LR_SCALE)
    else:
        change = _selected_change(job, place, mask, grad, F)
    if F.subsets == "rows":
        change *= row_scales
    move_weight(job, place, mask, weight, grad, change, F)


@DeviceFunction
def _selected_change(job: tl.tensor, place: tl.tuple, mask: tl.tensor, grad: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Each moment belongs to exactly one element of the gradient, so a selection needs no pass of its own."""
    slots, selected, offsets = selection(job, place, mask, F)
    if F.fused:
        moments = (pointer(job, EXP_AVG, F.exp_avg, 1) + offsets, pointer(job, EXP_AVG_SQ, F.exp_avg_sq, 1) + offsets)
        rows = by_row(tl.arange(0, F.block_rows), F)
        indices = noise_indices(job, (place[0], place[1], 0), rows, slots, MOMENT_START)
        low = saturated(grad)
        delta = low_rank_delta(job, (low, low), moments, selected, indices, F)
    else:
        delta = tl.load(pointer(job, DELTA, tl.float32, 1) + offsets, selected)
    if F.state_free == "sign":
        change = tl.where(selected, delta, sign(grad) * number(job, STATE_FREE_LR_SCALE))
    else:
        change = tl.where(selected, delta, 0.0)
        if F.state_free == "sgd":
            change += grad * number(job, STATE_FREE_LR_SCALE)
    return change


@DeviceFunction
def _zero_tile(F: tl.constexpr) -> tl.tensor:
    if F.transposed:
        zeros = tl.full((F.block_columns, F.block_rows), 0.0, tl.float32)
    else:
        zeros = tl.full((F.block_rows, F.block_columns), 0.0, tl.float32)
    return zeros


@DeviceFunction
def _read_rows(job: tl.tensor, batch: tl.tensor, row: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The rows' sums of squares. For `project`, a selection is copied to L on the way."""
    rows = tl.load(job + ROWS)
    columns = tl.load(job + COLUMNS)
    grads = open_matrix(job, batch, GRAD, GRAD_STRIDES, F.grad, F)
    if F.column_guard:
        scales = open_column_scales(job, batch, F)
    squares = _zero_tile(F)
    for column in range(0, loop_bound(columns), F.block_columns):
        mask = tile_mask(rows, columns, row, column, F)
        grad = _clipped(job, load_or_zero(tile_pointers(job, grads, row, column, GRAD_STRIDES, F), mask), F)
        if F.column_guard:
            grad *= column_scales(scales, column, F)
        squares += grad * grad
        if F.selects and not F.fused:
            _, selected, offsets = selection(job, (batch, row, column), mask, F)
            tl.store(pointer(job, LOW, tl.float32, 1) + offsets, grad, selected)
    return add_up(squares, 0 if F.transposed else 1)


@DeviceFunction
def _store_row_sums(job: tl.tensor, batch: tl.tensor, row: tl.tensor, squares: tl.tensor, F: tl.constexpr) -> None:
    if F.signed_remainder or (F.subsets == "rows" and not F.fused):
        sums, mask = row_pointers(job, batch, row, SQUARES, F)
        tl.store(sums, squares, mask)
    if F.subsets == "rows" and F.fused:
        denominators, mask = row_pointers(job, batch, row, DENOMINATOR, F)
        tl.store(denominators, update_row_subsets(job, batch, row, squares, F), mask)


@DeviceFunction
def _clip_rows(job: tl.tensor, place: tl.tuple, squares: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Every block along the rank reads `subset_sq`, so its new value waits in a buffer for the second pass."""
    subsets, mask = row_pointers(job, place[0], place[1], SUBSET_SQ, F)
    second, denominator, kept = row_step(job, tl.load(subsets, mask, other=1.0), squares, True)
    waiting, mask = row_pointers(job, place[0], place[1], SQUARES, F)
    denominators, mask = row_pointers(job, place[0], place[1], DENOMINATOR, F)
    if place[2] == 0:
        tl.store(waiting, second, mask)
        tl.store(denominators, denominator, mask)
    return kept


@DeviceFunction
def _project_block(
    job: tl.tensor, place: tl.tuple, span: tl.tuple, WITH_SQUARES: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """Over these columns: L, the rows' sums of squares under the guard, and the sum of all squares without it."""
    batch, row, slot = place
    rows = tl.load(job + ROWS)
    columns = tl.load(job + COLUMNS)
    rank = rank_of(job, F)
    grads = open_matrix(job, batch, GRAD, GRAD_STRIDES, F.grad, F)
    if F.column_guard:
        scales = open_column_scales(job, batch, F)
    basis = pointer(job, BASIS, F.basis, F.rank_vector) + (batch * columns * rank + slot)
    in_rank = within(rank, slot, F.block_rank, F.rank_vector)[None, :]
    low = tl.full((F.block_rows, F.block_rank), 0.0, tl.float32)
    squares = _zero_tile(F)
    unguarded = _zero_tile(F)
    for column in range(loop_bound(span[0]), loop_bound(span[1]), F.block_columns):
        mask = tile_mask(rows, columns, row, column, F)
        pointers = tile_pointers(job, grads, row, column, GRAD_STRIDES, F)
        grad = load_or_zero(pointers, mask)
        in_basis = within(columns, column, F.block_columns, 1)[:, None] & in_rank
        first = basis + column * rank.to(tl.int64)
        vectors = load_or_zero(thin_pointers(first, rank, F.block_columns, F.block_rank), in_basis)
        if F.column_guard:
            if WITH_SQUARES and F.clips:
                unguarded += widen(grad) * widen(grad)
            # The roots go into G, whose large columns they shrink. In P they would leave float16's range.
            roots = tl.sqrt(column_scales(scales, column, F))
            grad = widen(grad) * roots
        low = product(tl.trans(grad) if F.transposed else grad, vectors, low, F.down_operands, F)
        if WITH_SQUARES:
            # Under the guard the product reads a tile of its own, so one load serves both.
            wide = grad * roots if F.column_guard else widen(load_again(pointers, mask))
            squares += wide * wide
    total = add_up(add_up(unguarded if F.column_guard else squares, 1), 0)
    return low, add_up(squares, 0 if F.transposed else 1), total


@DeviceFunction
def _store_low(
    job: tl.tensor, place: tl.tuple, low: tl.tensor, kept: tl.tensor, WIDTH: tl.constexpr, F: tl.constexpr
) -> None:
    batch, row, slot = place
    rows = tl.load(job + ROWS)
    rank = rank_of(job, F)
    mask = within(rows, row, F.block_rows, 1)[:, None] & within(rank, slot, WIDTH, F.rank_vector)[None, :]
    offset = (batch * rows + row) * rank + slot
    if F.fused:
        low = saturated(low)
        moments = (
            thin_pointers(pointer(job, EXP_AVG, F.exp_avg, F.rank_vector) + offset, rank, F.block_rows, WIDTH),
            thin_pointers(pointer(job, EXP_AVG_SQ, F.exp_avg_sq, F.rank_vector) + offset, rank, F.block_rows, WIDTH),
        )
        block_rows = tl.arange(0, F.block_rows)[:, None]
        indices = noise_indices(job, place, block_rows, tl.arange(0, WIDTH)[None, :], MOMENT_START)
        enters = kept[:, None] != 0
        delta = low_rank_delta(job, (low, low * kept[:, None]), moments, mask & enters, indices, F)
        delta = tl.where(enters, delta, 0.0)
        deltas = thin_pointers(pointer(job, DELTA, F.scratch, F.rank_vector) + offset, rank, F.block_rows, WIDTH)
        tl.store(deltas, narrow(delta, F.scratch), mask)
    if F.signed_remainder or not F.fused:
        lows = thin_pointers(pointer(job, LOW, F.scratch, F.rank_vector) + offset, rank, F.block_rows, WIDTH)
        tl.store(lows, narrow(low, F.scratch), mask)


@DeviceFunction
def _lift_tile(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """D P^T, and L P^T or zeros."""
    batch, row, column = place
    rows = tl.load(job + ROWS)
    columns = tl.load(job + COLUMNS)
    rank = rank_of(job, F)
    basis = pointer(job, BASIS, F.basis, F.rank_vector) + (batch * columns + column) * rank
    deltas = pointer(job, DELTA, F.scratch, F.rank_vector) + (batch * rows + row) * rank
    lows = pointer(job, LOW, F.scratch, F.rank_vector) + (batch * rows + row) * rank
    in_rows = within(rows, row, F.block_rows, 1)[:, None]
    in_columns = within(columns, column, F.block_columns, 1)[:, None]
    change = _zero_tile(F)
    kept = _zero_tile(F)
    for slot in range(0, loop_bound(rank), F.block_rank):
        in_rank = within(rank, slot, F.block_rank, F.rank_vector)[None, :]
        vectors = load_or_zero(thin_pointers(basis + slot, rank, F.block_columns, F.block_rank), in_columns & in_rank)
        delta = load_or_zero(thin_pointers(deltas + slot, rank, F.block_rows, F.block_rank), in_rows & in_rank)
        change = _lift(delta, vectors, change, F)
        if F.signed_remainder:
            low = load_or_zero(thin_pointers(lows + slot, rank, F.block_rows, F.block_rank), in_rows & in_rank)
            kept = _lift(low, vectors, kept, F)
    return change, kept


@DeviceFunction
def _lift(small: tl.tensor, vectors: tl.tensor, total: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.transposed:
        total = product(vectors, tl.trans(small), total, F.up_operands, F)
    else:
        total = product(small, tl.trans(vectors), total, F.up_operands, F)
    return total
