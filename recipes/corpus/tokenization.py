"""Tokenizers: a byte-level BPE trained on the corpus, or one from Hugging Face."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tokenizers
import transformers

from common.errors import InputError, explained

from .sources import Source

Item = TypeVar("Item")

END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 257  # every byte, and END_OF_TEXT
# A BPE learns from a sample of the corpus, which bounds the trainer's memory.
SAMPLE_CHARACTERS_PER_ENTRY = 2_000
SMALLEST_SAMPLE = 4_000_000


def load_tokenizer(name: str, flag: str = "--tokenizer") -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).exists():  # no hub name begins so
        raise InputError(f"{flag} {name}: no such folder. Check the path.")
    with explained(f"{flag} {name} is not a folder or hub model with a tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # For a folder with a config and no tokenizer files, transformers makes up one that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{flag} {name} has no vocabulary. Name a folder or hub model with tokenizer files.")
    return tokenizer


def vocabulary_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def separator_id(tokenizer: Any) -> int | None:
    """The token that ends a document."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def tokenizer_identity(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = backend.to_str() if backend else [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())]
    identity = {"content": content, "separator": separator_id(tokenizer)}
    return identity | {"adds space": True} if adds_space(tokenizer) else identity


def tokenizer_settings(tokenizer: Any) -> Any:
    """What changes no token of a text, and yet is saved with a model."""
    return [tokenizer.chat_template, tokenizer.special_tokens_map]


def adds_space(tokenizer: Any) -> bool:
    """Before every text, as those of Llama 2 and Mistral do."""
    return len(batch_encoder(tokenizer)(["\n"])[0]) > 1


def train_bpe(source: Source, vocabulary: int) -> Any:
    budget = max(SMALLEST_SAMPLE, SAMPLE_CHARACTERS_PER_ENTRY * vocabulary)
    texts = (passage.text for passage in source.passages("train"))
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    given: Any = {"special_tokens": [END_OF_TEXT], "initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=vocabulary, show_progress=False, **given)
    bpe.train_from_iterator(sample_text(texts, budget, read_all=not source.streamed), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END_OF_TEXT)


def sample_text(texts: Iterable[str], budget: int, read_all: bool) -> list[str]:
    """About `budget` characters at most: evenly spread over all of `texts`, or else its beginning."""
    sample, size, stride = list[str](), 0, 1
    for index, text in enumerate(texts):
        if index % stride:
            continue
        sample.append(text)
        size += len(text)
        if size > budget:
            if not read_all:
                break
            sample, stride = sample[::2], stride * 2
            size = sum(map(len, sample))
    return sample


def batch_encoder(tokenizer: Any) -> Callable[[list[str]], list[list[int]]]:
    """Texts to ids, with nothing added or cut. Text that spells a special token stays text."""
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return lambda texts: tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    # A private copy of the Rust tokenizer, which can skip the offsets that transformers asks for.
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return lambda texts: [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def batched(items: Iterable[Item], characters: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Batches of about `limit` characters, which bounds a tokenizer's memory."""
    batch, size = list[Item](), 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if size >= limit or len(batch) >= 4096:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
