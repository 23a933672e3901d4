"""Orthogonalisation by Muon's Newton-Schulz iteration, which takes each singular value to about 1.

X = X / |X|
five times:  R = X X^T,  X = (a I + b R + c R^2) X
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEPS = 5
# Steps on the Gram matrix alone save two long products each, for three short ones.
_LEAST_ASPECT_FOR_GRAM = 1.5
# Each such step multiplies the Gram matrix's rounding errors by 12, so bfloat16 has to form it anew.
_GRAM_RUNS_IN_BFLOAT16 = (1, 2, 2)
_MOST_IN_A_BATCH = 8
# A CPU computes only the lower half of a large symmetric product, in strips of columns.
_LEAST_SIDE_FOR_STRIPS = 768
_STRIP_UNIT = 128
_MOST_STRIPS = 8


@functools.cache
def operand_dtype(weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 where the device multiplies it natively. Emulated, it is up to a hundred times slower than float32."""
    if weight_dtype == torch.float64:
        return weight_dtype
    if device.type == "cuda":
        is_native = bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    else:
        is_native = device.type == "cpu" and torch.backends.mkldnn.is_available() and _cpu_has_bfloat16()
    return torch.bfloat16 if is_native else torch.float32


def _cpu_has_bfloat16() -> bool:
    is_emulated = torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated


def batch_values(device: torch.device) -> int:
    """Matrices are multiplied together up to this many values. A larger one keeps the device busy alone."""
    return 2**15 if device.type == "cpu" else 2**23


def batch_size(rows: int, columns: int, device: torch.device) -> int:
    return max(1, min(_MOST_IN_A_BATCH, batch_values(device) // (rows * columns)))


def stays_on_gram(rows: int, columns: int) -> bool:
    """Whether several steps at a time are taken on the Gram matrix."""
    return max(rows, columns) > _LEAST_ASPECT_FOR_GRAM * min(rows, columns)


def orthogonalize_(matrices: list[Tensor], floors: list[float]) -> None:
    """In place. A matrix whose norm is under its floor is divided by that, so that it fades out.

    A library chooses its order of summation by a product's shape. So a batch's size depends on its matrices' shape
    alone, and a short batch is filled with zeros: no result depends on which other matrices there are.
    """
    alike = defaultdict(list)
    for matrix, floor in zip(matrices, floors, strict=True):
        alike[matrix.shape, matrix.dtype, matrix.device, floor].append(matrix)
    for ((rows, columns), _, device, floor), members in alike.items():
        size = batch_size(rows, columns, device)
        for first in range(0, len(members), size):
            own = members[first : first + size]
            batch = torch.stack(own + [torch.zeros_like(own[0])] * (size - len(own))) if size > 1 else own[0][None]
            torch._foreach_copy_(own, _iterate(_normalize_(batch, floor)).unbind()[: len(own)])


def _normalize_(batch: Tensor, floor: float) -> Tensor:
    """Through the largest magnitude, so that no square overflows or vanishes."""
    peak = torch.maximum(batch.amax((1, 2), keepdim=True), -batch.amin((1, 2), keepdim=True)).clamp_(min=floor)
    norm = torch.linalg.vector_norm(batch.div_(peak), dim=(1, 2), keepdim=True)
    return batch.div_(torch.maximum(norm, floor / peak))


def _iterate(batch: Tensor) -> Tensor:
    """Works on the short side. A tall matrix is multiplied from the right, so that it keeps its memory order."""
    _, rows, columns = batch.shape
    if not stays_on_gram(rows, columns):
        runs: tuple[int, ...] = (1,) * _STEPS
    else:
        runs = _GRAM_RUNS_IN_BFLOAT16 if batch.dtype == torch.bfloat16 else (_STEPS,)
    for steps in runs:
        if rows > columns:
            batch = batch @ _factor(_symmetric_product(batch.mT, batch), steps).mT
        else:
            batch = _factor(_symmetric_product(batch, batch.mT), steps) @ batch
    return batch


def _factor(gram: Tensor, steps: int) -> Tensor:
    """What these steps multiply X by, from X X^T alone. Polynomials of it commute, so every product is symmetric."""
    total = factor = _polynomial(gram)
    for _ in range(steps - 1):
        gram = _symmetric_product(_symmetric_product(factor, gram), factor)
        factor = _polynomial(gram)
        total = _symmetric_product(factor, total)
    return total


def _polynomial(gram: Tensor) -> Tensor:
    def part(rows: slice, columns: slice) -> Tensor:
        return torch.addmm(gram[0, rows, columns], gram[0, rows], gram[0, :, columns], beta=_B, alpha=_C)

    factor = _mirrored(part, gram) if _takes_strips(gram) else torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    if _takes_strips(left):
        return _mirrored(lambda rows, columns: left[0, rows] @ right[0, :, columns], left)
    return left @ right


def _takes_strips(left: Tensor) -> bool:
    return left.is_cpu and len(left) == 1 and left.shape[1] >= _LEAST_SIDE_FOR_STRIPS


def _mirrored(part: Callable[[slice, slice], Tensor], left: Tensor) -> Tensor:
    """A batch of one symmetric matrix, from parts of its lower half. `mm` reads slices in place, and `bmm` does not."""
    side = left.shape[1]
    width = math.ceil(side / (_MOST_STRIPS * _STRIP_UNIT)) * _STRIP_UNIT
    whole = left.new_empty(side, side)
    for first in range(0, side, width):
        below, own = slice(first, side), slice(first, first + width)
        whole[below, own] = strip = part(below, own)
        whole[own, own.stop :] = strip[width:].T.contiguous()  # only a contiguous target gets torch's fast transpose
    return whole[None]
