"""The boost: longer steps for an embedding or a head that starts as noise. A trained one would be damaged by them."""

import math

import torch

from frugal_opt import sharding
from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Task
from frugal_opt.specs.rule import arithmetic_dtype
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, pieces
from frugal_opt.stepping import counters
from frugal_opt.stepping.record import ParameterRecord

MOST = 8
# The layers' best rate falls with the width and a table's does not, so their ratio grows with it.
_WIDTH_FOR_EACH = 16
_FULL_STEPS = 200  # after these it fades, since in a long run its noise outweighs its head start
_COLUMNS_READ = 32
# The rows' count times the mean squared cosine of two columns. Noise gives 1, give or take 0.07.
_MOST_LIKENESS_OF_NOISE = 2.0


def boosted(record: ParameterRecord, scalars: StepScalars) -> StepScalars:
    """A table's first step looks at its weights, and the state keeps what it found. The step has been counted."""
    if record.options.step.most_boost is None:
        return scalars
    if not counters.read(record.state, "boost"):
        counters.write(record.state, "boost", first_boost(record))
    factor = faded(counters.read(record.state, "boost"), counters.read(record.state, "step"))
    if record.plan.rule.subspace != "whole":
        return scalars._replace(state_free_lr_scale=scalars.state_free_lr_scale * factor)
    return scalars._replace(scale=scalars.scale * factor, nesterov_scale=scalars.nesterov_scale * factor)


def boost_of_noise(record: ParameterRecord) -> int:
    return max(1, min(record.options.step.most_boost or 1, record.plan.view.whole[COLUMNS] // _WIDTH_FOR_EACH))


def first_boost(record: ParameterRecord) -> int:
    """It reads the weights, so every shard must ask."""
    most = boost_of_noise(record)
    return most if most > 1 and lockstep.run([_likeness(record)])[0] < _MOST_LIKENESS_OF_NOISE else 1


def faded(boost: int, step: int) -> float:
    return max(1.0, boost * min(1.0, math.sqrt(_FULL_STEPS / step)))


def _likeness(record: ParameterRecord) -> Task[float]:
    """How much more alike a table's first columns are than independent noise would be, at any scale."""
    view = record.shard.view
    wanted = max(0, _COLUMNS_READ - view.start[COLUMNS])
    columns = view.of(sharding.local(record.param))[:, :, :wanted]
    gram = columns.new_zeros(_COLUMNS_READ, _COLUMNS_READ, dtype=arithmetic_dtype(columns.dtype))
    span = slice(view.start[COLUMNS], view.start[COLUMNS] + columns.shape[COLUMNS])
    for piece in pieces(columns):
        values = columns[piece].flatten(0, 1).to(gram.dtype)
        gram[span, span] += values.T @ values
        del values
    gram = yield from record.shard.sum(gram, BATCH, ROWS, COLUMNS)
    lengths = gram.diagonal().sqrt().clamp(min=torch.finfo(gram.dtype).tiny)
    cosines = (gram / lengths / lengths[:, None]).fill_diagonal_(0)
    mean_square = cosines.square().sum() / cosines.count_nonzero().clamp(min=1)
    return (yield from lockstep.read(mean_square)) * view.whole[BATCH] * view.whole[ROWS]
