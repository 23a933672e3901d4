"""What a projection may ask of a gradient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from frugal_opt.numerics import randomness
from frugal_opt.numerics.lockstep import Task
from frugal_opt.sharding import Shard
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, Piece, pieces


@dataclass
class Gradient:
    """A finite, non-zero gradient from which a subspace of its columns is chosen."""

    matrices: Tensor  # this shard's (batch, rows, columns)
    peak: float  # the largest magnitude on any shard
    dtype: torch.dtype  # of the arithmetic
    shard: Shard
    key: int
    scale: Tensor | None = None  # the subspace is chosen from `matrices * scale`
    order: tuple[str, int] = ("ascending", 0)  # `block_order`, and a seed that is the same at every step

    @property
    def columns(self) -> int:
        return self.shard.view.whole[COLUMNS]

    @property
    def local_columns(self) -> slice:
        return self.shard.span(COLUMNS)

    def transposed(self) -> "Gradient":
        scale = None if self.scale is None else self.scale.mT
        return replace(self, matrices=self.matrices.mT, shard=self.shard.transposed(), key=self.key + 1, scale=scale)

    def with_whole_rows(self) -> "Gradient":
        """Only its pieces can be read: `shard` no longer describes them."""
        if not self.shard.groups[COLUMNS]:
            return self
        matrices = self.matrices if self.scale is None else self.matrices * self.scale
        return replace(self, matrices=self.shard.trade_columns_for_rows(matrices), scale=None)

    def scaled_pieces(self) -> Iterator[tuple[Piece, Tensor]]:
        """The gradient piece by piece, scaled if need be so that its squares neither overflow nor vanish."""
        for piece in pieces(self.matrices):
            values = self.matrices[piece].to(self.dtype)
            if self.scale is not None:
                scale = self.scale.expand(self.matrices.shape)[piece]
                values = values * scale if self.matrices.dtype == self.dtype else values.mul_(scale)  # on a copy
            yield piece, values if 1e-8 < self.peak < 1e8 else values / self.peak**0.5 / self.peak**0.5

    def zeros(self, *shape: int) -> Tensor:
        return self.matrices.new_zeros(len(self.matrices), *shape, dtype=self.dtype)

    def generators(self) -> Iterator[tuple[int, torch.Generator]]:
        """One for each local matrix, whichever rank holds it."""
        for index in range(len(self.matrices)):
            yield index, randomness.generator(self.key, self.shard.view.start[BATCH] + index)

    def gaussian(self, rank: int) -> Tensor:
        draws = self.zeros(self.columns, rank)
        for index, generator in self.generators():
            draws[index] = torch.randn(self.columns, rank, generator=generator, device="cpu", dtype=torch.float32)
        return draws

    def permutations(self, size: int) -> Tensor:
        draws = self.zeros(size).long()
        for index, generator in self.generators():
            draws[index] = torch.randperm(size, generator=generator, device="cpu")
        return draws

    def times(self, basis: Tensor) -> Task[Tensor]:
        """G P for this shard's rows."""
        product = self.zeros(self.matrices.shape[ROWS], basis.shape[2])
        for piece, values in self.scaled_pieces():
            product[piece] = values @ basis[piece[0], self.local_columns]
        return (yield from self.shard.sum(product, COLUMNS))

    def gram_times(self, basis: Tensor) -> Task[Tensor]:
        """G^T G P, whole on every shard."""
        low = (yield from self.times(basis)) if self.shard.groups[COLUMNS] else None
        product = torch.zeros_like(basis)
        for piece, values in self.scaled_pieces():
            product[piece[0], self.local_columns] += values.mT @ (
                values @ basis[piece[0]] if low is None else low[piece]
            )
        return (yield from self.shard.sum(product, ROWS, COLUMNS))
