"""Which settings fit a budget, and the code for the least aggressive of them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from frugal_opt.reports.estimate.costs import optimizer_names
from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import Verdict

# From AdamW to the one that keeps the least of its state. At its defaults the second is AdamW too, with our savings.
LADDER = ("AdamW", "PartitionedOptimizer", "AdamSN", "AdamSNSM", "LeanAdamW")


class Option(NamedTuple):
    optimizer: str
    workload: Workload
    peak: int

    def summary(self) -> str:
        return f"{self.optimizer} with {', '.join(self.workload.savings())}, at {format_bytes(self.peak)}"


def _workloads(given: Workload) -> Iterator[Workload]:
    """Adds savings to those that were asked for. A costlier one comes only after every mix of the cheaper ones.

    Checkpointing changes no result. Stepping in backward rules out DDP and exact global clipping. bfloat16 weights and
    8-bit state change the numbers.
    """
    choices = {
        "state_dtype": (given.state_dtype, "8bit" if given.shards == 1 else given.state_dtype),
        "dtype": (given.dtype, "bfloat16" if given.weight_dtype.itemsize > 2 else given.dtype),
        "step_in_backward": (given.step_in_backward, True),
        "activation_checkpointing": (given.activation_checkpointing, True),
    }
    for values in dict.fromkeys(itertools.product(*choices.values())):
        yield given._replace(**dict(zip(choices, values, strict=True)))  # type: ignore[arg-type]


def options(estimator: Estimator, given: Workload) -> list[Option]:
    """From the least aggressive to the most."""
    found = []
    for workload in _workloads(given):
        # torch's class has none of our savings, and small updates round away in its 16-bit weights.
        needs_ours = workload.step_in_backward or workload.state_dtype or workload.dtype != given.dtype
        for name in LADDER[1:] if needs_ours else LADDER:
            found.append(Option(name, workload, estimator.estimate(name, workload).peak_bytes))
    return found


def verdict(estimator: Estimator, found: list[Option], budget: int) -> Verdict:
    if all(option.peak > budget for option in found):
        leanest = min(found, key=lambda option: option.peak).workload
        others = (name for name in optimizer_names() if name not in LADDER)
        last_resorts = [Option(name, leanest, estimator.estimate(name, leanest).peak_bytes) for name in others]
        found = found + sorted(last_resorts, key=lambda option: -option.peak)
    if chosen := next((option for option in found if option.peak <= budget), None):
        sentence = f"The least aggressive setting that fits {format_bytes(budget)} is {chosen.summary()}:"
        return Verdict(budget, sentence, code_for(chosen), estimator.estimate(chosen.optimizer, chosen.workload))
    smallest = min(found, key=lambda option: option.peak)
    sentence = f"Nothing fits {format_bytes(budget)}. The smallest is {smallest.summary()}."
    return Verdict(budget, f"{sentence} Try more --shards, or a smaller --batch-size or --seq-len.")


def code_for(option: Option) -> str:
    """One line that runs, given `torch`, `frugal_opt` and `model`."""
    workload = option.workload
    package = "torch.optim" if option.optimizer == "AdamW" else "frugal_opt"
    state = f', state_dtype="{workload.state_dtype}"' if workload.state_dtype else ""
    statements = {
        f"model.to(torch.{workload.dtype})": workload.weight_dtype.itemsize == 2,
        "model.gradient_checkpointing_enable()": workload.activation_checkpointing,
        f"optimizer = {package}.{option.optimizer}(model.parameters(){state})": True,
        "frugal_opt.step_in_backward(optimizer)": workload.step_in_backward,
    }
    return "; ".join(statement for statement, is_needed in statements.items() if is_needed)


def peaks_by_setting(found: list[Option], budget: int) -> dict[str, dict[str, int]]:
    """8-bit state is listed only where it was asked for, or where nothing fits without it."""
    unchanged = [option for option in found if option.workload.state_dtype == found[0].workload.state_dtype]
    shown = unchanged if any(option.peak <= budget for option in unchanged) else found
    settings = itertools.groupby(shown, lambda option: ", ".join(option.workload.savings()))
    return {setting: {option.optimizer: option.peak for option in same} for setting, same in settings}
