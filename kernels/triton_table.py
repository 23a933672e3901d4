"""The table through which one launch reaches many tensors: a row of 64-bit words for each job.

Addresses, sizes and scalars are all data in it, so none of them is compiled in and no new value causes a recompilation.
"""

from ctypes import Structure, c_float, c_int64, sizeof

import triton.language as tl

from .packed_scalars import Scalars
from .triton_primitives import DeviceFunction, aligned_pointer

STATE_NAMES = (
    *("exp_avg", "exp_avg_scale", "exp_avg_sq", "subset_sq", "compensation", "weight_scale"),
    *("basis", "slots", "shifts", "column_scale"),
)
# What lies between the passes, or is their result.
_BUFFER_NAMES = (
    *("delta", "low", "denominator", "squares", "sign_floor", "pulled"),
    *("partial_low", "partial_squares", "partial_norms", "skip"),
)
MAX_PASSES = 4


class Row(Structure):
    """After it follow, for each inner dimension and the fastest first: size, weight's stride, gradient's stride."""

    _fields_ = (
        ("first_programs", c_int64 * MAX_PASSES),
        *((name, c_int64) for name in ("weight", "grad", *STATE_NAMES, *_BUFFER_NAMES, "noise_key", "clip")),
        *((name, c_int64) for name in ("rows", "columns", "rank", "whole_columns", "splits", "span", "norm_count")),
        *((name, c_int64 * 3) for name in ("start", "moment_start")),  # batch, row, column
        *((f"{name}_strides", c_int64 * 2) for name in ("weight", "grad", "state")),  # of a matrix, of a stored row
        ("scalars", Scalars),
        ("subset_weight", c_float),
        ("sign_tolerance", c_float),
        ("factor", c_float),  # of clipping, which one pass writes for the next
    )


# The kernels take each place from a constant of its own, since Triton's cache would not notice a change of any other.
def _words(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(getattr(Row, name).offset // 8) for name in names.split()]


def _floats(names: str, structure: type = Scalars, offset: int = Row.scalars.offset) -> list[tl.constexpr]:
    return [tl.constexpr((offset + getattr(structure, name).offset) // 4) for name in names.split()]


FIRST_PROGRAMS, WEIGHT, GRAD, NOISE_KEY, SKIP = _words("first_programs weight grad noise_key skip")
EXP_AVG, EXP_AVG_SCALE, EXP_AVG_SQ = _words("exp_avg exp_avg_scale exp_avg_sq")
SUBSET_SQ, COMPENSATION, WEIGHT_SCALE = _words("subset_sq compensation weight_scale")
BASIS, SLOTS, SHIFTS, COLUMN_SCALE = _words("basis slots shifts column_scale")
DELTA, LOW, DENOMINATOR, SQUARES, SIGN_FLOOR = _words("delta low denominator squares sign_floor")
PARTIAL_LOW, PARTIAL_SQUARES, PARTIAL_NORMS = _words("partial_low partial_squares partial_norms")
PULLED, CLIP, SPLITS, SPAN, NORM_COUNT = _words("pulled clip splits span norm_count")
ROWS, COLUMNS, RANK, WHOLE_COLUMNS, START, MOMENT_START = _words("rows columns rank whole_columns start moment_start")
WEIGHT_STRIDES, GRAD_STRIDES, STATE_STRIDES = _words("weight_strides grad_strides state_strides")
INNER_DIMENSIONS = tl.constexpr(sizeof(Row) // 8)

LR, DECAY, BETA1, GAIN1, BETA2, GAIN2, EPS = _floats("lr decay beta1 gain1 beta2 gain2 eps")
CORRECTION1, CORRECTION2, SCALE, STATE_FREE_LR_SCALE = _floats("correction1 correction2 scale state_free_lr_scale")
SUBSET_KEEP, SUBSET_GAIN, SUBSET_CORRECTION = _floats("subset_keep subset_gain subset_correction")
NESTEROV_SCALE, SUBSET_GUARD, MAX_STEP, MASKS_ZEROS = _floats("nesterov_scale subset_guard max_step masks_zeros")
SUBSET_WEIGHT, SIGN_TOLERANCE, FACTOR = _floats("subset_weight sign_tolerance factor", Row, 0)


@DeviceFunction
def find_job(table: tl.tensor, count: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """This program's row of the table, and its index among that job's programs."""
    program = tl.program_id(0)
    job = table
    while count > 1:
        half = count >> 1
        middle = job + half * (INNER_DIMENSIONS + 3 * F.inner_dimensions)
        ahead = tl.where(tl.load(middle + FIRST_PROGRAMS + F.position) <= program, half, 0)
        job += ahead * (INNER_DIMENSIONS + 3 * F.inner_dimensions)
        count -= half
    return job, program - tl.load(job + FIRST_PROGRAMS + F.position).to(tl.int32)


@DeviceFunction
def is_skipped(job: tl.tensor) -> tl.tensor:
    address = tl.load(job + SKIP)
    return tl.load(address.to(tl.pointer_type(tl.int8)), address != 0, other=0) != 0


@DeviceFunction
def number(job: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(job.to(tl.pointer_type(tl.float32)) + FIELD)


@DeviceFunction
def pointer(job: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """With VECTOR above 1, the address is declared to be a multiple of 16 bytes."""
    address = tl.load(job + FIELD)
    return aligned_pointer(address, DTYPE) if VECTOR > 1 else address.to(tl.pointer_type(DTYPE))


@DeviceFunction
def multiple(value: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`value`, which is a multiple of VECTOR, in a form from which the compiler knows that."""
    return value // VECTOR * VECTOR if VECTOR > 1 else value
