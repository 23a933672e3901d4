"""What an optimizer adds to each parameter: state, to the byte, and scratch space."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from frugal_opt import sharding
from frugal_opt.optimizer import roster_of
from frugal_opt.optimizer.roster import Lineup
from frugal_opt.plan import Plan
from frugal_opt.presets.table import CLASSES
from frugal_opt.reports.estimate import scratch
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.stepping import turns

_STEP_COUNTER_BYTES = 4


class Costs(NamedTuple):
    """Bytes on one device. The lists follow `model.parameters()`."""

    state: int
    states: list[int]
    step_scratch: int
    refresh_scratch: int = 0
    # Where it steps in the backward pass: what the parameters at these places need together, in a step or a refresh.
    bucket_scratch: Callable[[list[int], bool], int] | None = None


def optimizer_names() -> list[str]:
    return ["AdamW", *CLASSES]


def local_size(shape: Sequence[int], shards: int, dim: int | None = 0) -> int:
    """The values on the first shard, which is the fullest."""
    return math.prod(-(-size // shards) if place == dim else size for place, size in enumerate(shape))


def local_bytes(param: Tensor, shards: int) -> int:
    return local_size(param.shape, shards) * param.element_size()


def costs_of(name: str, model: nn.Module, workload: Workload, **options: Any) -> Costs:
    if name == "AdamW":
        return _torch_adamw(model, workload)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Small updates round away|.* saves next to nothing"
        )  # nothing is trained here
        optimizer = CLASSES[name](model, **options)
    # Given to the constructor, "8bit" would need bitsandbytes to be installed.
    groups = [group | {"state_dtype": workload.state_dtype} for group in optimizer.param_groups]
    return _ours(roster_of(optimizer, "costs_of").preview(groups, {}), workload)


def _torch_adamw(model: nn.Module, workload: Workload) -> Costs:
    sizes = [local_bytes(param, workload.shards) * param.requires_grad for param in model.parameters()]
    states = [2 * size + _STEP_COUNTER_BYTES if size else 0 for size in sizes]
    if workload.device == "cuda":  # the default there, foreach, takes the root of every second moment at once
        return Costs(sum(states), states, sum(sizes))
    # The loop holds a root, its quotient, and the quotient of the parameter before.
    return Costs(sum(states), states, max(2 * size + before for before, size in zip([0, *sizes], sizes, strict=False)))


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
        step = max(scratch.of_column_guard(records), *(steps[place] for place in places))
        return max(step, scratch.of_whole_refresh(records, workload) if refresh else 0)

    step_scratch = max(scratch.of_column_guard(lineup.records), *steps)
    refresh_scratch = scratch.of_whole_refresh(lineup.records, workload)
    return Costs(
        sum(states), states, step_scratch, refresh_scratch, bucket_scratch if workload.step_in_backward else None
    )


def _local_state(plan: Plan, shape: Sequence[int], shards: int) -> int:
    """FSDP2 cuts the first dimension. A tensor with no dimension that follows it, such as a basis, is replicated."""
    cut = sharding.view_axes(shape, plan.view.transposed)[0]
    total = 0
    for spec in plan.tensors.values():
        dim = 0 if spec.axes is None else spec.axes.index(cut) if cut in spec.axes else None
        total += local_size(spec.shape, shards, dim) * spec.dtype.itemsize
    return total
