"""LeanMuon steps a fused matrix as it would step its parts."""

import copy

import pytest
import torch
from core.support import noise
from torch import nn

import frugal_opt

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 40, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 48, "num_key_value_heads": 4}


def hub(family, **sizes):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES | sizes))


def outputs(*sizes, repeats=1):
    """The part that each output belongs to."""
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).repeat(repeats)


# The model, the end of the weight's name, its dimension of outputs and their parts.
FUSED = {
    "GPT-2": (lambda: hub("gpt2"), "c_attn.weight", 1, outputs(64, 64, 64)),
    "torch": (lambda: nn.TransformerEncoderLayer(64, 4, 96), "in_proj_weight", 0, outputs(64, 64, 64)),
    "Phi-3 qkv": (
        lambda: hub("phi3", intermediate_size=80, num_key_value_heads=2),
        "qkv_proj.weight",
        0,
        outputs(64, 32, 32),
    ),
    "Phi-3 MLP": (lambda: hub("phi3", intermediate_size=80), "gate_up_proj.weight", 0, outputs(80, 80)),
    "Mixtral": (lambda: hub("mixtral", **EXPERTS), "gate_up_proj", 1, outputs(48, 48)),
    "Llama 4": (lambda: hub("llama4_text", **EXPERTS, head_dim=16), "experts.gate_up_proj", 2, outputs(48, 48)),
    "gpt-oss": (lambda: hub("gpt_oss", **EXPERTS, head_dim=16), "gate_up_proj", 2, outputs(1, 1, repeats=48)),
    "NeoX": (
        lambda: hub("gpt_neox", intermediate_size=80),
        "query_key_value.weight",
        0,
        outputs(16, 16, 16, repeats=4),
    ),
}
NEEDS_THE_MODULE = ("gpt-oss", "NeoX")


def step_of(weight, params, gradient, **options):
    optimizer = frugal_opt.LeanMuon(params, lr=1.0, weight_decay=0, state_bits=32, **options)
    weight, optimizer = copy.deepcopy((weight, optimizer))  # a copy must know the parts too
    weight.data.zero_()
    for step in range(2):
        weight.grad = gradient.roll(step * (gradient.ndim == 3), 0)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize(
    ("case", "is_bare"),
    [(case, is_bare) for case in FUSED for is_bare in (False, True)[: 2 - (case in NEEDS_THE_MODULE)]],
)
def test_each_part_takes_the_step_of_a_matrix_of_its_own(case, is_bare, float32_products):
    make, ending, dim, labels = FUSED[case]
    model = make()
    weight = next(param for name, param in model.named_parameters() if name.endswith(ending))
    sizes = (10.0**labels).view([-1 if each == dim else 1 for each in range(weight.ndim)])
    gradient = noise(weight.shape, 1) * sizes
    guard = {"column_guard": dim == weight.ndim - 1}  # parts that lie one above the other share their columns' scales
    together = step_of(weight, model.parameters() if is_bare else model, gradient, **guard)
    for part in labels.unique():
        own = (labels == part).nonzero().flatten()
        alone = nn.Parameter(weight.detach().index_select(dim, own))
        expected = step_of(alone, [alone], gradient.index_select(dim, own), role="matrix", **guard)
        torch.testing.assert_close(together.index_select(dim, own), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "sizes",
    [{"intermediate_size": size} for size in (128, 160, 192)] + [{"head_dim": 32, "num_key_value_heads": 2}],
    ids=str,
)
def test_an_ordinary_matrix_is_not_taken_for_a_fused_one(sizes):
    model = hub("llama", **{"intermediate_size": 96} | sizes)
    assert not [
        row for row in frugal_opt.describe(frugal_opt.LeanMuon(model.parameters())).parameters if "parts" in row.method
    ]


def test_describe_counts_the_parts():
    assert "orthogonalised in 3 parts" in frugal_opt.describe(frugal_opt.LeanMuon(nn.MultiheadAttention(64, 4)))
