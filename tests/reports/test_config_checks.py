import json
import re

import pytest
import transformers

from frugal_opt.cli import main
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.reports.estimate import config_checks

TINY = PRESETS["llama-tiny"]


@pytest.fixture
def refusal(tmp_path, capsys):
    def refusal(content, *flags):
        (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
        assert main(["memory", str(tmp_path), *map(str, flags)]) == 2
        text, error = capsys.readouterr()
        assert not text and str(tmp_path) in error and len(error) < 600
        return error

    return refusal


@pytest.mark.parametrize("key", [*TINY, "num_key_value_heads", "head_dim"])
def test_a_size_is_a_whole_number_in_its_range(refusal, key):
    for value in (400_000_000, -1, 0, True, "64", 64.0, float("nan")):
        assert f"{key} is {json.dumps(value)}. It must be" in refusal(TINY | {key: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2", "n_layer": 400_000_000}, "n_layer is 400000000.* 1 to 1,000"),
        ({"model_type": "qwen2", "num_hidden_layers": -2}, "num_hidden_layers is -2"),
        ({"model_type": "t5", "num_decoder_layers": 10**9}, "num_decoder_layers is 1000000000"),
        ({"model_type": "bert", "num_labels": 10**9}, "num_labels is 1000000000"),
        ({"model_type": "swin", "depths": [2, 10**9]}, r"depths is \[2, 1000000000\]"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, r"text_config\.num_hidden_layers is"),
        ({"model_type": "llava", "text_config": {"hidden_size": -1}}, r"text_config\.hidden_size is -1"),
        ({"model_type": "llama", "hiden_size": 64}, "hiden_size is unknown, and hidden_size is not given"),
        ({"model_type": "llama", "n_layers": 2}, "n_layers is unknown, and num_hidden_layers"),
        (TINY | {"num_kv_heads": 2}, "num_kv_heads is unknown, and num_key_value_heads"),
        (TINY | {"tie_word_embedding": True}, "tie_word_embedding is unknown, and tie_word_embeddings"),
        ({"model_type": "gpt2", "n_layers": 2}, "n_layers is unknown, and n_layer "),
        ({"model_type": "mistral", "Vocab_Size": 2}, "Vocab_Size is unknown, and vocab_size"),
        ({"model_type": "gemma3", "text_config": {"hidden_sise": 64}}, r"text_config\.hidden_sise is unknown"),
        (TINY | {"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ({"model_type": ["llama"]}, "not valid"),
        ({"model_type": "lama"}, "Unrecognized model identifier: lama"),
    ],
    ids=str,
)
def test_a_wrong_size_is_named(refusal, fields, message):
    assert re.search(message, refusal(fields))


@pytest.mark.parametrize(
    "fields",
    [
        TINY | {"qk_head_dim": 32, "attn_bias": False, "mm_hidden_size": 1024, "num_key_value_groups": 1},
        {"model_type": "bloom", "n_embed": 64, "n_layer": 2, "num_attention_heads": 2},
        {"model_type": "qwen3_moe", "num_experts": 4, "max_window_layers": 48, "mtp_num_hidden_layers": 1},
        {"model_type": "gpt_oss", "experts_per_token": 4, "initial_context_length": 4096},
        {"model_type": "deepseek_v3", "ep_size": 1, "moe_layer_freq": 1, "num_nextn_predict_layers": 1},
        {"model_type": "qwen2_vl", "hidden_size": 64, "vision_config": {"in_chans": 3, "spatial_patch_size": 14}},
        {"model_type": "mistral", "original_max_position_embeddings": 4096, "embedding_size": 64},
    ],
    ids=lambda fields: fields.get("model_type", "llama"),
)
def test_a_real_key_is_no_typo(config_file, fields):
    assert config_checks.checked_fields(config_file(**fields)) == fields


def test_a_file_too_large_or_too_deep_is_refused(refusal):
    assert "larger than 10,000,000 bytes" in refusal(json.dumps(TINY) + " " * config_checks.LARGEST_FILE_BYTES)
    assert "as JSON" in refusal("[" * 100_000)
    assert "nested over 20 levels" in refusal('{"text_config":' * 500 + "1" + "}" * 500)


def test_a_model_with_too_many_parts_is_refused_while_it_is_built(refusal, monkeypatch):
    monkeypatch.setattr("frugal_opt.reports.estimate.models.MOST_MODULES", 50)
    assert "more than 50 modules" in refusal({"model_type": "gpt2", "n_layer": 1000})


def test_a_config_from_the_hub_is_checked(monkeypatch):
    config = transformers.GPT2Config(n_layer=400_000_000)
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda *_, **__: config)
    with pytest.raises(ValueError, match="owner/model is not valid: n_layer"):
        config_checks.checked_config("owner/model")


def test_the_page_never_replaces_the_config(refusal, tmp_path):
    assert "would overwrite" in refusal(TINY, "--html", tmp_path / "config.json")
    assert json.loads((tmp_path / "config.json").read_text()) == TINY


@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param(("llama", "gpt2", "t5", "mixtral", "gemma3", "llava", "lxmert", "hiera"), id="some"),
        pytest.param(None, id="all", marks=pytest.mark.slow),
    ],
)
def test_what_transformers_saves_passes_with_extra_fields(tmp_path, kinds):
    checked = 0
    for kind in kinds or transformers.CONFIG_MAPPING.keys():
        try:
            config = transformers.AutoConfig.for_model(kind)
        except Exception:  # it has no defaults, or needs another library
            continue
        fields = json.loads(config.to_json_string()) | {"n_ctx": 1024, "pretraining_tp": 1}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        assert config_checks.checked_fields(str(tmp_path)).keys() == fields.keys()
        checked += 1
    assert checked >= 8
