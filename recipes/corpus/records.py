"""The one reader: a file of JSON, Parquet, CSV or TSV as a stream of records, for text, tables and chats alike."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from common.errors import InputError, explained

from .delimited import Wanted, delimited_records

Record = tuple[str, Mapping[str, Any]]  # the file and the line, for messages, and the fields
Refusal = Callable[[InputError], None]  # it raises, or has a line of JSON Lines skipped

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
REPLACE_OR_OMIT = "Replace the file or leave it out."
LONGEST_RECORD = 100_000_000  # characters of JSON, which can only be parsed whole
BOM = "\ufeff"

_CHUNK = 1 << 16
_BETWEEN_RECORDS = re.compile(rf"[\s,{BOM}]*")  # files joined with `cat` have marks in the middle
# UTF-32 first: its little-endian mark begins with UTF-16's.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def kind_of(path: Path) -> str | None:
    name = path.name.lower()
    return None if name.endswith(".parquet.gz") else KINDS.get(Path(name.removesuffix(".gz")).suffix)


def read_records(
    path: Path, wanted: Wanted, encoding: str | None = None, only: str = "", refuse: Refusal | None = None
) -> Iterator[Record]:
    """`wanted` knows a table's header by its names. A file of another kind counts as TSV, as Excel's .txt is.

    With `only`, Parquet spares the reading of other columns.
    """
    if (kind := kind_of(path)) == "parquet":
        yield from _parquet_records(path, only)
        return
    with open_text(path, encoding, "Save it as UTF-8, or give finetune its encoding: --encoding cp1252.") as file:
        if kind == "jsonl":
            yield from _json_records(file, path, refuse)
        else:
            yield from delimited_records(file.read().replace(f"\n{BOM}", "\n"), kind == "csv", wanted, str(path))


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


def encodable(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def clean(text: str) -> str:
    """A field's text as `open_text` would give it."""
    return encodable(text.lstrip(BOM).replace("\r\n", "\n").replace("\r", "\n"))


def _json_records(file: TextIO, path: Path, refuse: Refusal | None) -> Iterator[Record]:
    """Objects one after another or in a list, on one line each or several."""
    decoder, text, at, line, item = json.JSONDecoder(strict=False), "", 0, 1, 0
    while True:
        start = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if item else "[", at):
            at, item = at + 1, 0 if item else 1
            continue
        place = f"{path}, line {line}" + (f", item {item}" if item else "")
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or error.pos > len(text) - len("-Infinity")
            if may_go_on and len(text) - at > LONGEST_RECORD:
                raise InputError(f"{place} is longer than {LONGEST_RECORD:,} characters. Split it.") from error
            if may_go_on and (more := file.read(max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not item:
                return
            last_line = line + text.count("\n", at, error.pos)
            fault = f"is not JSON ({error.msg}: line {last_line}). Correct it, or delete it."
        except (RecursionError, ValueError):
            fault = "is nested too deeply, or has a number that is too long. Correct it."
        else:
            if isinstance(value, dict):
                yield place, value
                line, at, item = line + text.count("\n", at, end), end, item and item + 1
                continue
            fault = f"is a {type(value).__name__}, not an object. Write one JSON object for each row."
        if item or not refuse:  # in a list, nothing shows where the next row begins
            raise InputError(f"{place} {fault}")
        refuse(InputError(f"{place} {fault}"))
        text, at, line = (text[at:] + file.readline()).partition("\n")[2], 0, line + 1


def _parquet_records(path: Path, only: str) -> Iterator[Record]:
    import pyarrow.parquet

    with (
        explained(f"Cannot read {path} as Parquet", REPLACE_OR_OMIT, (OSError, UnicodeError, pyarrow.ArrowException)),
        pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table,
    ):
        columns = [only] if only in table.schema_arrow.names else None
        batches = table.iter_batches(batch_size=256, columns=columns, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"{path}, row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the fields of all the others, so one tool's call would get another's arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
