"""The search for the mildest settings that fit a budget, and all that `frugal-opt memory` says of it."""

import itertools
import math
import re
from collections.abc import Iterator

from frugal_opt.interop.model_shapes import PUBLISHED
from frugal_opt.presets import CLASSES
from frugal_opt.reports.estimate.costs import EIGHT_BIT_ADAMW, FUSED_ADAMW, LORA, QLORA
from frugal_opt.reports.estimate.estimator import PACKED_BYTES, Estimator, Option
from frugal_opt.reports.estimate.programs import programs
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.text import format_budget, format_bytes
from frugal_opt.reports.report import Budget, Findings, Report, Row

RECOMMENDED = "LeanAdamW"
_COMPARED = (RECOMMENDED, "LeanMuon", FUSED_ADAMW, EIGHT_BIT_ADAMW, LORA, QLORA)
_CHOICES = ([FUSED_ADAMW, RECOMMENDED], ["BAdam"], ["RMSPropSN"])  # the last may hold even less, at AdamW's rate
_SAVINGS = ("dtype", "activation_checkpointing", "step_in_backward", "chunked_loss", "batch_size", "pack_weights")
_SHARDS = (2, 4, 8, 16, 32, 64)
_TOWER = "The tower's weights count, but not its activations, gradients or state. frugal_opt.profile measures them."
_UNTRACED = "This model takes no tokens, or cannot run without their values. frugal_opt.profile measures a real run."


