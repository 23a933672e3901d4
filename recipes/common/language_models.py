"""What both recipes do with a language model."""

import math
from typing import Any


def checkpoint_activations(model: Any) -> None:
    """Not reentrant, since that kind fails when a block method freezes the layers before the active one."""
    # transformers renamed this method during version 5.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def perplexity(loss: float | None) -> float | None:
    """None for a loss that is missing, not finite or too large."""
    return math.exp(loss) if loss is not None and loss < 700 else None
