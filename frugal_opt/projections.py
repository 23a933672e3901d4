"""The ways to choose a subspace. A new one is a class here and an entry in `PROJECTIONS`.

A projection holds no tensors. `choose` returns the state tensors that describe the new subspace, whole and with a
batch dimension. It is a task of `frugal_opt.lockstep`, so its reductions and QRs are batched with other parameters'.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from frugal_opt import randomness
from frugal_opt.backends.job import Subspace
from frugal_opt.lockstep import Task
from frugal_opt.orthonormal import fix_signs, orthonormalize, to_float64
from frugal_opt.sharding import Shard
from frugal_opt.view import BATCH, COLUMNS, ROWS, Piece, pieces


@dataclass
class Gradient:
    """A finite, non-zero gradient from which a subspace of its columns is chosen."""

    matrices: Tensor  # this shard's (batch, rows, columns)
    peak: float  # the largest magnitude on any shard
    dtype: torch.dtype  # of the arithmetic
    shard: Shard
    key: int

    @property
    def columns(self) -> int:
        return self.shard.view.whole[COLUMNS]

    @property
    def local_columns(self) -> slice:
        return self.shard.span(COLUMNS)

    def transposed(self) -> "Gradient":
        return replace(self, matrices=self.matrices.mT, shard=self.shard.transposed(), key=self.key + 1)

    def scaled_pieces(self) -> Iterator[tuple[Piece, Tensor]]:
        """The gradient piece by piece, scaled if need be so that its squares neither overflow nor vanish."""
        for piece in pieces(self.matrices):
            values = self.matrices[piece].to(self.dtype)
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


class Projection(Protocol):
    subspace: ClassVar[Subspace]

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        """`previous` is the last basis, if there is one."""

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        """Roughly how many float32 values of scratch space one matrix needs."""


def _qr_scratch(size: int, rank: int) -> int:
    return 10 * size * rank


class TopSingular:
    """The top singular vectors, from the short side's Gram matrix. Float64 makes up for squaring the spectrum."""

    subspace: ClassVar[Subspace] = "basis"

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        _, rows, columns = gradient.shard.view.whole
        if rows < columns:
            other = gradient.transposed()
            other_side, real = yield from self._eigenvectors(other, rank)
            vectors = gradient.zeros(columns, rank)
            vectors[:, gradient.local_columns] = yield from other.times(other_side)
            vectors = yield from gradient.shard.sum(vectors, COLUMNS)
        else:
            vectors, real = yield from self._eigenvectors(gradient, rank)
        # Beyond the gradient's own rank the vectors are rounding noise, which would differ from machine to machine.
        # Every shard of a stack must make the same requests, so a stack always takes the QR.
        if rows < columns or gradient.shard.groups[BATCH] or not real.all():
            return {"basis": (yield from orthonormalize(vectors * real, gradient.gaussian(rank)))}
        return {"basis": fix_signs(vectors)}

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return 8 * min(rows, columns) ** 2 + (_qr_scratch(columns, rank) if rows < columns else 0)

    def _eigenvectors(self, gradient: Gradient, rank: int) -> Task[tuple[Tensor, Tensor]]:
        whole_rows = replace(gradient, matrices=gradient.shard.trade_columns_for_rows(gradient.matrices))
        gram = to_float64(gradient.zeros(1, 1)).repeat(1, gradient.columns, gradient.columns)
        for piece, values in whole_rows.scaled_pieces():
            _add_lower_gram(gram[piece[0]], to_float64(values))
        del whole_rows
        eigenvalues, eigenvectors = _eigh((yield from gradient.shard.sum(gram, ROWS, COLUMNS)))
        top = eigenvalues[:, None, -rank:].flip(2)
        real = top > 1e-13 * top[:, :, :1]
        device = gradient.matrices.device
        return eigenvectors[:, :, -rank:].flip(2).to(gradient.dtype).to(device), real.to(device)


