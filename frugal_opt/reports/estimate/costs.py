"""What an optimizer adds to each parameter: state, to the byte, and scratch space."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from frugal_opt import sharding
from frugal_opt.optimizer import roster_of
from frugal_opt.optimizer.roster import Lineup
from frugal_opt.plan import Plan
from frugal_opt.presets.table import CLASSES
from frugal_opt.reports.estimate import scratch
from frugal_opt.reports.estimate.footprint import Costs, local_size
from frugal_opt.reports.estimate.peers import PEERS
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.stepping import micro_steps, turns


def optimizer_names() -> list[str]:
    return ["AdamW", *CLASSES]


def costs_of(name: str, model: nn.Module, workload: Workload, **options: Any) -> Costs:
    if name in PEERS:
        return PEERS[name](model, workload)
    with warnings.catch_warnings():  # nothing is trained here
        warnings.filterwarnings("ignore", "Small updates round away|.* saves next to nothing")
        optimizer = CLASSES[name](model, **options)
    # Given to the constructor, "8bit" would need bitsandbytes to be installed.
    groups = [group | {"state_dtype": workload.state_dtype} for group in optimizer.param_groups]
    return _ours(roster_of(optimizer, "costs_of").preview(groups, {}), workload)


def _ours(lineup: Lineup, workload: Workload) -> Costs:
    def state_of(place: int, active: bool) -> int:
        record = turns.in_turn(lineup.records[place], active)
        return _local_state(record.plan, record.param.shape, workload.shards) * record.param.requires_grad

    in_turn = [state_of(place, True) for place in range(len(lineup.records))]
    states = list(in_turn)
    for window in lineup.windows:
        resting = {member.index_in_optimizer: state_of(member.index_in_optimizer, False) for member in window.members}
        # After as many turns as there are units, the window is back where it began.
        windows = (window.active(turn) for turn in range(max(1, len(window.units))))
        fullest = max(windows, key=lambda window: sum(in_turn[place] - resting[place] for place in window))
        for place in resting.keys() - fullest:
            states[place] = resting[place]

    steps = [scratch.of_step(record, workload) for record in lineup.records]

    def bucket_scratch(places: list[int], refresh: bool) -> int:
        records = [lineup.records[place] for place in places]
        step = max(scratch.of_many(records, workload), *(steps[place] for place in places))
        return max(step, scratch.of_whole_refresh(records, workload) if refresh else 0)

    step_scratch = max(scratch.of_many(lineup.records, workload), *steps)
    refresh_scratch = scratch.of_whole_refresh(lineup.records, workload)
    in_backward = bucket_scratch if workload.step_in_backward else None
    is_hindered = any(micro_steps.obstacle(turns.in_turn(record, True).plan) for record in lineup.records)
    return Costs(sum(states), states, step_scratch, refresh_scratch, in_backward, not is_hindered)


def _local_state(plan: Plan, shape: Sequence[int], shards: int) -> int:
    """FSDP2 cuts the first dimension. A tensor with no dimension that follows it, such as a basis, is replicated."""
    cut = sharding.view_axes(shape, plan.view.transposed)[0]
    total = 0
    for spec in plan.tensors.values():
        dim = 0 if spec.axes is None else spec.axes.index(cut) if cut in spec.axes else None
        total += local_size(spec.shape, shards, dim) * spec.dtype.itemsize
    return total
