"""LLaMA shapes by name, and one way to turn a name or a file into a transformers config."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def _llama(width: int, mlp: int, heads: int, layers: int, vocabulary: int = 32_000) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }


# Arguments of LlamaConfig. All but the first are the models of the GaLore, FRUGAL and Subset-Norm papers.
PRESETS: dict[str, dict[str, int]] = {
    "llama-tiny": _llama(128, 344, 4, 3, vocabulary=1024),
    "llama-60m": _llama(512, 1376, 8, 8),
    "llama-130m": _llama(768, 2048, 12, 12),
    "llama-350m": _llama(1024, 2736, 16, 24),
    "llama-1b": _llama(2048, 5461, 32, 24),
    "llama-7b": _llama(4096, 11008, 32, 32),
}


def resolve_config(model: str | os.PathLike[str]) -> PretrainedConfig:
    """The config of a preset, a JSON file, a folder that holds `config.json`, or a model on the hub.

    A file with no `model_type` is taken for a LLaMA. No weights are read. Raises ValueError if there is no such model.
    """
    try:
        import transformers
    except ImportError as error:
        raise ImportError("Model configs need transformers: pip install 'frugal-opt[recipes]'") from error

    name = os.fspath(model)
    if name.lower() in PRESETS:
        return transformers.AutoConfig.for_model("llama", tie_word_embeddings=False, **PRESETS[name.lower()])
    path = Path(name).expanduser()
    if path.exists():
        return _read_config(path / "config.json" if path.is_dir() else path)

    unknown = f"Model {name!r} is not a preset ({', '.join(PRESETS)}), a file or a folder"
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not name.lower().endswith(".json")
    if not is_hub_name or name.lower().startswith("llama-"):
        raise ValueError(f"{unknown}.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{unknown}, and loading it from the hub failed: {error}") from error


def _read_config(path: Path) -> PretrainedConfig:
    import transformers

    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read the model config {path} as JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"The model config {path} must hold one JSON object, not a {type(fields).__name__}.")
    if "model_type" not in fields:
        # Whatever is left out would silently take its value from the 7B model.
        missing = [key for key in PRESETS["llama-tiny"] if key not in fields and key != "vocab_size"]
        if missing:
            raise ValueError(f"The model config {path} has no 'model_type' and lacks {', '.join(missing)}.")
    try:
        return transformers.AutoConfig.for_model(fields.pop("model_type", "llama"), **fields)
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"The model config {path} is not valid: {error}") from error
