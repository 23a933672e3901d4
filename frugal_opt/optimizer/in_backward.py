"""The function that turns stepping in backward on. `backward/` does the work."""

from typing import Any

from torch import nn

from frugal_opt.backward.handle import BackwardHandle
from frugal_opt.optimizer import param_table_of


def step_in_backward(
    optimizer: Any,
    max_grad_norm: float | None = None,
    clip: str = "global",
    *,
    micro_batches: int = 1,
    model: nn.Module | None = None,
) -> BackwardHandle:
    """Updates parameters during `backward()` and frees their gradients. Keep calling `step()` and the scheduler.

    A gradient that is not finite is skipped, and the handle's `skipped` counts such steps. A `GradScaler` works, also
    with float16 weights. Under DDP the gradients are averaged a bucket at a time, and DDP keeps no copy of them.
    DeepSpeed and torch's clipping functions are refused. See docs/step-in-backward.md.

    Args:
        optimizer: One of frugal_opt's optimizers.
        max_grad_norm: The limit to clip gradients to, in place of `clip_grad_norm_`. `None` does not clip.
        clip: How to clip, since the whole gradient's norm is not known until the pass is over. `"global"` scales by the
            last step's global norm, and stops a spike by each tensor's own recent norms. `"tensor"` clips each tensor
            to `max_grad_norm`.
        micro_batches: The backward passes in one step. For k of them, the loop is the accumulating one: k passes of the
            loss divided by k, and then one `step()`. Each pass takes a part of the step at once and frees its
            gradients. That is another algorithm than accumulation, which `handle.accumulate` gives exactly. The rate
            and the other options stay those of the whole step. `LeanMuon` and 4-bit or 8-bit state are refused.
        model: The model, if it is already wrapped. DDP's buckets are then freed, and what cannot work is refused, in
            this call. Otherwise that waits for its next forward pass.

    Returns:
        A handle, with `grad_norm`, `skipped`, `micro_batches`, `accumulate()` and `remove()`.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.LeanAdamW(model)
        >>> handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> model.weight.grad is None, round(float(handle.grad_norm))
        (True, 64)
        >>> handle.remove()
    """
    param_table = param_table_of(optimizer, "step_in_backward")
    return BackwardHandle(optimizer, param_table, max_grad_norm, clip, micro_batches, model)
