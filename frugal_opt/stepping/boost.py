"""The boost: longer steps early in a run, for weights that a look at their first step shows to need them.

An embedding or a head gets it if it starts as noise, since a trained one would be damaged. An orthogonalised matrix
gets it if it has been trained: its gradient has few directions, along which AdamW would move several times as far.
"""

import functools
import math

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.options import Boost
from frugal_opt.specs import Group
from frugal_opt.specs.rule import arithmetic_dtype
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, pieces
from frugal_opt.stepping import counters
from frugal_opt.stepping.entry import ParamEntry

OF_TABLES, OF_TRAINED = Boost(8, is_for_noise=True), Boost(5, is_for_noise=False)
# The layers' best rate falls with the width and a table's does not, so their ratio grows with it.
_WIDTH_FOR_EACH = 16
_FULL_STEPS = 200  # after these it fades, since in a long run its noise outweighs its head start
_COLUMNS_READ = 32
# What independent draws give, from uniform to normal ones, for each statistic of a table's first columns.
_NOISE = {
    "likeness": (0.6, 1.6),  # the rows' count times the mean squared cosine of two columns
    "spread": (0.1, 6.0),  # the rows' count times the relative variance of the columns' squared norms
    "smoothness": (-6.0, 6.0),  # the correlation of each row with the next, in standard errors
    "kurtosis": (1.6, 3.8),
}
# The F statistic of a matrix's magnitudes, by rows or by columns. Noise gives about 1, and trained matrices 5 to 100s.
_TRAINED = 3


def factor_for(entry: ParamEntry) -> float:
    """Of the step that has just been counted. The first looks at the weights, and the state keeps what it found."""
    if "boost" not in entry.plan.counters:
        return 1.0
    if not counters.read(entry.state, "boost"):
        counters.write(entry.state, "boost", first_boost(entry))
    return faded(entry, counters.read(entry.state, "boost"), counters.read(entry.state, "step"))


def boosted(entry: ParamEntry, scalars: StepScalars) -> StepScalars:
    if (factor := factor_for(entry)) == 1:
        return scalars
    if entry.plan.rule.subspace != "whole":
        return scalars._replace(state_free_lr_scale=scalars.state_free_lr_scale * factor)
    return scalars._replace(scale=scalars.scale * factor, nesterov_scale=scalars.nesterov_scale * factor)


def most_for(entry: ParamEntry) -> int:
    most, is_for_noise = entry.options.step.boost or (1, False)
    return max(1, min(most, entry.plan.view.whole[COLUMNS] // _WIDTH_FOR_EACH)) if is_for_noise else most


def first_boost(entry: ParamEntry) -> int:
    """It reads the weights, so every shard must ask."""
    most, boost = most_for(entry), entry.options.step.boost
    needs_it = _is_noise if boost and boost.is_for_noise else _is_trained
    return most if most > 1 and sharding.has_values(entry.param) and lockstep.run([needs_it(entry)])[0] else 1


def faded(entry: ParamEntry, boost: int, step: int) -> float:
    """A table whose rate is not that of the layers has been tuned by the user, and keeps it."""
    tuning = entry.options.step
    if boost == 1 or not tuning.boost or not all(_have_one_rate(entry.group, group) for group in tuning.layer_groups):
        return 1.0
    return max(1.0, boost * min(1.0, math.sqrt(_FULL_STEPS / step)))


def _have_one_rate(one: Group, other: Group) -> bool:
    return one["lr"] is other["lr"] or math.isclose(one["lr"], other["lr"], rel_tol=1e-6)


def _matrices(entry: ParamEntry) -> Tensor:
    return entry.shard.view.of((entry.param if entry.options.state.is_packed else sharding.local(entry.param)).detach())


def _is_trained(entry: ParamEntry) -> Task[bool]:
    """Training makes some rows or columns longer than others."""
    matrices, shard, whole = _matrices(entry), entry.shard, entry.plan.view.whole
    zeros = functools.partial(torch.zeros, dtype=arithmetic_dtype(matrices.dtype), device=matrices.device)
    by_row, by_column, squares = zeros(shard.view.shape[:2]), zeros(shard.view.shape[::2]), zeros(())
    for piece in pieces(matrices):
        sizes = matrices[piece].to(squares.dtype, copy=True).abs_()
        by_row[piece] = sizes.sum(COLUMNS)
        by_column[piece[0]] += sizes.sum(ROWS)
        squares += sizes.square_().sum()
        del sizes
    totals = yield from shard.sum(torch.stack([by_row.sum(), squares]), BATCH, ROWS, COLUMNS)
    mean, mean_square = totals / math.prod(whole)
    by_chance = (mean_square - mean**2).maximum(mean_square / 100)  # equal magnitudes would leave only rounding errors
    found = []
    for sums, along, across in ((by_row, COLUMNS, ROWS), (by_column, ROWS, COLUMNS)):
        means = (yield from shard.sum(sums, along)) / whole[along]
        spread = yield from shard.sum((means - mean).square().sum(), BATCH, across)
        found.append(spread / (whole[BATCH] * whole[across]) * whole[along] > _TRAINED * by_chance)
    return bool((yield from lockstep.read(found[0] | found[1])))


def _is_noise(entry: ParamEntry) -> Task[bool]:
    view = entry.shard.view
    columns = _matrices(entry)[:, :, : max(0, _COLUMNS_READ - view.start[COLUMNS])]
    columns = columns.clone() if entry.options.state.is_packed else columns
    sums = columns.new_zeros(_COLUMNS_READ + 1, _COLUMNS_READ, dtype=arithmetic_dtype(columns.dtype))
    span = slice(view.start[COLUMNS], view.start[COLUMNS] + columns.shape[COLUMNS])
    for piece in pieces(columns):
        values = columns[piece].flatten(0, 1).to(sums.dtype)
        sums[span, span] += values.T @ values
        sums[-1, 0] += (values[1:] * values[:-1]).sum()
        sums[-1, 1] += values.pow(4).sum()
        del values
    sums = yield from entry.shard.sum(sums, BATCH, ROWS, COLUMNS)
    gram, (with_next, fourth_powers), rows = sums[:-1], sums[-1, :2], view.whole[BATCH] * view.whole[ROWS]
    squares, count = gram.diagonal(), rows * _COLUMNS_READ
    cosines = (gram / squares.sqrt() / squares.sqrt()[:, None]).fill_diagonal_(0)
    found = {
        "likeness": rows * cosines.square().sum() / cosines.count_nonzero(),
        "spread": rows * (squares / squares.mean()).var(),
        "smoothness": math.sqrt(count) * with_next / squares.sum(),
        "kurtosis": count * fourth_powers / squares.sum().square(),
    }
    fits = torch.stack([(least < found[name]) & (found[name] < most) for name, (least, most) in _NOISE.items()])
    return bool((yield from lockstep.read(fits.all())))
