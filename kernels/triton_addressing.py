"""Where a tile's elements lie.

Rows and columns are the view's, but a tile of the weight always has the stored orientation: its second axis runs along
memory. A `place` is the tile's (batch, first row, first column) in 64 bits, so only indices within a tile have 32.
"""

import triton.language as tl

from .triton_primitives import DeviceFunction, load_or_zero
from .triton_table import (
    COLUMN_SCALE,
    COLUMNS,
    GRAD,
    GRAD_STRIDES,
    INNER_DIMENSIONS,
    RANK,
    ROWS,
    SHIFTS,
    SLOTS,
    STATE_STRIDES,
    WEIGHT,
    WEIGHT_STRIDES,
    WHOLE_COLUMNS,
    multiple,
    pointer,
)


@DeviceFunction
def split_index(index: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Takes the fastest axis off a program's index: what is left of it, and where on that axis the block begins."""
    blocks = ((size + (BLOCK - 1)) // BLOCK).to(tl.int32)
    rest = index // blocks
    return rest, (index - rest * blocks).to(tl.int64) * BLOCK


@DeviceFunction
def tile_place(job: tl.tensor, index: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Consecutive programs take tiles that are neighbours in memory."""
    if F.transposed:
        index, row = split_index(index, tl.load(job + ROWS), F.block_rows)
        batch, column = split_index(index, tl.load(job + COLUMNS), F.block_columns)
    else:
        index, column = split_index(index, tl.load(job + COLUMNS), F.block_columns)
        batch, row = split_index(index, tl.load(job + ROWS), F.block_rows)
    return batch.to(tl.int64), row, column


@DeviceFunction
def by_row(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """One value a row, in a shape that broadcasts over a tile."""
    return values[None, :] if F.transposed else values[:, None]


@DeviceFunction
def by_column(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return values[:, None] if F.transposed else values[None, :]


@DeviceFunction
def within(size: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK) < multiple(tl.minimum(size - first, BLOCK).to(tl.int32), VECTOR)


@DeviceFunction
def tile_mask(rows: tl.tensor, columns: tl.tensor, row: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tensor:
    in_rows = within(rows, row, F.block_rows, F.vector if F.transposed else 1)
    in_columns = within(columns, column, F.block_columns, 1 if F.transposed else F.vector)
    return by_row(in_rows, F) & by_column(in_columns, F)


@DeviceFunction
def open_matrix(
    job: tl.tensor, batch: tl.tensor, FIELD: tl.constexpr, STRIDES: tl.constexpr, DTYPE: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """A matrix's first element and the stride of its stored rows. Loops take this from the table only once."""
    first = pointer(job, FIELD, DTYPE, F.vector) + batch * multiple(tl.load(job + STRIDES), F.vector)
    return first, multiple(tl.load(job + STRIDES + 1), F.vector)


@DeviceFunction
def tile_pointers(
    job: tl.tensor, matrix: tl.tuple, row: tl.tensor, column: tl.tensor, STRIDES: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    first, stride = matrix
    lines = tl.arange(0, F.block_columns if F.transposed else F.block_rows).to(tl.int64) * stride
    along = tl.arange(0, F.block_rows if F.transposed else F.block_columns)
    first += (column if F.transposed else row) * stride
    if F.inner_dimensions == 0 or STRIDES == STATE_STRIDES:
        first += row if F.transposed else column
    else:
        index = along.to(tl.int64) + (row if F.transposed else column)
        along = tl.full(index.shape, 0, tl.int64)
        for depth in tl.static_range(tl.constexpr(F.inner_dimensions)):
            dimension = job + INNER_DIMENSIONS + 3 * depth
            step = tl.load(dimension + (1 if STRIDES == WEIGHT_STRIDES else 2))
            if depth == F.inner_dimensions - 1:
                along += index * step
            else:
                size = tl.load(dimension)
                along += index % size * step
                index //= size
    return (first + lines)[:, None] + along[None, :]


@DeviceFunction
def weight_pointers(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tensor:
    matrix = open_matrix(job, place[0], WEIGHT, WEIGHT_STRIDES, F.weight, F)
    return tile_pointers(job, matrix, place[1], place[2], WEIGHT_STRIDES, F)


@DeviceFunction
def grad_pointers(job: tl.tensor, place: tl.tuple, F: tl.constexpr) -> tl.tensor:
    matrix = open_matrix(job, place[0], GRAD, GRAD_STRIDES, F.grad, F)
    return tile_pointers(job, matrix, place[1], place[2], GRAD_STRIDES, F)


@DeviceFunction
def state_pointers(
    job: tl.tensor, place: tl.tuple, FIELD: tl.constexpr, DTYPE: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """For state that is shaped like the weight."""
    matrix = open_matrix(job, place[0], FIELD, STATE_STRIDES, DTYPE, F)
    return tile_pointers(job, matrix, place[1], place[2], STATE_STRIDES, F)


@DeviceFunction
def row_pointers(job: tl.tensor, batch: tl.tensor, row: tl.tensor, FIELD: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """Pointers and their mask, for a float32 tensor of shape (batch, rows)."""
    rows = tl.load(job + ROWS)
    first = pointer(job, FIELD, tl.float32, 1) + (batch * rows + row)
    return first + tl.arange(0, F.block_rows), within(rows, row, F.block_rows, 1)


@DeviceFunction
def open_column_scales(job: tl.tensor, batch: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """A matrix's first scale under the column guard, and their count. Loops take this from the table only once."""
    columns = multiple(tl.load(job + COLUMNS), 1 if F.transposed else F.vector)
    return pointer(job, COLUMN_SCALE, tl.float32, 1 if F.transposed else F.vector) + batch * columns, columns


@DeviceFunction
def column_scales(scales: tl.tuple, column: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Those of one tile, in a shape that broadcasts over it."""
    first, columns = scales
    mask = within(columns, column, F.block_columns, 1 if F.transposed else F.vector)
    return by_column(load_or_zero(first + column + tl.arange(0, F.block_columns), mask), F)


@DeviceFunction
def thin_pointers(first: tl.tensor, rank: tl.tensor, LINES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """A block of a contiguous matrix that has `rank` columns: the basis, the moments, L or D."""
    return first + (tl.arange(0, LINES)[:, None] * rank + tl.arange(0, WIDTH)[None, :])


@DeviceFunction
def rank_of(job: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return multiple(tl.load(job + RANK).to(tl.int32), F.rank_vector)


@DeviceFunction
def selection(job: tl.tensor, place: tl.tuple, mask: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """For each element: its slot, whether it is in the subspace, and its offset in a (batch, rows, rank) tensor."""
    batch, row, column = place
    rows = tl.load(job + ROWS)
    columns = tl.load(job + COLUMNS)
    rank = tl.load(job + RANK).to(tl.int32)
    first_slot = pointer(job, SLOTS, tl.int32, 1) + (batch * columns + column)
    slots = tl.load(first_slot + tl.arange(0, F.block_columns), within(columns, column, F.block_columns, 1), other=0)
    slots = by_column(slots, F)
    if F.subspace == "coordinates":
        first_shift = pointer(job, SHIFTS, tl.int32, 1) + (batch * rows + row)
        shifts = tl.load(first_shift + tl.arange(0, F.block_rows), within(rows, row, F.block_rows, 1), other=0)
        slots = slots - tl.load(job + WHOLE_COLUMNS).to(tl.int32) + by_row(shifts, F)
        slots = tl.where(slots < 0, slots + tl.load(job + WHOLE_COLUMNS).to(tl.int32), slots)
    lines = (batch * rows + row + tl.arange(0, F.block_rows)) * rank
    return slots, mask & (slots < rank), by_row(lines, F) + slots
