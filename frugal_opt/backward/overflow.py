"""Keeps count of the gradients that were skipped as not finite, and tells the loss scaler and the user."""

import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from frugal_opt.numerics import lockstep
from frugal_opt.stepping.entry import ParamEntry

# The steps between two looks at which tensors have trained. The host reads each look at the next, and so does not wait.
WINDOW = 32

_NEVER_TRAINS = (
    "step_in_backward has skipped every gradient of {labels} for {steps} steps, since each held a NaN or an infinity. "
    "Such a tensor does not train. torch.autograd.set_detect_anomaly(True) shows the operation that is to blame."
)


def is_not_finite(norms: Tensor) -> Tensor:
    return (norms < math.inf).logical_not_()  # half the kernels of `~isfinite`


class Skips:
    """It counts only when it is asked, or after a window of steps, which spares most steps some launches."""

    def __init__(self, steps: Tensor | None = None) -> None:
        self._steps = torch.zeros((), dtype=torch.int64, device="cpu") if steps is None else steps
        self._uncounted: list[Tensor] = []
        self._window: list[tuple[Tensor, int]] = []
        self._stuck: Callable[[], bytes] = bytes

    def count(self) -> Tensor:
        uncounted, self._uncounted = self._uncounted, []
        if uncounted:
            largest = torch.stack([norms.amax().to(uncounted[-1]) for norms in uncounted])
            self._steps = self._steps + is_not_finite(largest).sum()
        return self._steps

    def note(self, norms: Tensor, entries: list[ParamEntry]) -> None:
        """Takes a step's norms, by parameter and then by micro-step, with 0 where there was no gradient."""
        self._uncounted.append(norms)
        self._window.append((norms, len(entries)))
        if len(self._window) < WINDOW:
            return
        self.count()
        # Groups may have been added, and the model moved.
        seen = torch.cat([each.to(norms).view(count, -1) for each, count in self._window if count == len(entries)], 1).T
        skipped = is_not_finite(seen)
        stuck = (skipped.sum(0) > 1) & (skipped | (seen == 0)).all(0)
        earlier, self._stuck, self._window = self._stuck, lockstep.read_later(stuck), []
        if labels := [entry.label for entry, flag in zip(entries, earlier(), strict=False) if flag]:
            named = ", ".join(labels[:5]) + f" and {len(labels) - 5} more" * (len(labels) > 5)
            warnings.warn(_NEVER_TRAINS.format(labels=named, steps=WINDOW), RuntimeWarning, stacklevel=2)


class LossScale:
    """Stands for a `GradScaler` during one step. It finds no gradient to unscale or to check, so that is done here."""

    def __init__(self, scaler: Any, optimizer: Any) -> None:
        self._scaler, self._key = scaler, id(optimizer)
        self._optimizer: Any = weakref.proxy(optimizer)
        self.inverse: Tensor = scaler._get_scale_async().reciprocal()
        # The scaler then always calls step(), which must end the step that the other tensors have taken.
        optimizer._step_supports_amp_scaling = True

    @property
    def is_undone(self) -> bool:
        """Whether the loop has called `unscale_`."""
        return self._scaler._per_optimizer_states[self._key]["stage"].name == "UNSCALED"

    def finish(self, norms: Tensor | None) -> None:
        """The scaler's `update()` lowers the scale by what it is told here."""
        self._optimizer._step_supports_amp_scaling = False
        flag = torch.zeros_like(self.inverse) if norms is None else is_not_finite(norms.amax()).to(self.inverse)
        self._scaler._per_optimizer_states[self._key]["found_inf_per_device"] = {flag.device: flag}
