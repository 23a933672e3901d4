"""Any change of subspace, one parameter at a time, and what becomes of the moments. It waits for the device."""

import math

import torch
from torch import Tensor

from frugal_opt.backends import maps
from frugal_opt.numerics import lockstep, randomness
from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections import LOW_RANK, modes
from frugal_opt.projections.gradient import Gradient
from frugal_opt.specs.rule import MOMENTS, arithmetic_dtype
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, pieces
from frugal_opt.stepping import counters, turns
from frugal_opt.stepping.record import SUBSPACE_AXES, ParameterRecord

_SUBSPACE_KEY = 1


def budget_for(records: list[ParameterRecord]) -> int:
    """How many float32 values of scratch space their refreshes or reductions may hold at once."""
    return 2 * max(record.param.numel() for record in records)


def age_of(record: ParameterRecord) -> int:
    return counters.read(record.state, "subspace_age")


def peak_of(record: ParameterRecord, grad: Tensor) -> Task[float]:
    """The gradient's largest magnitude on any shard. It is infinite if there is a NaN."""
    dtype = arithmetic_dtype(record.param.dtype)
    if grad.numel():
        peak = torch.maximum(grad.amax(), -grad.amin()).to(dtype).nan_to_num(math.inf, math.inf)
    else:
        peak = grad.new_zeros((), dtype=dtype)
    return (yield from lockstep.read((yield from record.shard.max(peak, BATCH, ROWS, COLUMNS))))


def scratch_values(record: ParameterRecord) -> int:
    """Roughly how many float32 values a refresh of this parameter holds at once."""
    batch, rows, columns = record.plan.view.whole
    projection, rank = LOW_RANK[record.options.state.projection], record.plan.rule.rank
    if ranks := record.plan.rule.ranks:
        carried = 5 * math.prod(ranks) if record.options.step.on_refresh == "carry" else 0
        return max(modes.scratch(projection, record.param.shape, ranks), carried)
    carried = 2 * rows * rank if record.options.step.on_refresh == "carry" and not _carries_in_place(record) else 0
    return batch * max(projection.scratch(rows, columns, rank), carried)


def refresh(due: list[tuple[ParameterRecord, Tensor]], budget: int) -> None:
    """Gives each parameter a new subspace. One whose gradient is zero or not finite waits for the next step."""
    peaks = lockstep.run(peak_of(record, grad) for record, grad in due)
    tasks = [
        (_refresh_one(record, grad, peak), scratch_values(record))
        for (record, grad), peak in zip(due, peaks, strict=True)
        if 0 < peak < math.inf
    ]
    for wave in lockstep.waves(tasks, budget):
        lockstep.run(wave)
    for (record, _), peak in zip(due, peaks, strict=True):
        if 0 < peak < math.inf:
            counters.write(record.state, "subspace_age", 1)
        elif age := age_of(record):
            counters.write(record.state, "subspace_age", age + 1)
        elif "slots" in record.state:  # if a user has zeroed them, they select every column
            record.read("slots").fill_(record.plan.rule.rank)


def subspace_of(record: ParameterRecord) -> dict[str, Tensor]:
    """A copy of the tensors that describe the subspace, with a batch dimension and in the dtype of the arithmetic."""
    batch, dtype = record.shard.view.shape[0], arithmetic_dtype(record.param.dtype)
    if record.plan.rule.ranks:
        return {name: record.read(name)[None].to(dtype, copy=True) for name in record.mode_bases}
    tensors = {name: record.read(name) for name in SUBSPACE_AXES if name in record.plan.tensors}
    return {
        name: tensor.view(batch, *tensor.shape[-2:]).to(dtype, copy=True)
        if tensor.is_floating_point()
        else tensor.view(batch, tensor.shape[-1]).long()
        for name, tensor in tensors.items()
    }


