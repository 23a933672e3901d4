"""When an optimizer changes its subspace or its block. Other packages' optimizers are taken never to."""

from torch.optim import Optimizer

from frugal_opt import counters
from frugal_opt.optimizer import PartitionedOptimizer
from frugal_opt.schedule import Rotation
from frugal_opt.slot import Slot


def _moving_parts(optimizer: Optimizer) -> tuple[list[Slot], list[Rotation]]:
    if not isinstance(optimizer, PartitionedOptimizer):
        return [], []
    slots, rotations = optimizer._survey()
    return (
        [slot for slot in slots if slot.plan.rule.rank and slot.state.get("subspace_age")],
        [rotation for rotation in rotations if 0 < rotation.width < len(rotation.units)],
    )


def steps_before_next(optimizer: Optimizer) -> int | None:
    """How many ordinary steps come first. None if no refresh is in sight."""
    slots, rotations = _moving_parts(optimizer)
    waits = [slot.method.tuning.update_gap - int(slot.state["subspace_age"]) for slot in slots]
    waits += [rotation.gap - 1 - rotation.members[0].group["block_age"] for rotation in rotations]
    return max(0, min(waits)) if waits else None


def just_happened(optimizer: Optimizer) -> bool:
    slots, rotations = _moving_parts(optimizer)
    return any(slot.state["subspace_age"] == 1 for slot in slots) or any(
        rotation.turn and not rotation.members[0].group["block_age"] for rotation in rotations
    )


def bring_forward(optimizer: Optimizer) -> None:
    """Makes the next step a refresh."""
    slots, rotations = _moving_parts(optimizer)
    for slot in slots:
        counters.write(slot.state, "subspace_age", slot.method.tuning.update_gap)
    for rotation in rotations:
        for member in rotation.members:
            member.group["block_age"] = rotation.gap - 1
