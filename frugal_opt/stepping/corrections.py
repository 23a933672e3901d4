"""Which 16-bit weights keep a correction under `rounding="auto"`: those whose steps are smaller than their spacing.

It is settled at a parameter's first step, so that memory does not grow as the rate decays. The state shows the choice:
`compensation` is empty where no bits are kept, and absent until then.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.options import RoleOptions
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.plan import make_plan
from frugal_opt.sharding import Shard
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, pieces
from frugal_opt.specs.weight_format import KAHAN_BITS
from frugal_opt.stepping import allocation
from frugal_opt.stepping.entry import ParamEntry

BITS = 4
_SPACING = 2**-8  # of typical bfloat16 weights, over their root mean square
_USUAL_SIZE = 0.02  # a transformer's. Smaller weights may grow to it, and it stands in for those that cannot be read


def with_format(options: RoleOptions, param: Tensor, state: Mapping[str, Any]) -> RoleOptions:
    """The options, with the bits that the weight or its state has."""
    if isinstance(param, PackedWeight):
        return _with(options, correction_bits=param.bits, is_packed=True)
    if not _is_automatic(options, param) or not isinstance(kept := state.get("compensation"), Tensor):
        return options
    return _with(options, correction_bits=kept.numel() and (KAHAN_BITS if kept.shape == param.shape else BITS))


def settle(entries: Iterable[ParamEntry], rates: Mapping[int, float], micro_batches: int) -> None:
    """Before a step, on every rank. `rates` are those that the groups were added with, by their ids."""
    lockstep.run(_settle(entry, rates, micro_batches) for entry in entries)


def foreseen(entry: ParamEntry, rates: Mapping[int, float], micro_batches: int) -> ParamEntry:
    """As it would be settled now. The other ranks may not be asking, so a shard stands for the whole."""
    if _is_open(entry):
        alone = replace(entry, shard=Shard(entry.shard.view._replace(whole=entry.shard.view.shape)))
        _choose(entry := replace(entry), lockstep.run([_bits_for(alone, rates, micro_batches)])[0])
    return entry


def as_packed(entry: ParamEntry) -> ParamEntry:
    """A copy, as it would be after `pack_weights`."""
    _choose(entry := replace(entry, options=_with(entry.options, is_packed=True)), BITS)
    return entry


def drop_unused(entry: ParamEntry) -> None:
    """After a cast to float32, a change of `rounding`, or packing. At most half a level is lost, once."""
    kept = entry.state.get("compensation")
    if isinstance(kept, Tensor) and "compensation" not in entry.plan.tensors:
        is_automatic = kept.shape != entry.param.shape or _is_thin(entry)
        if is_automatic or entry.options.state.is_packed:
            del entry.state["compensation"]


def _settle(entry: ParamEntry, rates: Mapping[int, float], micro_batches: int) -> Task[None]:
    if _is_open(entry):
        _choose(entry, (yield from _bits_for(entry, rates, micro_batches)))
        if entry.state:
            entry.state["compensation"] = entry.new_tensor("compensation")
    elif (options := with_format(entry.options, entry.param, entry.state)) != entry.options:
        _choose(entry, options.state.correction_bits)
    drop_unused(entry)


def _is_automatic(options: RoleOptions, param: Tensor) -> bool:
    is_narrow = param.dtype in (torch.bfloat16, torch.float16) and not isinstance(param, PackedWeight)
    return is_narrow and options.state.rounding == "auto" and not options.state.master_weights


def _is_open(entry: ParamEntry) -> bool:
    return _is_automatic(entry.options, entry.param) and "compensation" not in entry.state


def _is_thin(entry: ParamEntry) -> bool:
    return entry.param.ndim < 2 or entry.plan.view.stored[COLUMNS] < 2


def _with(options: RoleOptions, **fields: Any) -> RoleOptions:
    return options._replace(state=options.state._replace(**fields))


def _choose(entry: ParamEntry, bits: int | None) -> None:
    is_active = entry.plan.rule.subspace != "empty" or not entry.projection.turns_by
    entry.options = _with(entry.options, correction_bits=bits)
    entry.plan = make_plan(entry.options.state, tuple(entry.param.shape), entry.param.dtype, is_active)


def _bits_for(entry: ParamEntry, rates: Mapping[int, float], micro_batches: int) -> Task[int]:
    # A scheduler notes its peak. Without one, a warm-up by hand may have lowered the rate that the group came with.
    group = entry.group
    peak: Any = group.get("max_lr", group.get("initial_lr", rates.get(id(group), 0.0)))
    peak = float(peak) * (float(peak) < 1)  # a rate of 1 is only there for a schedule to multiply
    step = max(peak, float(group["lr"])) / math.sqrt(micro_batches)
    if not entry.param.numel() or not entry.in_turn(True).plan.moves:
        return 0
    if step >= _SPACING * _USUAL_SIZE and not step < _SPACING * (yield from _size_of(entry)):
        return 0
    # Vectors are few, and a gain near 1 is the coarsest weight of all.
    return KAHAN_BITS if _is_thin(entry) or allocation.cuts_runs(entry, 8 // BITS) else BITS


def _size_of(entry: ParamEntry) -> Task[float]:
    """The root mean square."""
    view, weight = entry.shard.view, sharding.local(entry.param).detach()
    if weight.is_meta:
        return 1.0 if weight.ndim < 2 else _USUAL_SIZE
    matrices, total = weight.reshape(view.stored), weight.new_zeros((), dtype=torch.float32)
    for piece in pieces(matrices) if weight.numel() else ():
        total += matrices[piece].float().square_().sum()
    total = yield from entry.shard.sum(total, BATCH, ROWS, COLUMNS)
    return math.sqrt(float((yield from lockstep.read(total))) / max(1, math.prod(view.whole)))
