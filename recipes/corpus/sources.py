"""What --data names, as two streams of passages: training and validation."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from common.errors import InputError, explained
from common.storage import hash_file

from .discovery import Files, find_files, list_names, standard_library_files
from .passages import Passage, read_passages, record_passages
from .records import kind_of, read_records

HOLD_OUT_EVERY = 20
HOLD_OUT_LIMIT = 50_000_000  # past this many held-out characters, the rest of a large corpus is all training text
_HELD_OUT = f"one passage in {HOLD_OUT_EVERY}, held out"


@dataclass(frozen=True)
class Source:
    name: str
    description: str
    read: Callable[[str], Iterator[Passage]]
    identity: Callable[[], Any]  # plain data that changes when the text does
    has_validation: bool
    streamed: bool = False  # it may then be far too large to read to its end, so a run takes only what it needs

    def passages(self, split: str) -> Iterator[Passage]:
        """The passages of "train" or "validation"."""
        if self.has_validation:
            yield from self.read(split)
            return
        held = 0
        for index, passage in enumerate(self.read("train")):
            # Starting at the second passage gives both splits something in the smallest corpus.
            is_held_out = index % HOLD_OUT_EVERY == 1 and held < HOLD_OUT_LIMIT
            held += len(passage.text) * is_held_out
            if is_held_out == (split == "validation"):
                yield passage
            if split == "validation" and held >= HOLD_OUT_LIMIT:
                return


def open_source(data: str | None, config: str | None, field: str, keeps_blank_lines: bool = True) -> Source:
    """Find the text and check its beginning. Raises InputError if it cannot be used."""
    if data is not None and not (data and (path := Path(data)).exists()):
        name = "allenai/c4" if data.lower() == "c4" else data.removeprefix("hf:")
        # A mistyped local path is not sent to the hub.
        if name != data or (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not (path.parent.exists() or kind_of(path))):
            return _from_hub(name, config or ("en" if name == "allenai/c4" else None), field)
        hub = "" if kind_of(Path(data)) else " For a hub data set write c4, OWNER/NAME or hf:NAME."
        raise InputError(f"--data {data}: no such file or folder. Check the path.{hub}")
    if config is not None:
        raise InputError("--data-config chooses a part of a hub data set, and --data does not name one.")
    if data is None:
        return _from_files("Python's standard library", standard_library_files(), field, keeps_blank_lines=False)
    return _from_files(data, find_files(Path(data)), field, keeps_blank_lines)


def _from_files(name: str, files: Files, field: str, keeps_blank_lines: bool) -> Source:
    splits, description = {"train": files.train, "validation": files.validation}, files.describe(_HELD_OUT)
    for paths in filter(None, splits.values()):
        # The first passage of every file, so that a wrong field or format shows before any long work.
        if not sum(any(each.text.strip() for each in read_passages(path, field)) for path in paths):
            raise InputError(f"Too little text in {name}: found none in {list_names(paths)}.")
    for path in [path for path in files.train if kind_of(path) not in ("text", None)][:1]:
        _, record = next(read_records(path, lambda names: field in names), ("", {}))
        if others := [repr(other) for other in record if other != field]:
            description += f"; fields passed over: {', '.join(others[:20])}"

    def read(split: str) -> Iterator[Passage]:
        return (passage for path in splits[split] for passage in read_passages(path, field, keeps_blank_lines))

    def identity() -> Any:
        content = {split: [(kind_of(path), hash_file(path)) for path in paths] for split, paths in splits.items()}
        has_lines = keeps_blank_lines and "text" in map(kind_of, files.train + files.validation)
        return {"field": field, **content} | ({"blank lines": True} if has_lines else {})

    return Source(name, f"{name}: {description}", read, identity, bool(files.validation))


def _from_hub(name: str, config: str | None, field: str) -> Source:
    import datasets

    with explained(f"--data {name} is not a local file or folder, and loading it as a hub data set failed"):
        splits = datasets.load_dataset(name, config, streaming=True)
    if "train" not in splits:
        raise InputError(f"The data set {name} has no split 'train'. Its splits: {', '.join(splits)}.")
    other = next((split for split in ("validation", "valid", "val", "dev", "test") if split in splits), "")

    def read(split: str) -> Iterator[Passage]:
        with explained(f"Streaming {name} failed"):
            for number, record in enumerate(splits[split if split == "train" else other], start=1):
                yield from record_passages(record, field, f"{name}, {split} record {number}")

    if not (start := list(islice(read("train"), 100))):  # hashing all of it would mean downloading all of it
        raise InputError(f"Too little text in {name}: its split 'train' has no text.")
    identity = {"name": name, "config": config, "field": field, "start": start}
    part, validation = f" ({config})" if config else "", f"its split {other!r}" if other else _HELD_OUT
    return Source(name, f"{name}{part}: streamed, validation on {validation}", read, identity.copy, bool(other), True)
