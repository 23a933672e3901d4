"""Turns AdamW's moments into the state of any of our optimizers."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.backends import reference
from frugal_opt.backends.job import Job
from frugal_opt.compat import wrappers
from frugal_opt.interop import adamw_checkpoint
from frugal_opt.interop.adamw_checkpoint import Saved
from frugal_opt.numerics import lockstep
from frugal_opt.optimizer import param_table_of
from frugal_opt.optimizer.option_checks import SCHEDULER_KEYS
from frugal_opt.specs import Group
from frugal_opt.specs.rule import TensorSpec
from frugal_opt.specs.scalars import NO_SCALARS
from frugal_opt.specs.view import COLUMNS
from frugal_opt.stepping import allocation, column_guard, counters, refresh
from frugal_opt.stepping.coefficients import scalars_for
from frugal_opt.stepping.entry import ParamEntry

# In a smaller subspace, such as LeanAdamW's, momentum averages too little of the noise to keep the loss from rising.
_LEAST_SHARE_WITH_MOMENTUM = 1 / 8


def convert(state_dict: Any, optimizer: Any) -> None:
    """Lets `optimizer` go on from a `torch.optim.AdamW`, in mid-run.

    Momentum is projected onto a subspace chosen from itself, and second moments are pooled over each subset. The step
    counts, `lr`, `betas`, `eps`, `weight_decay`, `maximize` and the scheduler's keys are taken over too. The source is
    only read, one parameter at a time. If it does not fit, this raises and changes nothing.
    See docs/migration.md#from-adamw-in-mid-run.

    Args:
        state_dict: AdamW's state dict, or the live AdamW.
        optimizer: One of frugal_opt's optimizers, on the same parameters.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=3e-4)
        >>> model(torch.ones(64)).sum().backward()
        >>> adamw.step()
        >>> optimizer = frugal_opt.LeanAdamW(model)
        >>> frugal_opt.convert(adamw.state_dict(), optimizer)
        >>> optimizer.param_groups[0]["lr"]
        0.0003
    """
    param_table = param_table_of(optimizer, "convert")
    entries = param_table.entries
    matched = adamw_checkpoint.match(state_dict, entries)

    groups = []
    for number, group in enumerate(param_table.groups):
        sources = [saved.group for entry, saved in zip(entries, matched, strict=True) if saved and entry.group is group]
        groups.append(group | _agreed_options(sources, wrappers.unwrap(optimizer).defaults, number))
        param_table.check_options(groups[-1])

    stateful = {place: saved for place, saved in enumerate(matched) if saved and saved.state}
    states = {entries[place].param: dict(saved.state) for place, saved in stateful.items()}
    entries = param_table.preview(groups, states)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for place, saved in stateful.items():
            states[entries[place].param] = entries[place].new_state()
            _fill_state(entries[place], saved)
    param_table.replace(groups, states)


def _agreed_options(sources: list[Group], known: Group, number: int) -> Group:
    """The options on which all the AdamW groups that one of ours draws from agree."""
    offers = [_options_of(source, known) for source in {id(source): source for source in sources}.values()]
    names = dict.fromkeys(name for offer in offers for name in offer)
    if disputed := [name for name in names if any(offer.get(name) != offers[0].get(name) for offer in offers)]:
        warnings.warn(
            f"The parameters of group {number} had different {' and '.join(disputed)} under AdamW, so the group keeps "
            "its own. Build this optimizer with AdamW's groups to take them over.",
            stacklevel=3,
        )
    return {name: offers[0][name] for name in names if name not in disputed}


def _options_of(source: Group, known: Group) -> Group:
    if source.get("amsgrad") or (source.get("decoupled_weight_decay") is False and source.get("weight_decay")):
        raise ValueError(
            "The checkpoint was trained with amsgrad=True or with Adam's coupled weight decay, and frugal_opt has "
            "neither. To go on without, set 'amsgrad' to False or 'weight_decay' to 0 in its param_groups."
        )
    beta1, beta2 = map(float, source["betas"])
    taken: Group = {name: float(source[name]) for name in ("lr", "eps", "weight_decay") if name in source}
    taken |= {"betas": (beta1, beta2), "momentum": beta1, "alpha": beta2, "maximize": bool(source.get("maximize"))}
    scheduled = {name: float(source[name]) for name in SCHEDULER_KEYS if name in source}
    return {name: value for name, value in taken.items() if name in known} | scheduled


def _fill_state(entry: ParamEntry, saved: Saved) -> None:
    if entry.plan.quantized and sharding.is_sharded(entry.param):
        raise NotImplementedError(f"Cannot convert {entry.label}: 8-bit state cannot be sharded. Use 'bfloat16'.")
    allocation.check_shards(entry)
    step = int(saved.state["step"])
    counters.write(entry.state, "step", step)
    if not step:
        return
    if "boost" in entry.plan.counters:  # the weights no longer show how the run began
        counters.write(entry.state, "boost", 1)

    # Each moment is stored so that our bias correction, if there is one, gives what AdamW's gave.
    scalars, rule = scalars_for(entry.options, 0.0, step, step), entry.plan.rule
    theirs1, theirs2 = (1 - float(beta) ** step for beta in saved.group["betas"])
    if rule.column_guard:  # first, since every moment is of the gradient times its scales
        column_guard.fill(entry, _local_copy(entry, saved, "exp_avg_sq").div_(theirs2), step, _damping(entry, saved))
    sign = -1 if saved.group.get("maximize") else 1  # torch keeps the negated gradient's

    def first_moment() -> Tensor:
        return _local_copy(entry, saved, "exp_avg").mul_(sign * scalars.correction1 / theirs1)

    low_first = None
    if rule.rank:
        refresh.refresh([(entry, first := first_moment())], budget=0)
        low_first = _projected(entry, first, power=1)
        del first

    if rule.stateful == "adam":
        second = _local_copy(entry, saved, "exp_avg_sq").mul_(scalars.correction2 / theirs2)
        second = (_projected if rule.rank else _guarded)(entry, second, power=2)
        if low_first is not None and "slots" not in entry.state:
            # Squaring the basis treats coordinates as independent. Along the momentum's own directions they are not.
            second = second.maximum((low_first / scalars.correction1).square_().mul_(scalars.correction2))
        entry.write("exp_avg_sq", second)
        del second
    if rule.subsets:
        second = _local_copy(entry, saved, "exp_avg_sq").mul_(
            scalars.subset_correction / theirs2 * _damping(entry, saved)
        )
        entry.write("subset_sq", second if rule.subsets == "elements" else _pooled(entry, second))
        del second
    if rule.stateful:  # last, since it may be stored relative to a second moment
        entry.write("exp_avg", _guarded(entry, first_moment(), power=1) if low_first is None else low_first)
    counters.write(entry.state, "moment_step", step)  # choosing a subspace has reset it


def _damping(entry: ParamEntry, saved: Saved) -> float:
    """A factor on the second moment that keeps the first steps as long as AdamW's. It fades as the moment does.

    Momentum shortens a noisy step, so without it the same rate can throw the loss far up. A role's step may also be
    scaled up.
    """
    beta1, rule, tuning = float(saved.group["betas"][0]), entry.plan.rule, entry.options.step
    is_mostly_remainder = rule.state_free and rule.rank < _LEAST_SHARE_WITH_MOMENTUM * entry.plan.view.whole[COLUMNS]
    for_momentum = 1.0 if rule.stateful and not is_mostly_remainder else (1 + beta1) / (1 - beta1)
    return for_momentum * max(1.0, tuning.state_free_lr_scale if rule.state_free else tuning.scale) ** 2


def _local_copy(entry: ParamEntry, saved: Saved, name: str) -> Tensor:
    """This shard's part of a saved moment, in the dtype of the arithmetic."""
    spec = TensorSpec(tuple(entry.param.shape), reference.arithmetic_dtype(entry.param.dtype))
    copy = sharding.allocate(entry.param, spec, entry.plan.view)
    sharding.copy_into(copy, saved.state[name].detach())
    part = sharding.local(copy)
    if lockstep.run([refresh.peak_of(entry, part)])[0] == math.inf:
        raise ValueError(f"The checkpoint's {name!r} for {entry.label} is not finite. Use an earlier checkpoint.")
    return part


