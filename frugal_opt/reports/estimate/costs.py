"""What an optimizer adds: state, to the byte, and the scratch space that a step or a refresh holds for a moment."""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from frugal_opt import backends, sharding
from frugal_opt.backends.job import Signature
from frugal_opt.backward import clipping
from frugal_opt.interop.packed_models import packable_weights
from frugal_opt.numerics import newton_schulz
from frugal_opt.optimizer import param_table_of
from frugal_opt.plan import Plan
from frugal_opt.presets import CLASSES
from frugal_opt.projections import LOW_RANK
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.specs.view import piece_size
from frugal_opt.stepping import (
    batched_refresh,
    block_schedule,
    column_guard,
    corrections,
    dispatch,
    micro_steps,
    refresh,
)
from frugal_opt.stepping.entry import ParamEntry

LORA_RANK = 16
FUSED_ADAMW, EIGHT_BIT_ADAMW = "fused AdamW", "8-bit AdamW"
LORA, QLORA = f"LoRA, rank {LORA_RANK}", f"QLoRA, rank {LORA_RANK}"
PEERS = ("AdamW", FUSED_ADAMW, EIGHT_BIT_ADAMW, LORA, QLORA)

_FLOAT = 4
_COMPILED_TILES = 2**18
TRITON_WAVE = 2**26  # small jobs share a launch until their buffers take this much


class Costs(NamedTuple):
    """Places are those of `model.parameters()`."""

    states: list[int]
    scratch: Callable[[tuple[int, ...], bool], int]  # of stepping the parameters at these places, or refreshing them
    allows_micro_steps: bool = False
    keeps_corrections: bool = False  # for 16-bit matrices


