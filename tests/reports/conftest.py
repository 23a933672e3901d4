import functools
import json

import pytest
import torch

from frugal_opt.reports.estimate.estimator import Estimator

TINY = {
    "hidden_size": 64,
    "intermediate_size": 172,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "vocab_size": 203,
}


@pytest.fixture
def tiny_fields():
    return dict(TINY)


@pytest.fixture(scope="session")
def config_file(tmp_path_factory):
    def write(**fields):
        (path := tmp_path_factory.mktemp("model") / "config.json").write_text(json.dumps(fields))
        return str(path)

    return write


@pytest.fixture(scope="session")
def estimator_of(config_file):
    """Of the tiny LLaMA, with these fields changed."""
    return functools.cache(lambda **fields: Estimator(config_file(**TINY | fields)))


@pytest.fixture(scope="session")
def make_llama():
    import transformers

    def make(dtype=torch.float32, **fields):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**(TINY | {"use_cache": False} | fields))
        return transformers.LlamaForCausalLM._from_config(config, dtype=dtype)

    return make
