"""LLaMA shapes by name."""

LLAMA_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")


def _llama(*sizes: int, vocabulary: int = 32_000) -> dict[str, int]:
    return dict(zip(LLAMA_SIZES, sizes, strict=True), vocab_size=vocabulary)


# Arguments of LlamaConfig. All but the first are the models of the GaLore, FRUGAL and Subset-Norm papers.
PRESETS: dict[str, dict[str, int]] = {
    "llama-tiny": _llama(128, 344, 4, 3, vocabulary=1024),
    "llama-60m": _llama(512, 1376, 8, 8),
    "llama-130m": _llama(768, 2048, 12, 12),
    "llama-350m": _llama(1024, 2736, 16, 24),
    "llama-1b": _llama(2048, 5461, 32, 24),
    "llama-7b": _llama(4096, 11008, 32, 32),
}
