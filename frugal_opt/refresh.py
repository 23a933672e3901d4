"""Changes of subspace: when they are due, and what becomes of the moments."""

import math

import torch
from torch import Tensor

from frugal_opt import counters, lockstep
from frugal_opt.backends import maps
from frugal_opt.backends.reference import MOMENTS, arithmetic_dtype
from frugal_opt.lockstep import Task
from frugal_opt.projections import PROJECTIONS, Gradient
from frugal_opt.slot import SUBSPACE_AXES, Slot
from frugal_opt.view import COLUMNS, ROWS, pieces

_SUBSPACE_KEY = 1


def is_due(slot: Slot) -> bool:
    """An age of 0 means that no subspace has been chosen yet."""
    return slot.plan.rule.rank > 0 and not 0 < age_of(slot) < slot.method.tuning.update_gap


def age_of(slot: Slot) -> int:
    return counters.read(slot.state, "subspace_age")


def peak_of(slot: Slot, grad: Tensor) -> Task[float]:
    """The gradient's largest magnitude on any shard. It is infinite if there is a NaN."""
    dtype = arithmetic_dtype(slot.param.dtype)
    if grad.numel():
        peak = torch.maximum(grad.amax(), -grad.amin()).to(dtype).nan_to_num(math.inf, math.inf)
    else:
        peak = grad.new_zeros((), dtype=dtype)
    return (yield from lockstep.read((yield from slot.shard.max(peak))))


def scratch_values(slot: Slot) -> int:
    """Roughly how many float32 values a refresh of this parameter holds at once."""
    batch, rows, columns = slot.plan.view.whole
    rank = slot.plan.rule.rank
    carried = 2 * rows * rank if slot.method.tuning.on_refresh == "carry" and not _carries_in_place(slot) else 0
    return batch * max(PROJECTIONS[slot.method.structure.projection].scratch(rows, columns, rank), carried)


def refresh(due: list[tuple[Slot, Tensor]], budget: int) -> None:
    """Gives each parameter a new subspace. One whose gradient is zero or not finite waits for the next step."""
    peaks = lockstep.run(peak_of(slot, grad) for slot, grad in due)
    tasks = [
        (_refresh_one(slot, grad, peak), scratch_values(slot))
        for (slot, grad), peak in zip(due, peaks, strict=True)
        if 0 < peak < math.inf
    ]
    for wave in lockstep.waves(tasks, budget):
        lockstep.run(wave)
    for (slot, _), peak in zip(due, peaks, strict=True):
        if 0 < peak < math.inf:
            counters.write(slot.state, "subspace_age", 1)
        elif age := age_of(slot):
            counters.write(slot.state, "subspace_age", age + 1)
        elif "slots" in slot.state:  # if a user has zeroed them, they select every column
            slot.read("slots").fill_(slot.plan.rule.rank)


def subspace_of(slot: Slot) -> dict[str, Tensor]:
    """A copy of the tensors that describe the subspace, with a batch dimension and in the dtype of the arithmetic."""
    batch, dtype = slot.shard.view.shape[0], arithmetic_dtype(slot.param.dtype)
    tensors = {name: slot.read(name) for name in SUBSPACE_AXES if name in slot.plan.tensors}
    return {
        name: tensor.view(batch, *tensor.shape[-2:]).to(dtype, copy=True)
        if tensor.is_floating_point()
        else tensor.view(batch, tensor.shape[-1]).long()
        for name, tensor in tensors.items()
    }


