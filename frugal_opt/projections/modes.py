"""Tucker's form: a tensor gets one basis for each of its modes, chosen from that mode's unfolding (the HOSVD)."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from frugal_opt import sharding
from frugal_opt.numerics import randomness
from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.gradient import Gradient
from frugal_opt.projections.traits import LowRank
from frugal_opt.sharding import Shard
from frugal_opt.specs.rule import mode_bases
from frugal_opt.specs.view import View


def ranks_of(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """No unfolding has a higher rank than its short side."""
    return tuple(min(rank, size, math.prod(shape) // size) for size in shape)


def choose(
    projection: LowRank, gradient: Gradient, param: Tensor, ranks: tuple[int, ...], old: dict[str, Tensor]
) -> Task[dict[str, Tensor]]:
    """One mode after another, so that only one unfolded copy of the gradient is held."""
    chosen = {}
    for mode, (name, rank) in enumerate(zip(mode_bases(len(ranks)), ranks, strict=True)):
        chosen[name] = (yield from projection.choose(_unfolded(gradient, param, mode), rank, old.get(name)))["basis"]
    return chosen


def scratch(projection: LowRank, shape: Sequence[int], ranks: tuple[int, ...]) -> int:
    """Roughly how many float32 values `choose` holds at once."""
    count = math.prod(shape)
    return count + max(projection.scratch(count // size, size, rank) for size, rank in zip(shape, ranks, strict=True))


def _unfolded(gradient: Gradient, param: Tensor, mode: int) -> Gradient:
    """One matrix whose columns are this mode, and whose rows are all the others."""
    sizes, offsets = sharding.local_box(param)
    others = [dim for dim in range(param.ndim) if dim != mode]
    # The rows' order is of no account, so each shard's are numbered in one run.
    rows, whole_rows, first_row = 1, 1, 0
    for dim in others:
        first_row = first_row * param.shape[dim] + rows * offsets[dim]
        rows, whole_rows = rows * sizes[dim], whole_rows * param.shape[dim]
    view = View((1, rows, sizes[mode]), False, (0, first_row, offsets[mode]), (1, whole_rows, param.shape[mode]))

    cuts = {dim: gradient.shard.groups[axis] for dim, axis in enumerate(sharding.view_axes(param.shape, False))}
    shard = Shard(view, ((), tuple(group for dim in others for group in cuts.get(dim, ())), cuts.get(mode, ())))
    values = gradient.matrices if gradient.scale is None else gradient.matrices * gradient.scale
    matrices = values.reshape(sizes).movedim(mode, -1).reshape(view.shape)
    return replace(gradient, matrices=matrices, shard=shard, key=randomness.key_of(mode, key=gradient.key), scale=None)
