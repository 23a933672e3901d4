"""The column guard. One v a row cannot see that a column's gradients are far larger or smaller than the others'.

A large column would set the step of every row, and a small one would hardly move. So each column's mean square is
measured, and the gradient's columns are scaled to about the median. Nothing here waits for the device.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from frugal_opt.backends.job import square_jobs
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, View
from frugal_opt.stepping.context import Sample, StepContext, copy_into, stacked
from frugal_opt.stepping.entry import ParamEntry

GAP = 10
# Roughly how many float32 values a column of a batch holds at once. The sort's indices count twice.
VALUES_A_COLUMN = 8
# A column counts in its running mean as no more than this many times its usual size.
_SPIKE = 8
# Columns are scaled up to this share of the median.
_LEAST_SHARE = 0.25
# A second moment that is this many times what the measurements explain is brought down to the second number.
_INFLATED, _DEFLATED = 3.5, 1.5


class Measurement(NamedTuple):
    """Of some parameters of one shape. The first dimension runs over them, and within each over its stack."""

    roots: Tensor  # the usual norm of every column of the whole matrices, or an eighth of the present one
    squares: Tensor  # the present squared norms of this shard's columns
    is_first: Tensor  # those of them that have had no gradient before
    is_valid: Tensor  # False where the step is skipped, or its gradient is not finite


def batch_key(context: StepContext, at: int) -> object:
    entry, tuning = context.entries[at], context.entries[at].options.step
    own = (
        entry.parts,
        context.micro_steps[at].parts,
        tuning.betas[1],
        tuning.eps,
        tuning.subset_guard,
        tuning.masks_zeros,
    )
    return entry.batch_key(context.grads[at]), own, context.clips[at] is None


def sample(context: StepContext, deflates: bool = False, known: Tensor | None = None) -> Sample:
    """The squared norms of this shard's columns, unless they are known, and of its rows if deflating needs them."""
    first, view = context.entries[0], context.entries[0].shard.view

    def row_squares(view: View) -> Tensor:
        return first.prepared.backend.call("project", *square_jobs(context.grads, view)).subset_squares

    found = [row_squares(view.swapped()) if known is None else known]
    if deflates and _can_deflate(first) and not first.options.step.subset_guard:
        found.append(row_squares(view))
    return context.sample(*(each.to(first.read("column_sq").dtype) for each in found))


def measuring_key(sampled: Sample) -> object:
    """Equal for samples that `measure` can take as one, though their matrices have other rows. All ranks agree."""
    entry, squares = sampled.entries[0], sampled.tensors[0]
    if entry.shard.groups[BATCH] or entry.shard.groups[COLUMNS]:
        return entry.index_in_optimizer
    tensors = entry.shard.groups, squares.dtype, squares.device, sampled.clips[0] is None
    return entry.plan.tensors["column_sq"].shape, tensors, sampled.micro_steps[0].parts, _keep(entry)


def renew(kinds: list[Sample], step: int, deflates: bool = False) -> Task[None]:
    """Takes samples with one `measuring_key`. `step` counts from 0. Deflating follows that step."""
    sizes = [len(kind.tensors[0]) for kind in kinds]
    found = yield from measure(Sample.join([kind._replace(tensors=kind.tensors[:1]) for kind in kinds]), step)
    parts = (each.split(sizes) for each in (found.roots, _quantile(found.roots, 0.5), found.is_valid))
    for kind, roots, median, is_valid in zip(kinds, *parts, strict=True):
        first, median = kind.entries[0], median.clamp(min=_least_root(kind.entries[0]))
        store_scales(kind.entries, _to_median(first, roots, median)[:, first.shard.span(COLUMNS)], is_valid)
        if deflates and _can_deflate(first):
            yield from _deflate(kind, roots.minimum(median), is_valid, step + 1)


def _can_deflate(entry: ParamEntry) -> bool:
    return entry.options.step.masks_zeros and entry.plan.rule.subsets == "rows"


