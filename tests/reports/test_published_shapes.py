"""The models that are known by name have the parameters and the activations of the real ones."""

import itertools
import json

import pytest
import torch

from frugal_opt.interop.model_shapes import PUBLISHED, published_shapes
from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.models import builder_of
from frugal_opt.reports.estimate.workload import Workload

# As counted in the published weights, with a tied table once.
PARAMETERS = {
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.2-3b": 3_212_749_824,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-3b": 3_085_938_688,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "qwen2.5-32b": 32_763_876_352,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "mistral-7b": 7_248_023_552,
    "mistral-nemo-12b": 12_247_782_400,
    "gemma-2-2b": 2_614_341_888,
    "gemma-2-9b": 9_241_705_984,
    "gemma-2-27b": 27_227_128_320,
    "gemma-3-1b": 999_885_952,
    "gemma-3-4b-text": 3_880_263_168,
    "gemma-3-12b-text": 11_766_034_176,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_parameter_count(name):
    assert Estimator(name).parameters == PARAMETERS[name]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("meta-llama/Meta-Llama-3-8B-Instruct", "llama-3-8b"),
        ("meta-llama/Llama-3.1-8B", "llama-3-8b"),
        ("Llama3-8B", "llama-3-8b"),
        ("Qwen/Qwen3-0.6B-Base", "qwen3-0.6b"),
        ("qwen-2.5-7b", "qwen2.5-7b"),
        ("mistralai/Mistral-7B-Instruct-v0.3", "mistral-7b"),
        ("google/gemma-2-9b-it", "gemma-2-9b"),
        ("mistralai/Mistral-7B-v0.1", None),  # it has a smaller vocabulary
        ("google/gemma-3-4b-it", None),  # it has a vision tower
        ("someone/Llama-3-8B", None),
    ],
)
def test_other_spellings(spelling, name):
    assert published_shapes(spelling) == PUBLISHED.get(name)


def test_a_folder_of_the_same_name_comes_first(tmp_path, monkeypatch, tiny_fields):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3-8b").mkdir()
    (tmp_path / "qwen3-8b" / "config.json").write_text(json.dumps(tiny_fields))
    assert Estimator("qwen3-8b").parameters < 10**6


GEMMA_2 = pytest.param("gemma2", marks=pytest.mark.needs_torch("2.11", "a transformers whose Gemma 2 caps its scores"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mistral", GEMMA_2, "gemma3_text"])
def test_a_known_family_is_as_transformers_builds_it(model_type, tiny_fields, config_file, monkeypatch):
    fields = tiny_fields | {"num_hidden_layers": 6, "num_key_value_heads": 2, "head_dim": 32, "model_type": model_type}
    fields |= (
        {"tie_word_embeddings": True} | {"sliding_window": 64}
        if model_type == "gemma3_text"
        else {"tie_word_embeddings": False}
    )
    monkeypatch.setitem(PUBLISHED, "known", fields)
    monkeypatch.setattr("frugal_opt.reports.estimate.models._plain_llama", lambda _: None)
    names = "known", config_file(**fields)
    ours, theirs = (builder_of(name, False)(torch.float32).named_parameters() for name in names)
    assert [(name, each.shape) for name, each in ours] == [(name, each.shape) for name, each in theirs]
    ours, theirs = (Estimator(name).estimate("LeanAdamW", Workload("bfloat16", seq_len=256)) for name in names)
    assert ours.peak_bytes == pytest.approx(theirs.peak_bytes, rel=0.02)


def test_every_weight_of_llama_3_8b_trains_in_23_gb_at_any_effective_batch():
    from common.flags import presets

    preset, estimator = presets("finetune")["7b-24gb"], Estimator("llama-3-8b")
    switches = {name: preset[name] for name in ("step_in_backward", "activation_checkpointing", "chunked_loss")}
    for batch_size, passes in itertools.product((1, preset["batch_size"]), (1, 8, 512)):
        sizes = {"batch_size": batch_size, "seq_len": 2048 // batch_size, "grad_accumulation": passes}
        report = estimator.estimate(preset["optimizer"], Workload(preset["weights_dtype"], **switches, **sizes))
        assert report.largest.weights == 2 * 8_030_261_248
        assert report.peak_bytes <= 19e9 + 8_030_261_248 / 2  # with its correction
