"""The column guard. One v a row cannot see that a column's gradients are far larger than the others'.

Such a column would set the step of every row, and the layer would stall. So every few steps each column's mean square
is measured, and those above the median are scaled down to it. Nothing here waits for the device.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.view import COLUMNS, ROWS
from frugal_opt.stepping.record import ParameterRecord

GAP = 10
# Roughly how many float32 values a column of a batch holds at once. The sort's indices count twice.
VALUES_A_COLUMN = 10


def update(records: list[ParameterRecord], grads: list[Tensor], guarded: list[int]) -> None:
    """Renews the scales that are due, of the records at the places `guarded`. It comes before the step is counted."""
    alike = defaultdict(list)
    for at in guarded:
        record = records[at]
        known = record.preparation
        # Until there is a subspace the gradient has been zero, and the first that is not must be measured.
        is_new = not (known.moment_step if known.subspace_age is None else known.subspace_age).value
        if (is_new or known.step.value % GAP < 1) and not record.part.earlier:
            tuning, step = record.options.step, max(0, int(known.step.value))
            alike[record.batch_key(grads[at]), tuning.betas[1], tuning.eps, step].append(at)
    if alike:
        lockstep.run(
            _renew([records[at] for at in places], [grads[at] for at in places], step)
            for (*_, step), places in alike.items()
        )


def _renew(records: list[ParameterRecord], grads: list[Tensor], step: int) -> Task[None]:
    first = records[0]
    shard, (stack, _, columns), own = first.shard, first.shard.view.shape, first.shard.span(COLUMNS)
    stored, scales = ([record.read(name) for record in records] for name in ("column_sq", "column_scale"))
    # A cast of the state to float16 may have overflowed, and an infinity would never decay.
    old = torch.stack(stored).view(len(records) * stack, columns).nan_to_num_(posinf=0)
    if math.prod(shard.view.shape):
        squares = first.preparation.backend.call("row_squares", grads, shard.view.swapped()).to(old.dtype)
    else:
        squares = torch.zeros_like(old)
    squares = yield from shard.sum(squares, ROWS)

    keep = _keep(first)
    whole = old.new_zeros(len(old), shard.view.whole[COLUMNS])
    whole[:, own] = squares.mul_(first.part.parts).add_(old, alpha=keep if step else 0)
    whole = yield from shard.sum(whole, COLUMNS)
    counts = whole.isfinite().all(1, keepdim=True)
    if any(record.skip is not None for record in records):
        no = counts.new_zeros(())
        skips = torch.stack([no if record.skip is None else record.skip for record in records])
        counts &= ~skips[:, None].expand(-1, stack).reshape(-1, 1)

    least = _least_root(first, _weight_of(step // GAP + 1, keep))
    earlier = torch.stack(scales).view_as(old)
    # Scales that a user has zeroed would stop the matrix.
    renewed = torch.where(counts, scales_for(whole, least)[:, own], earlier.masked_fill_(earlier == 0, 1))
    both = torch.cat([torch.where(counts, whole[:, own], old), renewed])
    torch._foreach_copy_(stored + scales, both.view(2 * len(records), *stored[0].shape).unbind())


def fill(record: ParameterRecord, mean_squares: Tensor, step: int) -> None:
    """Writes the state as if each measurement so far had found these mean squares of this shard's gradient."""
    shard, own, keep = record.shard, record.shard.span(COLUMNS), _keep(record)
    weight = _weight_of(math.ceil(step / GAP), keep) if keep < 1 else 1.0  # a v that sums starts from one step too
    whole = mean_squares.new_zeros(shard.view.shape[0], shard.view.whole[COLUMNS])
    whole[:, own] = shard.view.of(mean_squares).sum(ROWS) * weight
    whole = lockstep.run([shard.sum(whole, ROWS, COLUMNS)])[0].nan_to_num_()
    record.write("column_sq", whole[:, own])
    record.write("column_scale", scales_for(whole, _least_root(record, weight))[:, own])


def _keep(record: ParameterRecord) -> float:
    """It remembers as long as v does, and restarts with it. It is a sum, since little but its ratios matters."""
    return record.options.step.betas[1] ** GAP if record.options.state.step_size != "sum" else 1.0


def _least_root(record: ParameterRecord, weight: float) -> float:
    """Where most columns are nearly idle, scaling the others below eps would stall them too."""
    return record.options.step.eps * math.sqrt(record.shard.view.whole[ROWS] * weight)


def _weight_of(measurements: int, keep: float) -> float:
    return measurements if keep == 1 else (1 - keep**measurements) / (1 - keep)


def scales_for(squares: Tensor, least: float = 0.0) -> Tensor:
    """What brings the roots of (batch, columns) down to their median, or to `least`. Zeros do not count."""
    columns = squares.shape[1]
    middle = columns - 1 - (squares > 0).sum(1, keepdim=True).div(2, rounding_mode="floor")
    roots = squares.sqrt()
    median = roots.sort(1).values.gather(1, middle).clamp_(min=least)
    return torch.where(roots > median, median / roots, 1)
