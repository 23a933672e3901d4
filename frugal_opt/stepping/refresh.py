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
from frugal_opt.stepping import counters
from frugal_opt.stepping.entry import SUBSPACE_AXES, ParamEntry

_SUBSPACE_KEY = 1  # rounding noise has the keys from 0 down


def age_of(entry: ParamEntry) -> int:
    return counters.read(entry.state, "subspace_age")


def peak_of(entry: ParamEntry, grad: Tensor) -> Task[float]:
    """The gradient's largest magnitude on any shard. It is infinite if there is a NaN."""
    dtype = arithmetic_dtype(entry.param.dtype)
    if grad.numel():
        peak = torch.maximum(grad.amax(), -grad.amin()).to(dtype).nan_to_num(math.inf, math.inf)
    else:
        peak = grad.new_zeros((), dtype=dtype)
    return (yield from lockstep.read((yield from entry.shard.max(peak, BATCH, ROWS, COLUMNS))))


def scratch_values(entry: ParamEntry) -> int:
    """Roughly how many float32 values a refresh of this parameter holds at once."""
    batch, rows, columns = entry.plan.view.whole
    projection, rank = LOW_RANK[entry.options.state.projection], entry.plan.rule.rank
    if ranks := entry.plan.rule.ranks:
        carried = 5 * math.prod(ranks) if entry.options.step.on_refresh == "carry" else 0
        return max(modes.scratch(projection, entry.param.shape, ranks), carried)
    carried = 2 * rows * rank if entry.options.step.on_refresh == "carry" and not _carries_in_place(entry) else 0
    return batch * max(projection.scratch(rows, columns, rank), carried)


def refresh(due: list[tuple[ParamEntry, Tensor]], budget: int) -> None:
    """Gives each parameter a new subspace. One whose gradient is zero or not finite waits for the next step."""
    peaks = lockstep.run(peak_of(entry, grad) for entry, grad in due)
    tasks = [
        (_refresh_one(entry, grad, peak), scratch_values(entry))
        for (entry, grad), peak in zip(due, peaks, strict=True)
        if 0 < peak < math.inf
    ]
    for wave in lockstep.waves(tasks, budget):
        lockstep.run(wave)
    for (entry, _), peak in zip(due, peaks, strict=True):
        if 0 < peak < math.inf:
            counters.write(entry.state, "subspace_age", 1)
        elif age := age_of(entry):
            counters.write(entry.state, "subspace_age", age + 1)
        elif "slots" in entry.state:  # if a user has zeroed them, they select every column
            entry.read("slots").fill_(entry.plan.rule.rank)


def subspace_of(entry: ParamEntry) -> dict[str, Tensor]:
    """A copy of the tensors that describe the subspace, with a batch dimension and in the dtype of the arithmetic."""
    batch, dtype = entry.shard.view.shape[0], arithmetic_dtype(entry.param.dtype)
    if entry.plan.rule.ranks:
        return {name: entry.read(name)[None].to(dtype, copy=True) for name in entry.mode_bases}
    tensors = {name: entry.read(name) for name in SUBSPACE_AXES if name in entry.plan.tensors}
    return {
        name: tensor.view(batch, *tensor.shape[-2:]).to(dtype, copy=True)
        if tensor.is_floating_point()
        else tensor.view(batch, tensor.shape[-1]).long()
        for name, tensor in tensors.items()
    }


