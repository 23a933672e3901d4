"""An orthogonalised step is two ordinary jobs with products between them, so every backend can take it.

The first writes the rule's direction into an operand, as a step at a rate of -1 on a weight of zeros. The second takes
the orthogonalised operand for its gradient, and moves the weight by SGD. The column guard scales both gradients:
the products would undo the first scaling, and a column of large inputs needs short steps.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from frugal_opt.backends.job import Job
from frugal_opt.numerics import newton_schulz
from frugal_opt.sharding import local
from frugal_opt.specs.rule import AFTER_PRODUCTS
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.stepping.record import ParameterRecord


def waves(records: list[ParameterRecord]) -> Iterator[list[int]]:
    """The places of records whose operands are held at once: no more values than the largest has, or than a batch."""
    order = sorted(range(len(records)), key=lambda at: records[at].plan.view.stored[1:])
    budget = max(max(each.param.numel(), newton_schulz.batch_values(local(each.param).device)) for each in records)
    wave: list[int] = []
    used = 0
    for at in order:
        if wave and used + records[at].param.numel() > budget:
            yield wave
            wave, used = [], 0
        wave.append(at)
        used += records[at].param.numel()
    yield wave


def new_operand(record: ParameterRecord) -> Tensor:
    weight = local(record.param)
    return torch.zeros(weight.shape, dtype=record.operand_dtype, device=weight.device)


def first_job(job: Job, operand: Tensor) -> Job:
    scalars = job.scalars._replace(lr=-1.0, decay=1.0, max_step=math.inf)
    state = {name: tensor for name, tensor in job.state.items() if name != "compensation"}
    return replace(job, weight=operand, state=state, rule=job.rule.before_products(), scalars=scalars)


def orthogonalize_(records: list[ParameterRecord], operands: list[Tensor], floors: list[float]) -> None:
    stacks = [operand.view(record.shard.view.stored) for record, operand in zip(records, operands, strict=True)]
    matrices = [matrix for stack in stacks for matrix in stack]
    newton_schulz.orthogonalize_(matrices, [floor for stack, floor in zip(stacks, floors, strict=True) for _ in stack])


def second_job(record: ParameterRecord, operand: Tensor, scalars: StepScalars, key: int, skip: Tensor | None) -> Job:
    rule, view = record.plan.rule.after_products(), record.shard.view
    gain = record.options.step.update_rms * math.sqrt(max(view.whole[1:]))
    state = {name: record.read(name) for name in AFTER_PRODUCTS if name in record.plan.tensors}
    scalars = scalars._replace(state_free_lr_scale=gain)
    return Job(local(record.param), operand, state, rule, view, scalars, key, view.start, skip)
