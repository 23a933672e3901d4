"""Reading and tokenizing cost no more than the input is large."""

import sys
import tracemalloc

import pytest
import tokenizers
import transformers
from recipe_helpers import json_lines, sentences

from common.errors import InputError
from corpus import records
from corpus.passages import read_passages
from finetuning import labelled_data, tables
from finetuning.account import Account
from finetuning.labelled_data import load_examples
from finetuning.settings import Settings


def calls_of(function, *arguments):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return calls


def test_a_folder_costs_the_same_for_each_file(tmp_path):
    def calls(count):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            for split in ("train", "dev"):
                (folder / f"{split}-{number}.csv").write_text("text,label\nfine,1\n")
        return calls_of(load_examples, Settings(data=str(folder)))

    calls(1)  # compiles the patterns
    assert calls(100) <= 4 * calls(25)


def test_a_validation_file_under_another_name_is_not_trained_on(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{name},1\n")
    (tmp_path / "held.txt").hardlink_to(tmp_path / "b.csv")
    train, _ = load_examples(Settings(data=str(tmp_path), validation=[str(tmp_path / "held.txt")]))
    assert [example.texts for example in train] == [("a",)]


def test_a_dangling_link_is_named(tmp_path):
    (tmp_path / "a.csv").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"Cannot read .*a\.csv"):
        load_examples(Settings(data=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.csv", 'text,label\n"{}",1\n'),
        ("a.tsv", 'text\tlabel\n"{}"\t1\n'),
        ("a.jsonl", '{{"text": "{}", "label": 1}}'),
    ],
)
def test_a_text_is_read_in_little_memory_up_to_the_limit(tmp_path, name, form):
    (path := tmp_path / name).write_text(form.format(text := "x" * tables.LONGEST_TEXT))
    tracemalloc.start()
    (example,) = tables.read_table(path, [("text", "label")], Account())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert example.texts == (text,)
    assert peak < 15 * len(text)
    path.write_text(form.format(text + "x"))
    with pytest.raises(InputError, match=r"line \d: column 'text' holds 1,000,001 characters.* limit is 1,000,000"):
        tables.read_table(path, [("text", "label")], Account())


def test_a_label_has_a_limit_and_an_unused_column_has_none(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"text,label,image\nx,1,{'A' * 1_000_001}\ny,{'9' * 5000},\n")
    with pytest.raises(InputError, match="line 3: column 'label' holds 5,000 characters"):
        tables.read_table(path, [("text", "label")], Account())


@pytest.mark.parametrize("value", ["[" * 100_000, "1" * 5000], ids=["nested", "digits"])
def test_json_that_python_cannot_parse_is_named(tmp_path, value):
    (path := tmp_path / "a.jsonl").write_text(f'{{"text": "x", "label": 1}}\n{{"text": {value}}}')
    with pytest.raises(InputError, match="line 2 is nested too deeply"):
        tables.read_table(path, [("text", "label")], Account())


def test_a_line_of_json_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 100_000)
    (path := tmp_path / "a.jsonl").write_text(json_lines(["four", "x" * 400_000]))
    passages = read_passages(path, "text")
    assert next(passages).text == "four"
    with pytest.raises(InputError, match="line 2 is longer than 100,000 characters"):
        next(passages)


@pytest.fixture
def tokenizer():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(sentences(50), vocab_size=300, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("seq_len", [8, 9])
def test_a_long_pair_gives_the_tokens_that_it_would_whole(tokenizer, monkeypatch, side, seq_len):
    monkeypatch.setattr(labelled_data, "_BATCH_CHARACTERS", 1000)
    tokenizer.truncation_side = side
    texts = ["", "A", *(" 日本 ".join(sentences(count, count)) for count in (1, 2, 6, 9))]
    pairs = [(first, second) for first in texts for second in texts]
    whole = tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True, max_length=seq_len)["input_ids"]
    assert [row["input_ids"] for row in labelled_data.encode(pairs, tokenizer, seq_len)] == whole


def test_what_is_cut_off_a_pair_does_not_grow_with_it(tokenizer, monkeypatch):
    results, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *a, **k: results.append(call(*a, **k)) or results[-1])

    def pieces(count):
        list(labelled_data.encode([("the moon " * count,) * 2], tokenizer, 32))
        return len(results[-1].encodings[0].overflowing)

    assert pieces(400) == pieces(100)
