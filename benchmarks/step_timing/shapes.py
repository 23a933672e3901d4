"""The sets of parameters that are timed. They have a LLaMA's names and shapes, and no model around them."""

import torch
from torch import nn

from frugal_opt.check import random_parameters
from frugal_opt.interop.model_shapes import LLAMA_SIZES, PRESETS

NamedParameters = list[tuple[str, nn.Parameter]]

# With no vocabulary there is no embedding and no head.
SHAPES: dict[str, dict[str, int]] = {
    "50m": dict(zip(LLAMA_SIZES, (1024, 2736, 16, 4), strict=True), vocab_size=0),
    **PRESETS,
}


def named_shapes(sizes: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """From a config's fields, in the order in which the forward pass uses them."""
    (width, mlp, heads, layers), vocabulary = (sizes[name] for name in LLAMA_SIZES), sizes["vocab_size"]
    keys = width * sizes.get("num_key_value_heads", heads) // heads
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        **{f"self_attn.{letter}_proj": (keys if letter in "kv" else width, width) for letter in "qkvo"},
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    shapes = {f"model.layers.{index}.{part}.weight": shape for index in range(layers) for part, shape in layer.items()}
    if not vocabulary:
        return shapes
    table = (vocabulary, width)
    return {"model.embed_tokens.weight": table, **shapes, "model.norm.weight": (width,), "lm_head.weight": table}


def make_parameters(name: str, device: torch.device, dtype: torch.dtype) -> NamedParameters:
    return random_parameters(named_shapes(SHAPES[name]), device, dtype)


def is_layer_matrix(name: str, param: nn.Parameter) -> bool:
    return param.ndim == 2 and ".layers." in name


def quarter_rank(named: NamedParameters) -> int:
    """The default rank of `AdamSNSM` and `GaLore` for these layers."""
    return next(min(param.shape) for name, param in named if is_layer_matrix(name, param)) // 4
