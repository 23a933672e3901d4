"""The sets of parameters that are timed. They have a LLaMA's names and shapes, and no model around them."""

import torch
from torch import nn

from frugal_opt.interop.model_shapes import PRESETS

NamedParameters = list[tuple[str, nn.Parameter]]

# Width, MLP width, layers and vocabulary. With no vocabulary there is no embedding and no head.
SHAPES: dict[str, tuple[int, int, int, int]] = {
    "50m": (1024, 2736, 4, 0),
    "500m": (1024, 2736, 40, 0),
    **{
        name: (preset["hidden_size"], preset["intermediate_size"], preset["num_hidden_layers"], preset["vocab_size"])
        for name, preset in PRESETS.items()
    },
}


def named_shapes(name: str) -> dict[str, tuple[int, ...]]:
    width, mlp, layers, vocabulary = SHAPES[name]
    layer: dict[str, tuple[int, ...]] = {
        **{f"self_attn.{letter}_proj": (width, width) for letter in "qkvo"},
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {f"model.layers.{index}.{part}.weight": shape for index in range(layers) for part, shape in layer.items()}
    if not vocabulary:
        return shapes
    table = (vocabulary, width)
    return {"model.embed_tokens.weight": table, **shapes, "model.norm.weight": (width,), "lm_head.weight": table}


def make_parameters(name: str, device: torch.device, dtype: torch.dtype) -> NamedParameters:
    """Seeded weights, each with a gradient of full rank."""
    generator = torch.Generator(device).manual_seed(0)
    named = []
    for key, shape in named_shapes(name).items():
        param = nn.Parameter(torch.empty(shape, device=device, dtype=dtype).uniform_(-0.03, 0.03, generator=generator))
        param.grad = torch.empty_like(param).uniform_(-0.01, 0.01, generator=generator)
        named.append((key, param))
    return named


def is_layer_matrix(name: str, param: nn.Parameter) -> bool:
    return param.ndim == 2 and ".layers." in name


def quarter_rank(named: NamedParameters) -> int:
    """The default rank of `AdamSNSM` and `GaLore` for these layers."""
    return next(min(param.shape) for name, param in named if is_layer_matrix(name, param)) // 4
