"""Which files and rows are for training, and which for validation."""

import math
from collections.abc import Hashable, Iterable
from pathlib import Path

from common.errors import InputError, explained
from corpus.batches import shuffled_index
from corpus.discovery import Files, find_files
from corpus.records import REPLACE_OR_OMIT

from . import glue
from .settings import CHAT, Settings

KINDS = ("jsonl", "parquet", "csv", "tsv")
_HOLD_OUT_EVERY = 10


def check_exists(path: Path, flag: str) -> Path:
    if not path.exists():
        raise InputError(f"{flag} {path}: no such file or folder. Check the path.")
    return path


def data_files(settings: Settings) -> Files:
    data = check_exists(Path(str(settings.data)), "--data")
    validation = [check_exists(Path(name), "--validation") for name in settings.validation]
    if not data.is_dir():
        return Files([data], validation)

    def used(paths: list[Path]) -> list[Path]:
        """GLUE's folders repeat their rows in subfolders."""
        depth = min((len(path.parts) for path in paths), default=0)
        return [path for path in paths if len(path.parts) == depth or settings.task == CHAT]

    def identity(path: Path) -> tuple[int, int]:
        return path.stat().st_dev, path.stat().st_ino

    found = find_files(data, KINDS)
    spare = glue.TASKS[settings.task].spare_files if settings.task in glue.TASKS else ()
    validation = validation or used([path for path in found.validation if path.name not in spare])
    with explained(f"Cannot read a file in {data}", REPLACE_OR_OMIT, OSError):
        held = {*map(identity, validation)}
        train = [path for path in used(found.train) if identity(path) not in held]
    if not train:
        raise InputError(f"{data} has no training file beside those of --validation.")
    return Files(train, validation, sorted({*found.train, *found.validation, *found.left_out} - {*train, *validation}))


def shuffled_groups(keys: Iterable[Hashable], is_held_out: bool) -> list[list[int]]:
    """The numbers of the rows that share each key: of all keys, or of the tenth that is held out.

    The order does not follow --seed, so that seeds can be compared.
    """
    by_key: dict[Hashable, list[int]] = {}
    for number, key in enumerate(keys):
        by_key.setdefault(key, []).append(number)
    groups = list(by_key.values())
    count = math.ceil(len(groups) / _HOLD_OUT_EVERY) if is_held_out else len(groups)
    return [groups[shuffled_index(index, len(groups), "held out")] for index in range(count)]
