"""Builds a model on the meta device: a LLaMA or its kin with torch alone, and any other with transformers."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_module_registration_hook

from frugal_opt.interop.model_shapes import LLAMA_SIZES, PUBLISHED, published_shapes
from frugal_opt.reports.estimate.config_checks import checked_config, checked_fields, in_brief

# Each architecture has its own names for how many parts it has, so no check of the config can know them all.
MOST_MODULES = 100_000


def builder_of(model: str, is_classifier: bool) -> Callable[[torch.dtype], nn.Module]:
    fields = checked_fields(model)
    shapes = published_shapes(model) if fields is None else _plain_llama(fields)
    if shapes and not is_classifier:
        return lambda dtype: Llama(Shapes(**shapes), dtype)
    return functools.partial(_from_transformers, model, checked_config(model, PUBLISHED), is_classifier)


def _plain_llama(fields: dict[str, Any]) -> dict[str, Any] | None:
    """None for all else. transformers then reads it, or says what is wrong."""
    given = {name: fields[name] for name in Shapes._fields if fields.get(name) is not None}
    is_llama = given.get("model_type", "llama") == "llama" and all(name in given for name in LLAMA_SIZES)
    is_causal = "CausalLM" in str(fields.get("architectures") or "CausalLM")
    is_sound = all(type(value) is type(Shapes._field_defaults.get(name, 0)) for name, value in given.items())
    is_plain = is_llama and is_causal and is_sound
    return given if is_plain and not given["hidden_size"] % given["num_attention_heads"] else None


def _from_transformers(name: str, config: Any, is_classifier: bool, dtype: torch.dtype) -> nn.Module:
    import transformers

    config, built = copy.deepcopy(config), itertools.count(1)
    config.use_cache = config.get_text_config().use_cache = False
    uses = ("ImageTextToText", "CausalLM", "Seq2SeqLM")
    if is_classifier:
        uses, config.architectures, config.pad_token_id = ("SequenceClassification",), None, 0  # type: ignore[assignment]
    kinds = [getattr(transformers, f"AutoModelFor{use}") for use in uses]
    kind = next((kind for kind in kinds if type(config) in kind._model_mapping), transformers.AutoModel)

    def count(*_: Any) -> None:
        if next(built) > MOST_MODULES:
            raise ValueError(f"it has more than {MOST_MODULES:,} modules. Check its numbers of layers and experts.")

    try:
        with torch.device("meta"), register_module_module_registration_hook(count):
            if declared := getattr(transformers, str((config.architectures or [""])[0]), None):
                return declared._from_config(config, dtype=dtype).train()
            return kind.from_config(config, dtype=dtype, trust_remote_code=False).train()
    except Exception as error:  # each architecture checks its config in its own way
        raise ValueError(f"transformers cannot build the model {name!r}: {in_brief(error)}") from error


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules: one list for a decoder, two for an encoder and a decoder."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in layers_of(child)]


def add_adapters(model: nn.Module, rank: int) -> None:
    """As PEFT's LoRA does to each linear layer but the head. It keeps adapters in float32."""

    def adapted(part: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        change = functional.linear(functional.linear(inputs[0].float(), part.lora_A), part.lora_B)
        return (output + change * 2).to(output.dtype)

    model.requires_grad_(False)
    for part in [part for layer in layers_of(model) for part in layer.modules()]:
        if isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D":  # GPT-2's, which is stored transposed
            outputs, inputs = part.get_parameter("weight").shape[:: 1 if isinstance(part, nn.Linear) else -1]
            for name, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
                part.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta")))
            part.register_forward_hook(adapted)


class Shapes(NamedTuple):
    """Fields of `LlamaConfig`. Mistral, Qwen and Gemma differ in biases, norms and attention."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    vocab_size: int = 32_000
    num_key_value_heads: int = 0
    head_dim: int = 0
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    model_type: str = "llama"
    sliding_window: int = 0  # of five in six of Gemma 3's layers


class Llama(nn.Module):
    """It has the parameters of transformers' model, and makes tensors of the same sizes. Their values mean nothing."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        super().__init__()
        self.shapes, width, self.model = shapes, shapes.hidden_size, nn.Module()
        with torch.device("meta"):
            self.model.embed_tokens = table = nn.Embedding.from_pretrained(torch.empty(shapes.vocab_size, width), False)
            self.model.layers = nn.ModuleList(_Layer(shapes) for _ in range(shapes.num_hidden_layers))
            self.model.norm, self.lm_head = _Norm(width, shapes), nn.Linear(width, shapes.vocab_size, False)
        self.to(dtype)
        if shapes.tie_word_embeddings:
            self.lm_head.weight = table.weight

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, input_ids: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        model: Any = self.model
        hidden, length = model.embed_tokens(input_ids), input_ids.shape[1]
        slides = self.shapes.model_type == "gemma3_text" and self.shapes.sliding_window <= length
        mask = torch.ones(length, length, dtype=torch.bool) if slides else None
        for number, layer in enumerate(model.layers, 1):
            hidden = layer(hidden, mask if number % 6 else None)
        logits = self.lm_head(model.norm(hidden))
        if self.shapes.model_type == "gemma2":
            logits = logits.tanh() * 30
        return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


class _Norm(nn.Module):
    def __init__(self, size: int, shapes: Shapes) -> None:
        super().__init__()
        self.weight, self.is_gemma = nn.Parameter(torch.empty(size)), shapes.model_type.startswith("gemma")

    def forward(self, hidden: Tensor) -> Tensor:
        wide = hidden.float()
        wide = wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()
        return (wide * self.weight.float()).to(hidden.dtype) if self.is_gemma else self.weight * wide.to(hidden.dtype)


class _Layer(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        width, inner, heads, kind = *shapes[:3], shapes.model_type
        self.head_dim, self.caps_scores = shapes.head_dim or width // heads, kind == "gemma2"
        queries, keys = heads * self.head_dim, (shapes.num_key_value_heads or heads) * self.head_dim
        self.self_attn, self.mlp = nn.ModuleDict(), nn.ModuleDict()
        for name, size in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
            self.self_attn[name] = nn.Linear(width, size, shapes.attention_bias or kind == "qwen2")
        self.self_attn["o_proj"] = nn.Linear(queries, width, shapes.attention_bias)
        for name in ("q_norm", "k_norm"):
            self.self_attn[name] = _Norm(self.head_dim, shapes) if kind in ("qwen3", "gemma3_text") else nn.Identity()
        for name in ("gate_proj", "up_proj"):
            self.mlp[name] = nn.Linear(width, inner, shapes.mlp_bias)
        self.mlp["down_proj"] = nn.Linear(inner, width, shapes.mlp_bias)
        places = ("input", "post_attention", *("pre_feedforward", "post_feedforward") * kind.startswith("gemma"))
        self.norms: Any = [_Norm(width, shapes) for _ in places]
        for place, norm in zip(places, self.norms, strict=True):
            self.add_module(f"{place}_layernorm", norm)
        if len(places) == 2:
            self.norms = [self.norms[0], nn.Identity(), self.norms[1], nn.Identity()]

    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        hidden = hidden + self.norms[1](self._attend(self.norms[0](hidden), mask))
        normed, (gate, up, down) = self.norms[2](hidden), self.mlp.values()
        return hidden + self.norms[3](down(functional.silu(gate(normed)) * up(normed)))

    def _attend(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        *projections, output, query_norm, key_norm = self.self_attn.values()
        query, key, value = (each(hidden).unflatten(2, (-1, self.head_dim)).transpose(1, 2) for each in projections)
        query, key = (each + each.flip(3) for each in (query_norm(query), key_norm(key)))  # as the rotation does
        if self.caps_scores or mask is not None:
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        if self.caps_scores:  # which fused attention cannot
            mixed = ((query @ key.mT).tanh() * 50).softmax(3, torch.float32).to(query.dtype) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return output(mixed.transpose(1, 2).flatten(2))
