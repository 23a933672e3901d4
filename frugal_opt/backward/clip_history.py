"""What earlier steps say about how `clip_grad_norm_` would clip this one, whose global norm is not yet known."""

import math
from itertools import compress
from typing import Any

import torch
from torch import Tensor

EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_

# A norm that rises by more than this is a spike. Adam's second moment gets its square, so it must stay small.
_RISE = 3.0
_PEAK_DECAY = 0.99


class ClipHistory:
    """Remembers the latest global norm, the norm to scale by, and a peak for each parameter.

    A peak is the most that exact clipping has lately left of that gradient. Unlike an average, it leaves room for a
    tensor that is rarely active. 0 stands for unknown.
    """

    def __init__(self, max_norm: float) -> None:
        self._max_norm = max_norm
        self._memory: list[Tensor] = []
        self._found_for: Any = None
        self._limits: tuple[Tensor, Tensor] | None = None

    def limits(self, params: list[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
        """The factor for all gradients, and the largest norm that each may have after it. A step finds them once."""
        sizes, trained = [*map(Tensor.numel, params)], [param.requires_grad for param in params]
        if (found_for := (sizes, trained, like.device, like.dtype)) != self._found_for:
            self._found_for, self._limits = found_for, None
            self._fit(sizes, sum(compress(sizes, trained)) or 1, like)
        if not self._limits:
            _, reference, peaks = self._memory
            # Far below the limit, all gradients may grow together until they reach it.
            room = self._limit.div(torch.linalg.vector_norm(peaks)).clamp_(min=_RISE)
            caps = torch.where(peaks.bool(), peaks * room, self._first_caps).clamp_(max=self._max_norm)
            self._limits = self._exact_factor(reference), caps
        return self._limits

    def _fit(self, sizes: list[int], trained: int, like: Tensor) -> None:
        """A first gradient's cap is as if all elements had one size."""
        caps = [_RISE * self._max_norm * math.sqrt(size / trained) for size in sizes]
        self._first_caps = torch.tensor(caps, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
        self._limit = torch.full_like(like, self._max_norm)
        latest, reference, peaks = [each.to(like) for each in self._memory] or [like, like, like.new_zeros(0)]
        # Added parameters come last. A longer list is another optimizer's, and its places mean nothing here.
        peaks = peaks[:0] if len(peaks) > len(sizes) else peaks
        self._memory = [latest, reference, torch.nn.functional.pad(peaks, (0, len(sizes) - len(peaks)))]

    def _exact_factor(self, global_norm: Tensor) -> Tensor:
        return self._limit.div(global_norm + EPS).clamp_(max=1.0)

    def learn(self, norms: Tensor, total: Tensor) -> None:
        """Follows `limits`. A gradient that is absent or zero tells nothing, nor does a step that is not finite."""
        (latest, reference, peaks), factor = self._memory, self._exact_factor(total)
        exact = norms * factor  # which is 0 or NaN where it tells nothing
        peaks = torch.where(exact > 0, exact.maximum(peaks * _PEAK_DECAY), peaks)
        # Scaling by a spike would wipe out the next gradient, so a jump counts only once a second step confirms it.
        has_jumped = (total > reference * _RISE).logical_and_(reference)
        confirmed, tells = torch.where(has_jumped, total.minimum(latest), total), factor.mul_(total) > 0
        self._memory, self._limits = [total.where(tells, latest), confirmed.where(tells, reference), peaks], None

    def saved(self) -> list[float] | None:
        """Plain numbers, which torch.distributed.checkpoint stores as one value whatever their count."""
        return torch.hstack(self._memory).tolist() if self._memory else None

    def restore(self, saved: Any) -> float | None:
        """Returns the latest global norm, if there was one."""
        known = torch.tensor(numbers := parse(saved), dtype=torch.float64, device="cpu")
        self._memory, self._found_for = [known[0], known[1], known[2:]] if numbers else [], None
        return (numbers[0] or None) if numbers else None


def parse(saved: Any) -> list[float]:
    if saved is None:
        return []
    if isinstance(saved, int | float):  # earlier releases kept the last norm alone, finite or not
        return [saved, saved] if 0 < saved < math.inf else []
    is_list = isinstance(saved, list | tuple) and len(saved) >= 2
    if not (is_list and all(isinstance(norm, int | float) and 0 <= norm < math.inf for norm in saved)):
        raise ValueError(
            "The gradient norms that step_in_backward keeps in the checkpoint are damaged. Resume from an earlier "
            "one, or set its param_groups[0]['last_grad_norm'] to None, which clips as at the start of a run."
        )
    return list(saved)
