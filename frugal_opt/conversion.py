"""Turns AdamW's moments into the state of any of our optimizers."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt import adamw_checkpoint, checkpoint, counters, freezing, lockstep, options, refresh, sharding, stepping
from frugal_opt.adamw_checkpoint import Saved
from frugal_opt.backends import reference
from frugal_opt.backends.job import Job
from frugal_opt.coefficients import scalars_for
from frugal_opt.inspection import core_of
from frugal_opt.layout import Group
from frugal_opt.plan import TensorSpec
from frugal_opt.slot import Slot
from frugal_opt.view import COLUMNS

_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")


def convert(state_dict: Any, optimizer: Any) -> None:
    """Lets `optimizer` go on from a `torch.optim.AdamW`, given as its state dict or as the live optimizer.

    Momentum is projected onto a subspace chosen from itself, and second moments are pooled over each subset. The step
    counts, `lr`, `betas`, `eps`, `weight_decay`, `maximize` and the scheduler's keys are taken over too. The source is
    only read, one parameter at a time. If it does not fit, this raises and changes nothing.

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
    core = core_of(optimizer, "convert")
    slots = core._survey().slots
    matched = adamw_checkpoint.match(state_dict, slots)

    groups = []
    for number, group in enumerate(core.param_groups):
        sources = [saved.group for slot, saved in zip(slots, matched, strict=True) if saved and slot.group is group]
        groups.append(group | _agreed_options(sources, core.defaults, number))
        options.check_options(groups[-1], list(core.defaults), core._allowed)

    stateful = {place: saved for place, saved in enumerate(matched) if saved and saved.state}
    slots = core._survey(groups, has_state=stateful.__contains__).slots
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        states = {slots[place].param: _converted(slots[place], saved) for place, saved in stateful.items()}

    core.state.clear()
    core.state.update(states)
    checkpoint.replace_options(core.param_groups, groups)
    freezing.apply(core._survey().slots)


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
    scheduled = {name: float(source[name]) for name in _SCHEDULER_KEYS if name in source}
    return {name: value for name, value in taken.items() if name in known} | scheduled


def _converted(slot: Slot, saved: Saved) -> dict[str, Any]:
    if slot.plan.quantized and sharding.is_sharded(slot.param):
        raise NotImplementedError(f"Cannot convert {slot.label}: 8-bit state cannot be sharded. Use 'bfloat16'.")
    stepping.check_shards(slot)
    slot.state = slot.new_state()
    step = int(saved.state["step"])
    counters.write(slot.state, "step", step)
    if not step:
        return slot.state

    # Each moment is stored so that our bias correction, if there is one, gives what AdamW's gave.
    numbers, rule = scalars_for(slot.method, step, step), slot.plan.rule
    theirs1, theirs2 = (1 - float(beta) ** step for beta in saved.group["betas"])
    low_first = None
    if rule.stateful:
        sign = -1 if saved.group.get("maximize") else 1  # torch keeps the negated gradient's
        first = _local_copy(slot, saved, "exp_avg").mul_(sign * numbers.correction1 / theirs1)
        if rule.rank:
            refresh.refresh([(slot, first)], budget=0)
            first = low_first = _projected(slot, first, power=1)
        slot.write("exp_avg", first)
        del first

    if rule.stateful == "adam":
        second = _local_copy(slot, saved, "exp_avg_sq").mul_(numbers.correction2 / theirs2)
        if low_first is not None:
            second = _projected(slot, second, power=2)
        if low_first is not None and "basis" in slot.state:
            # Squaring the basis treats coordinates as independent. Along the momentum's own directions they are not.
            second = second.maximum((low_first / numbers.correction1).square_().mul_(numbers.correction2))
        slot.write("exp_avg_sq", second)
        del second
    if rule.subsets:
        second = _local_copy(slot, saved, "exp_avg_sq").mul_(
            numbers.subset_correction / theirs2 * _damping(slot, saved)
        )
        slot.write("subset_sq", second if rule.subsets == "elements" else _pooled(slot, second))
    counters.write(slot.state, "moment_step", step)  # choosing a subspace has reset it
    return slot.state


def _damping(slot: Slot, saved: Saved) -> float:
    """A factor on the second moment that keeps the first steps as long as AdamW's. It fades as the moment does.

    Momentum shortens a noisy step, so without it the same rate can throw the loss far up. A role's step may also be
    scaled up.
    """
    beta1, rule, tuning = float(saved.group["betas"][0]), slot.plan.rule, slot.method.tuning
    for_momentum = 1.0 if rule.stateful else (1 + beta1) / (1 - beta1)
    return for_momentum * max(1.0, tuning.state_free_lr_scale if rule.state_free else tuning.scale) ** 2


def _local_copy(slot: Slot, saved: Saved, name: str) -> Tensor:
    """This shard's part of a saved moment, in the dtype of the arithmetic."""
    spec = TensorSpec(tuple(slot.param.shape), reference.arithmetic_dtype(slot.param.dtype))
    copy = sharding.allocate(slot.param, spec, slot.plan.view)
    sharding.copy_into(copy, saved.state[name].detach())
    part = sharding.local(copy)
    if lockstep.run([refresh.peak_of(slot, part)])[0] == math.inf:
        raise ValueError(f"The checkpoint's {name!r} for {slot.label} is not finite. Use an earlier checkpoint.")
    return part


def _as_gradient(slot: Slot, values: Tensor) -> Job:
    """The first pass of a step already projects and pools, so it is given a moment in a gradient's place."""
    numbers = scalars_for(slot.method, 1, 1)
    return Job(values, values, slot.working_state(), slot.plan.rule, slot.shard.view, numbers, 0, slot.moment_box()[1])


def _projected(slot: Slot, moment: Tensor, power: int) -> Tensor:
    job = _as_gradient(slot, moment)
    bases = {name: basis.to(moment.dtype) ** power for name, basis in job.state.items() if name.endswith("basis")}
    low = reference.project(replace(job, state=job.state | bases)).low
    assert low is not None
    (low,) = lockstep.run([slot.shard.sum(low, *stepping._low_axes(slot))])
    sharded_rank = slot.plan.rule.subspace != "two_sided" and slot.shard.groups[COLUMNS]
    return low[:, :, slot.rank_span()] if sharded_rank else low


def _pooled(slot: Slot, second: Tensor) -> Tensor:
    rule = slot.plan.rule
    sums = reference.project(_as_gradient(slot, second.sqrt_())).subset_squares
    assert sums is not None
    (sums,) = lockstep.run([slot.shard.sum(sums, *stepping._SUBSET_AXES[rule.subsets])])
    if rule.subsets == "runs" and rule.subset_mean:  # the last run may be shorter
        sums[-1] *= rule.subset_size / ((slot.param.numel() - 1) % rule.subset_size + 1)
    return sums * rule.subset_weight
