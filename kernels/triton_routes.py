"""Decides which kernels a job takes, and in which compiled form.

That is a pure function of the job alone, so a parameter's result never depends on the others in its launch.
"""

import functools
import math
from array import array
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from frugal_opt.backends.proof import Phase
from frugal_opt.specs.rule import UpdateRule
from frugal_opt.specs.view import Triple, View

from . import triton_kernels as kernels
from .triton_primitives import DeviceFunction
from .triton_table import MAX_PASSES, STATE_NAMES, Row
from .triton_tiles import TILINGS, Tile, Tiling

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# The least sign tolerance under bfloat16 or TF32 operands, whose rounding leaves a false remainder.
ROUNDED_SIGN_TOLERANCE = 2e-2

_SMALLEST_PRODUCT_SIDE = 16
_HIGH_RANK = 256
_NARROW = 16
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
_LEAST_PRODUCT_ROWS = 64  # of sm_90's matrix instruction
_LEAST_SPAN = 256  # columns. A shorter sum would cost less than storing its result
_SCRATCH_ALIGNMENT = 128

# Exact float32 products use no matrix instructions, and hold their operands in registers.
_PLAIN_PROJECTION = Tile(64, 16, 64, warps=4, stages=2)
_PLAIN_LIFT = Tile(64, 64, 16, warps=8, stages=2)


class Request(NamedTuple):
    """All of a job but its addresses and the step's scalars."""

    phase: Phase
    tiling: str
    tf32: bool
    rule: UpdateRule
    view: View
    moment_start: Triple
    shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    grad_strides: tuple[int, ...]
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    state_dtypes: tuple[torch.dtype | None, ...]  # in the order of STATE_NAMES
    matrices_aligned: bool  # whether the weight and the gradient begin on 16 bytes
    state_aligned: bool
    clips: bool = False
    trial: "Pipeline | None" = None  # taken whatever the shape, by the aligned and contiguous job on which it is proved


@dataclass(frozen=True)
class Form:
    """What is compiled into a kernel. It is no tuple, which Triton would take apart, and it holds no None."""

    fused: bool
    clips: bool
    sketches: bool
    subspace: str
    selects: bool
    stateful: str
    state_free: str
    signed_remainder: bool  # the sign of G - L P^T is taken
    subsets: str
    stochastic_weight: bool
    stochastic_state: bool
    compensated: bool  # by a floating-point tensor
    correction_bits: int
    column_guard: bool
    packed_bits: int

    weight: tl.dtype
    grad: tl.dtype
    exp_avg: tl.dtype
    exp_avg_sq: tl.dtype
    subset_sq: tl.dtype
    compensation: tl.dtype
    basis: tl.dtype
    scratch: tl.dtype  # of D and L
    down_operands: tl.dtype
    up_operands: tl.dtype
    precision: str

    transposed: bool
    inner_dimensions: int  # 0 where the stored rows are contiguous
    vector: int  # how many elements along a stored row are always aligned together
    rank_vector: int

    position: int = 0  # among the job's passes
    block_rows: int = 0
    block_columns: int = 0
    block_rank: int = 0

    @property
    def has_parts(self) -> bool:
        return self.compensated or bool(self.correction_bits)

    @property
    def narrows_operands(self) -> bool:
        return self.precision == "tf32" or self.up_operands != tl.float32


