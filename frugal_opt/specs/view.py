"""How a parameter of any shape is seen as a batch of matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

MIN_MATRIX_SIDE = 32

BATCH, ROWS, COLUMNS = 0, 1, 2
Triple = tuple[int, int, int]
Item = TypeVar("Item")


def is_stack(shape: Sequence[int]) -> bool:
    """Tells stacked experts (count, out, in) from a 1-D convolution (out, in, width)."""
    return len(shape) == 3 and min(shape[1:]) >= min(shape[0], MIN_MATRIX_SIDE)


def matrix_shape(shape: Sequence[int]) -> Triple:
    """(batch, rows, columns) in stored orientation. A convolution kernel is (out, everything else)."""
    if is_stack(shape):
        return shape[0], shape[1], shape[2]
    if len(shape) < 2:
        return 1, 1, math.prod(shape)
    return 1, shape[0], math.prod(shape[1:])


def swap(triple: tuple[Item, Item, Item]) -> tuple[Item, Item, Item]:
    return triple[BATCH], triple[COLUMNS], triple[ROWS]


class View(NamedTuple):
    """The working orientation of a parameter, and the box of it that this process holds.

    A subspace always contracts the columns of this view.
    """

    shape: Triple
    transposed: bool
    start: Triple
    whole: Triple

    @classmethod
    def unsharded(cls, stored_shape: Sequence[int], transposed: bool, is_stack: bool = False) -> "View":
        batch, rows, columns = stored_shape if is_stack else matrix_shape(stored_shape)
        shape = (batch, columns, rows) if transposed else (batch, rows, columns)
        return cls(shape, transposed, (0, 0, 0), shape)

    @property
    def stored(self) -> Triple:
        batch, rows, columns = self.shape
        return (batch, columns, rows) if self.transposed else self.shape

    def swapped(self) -> "View":
        """The other orientation of the same tensor."""
        return View(swap(self.shape), not self.transposed, swap(self.start), swap(self.whole))

    def of(self, tensor: Tensor) -> Tensor:
        """`tensor` in this orientation. It is a copy only where strides cannot express it, as for channels-last."""
        matrices = tensor.reshape(self.stored)
        return matrices.mT if self.transposed else matrices

    def write_back(self, tensor: Tensor, matrices: Tensor) -> None:
        """Completes an in-place change of `matrices = self.of(tensor)`."""
        if matrices.data_ptr() != tensor.data_ptr():
            tensor.copy_((matrices.mT if self.transposed else matrices).reshape(tensor.shape))


Piece = tuple[slice, slice]


def piece_size(device: str) -> int:
    """A CPU wants a piece to stay in cache, and a GPU wants few launches."""
    return 2**19 if device == "cpu" else 2**24


def pieces(matrices: Tensor, multiple: int = 1) -> list[Piece]:
    """Cuts a batch of matrices into runs of whole rows, a `multiple` of them, so that temporaries stay small."""
    batch, rows, columns = matrices.shape
    limit = piece_size(matrices.device.type)
    row_count = math.ceil(max(1, min(rows, limit // max(1, columns))) / multiple) * multiple
    batch_count = max(1, limit // max(1, rows * columns))
    return [
        (slice(first, first + batch_count), slice(row, row + row_count))
        for first in range(0, batch, batch_count)
        for row in range(0, rows, row_count)
    ]
