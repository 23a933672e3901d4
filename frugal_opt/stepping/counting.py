"""Counts a step, and gives each parameter the scalars for its counts."""

from typing import Any

from frugal_opt.specs.scalars import StepScalars
from frugal_opt.stepping import counters
from frugal_opt.stepping.coefficients import scalars_for
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry
from frugal_opt.stepping.micro_steps import MicroStep


def count_step(context: StepContext) -> list[StepScalars]:
    """Parameters of one group and role share their scalars, if their counts agree."""
    scalars: list[StepScalars] = []
    shared: dict[tuple[int, float, float, MicroStep], StepScalars] = {}
    last_options, last_part = None, None
    usual: Any = None  # the last entry's counts, if they needed nothing but to go up by one
    for entry, part in zip(context.entries, context.micro_steps, strict=True):
        known, options = entry.prepared, entry.options
        if options is last_options and part == last_part and known.step.value == usual == known.moment_step.value:
            known.step.value = known.moment_step.value = usual + 1
            scalars.append(scalars[-1])
            continue
        last_options, last_part, usual = options, part, None
        step, moment_step = known.step.value // 1, known.moment_step.value // 1  # a loop may have scaled them
        is_regular = step == moment_step > 0
        step, moment_step = (max(count + (not part.earlier), 1) for count in (step, moment_step))
        if not (is_regular or part.earlier):
            step, moment_step = repair_counts(entry, step, moment_step)
        if step <= counters.LARGEST_IN_FLOAT32:
            known.step.value, known.moment_step.value = step, moment_step
            usual = step - 1 if is_regular and not part.earlier else None
        else:
            counters.write(entry.state, "step", int(step))
            counters.write(entry.state, "moment_step", int(moment_step))
        if (key := (id(options), step, moment_step, part)) not in shared:
            shared[key] = scalars_for(options, float(entry.group["lr"]), int(step), int(moment_step), part)
        scalars.append(shared[key])
    return scalars


def repair_counts(entry: ParamEntry, step: float, moment_step: float) -> tuple[float, float]:
    """Code written for AdamW sets `step` alone, or zeroes all but it. The state that it does not know has to follow."""
    restarts, has_subsets = entry.plan.rule.rank or entry.projection.turns_by, "subset_sq" in entry.plan.tensors
    if has_subsets and not restarts and moment_step == 1:
        step = 1  # an uncorrected second moment would make the next steps some 30 times too long
    if has_subsets and step == 1:
        entry.restart("subset_sq")
    return step, min(step, moment_step) if restarts else step
