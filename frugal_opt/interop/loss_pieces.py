"""A language model's head and cross-entropy, computed in pieces so that the whole logits never exist.

The forward pass takes a few tokens at a time, and gets the loss and the hidden states' gradient. The head's gradient
is made a few vocabulary entries at a time, at the very end of the backward pass, when the activations are gone. No sum
is split between pieces, so 16-bit gradients are as exact as the ordinary ones.

torch's `linear_cross_entropy` (2.13) does not serve. It holds the head's gradient beside all the activations, adds up
that gradient and the loss in 16 bits, copies a 16-bit head to float32 on a CPU, and has no soft cap.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from frugal_opt.packed_weight import seen_as

TOKENS_IN_A_PIECE = 256
ENTRIES_IN_A_PIECE = 2048


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of its product, which autocast may choose
    can_wait: bool  # for the end of the backward pass. FSDP2 frees a head that it shards on its own before then


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: casts, factors and at most one tanh, which makes a soft cap."""

    steps: tuple[Callable[[Tensor], Tensor], ...] = ()  # in place. Taken one by one, they round as the model's do
    scale: float = 1.0  # the product of all factors
    cap: float | None = None  # and of those after the tanh

    def then(self, step: Callable[[Tensor], Tensor], factor: float = 1.0) -> "Squash":
        cap = 1.0 if step is Tensor.tanh_ else self.cap and self.cap * factor
        return Squash((*self.steps, step), self.scale * factor, cap)

    def logits(self, output: Tensor) -> Tensor:
        """In float32. It overwrites `output`."""
        for step in self.steps:
            output = step(output)
        return output.float()

    def slopes(self, logits: Tensor, log_sums: Tensor, columns: Tensor) -> Tensor:
        """Each token's loss, derived by the head's output. It overwrites `logits`, which may lack a target's column."""
        flattening = (logits / self.cap).square_().neg_().add_(1) if self.cap else None
        inside = columns.clamp(0, logits.shape[1] - 1)
        slopes = logits.sub_(log_sums).exp_().scatter_add_(1, inside, -(inside == columns).float())
        if flattening is not None:
            slopes.mul_(flattening)
        return slopes if self.scale == 1 else slopes.mul_(self.scale)


def _pieces(tensor: Tensor, size: int) -> list[slice]:
    """With no values to compute, as in an estimate of memory, one piece shows all that there is to see."""
    return [slice(at, at + size) for at in range(0, 1 if isinstance(tensor, FakeTensor) else len(tensor), size)]


def summed_loss(hidden: Tensor, head: Head, targets: Tensor, squash: Squash) -> Tensor:
    """The cross-entropy of `hidden` (tokens, width) for `targets` (tokens,), summed in float32."""
    dtype = head.dtype
    hidden, targets = hidden.to(dtype), targets[:, None]
    with torch.no_grad(), torch._C._DisableAutocast():  # the head may have run outside it
        weight, bias = seen_as(head.weight, dtype), None if head.bias is None else head.bias.to(dtype)
        losses, log_sums = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
        gradient = torch.empty_like(hidden) if hidden.requires_grad else None
        for rows in _pieces(hidden, TOKENS_IN_A_PIECE):
            logits = squash.logits(torch.nn.functional.linear(hidden[rows], weight, bias))
            log_sums[rows] = logits.logsumexp(1, keepdim=True)
            losses[rows] = log_sums[rows] - logits.gather(1, targets[rows])
            if gradient is not None:
                torch.mm(squash.slopes(logits, log_sums[rows], targets[rows]).to(dtype), weight, out=gradient[rows])
            del logits  # or two pieces would be alive at once

    kept = head.weight, head.bias, hidden.detach(), targets, log_sums
    zero = _Zero.apply(functools.partial(_head_gradients, squash), kept, head.weight, head.bias)
    if zero.grad_fn and head.can_wait:
        zero.grad_fn._set_sequence_nr(0)  # of the nodes that are ready, autograd runs the highest number first
    return losses.sum() + _Zero.apply(_known_gradient, (gradient,), hidden) + zero


class _Zero(torch.autograd.Function):
    """Adds nothing to the loss, and gives its inputs the gradients that `derive` makes of `kept`."""

    @staticmethod
    def forward(ctx: Any, derive: Callable[..., Any], kept: tuple[Tensor | None, ...], *inputs: Any) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.derive = derive
        return torch.zeros((), dtype=torch.float32, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The gradient of a chunked loss cannot be differentiated, as create_graph=True asks. Do without "
                "chunk_loss, or call the model without labels and compute this loss from its logits."
            )
        with torch._C._DisableAutocast():
            return None, None, *ctx.derive(upstream, ctx.needs_input_grad[2:], *ctx.saved_tensors)


def _known_gradient(upstream: Tensor, _needed: Any, gradient: Tensor) -> tuple[Tensor]:
    return (gradient.to(torch.float32, copy=True).mul_(upstream).to(gradient.dtype),)


def _head_gradients(squash: Squash, upstream: Tensor, needed: Any, *kept: Any) -> tuple[Tensor | None, ...]:
    """Computes the logits again."""
    weight, bias, hidden, targets, log_sums = kept
    of_weight = torch.empty_like(weight) if needed[0] else None
    of_bias = torch.empty_like(bias) if needed[1] else None
    for rows in _pieces(weight, ENTRIES_IN_A_PIECE):
        piece = (seen_as(each[rows], hidden.dtype) for each in (weight, bias) if each is not None)
        logits = squash.logits(torch.nn.functional.linear(hidden, *piece))
        slopes = squash.slopes(logits, log_sums, targets - rows.start).mul_(upstream).to(hidden.dtype)
        if of_weight is not None:
            of_weight[rows] = slopes.T @ hidden
        if of_bias is not None:
            of_bias[rows] = slopes.sum(0)
        del logits, slopes
    return of_weight, of_bias
