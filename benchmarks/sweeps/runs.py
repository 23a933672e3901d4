"""What defines a run, and the file that keeps the finished ones."""

import copy
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

import frugal_opt
from common.errors import explained
from common.storage import check_version

FORMAT_VERSION = 2
Job = dict[str, Any]  # model, data and schedule. Its "kind" says which function of training.py takes it
Record = dict[str, Any]
Found = TypeVar("Found")


@dataclass(frozen=True)
class Run:
    job: Job
    optimizer: str
    lr: float
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def key(self, version: str) -> str:
        """The Lean rules and the recipe's cutting of text change between versions. The papers' rules do not."""
        may_change = self.optimizer.startswith("Lean") or self.job.get("task") == "causal-lm"
        return json.dumps([asdict(self), may_change and version], sort_keys=True)


class Missing(Exception):
    """A study needs these runs before it can go on. It is then called again from its start."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = list({run.key(""): run for run in runs}.values())


def each(function: Callable[..., Found], items: Iterable[Any]) -> list[Found]:
    """Like `map`, but asks for all that the calls miss at once, so that those runs can share the cores."""
    found, missing = [], []
    for item in items:
        try:
            found.append(function(item))
        except Missing as error:
            missing += error.runs
    if missing:
        raise Missing(missing)
    return found


class Results:
    """A JSON Lines file with one finished run a line. It only ever grows, so a kill loses at most the runs in hand."""

    def __init__(self, path: Path) -> None:
        self.path, self.version = path, frugal_opt.__version__
        self._records: dict[str, Record] = {}
        content = path.read_bytes() if path.exists() else b""
        self._whole_bytes = content.rfind(b"\n") + 1  # a last line with no end was cut short by a kill
        for number, line in enumerate(content[: self._whole_bytes].splitlines(), 1):
            if line.strip():
                with explained(f"{path}, line {number} is not the record of a run", "Mend or delete that line."):
                    check_version(record := json.loads(line), FORMAT_VERSION, path)
                    self._records[Run(**record["run"]).key(record["version"])] = record

    def __getitem__(self, run: Run) -> Record:
        if (key := run.key(self.version)) not in self._records:
            raise Missing([run])
        return self._records[key]

    def loss(self, run: Run) -> float:
        """The score, turned so that lower is better. Infinite for a run that diverged."""
        score = self[run]["score"]
        return math.inf if score is None else -score if run.job.get("corpus") == "cola" else score

    def newest(self, study: Callable[["Results"], Found]) -> Found:
        """What the study finds in the runs of the newest version that has all that it needs."""
        older = copy.copy(self)
        for version in sorted({record["version"] for record in self._records.values()}, key=Version, reverse=True):
            older.version = version
            try:
                return study(older)
            except Missing:
                continue
        raise ValueError(f"No version has all the runs of every study in {self.path}. Run the sweep first.")

    def add(self, run: Run, outcome: Record) -> None:
        record = {"format_version": FORMAT_VERSION, "version": self.version, "run": asdict(run), **outcome}
        for other in self._records.values():
            if _text_of(other) == _text_of(record) and other.get("tokens_digest") != record.get("tokens_digest"):
                raise ValueError(f"The runs in {self.path} were made on another text. Choose a new --results file.")
        with self.path.open("ab") as file:
            file.truncate(self._whole_bytes)
            self._whole_bytes += file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
        self._records[run.key(self.version)] = record


def _text_of(record: Record) -> list[Any]:
    return [record["run"]["job"].get(name) for name in ("corpus", "vocab_size")]