def _refresh_one(entry: ParamEntry, grad: Tensor, peak: float) -> Task[None]:
    projection, rank = LOW_RANK[entry.options.state.projection], entry.plan.rule.rank
    dtype = arithmetic_dtype(entry.param.dtype)
    key = entry.random_key(_SUBSPACE_KEY)
    tuning = entry.options.step
    order = tuning.block_order, randomness.parameter_key(tuning.seed, entry.index_in_optimizer)
    gradient = Gradient(entry.shard.view.of(grad), peak, dtype, entry.shard, key, order=order)
    if entry.plan.rule.column_guard:
        gradient.scale = entry.read("column_scale").view(len(gradient.matrices), 1, entry.shard.view.shape[2]).sqrt()
    old = subspace_of(entry) if age_of(entry) else {}

    if ranks := entry.plan.rule.ranks:
        chosen = yield from modes.choose(projection, gradient, entry.param, ranks, old)
    else:
        chosen = yield from projection.choose(gradient, rank, old.get("basis", old.get("slots")))
    if entry.plan.rule.subspace == "two_sided":
        chosen["row_basis"] = (yield from projection.choose(gradient.transposed(), rank, old.get("row_basis")))["basis"]
    for name, tensor in chosen.items():
        entry.write(name, tensor)

    moments = [name for name in MOMENTS if name in entry.plan.tensors]
    if not old or entry.options.step.on_refresh == "reset":
        counters.write(entry.state, "moment_step", 0)
        for name in moments:
            entry.restart(name)
    elif entry.options.step.on_refresh == "carry":
        new = subspace_of(entry)
        if _carries_in_place(entry):
            _carry_in_place(entry, old["basis"].mT @ new["basis"])
        else:
            carried = []
            for name in moments:
                carried.append((name, (yield from _carry(entry, name, old, new))))
            for name, moment in reversed(carried):
                entry.write(name, moment)


def _carries_in_place(entry: ParamEntry) -> bool:
    """True for a lone first moment whose rows are whole, as LeanAdamW's are. A float32 copy would set its peak."""
    plan = entry.plan
    is_plain = plan.rule.subspace == "basis" and plan.rule.stateful != "adam" and "exp_avg" not in plan.quantized
    return is_plain and not entry.shard.groups[COLUMNS]


def _carry_in_place(entry: ParamEntry, overlap: Tensor) -> None:
    moment = entry.read("exp_avg").view(entry.moment_box()[0])
    for piece in pieces(moment[:, :, :1].expand(-1, -1, entry.plan.view.whole[COLUMNS])):
        moment[piece] = moment[piece].to(overlap.dtype) @ overlap[piece[0]]


def _carry(entry: ParamEntry, name: str, old: dict[str, Tensor], new: dict[str, Tensor]) -> Task[Tensor]:
    """Moves a first moment by C = P_old^T P_new, and a second moment by the squares of C.

    What the old subspace did not cover of a new direction gets the row's mean second moment. With none, the next
    step in that direction would be up to 1 / sqrt(1 - beta2) times too long.
    """
    moment = entry.read(name).view(entry.moment_box()[0]).to(arithmetic_dtype(entry.param.dtype))
    if entry.has_sharded_rank:
        moment = yield from entry.shard.sum(entry.with_whole_rank(moment), COLUMNS)
    if name == "exp_avg":
        carried = _transfer(entry, moment, old, new, power=1)
    else:
        # An overflowed entry would spread NaN through the product.
        moment = moment.clamp(max=torch.finfo(moment.dtype).max / (2 * moment.shape[2] ** 2))
        mean = moment.mean(2, keepdim=True)
        uncovered = (1 - _transfer(entry, torch.ones_like(moment), old, new, power=2)).clamp_(min=0)
        carried = _transfer(entry, moment, old, new, power=2).addcmul_(uncovered, mean)
    return carried[:, :, entry.rank_span()] if entry.has_sharded_rank else carried


def _transfer(entry: ParamEntry, moment: Tensor, old: dict[str, Tensor], new: dict[str, Tensor], power: int) -> Tensor:
    if ranks := entry.plan.rule.ranks:
        overlaps = [(old[name][0].T @ new[name][0]).pow_(power) for name in entry.mode_bases]
        return maps.along_modes(moment.view(ranks), overlaps).reshape(moment.shape)
    if "basis" in old:
        if "row_basis" in old:
            moment = (new["row_basis"].mT @ old["row_basis"]).pow_(power) @ moment
        return moment @ (old["basis"].mT @ new["basis"]).pow_(power)

    rank, columns = entry.plan.rule.rank, entry.plan.view.whole[COLUMNS]
    carried = torch.empty_like(moment)
    for piece in pieces(moment[:, :, :1].expand(-1, -1, columns)):
        before, after = (
            maps.coordinate_slots(
                side["slots"][piece[0]], side["shifts"][:, entry.shard.span(ROWS)][piece], columns, rank
            )
            if "shifts" in side
            else side["slots"][piece[0], None]
            for side in (old, new)
        )
        carried[piece] = maps.select(maps.spread(moment[piece], before), after, rank)
    return carried
