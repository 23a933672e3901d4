"""What defines a run, and the file that keeps the finished ones."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from common.errors import explained
from common.storage import check_version

FORMAT_VERSION = 1
Record = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """All that compared runs share, but for the seed."""

    corpus: str = "novels"
    width: int = 128
    mlp: int = 344
    heads: int = 4
    layers: int = 3
    vocabulary: int = 1024
    steps: int = 600
    batch_size: int = 32
    seq_len: int = 64
    warmup_ratio: float = 0.1
    final_lr_ratio: float = 0.1
    clip: float = 1.0
    mixed_precision: str = "bfloat16"
    eval_tokens: int = 65_536


@dataclass(frozen=True)
class Run:
    setting: Setting
    optimizer: str
    lr: float
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    validations: int = 1  # spread evenly, with the last at the end

    def with_options(self, **options: Any) -> "Run":
        return replace(self, options=self.options | options)


def key_of(run: Any) -> str:
    """The same for a run and for its stored form."""
    return json.dumps(run if isinstance(run, dict) else asdict(run), sort_keys=True)


class Results:
    """A JSON Lines file with one finished run a line. It only ever grows, so a kill loses at most the runs in hand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = path.read_bytes() if path.exists() else b""
        self._whole_bytes = content.rfind(b"\n") + 1  # a last line with no end was cut short by a kill
        lines = enumerate(content[: self._whole_bytes].splitlines(), 1)
        self.records = dict(_parse(line, f"{path}, line {number}") for number, line in lines if line.strip())

    def __getitem__(self, run: Any) -> Record:
        return self.records[key_of(run)]

    def perplexity(self, run: Any) -> float:
        """Infinite for a run that diverged."""
        return self[run]["perplexity"] or math.inf

    def add(self, run: Any, outcome: Record) -> None:
        record = {"format_version": FORMAT_VERSION, "run": asdict(run), **outcome}
        for other in self.records.values():
            if _text_of(other) == _text_of(record) and other.get("tokens_digest") != record.get("tokens_digest"):
                raise ValueError(f"The runs in {self.path} were made on another text. Choose a new --results folder.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self._whole_bytes)
            file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
            self._whole_bytes = os.fstat(file.fileno()).st_size
        self.records[key_of(run)] = json.loads(json.dumps(record))


def _text_of(record: Record) -> tuple[Any, Any]:
    setting = record["run"].get("setting", {})
    return setting.get("corpus"), setting.get("vocabulary")


def _parse(line: bytes, place: str) -> tuple[str, Record]:
    with explained(f"{place} is not the record of a run", "Mend or delete that line."):
        record = json.loads(line)
        key = key_of(record["run"])
    check_version(record, FORMAT_VERSION, place)
    return key, record
