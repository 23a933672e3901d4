"""When an optimizer changes its subspace or its block. Other packages' optimizers are taken never to."""

from torch.optim import Optimizer

from frugal_opt.optimizer import PartitionedOptimizer, roster_of
from frugal_opt.stepping import counters
from frugal_opt.stepping.record import ParameterRecord
from frugal_opt.stepping.refresh import age_of
from frugal_opt.stepping.turns import Window


def _moving_parts(optimizer: Optimizer) -> tuple[list[ParameterRecord], list[Window]]:
    if not isinstance(optimizer, PartitionedOptimizer):
        return [], []
    roster = roster_of(optimizer, "profile")
    roster.confirm_refreshes()
    return (
        [record for record in roster.records if record.plan.rule.rank and record.state.get("subspace_age")],
        [window for window in roster.windows if 0 < window.width < len(window.units)],
    )


def steps_before_next(optimizer: Optimizer) -> int | None:
    """How many ordinary steps come first. None if no refresh is in sight."""
    records, windows = _moving_parts(optimizer)
    waits = [record.options.step.update_gap - age_of(record) for record in records]
    waits += [window.gap - 1 - window.age for window in windows]
    return max(0, min(waits)) if waits else None


def just_happened(optimizer: Optimizer) -> bool:
    records, windows = _moving_parts(optimizer)
    return any(age_of(record) == 1 for record in records) or any(window.turn and not window.age for window in windows)


def bring_forward(optimizer: Optimizer) -> None:
    """Makes the next step a refresh."""
    records, windows = _moving_parts(optimizer)
    for record in records:
        counters.write(record.state, "subspace_age", record.options.step.update_gap)
    for window in windows:
        window.bring_forward()
