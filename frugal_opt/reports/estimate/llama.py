"""`LlamaForCausalLM`'s shapes and activations by formula, so that presets need no transformers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from frugal_opt.interop.model_shapes import LLAMA_SIZES
from frugal_opt.reports.estimate.config_checks import LLAMA_FLAGS, LLAMA_OPTIONAL_SIZES, checked_fields
from frugal_opt.reports.estimate.skeleton import TokenBytes
from frugal_opt.reports.estimate.workload import Workload


@dataclass
class Llama:
    """The fields are `LlamaConfig`'s, with its defaults."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    vocab_size: int = 32_000
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    notes: list[str] = field(default_factory=list)

    def _attention_widths(self) -> tuple[int, int]:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return self.num_attention_heads * head_dim, (self.num_key_value_heads or self.num_attention_heads) * head_dim

    def module(self, workload: Workload) -> nn.Module:
        width, mlp, (queries, keys) = self.hidden_size, self.intermediate_size, self._attention_widths()
        dtype = workload.weight_dtype

        def linears(bias: bool, **sizes: tuple[int, int]) -> nn.Module:
            return _named(**{name: nn.Linear(*size, bias, "meta", dtype) for name, size in sizes.items()})

        def norm() -> nn.Module:
            return nn.RMSNorm(width, device="meta", dtype=dtype)

        def layer() -> nn.Module:
            projections = {"q_proj": (width, queries), "k_proj": (width, keys), "v_proj": (width, keys)}
            return _named(
                self_attn=linears(self.attention_bias, **projections, o_proj=(queries, width)),
                mlp=linears(self.mlp_bias, gate_proj=(width, mlp), up_proj=(width, mlp), down_proj=(mlp, width)),
                input_layernorm=norm(),
                post_attention_layernorm=norm(),
            )

        table = nn.Embedding.from_pretrained(torch.empty(self.vocab_size, width, device="meta", dtype=dtype), False)
        head = nn.Linear(width, self.vocab_size, False, "meta", dtype)
        if self.tie_word_embeddings:
            head.weight = table.weight
        layers = nn.ModuleList(layer() for _ in range(self.num_hidden_layers))
        model = _named(model=_named(embed_tokens=table, layers=layers, norm=norm()), lm_head=head)
        model.get_output_embeddings = lambda: head  # type: ignore[assignment]
        return model

    def token_bytes(self, workload: Workload) -> TokenBytes:
        """With fused attention, which keeps no matrix of scores."""
        width, mlp, (queries, keys) = self.hidden_size, self.intermediate_size, self._attention_widths()
        residual, value = workload.weight_dtype.itemsize, workload.activation_dtype.itemsize

        def norm(readers: int) -> int:
            """Its float32 input, its scale, its normalised input, and its output: under autocast, once a reader."""
            return 4 * width + 4 + residual * width + value * width * (readers if workload.dtype == "mixed" else 1)

        attention = 2 * value * (queries + keys) + 4 * self.num_attention_heads
        return TokenBytes(
            layer=norm(3) + attention + norm(2) + 4 * value * mlp,
            layer_input=residual * width,
            layer_backward=residual * width + 2 * value * mlp,
            outside=norm(1) + 4 * self.vocab_size,
            vocabulary=self.vocab_size,
        )


def _named(**children: nn.Module) -> nn.Module:
    return nn.ModuleDict(children)


def plain_llama(model: str) -> Llama | None:
    """None for all but a preset or a sound LLaMA config file. transformers then reads it, or says what is wrong."""
    fields = checked_fields(model)
    return None if fields is None else from_fields(fields)


def from_fields(fields: dict[str, Any]) -> Llama | None:
    names = (*LLAMA_SIZES, *LLAMA_OPTIONAL_SIZES, *LLAMA_FLAGS)
    given = {name: fields[name] for name in names if fields.get(name) is not None}
    sound = (
        fields.get("model_type", "llama") == "llama"
        and all(name in given for name in LLAMA_SIZES)
        and all(
            type(value) is bool if name in LLAMA_FLAGS else type(value) is int and value > 0
            for name, value in given.items()
        )
        and given["hidden_size"] % given["num_attention_heads"] == 0
    )
    return Llama(**given) if sound else None
