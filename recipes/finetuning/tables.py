"""Reads texts and labels from CSV, TSV, JSON, JSON Lines and Parquet files."""

import json
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import InputError
from corpus.readers import clean, json_error, open_text, parquet_records

from .delimited import Row, likely_delimiters, rows_of

SUPPORTED = "CSV (.csv), TSV (.tsv, .tab), JSON Lines or a JSON list (.jsonl, .ndjson, .json), their .gz, or Parquet"
_KINDS = {"csv": "csv", "tsv": "tsv", "tab": "tsv", "jsonl": "json", "ndjson": "json", "json": "json"}
# In characters. A tokenizer needs over 100 bytes for each, even for those that it then cuts off.
LONGEST_TEXT = 1_000_000
LONGEST_LABEL = 1_000
_LINES_ABOVE_A_HEADER = 20
_NO_CONTENT = ' \n\t,;|"'
_NAME_THEM = "Name them with --text-column and --label-column, by number from 1 if the file has no header."

Layout = tuple[str, ...]  # the text columns, then the label's. All are names, or all are numbers from 1.


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: str
    place: str  # the file and the line, for messages
    columns: Layout


class MissingColumn(InputError):
    pass


def kind_of(path: Path) -> str | None:
    name = path.name.lower()
    return "parquet" if name.endswith(".parquet") else _KINDS.get(name.removesuffix(".gz").rpartition(".")[2])


def read_table(path: Path, layouts: Sequence[Layout], encoding: str | None = None) -> list[Example]:
    """Reads by the first of `layouts` that the file has. A file of no known kind counts as TSV, as Excel's .txt is."""
    kind = kind_of(path) or "tsv"
    if kind in ("json", "parquet"):
        examples = from_records(read_records(path, encoding), layouts)
    else:
        text = _whole_text(path, encoding, "as CSV in UTF-8")
        examples = _from_delimited(text, kind, layouts, str(path)) if text.strip(_NO_CONTENT) else []
    if not examples:
        raise InputError(f"{path} has no rows. Add examples, or leave the file out.")
    return examples


def read_records(path: Path, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """The place and the content of each row of a JSON or Parquet file."""
    if kind_of(path) == "parquet":
        return parquet_records(path)
    return _json_records(_whole_text(path, encoding, "in UTF-8"), path)


def _whole_text(path: Path, encoding: str | None, form: str) -> str:
    with open_text(path, encoding, f"Save it {form}, or name its encoding, as in --encoding cp1252.") as file:
        return file.read().replace("\n\ufeff", "\n")  # files joined with `cat` have marks in the middle


def from_records(records: Iterable[tuple[str, Any]], layouts: Sequence[Layout]) -> list[Example]:
    """`records` are places and mappings. The first record chooses the layout."""
    examples: list[Example] = []
    for place, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"{place} is a {type(record).__name__}, not an object. Write one object an example.")
        names = list(record)
        if not (found := _match(names, layouts)):
            raise _missing_column(place, names, layouts)
        layouts, positions = [found[0]], found[1]
        examples.append(_example([record[names[position]] for position in positions], found[0], place))
    return examples


def _from_delimited(text: str, kind: str, layouts: Sequence[Layout], name: str) -> list[Example]:
    """The delimiter is the one that shows a header with the wanted columns, or else gives even rows."""
    starts: dict[str, list[Row]] = {}
    for delimiter in likely_delimiters(text, kind):
        starts[delimiter] = []
        with suppress(InputError):  # a wrong delimiter also breaks the quoting
            for row in islice(rows_of(text, delimiter, name), _LINES_ABOVE_A_HEADER):
                starts[delimiter].append(row)

    for delimiter, start in starts.items():
        for index, (_, header) in enumerate(start):
            if found := _match(header, [layout for layout in layouts if not is_numbered(layout)]):
                rows = islice(rows_of(text, delimiter, name), index + 1, None)
                return _from_rows((row for row in rows if row[1] != header), *found, len(header), name)

    for layout in filter(is_numbered, layouts):
        positions = [int(number) - 1 for number in layout]
        fitting = [delimiter for delimiter, start in starts.items() if start and len(start[0][1]) > max(positions)]
        for delimiter in sorted(fitting, key=lambda each: len({len(cells) for _, cells in starts[each]})):
            return _from_rows(rows_of(text, delimiter, name), layout, positions, len(starts[delimiter][0][1]), name)

    firsts = [_below_titles(start) for start in starts.values() if start] or [
        cells for _, cells in rows_of(text, next(iter(starts)), name)
    ]
    raise _missing_column(name, max(firsts, key=len, default=[]), layouts)


def _below_titles(start: list[Row]) -> list[str]:
    """The first row with several cells filled, if most have."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in start]
    usual = max(statistics.multimode(filled))
    return next(cells for (_, cells), count in zip(start, filled, strict=True) if count >= min(usual, 2))


def _from_rows(rows: Iterable[Row], layout: Layout, positions: list[int], width: int, name: str) -> list[Example]:
    rows, examples = list(rows), []
    # Where the last column may be empty, an empty cell too many can come from a delimiter in the text.
    longest = math.inf if width - 1 in positions else max(width, min((len(cells) for _, cells in rows), default=0))
    for number, cells in rows:
        place = f"{name}, line {number}"
        if not max(positions) < len(cells) <= longest or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{place} has {len(cells)} cells, and the first row has {width}. "
                "Add what is missing, or put quotes around a text that holds the delimiter."
            )
        examples.append(_example([cells[position] for position in positions], layout, place))
    return examples


def _example(values: list[Any], layout: Layout, place: str) -> Example:
    limits = [*[LONGEST_TEXT] * (len(layout) - 1), LONGEST_LABEL]
    for value, column, limit in zip(values, layout, limits, strict=True):
        if isinstance(value, str) and len(value) > limit:
            raise InputError(
                f"{place}: column {column!r} holds {len(value):,} characters, and the limit is {limit:,}. "
                "Shorten it, or check the columns and look for a quote that closes too late."
            )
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


def is_numbered(layout: Layout) -> bool:
    return all(column.isdecimal() and int(column) for column in layout)


def _folded(name: Any) -> str:
    return "".join(str(name).casefold().replace("_", " ").split())


def _match(names: Sequence[Any], layouts: Sequence[Layout]) -> tuple[Layout, list[int]] | None:
    """Case, spaces and underscores in a name count only where two columns differ by nothing else."""
    folded = [_folded(name) for name in names]
    for layout in layouts:
        if all(_folded(column) in folded for column in layout):
            return layout, [names.index(each) if each in names else folded.index(_folded(each)) for each in layout]
    return None


def _missing_column(place: str, names: Sequence[Any], layouts: Sequence[Layout]) -> InputError:
    folded = [_folded(name) for name in names]
    missing = min(([column for column in layout if _folded(column) not in folded] for layout in layouts), key=len)
    shown = ", ".join(repr(str(name)[:40]) for name in names[:20]) or "none"
    return MissingColumn(f"{place} has no column {' or '.join(map(repr, missing))}. Its columns: {shown}. {_NAME_THEM}")


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Values one after another, on one line each or several. A list stands for its items."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while True:
        start = position
        while position < len(text) and text[position].isspace():
            position += 1
        if position == len(text):
            return
        line += text.count("\n", start, position)
        try:
            value, end = decoder.raw_decode(text, position)
        except (RecursionError, ValueError) as error:
            raise json_error(error, f"{path}, line {getattr(error, 'lineno', line)}") from error
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line, position = line + text.count("\n", position, end), end
