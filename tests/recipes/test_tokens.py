import json
import os
from contextlib import nullcontext

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from recipe_helpers import json_lines, sentences

from common.errors import InputError
from common.run_folder import RunFolder
from corpus import token_cache
from corpus.batches import shuffled_index, training_batch, validation_batches
from corpus.sources import open_source
from corpus.token_cache import Corpus, tokenize_once
from corpus.tokenization import END_OF_TEXT, load_tokenizer, sample_text
from pretraining.preparation import open_run


def tokenize(path, cache, tokenizer=None, vocabulary=280, field="text"):
    return tokenize_once(open_source(str(path), None, field), tokenizer, vocabulary, {"train": 5}, cache)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text(json_lines([*sentences(30), f"日本語 spells {END_OF_TEXT}"]))
    (tmp_path / "data" / "val.jsonl").write_text(json_lines(sentences(5, seed=1)))
    return tmp_path / "data"


def test_tokens_decode_to_the_text_with_one_separator_a_document(data, tmp_path):
    corpus = tokenize(data, tmp_path / "cache")
    tokenizer = load_tokenizer(str(corpus.folder / "tokenizer"))
    ids = corpus.tokens("train")
    assert isinstance(ids, np.memmap)
    assert tokenizer.decode(ids.tolist()) == END_OF_TEXT.join([*sentences(30), f"日本語 spells {END_OF_TEXT}", ""])
    assert (ids == corpus.separator).sum() == 31
    assert len(tokenizer) == 280


def test_the_cache_is_keyed_on_content_and_tokenizer(data, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    first = tokenize(data, cache)
    moved = data.rename(tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.delattr(token_cache, "_build")
        assert tokenize(moved, cache) == first
    others = [tokenize(moved, cache, vocabulary=270), tokenize(moved, cache, transformers.ByT5Tokenizer())]

    file = moved / "train.jsonl"
    before = file.stat()
    file.write_text(file.read_text().replace("cat", "rat"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # same size, same time
    others.append(tokenize(moved, cache))
    assert len({corpus.digest for corpus in [first, *others]}) == 4


def test_a_rebuilt_cache_has_the_same_tokens(data, tmp_path):
    assert tokenize(data, tmp_path / "one").digest == tokenize(data, tmp_path / "two").digest


def test_a_cache_inside_the_data_folder_is_not_read_as_text(data):
    assert tokenize(data, data) == tokenize(data, data)


def test_a_failed_build_leaves_no_entry(data, tmp_path):
    (data / "val.jsonl").write_text(json_lines(sentences(5)) + "{broken")
    with pytest.raises(InputError, match="line 6"):
        tokenize(data, tmp_path / "cache")
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


def test_a_damaged_entry_is_named(data, tmp_path):
    corpus = tokenize(data, tmp_path / "cache")
    os.truncate(corpus.folder / "train.bin", 10)
    with pytest.raises(InputError, match=f"{corpus.folder.name} is damaged.*Delete it"):
        tokenize(data, tmp_path / "cache")


def test_a_large_vocabulary_keeps_its_ids_and_its_truncation_is_ignored(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "big": 70_000}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.enable_truncation(2)
    (tmp_path / "a.txt").write_text("a big big a")
    corpus = tokenize(tmp_path / "a.txt", tmp_path / "c", transformers.PreTrainedTokenizerFast(tokenizer_object=words))
    assert corpus.tokens("train").tolist() == [1, 70_000, 70_000, 1]


def test_the_bpe_sample_is_bounded_and_spread_over_the_corpus():
    sample = sample_text((f"{index:05d}" for index in range(10_000)), budget=500, read_all=True)
    assert 250 <= sum(map(len, sample)) <= 500
    assert int(sample[0]) == 0 and int(sample[-1]) > 9_800
    assert len(set(np.diff([int(text) for text in sample]))) == 1


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.text("ab", max_size=3))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled_index(index, count, key) for index in range(count)) == list(range(count))


@pytest.fixture
def counting(tmp_path):
    """A corpus whose every token is its own position."""
    counts = {"train": 401, "validation": 101}
    for split, count in counts.items():
        np.arange(count, dtype="<u2").tofile(tmp_path / f"{split}.bin")
    return Corpus(tmp_path, "<u2", counts, "", None)


def test_each_pass_predicts_every_token_once_in_a_new_order(counting):
    passes = [torch.cat([training_batch(counting, 0, step, 8, 10) for step in range(s, s + 5)]) for s in (0, 5)]
    for windows in passes:
        assert sorted(windows[:, 1:].flatten().tolist()) == list(range(1, 401))
    assert not torch.equal(*passes)


def test_a_batch_depends_on_seed_and_step_alone(counting):
    batch = training_batch(counting, 3, 7, 8, 10)
    torch.rand(1), np.random.rand(), training_batch(counting, 3, 2, 8, 10)
    assert torch.equal(batch, training_batch(counting, 3, 7, 8, 10))
    assert not torch.equal(batch, training_batch(counting, 4, 7, 8, 10))


def test_validation_is_spread_over_its_text_and_fits_a_short_one(counting):
    assert torch.cat(list(validation_batches(counting, 50, 2, 10)))[:, 0].tolist() == [0, 20, 40, 60, 80]
    assert [tuple(batch.shape) for batch in validation_batches(counting, 10**6, 4, 256)] == [(1, 101)]


def adding_a_space():
    """As Mistral's does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate("$▁\nab")}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$")


@pytest.mark.parametrize(
    "text", ["ab ba\n" * 2000, " ab\n" * 2000, "ab " * 2000 + "a\n"], ids=["lines", "indented", "one"]
)
def test_a_long_document_has_the_tokens_of_the_whole_text(text, tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "_BATCH_CHARACTERS", 3000)
    (tmp_path / "data").mkdir()
    for name in ("train-1", "train-2", "val"):
        (tmp_path / "data" / f"{name}.txt").write_text(text)
    corpus = tokenize(tmp_path / "data", tmp_path / "cache", tokenizer := adding_a_space())
    assert corpus.tokens("train").tolist() == [*tokenizer.encode(text), corpus.separator] * 2


def test_an_entry_holds_the_chat_template_of_the_tokenizer_that_asks(data, tmp_path):
    folders = []
    for template in (None, "{{ messages }}", None, "{{ messages }}"):
        (tokenizer := adding_a_space()).chat_template = template
        folders.append(tokenize(data, tmp_path / "cache", tokenizer).folder)
        assert load_tokenizer(str(folders[-1] / "tokenizer")).chat_template == template
    assert folders[:2] == folders[2:]


@pytest.mark.parametrize("version", [2, 3])
def test_only_a_run_that_had_the_added_spaces_goes_on_with_other_tokens(micro, tmp_path, capsys, version):
    (tmp_path / "text.txt").write_text("ab ba\n" * 2000)
    adding_a_space().save_pretrained(tmp_path / "tokenizer")
    own = {"data": str(tmp_path / "text.txt"), "tokenizer": str(tmp_path / "tokenizer"), "vocab_size": None}
    run = RunFolder(tmp_path / "run")
    with open_run(run, {name: value for name, value in (micro | own).items() if value is not None}, resume=False):
        stored = json.loads((path := run.path / "settings.json").read_text())
    path.write_text(json.dumps(stored | {"format_version": version, "tokens": {"cache_entry": "gone", "digest": "0"}}))
    with pytest.raises(InputError, match="has changed") if version == 3 else nullcontext(), open_run(run, {}, True):
        assert "are not those that the run began with" in capsys.readouterr().out
