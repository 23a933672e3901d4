"""Gathers what `frugal-opt memory` shows: a few rows to compare, a verdict if there is a budget, and the rest."""

import re

from frugal_opt.presets.table import CLASSES
from frugal_opt.reports.estimate import budget, headroom, paste
from frugal_opt.reports.estimate.budget import RECOMMENDED, Option
from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.peers import EIGHT_BIT_ADAMW, FUSED_ADAMW, LORA, PEERS
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import Budget, Findings, Report, Row, Verdict

_COMPARED = (RECOMMENDED, "LeanMuon", FUSED_ADAMW, EIGHT_BIT_ADAMW, LORA)


def every_class(estimator: Estimator, given: Workload) -> list[Report]:
    """torch's AdamW, and then ours from the most state to the least."""
    ours = [estimator.estimate(name, given) for name in CLASSES]
    return [estimator.estimate("AdamW", given), *sorted(ours, key=lambda report: (-report.largest.state, report.name))]


def find(estimator: Estimator, given: Workload, limit: Budget | None, lr: float) -> Findings:
    classes, flags = every_class(estimator, given), ", ".join(given.savings())
    names = [name for name in _COMPARED if name != LORA or estimator.allows(name, Workload(given.dtype))]
    if limit is None:
        rows = [Row(estimator.estimate(name, given)) for name in names] + [Row(classes[0])]
        return Findings(given.summary(), flags, rows, classes, _assumptions(given, None) + classes[0].notes)

    chosen = budget.choose(estimator, given, limit.usable)
    rows = [_row(estimator, chosen, given)]
    for name in names:
        start = given.without_our_savings() if name in PEERS else given
        if not estimator.allows(name, start):
            start = start._replace(step_in_backward=False)
        if name != chosen.optimizer:
            rows.append(_row(estimator, budget.mildest(estimator, [name], start, limit.usable), given))
    rows.append(Row(classes[0], f"{_brief(given.without_our_savings(), given)}, nothing added"))

    savings = [_row(estimator, option, given) for option in _one_by_one(estimator, chosen, given)]
    assumptions = _assumptions(chosen.workload, limit) + classes[0].notes
    if chosen.workload.takes_micro_steps:
        refusing = [name for name in names if name in CLASSES and not estimator.allows(name, chosen.workload)]
        assumptions += [f"{name} cannot step in backward over several passes." for name in refusing]
    return Findings(
        given.summary(), flags, rows, classes, assumptions, _verdict(estimator, chosen, given, limit, lr), savings
    )


def _settings(workload: Workload, given: Workload) -> str:
    return ", ".join(workload.savings() + [workload.batch()] * (workload.batch_size != given.batch_size))


def _brief(workload: Workload, given: Workload) -> str:
    return re.sub(r"activation | weights| tokens", "", _settings(workload, given))


def _row(estimator: Estimator, option: Option, given: Workload) -> Row:
    report, settings = estimator.estimate(option.optimizer, option.workload), _brief(option.workload, given)
    is_lossy = option.optimizer in (FUSED_ADAMW, EIGHT_BIT_ADAMW) and option.workload.weight_dtype.itemsize == 2
    return Row(report, settings + "; small updates round away" * is_lossy)


def _one_by_one(estimator: Estimator, chosen: Option, given: Workload) -> list[Option]:
    """The way from the given settings to the chosen ones."""
    steps, workload = [given], given
    for fields in (
        ("dtype",),
        ("activation_checkpointing",),
        ("step_in_backward",),
        ("chunked_loss",),
        ("batch_size", "grad_accumulation"),
        ("state_dtype",),
    ):
        steps.append(workload := workload._replace(**{name: getattr(chosen.workload, name) for name in fields}))
    name = chosen.optimizer
    return [Option(name, step, estimator.estimate(name, step).peak_bytes) for step in dict.fromkeys(steps)]


def _verdict(estimator: Estimator, chosen: Option, given: Workload, limit: Budget, lr: float) -> Verdict:
    workload, size = chosen.workload, format_bytes(limit.total)
    what = f"{chosen.optimizer} with {_settings(workload, given)}"
    if chosen.peak > limit.usable:
        shards = budget.shards_needed(estimator, chosen, given, limit.usable)
        remedy = f"It fits on {shards} such devices: add --shards {shards}." if shards else "Try a smaller --seq-len."
        reasons = [remedy, f"Here the smallest peak is {format_bytes(chosen.peak)}: {what}.", _headroom(limit, given)]
        return Verdict(limit, f"Nothing fits {size} if every weight is trained.", reasons, {})

    spare = format_bytes(limit.usable - chosen.peak)
    gradients = format_bytes(estimator.estimate(chosen.optimizer, workload).largest.weights)
    remarks = {
        f"The estimated peak is {format_bytes(chosen.peak)}, with {spare} to spare. {_headroom(limit, given)}": True,
        "Each pass takes a part of the step at once. That is another algorithm than accumulating the gradients.": (
            workload.takes_micro_steps
        ),
        f"That is for one device alone. DDP would add a copy of the gradients, {gradients}, which is not counted.": (
            workload.shards == 1 and not workload.step_in_backward
        ),
        "8-bit state needs bitsandbytes.": workload.state_dtype == "8bit",
        f"{RECOMMENDED} does not fit. {chosen.optimizer} keeps less state, and may learn less well.": (
            chosen.optimizer not in (RECOMMENDED, FUSED_ADAMW)
        ),
    }
    programs = paste.programs(chosen, estimator.skeleton.model_class, lr)
    return Verdict(limit, f"It fits {size}: {what}.", [text for text, applies in remarks.items() if applies], programs)


def _headroom(limit: Budget, given: Workload) -> str:
    if not limit.headroom:
        return "No headroom is kept."
    purpose = " for the CUDA context and fragmentation" if given.device == "cuda" else ""
    return f"{format_bytes(limit.headroom)} of the budget is kept as headroom{purpose}."


def _assumptions(workload: Workload, limit: Budget | None) -> list[str]:
    on_gpu = workload.device == "cuda"
    assumptions = {
        "The figures are computed. They agree with peaks measured on CPUs, and no GPU has checked them yet.": True,
        "Each row has the mildest savings with which it fits, or else those that give its smallest peak.": bool(limit),
        headroom.RULE: bool(limit and limit.headroom == headroom.for_budget(limit.total, "cuda")),
        "The CUDA context and fragmentation are not counted. --budget leaves room for them.": on_gpu and not limit,
        "Attention is fused where transformers fuses it, and the loop keeps only the loss of the model's output.": True,
        "Our steps run in the Triton kernels. Add --backend torch for a GPU older than Ampere, or Triton before 3.6.": (
            on_gpu and workload.backend == "auto"
        ),
        "DDP is not counted. Unless you step in backward, its buckets hold another copy of the gradients.": (
            workload.shards == 1
        ),
        "Scratch space includes the weights and gradients that FSDP2 gathers.": workload.shards > 1,
        "torch's AdamW cannot step in backward or change its state's dtype, and neither can the other two peers.": True,
        "Our classes round bfloat16 weights stochastically, so small updates are not lost.": True,
        f"{LORA} freezes the model, and trains float32 adapters on each linear layer but the head.": True,
        "At their defaults, PartitionedOptimizer is AdamW and GaLoreAdamW compresses nothing.": True,
    }
    return [assumption for assumption, applies in assumptions.items() if applies]
