"""From the settings to training and validation examples."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError, explained
from corpus.batches import shuffled_index
from corpus.discovery import find_files, list_names
from corpus.readers import REPLACE_OR_OMIT

from . import glue
from .labels import label_name
from .settings import Settings
from .tables import SUPPORTED, Example, Layout, MissingColumn, from_records, is_numbered, kind_of, read_table

_PAIRS = (("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"), ("question1", "question2"))
_TEXTS = ("text", "sentence", "review", "content", "comment", "message", "tweet")
LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "sentiment", "score")
HOLD_OUT_EVERY = 10


class Splits(NamedTuple):
    train: list[Example]
    validation: list[Example]
    description: str


def load_examples(settings: Settings) -> Splits:
    layouts = _layouts(settings)
    if settings.data is None:
        name = f"{glue.HUB_NAME} ({settings.task})"
        train, validation = (
            from_records(((f"{name}, {split.split} row {row}", each) for row, each in enumerate(split, 1)), layouts)
            for split in glue.load_splits(settings.task)
        )
        return Splits(train, validation, name)

    train_files, validation_files = data_files(settings, kind_of, SUPPORTED)
    train, validation = (
        [example for path in paths for example in _read(path, layouts, settings)]
        for paths in (train_files, validation_files)
    )
    for example in train + validation:
        if len(example.texts) != len(train[0].texts):
            raise InputError(f"{example.place} and {train[0].place} differ in their text columns. Give --text-column.")
    if validation:
        return Splits(train, validation, f"{list_names(train_files)}, validation on {list_names(validation_files)}")
    if len(train) < 2:
        raise InputError(f"{train_files[0]} has one row, which leaves none to validate on. Add examples.")
    # The same rows whatever --seed is, so that seeds can be compared.
    held = {shuffled_index(index, len(train), "held out") for index in range(math.ceil(len(train) / HOLD_OUT_EVERY))}
    if not settings.is_regression:  # a class is never held out whole
        trained = {label_name(example.label) for index, example in enumerate(train) if index not in held}
        held = {index for index in held if label_name(train[index].label) in trained} or held
    kept = [example for index, example in enumerate(train) if index not in held]
    return Splits(kept, [train[index] for index in sorted(held)], f"{list_names(train_files)}, a tenth held out")


def _layouts(settings: Settings) -> list[Layout]:
    if settings.task in glue.TASKS:
        usual = list(glue.TASKS[settings.task].layouts)
    else:
        texts = [*_PAIRS, ("question", "sentence"), *((name,) for name in _TEXTS)]
        usual = [(*text, label) for label in LABEL_COLUMNS for text in texts]
    chosen = [(*(settings.text_column or layout[:-1]), settings.label_column or layout[-1]) for layout in usual]
    layouts = [layout for layout in dict.fromkeys(chosen) if len(set(layout)) == len(layout)]
    layouts = [layout for layout in layouts if is_numbered(layout) or not any(map(str.isdecimal, layout))]
    if not layouts:
        raise InputError(
            "--text-column and --label-column must be different columns, and all be names or all be numbers from 1."
        )
    return layouts


def data_files(
    settings: Settings, kind_of: Callable[[Path], str | None], supported: str
) -> tuple[list[Path], list[Path]]:
    """The training files and the validation files."""
    given = [Path(path) for path in (str(settings.data), *settings.validation)]
    for path in given:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check --data and --validation.")
    if not given[0].is_dir():
        return given[:1], given[1:]
    found = find_files(given[0], kind_of, supported)
    spare = glue.TASKS[settings.task].spare_files if settings.task in glue.TASKS else ()
    validation = given[1:] or _outermost([path for path in found.validation if path.name not in spare])
    taken = set(map(_identity, validation))
    train = [path for path in _outermost(found.train) if _identity(path) not in taken]
    if not train:
        raise InputError(f"{given[0]} has no training file beside those of --validation.")
    return train, validation


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of one file."""
    with explained(f"Cannot read {path}", REPLACE_OR_OMIT, OSError):
        status = path.stat()
    return status.st_dev, status.st_ino


def _outermost(paths: list[Path]) -> list[Path]:
    """GLUE's folders repeat their rows in subfolders."""
    depth = min((len(path.parts) for path in paths), default=0)
    return [path for path in paths if len(path.parts) == depth]


def _read(path: Path, layouts: list[Layout], settings: Settings) -> list[Example]:
    try:
        examples = read_table(path, layouts, settings.encoding)
    except MissingColumn as error:
        if str(path) in (settings.data, *settings.validation):
            raise
        raise InputError(f"{error} To leave this file out, name the others with --data and --validation.") from error
    if any(map(is_numbered, layouts)) and examples[0].label.casefold() in LABEL_COLUMNS:
        raise InputError(f"{examples[0].place} looks like a header. Give the columns by name, and not by number.")
    return examples
