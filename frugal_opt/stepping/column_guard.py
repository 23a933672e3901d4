"""The column guard. One v a row cannot see that a column's gradients are far larger than the others'.

Such a column would set the step of every row, and the layer would stall. So every few steps each column's mean square
is measured, and those above the median are scaled down to it. Nothing here waits for the device.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.view import COLUMNS, ROWS
from frugal_opt.stepping.record import ParameterRecord

GAP = 10


def update(records: list[ParameterRecord], grads: list[Tensor], guarded: list[int]) -> None:
    """Renews the scales that are due, of the records at the places `guarded`. It comes before the step is counted."""
    alike = defaultdict(list)
    for at in guarded:
        known = records[at].preparation
        # Until there is a subspace the gradient has been zero, and the first that is not must be measured.
        if known.step.value % GAP < 1 or not (known.subspace_age or known.moment_step).value:
            alike[_kind(records[at], grads[at])].append((records[at], grads[at]))
    if alike:
        lockstep.run(_renew(*map(list, zip(*members, strict=True))) for members in alike.values())


def _kind(record: ParameterRecord, grad: Tensor) -> tuple[Any, ...]:
    """Matrices of one kind are measured as a batch. All of this is the same on every rank."""
    param: Any = record.param
    placed = (param.device_mesh, param.placements) if sharding.is_sharded(param) else None
    options = record.options.state, record.options.step.betas[1]
    return options, param.shape, param.dtype, grad.dtype, placed, record.preparation.backend


def _renew(records: list[Any], grads: list[Any]) -> Task[None]:
    first: ParameterRecord = records[0]
    shard, (stack, _, columns) = first.shard, first.shard.view.shape
    stored, scales = ([record.read(name) for record in records] for name in ("column_sq", "column_scale"))
    old = torch.stack(stored).view(len(records) * stack, columns)
    if math.prod(shard.view.shape):
        squares = first.preparation.backend.call("row_squares", grads, shard.view.swapped()).to(old.dtype)
    else:
        squares = torch.zeros_like(old)
    squares = yield from shard.sum(squares, ROWS)

    # It remembers as long as v does. Only ratios matter, so it needs neither a mean nor a bias correction.
    keep = first.options.step.betas[1] ** GAP if first.options.state.step_size == "average" else 1.0
    whole = old.new_zeros(len(old), shard.view.whole[COLUMNS])
    whole[:, shard.span(COLUMNS)] = squares.add_(old, alpha=keep)
    whole = yield from shard.sum(whole, COLUMNS)
    is_finite = whole.isfinite().all(1, keepdim=True)
    new = torch.where(is_finite, whole[:, shard.span(COLUMNS)], old)
    earlier = torch.stack(scales).view_as(old)
    # Scales that a user has zeroed would stop the matrix.
    renewed = torch.where(is_finite, scales_for(whole)[:, shard.span(COLUMNS)], earlier.masked_fill_(earlier == 0, 1))
    both = torch.cat([new, renewed]).view(2 * len(records), *stored[0].shape)
    torch._foreach_copy_(stored + scales, both.unbind())


def scales_for(squares: Tensor) -> Tensor:
    """What brings each of (batch, columns) down to the median. Columns that have had no gradient do not count."""
    columns = squares.shape[1]
    middle = columns - 1 - (squares > 0).sum(1, keepdim=True).div(2, rounding_mode="floor")
    roots = squares.sqrt()
    median = roots.sort(1).values.gather(1, middle)
    return torch.where(roots > median, median / roots, 1)
