"""The shapes and activations of LLaMA and its kin by formula, so that a model's name needs no transformers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from frugal_opt.interop.model_shapes import LLAMA_SIZES, published_shapes
from frugal_opt.reports.estimate.config_checks import LLAMA_FLAGS, LLAMA_OPTIONAL_SIZES, checked_fields
from frugal_opt.reports.estimate.skeleton import TokenBytes
from frugal_opt.reports.estimate.workload import Workload


@dataclass
class Llama:
    """The fields are `LlamaConfig`'s, with its defaults. Mistral, Qwen and Gemma differ in biases and norms."""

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
    model_type: str = "llama"
    notes: list[str] = field(default_factory=list)

    model_class = "AutoModelForCausalLM"
    can_chunk_loss = True

    @property
    def _is_gemma(self) -> bool:
        """It has a norm after attention and MLP too, and each of its norms multiplies in float32."""
        return self.model_type.startswith("gemma")

    @property
    def _norms_heads(self) -> bool:
        return self.model_type in ("qwen3", "gemma3_text")

    def _attention_widths(self) -> tuple[int, int]:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return self.num_attention_heads * head_dim, (self.num_key_value_heads or self.num_attention_heads) * head_dim

    def module(self, workload: Workload) -> nn.Module:
        width, mlp, (queries, keys) = self.hidden_size, self.intermediate_size, self._attention_widths()
        dtype = workload.weight_dtype

        def linears(bias: bool, **sizes: tuple[int, int]) -> dict[str, nn.Module]:
            return {name: nn.Linear(*size, bias, "meta", dtype) for name, size in sizes.items()}

        def norms(size: int, *names: str) -> dict[str, nn.Module]:
            return {name: nn.RMSNorm(size, device="meta", dtype=dtype) for name in names}

        def layer() -> nn.Module:
            projections = {"q_proj": (width, queries), "k_proj": (width, keys), "v_proj": (width, keys)}
            attention = _named(
                **linears(self.attention_bias or self.model_type == "qwen2", **projections),
                **linears(self.attention_bias, o_proj=(queries, width)),
                **norms(queries // self.num_attention_heads, *("q_norm", "k_norm") * self._norms_heads),
            )
            gated = linears(self.mlp_bias, gate_proj=(width, mlp), up_proj=(width, mlp), down_proj=(mlp, width))
            around_mlp = ("pre_feedforward_layernorm", "post_feedforward_layernorm") * self._is_gemma
            own_norms = norms(width, "input_layernorm", "post_attention_layernorm", *around_mlp)
            return _named(self_attn=attention, mlp=_named(**gated), **own_norms)

        table = nn.Embedding.from_pretrained(torch.empty(self.vocab_size, width, device="meta", dtype=dtype), False)
        head = nn.Linear(width, self.vocab_size, False, "meta", dtype)
        if self.tie_word_embeddings:
            head.weight = table.weight
        layers = nn.ModuleList(layer() for _ in range(self.num_hidden_layers))
        model = _named(model=_named(embed_tokens=table, layers=layers, **norms(width, "norm")), lm_head=head)
        model.get_output_embeddings = lambda: head  # type: ignore[assignment]
        return model

    def token_bytes(self, workload: Workload) -> TokenBytes:
        """Fused attention keeps no matrix of scores. Gemma 2 caps them, so transformers gives it none."""
        width, mlp, (queries, keys) = self.hidden_size, self.intermediate_size, self._attention_widths()
        residual, value = workload.weight_dtype.itemsize, workload.activation_dtype.itemsize

        def normalised(size: int, itemsize: int) -> int:
            """Beside its float32 input, a norm keeps this for its gain's gradient."""
            return size * (4 if self._is_gemma else itemsize)

        def output(readers: int) -> int:
            """Under autocast, a norm's output is copied for each layer that reads it."""
            return value * width * (readers if workload.dtype == "mixed" else 1)

        norms, in_heads = 4 if self._is_gemma else 2, (queries + keys) * self._norms_heads
        attention = 2 * value * (queries + keys) + 4 * self.num_attention_heads
        scores = self.num_attention_heads * workload.seq_len * (self.model_type == "gemma2")
        if scores:  # the cap's result, the softmax and its copy in 16 bits. Keys and values are repeated for each head
            attention = 4 * value * queries + scores * (value + 4 + value % 4)
        gains = norms * normalised(width, residual) + normalised(in_heads, value)
        for_weights = gains + output(3) + output(2) + value * mlp
        return TokenBytes(
            layer=norms * (4 * width + 4) + 4 * in_heads + attention + 3 * value * mlp + for_weights,
            layer_input=residual * width,
            layer_backward=residual * width + max(2 * value * mlp, 8 * scores),
            for_weights=for_weights,
            outside=4 * width + 4 + normalised(width, residual) + output(1),
            logits=(4 + value * (self.model_type == "gemma2")) * self.vocab_size,
            vocabulary=self.vocab_size,
            width=width,
        )


def _named(**children: nn.Module) -> nn.Module:
    return nn.ModuleDict(children)


def plain_llama(model: str) -> Llama | None:
    """None for all but a known name or a sound LLaMA config file. transformers then reads it, or says what is wrong."""
    if (fields := checked_fields(model)) is not None:
        return from_fields(fields)
    shapes = published_shapes(model)
    return Llama(**shapes) if shapes else None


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
