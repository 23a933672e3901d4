"""Batches as a pure function of (seed, step), so that a resumed run and every compared run see the same ones."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch

from .token_cache import Corpus


def training_batch(
    corpus: Corpus, seed: int, step: int, size: int, length: int, rank: int = 0, ranks: int = 1
) -> torch.Tensor:
    """One rank's share of the batch of `step` (counted from 0), as (sequences, length + 1) token ids.

    The corpus is cut into windows that share only their end tokens. Each pass visits every window once.
    """
    count = (corpus.counts["train"] - 1) // length
    places = (divmod(position, count) for position in range(step * size + rank, (step + 1) * size, ranks))
    windows = [shuffled_index(index, count, key=f"{seed}/{epoch}") for epoch, index in places]
    return _gather(corpus.tokens("train"), windows, length)


def validation_batches(corpus: Corpus, limit: int, size: int, length: int) -> Iterator[torch.Tensor]:
    """About `limit` tokens, in windows spread evenly over the validation text."""
    length = min(length, corpus.counts["validation"] - 1)
    count = (corpus.counts["validation"] - 1) // length
    taken = min(count, max(1, limit // length))
    for start in range(0, taken, size):
        windows = [index * count // taken for index in range(start, min(start + size, taken))]
        yield _gather(corpus.tokens("validation"), windows, length)


def shuffled_index(index: int, count: int, key: str) -> int:
    """Where a shuffle of range(count) sends `index`, by a Feistel network with cycle walking, which needs no table."""
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            left, right = right, left ^ (stable_hash(f"{key}/{turn}/{right}") & mask)
        if (index := left << half | right) < count:
            return index


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _gather(tokens: np.ndarray, windows: list[int], length: int) -> torch.Tensor:
    positions = np.array(windows, dtype=np.int64)[:, None] * length + np.arange(length + 1)
    return torch.from_numpy(np.asarray(tokens[positions], dtype=np.int64))
