"""The bytes that a step or a refresh holds for a moment. The tests compare these formulas with the allocator."""

import math
from collections import Counter

import torch

from frugal_opt import backends
from frugal_opt.backends.job import Signature
from frugal_opt.backward import clipping
from frugal_opt.numerics import newton_schulz
from frugal_opt.plan import Plan, make_plan
from frugal_opt.projections import LOW_RANK
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.stepping import batched_refresh, column_guard, refresh
from frugal_opt.stepping.record import ParameterRecord

_FLOAT = 4
_PIECE = {"cpu": 2**19, "cuda": 2**24}  # as in `view.pieces`
_COMPILED_TILES = 2**18
TRITON_WAVE = 2**26  # small jobs share a launch until their buffers take this much


def _piece(record: ParameterRecord, workload: Workload) -> int:
    return _FLOAT * min(record.param.numel(), _PIECE[workload.device])


def _is_compiled(plan: Plan, dtype: torch.dtype, workload: Workload) -> bool:
    signature = Signature(plan.rule.before_products(), torch.device("cpu"), dtype, dtype, plan.working_dtypes)
    return workload.device == "cpu" and backends.choose(workload.backend, signature).name == "cpu"


def _is_in_triton(plan: Plan, workload: Workload) -> bool:
    """Only rules that the kernels are sure to take. Between a shard's kernels, torch does part of the step."""
    is_taken = plan.rule.subspace in ("whole", "empty", "basis") and plan.rule.subsets in (None, "rows", "elements")
    return is_taken and workload.device == "cuda" and workload.backend == "auto" and workload.shards == 1


def of_triton_job(plan: Plan, dtype: torch.dtype) -> int:
    """The buffers between a job's passes: one value for each row and direction, two under a sign, and rows' sums."""
    (batch, rows, _), rule = plan.view.whole, plan.rule
    return batch * rows * ((1 + (rule.state_free == "sign")) * dtype.itemsize * rule.rank + 3 * _FLOAT)


def of_step(record: ParameterRecord, workload: Workload) -> int:
    """For a block method, in the parameter's turn."""
    plan = make_plan(record.options.state, tuple(record.param.shape), record.param.dtype)
    batch, rows, columns = plan.view.whole
    basis = 0 if plan.rule.ranks else _FLOAT * batch * columns * plan.rule.rank  # those of the modes are small
    if _is_compiled(plan, record.param.dtype, workload):
        working = 2 * basis + _COMPILED_TILES
    elif _is_in_triton(plan, workload):
        working = of_triton_job(plan, record.param.dtype)
    else:
        pieces = 7 if record.param.dtype.itemsize == 2 or plan.rule.packed_bits else 3
        working = basis + 3 * _FLOAT * batch * rows * plan.rule.rank + pieces * _piece(record, workload)
    if plan.rule.orthogonal:
        working = _with_orthogonalisation(record, workload, working)
    if workload.step_in_backward and workload.device == "cpu" and record.param.dtype.itemsize == 2:
        working = max(working, _FLOAT * min(record.param.numel(), clipping.CPU_PIECE))  # the norm is taken in float32
    # 8-bit state is stepped as float32 copies. Quantising one takes two more, its codes, and pieces for the noise.
    quantized = [math.prod(plan.tensors[name].shape) for name in plan.quantized]
    largest = max(quantized, default=0)
    return _FLOAT * sum(quantized) + max(working, 9 * largest + 8 * _FLOAT * min(largest, _PIECE[workload.device]))


def _with_orthogonalisation(record: ParameterRecord, workload: Workload, of_jobs: int) -> int:
    """The operand stays throughout. The products hold two more of its size, and a few of the short side squared."""
    device, (stack, rows, columns) = torch.device(workload.device), record.plan.view.whole
    dtype = torch.bfloat16 if device.type == "cuda" else newton_schulz.operand_dtype(record.param.dtype, device)
    together, size, square = newton_schulz.batch_size(rows, columns, device), rows * columns, min(rows, columns) ** 2
    # A batch is one more copy. Shards are copied to be sent, received and joined.
    copies = (together > 1) + 3 * (workload.shards > 1)
    squares = 5 if newton_schulz.stays_on_gram(rows, columns) else 3
    products = together * (copies * size + max(2 * size + square, size + squares * square))
    return dtype.itemsize * max(stack, together) * rows * columns + max(of_jobs, dtype.itemsize * products)


def of_many(records: list[ParameterRecord], workload: Workload) -> int:
    """What is held for several parameters at once, in a step."""
    jobs = (of_triton_job(each.plan, each.param.dtype) for each in records if _is_in_triton(each.plan, workload))
    return max(min(TRITON_WAVE, sum(jobs)), _of_column_guard(records))


def _of_column_guard(records: list[ParameterRecord]) -> int:
    """Matrices of one shape are measured together. Reading their gradients takes less than a step does."""
    alike = Counter(record.plan.view.whole for record in records if record.plan.rule.column_guard)
    most = max((count * batch * columns for (batch, _, columns), count in alike.items()), default=0)
    return _FLOAT * column_guard.VALUES_A_COLUMN * most


def of_refresh(record: ParameterRecord, workload: Workload) -> int:
    """The larger of a refresh alone, as the first one is, and of one in a batch."""
    if not record.plan.rule.rank:
        return 0
    copies = LOW_RANK[record.options.state.projection].gradient_copies
    if record.plan.rule.column_guard and record.param.numel() > _PIECE[workload.device]:
        copies += 1  # the next piece is scaled while the last is still held
    alone = _FLOAT * refresh.scratch_values(record) + copies * _piece(record, workload)
    return max(alone, _FLOAT * _in_batch(record, workload))


def _in_batch(record: ParameterRecord, workload: Workload) -> int:
    return batched_refresh.scratch_values(record, workload.device) if batched_refresh.can_take(record) else 0


def of_whole_refresh(records: list[ParameterRecord], workload: Workload) -> int:
    """Matrices are refreshed side by side, within a budget."""
    low_rank, budget = [record for record in records if record.plan.rule.rank], refresh.budget_for(records)
    sharing = [record for record in low_rank if LOW_RANK[record.options.state.projection].shares_scratch]
    wave = min(budget, sum(map(refresh.scratch_values, sharing)))
    batches = min(max(budget, batched_refresh.LEAST_BUDGET), sum(_in_batch(record, workload) for record in low_rank))
    return max(_FLOAT * wave, _FLOAT * batches, *(of_refresh(record, workload) for record in records))
