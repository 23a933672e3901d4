"""CSV and TSV text as records, whichever delimiter and quoting its program chose."""

import csv
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice, zip_longest

from common.errors import InputError

Row = tuple[int, list[str]]  # the line that it begins on, and its cells
Wanted = Callable[[Sequence[str]], object]  # whether columns of these names are enough

_LINES_ABOVE_A_HEADER = 20
_QUOTED = re.compile('"[^"]*(?:""[^"]*)*"')


def delimited_records(text: str, is_csv: bool, wanted: Wanted, name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The delimiter is the one that shows a wanted header, or else even rows, whose columns are numbered from 1."""
    hint = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)  # Excel's
    lines = text.split("\n")
    lines[0] = "" if hint else lines[0]
    starts: dict[str, list[list[str]]] = {}
    for delimiter in hint[1] if hint else ",;\t|" if is_csv else "\t,;|":
        with suppress(InputError):  # a wrong delimiter also breaks the quoting
            for _, cells in islice(_rows(lines, delimiter, name), _LINES_ABOVE_A_HEADER):
                starts.setdefault(delimiter, []).append(cells)

    def below(delimiter: str, header: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
        rows = dropwhile(lambda row: row[1] != header, _rows(lines, delimiter, name))
        return _records((row for row in rows if row[1] != header), header, wanted, name)

    for rows in zip_longest(*starts.values(), fillvalue=[]):  # a later row, wrongly split, may look like a header
        for delimiter, cells in zip(starts, rows, strict=True):
            if cells and wanted([cell for cell in cells if not cell.strip().isdecimal()]):
                return below(delimiter, cells)
    for delimiter in sorted(starts, key=lambda each: len(set(map(len, starts[each])))):
        if wanted(numbers := [str(number + 1) for number in range(len(starts[delimiter][0]))]):
            return _records(_rows(lines, delimiter, name), numbers, wanted, name)
    if not text.strip(' \n\t,;|"'):
        return iter(())
    # The likeliest header, so that the caller can say which column it misses.
    headers = {delimiter: _below_titles(start) for delimiter, start in starts.items()} or {",": []}
    return below(*max(headers.items(), key=lambda pair: len(pair[1])))


def _below_titles(start: list[list[str]]) -> list[str]:
    """The first row with several cells filled, if most have."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in start]
    usual = max(statistics.multimode(filled))
    return next(cells for cells, count in zip(start, filled, strict=True) if count >= min(usual, 2))


def _records(rows: Iterable[Row], header: list[str], wanted: Wanted, name: str) -> Iterator[tuple[str, dict[str, str]]]:
    rows, width, names, uses = list(rows), len(header), [], Counter[str]()
    for column in header:
        uses[column] += 1
        names.append(column if uses[column] == 1 else f"{column}.{uses[column]}")
    # Where the last column may be empty, an empty cell too many can come from a delimiter in the text.
    longest = max(width, min((len(cells) for _, cells in rows), default=0)) if wanted(names[:-1]) else math.inf
    for number, cells in rows:
        is_short = len(cells) < width and wanted(names) and not wanted(names[: len(cells)])
        if is_short or len(cells) > longest or any(cell.strip() for cell in cells[width:]):
            remedy = "Add what is missing, or put quotes around a text that holds the delimiter."
            raise InputError(f"{name}, line {number} has {len(cells)} cells, and the first row has {width}. {remedy}")
        yield f"{name}, line {number}", dict(zip(names, cells, strict=False))


def _rows(lines: list[str], delimiter: str, name: str) -> Iterator[Row]:
    """Those that are not empty."""
    if delimiter == "\t" and _has_literal_quotes(lines):
        rows: Iterator[Row] = ((number, line.split("\t")) for number, line in enumerate(lines, 1))
    else:
        rows = _quoted_rows(lines, delimiter, name)
        rows = _without_swallowed_rows(rows, lines, name) if delimiter == "\t" else rows
    return (row for row in rows if any(map(str.strip, row[1])))


def _has_literal_quotes(lines: list[str]) -> bool:
    """GLUE's TSV files have no quoting, so a sentence may open a quote and never close it. Excel's and pandas' have.

    A writer that quotes does so for every cell with a quote in it, and its line breaks in cells make lines short.
    """
    below_titles = dropwhile(lambda line: "\t" not in line, filter(str.strip, lines))
    rows = [line.split("\t") for line in below_titles]
    with_stray_quotes = {len(row) for row in rows if any('"' in cell and not _QUOTED.fullmatch(cell) for cell in row)}
    widths = [len(row) for row in rows]
    fills_header = bool(rows) and not any(rows[0][min(widths) :])
    return fills_header and with_stray_quotes == {min(widths)} == {statistics.mode(widths)}


def _without_swallowed_rows(rows: Iterator[Row], lines: list[str], name: str) -> Iterator[Row]:
    """In a TSV file that only seems quoted, a quote that opens one text and ends a later one would join their rows."""
    for number, cells in rows:
        spanned = lines[number - 1 : number + sum(cell.count("\n") for cell in cells)]
        holds_rows = any("\t" in cell and "\n" in cell for cell in cells)
        if holds_rows and all("\t" in line.strip() for line in spanned if line.strip()):
            problem = f"line {number}: a quote opens here and joins the rows up to line {number + len(spanned) - 1}"
            raise InputError(f"{name}, {problem}. Give every line the same number of tabs, or save the file as CSV.")
        yield number, cells


def _quoted_rows(lines: list[str], delimiter: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    # Spaces after a delimiter are padding, unless the first row has none and a text has several, as code does.
    first = next((line for line in lines if delimiter in line), "")
    skips = f"{delimiter} " in first or not any(f"{delimiter}  " in line for line in lines)
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, strict=True, skipinitialspace=skips)
    begins = 1
    try:
        for cells in reader:
            yield begins, cells
            begins = reader.line_num + 1
    except csv.Error as error:
        remedy = 'Close it, and write a quote inside it as "".'
        raise InputError(f"{name}, line {begins}: a quoted cell does not end properly ({error}). {remedy}") from error
