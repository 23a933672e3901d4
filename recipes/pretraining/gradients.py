"""Clipping, for gradients of any dtype."""

from typing import Any

import torch

from common import ranks
from frugal_opt.backward.clipping import norm_of


@torch.no_grad()
def clip_gradients(model: torch.nn.Module, limit: float) -> torch.Tensor:
    """Clip to a global norm of `limit`, unless that is 0. Returns the norm before, in float32 whatever the weights."""
    gradients: list[Any] = [param.grad for param in model.parameters() if param.grad is not None]
    is_sharded = hasattr(gradients[0], "to_local")
    gradients = [gradient.to_local() if is_sharded else gradient for gradient in gradients]
    squares = torch.stack([norm_of(gradient) for gradient in gradients]).square().sum()
    if is_sharded:
        squares.fill_(ranks.total(squares.item()))
    norm = squares.sqrt()
    if limit:
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
    return norm
