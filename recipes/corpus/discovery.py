"""Which files of a folder are training text and which are validation text."""

import os
import re
import sysconfig
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from common.errors import InputError
from common.storage import OUTPUT_MARKER

from .records import KINDS, kind_of

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\..*)?", re.IGNORECASE)
# Third-party code, tests with broken encodings on purpose, and generated tables.
_NOT_LIBRARY_SOURCE = re.compile(r"(site|dist)-packages|tests?|idle_test|encodings|pydoc_data|config-.*|_sysconfig.*")


@dataclass
class Files:
    train: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)

    def describe(self, held_out: str) -> str:
        left_out = f"; left out {list_names(self.left_out)}" if self.left_out else ""
        return f"{list_names(self.train)}, validation on {list_names(self.validation) or held_out}{left_out}"


def find_files(path: Path, kinds: Collection[str] = ("text", "jsonl", "parquet")) -> Files:
    """In a folder, only files of these `kinds` count."""
    supported = f"files that end in {', '.join(ending for ending, kind in KINDS.items() if kind in kinds)}"
    if not path.is_dir():
        if kind_of(path) is None:
            raise InputError(f"--data {path}: cannot tell the format from the extension. Use {supported}.")
        return Files(train=[path])
    if (path / OUTPUT_MARKER).exists():
        raise InputError(f"--data {path} is the folder of a run or of cached tokens. Name the folder with the text.")

    named, left_out = {split: list[Path]() for split in _SPLIT_WORDS}, []
    for file in _walk(path):
        if kind_of(file) not in kinds or _ABOUT_THE_DATA.fullmatch(file.name):
            left_out.append(file)
        else:
            named[_split_of(file.relative_to(path))].append(file)
    if not any(named.values()):
        holds = f"holds no data files, only {list_names(left_out)}" if left_out else "is empty"
        raise InputError(f"The data folder {path} {holds}. It needs {supported}.")
    if not named["train"]:
        holds = f"holds only validation or test files ({list_names(named['validation'] + named['test'])})"
        raise InputError(f"The data folder {path} {holds}. Add training text, or give --data one file.")
    spare = named["test"] if named["validation"] else []
    return Files(named["train"], named["validation"] or named["test"], left_out + spare)


def standard_library_files() -> Files:
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in _walk(root, skip=_NOT_LIBRARY_SOURCE) if file.suffix == ".py"]
    if not files:
        raise InputError(f"This Python has no standard library source in {root}. Name some text with --data.")
    return Files(train=files)


def list_names(files: list[Path]) -> str:
    names = ", ".join(file.name for file in files[:3])
    return f"{names} and {len(files) - 3} more" if len(files) > 3 else names


def _split_of(relative: Path) -> str:
    """The outermost part of the path that names a split decides, so train/dev-diary.txt is training text."""
    parts = (set(re.findall(r"[^\W\d_]+", part.lower())) for part in relative.parts)
    return next((split for words in parts for split, names in _SPLIT_WORDS.items() if words & names), "train")


def _walk(root: Path, skip: re.Pattern[str] | None = None) -> list[Path]:
    def wanted(name: str) -> bool:
        return not name.startswith((".", "__MACOSX", "__pycache__")) and not (skip and skip.fullmatch(name))

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    files, visited = list[Path](), set()
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in visited or OUTPUT_MARKER in names:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(wanted, folders))
        files += [Path(folder, name) for name in names if wanted(name)]
    return sorted(files, key=lambda file: (file.as_posix().lower(), file.as_posix()))
