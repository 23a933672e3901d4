"""Writes that survive a kill or a power cut: a file or folder appears whole, or not at all."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .errors import RESTORE_OR_MOVE, InputError, explained

PARTIAL = ".partial"
CHECKSUMS = "checksums.json"
OUTPUT_MARKER = ".frugal-opt"  # so that a run or cached tokens inside a data folder are never read as training text
PROBE = ".frugal-opt-probe-"  # begins the name of the file by which ranks check that they share a folder


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at, and move it to `target`, its caller's alone, once it is on disk."""
    remedy = "Check the disk, then repeat the command with --resume."
    with explained(f"Cannot write {target}", remedy, (OSError, SafetensorError)), staging(target) as partial:
        yield partial
        publish(partial, target)


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A free path beside `target`. Whatever is left there goes."""
    _remove(partial := target.with_name(target.name + PARTIAL))
    try:
        yield partial
    finally:
        _remove(partial)


def publish(written: Path, target: Path) -> None:
    """Put `written` on disk and rename it. A folder in its way may hold anything, so that is kept."""
    for path in [*written.rglob("*"), written]:
        _sync(path)
    if target.is_dir() and not target.is_symlink() and not any(target.iterdir()):
        target.rmdir()
    if target.is_dir() or (written.is_dir() and os.path.lexists(target)):
        names = (target.with_name(f"{target.name}.kept-{number}") for number in count(1))
        kept = target.rename(next(name for name in names if not os.path.lexists(name)))
        print(f"Note: {target} was there already, and is kept as {kept.name}.")
    written.replace(target)
    _sync(target.parent)


def _remove(partial: Path) -> None:
    if partial.is_dir() and not partial.is_symlink():
        shutil.rmtree(partial)
    else:
        partial.unlink(missing_ok=True)


def newest(folder: Path, pattern: str) -> Path | None:
    """The entry whose name matches `pattern` with the highest number in its group."""
    numbered = {int(found[1]): path for path in folder.glob("*") if (found := re.fullmatch(pattern, path.name))}
    return numbered[max(numbered)] if numbered else None


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove a replaced checkpoint's own files, and its folder if that leaves it empty. A link leads to a copy."""
    if folder.is_symlink() or not folder.is_dir():
        return
    for name in names:
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


def write_checksums(checkpoint: Path) -> None:
    write_json(checkpoint / CHECKSUMS, {"sha256": {path.name: hash_file(path) for path in checkpoint.iterdir()}}, 1)


def check_checksums(checkpoint: Path) -> None:
    """A checkpoint of an earlier release has none."""
    with blamed_on(checkpoint / CHECKSUMS) as path:
        expected = dict(read_json(path, 1)["sha256"]) if path.exists() else {}
    for name, digest in expected.items():
        with blamed_on(checkpoint / name) as path:
            if hash_file(path) != digest:
                raise ValueError("its content is not what was saved")


@contextmanager
def blamed_on(path: Path) -> Iterator[Path]:
    """For a file of a checkpoint. Going back to an older one, or to the start, is for the user to choose."""
    try:
        yield path
    except Exception as error:  # a damaged file raises almost anything
        cause = f"is damaged ({error})" if path.exists() else "is missing"
        raise InputError(f"Cannot read the checkpoint {path.parent}: {path.name} {cause}. {RESTORE_OR_MOVE}") from error


def nearest_existing(folder: Path) -> Path:
    return next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))


def check_writable(folder: Path, flag: str) -> None:
    """Raise unless `folder` is a writable folder or can be made. Makes nothing."""
    nearest = nearest_existing(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        fault = "writable" if nearest.is_dir() else "a folder"
        raise InputError(f"{flag} {folder}: {nearest} is not {fault}. Choose another path.")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and infinities become null."""
    finite = json.loads(json.dumps(value, default=repr), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent) + "\n"


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, fields: dict[str, Any], version: int) -> None:
    write_text(path, to_json({"format_version": version, **fields}, indent=2))


def read_json(path: Path, version: int) -> dict[str, Any]:
    with explained(f"Cannot read {path}", kinds=(OSError, ValueError)):
        fields = json.loads(path.read_bytes())
    check_version(fields, version, path)
    return fields


def check_version(fields: Any, version: int, path: Path | str) -> None:
    found = fields.get("format_version") if isinstance(fields, dict) else None
    if found not in range(1, version + 1):
        remedy = "Use the release of frugal-opt that wrote it."
        raise InputError(f"{path} has format version {found}, and this release reads up to {version}. {remedy}")
