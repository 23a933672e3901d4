"""A LLaMA of transformers with random weights, and its passes over random tokens."""

from typing import Any

import torch
import transformers

import frugal_opt
from frugal_opt.reports.estimate.workload import Workload


def random_llama(sizes: dict[str, Any], workload: Workload) -> Any:
    """A packed one is made a layer at a time, since the whole may not fit in 16 bits."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_dict(sizes | {"use_cache": False})
    with torch.device("meta" if workload.pack_weights else workload.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=workload.weight_dtype).train()
    if workload.pack_weights:
        for layer in [layer for layer in model.modules() if hasattr(layer, "weight")]:
            if layer.to_empty(device=workload.device).weight.ndim == 1:
                torch.nn.init.ones_(layer.weight)
            else:
                torch.nn.init.normal_(layer.weight, std=config.initializer_range)
                frugal_opt.pack_weights(layer)
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(workload.device)
    if workload.activation_checkpointing:
        model.gradient_checkpointing_enable()
    if workload.chunked_loss:
        frugal_opt.chunk_loss(model)
    return model


def random_loss(model: Any, vocabulary: int, workload: Workload) -> torch.Tensor:
    tokens = torch.randint(vocabulary, (workload.batch_size, workload.seq_len), device=workload.device)
    with torch.autocast(workload.device, torch.bfloat16, enabled=workload.dtype == "mixed"):
        return model(input_ids=tokens, labels=tokens).loss
