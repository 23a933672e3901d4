import gzip
from pathlib import Path

import pytest
from recipe_helpers import json_lines, sentences

from common.errors import InputError
from common.storage import OUTPUT_MARKER
from corpus import sources
from corpus.discovery import find_files, standard_library_files
from corpus.sources import open_source
from corpus.token_cache import Corpus
from pretrain_llama import pretrain


def make(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("some text")


def texts(source, split):
    return [passage.text for passage in source.passages(split)]


@pytest.mark.parametrize(
    ("train", "validation", "ignored"),
    [
        (["c4-train.00000-of-01024.json.gz"], ["c4-validation.00000-of-00008.json.gz"], []),
        (["a.txt", "B.TXT"], ["My Val.txt"], ["README.md", "test.txt", ".hidden.txt", "__MACOSX/a.txt", "a.png"]),
        (["train/dev-diary.txt"], ["valid/0.txt"], []),
        (["train_1.parquet"], ["test_1.parquet"], []),
        (["devil.txt", "interval.txt", "latest.txt"], [], [f"run/{OUTPUT_MARKER}", "run/metrics.jsonl"]),
    ],
)
def test_splits_are_found_by_name(tmp_path, train, validation, ignored):
    root = tmp_path / "test data"  # the folder's own name says nothing about its files
    make(root, train + validation + ignored)
    files = find_files(root)
    assert files.train == [root / name for name in train]
    assert files.validation == [root / name for name in validation]


def test_a_link_back_to_the_folder_is_read_once(tmp_path):
    make(tmp_path, ["a.txt"])
    (tmp_path / "again").symlink_to(tmp_path)
    assert find_files(tmp_path).train == [tmp_path / "a.txt"]


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "is empty"), (["a.pdf"], r"no data files, only a\.pdf"), (["val.txt"], r"only validation.*val\.txt")],
)
def test_a_folder_without_training_text_is_named(tmp_path, names, message):
    make(tmp_path, names)
    with pytest.raises(InputError, match=message) as error:
        open_source(str(tmp_path), None, "text")
    assert str(tmp_path) in str(error.value)


@pytest.mark.parametrize("data", ["novles", "data/novles", "other/train.jsonl", "/no/such", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.load_dataset", None)
    Path("data").mkdir()
    with pytest.raises(InputError, match="no such file or folder"):
        open_source(data, None, "text")


def test_the_held_out_split_is_disjoint_and_bounded(tmp_path, monkeypatch):
    records = [f"record {index:03d}" for index in range(200)]
    (tmp_path / "a.jsonl").write_text(json_lines(records))
    source = open_source(str(tmp_path), None, "text")
    assert texts(source, "validation") == records[1::20]
    assert sorted(texts(source, "train") + texts(source, "validation")) == records
    monkeypatch.setattr(sources, "HOLD_OUT_LIMIT", 30)
    assert texts(source, "validation") == records[1:60:20]
    assert sorted(texts(source, "train") + texts(source, "validation")) == records


def test_the_default_text_is_the_standard_library_alone():
    files = standard_library_files().train
    assert "argparse.py" in {file.name for file in files}
    assert not any("site-packages" in file.parts for file in files)
    assert next(open_source(None, None, "text").passages("train")).text[:20] in files[0].read_text()


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/c4-train.*.json.gz}
  - {split: validation, path: en/c4-validation.*.json.gz}
- config_name: lone
  data_files:
  - {split: train, path: en/c4-train.00000.json.gz}
---
"""


@pytest.fixture
def local_c4(tmp_path, monkeypatch):
    """A folder laid out like the hub's allenai/c4, which `datasets` loads under that name with no network."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "allenai" / "c4"
    (folder / "en").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for name, seed in (("train.00000", 0), ("validation.00000", 1)):
        (folder / "en" / f"c4-{name}.json.gz").write_bytes(gzip.compress(json_lines(sentences(400, seed)).encode()))
    return folder


def test_c4_is_streamed_with_its_own_validation_split(local_c4):
    source = open_source("c4", None, "text")
    assert source.description.startswith("allenai/c4 (en): streamed") and source.streamed
    assert texts(source, "train") == sentences(400, 0)
    assert texts(source, "validation") == sentences(400, 1)


def test_a_hub_data_set_without_validation_has_some_held_out(local_c4):
    assert texts(open_source("hf:allenai/c4", "lone", "text"), "validation") == sentences(400, 0)[1::20]


@pytest.mark.parametrize(("config", "field", "message"), [("en", "body", "no field 'body'"), ("xx", "text", "'xx'")])
def test_a_wrong_hub_field_or_config_is_named(local_c4, config, field, message):
    with pytest.raises(InputError, match=message):
        open_source("c4", config, field)


def test_a_run_streams_no_more_than_it_needs(local_c4, micro, tmp_path, monkeypatch, no_plots):
    (local_c4 / "en" / "c4-train.00001.json.gz").write_bytes(gzip.compress(json_lines(["later"], "other").encode()))
    monkeypatch.setattr("corpus.tokenization.SMALLEST_SAMPLE", 0)
    monkeypatch.setattr("corpus.tokenization.SAMPLE_CHARACTERS_PER_ENTRY", 10)
    monkeypatch.setattr("corpus.token_cache._BATCH_CHARACTERS", 500)
    (summary,) = pretrain("run", **micro | {"data": "c4", "cache_dir": "cache"})
    (entry,) = Path("cache").glob("*/corpus.json")
    assert Corpus.load(entry.parent).counts == {"train": 9 * 4 * 16 + 1, "validation": 65}
    assert summary["validation_perplexity"] < summary["initial_perplexity"]
    # The second shard is broken, so the run above never reached it.
    with pytest.raises(InputError, match="allenai/c4"):
        texts(open_source("c4", None, "text"), "train")
