"""Models of transformers with random weights."""

from typing import Any

import torch
import transformers

import frugal_opt


def random_model(config: Any, dtype: torch.dtype, device: Any, is_packed: bool = False) -> Any:
    """A packed one is a LLaMA, and is made a layer at a time, since the whole may not fit in 16 bits."""
    torch.manual_seed(0)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta" if is_packed else device):
        model = kind.from_config(config, dtype=dtype).train()
    if is_packed:
        for layer in [layer for layer in model.modules() if hasattr(layer, "weight")]:
            if layer.to_empty(device=device).weight.ndim == 1:
                torch.nn.init.ones_(layer.weight)
            else:
                torch.nn.init.normal_(layer.weight, std=config.initializer_range)
                frugal_opt.pack_weights(layer)
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model
