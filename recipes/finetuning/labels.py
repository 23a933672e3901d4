"""From the examples' labels to the model's targets."""

import math
import re
import unicodedata
from collections import Counter

from common.errors import InputError

from . import glue
from .settings import Settings
from .tables import Example

# What R, pandas, SQL and spreadsheets write for a missing value. "None" is too often a real class.
_MISSING = re.compile(r"n/?a|nan|null|<na>|\\N|#(n/a|name\?|(value|ref|num|null|div/0)!)", re.IGNORECASE)
_MANY_ROWS = 20


def label_name(label: str) -> str:
    """Spreadsheets and data frames turn 1 into 1.0 or 1,0, and true into TRUE."""
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}|(-?\d+)\.0+", label):
        return whole[1] or whole[2]
    return label.lower() if label.lower() in ("true", "false") else label


def class_names(train: list[Example], validation: list[Example], settings: Settings) -> list[str]:
    """In the order of the model's outputs. Raises for a label that is not among them."""
    counts = Counter(label_name(example.label) for example in train)
    if settings.labels:
        names, origin = [label_name(label) for label in settings.labels], "--labels"
    elif settings.task in glue.TASKS:
        spelling = max(glue.TASKS[settings.task].labels, key=lambda each: sum(counts[name] for name in each))
        names, origin = list(spelling), f"the task {settings.task}"
    else:
        _refuse_missing_values(train)
        names, origin = sorted(counts, key=_numbers_first), "the training rows"
    if len(set(names)) != len(names):
        raise InputError(f"--labels names a label twice: {' '.join(settings.labels)}.")
    if len(names) > max(20, len(train) // 2) and not settings.labels:
        raise InputError(
            f"{settings.data} has {len(names)} different labels in {len(train)} training rows. "
            "Check --label-column, use --task regression for numbers, or list the labels with --labels."
        )
    known = set(names)
    for example in train + validation:
        if label_name(example.label) not in known:
            raise InputError(
                f"{example.place} has the unknown label {example.label!r}. The labels in {origin} are "
                f"{', '.join(map(repr, names[:20]))}. Correct it, or list every label with --labels."
            )
    _refuse_one_label(list(counts), settings)
    if not settings.labels:
        _refuse_near_twins(train)
        for example in train if max(counts.values()) >= _MANY_ROWS else ():
            if counts[label_name(example.label)] == 1:
                print(f"Note: only {example.place} has the label {example.label!r}. If it is a typo, correct it.")
    return names


def check_numbers(train: list[Example], validation: list[Example], settings: Settings) -> None:
    _refuse_one_label(list({number_of(example): example.label for example in train}.values()), settings)
    for example in validation:
        number_of(example)


def _refuse_one_label(present: list[str], settings: Settings) -> None:
    if len(present) < 2:
        raise InputError(
            f"{settings.data or settings.task}: the training rows have only the label {present[0]!r}, and learning "
            "needs two. Add rows with another, or check --label-column."
        )


def _refuse_missing_values(examples: list[Example]) -> None:
    for example in examples:
        if _MISSING.fullmatch(example.label):
            raise InputError(
                f"{example.place} has the label {example.label!r}, which marks a missing value. "
                "Fill it in or delete the row. If it is a class, list every label with --labels."
            )


def _refuse_near_twins(examples: list[Example]) -> None:
    seen: dict[str, Example] = {}
    for example in examples:
        first = seen.setdefault(
            unicodedata.normalize("NFKC", label_name(example.label)).casefold().rstrip("."), example
        )
        if label_name(first.label) != label_name(example.label):
            raise InputError(
                f"{example.place} has the label {example.label!r}, and {first.place} has {first.label!r}. "
                "Spell them alike, or list both with --labels if they differ."
            )


def _numbers_first(name: str) -> tuple[float, str]:
    return (int(name) if re.fullmatch(r"-?\d+", name) else math.inf, name)


def number_of(example: Example) -> float:
    try:
        if math.isfinite(value := float(example.label)):
            return value
    except ValueError:
        pass
    raise InputError(f"{example.place} has the label {example.label!r}. Regression needs a number, such as 3.5.")
