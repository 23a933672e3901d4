"""What --data names, as two streams of passages: training and validation."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from common.errors import InputError, explained
from common.storage import hash_file

from .discovery import Files, find_files, list_names, standard_library_files
from .passages import Passage, read_passages, record_passages
from .records import kind_of, read_records

HUB_PREFIX = "hf:"
HOLD_OUT_EVERY = 20
_HELD_OUT = f"one passage in {HOLD_OUT_EVERY}, held out"
# Past this many held-out characters, the rest of a large corpus is all training text.
HOLD_OUT_LIMIT = 50_000_000


class Source(ABC):
    name: str
    has_validation: bool
    # A streamed source may be far too large to read to its end, so a run takes only the tokens it needs.
    streamed: bool

    @abstractmethod
    def _read(self, split: str) -> Iterator[Passage]: ...

    @abstractmethod
    def identity(self) -> Any:
        """Plain data that changes when the text does."""

    @abstractmethod
    def describe(self) -> str: ...

    def passages(self, split: str) -> Iterator[Passage]:
        """The passages of "train" or "validation". With no validation text, one training passage in 20 is held out."""
        if self.has_validation:
            yield from self._read(split)
            return
        held = 0
        for index, passage in enumerate(self._read("train")):
            # Starting at the second passage gives both splits something in the smallest corpus.
            is_held_out = index % HOLD_OUT_EVERY == 1 and held < HOLD_OUT_LIMIT
            held += len(passage.text) * is_held_out
            if is_held_out == (split == "validation"):
                yield passage
            if split == "validation" and held >= HOLD_OUT_LIMIT:
                return


class FileSource(Source):
    streamed = False

    def __init__(self, name: str, files: Files, field: str, keeps_blank_lines: bool) -> None:
        self.name, self.files, self.field, self._keeps_blank_lines = name, files, field, keeps_blank_lines
        self.has_validation = bool(files.validation)
        self._splits = {"train": files.train, "validation": files.validation}
        for paths in self._splits.values():
            # The first passage of every file, so that a wrong field or format shows before any long work.
            firsts = [any(each.text.strip() for each in read_passages(path, field)) for path in paths]
            if paths and not any(firsts):
                raise InputError(f"Too little text in {name}: found none in {list_names(paths)}.")

    def _read(self, split: str) -> Iterator[Passage]:
        for path in self._splits[split]:
            yield from read_passages(path, self.field, self._keeps_blank_lines)

    def identity(self) -> Any:
        files = {split: [(kind_of(path), hash_file(path)) for path in paths] for split, paths in self._splits.items()}
        has_lines = self._keeps_blank_lines and "text" in map(kind_of, self.files.train + self.files.validation)
        return {"field": self.field, **files} | ({"blank lines": True} if has_lines else {})

    def describe(self) -> str:
        description = f"{self.name}: {self.files.describe(_HELD_OUT)}"
        for path in [path for path in self.files.train if kind_of(path) not in ("text", None)][:1]:
            _, record = next(read_records(path, lambda names: self.field in names), ("", {}))
            if others := [repr(name) for name in record if name != self.field]:
                description += f"; fields passed over: {', '.join(others[:20])}"
        return description


class HubSource(Source):
    streamed = True

    def __init__(self, name: str, config: str | None, field: str) -> None:
        import datasets

        self.name, self.field = name, field
        self.config = config or ("en" if name == "allenai/c4" else None)
        with explained(f"--data {name} is not a local file or folder, and loading it as a hub data set failed"):
            splits = datasets.load_dataset(name, self.config, streaming=True)
        if "train" not in splits:
            raise InputError(f"The data set {name} has no split 'train'. Its splits: {', '.join(splits)}.")
        self._validation = next(
            (split for split in ("validation", "valid", "val", "dev", "test") if split in splits), ""
        )
        self.has_validation = bool(self._validation)
        self._splits = {"train": splits["train"], "validation": splits.get(self._validation)}
        self._start = list(islice(self._read("train"), 100))
        if not self._start:
            raise InputError(f"Too little text in {name}: its split 'train' has no text.")

    def _read(self, split: str) -> Iterator[Passage]:
        with explained(f"Streaming {self.name} failed"):
            for number, record in enumerate(self._splits[split], start=1):
                yield from record_passages(record, self.field, f"{self.name}, {split} record {number}")

    def identity(self) -> Any:
        # Hashing all of it would mean downloading all of it.
        return {"name": self.name, "config": self.config, "field": self.field, "start": self._start}

    def describe(self) -> str:
        name = f"{self.name} ({self.config})" if self.config else self.name
        return f"{name}: streamed, validation on {f'its split {self._validation!r}' if self._validation else _HELD_OUT}"


def open_source(data: str | None, config: str | None, field: str, keeps_blank_lines: bool = True) -> Source:
    """Find the text and check its beginning. Raises InputError if it cannot be used."""
    hub_name = None if data is None else _hub_name(data)
    if hub_name:
        return HubSource(hub_name, config, field)
    if config is not None:
        raise InputError("--data-config chooses a part of a hub data set, and --data does not name one.")
    if data is None:
        return FileSource("Python's standard library", standard_library_files(), field, keeps_blank_lines=False)
    if not data or not Path(data).exists():
        hub = "" if kind_of(Path(data)) else " For a hub data set write c4, OWNER/NAME or hf:NAME."
        raise InputError(f"--data {data}: no such file or folder. Check the path.{hub}")
    return FileSource(data, find_files(Path(data)), field, keeps_blank_lines)


def _hub_name(data: str) -> str | None:
    path = Path(data)
    if path.exists():
        return None
    if data.startswith(HUB_PREFIX):
        return data.removeprefix(HUB_PREFIX)
    if data.lower() == "c4":
        return "allenai/c4"
    # A mistyped local path is not sent to the hub.
    looks_local = path.parent.exists() or kind_of(path) is not None
    return data if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not looks_local else None
