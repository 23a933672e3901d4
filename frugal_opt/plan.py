"""What a parameter gets: a pure function of its shape, its dtype and the options.

Allocation, the memory estimate and the check of a loaded checkpoint all read `Plan.tensors`.
"""

import functools
import math
from typing import NamedTuple

import torch

from frugal_opt.numerics import packing
from frugal_opt.numerics.quantization import BLOCK_SIZE, MIN_QUANTIZED_SIZE, SCALE_SUFFIX
from frugal_opt.options import StateOptions
from frugal_opt.projections import PROJECTIONS, modes
from frugal_opt.projections.traits import LowRank
from frugal_opt.specs.rule import MOMENTS, Subsets, Subspace, TensorSpec, UpdateRule, arithmetic_dtype, mode_bases
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, View, is_stack, matrix_shape
from frugal_opt.specs.weight_format import WeightFormat

# Where a remainder's sign is rounding noise, by the dtype that the basis is stored in.
_SIGN_TOLERANCE = {torch.bfloat16: 2e-2, torch.uint8: 1e-1}
_EXACT_SIGN_TOLERANCE = 1e-5


class Plan(NamedTuple):
    rule: UpdateRule
    view: View
    tensors: dict[str, TensorSpec]
    counters: tuple[str, ...]
    quantized: tuple[str, ...]
    # Each tensor that a backend sees, with its dtype there.
    working_dtypes: tuple[tuple[str, torch.dtype], ...]
    moves: bool  # False for a parameter that sits out, and so gets no weight decay either

    @property
    def bytes(self) -> int:
        return sum(spec.bytes for spec in self.tensors.values())

    @property
    def has_relative_momentum(self) -> bool:
        """Few bits leave noise in proportion to a block's largest value, which a smaller second moment would magnify.

        So where a block spans several second moments, each value is stored over the root of its own.
        """
        return self.rule.relative_momentum or bool(self.rule.second_moment and "exp_avg" in self.quantized)

    @property
    def is_noisy(self) -> bool:
        return (
            self.rule.weight_format.stochastic
            or self.rule.stochastic_state
            or bool(self.quantized or self.rule.packed_bits)
        )


@functools.lru_cache(maxsize=4096)
def make_plan(options: StateOptions, shape: tuple[int, ...], dtype: torch.dtype, active: bool = True) -> Plan:
    """`active` is False for a parameter outside the current window of a block method."""
    view = View.unsharded(shape, _is_transposed(options, shape))
    state_dtype = _state_dtype(options, dtype)
    rule = _rule(options, view, shape, dtype, state_dtype, active)
    tensors = _tensors(options, rule, view, shape, dtype, state_dtype)

    quantized = tuple(
        name
        for name, spec in tensors.items()
        if options.state_dtype == "8bit" and _is_large_state(name, rule) and math.prod(spec.shape) >= MIN_QUANTIZED_SIZE
        if not (name == "exp_avg" and options.state_bits)
    )
    working_dtypes = tuple((name, torch.float32 if name in quantized else spec.dtype) for name, spec in tensors.items())
    if rule.weight_format.is_packed:  # the weight itself holds these
        working_dtypes += (("weight_scale", torch.bfloat16),)
        del tensors["compensation"]
    elif options.correction_bits == 0:
        tensors["compensation"] = TensorSpec((0,), torch.int8, (None,))
    for name in quantized:
        blocks = math.ceil(math.prod(tensors[name].shape) / BLOCK_SIZE)
        tensors[name] = tensors[name]._replace(dtype=torch.uint8)
        tensors[name + SCALE_SUFFIX] = TensorSpec((blocks,), torch.float32, (None,))
    if rule.state_free == "sign" and _bases(tensors):
        tolerance = max(_SIGN_TOLERANCE.get(spec.dtype, _EXACT_SIGN_TOLERANCE) for spec in _bases(tensors))
        rule = rule._replace(sign_tolerance=tolerance)

    if not active:
        # Keys stay the same whichever block is active, or a distributed checkpoint would drop state in silence.
        for name, spec in make_plan(options, shape, dtype).tensors.items():
            stays = not spec.bytes or (name == "compensation" and options.correction_bits)
            tensors.setdefault(name, spec if stays else TensorSpec((0,), spec.dtype, (None,)))
    counters: tuple[str, ...] = ("step", "moment_step", "subspace_age") if rule.rank else ("step", "moment_step")
    counters += ("boost",) * options.keeps_boost
    return Plan(rule, view, tensors, counters, quantized, working_dtypes, bool(rule.stateful or rule.state_free))


