"""A language model's head and cross-entropy, computed in pieces so that the whole logits never exist.

The forward pass takes a few tokens at a time, and gets the loss and the hidden states' gradient. The head's gradient
is made a few vocabulary entries at a time, at the very end of the backward pass, when the activations are gone. No sum
is split between pieces, so 16-bit gradients are as exact as the ordinary ones.

torch's `linear_cross_entropy` (2.13) does not serve. It holds the head's gradient beside all the activations, adds up
that gradient and the loss in 16 bits, copies a 16-bit head to float32 on a CPU, and has no soft cap.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from frugal_opt import sharding

IGNORED = -100
TOKENS_IN_A_PIECE = 256
ENTRIES_IN_A_PIECE = 2048

_REFUSAL = "The loss of {name} cannot be computed in pieces: {obstacle}."
_RESHARDED = (
    "chunk_loss reads the head after its forward pass, and FSDP2 has sharded it again by then. Leave the head to the "
    "root module, or give its fully_shard reshard_after_forward=False."
)


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: logits = cap * tanh(scale * output / cap)."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Squash":
        """Cohere and Falcon-H1 multiply, Granite divides and Gemma 2 caps. `_mismatch` catches any other."""
        fields = vars(config.get_text_config())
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
    # FSDP2 gives another class to a head that it shards on its own, and frees its weight early in the pass.
    if zero.grad_fn and type(head) is torch.nn.Linear:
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
    """Makes a causal language model of transformers compute its loss in pieces, so the whole logits never exist.

    From now on a call with `labels=` returns the same loss and gradients, and empty logits. Other calls are as they
    were. The model's own `forward` still runs, and adds any loss of its own, such as a router's. Call this before
    wrapping the model. Under FSDP2 the head must stay gathered after its forward pass, as it does in the root.

    Args:
        model: The model, which is changed in place.

    Raises:
        ValueError, for a model whose loss it would get wrong. To find out, it tries both losses on four tokens.
    """
    if hasattr(model, "_unchunked_forward"):
        return
    if obstacle := obstacle_to_chunking(model) or _mismatch(model):
        raise ValueError(_REFUSAL.format(name=type(model).__name__, obstacle=obstacle))

    @functools.wraps(type(model).forward)  # Trainer reads the signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return _call_chunked(self, self._unchunked_forward, *arguments, **keywords)

    # Both are bound methods, so that a deep copy of the model runs on its own weights.
    model._unchunked_forward, model.forward = model.forward, types.MethodType(forward, model)


def obstacle_to_chunking(model: Any) -> str | None:
    """What can be seen without running the model."""
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        return "it is no causal language model of transformers"
    return _own_head_or_loss(model)


def _own_head_or_loss(model: Any) -> str | None:
    """The pieces would pass over either."""
    if getattr(type(model.get_output_embeddings()), "forward", None) is not torch.nn.Linear.forward:
        return "its head is not a plain linear layer. It may have an adapter, or be in PEFT's modules_to_save"
    return "it was given a loss_function of its own" if "_loss_function" in vars(model) else None


def _call_chunked(model: Any, ordinary: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("labels") is None:
        return ordinary(*arguments, **keywords)
    if obstacle := _own_head_or_loss(model):  # which has come since `chunk_loss`
        raise ValueError(f"{_REFUSAL.format(name=type(model).__name__, obstacle=obstacle)} Do without chunk_loss.")
    head, squash = model.get_output_embeddings(), Squash.of(model.config)
    reached_head: list[Tensor] = []

    def skip_head(hidden: Tensor) -> Tensor:
        reached_head.append(hidden)
        return hidden.new_empty(len(hidden), 0, head.out_features)

    def loss(logits: Tensor, labels: Tensor, *_: Any, **given: Any) -> Tensor:
        if (targets := given.get("shift_labels")) is None:
            targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
        if sharding.is_sharded(head.weight):
            raise RuntimeError(_RESHARDED)
        count = given.get("num_items_in_batch")
        total = summed_loss(reached_head.pop(), head, targets, squash)
        return total / ((targets != IGNORED).sum() if count is None else count)

    # Both are shadowed on the instance, for this call alone. accelerate's `device_map` keeps a forward there too.
    earlier = {name: value for name, value in vars(head).items() if name == "forward"}
    head.forward, model.loss_function = skip_head, loss
    try:
        return ordinary(*arguments, **keywords)
    finally:
        del head.forward, model._loss_function
        vars(head).update(earlier)


@torch.no_grad()
def _mismatch(model: Any) -> str | None:
    """Whether its loss is anything but the cross-entropy of its head's squashed output."""
    head, modes = model.get_output_embeddings(), {part: part.training for part in model.modules()}
    if head.weight.is_meta:
        return None
    ids = torch.arange(1, 5, device=head.weight.device)[None] % head.out_features
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    # A cap hardly shows on small logits, so the head's output is replaced by some that are large.
    ramp = torch.linspace(-200, 200, head.out_features).to(head.weight).repeat(*ids.shape, 1)
    try:
        model.eval()  # dropout would make the two differ, and use up the user's random numbers
        with head.register_forward_hook(lambda *_: ramp.clone()):
            logits = model(**inputs).logits.float()
        is_same = torch.allclose(logits, Squash.of(model.config).logits(ramp), rtol=2 * torch.finfo(ramp.dtype).eps)
        chunked = _call_chunked(model, model.forward, **inputs).loss
        is_same = is_same and torch.allclose(chunked, model(**inputs).loss, rtol=1e-2)
    except Exception as error:  # a model that computes its own loss trips over the empty logits in its own way
        return f"trying it raised {type(error).__name__} ({str(error).rstrip('.')})"
    finally:
        for part, is_training in modes.items():
            part.training = is_training
    return None if is_same else "it changes its logits or its loss in a way of its own"
