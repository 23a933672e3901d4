"""From labelled texts to token ids, in memory that does not grow with what --seq-len cuts off."""

from collections.abc import Iterator
from typing import Any

from corpus.tokenization import batched

_BATCH_CHARACTERS = 100_000
_LONG_CHARACTERS_PER_TOKEN = 16
# A text that ends in mid-word can end in other tokens.
_SPARE_TOKENS = 16


def encode(rows: list[tuple[str, ...]], tokenizer: Any, seq_len: int) -> Iterator[dict[str, Any]]:
    """Each row is one text or a pair. A tokenizer's result holds all that it cut off, so none is kept for long."""
    for batch in batched(rows, lambda texts: sum(map(len, texts)), _BATCH_CHARACTERS):
        shortened = (_shortened(texts, tokenizer, seq_len) for texts in batch)
        columns = [list(column) for column in zip(*shortened, strict=True)]
        encoded = tokenizer(*columns, truncation=True, max_length=seq_len, split_special_tokens=True)
        yield from ({key: encoded[key][row] for key in encoded} for row in range(len(batch)))


def _shortened(texts: tuple[str, ...], tokenizer: Any, seq_len: int) -> tuple[str, ...]:
    """A pair that truncates to the same tokens.

    Rust's tokenizers join every piece cut off one text with every piece of the other: 5 GB for two texts of 80 kB.
    """
    if len(texts) == 1 or not tokenizer.is_fast or max(map(len, texts)) <= _LONG_CHARACTERS_PER_TOKEN * seq_len:
        return texts
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
    offsets = [tokenizer(text, verbose=False, **options)["offset_mapping"] for text in texts]
    # The longer text gets the odd token, so it must stay the longer.
    longer = 0 if len(offsets[0]) > len(offsets[1]) else 1
    shortened = list(texts)
    for index, (text, spans) in enumerate(zip(texts, offsets, strict=True)):
        if len(spans) > (kept := seq_len + _SPARE_TOKENS * (1 + (index == longer))):
            is_left = tokenizer.truncation_side == "left"
            shortened[index] = text[spans[-kept][0] :] if is_left else text[: spans[kept - 1][1]]
    return tuple(shortened)