def _mixes(given: Workload) -> Iterator[Workload]:
    """Adds the savings that change the numbers to those that were asked for, and splits the batch into more passes.

    A costlier one comes only after every mix of the cheaper ones. Stepping in backward rules out exact global clipping
    and exact accumulation. bfloat16 weights, packed weights and 8-bit state round.
    """
    halvings = [2**power for power in range(given.batch_size.bit_length()) if not given.batch_size % 2**power]
    for state_dtype, is_packed, dtype, in_backward, split in itertools.product(
        dict.fromkeys((given.state_dtype, "8bit" if given.shards == 1 else given.state_dtype)),
        dict.fromkeys((given.pack_weights, given.shards == 1)),
        dict.fromkeys((given.dtype, "bfloat16" if given.weight_dtype.itemsize > 2 else given.dtype)),
        dict.fromkeys((given.step_in_backward, True)),
        dict.fromkeys((*halvings, given.batch_size)),
    ):
        if is_packed and not given.pack_weights and dtype in ("float32", "mixed"):
            continue  # packed weights are no finer for being expanded to float32
        mix = given._replace(state_dtype=state_dtype, pack_weights=is_packed, dtype=dtype, step_in_backward=in_backward)
        yield mix._replace(batch_size=given.batch_size // split, grad_accumulation=given.grad_accumulation * split)


def mildest(estimator: Estimator, names: list[str], given: Workload, limit: int) -> Option:
    """The first settings under which one of these optimizers fits, or else the smallest peak.

    Small updates round away in torch's 16-bit weights, so there AdamW gives way to any other that is named.
    """
    if not any(estimator.allows(name, given) for name in names):
        given = given.without_our_savings()
    groups = []  # of the settings that differ in recomputation and optimizer, in the order in which to try them
    for mix in _mixes(given):
        sound = [name for name in names if name != FUSED_ADAMW or mix.weight_dtype.itemsize > 2] or names
        allowed = [name for name in sound if estimator.allows(name, mix)]
        chunked = mix._replace(chunked_loss=estimator.can_chunk_loss)  # it and checkpointing change no result
        recomputed = (mix, chunked, chunked._replace(activation_checkpointing=True))
        groups += [[(name, each) for each in recomputed for name in allowed]] * bool(allowed)

    def within(most: float) -> Iterator[Option]:
        for group in groups:  # its last has the smallest peak, but for the little that recomputing may cost
            if estimator.floor(*group[-1]) <= most and estimator.option(*group[-1]).peak <= 2 * most:
                yield from (option for option in itertools.starmap(estimator.option, group) if option.peak <= most)

    if found := next(within(limit), None):
        return found
    least = math.inf
    for group in reversed(groups):
        least = min(least, estimator.option(*group[-1]).peak) if estimator.floor(*group[-1]) < least else least
    return next(within(1.005 * least))  # with no saving that gives next to nothing


def choose(estimator: Estimator, given: Workload, limit: int) -> Option:
    """AdamW if it needs no more savings than ours does, and another class only where neither can fit."""
    options, same = itertools.tee(mildest(estimator, names, given, limit) for names in _CHOICES)
    return next((option for option in options if option.peak <= limit), None) or next(same)


def largest_that_fit(given: Workload, limit: int) -> dict[str, Row]:
    """One known model of each family. The table lists each family's from the smallest up."""
    found = {}
    for _, names in itertools.groupby(PUBLISHED, lambda name: PUBLISHED[name]["model_type"]):
        for name in reversed([*names]):
            if (estimator := Estimator(name)).parameters * PACKED_BYTES > limit * given.shards:
                continue
            if (option := mildest(estimator, [RECOMMENDED], given, limit)).peak <= limit:
                found[name] = _row(estimator, option, given)
                break
    return dict(sorted(found.items(), key=lambda item: -item[1].report.parameters))


def every_class(estimator: Estimator, given: Workload) -> list[Report]:
    """torch's AdamW, and then ours from the most state to the least."""
    ours = [estimator.estimate(name, given) for name in CLASSES]
    return [estimator.estimate("AdamW", given), *sorted(ours, key=lambda report: (-report.largest.state, report.name))]


def find(estimator: Estimator, given: Workload, limit: Budget | None) -> Findings:
    classes, flags = every_class(estimator, given), ", ".join(given.savings())
    names = [name for name in _COMPARED if estimator.allows(name, Workload(given.dtype))]
    job = f"A step of {given.batch()}" + f" on each of {given.shards} shards" * (given.shards > 1)
    if limit is None:
        rows = [Row(estimator.estimate(name, given)) for name in names] + [Row(classes[0])]
        remarks = [f"{RECOMMENDED}: {advice(rows[0].report)}", *_caveats(estimator)]
        return Findings(f"{job}, with {flags}.", flags, rows, classes, remarks)

    chosen = choose(estimator, given, limit.usable)
    starts = {QLORA: given._replace(dtype="bfloat16")} if given.dtype != "float16" else {}  # as it is run
    others = (mildest(estimator, [name], starts.get(name, given), limit.usable) for name in names if name != chosen[0])
    rows = [_row(estimator, option, given) for option in (chosen, *others)]
    rows.append(Row(classes[0], f"{_settings(given.without_our_savings(), given)}, nothing added"))
    savings = [_row(estimator, option, given) for option in _one_by_one(estimator, chosen, given)]
    limit = limit._replace(is_unsure=bool(estimator.left_out))
    pasted = programs(chosen, estimator.model_class) if chosen.peak <= limit.usable else {}
    return Findings(f"{job}.", flags, rows, classes, _verdict(estimator, chosen, given, limit), limit, pasted, savings)


def _caveats(estimator: Estimator) -> list[str]:
    return [f"It leaves out {part}. {_UNTRACED if part == 'activations' else _TOWER}" for part in estimator.left_out]


def _settings(workload: Workload, given: Workload, is_brief: bool = True) -> str:
    text = ", ".join(workload.savings() + [workload.batch()] * (workload.batch_size != given.batch_size))
    return re.sub(r"activation | weights| tokens", "", text) if is_brief else text


def _row(estimator: Estimator, option: Option, given: Workload) -> Row:
    report, settings = estimator.estimate(option.optimizer, option.workload), _settings(option.workload, given)
    is_lossy = option.optimizer in (FUSED_ADAMW, EIGHT_BIT_ADAMW) and option.workload.weight_dtype.itemsize == 2
    return Row(report, settings + "; small updates round away" * is_lossy)


def _one_by_one(estimator: Estimator, chosen: Option, given: Workload) -> list[Option]:
    """The way from the given settings to the chosen ones."""
    steps, sequences = [given], given.batch_size * given.grad_accumulation
    for name in (*_SAVINGS, "state_dtype"):
        step = steps[-1]._replace(**{name: getattr(chosen.workload, name)})
        steps.append(step._replace(grad_accumulation=sequences // step.batch_size))
    return [estimator.option(chosen.optimizer, step) for step in dict.fromkeys(steps)]


def _remedy(estimator: Estimator, chosen: Option, given: Workload, limit: int) -> str:
    """Packed weights and 8-bit state cannot be sharded."""
    refused = ["--pack-weights"] * given.pack_weights + ["--state-dtype"] * (given.state_dtype == "8bit")
    workload = chosen.workload._replace(state_dtype=None if "--state-dtype" in refused else given.state_dtype)
    for count in _SHARDS:
        if estimator.option(chosen.optimizer, workload._replace(shards=count, pack_weights=False)).peak <= limit:
            without = f", and leave out {' and '.join(refused)}" * bool(refused)
            return f"It needs {count} such devices: add --shards {count}{without}."
    return "Try a smaller --seq-len."


def _verdict(estimator: Estimator, chosen: Option, given: Workload, limit: Budget) -> list[str]:
    workload, size = chosen.workload, format_budget(limit.total)
    what = f"{chosen.optimizer} with {_settings(workload, given, is_brief=False)}"
    purpose = " for the CUDA context and fragmentation" * (given.device == "cuda")
    headroom = f"{format_bytes(limit.headroom)} of the budget is kept as headroom{purpose}."
    if chosen.peak > limit.usable:
        remedy = _remedy(estimator, chosen, given, limit.usable)
        least = f"Here the smallest peak is {format_bytes(chosen.peak)}: {what}."
        return [f"Nothing fits {size} if every weight is trained.", remedy, least, headroom, *_caveats(estimator)]

    spare = format_bytes(limit.usable - chosen.peak)
    gradients = format_bytes(estimator.parameters * workload.weight_dtype.itemsize)
    is_corrected = estimator.costs(chosen.optimizer, workload).keeps_corrections
    remarks = {
        f"The estimated peak is {format_bytes(chosen.peak)}, with {spare} to spare. {headroom}": True,
        "Each pass takes a part of the step at once. That is another algorithm than accumulating the gradients.": (
            workload.micro_batches > 1
        ),
        f"That is for one device alone. DDP would add a copy of the gradients, {gradients}, which is not counted.": (
            workload.shards == 1 and not workload.step_in_backward
        ),
        f"At --lr {workload.lr:g}, the state includes 4 correction bits for each 16-bit weight.": is_corrected,
        "8-bit state needs bitsandbytes.": workload.state_dtype == "8bit",
        f"{RECOMMENDED} does not fit. {chosen.optimizer} keeps less state, and may learn less well.": (
            chosen.optimizer not in (RECOMMENDED, FUSED_ADAMW)
        ),
    }
    lead = f"Without {' and '.join(estimator.left_out)}, it is within" if limit.is_unsure else "It fits"
    return [f"{lead} {size}: {what}.", *_caveats(estimator), *(text for text, applies in remarks.items() if applies)]