def _add_lower_gram(gram: Tensor, values: Tensor) -> None:
    """Adds `values^T values` on and below the diagonal, in four bands, which is 5/8 of the whole product."""
    band = max(128, -(-values.shape[2] // 4))
    for end in range(band, values.shape[2] + band, band):
        gram[:, end - band : end, :end].baddbmm_(values[:, :, end - band : end].mT, values[:, :, :end])


def _eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Reads only the lower triangle."""
    try:
        return torch.linalg.eigh(gram, UPLO="L")
    except torch.linalg.LinAlgError:
        # The solver can fail to converge on repeated eigenvalues. The CPU's SVD gives the same decomposition.
        vectors, values, _ = torch.linalg.svd((gram.tril() + gram.tril(-1).mT).cpu())
        return values.flip(1).to(gram.device), vectors.flip(2).to(gram.device)


class PowerIteration:
    """One step of subspace iteration from the previous basis. The first basis takes a few, from a random start."""

    subspace: ClassVar[Subspace] = "basis"
    first_iterations = 4

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        basis = gradient.gaussian(rank) if previous is None else previous
        for _ in range(self.first_iterations if previous is None else 1):
            basis = yield from orthonormalize((yield from gradient.gram_times(basis)), spare=basis)
        return {"basis": basis}

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return _qr_scratch(columns, rank)


class Tracking(PowerIteration):
    """Each vector moves only halfway to where a power iteration would put it, so the basis averages over gradients."""

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        if previous is None:
            return (yield from super().choose(gradient, rank, previous))
        pulled = yield from gradient.gram_times(previous)
        peaks = pulled.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(pulled.dtype).tiny)
        lengths = (pulled / peaks).square_().sum(1, keepdim=True).sqrt_() * peaks  # `pulled` squared could overflow
        return {"basis": (yield from orthonormalize(pulled.addcmul_(previous, lengths), spare=previous))}


class RandomBasis:
    subspace: ClassVar[Subspace] = "basis"

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        draws = gradient.gaussian(rank)
        return {"basis": (yield from orthonormalize(draws, spare=draws))}

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return _qr_scratch(columns, rank)


class _Selection:
    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return 4 * (rows + columns)

    @staticmethod
    def _slots(preferred: Tensor, rank: int) -> dict[str, Tensor]:
        """Selects the first `rank` columns that `preferred` lists."""
        places = torch.arange(rank, device=preferred.device).expand(len(preferred), rank)
        return {"slots": torch.full_like(preferred, rank).scatter_(1, preferred[:, :rank].sort().values, places)}


class LargestColumns(_Selection):
    subspace: ClassVar[Subspace] = "columns"

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        squares = gradient.zeros(gradient.columns)
        for piece, values in gradient.scaled_pieces():
            squares[piece[0], gradient.local_columns] += values.square().sum(1)
        squares = yield from gradient.shard.sum(squares, ROWS, COLUMNS)
        return self._slots(squares.argsort(dim=1, descending=True, stable=True), rank)


class RandomColumns(_Selection):
    subspace: ClassVar[Subspace] = "columns"

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        yield from ()
        return self._slots(gradient.permutations(gradient.columns), rank)


class RandomCoordinates(_Selection):
    """Each row takes its own random window of one permutation, so no index is stored per coordinate."""

    subspace: ClassVar[Subspace] = "coordinates"

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        yield from ()
        rows = gradient.shard.view.whole[ROWS]
        shifts = gradient.transposed().permutations(max(rows, gradient.columns))[:, :rows] % gradient.columns
        return {"slots": gradient.permutations(gradient.columns), "shifts": shifts}


PROJECTIONS: dict[str, Projection] = {
    "svd": TopSingular(),
    "power": PowerIteration(),
    "tracking": Tracking(),
    "random": RandomBasis(),
    "topk": LargestColumns(),
    "columns": RandomColumns(),
    "rows": RandomColumns(),  # on the transposed view
    "coordinates": RandomCoordinates(),
}