def _bases(tensors: dict[str, TensorSpec]) -> list[TensorSpec]:
    return [spec for name, spec in tensors.items() if name.endswith("basis")]


def _is_large_state(name: str, rule: UpdateRule) -> bool:
    return name in MOMENTS or name.endswith("basis") or (name == "subset_sq" and rule.subsets == "elements")


def _state_dtype(options: StateOptions, dtype: torch.dtype) -> torch.dtype:
    if options.state_dtype in ("float32", "bfloat16"):
        return getattr(torch, options.state_dtype)
    if options.master_weights or dtype.itemsize != 2:
        return arithmetic_dtype(dtype)
    return torch.bfloat16  # also for float16 weights: squared gradients do not fit float16's range


def _is_tucker(options: StateOptions, shape: tuple[int, ...]) -> bool:
    return options.tucker and len(shape) > 2


def _is_transposed(options: StateOptions, shape: tuple[int, ...]) -> bool:
    _, rows, columns = matrix_shape(shape)
    if isinstance(projection := PROJECTIONS[options.projection], LowRank):
        return not _is_tucker(options, shape) and projection.is_transposed(options.side, rows, columns)
    # With no low-rank subspace the subsets decide, so that they are always rows.
    return bool(options.step_size) and _subset(options, rows, columns) == "column"


def _subset(options: StateOptions, stored_rows: int, stored_columns: int) -> str | int:
    if options.subset != "auto":
        return options.subset
    return "column" if stored_rows < stored_columns and options.side != "input" else "row"


def _rank(options: StateOptions, projection: LowRank, view: View) -> int:
    _, rows, columns = view.shape
    limit = projection.rank_limit(rows, columns)
    if options.rank is None:
        return round(options.density * limit)
    if isinstance(options.rank, float):
        return max(1, round(options.rank * limit))
    return min(limit, projection.rank_for(options.rank, rows, columns))


def _subsets(options: StateOptions, view: View) -> tuple[Subsets | None, int]:
    batch, rows, columns = view.shape
    subset = _subset(options, *view.stored[ROWS:])
    if options.step_size is None:
        return None, 0
    if isinstance(subset, int) or not batch * rows * columns:
        return (
            ("runs", subset) if isinstance(subset, int) and subset > 1 and batch * rows * columns else ("elements", 1)
        )
    if subset == "tensor":
        return "tensor", batch * rows * columns
    return ("rows", columns) if (subset == "column") == view.transposed else ("columns", rows)


def _rule(
    options: StateOptions,
    view: View,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    state_dtype: torch.dtype,
    active: bool,
) -> UpdateRule:
    projection, rank, state_free = PROJECTIONS[options.projection], 0, options.state_free
    subspace: Subspace = projection.subspace if active else "empty"
    ranks: tuple[int, ...] = ()
    row_modes = 0
    if isinstance(projection, LowRank):
        rank = _rank(options, projection, view) if all(view.shape) else 0
        if not rank:
            subspace = "empty" if all(view.shape) else "whole"
        elif _is_tucker(options, shape):
            ranks = modes.ranks_of(shape, options.rank if isinstance(options.rank, int) else rank)
            row_modes = 1 + is_stack(shape)
            subspace, rank = "tucker", math.prod(ranks[row_modes:])
        elif options.side == "both":
            subspace = "two_sided"
    full_rank = rank == (max(view.shape[1:]) if subspace == "two_sided" else view.shape[COLUMNS])
    if subspace == "whole" or (ranks == shape if ranks else rank and full_rank):
        state_free = None
    if subspace == "empty" and state_free is None:
        return UpdateRule("empty")

    subsets, subset_size = _subsets(options, view)
    weight_format = WeightFormat.of(
        dtype, options.rounding, options.master_weights and active, options.correction_bits or 0, options.is_packed
    )
    stochastic = options.rounding != "nearest"
    orthogonal = options.orthogonalize and all(view.shape)
    has_few_bits = options.state_bits in (4, 8) and subspace == "whole" and all(view.shape)
    rule = UpdateRule(
        subspace=subspace,
        rank=rank,
        stateful=None if subspace == "empty" else options.stateful,
        state_free=state_free,
        subsets=subsets,
        subset_size=subset_size,
        subset_mean=options.subset_reduction == "mean",
        weight_format=weight_format,
        stochastic_state=stochastic and (state_dtype == torch.bfloat16 or weight_format.is_compensated),
        column_guard=options.column_guard and (orthogonal or subsets not in (None, "elements")),
        packed_bits=options.state_bits if options.state_bits and has_few_bits else 0,
        orthogonal=orthogonal,
        ranks=ranks,
        row_modes=row_modes,
    )
    is_even = rule.second_moment == "subset_sq" and (subsets == "tensor" or (subsets == "rows" and not view.transposed))
    return rule._replace(relative_momentum=bool(has_few_bits and rule.second_moment and not is_even))


