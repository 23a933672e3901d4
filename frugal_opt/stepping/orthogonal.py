"""An orthogonalised step: a job that writes the rule's direction, the Newton-Schulz products, and one that applies it.

The column guard scales the gradient before the products, which undo that. A column of large inputs also needs short
steps, so here `column_scale` shortens the result. Large gradients alone do not show how far: the same ones come from
inputs of ordinary size among many small ones. So each scale follows whether its column's steps overshoot.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.backends.job import Job
from frugal_opt.layout.fused import Parts
from frugal_opt.numerics import lockstep, newton_schulz
from frugal_opt.numerics.lockstep import Task
from frugal_opt.sharding import local
from frugal_opt.specs.rule import AFTER_PRODUCTS
from frugal_opt.specs.view import COLUMNS, ROWS, pieces
from frugal_opt.stepping import boost, column_guard, counters, dispatch, owners
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry

_LONGEST_STEP = 16  # in units of `update_rms`. A sparse gradient would give a few weights the step of a whole row
# A column's scale starts where it matches the column that this share of all lie below.
_FIRST_SHARE = 0.9
# Its logarithm then moves by the cosine of gradient and momentum, plus a bias under which mere noise lets it rise.
_ADAPTATION_RATE, _ADAPTATION_BIAS = 0.3, 0.1


@dataclass(slots=True)
class _Step:
    entry: ParamEntry
    job: Job  # as it would be without the products
    operand: Tensor
    gain: float  # of the operand after the products
    bounds: Tensor | None = None  # on the operand after the products, where the gradient is zero. None: zeros


def step(context: StepContext, budget: int) -> None:
    for wave in waves(context.entries):
        _step_wave(context.select(sorted(wave)), budget)


def waves(entries: list[ParamEntry]) -> Iterator[list[int]]:
    """The places of entries whose operands are held at once, the same on every rank. Like shapes lie side by side.

    A rank holds as many values as its largest shard has, or one whole matrix, so that every rank gets one to own.
    """
    boxes = [sharding.largest_box(entry.param) for entry in entries]
    budget = newton_schulz.batch_values(local(entries[0].param).device)
    for entry, (stack, rows, columns) in zip(entries, boxes, strict=True):
        budget = max(budget, rows * columns * max(stack, math.prod(group.size() for group, _ in _cuts(entry))))
    shapes = [entry.plan.view.stored[ROWS:] for entry in entries]
    order = sorted(range(len(entries)), key=lambda at: (-math.prod(shapes[at]), shapes[at]))
    return lockstep.waves(((at, math.prod(boxes[at])) for at in order), budget)


def _cuts(entry: ParamEntry) -> tuple[owners.Cut, ...]:
    """Shards of a stack's first dimension hold their matrices whole."""
    return tuple((group, dim) for dim, groups in enumerate(entry.shard.stored_groups[ROWS:]) for group in groups)


def _new_operand(entry: ParamEntry) -> Tensor:
    weight = local(entry.param)
    return torch.zeros(weight.shape, dtype=entry.operand_dtype, device=weight.device)


def _step_wave(context: StepContext, budget: int) -> None:
    steps = [_Step(each, context.job(at), _new_operand(each), _gain(each)) for at, each in enumerate(context.entries)]
    alike = defaultdict(list)
    for at, each in enumerate(steps):
        if each.job.rule.column_guard:
            count = counters.read(each.entry.state, "step") - 1
            alike[column_guard.batch_key(context, at), _share_of_gradient(each.job), each.gain, count].append(at)
    guarded = [([steps[at] for at in places], context.select(places), key[-1]) for key, places in alike.items()]
    found = lockstep.run(_scale_gradients(*each) for each in guarded)
    dispatch.run(((each.entry, each.job.writing_direction(each.operand)) for each in steps), budget)
    lockstep.run(_adapt_scales(each[0], *own) for each, own in zip(guarded, found, strict=True))
    _orthogonalize_(steps)
    dispatch.step_together((each.entry, _job_after(each)) for each in steps)


def _job_after(step: _Step) -> Job:
    entry, job, operand = step.entry, step.job, step.operand
    # The products spread a step over the weights that have no gradient, and give a fading momentum a full step.
    if step.bounds is None:
        operand.masked_fill_(job.grad == 0, 0)
    else:
        bounds, step.bounds = step.bounds.masked_fill_(job.grad != 0, math.inf), None
        operand.clamp_(max=bounds).clamp_(min=bounds.neg_())
    longest = min(job.scalars.max_step, _LONGEST_STEP * entry.options.step.update_rms)
    scalars = job.scalars._replace(state_free_lr_scale=step.gain, max_step=longest)
    state = {name: entry.read(name) for name in AFTER_PRODUCTS if name in job.state}
    rule, start = job.rule.after_products(), job.view.start
    return replace(job, grad=operand, state=state, rule=rule, scalars=scalars, moment_start=start)


def _gain(entry: ParamEntry) -> float:
    return entry.options.step.update_rms * boost.factor_for(entry) * math.sqrt(max(entry.plan.view.whole[ROWS:]))


