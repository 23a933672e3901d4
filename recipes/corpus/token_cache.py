"""Text is tokenized once into flat files of token ids, which runs then memory-map."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from common import storage
from common.errors import InputError
from common.storage import hash_file

from .passages import Passage
from .sources import Source
from .tokenization import (
    adds_space,
    batch_encoder,
    batched,
    load_tokenizer,
    separator_id,
    tokenizer_identity,
    tokenizer_settings,
    train_bpe,
    vocabulary_size,
)

FORMAT_VERSION = 1  # part of every cache key. Raise it when the same files would give other tokens.
SPLITS = ("train", "validation")
_BATCH_CHARACTERS = 500_000


@dataclass(frozen=True)
class Corpus:
    """One entry of the cache: train.bin, validation.bin, tokenizer/ and corpus.json."""

    folder: Path
    dtype: str
    counts: dict[str, int]
    digest: str  # of the tokens themselves
    separator: int | None

    @classmethod
    def load(cls, folder: Path) -> "Corpus":
        try:
            fields = storage.read_json(folder / "corpus.json", FORMAT_VERSION)
            corpus = cls(folder, fields["dtype"], fields["counts"], fields["digest"], fields["separator"])
            for split, count in corpus.counts.items():
                if (folder / f"{split}.bin").stat().st_size != count * np.dtype(corpus.dtype).itemsize:
                    raise InputError(f"{split}.bin does not hold {count} tokens")
            if not (folder / "tokenizer" / "tokenizer_config.json").is_file():
                raise InputError("its tokenizer is missing")
        except (InputError, OSError, KeyError) as error:
            raise InputError(f"The token cache {folder} is damaged ({error}). Delete it to have it rebuilt.") from error
        return corpus

    def tokens(self, split: str) -> np.ndarray:
        """A fresh mapping each time. One that stayed open would add every page read to the process's memory."""
        return np.memmap(self.folder / f"{split}.bin", dtype=self.dtype, mode="r")


def tokenize_once(source: Source, tokenizer: Any, vocabulary: int, limits: dict[str, int], cache: Path) -> Corpus:
    """The tokens of `source`, from the cache if they are there.

    With no `tokenizer`, a BPE of `vocabulary` entries is trained. `limits` caps each split of a streamed source.
    """
    limits = limits if source.streamed else {}
    tokens = {"bpe": vocabulary} if tokenizer is None else tokenizer_identity(tokenizer)
    identity = [FORMAT_VERSION, source.identity(), limits, tokens]

    def entry(identity: list[Any]) -> Corpus:
        folder = cache / hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]
        if not folder.exists():
            storage.check_writable(cache, "--cache-dir")
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():  # another process may have built it while this one waited
                    with storage.atomic(folder) as partial:
                        _build(partial, source, tokenizer or train_bpe(source, vocabulary), limits)
        return Corpus.load(folder)

    corpus = entry(identity)
    if tokenizer is None:
        return corpus
    # A base model and its chat model often differ in nothing else.
    kept, own = load_tokenizer(str(corpus.folder / "tokenizer"), "The token cache"), tokenizer_settings(tokenizer)
    return corpus if tokenizer_settings(kept) == own else entry([*identity, own])


def _build(folder: Path, source: Source, tokenizer: Any, limits: dict[str, int]) -> None:
    folder.mkdir()
    (folder / storage.OUTPUT_MARKER).touch()
    tokenizer.save_pretrained(folder / "tokenizer")
    dtype = "<u2" if vocabulary_size(tokenizer) <= 1 << 16 else "<u4"
    counts = dict.fromkeys(SPLITS, 0)
    for split in SPLITS:
        limit = limits.get(split)
        bar = tqdm(desc=f"Tokenizing {split}", total=limit, unit=" tokens", unit_scale=True, leave=False, disable=None)
        with (folder / f"{split}.bin").open("wb") as file, bar:
            for ids in _encode(source.passages(split), tokenizer):
                ids = ids if limit is None else ids[: limit - counts[split]]
                file.write(np.array(ids, dtype=dtype).tobytes())
                counts[split] += len(ids)
                bar.update(len(ids))
                if counts[split] == limit:
                    break
    digest = hashlib.sha256("".join(hash_file(folder / f"{split}.bin") for split in SPLITS).encode()).hexdigest()
    fields = {"dtype": dtype, "counts": counts, "digest": digest, "separator": separator_id(tokenizer)}
    storage.write_json(folder / "corpus.json", {"source": source.name, **fields}, FORMAT_VERSION)


def _encode(passages: Iterable[Passage], tokenizer: Any) -> Iterator[list[int]]:
    """Within a document, a line end before each passage takes a space that the tokenizer adds, and is dropped."""
    encode, end = batch_encoder(tokenizer), [] if (separator := separator_id(tokenizer)) is None else [separator]
    lead, last = "\n" * adds_space(tokenizer), Passage("", ends_document=True)
    (lead_ids,) = encode([lead])
    for batch in batched(passages, lambda passage: len(passage.text), _BATCH_CHARACTERS):
        pairs, last = [*pairwise([last, *batch])], batch[-1]
        texts = [passage.text if before.ends_document else lead + passage.text for before, passage in pairs]
        tokens: list[int] = []
        for (before, passage), ids in zip(pairs, encode(texts), strict=True):
            if not before.ends_document:  # a token may have joined the line end with what follows
                ids = ids[len(lead_ids) :] if ids[: len(lead_ids)] == lead_ids else encode([passage.text])[0]
            tokens += ids + end * passage.ends_document
        yield tokens
