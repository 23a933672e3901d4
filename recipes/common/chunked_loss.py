"""A language model's head and cross-entropy, computed in pieces so that the whole logits never exist.

The forward pass takes a few tokens at a time, and gets the loss and the hidden states' gradient. The head's gradient
is made a few vocabulary entries at a time, at the very end of the backward pass, when the activations are gone. No sum
is split between pieces, so 16-bit gradients are as exact as the ordinary ones.

torch's `linear_cross_entropy` (2.13) does not serve. It holds the head's gradient beside all the activations, adds up
that gradient and the loss in 16 bits, copies a 16-bit head to float32 on a CPU, and has no soft cap.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .errors import InputError, explained

IGNORED = -100
TOKENS_IN_A_PIECE = 256
ENTRIES_IN_A_PIECE = 2048

_REMEDY = "Add --no-chunked-loss."


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: logits = cap * tanh(scale * output / cap)."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Squash":
        """Cohere and Falcon-H1 multiply, Granite divides and Gemma 2 caps. `check_chunked_loss` catches any other."""
        fields = config.get_text_config().to_dict()
        factor = fields.get("logit_scale") or fields.get("lm_head_multiplier") or 1.0
        return cls(factor / (fields.get("logits_scaling") or 1.0), fields.get("final_logit_softcapping"))

    def logits(self, output: Tensor) -> Tensor:
        """In float32. It overwrites `output`."""
        if self.scale != 1:
            output.mul_(self.scale)
        if self.cap:
            output.div_(self.cap).tanh_().mul_(self.cap)
        return output.float()

    def slopes(self, logits: Tensor, log_sums: Tensor, columns: Tensor) -> Tensor:
        """Each token's loss, derived by the head's output. It overwrites `logits`, which may lack a target's column."""
        flattening = (logits / self.cap).square_().neg_().add_(1) if self.cap else None
        inside = columns.clamp(0, logits.shape[1] - 1)
        slopes = logits.sub_(log_sums).exp_().scatter_add_(1, inside, -(inside == columns).float())
        if flattening is not None:
            slopes.mul_(flattening)
        return slopes if self.scale == 1 else slopes.mul_(self.scale)


def summed_loss(hidden: Tensor, head: torch.nn.Linear, targets: Tensor, squash: Squash) -> Tensor:
    """The cross-entropy of `hidden` (..., width) for `targets` (...), summed in float32 over those not IGNORED."""
    device, kept = hidden.device.type, targets != IGNORED
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    hidden, targets = hidden[kept].to(dtype), targets[kept][:, None]
    with torch.no_grad():
        weight, bias = head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)
        losses, log_sums = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
        gradient = torch.empty_like(hidden) if hidden.requires_grad else None
        for start in range(0, len(hidden), TOKENS_IN_A_PIECE):
            rows = slice(start, start + TOKENS_IN_A_PIECE)
            logits = squash.logits(torch.nn.functional.linear(hidden[rows], weight, bias))
            log_sums[rows] = logits.logsumexp(1, keepdim=True)
            losses[rows] = log_sums[rows] - logits.gather(1, targets[rows])
            if gradient is not None:
                torch.mm(squash.slopes(logits, log_sums[rows], targets[rows]).to(dtype), weight, out=gradient[rows])
            del logits  # or two pieces would be alive at once

    zero = _HeadGradient.apply(head.weight, head.bias, hidden.detach(), targets, log_sums, squash)
    if zero.grad_fn:
        zero.grad_fn._set_sequence_nr(0)  # of the nodes that are ready, autograd runs the highest number first
    return losses.sum() + _KnownGradient.apply(hidden, gradient) + zero


class _KnownGradient(torch.autograd.Function):
    """Adds nothing to the loss, and gives a tensor the gradient that was worked out for it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.save_for_backward(gradient)
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return gradient.to(torch.float32, copy=True).mul_(upstream).to(gradient.dtype), None


class _HeadGradient(torch.autograd.Function):
    """Adds nothing to the loss, and computes the logits again to give the head its gradients."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, hidden: Tensor, targets: Tensor, log_sums: Tensor, squash: Squash
    ) -> Tensor:
        ctx.save_for_backward(weight, bias, hidden, targets, log_sums)
        ctx.squash = squash
        return log_sums.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, hidden, targets, log_sums = ctx.saved_tensors
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[0] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[1] else None
        for start in range(0, len(weight), ENTRIES_IN_A_PIECE):
            rows = slice(start, start + ENTRIES_IN_A_PIECE)
            piece = (each[rows].to(hidden.dtype) for each in (weight, bias) if each is not None)
            logits = ctx.squash.logits(torch.nn.functional.linear(hidden, *piece))
            slopes = ctx.squash.slopes(logits, log_sums, targets - start).mul_(upstream).to(hidden.dtype)
            if of_weight is not None:
                of_weight[rows] = slopes.T @ hidden
            if of_bias is not None:
                of_bias[rows] = slopes.sum(0)
            del logits, slopes
        return of_weight, of_bias, None, None, None, None


def chunk_loss(model: Any) -> None:
    """From now on a call with `labels=` returns the same loss, and empty logits. Other calls are as they were.

    The model's own `forward` still runs, and adds any loss of its own, such as a router's. Under FSDP2 the head must
    belong to the root, which keeps it gathered until the backward pass ends.
    """
    model.forward = _chunked_forward(model)


def _chunked_forward(model: Any) -> Any:
    ordinary, head, squash = model.forward, model.get_output_embeddings(), Squash.of(model.config)

    @functools.wraps(ordinary)  # Trainer reads the signature
    def forward(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("labels") is None:
            return ordinary(*arguments, **keywords)
        reached_head: list[Tensor] = []

        def skip_head(hidden: Tensor) -> Tensor:
            reached_head.append(hidden)
            return hidden.new_empty(len(hidden), 0, head.out_features)

        def loss(logits: Tensor, labels: Tensor, *_: Any, **given: Any) -> Tensor:
            if (targets := given.get("shift_labels")) is None:
                targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
            count = given.get("num_items_in_batch")
            total = summed_loss(reached_head.pop(), head, targets, squash)
            return total / ((targets != IGNORED).sum() if count is None else count)

        # Both are shadowed on the instance, for this call alone.
        head.forward, model.loss_function = skip_head, loss
        try:
            return ordinary(*arguments, **keywords)
        finally:
            del head.forward, model._loss_function

    return forward


@torch.no_grad()
def check_chunked_loss(model: Any) -> None:
    """Refuses a model, as loaded, whose loss is not the cross-entropy of its head's squashed output."""
    head, problem = model.get_output_embeddings(), f"--chunked-loss cannot compute the loss of {type(model).__name__}"
    if type(head) is not torch.nn.Linear:
        raise InputError(f"{problem}, whose head is not a plain linear layer. {_REMEDY}")
    ids = torch.arange(1, 5, device=head.weight.device)[None]
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    # A cap hardly shows on small logits, so the head's output is replaced by some that are large.
    ramp = torch.linspace(-200, 200, head.out_features).to(head.weight).repeat(*ids.shape, 1)
    with explained(problem, _REMEDY):
        with head.register_forward_hook(lambda *_: ramp.clone()):
            logits = model(**inputs).logits.float()
        is_same = torch.allclose(logits, Squash.of(model.config).logits(ramp), rtol=2 * torch.finfo(ramp.dtype).eps)
        is_same = is_same and torch.allclose(_chunked_forward(model)(**inputs).loss, model(**inputs).loss, rtol=1e-2)
    if not is_same:
        raise InputError(f"{problem}, which changes its logits or its loss in a way of its own. {_REMEDY}")
