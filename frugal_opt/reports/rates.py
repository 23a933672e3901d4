"""The effective learning rates: `lr` times each factor by which a role's options lengthen or shorten its step."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from frugal_opt import sharding
from frugal_opt.reports.render.text import table
from frugal_opt.stepping import boost, counters
from frugal_opt.stepping.entry import ParamEntry


class Rates(NamedTuple):
    """Of the next step. A part that does not move has none."""

    stateful: float | None = None
    remainder: float | None = None
    is_a_bound: bool = False  # the boost depends on weights that cannot be read from here


def rates_of(entry: ParamEntry) -> Rates:
    rule, tuning, lr = entry.plan.rule, entry.options.step, float(entry.group["lr"])
    factor, is_a_bound = _boost(entry) if tuning.boost else (1.0, False)
    if rule.orthogonal:  # which leaves nothing of the other factors
        stateful = remainder = lr * tuning.update_rms * factor
    else:
        lr /= math.sqrt(rule.subset_size) if rule.subsets and not rule.subset_mean else 1
        stateful = lr * (tuning.scale * (factor if rule.subspace == "whole" else 1))
        remainder = lr * (tuning.state_free_lr_scale * factor)
    return Rates(stateful if rule.stateful else None, remainder if rule.state_free else None, is_a_bound)


def _boost(entry: ParamEntry) -> tuple[float, bool]:
    if entry.state.get("boost"):
        return boost.faded(entry, counters.read(entry.state, "boost"), counters.read(entry.state, "step") + 1), False
    if entry.param.is_meta or sharding.is_sharded(entry.param):  # the other ranks may not be asking
        most = boost.faded(entry, boost.most_for(entry), 1)
        return most, most > 1
    return boost.faded(entry, boost.first_boost(entry), 1), False


def by_role(entries: Iterable[ParamEntry]) -> str:
    """A table with a row for each role, or several where its parameters' rates differ."""
    alike = Counter((entry.role, float(entry.group["lr"]), rates_of(entry)) for entry in entries)

    def cell(rate: float | None, is_a_bound: bool = False) -> str:
        return "-" if rate is None else f"{'up to ' * is_a_bound}{rate:.2e}"

    rows = [
        [role, str(count), cell(lr), cell(stateful, is_a_bound and remainder is None), cell(remainder, is_a_bound)]
        for (role, lr, (stateful, remainder, is_a_bound)), count in alike.items()
    ]
    return table(["role", "tensors", "lr", "rate with state", "rate of the remainder"], rows)