def _refresh_one(slot: Slot, grad: Tensor, peak: float) -> Task[None]:
    projection, rank = PROJECTIONS[slot.method.structure.projection], slot.plan.rule.rank
    dtype = arithmetic_dtype(slot.param.dtype)
    gradient = Gradient(slot.shard.view.of(grad), peak, dtype, slot.shard, slot.key(_SUBSPACE_KEY))
    old = subspace_of(slot) if age_of(slot) else {}

    chosen = yield from projection.choose(gradient, rank, old.get("basis"))
    if slot.plan.rule.subspace == "two_sided":
        chosen["row_basis"] = (yield from projection.choose(gradient.transposed(), rank, old.get("row_basis")))["basis"]
    for name, tensor in chosen.items():
        slot.write(name, tensor)

    moments = [name for name in MOMENTS if name in slot.plan.tensors]
    if not old or slot.method.tuning.on_refresh == "reset":
        counters.write(slot.state, "moment_step", 0)
        for name in moments:
            slot.restart(name)
    elif slot.method.tuning.on_refresh == "carry":
        new = subspace_of(slot)
        if _carries_in_place(slot):
            _carry_in_place(slot, old["basis"].mT @ new["basis"])
        else:
            for name in moments:
                yield from _carry(slot, name, old, new)


def _carries_in_place(slot: Slot) -> bool:
    """True for a lone first moment whose rows are whole, as LeanAdamW's are. A float32 copy would set its peak."""
    plan = slot.plan
    is_plain = plan.rule.subspace == "basis" and plan.rule.stateful != "adam" and "exp_avg" not in plan.quantized
    return is_plain and not slot.shard.groups[COLUMNS]


def _carry_in_place(slot: Slot, overlap: Tensor) -> None:
    moment = slot.read("exp_avg").view(slot.moment_box()[0])
    for piece in pieces(moment[:, :, :1].expand(-1, -1, slot.plan.view.whole[COLUMNS])):
        moment[piece] = moment[piece].to(overlap.dtype) @ overlap[piece[0]]


def _carry(slot: Slot, name: str, old: dict[str, Tensor], new: dict[str, Tensor]) -> Task[None]:
    """Moves a first moment by C = P_old^T P_new, and a second moment by the squares of C.

    What the old subspace did not cover of a new direction gets the row's mean second moment. With none, the next
    step in that direction would be up to 1 / sqrt(1 - beta2) times too long.
    """
    moment = slot.read(name).view(slot.moment_box()[0]).to(arithmetic_dtype(slot.param.dtype))
    sharded_rank = bool(slot.shard.groups[COLUMNS]) and slot.plan.rule.subspace != "two_sided"
    if sharded_rank:
        moment = yield from slot.shard.sum(slot.with_whole_rank(moment), COLUMNS)
    if name == "exp_avg":
        carried = _transfer(slot, moment, old, new, power=1)
    else:
        # An overflowed entry would spread NaN through the product.
        moment = moment.clamp(max=torch.finfo(moment.dtype).max / (2 * moment.shape[2] ** 2))
        mean = moment.mean(2, keepdim=True)
        uncovered = (1 - _transfer(slot, torch.ones_like(moment), old, new, power=2)).clamp_(min=0)
        carried = _transfer(slot, moment, old, new, power=2).addcmul_(uncovered, mean)
    slot.write(name, carried[:, :, slot.rank_span()] if sharded_rank else carried)


def _transfer(slot: Slot, moment: Tensor, old: dict[str, Tensor], new: dict[str, Tensor], power: int) -> Tensor:
    if "basis" in old:
        if "row_basis" in old:
            moment = (new["row_basis"].mT @ old["row_basis"]).pow_(power) @ moment
        return moment @ (old["basis"].mT @ new["basis"]).pow_(power)

    rank, columns = slot.plan.rule.rank, slot.plan.view.whole[COLUMNS]
    carried = torch.empty_like(moment)
    for piece in pieces(moment[:, :, :1].expand(-1, -1, columns)):
        before, after = (
            maps.coordinate_slots(
                side["slots"][piece[0]], side["shifts"][:, slot.shard.span(ROWS)][piece], columns, rank
            )
            if "shifts" in side
            else side["slots"][piece[0], None]
            for side in (old, new)
        )
        carried[piece] = maps.select(maps.spread(moment[piece], before), after, rank)
    return carried
