"""The search for the mildest settings that fit a limit."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.peers import FUSED_ADAMW
from frugal_opt.reports.estimate.workload import Workload

RECOMMENDED = "LeanAdamW"
_LAST_RESORTS = ("BAdam", "RMSPropSN")  # which may hold even less, and take AdamW's rate
_SHARDS = (2, 4, 8, 16, 32, 64)


class Option(NamedTuple):
    optimizer: str
    workload: Workload
    peak: int


def _mixes(given: Workload) -> Iterator[Workload]:
    """Adds the savings that change the numbers to those that were asked for, and splits the batch into more passes.

    A costlier one comes only after every mix of the cheaper ones. Stepping in backward rules out exact global clipping
    and exact accumulation. bfloat16 weights and 8-bit state round.
    """
    halvings = [2**power for power in range(given.batch_size.bit_length()) if not given.batch_size % 2**power]
    for state_dtype, dtype, in_backward, split in itertools.product(
        dict.fromkeys((given.state_dtype, "8bit" if given.shards == 1 else given.state_dtype)),
        dict.fromkeys((given.dtype, "bfloat16" if given.weight_dtype.itemsize > 2 else given.dtype)),
        dict.fromkeys((given.step_in_backward, True)),
        dict.fromkeys((*halvings, given.batch_size)),
    ):
        mix = given._replace(state_dtype=state_dtype, dtype=dtype, step_in_backward=in_backward)
        yield mix._replace(batch_size=given.batch_size // split, grad_accumulation=given.grad_accumulation * split)


def _with_recomputation(estimator: Estimator, workload: Workload) -> list[Workload]:
    """These change no result. The chunked loss repeats one product, and checkpointing the whole forward pass."""
    chunked = workload._replace(chunked_loss=estimator.skeleton.can_chunk_loss)
    return [*dict.fromkeys([workload, chunked, chunked._replace(activation_checkpointing=True)])]


def mildest(estimator: Estimator, names: list[str], given: Workload, limit: int) -> Option:
    """The first settings under which one of these optimizers fits, or else the smallest peak.

    Small updates round away in torch's 16-bit weights, so there AdamW gives way to any other that is named.
    """

    def option(name: str, workload: Workload) -> Option:
        return Option(name, workload, estimator.estimate(name, workload).peak_bytes)

    tried = []
    for mix in _mixes(given):
        workloads = _with_recomputation(estimator, mix)
        sound = [name for name in names if name != FUSED_ADAMW or mix.weight_dtype.itemsize > 2] or names
        allowed = [name for name in sound if estimator.allows(name, mix)]
        options = [option(name, workloads[-1]) for name in allowed]
        if any(each.peak <= 2 * limit for each in options):  # recomputing may cost a little, but never that much
            options = [option(name, workload) for workload in workloads[:-1] for name in allowed] + options
        if fitting := [each for each in options if each.peak <= limit]:
            return fitting[0]
        tried += options
    least = min(each.peak for each in tried)
    return next(each for each in tried if each.peak <= 1.005 * least)  # with no saving that gives next to nothing


def choose(estimator: Estimator, given: Workload, limit: int) -> Option:
    """AdamW if it needs no more savings than ours does, and another class only where neither can fit."""
    best = mildest(estimator, [FUSED_ADAMW, RECOMMENDED], given, limit)
    if best.peak <= limit:
        return best
    names = [name for name in _LAST_RESORTS if estimator.allows(name, best.workload)]
    others = [Option(name, best.workload, estimator.estimate(name, best.workload).peak_bytes) for name in names]
    return max((each for each in others if each.peak <= limit), key=lambda each: each.peak, default=best)


def shards_needed(estimator: Estimator, leanest: Option, given: Workload, limit: int) -> int | None:
    workload = leanest.workload._replace(state_dtype=None if given.state_dtype == "8bit" else given.state_dtype)
    counts = (count for count in _SHARDS if count > given.shards)
    peaks = ((count, estimator.estimate(leanest.optimizer, workload._replace(shards=count))) for count in counts)
    return next((count for count, report in peaks if report.peak_bytes <= limit), None)
