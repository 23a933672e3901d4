"""Orthonormal bases: a batched Cholesky QR with a safe fallback, and one sign convention."""

from collections.abc import Hashable

import torch
from torch import Tensor

from frugal_opt.compat.older_torch import allows_tf32
from frugal_opt.numerics.lockstep import Request, Task

# A column that is this close to the span of those before it, in units of its dtype's epsilon, is rounding noise.
_DEPENDENT = 16


def to_float64(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so their small factorisations run on the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def orthonormalize(vectors: Tensor, spare: Tensor) -> Task[Tensor]:
    """The Q of `vectors` (batch, size, rank). Where a column adds no direction, that of `spare` takes its place."""
    return (yield Request(_orthonormalize_all, (vectors.shape[1:], vectors.dtype, vectors.device), (vectors, spare)))


def takes_float64(device_type: str) -> bool:
    """Consumer cards run it at a 64th of float32's rate. But TF32 would leave Q orthonormal to three digits only."""
    return device_type in ("cpu", "mps") or allows_tf32()


def try_to_orthonormalize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The Q of each matrix, maybe in its place, and whether it is sound. Nothing waits for the device."""
    if takes_float64(vectors.device.type):
        basis, sound = _cholesky_qr(_unit_columns(to_float64(vectors)), vectors.dtype)
    else:
        basis, sound = _cholesky_qr_twice_(vectors)
    return basis.to(vectors), sound.to(vectors.device)


def fix_signs_(basis: Tensor) -> Tensor:
    """Makes each vector's largest entry positive, so that every way of computing a basis agrees."""
    sizes = basis.abs()
    # Of entries that are equal up to rounding, as in the gradient of a two-way softmax, the first one decides.
    largest = basis.gather(1, sizes.clamp_(max=sizes.amax(1, keepdim=True) * (1 - 1e-5)).argmax(1, keepdim=True))
    return basis.mul_(largest.sign_())


def _orthonormalize_all(key: Hashable, payloads: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    like = payloads[0][0]
    vectors = _unit_columns(to_float64(torch.cat([given for given, _ in payloads])))
    basis, sound = _cholesky_qr(vectors, like.dtype)
    if unsound := (~sound).nonzero().flatten().tolist():
        spares = [matrix for _, spare in payloads for matrix in spare]
        for index in unsound:
            basis[index] = _householder_qr(vectors[index], to_float64(spares[index]), like.dtype)
    return list(fix_signs_(basis.to(like)).split([len(given) for given, _ in payloads]))


def _unit_columns(vectors: Tensor) -> Tensor:
    return vectors.div_(torch.linalg.vector_norm(vectors, dim=-2, keepdim=True).clamp_(min=1e-300))


def _cholesky_qr(vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Q for each matrix, and whether it can be trusted to the precision of `dtype`."""
    threshold, tolerance = _DEPENDENT * torch.finfo(dtype).eps, max(torch.finfo(dtype).eps, 1e-13)
    factor, failed = torch.linalg.cholesky_ex(vectors.mT @ vectors, upper=True)
    basis = torch.linalg.solve_triangular(factor, vectors, upper=True, left=False)
    error = basis.mT @ basis
    error.diagonal(dim1=1, dim2=2).sub_(1)
    independent = factor.diagonal(dim1=1, dim2=2).amin(1) > threshold
    return basis, (failed == 0) & independent & (error.abs_().amax((1, 2)) < tolerance)


def _cholesky_qr_twice_(basis: Tensor) -> tuple[Tensor, Tensor]:
    """The second round is exact to rounding if the first comes near, as in float32 up to a condition of about 1,000."""
    for _ in range(2):
        factor = torch.linalg.cholesky_ex(gram := basis.mT @ basis, upper=True).L
        torch.linalg.solve_triangular(factor, basis, upper=True, left=False, out=basis)
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    return basis, torch.linalg.vector_norm(gram, dim=(1, 2)) < 0.5


def _householder_qr(vectors: Tensor, spare: Tensor, dtype: torch.dtype) -> Tensor:
    basis, triangle = torch.linalg.qr(vectors)
    dependent = triangle.diagonal().abs() <= _DEPENDENT * torch.finfo(dtype).eps
    if not dependent.any():
        return basis
    # The sound columns go first, so that their span is kept whole.
    order = dependent.int().argsort(stable=True)
    basis[:, order] = torch.linalg.qr(torch.where(dependent, spare, vectors)[:, order]).Q
    return basis