def _scale_gradients(
    steps: list[_Step], context: StepContext, step: int
) -> Task[tuple[column_guard.Measurement, Tensor]]:
    """Beside the products, a measurement in every step costs little, and so no spike reaches the momentum."""
    found = yield from column_guard.measure(column_guard.sample(context), step)
    scales = column_guard.scales_for(steps[0].entry, found.roots)
    for each, own in zip(steps, scales.unflatten(0, (len(steps), -1)), strict=True):
        each.job.state["column_scale"] = own.view_as(each.job.state["column_scale"])
    return found, scales


def _adapt_scales(steps: list[_Step], found: column_guard.Measurement, before: Tensor) -> Task[None]:
    entries = [each.entry for each in steps]
    least, first = (column_guard.scales_down_to(entries[0], found.roots, share) for share in (0.5, _FIRST_SHARE))
    if _share_of_gradient(steps[0].job):
        _bound_by_momentum(steps, found.roots[:, entries[0].shard.span(COLUMNS)] * before)
    cosines = yield from _cosines(steps, found.squares * before.square(), before)
    growth = cosines.add_(_ADAPTATION_BIAS).mul_(found.squares > 0).mul_(_ADAPTATION_RATE).exp_()
    scales = torch.where(found.is_first, first, column_guard.by_column(entries, "column_scale") * growth)
    column_guard.store_scales(entries, scales.maximum(least).clamp_(max=1), found.is_valid)


def _bound_by_momentum(steps: list[_Step], roots: Tensor) -> None:
    """With no gradient, a weight moves no further than Adam would take it: its momentum over the usual gradient."""
    view = steps[0].job.view
    factors = (math.sqrt(view.whole[ROWS]) / (roots * steps[0].gain)).nan_to_num_(0, 0).to(steps[0].operand.dtype)
    for each, own in zip(steps, factors.view(len(steps), view.shape[0], 1, view.shape[COLUMNS]), strict=True):
        each.bounds = each.operand.abs()
        view.of(each.bounds).mul_(own)


def _share_of_gradient(job: Job) -> float:
    """The gradient's weight in a direction that is its sum with the momentum, and 0 under any other rule."""
    rule, scalars = job.rule, job.scalars
    is_a_sum = rule.subspace == "whole" and rule.stateful == "sgdm" and not rule.subsets
    return is_a_sum * (scalars.nesterov_scale + scalars.gain1 * scalars.scale / scalars.correction1)


def _cosines(steps: list[_Step], squares: Tensor, scales: Tensor) -> Task[Tensor]:
    """Between each column of the scaled gradient, which has these `squares`, and of the momentum before it."""
    entry, view = steps[0].entry, steps[0].job.view
    if not (share := _share_of_gradient(steps[0].job)):
        return torch.zeros_like(squares)
    sums = squares.new_zeros(2, len(steps), view.shape[0], view.shape[COLUMNS])
    for each, (products, direction_squares) in zip(steps, sums.unbind(1), strict=True):
        directions, grads = view.of(each.operand), view.of(each.job.grad)
        for piece in pieces(grads):
            direction = directions[piece].to(sums.dtype)
            products[piece[0]].add_((direction * grads[piece]).sum(ROWS))
            direction_squares[piece[0]].add_(direction.square().sum(ROWS))
    products, direction_squares = yield from entry.shard.sum(sums.flatten(1, 2), ROWS)
    products = products * scales - share * squares
    momentum_squares = (direction_squares - share * (2 * products + share * squares)).clamp_(min=0)
    # Where there is next to no momentum, the differences above are rounding errors.
    lengths = momentum_squares.add_(squares, alpha=(share / 4) ** 2).sqrt_().mul_(squares.sqrt())
    return products.div_(lengths).nan_to_num_(0, 0, 0).clamp_(-1, 1)


def _orthogonalize_(steps: list[_Step]) -> None:
    """Each matrix of a stack by itself."""
    alike: dict[tuple[Any, ...], list[owners.Part]] = defaultdict(list)
    for entry, job, operand in ((each.entry, each.job, each.operand) for each in steps):
        cuts, largest = _cuts(entry), sharding.largest_box(entry.param)[1:]
        tag = job.scalars.eps, entry.parts, entry.plan.view.stored[ROWS:]
        matrices = operand.view(job.view.stored)
        alike[cuts, operand.dtype, operand.device] += [owners.Part(matrix, largest, tag) for matrix in matrices]
    for (cuts, *_), parts in alike.items():
        owners.work_on_whole(parts, cuts, _orthogonalize_whole_)


def _orthogonalize_whole_(matrices: list[Tensor], tags: list[tuple[float, Parts | None, tuple[int, int]]]) -> None:
    """A fused matrix's parts each get the step that they would have as matrices of their own."""
    found: list[tuple[Tensor, float, Tensor | None, float]] = []
    for matrix, (floor, parts, shape) in zip(matrices, tags, strict=True):
        if parts is None:
            found.append((matrix, floor, None, 1.0))
            continue
        dim = int(parts.are_columns)
        for view in parts.views(matrix, dim):
            gain = math.sqrt(max(view.shape[dim] * view.shape[dim + 1], shape[1 - dim]) / max(shape))
            found.append((view.flatten(dim, dim + 1), floor, view, gain))
    newton_schulz.orthogonalize_([matrix for matrix, *_ in found], [floor for _, floor, *_ in found])
    for matrix, _, part, gain in found:
        if gain != 1:
            matrix.mul_(gain)
        if part is not None and part.data_ptr() != matrix.data_ptr():  # an interleaved one has been copied
            part.copy_(matrix.view(part.shape))
