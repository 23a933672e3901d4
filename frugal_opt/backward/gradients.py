"""Access to a parameter's gradient during the backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.compat.older_torch import gradient_dtype


def hook_gradient(param: Tensor, hook: Callable[[Tensor], None], owner: object) -> Callable[[], object]:
    """Returns what removes the hook, as the owner's end does too.

    The garbage collector cannot see these hooks, so one that held its owner would keep a discarded run alive.
    """
    trainable = param.requires_grad  # torch refuses a hook on a frozen parameter, but keeps it through freezing
    handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(trainable)
    return weakref.finalize(owner, handle.remove)


def gradient_bytes(param: Tensor) -> int:
    return param.numel() * gradient_dtype(param).itemsize


def own_gradient(param: Any) -> Tensor:
    """To write to. Autograd may hand out a view of a gradient that it has yet to pass on, as in `x + param[None]`."""
    grad = param.grad
    if type(grad) is not Tensor:
        return sharding.local(grad)
    users = torch._C._storage_Use_Count
    # A storage's Python object is slow to make, and counts as a user from then on.
    if users(torch._C._storage_address(grad)) > 1 and users(grad.untyped_storage()._cdata) > 2:  # type: ignore[attr-defined]
        grad = param.grad = grad.clone()
    return grad


def widen_gradient(param: Any) -> None:
    """float16 would lose again what a loss scale has saved. torch lets no `.grad` of another dtype be assigned."""
    if sharding.is_sharded(param.grad):
        param.grad._local_tensor = param.grad._local_tensor.float()
    else:
        param.grad = param.grad.detach()  # a hook may hold the earlier one
        param.grad.data = param.grad.float()