def _as_gradient(entry: ParamEntry, values: Tensor) -> Job:
    """The first pass of a step already projects and pools, so it is given a moment in a gradient's place."""
    state, start = entry.working_state(), entry.moment_box()[1]
    return Job(values, values, state, entry.plan.rule, entry.shard.view, NO_SCALARS, 0, start)


def _guarded(entry: ParamEntry, moment: Tensor, power: int) -> Tensor:
    """For a moment that stays as large as its weight."""
    if entry.plan.rule.column_guard:
        view = entry.shard.view
        view.of(moment).mul_(entry.read("column_scale").view(view.shape[0], 1, view.shape[COLUMNS]) ** power)
    return moment


def _projected(entry: ParamEntry, moment: Tensor, power: int) -> Tensor:
    job = _as_gradient(entry, moment)
    names = job.state.keys() & {"basis", "row_basis", *entry.mode_bases, "column_scale"}  # the factors of `down`
    factors = {name: job.state[name].to(moment.dtype) ** power for name in names}
    low = reference.project(replace(job, state=job.state | factors)).low
    assert low is not None
    (low,) = lockstep.run([entry.shard.sum(low, *entry.low_axes)])
    return low[:, :, entry.rank_span()] if entry.has_sharded_rank else low


def _pooled(entry: ParamEntry, second: Tensor) -> Tensor:
    rule = entry.plan.rule
    sums = reference.project(_as_gradient(entry, second.sqrt_())).subset_squares
    assert sums is not None
    (sums,) = lockstep.run([entry.shard.sum(sums, *entry.subset_axes)])
    if rule.subsets == "runs" and rule.subset_mean:  # the last run may be shorter
        sums[-1] *= rule.subset_size / ((entry.param.numel() - 1) % rule.subset_size + 1)
    return sums * rule.subset_weight
