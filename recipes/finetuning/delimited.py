"""CSV and TSV text as rows of cells, whichever delimiter and quoting its program chose."""

import csv
import re
import statistics
from collections.abc import Iterator
from itertools import dropwhile

from common.errors import InputError

Row = tuple[int, list[str]]  # the line that it begins on, and its cells


def likely_delimiters(text: str, kind: str) -> list[str]:
    """Excel may name the delimiter in a first line. Otherwise the extension says only which is likeliest."""
    if hint := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):
        return [hint[1]]
    return ["\t", ",", ";", "|"] if kind == "tsv" else [",", ";", "\t", "|"]


def rows_of(text: str, delimiter: str, name: str) -> Iterator[Row]:
    """The rows that are not empty."""
    lines = text.split("\n")
    if delimiter == "\t" and _has_literal_quotes(lines):
        rows: Iterator[Row] = ((number, line.split("\t")) for number, line in enumerate(lines, 1))
    else:
        rows = _quoted_rows(lines, delimiter, name)
        rows = _without_swallowed_rows(rows, lines, name) if delimiter == "\t" else rows
    for number, cells in rows:
        is_hint = number == 1 and re.fullmatch(r'"?sep=."?', lines[0], re.IGNORECASE)
        if any(cell.strip() for cell in cells) and not is_hint:
            yield number, cells


def _has_literal_quotes(lines: list[str]) -> bool:
    """GLUE's TSV files have no quoting, so a sentence may open a quote and never close it. Excel's and pandas' have.

    A writer that quotes does so for every cell with a quote in it, and its line breaks in cells make lines short.
    """
    below_titles = dropwhile(lambda line: "\t" not in line, filter(str.strip, lines))
    rows = [line.split("\t") for line in below_titles]
    with_stray_quotes = {len(row) for row in rows if any('"' in cell and not _is_quoted(cell) for cell in row)}
    widths = [len(row) for row in rows]
    return bool(rows) and with_stray_quotes == {min(widths)} == {statistics.mode(widths)}


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _without_swallowed_rows(rows: Iterator[Row], lines: list[str], name: str) -> Iterator[Row]:
    """In a TSV file that only seems quoted, a quote that opens one text and ends a later one would join their rows."""
    for number, cells in rows:
        spanned = lines[number - 1 : number + sum(cell.count("\n") for cell in cells)]
        holds_rows = any("\t" in cell and "\n" in cell for cell in cells)
        if holds_rows and all("\t" in line.strip() for line in spanned if line.strip()):
            raise InputError(
                f"{name}, line {number}: a quote opens here and closes on line {number + len(spanned) - 1}, which "
                "would join several rows. Give every line the same number of tabs, or save the file as CSV."
            )
        yield number, cells


def _quoted_rows(lines: list[str], delimiter: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    begins = 1
    try:
        for cells in reader:
            yield begins, cells
            begins = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {begins}: a quoted cell does not end properly ({error}). "
            'Close it, and write a quote inside it as "".'
        ) from error
