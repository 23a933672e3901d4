"""The table through which one launch reaches many tensors: a row of 64-bit words for each job.

Addresses, sizes and scalars are all data in it, so none of them is compiled in and no new value causes a recompilation.
"""

import functools
import math
import struct
from array import array

import triton.language as tl

from frugal_opt.backends.job import Numbers
from frugal_opt.view import Triple, View

from .triton_primitives import DeviceFunction, aligned_pointer

STATE_NAMES = ("exp_avg", "exp_avg_sq", "subset_sq", "compensation", "basis", "slots", "shifts")
MAX_PASSES = 3


def _fields(first: int, count: int) -> list[tl.constexpr]:
    return [tl.constexpr(index) for index in range(first, first + count)]


# Words that change at each step. The first three are the job's first program in each pass.
WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, SUBSET_SQ, COMPENSATION, BASIS, SLOTS, SHIFTS = _fields(3, 9)
DELTA, LOW, DENOMINATOR, SQUARES, SIGN_FLOOR, NOISE_KEY, SKIP = _fields(12, 7)
pack_step = struct.Struct("=19Q").pack

# Words 19 to 26 are float32 values, two to a word, and these fields count in halves.
LR, DECAY, BETA1, GAIN1, BETA2, GAIN2, EPS, SCALE, FREE_SCALE = _fields(38, 9)
CORRECTED_SCALE, ROOT_CORRECTION2, SUBSET_KEEP, SUBSET_GAIN, ROOT_SUBSET_CORRECTION = _fields(47, 5)
SUBSET_WEIGHT, SIGN_TOLERANCE = _fields(52, 2)

# Words that stay the same from step to step.
ROWS, COLUMNS, RANK, WHOLE_COLUMNS = _fields(27, 4)
START, MOMENT_START = tl.constexpr(31), tl.constexpr(34)  # batch, row, column
WEIGHT_STRIDES, GRAD_STRIDES, STATE_STRIDES = (tl.constexpr(at) for at in (37, 39, 41))  # of a matrix, of a stored row
INNER_DIMENSIONS = tl.constexpr(43)  # size, weight's stride and gradient's stride of each, the fastest first


@functools.lru_cache(maxsize=64)
def pack_numbers(numbers: Numbers) -> bytes:
    """Differences from 1 are taken here, in float64: in float32, 1 - 0.999 is wrong in its fifth digit."""
    values = (
        numbers.lr,
        numbers.decay,
        numbers.beta1,
        1 - numbers.beta1,
        numbers.beta2,
        1 - numbers.beta2,
        numbers.eps,
        numbers.scale,
        numbers.free_scale,
        numbers.scale / numbers.correction1,
        1 / math.sqrt(numbers.correction2),
        numbers.subset_keep,
        numbers.subset_gain,
        1 / math.sqrt(numbers.subset_correction),
    )
    return array("f", values).tobytes()


def pack_constants(
    view: View, rank: int, moment_start: Triple, strides: tuple[int, ...], subset_weight: float, sign_tolerance: float
) -> bytes:
    """`strides` is all from WEIGHT_STRIDES on."""
    words = (*view.shape[1:], rank, view.whole[2], *view.start, *moment_start, *strides)
    return array("f", (subset_weight, sign_tolerance)).tobytes() + array("q", words).tobytes()


@DeviceFunction
def find_job(table: tl.tensor, count: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """This program's row of the table, and its index among that job's programs."""
    program = tl.program_id(0)
    job = table
    while count > 1:
        half = count >> 1
        middle = job + half * (INNER_DIMENSIONS + 3 * F.inner_dimensions)
        job += tl.where(tl.load(middle + F.position) <= program, half, 0) * (INNER_DIMENSIONS + 3 * F.inner_dimensions)
        count -= half
    return job, program - tl.load(job + F.position).to(tl.int32)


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