def _deflate(sampled: Sample, roots: Tensor, is_valid: Tensor, steps: int) -> Task[None]:
    """Takes out of v, and of the momentum, what came from a large column that no measurement had seen.

    `roots` are the norms of the columns under the guard.
    """
    entries, first, shard = sampled.entries, sampled.entries[0], sampled.entries[0].shard
    tuning, (stack, rows, _) = first.options.step, shard.view.shape
    old = stacked(entries, "subset_sq", rows)
    in_v = first.plan.rule.subset_weight * (1 - tuning.betas[1] ** steps)  # of a sum of squares
    explained = roots.square_().sum(1, keepdim=True).mul_(in_v)
    share = explained / (yield from shard.sum(old.sum(1, keepdim=True), ROWS))
    if tuning.subset_guard:  # which bounds the step of a row that loses too much
        new = old * (_DEFLATED * share)
    else:
        present = yield from shard.sum(sampled.clipped_squares(1), COLUMNS)
        usual = present.mul_(in_v * sampled.micro_steps[0].parts).maximum(explained / shard.view.whole[ROWS])
        new = old.minimum(usual.mul_(_DEFLATED))
    new = torch.where(is_valid & (share < 1 / _INFLATED) & (explained > 0) & (new < old), new, old)
    if first.plan.rule.stateful and "exp_avg" not in first.plan.quantized:  # 8 bits hold it relative to v
        shrunk = (new / old).nan_to_num_(1).sqrt_().view(len(entries), stack, rows, 1)
        moments = [entry.read("exp_avg") for entry in entries]
        moments = [each.view(stack, rows, each.numel() // max(1, stack * rows)) for each in moments]
        torch._foreach_mul_(moments, shrunk.unbind())
    _copy_into(entries, "subset_sq", new)


def measure(sampled: Sample, step: int) -> Task[Measurement]:
    """Every tenth step enters the running means, and so does a column's first gradient. `step` counts from 0."""
    entries, first, shard = sampled.entries, sampled.entries[0], sampled.entries[0].shard
    # A cast of the state to float16 may have overflowed, and an infinity would never decay.
    old = by_column(entries, "column_sq").nan_to_num(posinf=0)
    old = old if step > 0 else old.zero_()
    squares = yield from shard.sum(sampled.clipped_squares(0).mul_(sampled.micro_steps[0].parts), ROWS)

    keep, is_first, total = _keep(first), old == 0, old
    if step == GAP:  # the first measurement had nothing to tell a spike by
        old = torch.where((old > _SPIKE**4 * squares) & (squares > 0), squares, old)
    if not step % GAP:
        most = old * (_SPIKE**2 / max(1.0, _weight_of(step // GAP, keep)))
        total = squares.minimum(most).add_(old, alpha=keep)
    total = torch.where(is_first, squares, total)
    sizes = (total / _weight_of(step // GAP + 1, keep)).maximum(squares / _SPIKE**2)
    sizes = yield from shard.sum(shard.among_all_columns(sizes), COLUMNS)

    is_valid = sampled.unless_skipped(sizes.amax(1, keepdim=True) < math.inf)
    _copy_into(entries, "column_sq", torch.where(is_valid, total, old))
    return Measurement(sizes.nan_to_num_(0, 0).sqrt_(), squares, is_first, is_valid)


def by_column(entries: list[ParamEntry], name: str) -> Tensor:
    return stacked(entries, name, entries[0].shard.view.shape[COLUMNS])


def store_scales(entries: list[ParamEntry], scales: Tensor, is_valid: Tensor) -> None:
    earlier = by_column(entries, "column_scale")
    # Scales that a user has zeroed would stop the matrix.
    _copy_into(entries, "column_scale", torch.where(is_valid, scales, earlier.masked_fill(earlier == 0, 1)))


def _copy_into(entries: list[ParamEntry], name: str, values: Tensor) -> None:
    copy_into([entry.read(name) for entry in entries], values)


def fill(entry: ParamEntry, mean_squares: Tensor, step: int, damping: float) -> None:
    """Writes the state as if each measurement so far had found these mean squares of this shard's gradient.

    v is made `damping` times too large on purpose. The columns have to explain that, or deflating would undo it.
    """
    shard, own, keep = entry.shard, entry.shard.span(COLUMNS), _keep(entry)
    whole = shard.among_all_columns(shard.view.of(mean_squares).sum(ROWS))
    whole = lockstep.run([shard.sum(whole, ROWS, COLUMNS)])[0].nan_to_num_()
    weight = _weight_of(math.ceil(step / GAP), keep) if keep < 1 else 1.0  # a v that sums starts from one step too
    weight *= damping if _can_deflate(entry) else 1
    entry.write("column_sq", (whole[:, own] * weight).nan_to_num_())
    entry.write("column_scale", scales_for(entry, whole.sqrt_()))


def _keep(entry: ParamEntry) -> float:
    """It remembers as long as v does, and restarts with it. It is a sum, since little but its ratios matters."""
    return entry.options.step.betas[1] ** GAP if entry.options.state.step_size != "sum" else 1.0


def _weight_of(measurements: int, keep: float) -> float:
    return measurements if keep == 1 else (1 - keep**measurements) / (1 - keep)


def scales_for(entry: ParamEntry, roots: Tensor) -> Tensor:
    """What brings this shard's columns to about the median."""
    return _for_own_columns(entry, roots, lambda roots: _to_median(entry, roots, _median(entry, roots)))


def _to_median(entry: ParamEntry, roots: Tensor, median: Tensor) -> Tensor:
    rule, lowered = entry.plan.rule, median / roots
    # A column that is scaled up may be a spike at its next gradient, which only these two rules withstand.
    if not (rule.orthogonal or (rule.clips_rows and entry.options.step.subset_guard)):
        return lowered.clamp_(max=1)
    raised = (median * _LEAST_SHARE / (roots + _least_root(entry))).clamp_(min=1).masked_fill_(roots == 0, 1)
    return torch.where(roots > median, lowered, raised)


def scales_down_to(entry: ParamEntry, roots: Tensor, share: float) -> Tensor:
    """What brings this shard's columns down to the one that `share` of all lie below."""

    def scales(roots: Tensor) -> Tensor:
        level = _quantile(roots, share).clamp_(min=_least_root(entry))
        return torch.where(roots > level, level / roots, 1)

    return _for_own_columns(entry, roots, scales)


def _for_own_columns(entry: ParamEntry, roots: Tensor, scales: Callable[[Tensor], Tensor]) -> Tensor:
    """A fused matrix's parts are compared each within itself, where they lie side by side."""
    parts = entry.parts
    if parts and parts.are_columns != entry.plan.view.transposed:
        whole = roots.clone()
        for part in parts.views(whole, 1):
            part.copy_(scales(part.flatten(1)).view(part.shape))
    else:
        whole = scales(roots)
    return whole[:, entry.shard.span(COLUMNS)].contiguous()


def _least_root(entry: ParamEntry) -> float:
    """Where most columns are nearly idle, scaling the others below eps would stall them too."""
    return max(entry.options.step.eps, 1e-20) * math.sqrt(entry.shard.view.whole[ROWS])


def _median(entry: ParamEntry, roots: Tensor) -> Tensor:
    return _quantile(roots, 0.5).clamp_(min=_least_root(entry))


def _quantile(roots: Tensor, share: float) -> Tensor:
    """Of each row. Zeros do not count."""
    above = ((roots > 0).sum(1, keepdim=True) * round(100 * (1 - share))).div_(100, rounding_mode="floor")
    return roots.sort(1, descending=True).values.gather(1, above)
