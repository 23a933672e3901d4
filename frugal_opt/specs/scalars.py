"""The scalars of one step. The C++ struct and the Triton table both take their layout from this one statement.

The build of the CPU kernels runs this file where torch is not installed, so it imports only the standard library.
"""

from typing import NamedTuple


class StepScalars(NamedTuple):
    """They are arguments of a kernel, in float32, and are never compiled into it."""

    lr: float  # negative when maximising
    decay: float  # 1 - lr * weight_decay
    beta1: float
    gain1: float  # 1 - beta1, taken in float64: in float32, 1 - 0.999 is wrong in its fifth digit
    beta2: float
    gain2: float
    eps: float
    correction1: float  # the bias corrections are divisors: 1 - beta ** steps, or 1
    correction2: float
    scale: float
    nesterov_scale: float  # the gradient's own weight beside the momentum of "sgdm"
    state_free_lr_scale: float
    subset_keep: float  # subset_sq = keep * subset_sq + gain * subset_weight * sum of squares
    subset_gain: float
    subset_correction: float
    subset_guard: float  # a shared sqrt(v) counts as no less than this share of the step's own root. 0: no guard
    max_step: float  # the bound on each element of U, which may be infinite
    masks_zeros: float  # 1 or 0: whether U is zero wherever G is, under a basis with SGD on the remainder


# For a job that is only packed, or only projected.
NO_SCALARS = StepScalars._make(0.0 for _ in StepScalars._fields)
