"""Micro-steps: one step that is taken in several parts, each on a micro-batch's gradient as it arrives.

With k parts, a gradient G is that of the loss divided by k. The state keeps the scale that accumulation gives it: a
first moment follows the sum of the k gradients, and a second moment the sum of their squares. Counts go up once a step.
So `eps`, `update_gap` and a checkpoint mean the same for any k, and k may change from one step to the next.
"""

import math
from typing import NamedTuple

from frugal_opt.plan import Plan
from frugal_opt.specs.scalars import StepScalars


class MicroStep(NamedTuple):
    earlier: int  # how many of this step's parts the parameter has taken
    parts: float  # 1 over this part's share of a step
    still_to_come: float  # the share of the step that follows this part


WHOLE_STEP = MicroStep(0, 1, 0.0)


class Schedule:
    """Gives a gradient the share of a step that has passed since its parameter's last one.

    So a parameter that one pass in k uses takes a whole step, as under accumulation. The passes that it sits out at the
    end of a step go to its next gradient. Dicts go by a parameter's place in the optimizer.
    """

    def __init__(self) -> None:
        self.count = 1
        self.unused: dict[int, float] = {}  # the share of its latest step that came after its last gradient
        self.open_step()

    def open_step(self) -> None:
        self._passes = 0
        self._taken: dict[int, tuple[int, int]] = {}  # parts, and the passes that they cover

    def take(self, place: int) -> MicroStep:
        (earlier, covered), now = self._taken.get(place, (0, 0)), self._passes + 1
        self._taken[place] = earlier + 1, now
        passes = now - covered + self.unused.pop(place, 0) * self.count
        return MicroStep(earlier, self.count / passes, max(0.0, 1 - now / self.count))

    def end_pass(self) -> bool:
        """Returns whether the step has another."""
        self._passes += 1
        return self._passes < self.count

    def end_step(self) -> None:
        idle = {place: self._passes - covered for place, (_, covered) in self._taken.items()}
        self.unused |= {place: passes / self.count for place, passes in idle.items() if passes > 0}


def scalars_of_part(whole: StepScalars, part: MicroStep, is_summed: bool, has_sign: bool) -> StepScalars:
    """For Adam this comes to a step on k G, with lr / sqrt(k), eps * sqrt(k), and each beta to the power 1 / k."""
    parts, root = part.parts, math.sqrt(part.parts)
    beta1, beta2 = whole.beta1 ** (1 / parts), whole.beta2 ** (1 / parts)
    return whole._replace(
        lr=whole.lr / parts,
        decay=1.0 if part.earlier else whole.decay,  # float32 would round a k-th of it away
        beta1=beta1,
        gain1=parts * (1 - beta1),
        beta2=beta2,
        gain2=parts * (1 - beta2),
        nesterov_scale=parts * whole.nesterov_scale,
        state_free_lr_scale=(root if has_sign else parts) * whole.state_free_lr_scale,
        subset_keep=1.0 if is_summed else beta2,
        subset_gain=1.0 if is_summed else parts * (1 - beta2),
        subset_guard=root * whole.subset_guard,
        max_step=root * whole.max_step,
    )


def obstacle(plan: Plan) -> str | None:
    """Why a parameter cannot take micro-steps, and what would let it."""
    if plan.rule.stateful == "lion":
        return "takes Lion's sign, which no change of the rate fits to a smaller batch. Use stateful='adam'"
    if plan.rule.orthogonal:
        return "is orthogonalised, and every pass would pay for those products again. Use LeanAdamW"
    if plan.rule.packed_bits:
        return "has momentum in a few bits, which every pass would round again. Use state_bits=32"
    if plan.quantized:
        return "has 8-bit state, which every pass would unpack and round again. Use state_dtype='bfloat16'"
    has_narrow_state = any(spec.dtype.itemsize == 2 for spec in plan.tensors.values())
    if has_narrow_state and not plan.rule.stochastic_state:
        return "rounds 16-bit state to nearest, which would lose the small change of each pass. Use rounding='auto'"
    return None
