"""`chunk_loss`: runs a model's own `forward` with its logits deferred, so that its loss is computed in pieces."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from frugal_opt import sharding
from frugal_opt.interop.deferred_logits import DeferredLogits, Deferring, warn_whole

IGNORED = -100  # transformers' label for a token with no loss


def chunk_loss(model: Any) -> None:
    """Makes a causal language model of transformers compute its loss in pieces, so the whole logits never exist.

    From now on a call with `labels=` returns the same loss and gradients, and empty logits. Under `torch.no_grad`, as
    in evaluation, it returns the logits too. `skip_logits=True` or `False` in the call overrides either. A call that
    does more with the logits than scale them, cap them and take their cross-entropy gets the ordinary loss, and warns.

    Call this before wrapping the model. Under FSDP2 the head must stay gathered after its forward pass, as it does in
    the root.

    Args:
        model: The model, which is changed in place.

    Raises:
        ValueError, for another kind of model, or one whose head is no plain linear layer.
    """
    if obstacle := obstacle_to_chunking(model):
        raise ValueError(f"The loss of {type(model).__name__} cannot be computed in pieces: {obstacle}.")
    if hasattr(model, "_is_chunked"):
        return
    name = "_old_forward" if hasattr(model, "_hf_hook") else "forward"  # within the hook of a `device_map`
    if (wrapped := vars(model).get(name)) is not None:  # it hides the class's
        setattr(model, name, functools.update_wrapper(functools.partial(call_chunked, model, wrapped), wrapped))
    else:
        model.__class__ = _chunked_class(model.__class__)
    model._is_chunked = True


def obstacle_to_chunking(model: Any) -> str | None:
    """What can be seen without running the model."""
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        return "it is no causal language model of transformers"
    if getattr(type(model.get_output_embeddings()), "forward", None) is not nn.Linear.forward:
        return "its head is not a plain linear layer. It may have an adapter, or be in PEFT's modules_to_save"
    return None


@functools.cache
def _chunked_class(unchunked: Any) -> Any:
    """A method follows the model into copies and DataParallel's replicas. transformers goes by the class's names."""

    @functools.wraps(unchunked.forward)  # Trainer reads the signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return call_chunked(self, functools.partial(unchunked.forward, self), *arguments, **keywords)

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank_chunked, (unchunked,), self.__getstate__()

    names = {name: getattr(unchunked, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(unchunked.__name__, (unchunked,), names | {"forward": forward, "__reduce_ex__": reduce})


def _blank_chunked(unchunked: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_chunked_class(unchunked))


def call_chunked(model: Any, ordinary: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    head, skips_logits = model.get_output_embeddings(), keywords.pop("skip_logits", torch.is_grad_enabled())
    if keywords.get("labels") is None:
        return ordinary(*arguments, **keywords)
    if _has_users_hooks(head):
        warn_whole("the head has a hook")
        return ordinary(*arguments, **keywords)
    if keywords.get("shift_labels") is not None:  # often a slice, of which transformers' loss cannot take a view
        keywords["shift_labels"] = keywords["shift_labels"].contiguous()

    earlier = {name: value for name, value in vars(head).items() if name == "forward"}
    head.forward = functools.partial(_call_deferring, head, head.forward)
    try:
        output = ordinary(*arguments, **keywords)
    finally:
        del head.forward
        vars(head).update(earlier)
    return _returned(output, not skips_logits)


def _has_users_hooks(head: nn.Module) -> bool:
    """They may keep the logits, or want their gradient. FSDP2's do neither."""
    hooks = (*head._forward_hooks.values(), *head._backward_hooks.values(), *head._backward_pre_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp") for hook in hooks)


@torch._disable_dynamo
def _call_deferring(head: Any, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if sharding.is_sharded(head.weight):
        warn_whole("tensor parallelism splits the head")
        return forward(*arguments, **keywords)
    with Deferring(head):
        return forward(*arguments, **keywords)


@torch._disable_dynamo
def _returned(output: Any, keeps_logits: bool) -> Any:
    if isinstance(output, DeferredLogits):
        return output.returned(keeps_logits)
    if isinstance(output, dict):
        for name, value in list(output.items()):
            output[name] = _returned(value, keeps_logits)
    return tuple(_returned(each, keeps_logits) for each in output) if type(output) is tuple else output
