"""The model: its config, its first weights and its export."""

import copy
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from common import storage
from common.errors import InputError, explained
from corpus.batches import stable_hash
from corpus.token_cache import Corpus
from corpus.tokenization import SMALLEST_VOCABULARY, vocabulary_size
from frugal_opt.reports.estimate.config_checks import checked_config

from .settings import Settings

_STRIP_ROWS = 64
# These say how another model was stored and called, and nothing of its shape.
_NOT_INHERITED = ("quantization_config", "auto_map", "return_dict", "output_attentions", "output_hidden_states")


def model_config(settings: Settings, tokenizer: Any) -> dict[str, Any]:
    """The config of --model as plain data, fitted to the tokenizer (None for a BPE yet to be trained)."""
    with explained("Cannot use --model", kinds=ValueError):
        config = checked_config(settings.model).to_dict()
    if config["model_type"] != "llama":
        raise InputError(f"--model {settings.model} is a {config['model_type']} model. This recipe trains LLaMA only.")

    needed = SMALLEST_VOCABULARY if tokenizer is None else vocabulary_size(tokenizer)
    vocabulary = settings.vocab_size or (config["vocab_size"] if tokenizer is None else needed)
    if vocabulary < needed:
        raise InputError(f"The vocabulary has {vocabulary} entries. The tokenizer needs {needed}: raise --vocab-size.")
    return {name: value for name, value in config.items() if name not in _NOT_INHERITED} | {
        "vocab_size": vocabulary,
        "max_position_embeddings": max(config["max_position_embeddings"], settings.seq_len),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the config's are another tokenizer's
    }


def build_skeleton(config: dict[str, Any], dtype: str = "float32") -> Any:
    """The model's shapes and names, with no memory behind them."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(copy.deepcopy(config)))
    for param in model.parameters():  # `model.to` would also round the rotary frequencies
        param.data = param.data.to(getattr(torch, dtype))
    return model


@torch.no_grad()
def materialise(model: Any, seed: int, device: torch.device, offload: bool = False) -> None:
    """Give a skeleton, or this rank's shards of one, LLaMA's usual first weights.

    They are drawn in float32 on the CPU, a strip of rows at a time. So a seed gives the same weights on any device and
    any number of ranks, 16-bit weights are those rounded, and no process holds more than its share.
    """
    model.to_empty(device="cpu" if offload else device)
    _tie(model)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    for name, param in model.named_parameters():
        rows, first = _local_rows(param)
        if param.ndim == 1:
            rows.fill_(0 if name.endswith("bias") else 1)
            continue
        for start in range(first - first % _STRIP_ROWS, first + len(rows), _STRIP_ROWS):
            generator = torch.Generator().manual_seed(stable_hash(f"{seed}/{name}/{start}"))
            strip = torch.randn(_STRIP_ROWS, param.shape[1], generator=generator) * model.config.initializer_range
            low, high = max(start, first), min(start + _STRIP_ROWS, first + len(rows))
            rows[low - first : high - first] = strip[low - start : high - start]


def _tie(model: Any) -> None:
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight


def _local_rows(param: Any) -> tuple[torch.Tensor, int]:
    """The rows that this rank holds, and the first one's number. FSDP2 cuts them as `torch.chunk` does."""
    if not hasattr(param, "to_local"):
        return param, 0
    mesh = param.device_mesh
    return param.to_local(), mesh.get_local_rank() * math.ceil(len(param) / mesh.size())


def export_model(config: dict[str, Any], weights: dict[str, torch.Tensor], corpus: Corpus, folder: Path) -> None:
    """Write the whole model and its tokenizer in Hugging Face format."""
    model = build_skeleton(config)
    model.load_state_dict(weights, assign=True)
    _tie(model)
    model.config.eos_token_id = model.generation_config.eos_token_id = corpus.separator
    transformers.logging.disable_progress_bar()
    with storage.atomic(folder) as partial:
        model.save_pretrained(partial)
        shutil.copytree(corpus.folder / "tokenizer", partial, dirs_exist_ok=True)
