"""When an optimizer changes its subspace or its block. Other packages' optimizers are taken never to."""

from torch.optim import Optimizer

from frugal_opt.optimizer import PartitionedOptimizer, param_table_of
from frugal_opt.stepping import counters
from frugal_opt.stepping.block_schedule import Window, windows_of
from frugal_opt.stepping.entry import ParamEntry
from frugal_opt.stepping.refresh import age_of


def _moving_parts(optimizer: Optimizer) -> tuple[list[ParamEntry], list[Window]]:
    if not isinstance(optimizer, PartitionedOptimizer):
        return [], []
    param_table = param_table_of(optimizer, "profile")
    param_table.confirm_refreshes()
    entries = param_table.entries
    return (
        [entry for entry in entries if entry.plan.rule.rank and entry.state.get("subspace_age")],
        [window for window in windows_of(entries) if 0 < window.width < len(window.units)],
    )


def steps_before_next(optimizer: Optimizer) -> int | None:
    """How many ordinary steps come first. None if no refresh is in sight."""
    entries, windows = _moving_parts(optimizer)
    waits = [entry.options.step.update_gap - age_of(entry) for entry in entries]
    waits += [window.gap - 1 - window.age for window in windows]
    return max(0, min(waits)) if waits else None


def just_happened(optimizer: Optimizer) -> bool:
    entries, windows = _moving_parts(optimizer)
    return any(age_of(entry) == 1 for entry in entries) or any(window.turn and not window.age for window in windows)


def bring_forward(optimizer: Optimizer) -> None:
    """Makes the next step a refresh."""
    entries, windows = _moving_parts(optimizer)
    for entry in entries:
        counters.write(entry.state, "subspace_age", entry.options.step.update_gap)
    for window in windows:
        window.bring_forward()
