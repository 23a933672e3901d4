import json

import pytest
from recipe_helpers import MICRO_LLAMA

from common.errors import InputError
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.reports.estimate.config_checks import checked_config
from pretraining.model import build_skeleton, model_config
from pretraining.settings import Settings

PARAMETERS = {
    "llama-tiny": 855_936,
    "llama-60m": 58_073_600,
    "llama-130m": 134_105_856,
    "llama-350m": 367_969_280,
    "llama-1b": 1_339_082_752,
    "llama-7b": 6_738_415_616,
}


@pytest.mark.parametrize("name", PRESETS)
def test_preset_sizes(name):
    assert build_skeleton(checked_config(name.upper()).to_dict()).num_parameters() == PARAMETERS[name]


def test_a_config_is_read_from_a_file_or_a_folder(tmp_path):
    (tmp_path / "bare.json").write_text(json.dumps(MICRO_LLAMA), encoding="utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 48}))
    bare, folder = checked_config(str(tmp_path / "bare.json")), checked_config(str(tmp_path))
    assert (bare.model_type, bare.hidden_size) == ("llama", 32)
    assert (folder.model_type, folder.n_embd) == ("gpt2", 48)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "as JSON"),
        ("[]", "one JSON object"),
        ('{"hidden_size": 64}', "lacks intermediate_size"),
        (json.dumps(MICRO_LLAMA | {"num_attention_heads": 5}), "not valid"),
    ],
    ids=range(4),
)
def test_a_bad_config_is_named(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        checked_config(str(tmp_path / "bad.json"))


@pytest.mark.parametrize(
    "own", [{"num_hidden_layers": 400_000_000}, {"intermediate_size": -1}, {"head_dims": 8}], ids=str
)
def test_the_recipe_refuses_a_wrong_size(tmp_path, own):
    (tmp_path / "bad.json").write_text(json.dumps(MICRO_LLAMA | own))
    with pytest.raises(InputError, match=rf"bad\.json is not valid: {next(iter(own))} is"):
        model_config(Settings(model=str(tmp_path / "bad.json")), None)


@pytest.mark.parametrize("name", ["llama-2b", "missing.json", "/no/such/folder"])
def test_an_unknown_model_lists_the_presets(name):
    with pytest.raises(ValueError, match=r"not a preset \(llama-tiny, llama-60m.*folder\.$"):
        checked_config(name)