def local_size(shape: Sequence[int], shards: int, dim: int | None = 0) -> int:
    """The values on the first shard, which is the fullest."""
    return math.prod(-(-size // shards) if place == dim else size for place, size in enumerate(shape))


def costs_of(name: str, model: nn.Module, workload: Workload, **options: Any) -> Costs:
    if name in PEERS:
        return _peers_costs(name, list(model.parameters()), workload)
    if name not in CLASSES:
        raise ValueError(f"There is no estimate for the optimizer {name}.")
    # Given to the constructor, "8bit" would need bitsandbytes to be installed.
    options = {"lr": workload.lr} | {key: value for key, value in options.items() if key != "state_dtype"}
    with warnings.catch_warnings():  # nothing is trained here
        warnings.simplefilter("ignore")
        optimizer = CLASSES[name](model, **options)
    groups = [group | {"state_dtype": workload.state_dtype} for group in optimizer.param_groups]
    packed = {*packable_weights(model)} if workload.pack_weights else set()
    lineup = [
        corrections.as_packed(entry)
        if entry.param in packed
        else corrections.foreseen(entry, {}, workload.micro_batches)
        for entry in param_table_of(optimizer, "costs_of").preview(groups, {})
    ]

    def state_of(place: int, active: bool) -> int:
        entry = lineup[place].in_turn(active)
        return _local_state(entry.plan, entry.param.shape, workload.shards) * entry.param.requires_grad

    states = [state_of(place, True) for place in range(len(lineup))]
    for window in block_schedule.windows_of(lineup):
        resting = {member.index_in_optimizer: state_of(member.index_in_optimizer, False) for member in window.members}
        actives = (window.active(turn) for turn in range(max(1, len(window.units))))
        fullest = max(actives, key=lambda active: sum(states[place] - resting[place] for place in active))
        for place in resting.keys() - fullest:
            states[place] = resting[place]

    in_batches = _scratch_of_batches(lineup, workload)

    @functools.cache
    def scratch(places: tuple[int, ...], is_refresh: bool) -> int:
        entries = [lineup[place] for place in places]
        if is_refresh:
            return max(
                scratch(places, False), _refresh_scratch(entries, workload), *map(in_batches.__getitem__, places)
            )
        # Under a loss scale, float32 copies take the place of the float16 gradients that are stepped in backward.
        sizes = [each.param.nbytes for each in entries if workload.step_in_backward and workload.dtype == "float16"]
        steps = (_step_scratch(entry, workload) for entry in entries)
        return sum(sizes) + max(_shared_scratch(entries, workload), *steps, *sizes)

    is_hindered = any(micro_steps.obstacle(entry.in_turn(True).plan) for entry in lineup)
    is_corrected = not packed and any(entry.plan.rule.weight_format.bits for entry in lineup)
    return Costs(states, scratch, not is_hindered, is_corrected)


def _peers_costs(name: str, params: list[nn.Parameter], workload: Workload) -> Costs:
    counts = [local_size(param.shape, workload.shards) * param.requires_grad for param in params]
    sizes = [count * param.element_size() for count, param in zip(counts, params, strict=True)]
    states, scratch = [2 * size + _FLOAT for size in sizes], 0  # with a step counter
    if name == EIGHT_BIT_ADAMW:  # two bytes a value and two scales a block. A CPU steps six float32 copies
        states = [8 * count if count < 4096 else 2 * count + 8 * math.ceil(count / 256) for count in counts]
        scratch = 24 * max(counts) * (workload.device == "cpu")
    elif name == "AdamW" and workload.device == "cuda":  # foreach takes the root of every second moment at once
        scratch = sum(sizes)
    elif name == "AdamW":  # the loop holds a root, its quotient, and the quotient of the parameter before
        scratch = max(2 * size + before for before, size in zip([0, *sizes], sizes, strict=False))
    return Costs(states, lambda *_: scratch)


def _local_state(plan: Plan, shape: Sequence[int], shards: int) -> int:
    """FSDP2 cuts the first dimension. A tensor with no dimension that follows it, such as a basis, is replicated."""
    cut = sharding.view_axes(shape, plan.view.transposed)[0]
    total = 0
    for spec in plan.tensors.values():
        dim = 0 if spec.axes is None else spec.axes.index(cut) if cut in spec.axes else None
        total += local_size(spec.shape, shards, dim) * spec.dtype.itemsize
    return total


def _piece(entry: ParamEntry, workload: Workload) -> int:
    return _FLOAT * min(entry.param.numel(), piece_size(workload.device))


def _is_in_triton(plan: Plan, workload: Workload) -> bool:
    """Only rules that the kernels are sure to take. Between a shard's kernels, torch does part of the step."""
    is_taken = plan.rule.subspace in ("whole", "empty", "basis") and plan.rule.subsets in (None, "rows", "elements")
    return is_taken and workload.device == "cuda" and workload.backend == "auto" and workload.shards == 1


def triton_scratch(plan: Plan, dtype: torch.dtype) -> int:
    """The buffers between a job's passes: one value for each row and direction, two under a sign, and rows' sums."""
    (batch, rows, _), rule = plan.view.whole, plan.rule
    return batch * rows * ((1 + (rule.state_free == "sign")) * dtype.itemsize * rule.rank + 3 * _FLOAT)


def _step_scratch(entry: ParamEntry, workload: Workload) -> int:
    """For a block method, in the parameter's turn."""
    plan, dtype = entry.in_turn(True).plan, entry.param.dtype
    batch, rows, columns = plan.view.whole
    basis = 0 if plan.rule.ranks else _FLOAT * batch * columns * plan.rule.rank  # those of the modes are small
    rule = plan.rule._replace(orthogonal=False)
    signature = Signature(rule, torch.device("cpu"), dtype, dtype, plan.working_dtypes)
    if workload.device == "cpu" and backends.choose(workload.backend, signature).name == "cpu":
        working = 2 * basis + _COMPILED_TILES
    elif _is_in_triton(plan, workload):
        # In backward the kernels clip, and keep G P in float32 until they know the norm.
        working = triton_scratch(plan, dtype) + _FLOAT * batch * rows * plan.rule.rank * workload.step_in_backward
    else:
        pieces = 7 if dtype.itemsize == 2 or plan.rule.packed_bits or plan.rule.weight_format.bits else 3
        working = basis + 3 * _FLOAT * batch * rows * plan.rule.rank + pieces * _piece(entry, workload)
    if plan.rule.orthogonal:
        working = _with_orthogonalisation(entry, workload, working)
    if workload.step_in_backward and workload.device == "cpu" and dtype.itemsize == 2:
        working = max(working, _FLOAT * min(entry.param.numel(), clipping.CPU_PIECE))  # the norm is taken in float32
    # 8-bit state is stepped as float32 copies. Quantising one takes two more, its codes, and pieces for the noise.
    quantized = [math.prod(plan.tensors[name].shape) for name in plan.quantized]
    largest = max(quantized, default=0)
    return _FLOAT * sum(quantized) + max(working, 9 * largest + 5 * _FLOAT * min(largest, piece_size(workload.device)))


def _with_orthogonalisation(entry: ParamEntry, workload: Workload, of_jobs: int) -> int:
    """The operand and its bounds stay throughout. The products hold two more, and a few squares of the short side."""
    device, (stack, rows, columns) = torch.device(workload.device), entry.plan.view.whole
    dtype = torch.bfloat16 if device.type == "cuda" else newton_schulz.operand_dtype(entry.param.dtype, device)
    together, size, square = newton_schulz.batch_size(rows, columns, device), rows * columns, min(rows, columns) ** 2
    # A batch is one more copy. Shards are copied to be sent, received and joined.
    copies = (together > 1) + 3 * (workload.shards > 1)
    squares = 5 if newton_schulz.stays_on_gram(rows, columns) else 3
    products = together * (copies * size + max(2 * size + square, size + squares * square))
    is_guarded = entry.plan.rule.column_guard and entry.plan.rule.stateful == "sgdm"
    cosines = is_guarded * (1 + (dtype.itemsize == 2)) * _piece(entry, workload)
    kept = (1 + is_guarded) * max(stack, together) * size
    return dtype.itemsize * kept + max(of_jobs, cosines, dtype.itemsize * products)


def _shared_scratch(entries: list[ParamEntry], workload: Workload) -> int:
    """What is held for several parameters at once, in a step."""
    jobs = (triton_scratch(each.plan, each.param.dtype) for each in entries if _is_in_triton(each.plan, workload))
    # The guard measures matrices of one width together. Reading their gradients takes less than a step does.
    alike = Counter(entry.plan.view.whole[::2] for entry in entries if entry.plan.rule.column_guard)
    most = max((count * batch * columns for (batch, columns), count in alike.items()), default=0)
    return max(min(TRITON_WAVE, sum(jobs)), _FLOAT * column_guard.VALUES_A_COLUMN * most)


def _scratch_of_batches(lineup: list[ParamEntry], workload: Workload) -> Counter[int]:
    """By place. Any matrix may complete a batch of its shape, beside the sketches of other shapes that wait."""
    batched = [entry for entry in lineup if batched_refresh.can_take(entry)]
    counts, budget = Counter(entry.param.shape for entry in batched), batched_refresh.budget_for(lineup)
    waiting = sum(batched_refresh.sketch_values(entry) for entry in batched if counts[entry.param.shape] > 1)
    found: Counter[int] = Counter()
    for entry in batched:
        count, own = counts[entry.param.shape], batched_refresh.scratch_values(entry, workload.device)
        batch = min(budget, waiting + count * (own - batched_refresh.sketch_values(entry)))
        found[entry.index_in_optimizer] = _FLOAT * max(own, batch * (count > 1))
    return found


def _refresh_scratch(entries: list[ParamEntry], workload: Workload) -> int:
    """Of those that run in no batch, such as the first: alone, or side by side within a budget."""
    alone = side_by_side = 0
    for entry in filter(lambda entry: entry.plan.rule.rank, entries):
        projection, values = LOW_RANK[entry.options.state.projection], refresh.scratch_values(entry)
        # The guard scales the next piece while the last is still held.
        is_scaled = entry.plan.rule.column_guard and entry.param.numel() > piece_size(workload.device)
        alone = max(alone, _FLOAT * values + (projection.gradient_copies + is_scaled) * _piece(entry, workload))
        side_by_side += values * projection.shares_scratch
    return max(alone, _FLOAT * min(dispatch.budget_for(entries), side_by_side))
