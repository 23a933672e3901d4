"""Recomputes activations in the backward pass, in place of holding them."""

from typing import Any


def checkpoint_activations(model: Any) -> None:
    """Not reentrant, since that kind fails when a block method freezes the layers before the active one."""
    # transformers renamed this method during version 5.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
