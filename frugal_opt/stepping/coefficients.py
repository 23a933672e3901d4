"""Turns options and step counts into the scalars that a backend reads."""

import math

from frugal_opt.options import RoleOptions
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.stepping.micro_steps import WHOLE_STEP, MicroStep, scalars_of_part

# Keeps 0 / 0 out of a step with eps=0.
_SMALLEST_EPS = 1e-30
# Under the subset guard, the root mean square of G / sqrt(v). Less would hold back rows that are seldom used.
_LONGEST_SUBSET_STEP = 2


def scalars_for(
    options: RoleOptions, lr: float, step: int, moment_step: int, part: MicroStep = WHOLE_STEP
) -> StepScalars:
    """The counts include this step. `moment_step` restarts with the moments; the subsets never restart."""
    tuning = options.step
    beta1, beta2 = tuning.betas
    averaged = options.state.step_size != "sum"

    def correction(beta: float, count: int) -> float:
        return 1 - beta ** (count - part.still_to_come) if tuning.bias_correction else 1.0

    correction2 = correction(beta2, moment_step)
    eps = tuning.eps / math.sqrt(correction2) if tuning.eps_before_correction else tuning.eps
    ahead = (1 - beta1 ** (1 / part.parts)) if tuning.nesterov and options.state.stateful == "sgdm" else 0.0
    whole = StepScalars(
        lr=-lr if tuning.maximize else lr,  # every rule is odd in the gradient
        decay=1 - lr * tuning.weight_decay,
        beta1=beta1,
        gain1=1 - beta1,
        beta2=beta2,
        gain2=1 - beta2,
        eps=max(eps, _SMALLEST_EPS),
        correction1=correction(beta1, moment_step),
        correction2=correction2,
        scale=tuning.scale * (1 - ahead),
        nesterov_scale=tuning.scale * ahead,
        state_free_lr_scale=tuning.state_free_lr_scale,
        subset_keep=beta2 if averaged else 1.0,
        subset_gain=1 - beta2 if averaged else 1.0,
        subset_correction=correction(beta2, step) if averaged else 1.0,
        subset_guard=tuning.subset_guard / _LONGEST_SUBSET_STEP,
        max_step=tuning.max_step or math.inf,
        masks_zeros=tuning.masks_zeros,
    )
    return whole if part.parts == 1 else scalars_of_part(whole, part, not averaged, options.state.state_free == "sign")
