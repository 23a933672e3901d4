import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipe_helpers import json_lines

from common.errors import InputError
from corpus import records
from corpus.passages import read_passages, record_passages

TEXTS = ["First café.\n\n \t\nSecond line.", "  日本語 \u2028 text", "Third."]
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined-boms": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
}


def read(path, field="text"):
    return list(read_passages(path, field))


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(tmp_path, form):
    suffix = ".GZ" if form == "gzip" else ""
    text, rows = tmp_path / f"my text.TXT{suffix}", tmp_path / f"my text.JSONL{suffix}"
    text.write_bytes(SAVED_AS[form]("\n".join(TEXTS) + "\n"))
    rows.write_bytes(SAVED_AS[form]("".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS)))
    assert read(text) == [("\n".join(TEXTS) + "\n", True)]
    assert read(rows) == [(text, True) for text in TEXTS]


def test_parquet_gives_its_text_column_and_skips_nulls(tmp_path):
    table = pyarrow.table({"id": range(5), "body": [*TEXTS, None, " "]})
    pyarrow.parquet.write_table(table, tmp_path / "a.Parquet", row_group_size=2)
    assert read(tmp_path / "a.Parquet", "body") == [(text, True) for text in TEXTS]
    with pytest.raises(InputError, match=r"a\.Parquet, row 1 has no field 'text'.*'id', 'body'.*--text-field"):
        read(tmp_path / "a.Parquet")


def test_a_records_text_is_cleaned_like_a_files():
    assert list(record_passages({"text": "\ufeffa\r\nb\ud83d"}, "text", "")) == [("a\nb\ufffd", True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', r"line 3 has no field 'text'.*'body'.*--text-field"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": 5}', "line 1: the field 'text' holds int"),
        ("a.json", b'[{"text": "a"},\n', "line 2, item 2 is not JSON"),
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"cut short " * 50)[:-12], "Cannot read"),
        ("a.parquet", b"not parquet", "as Parquet"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path / name)
    assert name in str(error.value)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(text=st.text("ab \n", max_size=90), size=st.integers(1, 12))
def test_cutting_into_passages_loses_nothing(tmp_path, monkeypatch, text, size):
    monkeypatch.setattr("corpus.passages.TEXT_PASSAGE", size)
    (path := tmp_path / "a.txt").write_text(f"{text}\n")
    pieces = [passage.text for passage in read(path)]
    assert "".join(pieces) == f"{text}\n" and all(0 < len(piece) <= size for piece in pieces)


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize("form", ["{}\n\n{}", "[\n{},\n{}\n]\n", "[{},{}]", "{}{}"])
def test_json_gives_the_same_rows_wherever_its_reading_pauses(tmp_path, monkeypatch, form, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    rows = [{"a": [True, None, -1.5e-3, "é\U0001f600]"]}, {"b": {"c": float("-inf")}}]
    (path := tmp_path / "a.json").write_text(text := form.format(*(json.dumps(row, indent=1) for row in rows)))
    places, found = zip(*records.read_records(path, any), strict=True)
    assert list(found) == rows and f"line {text[: text.index('b')].count(chr(10))}" in places[1]


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize(
    "broken", ['{"a": "cut', '{"a": [', '{"a":', "{'a': 1}", '{"a": 1,}', "```", "null", "12 rows"]
)
def test_a_skipped_line_takes_no_other_row_with_it(tmp_path, monkeypatch, broken, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    (path := tmp_path / "a.jsonl").write_text("\n".join([broken, '{"n": 2}', broken, broken, '{"n": 5}', broken]))
    errors = []
    found = list(records.read_records(path, any, refuse=errors.append))
    assert found == [(f"{path}, line {number}", {"n": number}) for number in (2, 5)]
    assert [str(error).partition(" is ")[0] for error in errors] == [f"{path}, line {n}" for n in (1, 3, 4, 6)]


def test_the_rest_of_a_broken_list_is_never_skipped(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"n": 1}, {n: 2}, {"n": 3}]')
    with pytest.raises(InputError, match="item 2 is not JSON"):
        list(records.read_records(path, any, refuse=lambda error: None))


@pytest.mark.parametrize(
    ("name", "unit"),
    [("line.txt", "word "), ("unbroken.txt", "xxxxx"), ("a.jsonl", json_lines(["word " * 400]))],
    ids=range(3),
)
def test_a_large_file_is_read_in_little_memory(tmp_path, name, unit):
    path = tmp_path / name
    path.write_text(unit * (8_000_000 // len(unit)))
    tracemalloc.start()
    try:
        characters = sum(len(passage.text) for passage in read_passages(path, "text"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert characters > 7_900_000
    assert peak < 1_000_000


def test_only_the_last_passage_of_a_long_record_ends_the_document():
    passages = list(record_passages({"text": "word " * 50_000}, "text", ""))
    assert [passage.ends_document for passage in passages] == [False, False, True]
