"""Text files and records as a stream of passages, in bounded memory."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from common.errors import InputError

from .records import BOM, clean, kind_of, open_text, read_records

# A text file has no records, so it is cut at line ends into passages of about this many characters.
TEXT_PASSAGE = 2_000
# A longer record is cut too, which bounds the tokenizer's memory.
LONGEST_PASSAGE = 100_000


class MissingField(InputError):
    """A record lacks the field that should hold its text."""


class Passage(NamedTuple):
    text: str
    ends_document: bool


def read_passages(path: Path, field: str, keeps_blank_lines: bool = True) -> Iterator[Passage]:
    if kind_of(path) in ("text", None):
        with open_text(path) as text:
            yield from _document(_lines(text, keeps_blank_lines), TEXT_PASSAGE)
    else:
        for place, record in read_records(path, lambda names: field in names, only=field):
            yield from record_passages(record, field, place)


def record_passages(record: Mapping[str, Any], field: str, place: str) -> Iterator[Passage]:
    """The text of one record as one document. A record whose text is null or blank gives nothing."""
    remedy = "Name the text's field with --text-field."
    if field not in record:
        raise MissingField(f"{place} has no field {field!r}. Its fields: {list(record)[:20]}. {remedy}")
    if not isinstance(text := record[field], str | None):
        raise InputError(f"{place}: the field {field!r} holds {type(text).__name__}, not text. {remedy}")
    if (text := clean(text or "")).strip():
        pieces = (text[start : start + LONGEST_PASSAGE] for start in range(0, len(text), LONGEST_PASSAGE))
        yield from _document(pieces, LONGEST_PASSAGE)


def _document(fragments: Iterable[str], size: int) -> Iterator[Passage]:
    return (Passage(piece, not following) for piece, following in pairwise(chain(_join(fragments, size), [""])))


def _join(fragments: Iterable[str], size: int) -> Iterator[str]:
    """Regroup text into pieces of at most `size`, each ending at a line end, or else before a space."""
    pending = ""
    for fragment in fragments:
        pending += fragment
        while len(pending) > size:
            end = pending.rfind("\n", 0, size) + 1 or pending.rfind(" ", 1, size)
            end = end if end > 0 else size
            yield pending[:end]
            pending = pending[end:]
    if pending:
        yield pending


def _lines(text: TextIO, keeps_blank_lines: bool) -> Iterator[str]:
    """Each ends in LF. A very long one comes in several fragments."""
    inside_line = False
    while fragment := text.readline(LONGEST_PASSAGE):
        fragment = fragment.lstrip(BOM)  # files joined with `cat` have marks in the middle
        if inside_line or (fragment if keeps_blank_lines else fragment.strip()):
            yield fragment
            inside_line = not fragment.endswith("\n")
    if inside_line:
        yield "\n"
