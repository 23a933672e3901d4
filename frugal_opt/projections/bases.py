"""Subspaces with an orthonormal basis."""

import math
from typing import final

import torch
from torch import Tensor

from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.gradient import Gradient
from frugal_opt.projections.orthonormal import fix_signs_, orthonormalize, to_float64
from frugal_opt.projections.traits import Batched, LowRank
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS

_SHORTEST_PULL = 1e-18  # float32 cannot tell the length of a shorter vector


class _Basis(LowRank):
    subspace = "basis"
    sides = ("short", "long", "input", "both")

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return 10 * columns * rank  # for the QR


class TopSingular(_Basis):
    """The top singular vectors, from the short side's Gram matrix. Float64 makes up for squaring the spectrum."""

    gradient_copies = 3  # its float64 copy counts twice
    shares_scratch = False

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
        return {"basis": fix_signs_(vectors)}

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return 8 * min(rows, columns) ** 2 + (super().scratch(rows, columns, rank) if rows < columns else 0)

    def _eigenvectors(self, gradient: Gradient, rank: int) -> Task[tuple[Tensor, Tensor]]:
        whole_rows = gradient.with_whole_rows()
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


class PowerIteration(_Basis):
    """One step of subspace iteration from the previous basis. The first basis takes a few, from a random start."""

    first_iterations = 4

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        basis = gradient.gaussian(rank) if previous is None else previous
        for _ in range(self.first_iterations if previous is None else 1):
            basis = yield from orthonormalize((yield from gradient.gram_times(basis)), spare=basis)
        return {"basis": basis}


class Tracking(PowerIteration, Batched):
    """Each vector moves only halfway to where a power iteration would put it, so the basis averages over gradients."""

    @final  # batches call `aim` alone, so another `choose` would hold for some refreshes only
    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        if previous is None:
            return (yield from super().choose(gradient, rank, previous))
        pulled = yield from gradient.gram_times(previous)
        pulled /= pulled.abs().amax((1, 2), keepdim=True).clamp_(min=torch.finfo(pulled.dtype).tiny)
        return {"basis": (yield from orthonormalize(self.aim(pulled, previous), spare=previous))}

    def aim(self, pulled: Tensor, previous: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(pulled, dim=1, keepdim=True).clamp_(min=_SHORTEST_PULL)
        return torch.addcdiv(previous, pulled, lengths, out=pulled)


class RandomBasis(_Basis):
    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        draws = gradient.gaussian(rank)
        return {"basis": (yield from orthonormalize(draws, spare=draws))}


class RandomHadamard(_Basis):
    """The subsampled randomised Hadamard transform: random columns of that matrix, with a random sign for each row."""

    gradient_copies = 0

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        yield from ()
        size, basis = gradient.columns, gradient.zeros(gradient.columns, rank)
        for index, generator in gradient.generators():
            chosen = torch.randperm(size, generator=generator, device="cpu")[:rank]
            signs = 2 * torch.randint(2, (size, 1), generator=generator, device="cpu") - 1
            basis[index] = hadamard_columns(size, chosen.to(basis.device), basis.dtype).mul_(signs.to(basis))
        return {"basis": fix_signs_(basis)}

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        return 4 * columns * rank


def hadamard_columns(size: int, chosen: Tensor, dtype: torch.dtype) -> Tensor:
    """These columns of the orthonormal Walsh-Hadamard matrix, which only a power of two has.

    For the odd factor of any other size, its Kronecker product with Hartley's matrix is taken. That is orthonormal and
    spreads a vector too, where padding with zeros would leave columns that are not even independent.
    """
    odd = size // (size & -size)
    angles = torch.arange(odd, dtype=torch.float64, device="cpu") * (2 * math.pi / odd)
    wave = ((angles.cos() + angles.sin()) / math.sqrt(size)).to(dtype).to(chosen.device)
    columns = wave[torch.arange(odd, device=chosen.device).outer(chosen).remainder_(odd)]
    while len(columns) < size:
        columns = torch.cat([columns, columns * (1 - 2 * (chosen // len(columns) % 2))])
    return columns
