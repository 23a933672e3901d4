"""The folder of a run or a comparison: its settings, metrics log and summary."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from frugal_opt import __version__

from . import storage
from .errors import InputError, explained

Summary = dict[str, Any]

SETTINGS_VERSION = 3  # from which on data is read whole, with its blank lines and every field
_SUMMARY_VERSION = 1
_LOCK, _SETTINGS, _METRICS = ".lock", "settings.json", "metrics.jsonl"
# What a run that was killed before it stored its settings can leave behind.
_LEFTOVERS = {_LOCK, storage.OUTPUT_MARKER, _SETTINGS + storage.PARTIAL}
_LOCK_WAIT_SECONDS = 5  # the processes of a killed comparison take a moment to let go


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": platform.platform(), "frugal_opt": __version__}
    for name in ("torch", "triton", "transformers", "tokenizers", "datasets", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def is_due(step: int, every: int, last: int) -> bool:
    return step >= last or (every > 0 and step % every == 0)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def is_started(self) -> bool:
        return (self.path / _SETTINGS).is_file()

    def is_resumed(self, resume: bool, defining_flags: Collection[str]) -> bool:
        """Whether a stored run goes on. If not, this checks that a new one can start here."""
        if resume and self.is_started():
            return True
        # The whole command with --resume added has to work even if the first try died before it made the folder.
        if resume and not defining_flags:
            raise InputError(f"There is no run to resume in {self.path}. Check --out, or repeat the whole command.")
        if resume:
            print(f"There is no run in {self.path} yet: starting one.")
        self.check_unused()
        return False

    def check_unused(self) -> None:
        storage.check_writable(self.path, "--out")
        if self.is_started():
            raise InputError(f"{self.path} already holds a run. Add --resume to continue it, or choose another --out.")
        names = [path.name for path in self.path.glob("*") if not path.is_dir() or any(path.iterdir())]
        if any(name not in _LEFTOVERS and not name.startswith(storage.PROBE) for name in names):
            raise InputError(f"{self.path} is not empty and holds no run. Choose a new or empty folder for --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other processes out of it. The lock goes when its process does."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / storage.OUTPUT_MARKER).touch()
        with explained(f"Another process is training in {self.path}", "Stop it, or change --out.", filelock.Timeout):
            held = filelock.FileLock(self.path / _LOCK).acquire(timeout=_LOCK_WAIT_SECONDS)
        with held:
            yield

    def discard(self) -> None:
        """Take back a run that never trained, so that the corrected command can use the same folder."""
        for name in (_SETTINGS, *_LEFTOVERS):
            with suppress(OSError):
                (self.path / name).unlink()

    def write_settings(self, fields: dict[str, Any]) -> None:
        storage.write_json(self.path / _SETTINGS, fields, fields.get("format_version", SETTINGS_VERSION))

    @contextmanager
    def stored_settings(self) -> Iterator[dict[str, Any]]:
        """A field that the caller misses or does not know is blamed on the file."""
        with explained(f"{self.path / _SETTINGS} is not that of this recipe", "Check --out.", (KeyError, TypeError)):
            yield storage.read_json(self.path / _SETTINGS, SETTINGS_VERSION)

    def write_description(self, text: str) -> None:
        """Keep what each parameter gets. On another machine `backend="auto"` may choose, and so round, differently."""
        path = self.path / "optimizer.txt"
        if path.exists() and path.read_text(encoding="utf-8") != text:
            print(f"Note: the optimizer's backend or layout has changed since the run began. See {path}.")
        storage.write_text(path, text)

    def write_summary(self, summary: Summary) -> Summary:
        """The last thing that a run writes: with it the run counts as ended. Returns what a resumed run would."""
        storage.write_json(self.path / "summary.json", summary, _SUMMARY_VERSION)
        return storage.read_json(self.path / "summary.json", _SUMMARY_VERSION)

    def read_summary(self) -> Summary | None:
        path = self.path / "summary.json"
        return storage.read_json(path, _SUMMARY_VERSION) if path.exists() else None

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        with (self.path / _METRICS).open("ab") as log:
            log.write(storage.to_json(metrics).encode())

    def sync_metrics(self) -> int:
        """Put the log on disk and return its size, for a checkpoint to keep."""
        with (self.path / _METRICS).open("ab") as log:
            os.fsync(log.fileno())
            return log.tell()

    def rewind_metrics(self, size: int) -> None:
        """Drop the lines logged after the checkpoint, since those steps are about to run again."""
        with (self.path / _METRICS).open("a+b") as log:
            log.seek(0)
            log.truncate(log.read(size).rfind(b"\n") + 1)  # a copy of a running job's log may end in mid-line

    def read_metrics(self) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.path / _METRICS).read_bytes().splitlines()))
