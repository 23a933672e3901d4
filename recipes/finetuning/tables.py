"""Turns records into texts with a label."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import InputError
from corpus.records import Record, clean, read_records

from .account import LONGEST_TEXT, SENTENCE, Account, fields_of

Layout = tuple[str, ...]  # the text columns, then the label's. All are names, or all are numbers from 1.

LONGEST_LABEL = 1_000
_PAIRS = (("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"), ("question1", "question2"))
_TEXTS = ("text", "sentence", "review", "content", "comment", "message", "tweet")
_LABELS = ("label", "labels", "class", "category", "target", "sentiment", "score")
LAYOUTS = [(*text, label) for label in _LABELS for text in (*_PAIRS, ("question", "sentence"), *zip(_TEXTS))]


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: str
    place: str  # the file and the line, for messages
    columns: Layout


def read_table(path: Path, layouts: Sequence[Layout], account: Account, encoding: str | None = None) -> list[Example]:
    """Reads by the first of `layouts` that the file has."""
    examples = from_records(read_records(path, lambda names: match(names, layouts), encoding), layouts, account)
    if not examples:
        raise InputError(f"{path} has no rows. Add examples, or leave the file out.")
    if examples[0].columns[0].isdecimal() and examples[0].label.casefold() in _LABELS:
        raise InputError(f"{examples[0].place} looks like a header. Give the columns by name, and not by number.")
    return examples


def from_records(records: Iterable[Record], layouts: Sequence[Layout], account: Account) -> list[Example]:
    """The first record chooses the layout. A sentence in another column would be lost."""
    examples = []
    for place, record in records:
        if not (found := match(list(record), layouts)):
            has = set(map(_folded, record))
            missing = min(([name for name in layout if _folded(name) not in has] for layout in layouts), key=len)
            raise InputError(
                f"{place} has no column {' or '.join(map(repr, missing))}. Its columns: "
                f"{', '.join(repr(name[:40]) for name in list(record)[:20]) or 'none'}. Name them with --text-column "
                "and --label-column, by number from 1 if the file has no header. To leave a folder's file out, name "
                "the others with --data and --validation."
            )
        layouts, names = [found[0]], found[1]
        examples.append(_example([record[name] for name in names], found[0], place))
        others = fields_of({name: value for name, value in record.items() if name not in names})
        account.close(others, place, "Choose with --text-column", is_spare=lambda text: not SENTENCE.search(text))
    return examples


def _example(values: list[Any], layout: Layout, place: str) -> Example:
    limits = [*[LONGEST_TEXT] * (len(layout) - 1), LONGEST_LABEL]
    for value, column, limit in zip(values, layout, limits, strict=True):
        if isinstance(value, str) and len(value) > limit:
            problem = f"{place}: column {column!r} holds {len(value):,} characters, and the limit is {limit:,}"
            raise InputError(f"{problem}. Shorten it, or check the columns and look for a quote that closes too late.")
        if isinstance(value, Mapping | list | bytes):
            raise InputError(f"{place}: column {column!r} holds a {type(value).__name__}. It needs one text or number.")
        if value is None or value != value:
            raise InputError(f"{place} has nothing in column {column!r}. Fill it in, or delete the row.")
    *texts, label = (clean(str(value)).strip() for value in values)
    if not label:
        raise InputError(f"{place} has no label in column {layout[-1]!r}. Fill it in, or delete the row.")
    if not any(texts):  # such as a row of totals, whose number would become a class
        raise InputError(f"{place} has no text in column {layout[0]!r}. Fill it in, or delete the row.")
    return Example(tuple(texts), label, place, layout)


def _folded(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


def match(names: Sequence[str], layouts: Sequence[Layout]) -> tuple[Layout, list[str]] | None:
    """Case, spaces and underscores in a name count only where two columns differ by nothing else."""
    spelt = {_folded(name): name for name in reversed(names)}
    for layout in layouts:
        if all(_folded(column) in spelt for column in layout):
            return layout, [column if column in names else spelt[_folded(column)] for column in layout]
    return None
