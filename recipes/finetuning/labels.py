"""From the examples' labels to the model's targets, and from its outputs to scores."""

import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics

from common.errors import InputError

from . import glue
from .settings import Settings
from .tables import Example

# What R, pandas, SQL and spreadsheets write for a missing value. "None" is too often a real class.
_MISSING = re.compile(r"n/?a|nan|null|<na>|\\N|#(n/a|name\?|(value|ref|num|null|div/0)!)", re.IGNORECASE)
_MANY_ROWS = 20
_OR_LIST = "or list every label with --labels."


def target_of(example: Example, settings: Settings) -> Any:
    """A number, or a class's name."""
    if not settings.is_regression:
        return _label_name(example.label)
    with suppress(ValueError):
        if math.isfinite(value := float(example.label)):
            return value
    raise InputError(f"{example.place} has the label {example.label!r}. Regression needs a number, such as 3.5.")


def _label_name(label: str) -> str:
    """Spreadsheets and data frames turn 1 into 1.0 or 1,0, and true into TRUE."""
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}|(-?\d+)\.0+", label):
        return whole[1] or whole[2]
    return label.lower() if label.lower() in ("true", "false") else label


def output_names(train: list[Example], validation: list[Example], settings: Settings) -> list[str]:
    """In the order of the model's outputs. Raises for a label that is not among them."""
    data, counts = settings.data or settings.task, Counter(target_of(example, settings) for example in train)
    names = [] if settings.is_regression else _class_names(train, counts, settings)
    known, remedy = set(names), f"The labels are {', '.join(map(repr, names[:20]))}. Correct it, {_OR_LIST}"
    for example in train + validation:
        if target_of(example, settings) not in known and known:
            raise InputError(f"{example.place} has the unknown label {example.label!r}. {remedy}")
    if len(counts) < 2:
        problem = f"{data}: the training rows have only the label {train[0].label!r}, and learning needs two"
        raise InputError(f"{problem}. Add rows with another, or check --label-column.")
    if names:
        print("Labels:", ", ".join(f"{name!r} ({counts[name]:,})" for name in names[:20]), flush=True)
    return names or ["value"]


def _class_names(train: list[Example], counts: Counter[str], settings: Settings) -> list[str]:
    if names := list(map(_label_name, settings.labels)):
        if len(set(names)) != len(names):
            raise InputError(f"--labels names a label twice: {' '.join(settings.labels)}.")
        return names
    if settings.task in glue.TASKS:
        return list(max(glue.TASKS[settings.task].labels, key=lambda each: sum(counts[name] for name in each)))
    if len(counts) > max(20, len(train) // 2):
        problem = f"{settings.data} has {len(counts)} different labels in {len(train)} training rows"
        raise InputError(f"{problem}. Check --label-column, use --task regression for numbers, {_OR_LIST}")
    seen, has_many = dict[str, Example](), max(counts.values()) >= _MANY_ROWS
    for example in train:
        name, fact = _label_name(example.label), f"{example.place} has the label {example.label!r}"
        if _MISSING.fullmatch(name):
            raise InputError(f"{fact}, which marks a missing value. Fill it in, delete the row, {_OR_LIST}")
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), example)
        if _label_name(first.label) != name:
            raise InputError(f"{fact}, and {first.place} has {first.label!r}. Spell them alike, {_OR_LIST}")
        if has_many and counts[name] == 1:
            print(f"Note: only {fact}. If it is a typo, correct it.")
    return sorted(counts, key=lambda name: (int(name) if re.fullmatch(r"-?\d+", name) else math.inf, name))


def scores_of(result: Any) -> dict[str, float]:
    """With two classes `f1` is the second's, and with more the mean. What is constant correlates with nothing."""
    outputs, targets = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions, result[1]
    if outputs.ndim == 1 or outputs.shape[1] == 1:
        both = [values.reshape(-1).astype(float) for values in (outputs, targets)]
        measures = {"pearson_correlation": stats.pearsonr, "spearman_correlation": stats.spearmanr}
        return {name: float(of(*both).statistic) if all(map(np.ptp, both)) else 0.0 for name, of in measures.items()}
    predictions, average = outputs.argmax(1), "binary" if outputs.shape[1] == 2 else "macro"
    return {
        "accuracy": float(metrics.accuracy_score(targets, predictions)),
        "f1": float(metrics.f1_score(targets, predictions, average=average, zero_division=0)),
        "matthews_correlation": float(metrics.matthews_corrcoef(targets, predictions)) if np.ptp(targets) else 0.0,
    }
