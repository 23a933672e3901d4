"""What a user would take in place of our optimizers: AdamW, bitsandbytes' 8-bit AdamW, and PEFT's LoRA."""

import math
from collections.abc import Callable

import torch
from torch import nn

from frugal_opt.reports.estimate.footprint import Costs, local_bytes, local_size
from frugal_opt.reports.estimate.skeleton import TokenBytes, layers_of
from frugal_opt.reports.estimate.workload import Workload

LORA_RANK = 16
FUSED_ADAMW, EIGHT_BIT_ADAMW, LORA = "fused AdamW", "8-bit AdamW", f"LoRA, rank {LORA_RANK}"

_STEP_COUNTER_BYTES = 4


def _fused_adamw(model: nn.Module, workload: Workload) -> Costs:
    sizes = [local_bytes(param, workload.shards) * param.requires_grad for param in model.parameters()]
    states = [2 * size + _STEP_COUNTER_BYTES if size else 0 for size in sizes]
    return Costs(sum(states), states, 0)


def _adamw(model: nn.Module, workload: Workload) -> Costs:
    sizes = [local_bytes(param, workload.shards) * param.requires_grad for param in model.parameters()]
    if workload.device == "cuda":  # the default there, foreach, takes the root of every second moment at once
        scratch = sum(sizes)
    else:  # the loop holds a root, its quotient, and the quotient of the parameter before
        scratch = max(2 * size + before for before, size in zip([0, *sizes], sizes, strict=False))
    return _fused_adamw(model, workload)._replace(step_scratch=scratch)


def _eight_bit_adamw(model: nn.Module, workload: Workload) -> Costs:
    """Two bytes a value and two scales a block. On a CPU a step works on six float32 copies."""
    sizes = [local_size(param.shape, workload.shards) * param.requires_grad for param in model.parameters()]
    states = [8 * size if size < 4096 else 2 * size + 8 * math.ceil(size / 256) for size in sizes]
    return Costs(sum(states), states, 24 * max(sizes) if workload.device == "cpu" else 0)


PEERS: dict[str, Callable[[nn.Module, Workload], Costs]] = {
    "AdamW": _adamw,
    FUSED_ADAMW: _fused_adamw,
    EIGHT_BIT_ADAMW: _eight_bit_adamw,
    LORA: _fused_adamw,
}


def with_adapters(model: nn.Module) -> nn.Module:
    """Freezes it, and gives each linear layer within the layers a pair of adapters. PEFT keeps those in float32."""
    model.requires_grad_(False)
    for part in [part for layer in layers_of(model) for part in layer.modules()]:
        if isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D":  # GPT-2's, which is stored transposed
            outputs, inputs = part.get_parameter("weight").shape[:: 1 if isinstance(part, nn.Linear) else -1]
            for name, shape in (("lora_A", (LORA_RANK, inputs)), ("lora_B", (outputs, LORA_RANK))):
                part.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta")))
    return model


def adapted_token_bytes(token: TokenBytes, model: nn.Module, workload: Workload) -> TokenBytes:
    """A frozen weight needs no input kept, but each adapter keeps its own, as a copy unless all is float32."""
    widths = [param.shape[1] for name, param in model.named_parameters() if name.endswith("lora_A")]
    if workload.dtype == "float32" or not widths:
        return token
    copies = (2 if workload.dtype == "mixed" else 4) * sum(widths) / len(layers_of(model))
    return token._replace(layer=token.layer - token.for_weights + copies)