class Build(NamedTuple):
    kernel: DeviceFunction
    form: Form
    warps: int
    stages: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Kernels that run one after the other. Equal pipelines are one object, and their jobs share launches."""

    builds: tuple[Build, ...]


class KernelChoice(NamedTuple):
    pipeline: Pipeline
    programs: tuple[int, ...]  # in each of MAX_PASSES
    scratch_offsets: dict[str, int]  # of the buffers that it needs
    scratch_bytes: int
    row: bytes  # the job's row in the table, with no address and no scalar in it yet
    inner_dimensions: bytes  # what follows the row


_pipeline = functools.cache(Pipeline)


@functools.lru_cache(maxsize=4096)
def choose_kernels(*fields: Any) -> KernelChoice:
    """Takes the fields of a `Request` one by one: a cached call then builds nothing."""
    request = Request(*fields)
    rule, view = request.rule, request.view
    strides, inner_dimensions = _strides(request)
    form = _form(request, strides, len(inner_dimensions))
    tiling = TILINGS[request.tiling]
    builds = tuple(
        _build(kernel, replace(form, position=position), _tile(kernel, form, request, tiling))
        for position, kernel in enumerate(_kernels(request.phase, form))
    )
    if request.trial:
        builds, form = request.trial.builds, request.trial.builds[0].form
        inner_dimensions = [(view.stored[2], 1, 1), *[(1, 0, 0)] * form.inner_dimensions][: form.inner_dimensions]
    programs = [_programs(build, view, rule.rank) for build in builds] + [0] * (MAX_PASSES - len(builds))
    span, splits, norm_count = 0, 0, programs[0] // view.shape[0] if form.sketches else programs[0] * form.clips
    if builds[0].kernel is kernels.partial_project_kernel:
        span = _span(view.shape[2], programs[0], builds[0].form.block_columns)
        splits = -(-view.shape[2] // span)
        programs[0] *= splits
        norm_count = programs[0] // -(-rule.rank // builds[0].form.block_rank)

    tolerance = rule.sign_tolerance
    if tolerance and form.narrows_operands:
        tolerance = max(tolerance, ROUNDED_SIGN_TOLERANCE)
    if tolerance and not form.fused:
        tolerance /= rule.sign_tolerance  # the caller's floors hold that much already
    row = Row(rank=rule.rank, whole_columns=view.whole[2], start=view.start, moment_start=request.moment_start)
    _, row.rows, row.columns = view.shape
    row.span, row.splits, row.norm_count = span, splits, norm_count
    row.weight_strides, row.grad_strides, row.state_strides = strides[:2], strides[2:4], strides[4:]
    row.subset_weight, row.sign_tolerance = rule.subset_weight if rule.subsets == "rows" else 1.0, tolerance
    inner = array("q", [word for dimension in inner_dimensions for word in dimension]).tobytes()
    return KernelChoice(_pipeline(builds), tuple(programs), *_scratch(form, view, row), bytes(row), inner)


def _span(columns: int, programs: int, block_columns: int) -> int:
    """How many columns a program sums. A matrix that is clipped comes alone, and has to fill the card by itself."""
    splits = min(-(-_ENOUGH_PROGRAMS // programs), -(-columns // _LEAST_SPAN))
    return -(-columns // (splits * block_columns)) * block_columns


def _strides(request: Request) -> tuple[tuple[int, ...], list[Triple]]:
    """The strides of matrices and stored rows, and the dimensions that make up a row unless it is contiguous."""
    stored = request.view.stored
    dimensions = [
        (size, weight, grad) if size > 1 else (1, 0, 0)
        for size, weight, grad in zip(request.shape, request.weight_strides, request.grad_strides, strict=True)
    ]
    missing = 0 if request.shape == stored else 1 if len(dimensions) > 1 else 2
    batch, row, *rest = [(1, 0, 0)] * missing + dimensions

    inner: list[Triple] = []
    for size, weight, grad in reversed(rest):
        if inner and (weight, grad) == (inner[-1][0] * inner[-1][1], inner[-1][0] * inner[-1][2]):
            inner[-1] = (inner[-1][0] * size, inner[-1][1], inner[-1][2])
        elif size > 1:
            inner.append((size, weight, grad))
    strides = (batch[1], row[1], batch[2], row[2], stored[1] * stored[2], stored[2])
    return strides, [] if inner == [(stored[2], 1, 1)] else inner


def _form(request: Request, strides: tuple[int, ...], inner_dimensions: int) -> Form:
    rule, fused = request.rule, request.phase == "step"
    weight, grad = DTYPES.get(request.weight_dtype, tl.int8), DTYPES[request.grad_dtype]
    state = {
        name: DTYPES.get(dtype or torch.float32, tl.float32)
        for name, dtype in zip(STATE_NAMES, request.state_dtypes, strict=True)
    }
    vector = 4 if {weight, grad, *state.values()} == {tl.float32} else 8
    aligned = request.matrices_aligned and request.state_aligned and not inner_dimensions
    has_basis = rule.subspace == "basis"
    may_narrow = has_basis and TILINGS[request.tiling].has_matrix_instructions
    # D can exceed float16's range, so the second product never takes float16 operands. G and P cannot.
    up_operands = (
        tl.bfloat16 if may_narrow and (state["basis"] if weight == tl.int8 else weight) != tl.float32 else tl.float32
    )
    return Form(
        fused=fused,
        clips=request.clips,
        sketches=request.phase == "sketch",
        subspace=rule.subspace,
        selects=rule.subspace in ("columns", "coordinates"),
        stateful=rule.stateful or "none",
        state_free=rule.state_free or "none",
        signed_remainder=has_basis and rule.state_free == "sign",
        subsets=rule.subsets or "none",
        stochastic_weight=rule.weight_format.stochastic,
        stochastic_state=rule.stochastic_state,
        compensated=rule.weight_format.is_compensated and not rule.weight_format.bits,
        correction_bits=rule.weight_format.bits,
        column_guard=rule.column_guard,
        packed_bits=rule.packed_bits,
        weight=weight,
        grad=grad,
        exp_avg=state["exp_avg"],
        exp_avg_sq=state["exp_avg_sq"],
        subset_sq=state["subset_sq"],
        compensation=state["compensation"],
        basis=state["basis"],
        scratch=up_operands if fused else tl.float32,
        down_operands=tl.float16 if grad == tl.float16 and up_operands != tl.float32 else up_operands,
        up_operands=up_operands,
        precision="tf32" if may_narrow and request.tf32 and up_operands == tl.float32 else "ieee",
        transposed=request.view.transposed,
        inner_dimensions=inner_dimensions,
        vector=vector if aligned and math.gcd(*strides) % vector == 0 else 1,
        rank_vector=vector if has_basis and request.state_aligned and rule.rank % vector == 0 else 1,
    )


def _kernels(phase: Phase, form: Form) -> list[DeviceFunction]:
    has_basis = form.subspace == "basis"
    first = kernels.project_kernel if has_basis else kernels.row_sums_kernel
    second = kernels.apply_kernel if has_basis else kernels.elementwise_kernel
    if form.sketches:
        return [first, kernels.pull_kernel]
    if phase != "step":
        return [first if phase == "project" else second]
    if has_basis:
        before = [kernels.partial_project_kernel, kernels.update_kernel] if form.clips else [first]
        return [*before, kernels.sign_floor_kernel, second] if form.signed_remainder else [*before, second]
    before = [kernels.partial_norm_kernel, kernels.factor_kernel] if form.clips else []
    if form.subsets != "rows":
        return [*before, second]
    return [*before, first, second] if form.transposed or form.selects else [*before, kernels.row_norm_kernel]


def _tile(kernel: DeviceFunction, form: Form, request: Request, tiling: Tiling) -> Tile:
    """In the view's orientation."""
    if kernel is kernels.sign_floor_kernel or kernel is kernels.factor_kernel:
        return Tile(1024, 0)
    if kernel is kernels.update_kernel:
        return Tile(32 if tiling.fits_registers else tiling.project.rows, 0, 64)
    if kernel is kernels.pull_kernel:  # a projection in the other orientation, with L for its basis
        form = replace(form, basis=tl.float32)
        return _product_tile(kernel, form, request.view.swapped(), request.rule.rank, tiling).swapped()
    if form.subspace == "basis":
        return _product_tile(kernel, form, request.view, request.rule.rank, tiling)

    if kernel is kernels.row_norm_kernel:
        tile = tiling.row_norm
    elif form.selects and not (kernel is kernels.row_sums_kernel and form.fused):
        tile = tiling.selection
    else:
        tile = tiling.row_sums if kernel is kernels.row_sums_kernel else tiling.elementwise
    heavy = form.stateful == "adam" or form.subsets == "elements" or form.has_parts or form.vector == 1
    if tiling.fits_registers and (heavy or form.packed_bits) and not form.selects:
        tile = tile._replace(rows=tile.rows // 2)
    is_tight = (form.subspace == "empty" and form.subsets != "none") or (form.packed_bits and form.vector == 1)
    if kernel is kernels.elementwise_kernel and is_tight:
        tile = tile._replace(warps=8)  # with four, the assembler aims at too few registers, and spills

    _, stored_rows, stored_columns = request.view.stored
    area = tile.rows * tile.columns
    if stored_rows == 1:
        tile = tile._replace(rows=1, columns=min(area, 4096))
    elif stored_columns <= _NARROW:
        tile = tile._replace(rows=min(area, 4096) // _NARROW, columns=_NARROW)
    return tile.swapped() if form.transposed else tile


def _product_tile(kernel: DeviceFunction, form: Form, view: View, rank: int, tiling: Tiling) -> Tile:
    projecting = kernel is not kernels.apply_kernel
    tile = tiling.project if projecting else tiling.apply_high_rank if rank >= _HIGH_RANK else tiling.apply
    if tiling.fits_registers:
        tile = _lighter_projection(tile, form) if projecting else _lighter_lift(tile, form, tiling)
    tile = tile._replace(rank=min(tile.rank, max(_SMALLEST_PRODUCT_SIDE, 1 << (rank - 1).bit_length())))
    if projecting:
        return _spread_projection(tile, view, rank) if tiling.fits_registers and not form.clips else tile
    return tile.swapped() if form.transposed else tile


def _spread_projection(tile: Tile, view: View, rank: int) -> Tile:
    """A program walks along whole rows, so a wide matrix that is not transposed has few and long ones."""
    batch, rows, columns = view.shape
    programs = batch * -(-rows // tile.rows) * -(-rank // tile.rank)
    if view.transposed or columns <= rows or programs >= _ENOUGH_PROGRAMS or tile.rows <= _LEAST_PRODUCT_ROWS:
        return tile
    return tile._replace(rows=tile.rows // 2, warps=tile.warps // 2)


def _lighter_projection(tile: Tile, form: Form) -> Tile:
    if not form.narrows_operands:
        is_heavy = form.signed_remainder or form.vector == 1 or form.column_guard
        if form.clips:  # nothing but the gradient is loaded then, and 16 bits of it are too little for more threads
            is_heavy = form.column_guard and form.grad == tl.float32 and form.vector > 1
        return _PLAIN_PROJECTION._replace(warps=8) if is_heavy else _PLAIN_PROJECTION
    more_values = (form.clips and form.grad == tl.float16) or (form.transposed and form.clips | form.signed_remainder)
    if tl.float32 in (form.grad, form.basis) or 1 in (form.vector, form.rank_vector) or more_values:
        tile = tile._replace(columns=tile.columns // 2)
    return tile._replace(rank=tile.rank // 2) if form.rank_vector == 1 else tile


def _lighter_lift(tile: Tile, form: Form, tiling: Tiling) -> Tile:
    if not form.narrows_operands:
        return _PLAIN_LIFT
    wide_values = tl.float32 in (form.weight, form.grad, form.basis, form.scratch)
    more_values = form.signed_remainder or form.has_parts or form.subsets == "elements"
    unaligned = form.vector == 1 or form.rank_vector == 1  # each value then has its own address and register
    if wide_values or more_values or unaligned or form.state_free == "sgd":  # which masks the gradient's zeros
        tile = tiling.apply
    if form.vector == 1 and (wide_values or more_values or (form.column_guard and form.transposed)):
        tile = tile._replace(columns=max(64, tile.columns // 2))
    if form.precision == "tf32" and form.signed_remainder and form.transposed:  # sm_80 would spill
        tile = tile._replace(rows=max(32, tile.rows // 2))
    return tile._replace(rank=min(tile.rank, 32)) if wide_values or unaligned else tile


def _build(kernel: DeviceFunction, form: Form, tile: Tile) -> Build:
    form = replace(form, block_rows=tile.rows, block_columns=tile.columns, block_rank=tile.rank)
    return Build(kernel, form, tile.warps, tile.stages)


def _programs(build: Build, view: View, rank: int) -> int:
    batch, rows, columns = view.shape
    form = build.form
    if build.kernel is kernels.sign_floor_kernel:
        return batch
    if build.kernel is kernels.factor_kernel:
        return 1
    if build.kernel is kernels.pull_kernel:
        return batch * -(-columns // form.block_columns) * -(-rank // form.block_rank)
    row_blocks = batch * -(-rows // form.block_rows)
    if build.kernel in (kernels.project_kernel, kernels.partial_project_kernel, kernels.update_kernel):
        return row_blocks * -(-rank // form.block_rank)
    if build.kernel is kernels.row_sums_kernel or build.kernel is kernels.row_norm_kernel:
        return row_blocks
    return row_blocks * -(-columns // form.block_columns)


def _scratch(form: Form, view: View, row: Row) -> tuple[dict[str, int], int]:
    """Where each buffer between the passes begins, and where the last ends."""
    rows, sizes = view.shape[0] * view.shape[1], {}
    thin = rows * row.rank * form.scratch.primitive_bitwidth // 8 * (form.subspace == "basis")
    signed, shared = form.signed_remainder, form.subsets == "rows"
    if form.sketches:
        sizes = {"low": thin, "partial_norms": 4 * view.shape[0] * row.norm_count}
    elif form.fused:
        sizes = {"delta": thin, "low": thin * signed, "denominator": 4 * rows * shared}
        sizes |= {"squares": 4 * rows * (signed or shared), "sign_floor": 4 * rows * signed}
        sizes |= {"partial_low": 4 * row.splits * rows * row.rank, "partial_squares": 4 * row.splits * rows}
        sizes |= {"partial_norms": 4 * row.norm_count, "skip": form.clips}
    offsets, end = {}, 0
    for name, size in sizes.items():
        if size:
            offsets[name], end = end, end + -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    return offsets, end
