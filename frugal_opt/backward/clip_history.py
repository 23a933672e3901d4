"""What earlier steps say about how `clip_grad_norm_` would clip this one, whose global norm is not yet known."""

import math
from typing import Any

import torch
from torch import Tensor

EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_

# A norm that rises by more than this is a spike. Adam's second moment gets its square, so it must stay small.
_RISE = 3.0
_PEAK_DECAY = 0.99


class ClipHistory:
    """Remembers one vector: the latest global norm, the norm to scale by, and a peak for each parameter.

    A peak is the most that exact clipping has lately left of that gradient. Unlike an average, it leaves room for a
    tensor that is rarely active. 0 stands for unknown.
    """

    def __init__(self, max_norm: float) -> None:
        self._max_norm = max_norm
        self._memory: Tensor | None = None
        self._first_caps: tuple[Any, Tensor] | None = None

    def limits(self, params: list[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
        """The factor for all gradients, and the largest norm that each may have after it."""
        known = like.new_zeros(2) if self._memory is None else self._memory.to(like)
        if len(known) != 2 + len(params):
            # Added parameters come last. A longer list is another optimizer's, and its places mean nothing here.
            known = known[:2] if len(known) > 2 + len(params) else known
            known = torch.nn.functional.pad(known, (0, 2 + len(params) - len(known)))
        self._memory = known
        reference, peaks = known[1], known[2:]
        # Far below the limit, all gradients may grow together until they reach it.
        room = (self._max_norm / torch.linalg.vector_norm(peaks)).clamp_(min=_RISE)
        caps = torch.where(peaks > 0, peaks * room, self._caps_by_size(params, like))
        return self._exact_factor(reference), caps.clamp_(max=self._max_norm)

    def _caps_by_size(self, params: list[Tensor], like: Tensor) -> Tensor:
        """For a first gradient: as if all elements had one size. It is kept, since a copy to the device waits."""
        sizes = [param.numel() for param in params]
        trained = sum(size for size, param in zip(sizes, params, strict=True) if param.requires_grad) or 1
        key = sizes, trained, like.device, like.dtype
        if self._first_caps is None or self._first_caps[0] != key:
            caps = [_RISE * self._max_norm * math.sqrt(size / trained) for size in sizes]
            self._first_caps = key, torch.tensor(caps, dtype=like.dtype).to(like.device, non_blocking=True)
        return self._first_caps[1]

    def _exact_factor(self, global_norm: Tensor) -> Tensor:
        return (self._max_norm / (global_norm + EPS)).clamp_(max=1.0)

    def learn(self, norms: Tensor, total: Tensor) -> None:
        """Follows `limits`. A gradient that is absent or zero tells nothing, nor does a step that is not finite."""
        assert self._memory is not None
        latest, reference, peaks = self._memory[0], self._memory[1], self._memory[2:]
        exact = norms * self._exact_factor(total)
        peaks = torch.where(norms > 0, torch.maximum(exact, _PEAK_DECAY * peaks), peaks)
        # Scaling by a spike would wipe out the next gradient, so a jump counts only once a second step confirms it.
        has_jumped = (reference > 0) & (total > _RISE * reference)
        reference = torch.where(has_jumped, torch.minimum(total, latest), total)
        learned = torch.cat([torch.stack([total, reference]), peaks])
        self._memory = torch.where((total > 0) & (total < math.inf), learned, self._memory)

    def saved(self) -> list[float] | None:
        """Plain numbers, which torch.distributed.checkpoint stores as one value whatever their count."""
        return None if self._memory is None else self._memory.tolist()

    def restore(self, saved: Any) -> float | None:
        """Returns the latest global norm, if there was one."""
        numbers = parse(saved)
        self._memory = torch.tensor(numbers, dtype=torch.float64, device="cpu") if numbers else None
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
