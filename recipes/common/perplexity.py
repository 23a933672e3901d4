"""The score of a language model."""

import math


def perplexity(loss: float | None) -> float | None:
    """None for a loss that is missing, not finite or too large."""
    return math.exp(loss) if loss is not None and loss < 700 else None