def _tensors(
    options: StateOptions,
    rule: UpdateRule,
    view: View,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    state_dtype: torch.dtype,
) -> dict[str, TensorSpec]:
    batch, rows, columns = view.shape

    def per_matrix(dtype: torch.dtype, *dimensions: tuple[int, int | None], fill: int = 0) -> TensorSpec:
        sizes, axes = zip(*([(batch, BATCH)] if is_stack(shape) else []), *dimensions, strict=True)
        return TensorSpec(sizes, dtype, axes, fill)

    def in_few_bits(bits: int) -> list[TensorSpec]:
        down, across = (COLUMNS, ROWS) if view.transposed else (ROWS, COLUMNS)
        widths = zip((torch.int8, arithmetic_dtype(dtype)), packing.widths(view.shape[across], bits), strict=True)
        return [per_matrix(kind, (view.shape[down], down), (width, across)) for kind, width in widths]

    if rule.subspace == "whole":
        moment = TensorSpec(shape, state_dtype)
    elif rule.subspace == "two_sided":
        moment = per_matrix(state_dtype, (rule.rank, None), (rule.rank, None))
    elif rule.ranks:
        moment = TensorSpec(rule.ranks, state_dtype, (None,) * len(shape))
    else:  # where the columns are sharded, the rank dimension is sharded in their place
        moment = per_matrix(state_dtype, (rows, ROWS), (rule.rank, COLUMNS))
    tensors = dict.fromkeys({None: (), "adam": MOMENTS}.get(rule.stateful, MOMENTS[:1]), moment)

    if rule.subspace in ("basis", "two_sided"):
        tensors["basis"] = per_matrix(state_dtype, (columns, None), (rule.rank, None))
    if rule.subspace == "two_sided":
        tensors["row_basis"] = per_matrix(state_dtype, (rows, None), (rule.rank, None))
    for mode, name in enumerate(mode_bases(len(rule.ranks))):
        tensors[name] = TensorSpec((shape[mode], rule.ranks[mode]), state_dtype, (None, None))
    if rule.subspace in ("columns", "coordinates"):
        tensors["slots"] = per_matrix(torch.int32, (columns, None), fill=rule.rank)
    if rule.subspace == "coordinates":
        tensors["shifts"] = per_matrix(torch.int32, (rows, None))

    exact = arithmetic_dtype(dtype)
    if rule.packed_bits:
        tensors["exp_avg"], tensors[packing.SCALES] = in_few_bits(rule.packed_bits)
    elif rule.stateful and options.state_bits:
        tensors["exp_avg"] = moment._replace(dtype=exact)
    match rule.subsets:
        case "rows":
            tensors["subset_sq"] = per_matrix(exact, (rows, ROWS))
        case "columns":
            tensors["subset_sq"] = per_matrix(exact, (columns, COLUMNS))
        case "tensor" | "runs":
            tensors["subset_sq"] = TensorSpec((math.ceil(math.prod(shape) / rule.subset_size),), exact, (None,))
        case "elements":
            tensors["subset_sq"] = TensorSpec(shape, state_dtype)
    if rule.column_guard:
        tensors["column_sq"] = per_matrix(exact, (columns, COLUMNS))
        tensors["column_scale"] = per_matrix(exact, (columns, COLUMNS), fill=1)
    if rule.weight_format.bits:
        tensors["compensation"], _ = in_few_bits(rule.weight_format.bits)
    elif rule.weight_format.compensation:
        tensors["compensation"] = TensorSpec(shape, rule.weight_format.compensation)
    return tensors
