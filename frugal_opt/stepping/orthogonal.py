"""An orthogonalised step is two ordinary jobs with products between them, so every backend can take it.

The first writes the rule's direction into an operand, as a step at a rate of -1 on a weight of zeros. The second takes
the orthogonalised operand for its gradient, and moves the weight by SGD. The column guard scales both gradients:
the products would undo the first scaling, and a column of large inputs needs short steps.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.backends.job import Job
from frugal_opt.numerics import lockstep, newton_schulz
from frugal_opt.sharding import local
from frugal_opt.specs.rule import AFTER_PRODUCTS
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import ROWS
from frugal_opt.stepping import owners
from frugal_opt.stepping.record import ParameterRecord


def waves(records: list[ParameterRecord]) -> Iterator[list[int]]:
    """The places of records whose operands are held at once, the same on every rank. Like shapes lie side by side.

    A rank holds as many values as its largest shard has, or one whole matrix, so that every rank gets one to own.
    """
    boxes = [sharding.largest_box(record.param) for record in records]
    budget = newton_schulz.batch_values(local(records[0].param).device)
    for record, (stack, rows, columns) in zip(records, boxes, strict=True):
        budget = max(budget, rows * columns * max(stack, math.prod(group.size() for group, _ in _cuts(record))))
    shapes = [record.plan.view.stored[ROWS:] for record in records]
    order = sorted(range(len(records)), key=lambda at: (-math.prod(shapes[at]), shapes[at]))
    return lockstep.waves(((at, math.prod(boxes[at])) for at in order), budget)


def _cuts(record: ParameterRecord) -> tuple[owners.Cut, ...]:
    """Shards of a stack's first dimension hold their matrices whole."""
    return tuple((group, dim) for dim, groups in enumerate(record.shard.stored_groups[ROWS:]) for group in groups)


def new_operand(record: ParameterRecord) -> Tensor:
    weight = local(record.param)
    return torch.zeros(weight.shape, dtype=record.operand_dtype, device=weight.device)


def first_job(job: Job, operand: Tensor) -> Job:
    # The bound keeps the largest float32 values from rounding to a bfloat16 infinity.
    scalars = job.scalars._replace(lr=-1.0, decay=1.0, max_step=torch.finfo(operand.dtype).max)
    state = {name: tensor for name, tensor in job.state.items() if name != "compensation"}
    return replace(job, weight=operand, state=state, rule=job.rule.before_products(), scalars=scalars)


def orthogonalize_(records: list[ParameterRecord], operands: list[Tensor], floors: list[float]) -> None:
    """Each matrix of a stack by itself."""
    alike: dict[tuple[Any, ...], list[owners.Part]] = defaultdict(list)
    for record, operand, floor in zip(records, operands, floors, strict=True):
        cuts, largest = _cuts(record), sharding.largest_box(record.param)[1:]
        matrices = operand.view(record.shard.view.stored)
        alike[cuts, operand.dtype, operand.device] += [owners.Part(matrix, largest, floor) for matrix in matrices]
    for (cuts, *_), parts in alike.items():
        owners.work_on_whole(parts, cuts, newton_schulz.orthogonalize_)


def second_job(record: ParameterRecord, operand: Tensor, scalars: StepScalars, key: int, skip: Tensor | None) -> Job:
    rule, view = record.plan.rule.after_products(), record.shard.view
    gain = record.options.step.update_rms * math.sqrt(max(view.whole[1:]))
    state = {name: record.read(name) for name in AFTER_PRODUCTS if name in record.plan.tensors}
    scalars = scalars._replace(state_free_lr_scale=gain)
    return Job(local(record.param), operand, state, rule, view, scalars, key, view.start, skip)
