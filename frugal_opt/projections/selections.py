"""Subspaces that select columns or single coordinates."""

import torch
from torch import Tensor

from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.gradient import Gradient
from frugal_opt.projections.orders import ring
from frugal_opt.projections.traits import LowRank
from frugal_opt.specs.rule import Subspace
from frugal_opt.specs.view import COLUMNS, MIN_MATRIX_SIDE, ROWS


class _Selection(LowRank):
    subspace: Subspace = "columns"

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return 4 * (rows + columns)

    @staticmethod
    def _slots(preferred: Tensor, rank: int) -> dict[str, Tensor]:
        """Selects the first `rank` columns that `preferred` lists."""
        places = torch.arange(rank, device=preferred.device).expand(len(preferred), rank)
        return {"slots": torch.full_like(preferred, rank).scatter_(1, preferred[:, :rank].sort().values, places)}


class LargestColumns(_Selection):
    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        squares = gradient.zeros(gradient.columns)
        for piece, values in gradient.scaled_pieces():
            squares[piece[0], gradient.local_columns] += values.square().sum(1)
        squares = yield from gradient.shard.sum(squares, ROWS, COLUMNS)
        return self._slots(squares.argsort(dim=1, descending=True, stable=True), rank)


class RandomColumns(_Selection):
    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        yield from ()
        return self._slots(gradient.permutations(gradient.columns), rank)


class RandomRows(RandomColumns):
    """The columns of the other orientation, so the rank counts along the long side."""

    sides = ("short",)
    suits_any_rule = False

    def is_transposed(self, side: str, rows: int, columns: int) -> bool:
        return rows >= columns

    def rank_limit(self, rows: int, columns: int) -> int:
        return columns


class RandomCoordinates(RandomRows):
    """Each row takes its own random window of one permutation, so no index is stored per coordinate."""

    subspace = "coordinates"

    def is_transposed(self, side: str, rows: int, columns: int) -> bool:
        return columns < min(rows, MIN_MATRIX_SIDE)  # any orientation serves, and the stored one needs no reductions

    def rank_for(self, asked: int, rows: int, columns: int) -> int:
        return round(asked * columns / min(rows, columns))  # as many coordinates as that many columns hold

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        yield from ()
        rows = gradient.shard.view.whole[ROWS]
        shifts = gradient.transposed().permutations(max(rows, gradient.columns))[:, :rows] % gradient.columns
        return {"slots": gradient.permutations(gradient.columns), "shifts": shifts}


class ColumnsInTurn(RandomRows):
    """A run of the stored columns, in the order of `block_order`. Each run begins where the last one ended."""

    gradient_copies = 0

    def is_transposed(self, side: str, rows: int, columns: int) -> bool:
        return False  # FSDP2 cuts the rows, so these need no reductions. And every token of a table has its share

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        yield from ()
        count, device = gradient.columns, gradient.matrices.device
        order = torch.tensor(ring(count, *gradient.order), device=device)
        if previous is None:
            return self._slots(order.expand(len(gradient.matrices), count), rank)
        was_chosen = previous[:, order] < rank
        last = (was_chosen & ~was_chosen.roll(-1, 1)).int().argmax(1, keepdim=True)
        return self._slots(order[(last + 1 + torch.arange(count, device=device)) % count], rank)