def _refresh_one(record: ParameterRecord, grad: Tensor, peak: float) -> Task[None]:
    projection, rank = LOW_RANK[record.options.state.projection], record.plan.rule.rank
    dtype = arithmetic_dtype(record.param.dtype)
    key = turns.random_key(record, _SUBSPACE_KEY, counters.read(record.state, "step"))
    tuning = record.options.step
    order = tuning.block_order, randomness.parameter_key(tuning.seed, record.index_in_optimizer)
    gradient = Gradient(record.shard.view.of(grad), peak, dtype, record.shard, key, order=order)
    if record.plan.rule.column_guard:
        gradient.scale = record.read("column_scale").view(len(gradient.matrices), 1, record.shard.view.shape[2]).sqrt()
    old = subspace_of(record) if age_of(record) else {}

    if ranks := record.plan.rule.ranks:
        chosen = yield from modes.choose(projection, gradient, record.param, ranks, old)
    else:
        chosen = yield from projection.choose(gradient, rank, old.get("basis", old.get("slots")))
    if record.plan.rule.subspace == "two_sided":
        chosen["row_basis"] = (yield from projection.choose(gradient.transposed(), rank, old.get("row_basis")))["basis"]
    for name, tensor in chosen.items():
        record.write(name, tensor)

    moments = [name for name in MOMENTS if name in record.plan.tensors]
    if not old or record.options.step.on_refresh == "reset":
        counters.write(record.state, "moment_step", 0)
        for name in moments:
            record.restart(name)
    elif record.options.step.on_refresh == "carry":
        new = subspace_of(record)
        if _carries_in_place(record):
            _carry_in_place(record, old["basis"].mT @ new["basis"])
        else:
            carried = []
            for name in moments:
                carried.append((name, (yield from _carry(record, name, old, new))))
            for name, moment in reversed(carried):
                record.write(name, moment)


def _carries_in_place(record: ParameterRecord) -> bool:
    """True for a lone first moment whose rows are whole, as LeanAdamW's are. A float32 copy would set its peak."""
    plan = record.plan
    is_plain = plan.rule.subspace == "basis" and plan.rule.stateful != "adam" and "exp_avg" not in plan.quantized
    return is_plain and not record.shard.groups[COLUMNS]


def _carry_in_place(record: ParameterRecord, overlap: Tensor) -> None:
    moment = record.read("exp_avg").view(record.moment_box()[0])
    for piece in pieces(moment[:, :, :1].expand(-1, -1, record.plan.view.whole[COLUMNS])):
        moment[piece] = moment[piece].to(overlap.dtype) @ overlap[piece[0]]


def _carry(record: ParameterRecord, name: str, old: dict[str, Tensor], new: dict[str, Tensor]) -> Task[Tensor]:
    """Moves a first moment by C = P_old^T P_new, and a second moment by the squares of C.

    What the old subspace did not cover of a new direction gets the row's mean second moment. With none, the next
    step in that direction would be up to 1 / sqrt(1 - beta2) times too long.
    """
    moment = record.read(name).view(record.moment_box()[0]).to(arithmetic_dtype(record.param.dtype))
    if record.has_sharded_rank:
        moment = yield from record.shard.sum(record.with_whole_rank(moment), COLUMNS)
    if name == "exp_avg":
        carried = _transfer(record, moment, old, new, power=1)
    else:
        # An overflowed entry would spread NaN through the product.
        moment = moment.clamp(max=torch.finfo(moment.dtype).max / (2 * moment.shape[2] ** 2))
        mean = moment.mean(2, keepdim=True)
        uncovered = (1 - _transfer(record, torch.ones_like(moment), old, new, power=2)).clamp_(min=0)
        carried = _transfer(record, moment, old, new, power=2).addcmul_(uncovered, mean)
    return carried[:, :, record.rank_span()] if record.has_sharded_rank else carried


def _transfer(
    record: ParameterRecord, moment: Tensor, old: dict[str, Tensor], new: dict[str, Tensor], power: int
) -> Tensor:
    if ranks := record.plan.rule.ranks:
        overlaps = [(old[name][0].T @ new[name][0]).pow_(power) for name in record.mode_bases]
        return maps.along_modes(moment.view(ranks), overlaps).reshape(moment.shape)
    if "basis" in old:
        if "row_basis" in old:
            moment = (new["row_basis"].mT @ old["row_basis"]).pow_(power) @ moment
        return moment @ (old["basis"].mT @ new["basis"]).pow_(power)

    rank, columns = record.plan.rule.rank, record.plan.view.whole[COLUMNS]
    carried = torch.empty_like(moment)
    for piece in pieces(moment[:, :, :1].expand(-1, -1, columns)):
        before, after = (
            maps.coordinate_slots(
                side["slots"][piece[0]], side["shifts"][:, record.shard.span(ROWS)][piece], columns, rank
            )
            if "shifts" in side
            else side["slots"][piece[0], None]
            for side in (old, new)
        )
        carried[piece] = maps.select(maps.spread(moment[piece], before), after, rank)
    return carried
