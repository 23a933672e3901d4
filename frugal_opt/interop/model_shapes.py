"""Language models' shapes by name."""

import re
from typing import Any

LLAMA_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")


def _llama(*sizes: int, vocabulary: int = 32_000) -> dict[str, int]:
    return dict(zip(LLAMA_SIZES, sizes, strict=True), vocab_size=vocabulary)


# Arguments of LlamaConfig. All but the first are the models of the GaLore, FRUGAL and Subset-Norm papers.
PRESETS: dict[str, dict[str, Any]] = {
    "llama-tiny": _llama(128, 344, 4, 3, vocabulary=1024),
    "llama-60m": _llama(512, 1376, 8, 8),
    "llama-130m": _llama(768, 2048, 12, 12),
    "llama-350m": _llama(1024, 2736, 16, 24),
    "llama-1b": _llama(2048, 5461, 32, 24),
    "llama-7b": _llama(4096, 11008, 32, 32),
}


def _published(model_type: str, *sizes: int, tied: bool = False, **others: int) -> dict[str, Any]:
    names = (*LLAMA_SIZES, "num_key_value_heads", "head_dim", "vocab_size")
    return dict(zip(names, sizes, strict=True), model_type=model_type, tie_word_embeddings=tied, **others)


# The sizes in each model's config.json: width, MLP, heads, layers, key and value heads, a head's width, vocabulary.
# They serve estimates. They are no whole configs, so the recipes do not take them. A family's come by size.
PUBLISHED = {
    "llama-3.2-1b": _published("llama", 2048, 8192, 32, 16, 8, 64, 128_256, tied=True),
    "llama-3.2-3b": _published("llama", 3072, 8192, 24, 28, 8, 128, 128_256, tied=True),
    "llama-3-8b": _published("llama", 4096, 14336, 32, 32, 8, 128, 128_256),
    "llama-3-70b": _published("llama", 8192, 28672, 64, 80, 8, 128, 128_256),
    "qwen2.5-0.5b": _published("qwen2", 896, 4864, 14, 24, 2, 64, 151_936, tied=True),
    "qwen2.5-1.5b": _published("qwen2", 1536, 8960, 12, 28, 2, 128, 151_936, tied=True),
    "qwen2.5-3b": _published("qwen2", 2048, 11008, 16, 36, 2, 128, 151_936, tied=True),
    "qwen2.5-7b": _published("qwen2", 3584, 18944, 28, 28, 4, 128, 152_064),
    "qwen2.5-14b": _published("qwen2", 5120, 13824, 40, 48, 8, 128, 152_064),
    "qwen2.5-32b": _published("qwen2", 5120, 27648, 40, 64, 8, 128, 152_064),
    "qwen3-0.6b": _published("qwen3", 1024, 3072, 16, 28, 8, 128, 151_936, tied=True),
    "qwen3-1.7b": _published("qwen3", 2048, 6144, 16, 28, 8, 128, 151_936, tied=True),
    "qwen3-4b": _published("qwen3", 2560, 9728, 32, 36, 8, 128, 151_936, tied=True),
    "qwen3-8b": _published("qwen3", 4096, 12288, 32, 36, 8, 128, 151_936),
    "qwen3-14b": _published("qwen3", 5120, 17408, 40, 40, 8, 128, 151_936),
    "qwen3-32b": _published("qwen3", 5120, 25600, 64, 64, 8, 128, 151_936),
    "mistral-7b": _published("mistral", 4096, 14336, 32, 32, 8, 128, 32_768),
    "mistral-nemo-12b": _published("mistral", 5120, 14336, 32, 40, 8, 128, 131_072),
    "gemma-2-2b": _published("gemma2", 2304, 9216, 8, 26, 4, 256, 256_000, tied=True),
    "gemma-2-9b": _published("gemma2", 3584, 14336, 16, 42, 8, 256, 256_000, tied=True),
    "gemma-2-27b": _published("gemma2", 4608, 36864, 32, 46, 16, 128, 256_000, tied=True),
    "gemma-3-1b": _published("gemma3_text", 1152, 6912, 4, 26, 1, 256, 262_144, tied=True, sliding_window=512),
    "gemma-3-4b-text": _published("gemma3_text", 2560, 10240, 8, 34, 4, 256, 262_208, tied=True, sliding_window=1024),
    "gemma-3-12b-text": _published("gemma3_text", 3840, 15360, 16, 48, 8, 256, 262_208, tied=True, sliding_window=1024),
}
_SAME_SHAPES = {
    "llama-3.1-8b": "llama-3-8b",
    "llama-3.1-70b": "llama-3-70b",
    "llama-3.3-70b": "llama-3-70b",
    "mistral-7b-v0.3": "mistral-7b",
    "mistral-nemo-2407": "mistral-nemo-12b",
}


def published_shapes(name: str) -> dict[str, Any] | None:
    """Also takes the hub's name, such as meta-llama/Meta-Llama-3-8B-Instruct, whose config needs a token there."""
    bare = re.sub(r"^(meta-llama|qwen|mistralai|google)/(meta-)?|-(instruct|it|base|pt)\b", "", name.lower())
    known = {each: each for each in PUBLISHED} | _SAME_SHAPES
    return next((PUBLISHED[same] for each, same in known.items() if _spelling(each) == _spelling(bare)), None)


def _spelling(name: str) -> str:
    """llama3-8b is llama-3-8b."""
    return re.sub(r"(?<=[a-z])[-_](?=\d)", "", name).replace("_", "-")
