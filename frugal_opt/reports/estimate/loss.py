"""The bytes that a language model's loss holds, whole or as `chunk_loss` computes it."""

from typing import NamedTuple

from frugal_opt.interop.loss_pieces import ENTRIES_IN_A_PIECE, TOKENS_IN_A_PIECE
from frugal_opt.reports.estimate.skeleton import TokenBytes
from frugal_opt.reports.estimate.workload import Workload


class LossBytes(NamedTuple):
    forward: float  # at the end of the forward pass
    backward: float  # at the start of the backward pass
    until_the_end: float = 0  # what waits for the head's gradient, where that comes last
    at_the_end: float = 0  # and what making that gradient holds on top


def loss_bytes(token: TokenBytes, workload: Workload) -> LossBytes:
    value, tokens, vocabulary = workload.activation_dtype.itemsize, workload.tokens, token.vocabulary
    narrow = value if value < 4 else 0  # logits in 16 bits are there beside their float32 copy
    if not workload.chunked_loss:
        # The backward pass holds two float32 gradients the size of the logits.
        return LossBytes(tokens * (token.logits + (4 + narrow) * vocabulary), tokens * (token.logits + 8 * vocabulary))

    is_capped = token.logits > 4 * vocabulary
    hidden, entries = tokens * value * token.width, min(ENTRIES_IN_A_PIECE, vocabulary)
    return LossBytes(
        # The hidden states, their gradient, and a piece of float32 logits with one temporary.
        forward=2 * hidden + 8 * min(tokens, TOKENS_IN_A_PIECE) * vocabulary,
        backward=3 * hidden + 4 * tokens * token.width,
        until_the_end=hidden,
        at_the_end=entries * (tokens * (8 if is_capped else 4 + narrow) + value * token.width),
    )
