"""Text, JSON Lines and Parquet files as a stream of passages, in bounded memory."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from common.errors import InputError, explained

# A text file has no records, so it is cut at line ends into passages of about this many characters.
TEXT_PASSAGE = 2_000
# A longer record is cut too, which bounds the tokenizer's memory.
LONGEST_PASSAGE = 100_000
# A line of JSON can only be parsed whole.
LONGEST_JSON_LINE = 100_000_000
_LONGEST_FIRST_RECORD = 10_000_000

KINDS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
SUPPORTED = "text (.txt, .text, .md), JSON Lines (.jsonl, .ndjson, .json), their .gz, or Parquet (.parquet)"
REPLACE_OR_OMIT = "Replace the file or leave it out."

_BOM = "\ufeff"
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# UTF-32 first: its little-endian mark begins with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class MissingField(InputError):
    """A record lacks the field that should hold its text."""


class Passage(NamedTuple):
    text: str
    ends_document: bool


def kind_of(path: Path) -> str | None:
    name = path.name.lower()
    kind = KINDS.get(Path(name.removesuffix(".gz")).suffix)
    return None if kind == "parquet" and name.endswith(".gz") else kind


def read_file(path: Path, kind: str, field: str) -> Iterator[Passage]:
    if kind == "text":
        with open_text(path) as text:
            yield from _document(_join(_filled_lines(text), TEXT_PASSAGE))
    else:
        for where, record in _json_lines(path) if kind == "jsonl" else parquet_records(path, field):
            yield from record_passages(record, field, where)


def record_passages(record: Any, field: str, where: str) -> Iterator[Passage]:
    """The text of one record as one document. A record whose text is null or blank gives nothing."""
    if not isinstance(record, Mapping):
        raise InputError(f"{where} is a {type(record).__name__}, not an object. Write one JSON object on each line.")
    if field not in record:
        raise _missing_field(field, record, where)
    text = record[field]
    if text is None:
        return
    if not isinstance(text, str):
        raise InputError(
            f"{where}: the field {field!r} holds {type(text).__name__}, not text. Name another with --text-field."
        )
    text = clean(text)
    if text.strip():
        yield from _document(_join(_cut(text, LONGEST_PASSAGE), LONGEST_PASSAGE))


def clean(text: str) -> str:
    return _LONE_SURROGATE.sub("\ufffd", text.lstrip(_BOM).replace("\r\n", "\n").replace("\r", "\n"))


def _missing_field(field: str, present: Iterable[str], where: str) -> InputError:
    fields = ", ".join(map(repr, present)) or "none"
    remedy = "Name the text's field with --text-field."
    return MissingField(f"{where} has no field {field!r}. Its fields: {fields}. {remedy}")


def _document(pieces: Iterable[str]) -> Iterator[Passage]:
    previous = None
    for piece in pieces:
        if previous is not None:
            yield Passage(previous, ends_document=False)
        previous = piece
    if previous is not None:
        yield Passage(previous, ends_document=True)


def _cut(text: str, size: int) -> Iterator[str]:
    return (text[start : start + size] for start in range(0, len(text), size))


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


@contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> Iterator[TextIO]:
    """Open by content: gzip by its magic number, the encoding by its byte-order mark. Every line end becomes LF."""
    with (
        explained(f"Cannot read {path}", REPLACE_OR_OMIT, (OSError, EOFError, zlib.error)),
        explained(f"{path} is not {encoding or 'UTF-8'} text", remedy, UnicodeError),
        path.open("rb") as raw,
    ):
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = stream.read(1024)
        stream.seek(0)
        encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), encoding or "utf-8-sig")
        if encoding == "utf-8-sig" and b"\0" in start:
            raise UnicodeError("it holds NUL bytes, like a binary file or UTF-16 with no byte-order mark")
        with io.TextIOWrapper(stream, encoding=encoding) as text:
            yield text


def _filled_lines(text: TextIO) -> Iterator[str]:
    """The lines that are not blank, each ending in LF. A very long line comes in several fragments."""
    inside_line = False
    while fragment := text.readline(LONGEST_PASSAGE):
        fragment = fragment.lstrip(_BOM)  # files joined with `cat` have marks in the middle
        if inside_line or fragment.strip():
            yield fragment
            inside_line = not fragment.endswith("\n")
    if inside_line:
        yield "\n"


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_JSON_LINE + 1), ""), start=1):
            where = f"{path}, line {number}"
            if len(line) - line.endswith("\n") > LONGEST_JSON_LINE:
                raise InputError(
                    f"{where} is longer than the limit of {LONGEST_JSON_LINE:,} characters. "
                    "Write one JSON object on each line, or save a long document as a text file."
                )
            try:
                if line := line.lstrip(_BOM).strip():
                    yield where, json.loads(line, strict=False)
            except (RecursionError, ValueError) as error:
                raise json_error(error, where) from error


def first_record(path: Path, encoding: str | None = None) -> Any:
    """Of a Parquet file, of JSON Lines or of a JSON list, without reading all of it. None if there is no sound one."""
    if kind_of(path) == "parquet":
        return next((record for _, record in parquet_records(path)), None)
    with suppress(RecursionError, ValueError, LookupError), open_text(path, encoding) as text:
        return json.JSONDecoder(strict=False).raw_decode(text.read(_LONGEST_FIRST_RECORD).lstrip(f"{_BOM}[ \t\n"))[0]
    return None


def json_error(error: Exception, where: str) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(
            f"{where} is not JSON ({error.msg}, column {error.colno}). Write one JSON object on each line."
        )
    return InputError(
        f"{where} is nested too deeply, or holds a number of thousands of digits. Correct it, or delete it."
    )


def parquet_records(path: Path, field: str | None = None) -> Iterator[tuple[str, Any]]:
    """Each row's place and content: its `field` alone, or else all its columns."""
    import pyarrow.parquet

    with (
        explained(f"Cannot read {path} as Parquet", REPLACE_OR_OMIT, (OSError, UnicodeError, pyarrow.ArrowException)),
        pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table,
    ):
        if field is not None and field not in table.schema_arrow.names:
            raise _missing_field(field, table.schema_arrow.names, str(path))
        batches = table.iter_batches(batch_size=256, columns=None if field is None else [field], use_threads=False)
        for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"{path}, row {number}", record
