"""A small language model with awkward shapes, and the optimizers to try on it."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import frugal_opt
from frugal_opt.compat import older_torch
from frugal_opt.projections import LOW_RANK

VOCABULARY, WIDTH, BATCH = 67, 40, 12
HIDDEN = 68 if torch.__version__ < "2.11" else 70  # an older FSDP2 refuses uneven shards under tensor parallelism
GAP = 2
GUARDS = {"column_guard": True, "subset_guard": True, "max_step": 2.0}

CLASSES = {
    "LeanAdamW": {"update_gap": GAP, "rank": 5},
    "LeanMuon": {},
    "AdamSN": {},
    "RMSPropSN": {"lr": 3e-4},  # with no bias correction, its first step is 30 times the rate
    "AdaGradSN": {},
    "AdamSNSM": {"update_gap": GAP},
    "AdaGradSNSM": {"update_gap": GAP},
    "SGDSM": {"update_gap": GAP},
    "Frugal": {"update_gap": GAP},
    "GaLore": {"update_gap": GAP},
    "GaLoreAdamW": {"update_proj_gap": GAP, "rank": 4},
    "BAdam": {"update_gap": GAP},
    "PartitionedOptimizer": {"projection": "power", "stateful": "lion", "state_free": "sign", "update_gap": GAP},
}

VARIANTS = {
    **{
        f"Frugal-{projection}": {"projection": projection, "update_gap": GAP, "on_refresh": "carry"}
        for projection in LOW_RANK
    },
    "Frugal-random-blocks": {"block_order": "random", "update_gap": GAP},
    "BAdam-random": {"block_order": "random", "update_gap": GAP},
    "BAdam-ratio": {"update_ratio": 0.3, "block_order": "random", "always_train": "head", "update_gap": GAP},
    "BAdam-always": {"always_train": ("head", "layers.0.norm"), "update_gap": GAP},
    "GaLore-tucker": {"tucker": True, "update_gap": GAP, "on_refresh": "carry"},
    "GaLore-long": {"side": "long", "update_gap": GAP},
    "GaLore-both": {"side": "both", "update_gap": GAP, "on_refresh": "carry"},
    "AdamSN-guarded": GUARDS,
    "AdamSN-4-bit": {"state_bits": 4},
    "LeanMuon-32-bit": {"state_bits": 32},
    "LeanMuon-no-momentum": {"betas": (0.0, 0.999)},
    "PartitionedOptimizer-orthogonal": {"projection": "power", "orthogonalize": True, "update_gap": GAP},
    "LeanAdamW-short": {"update_gap": GAP, "rank": 5, "side": "short"},
    **{
        f"AdamSNSM-guarded-{projection}": GUARDS | {"projection": projection, "update_gap": GAP}
        for projection in ("svd", "topk")
    },
    "AdamSNSM-rank-1": {"rank": 1, "projection": "random", "update_gap": GAP},
    **{f"AdamSNSM-{subset}": {"subset": subset, "update_gap": GAP} for subset in ("row", "column", "tensor", 7)},
}

SETTINGS = CLASSES | VARIANTS


def some(names, *quick):
    """Those that are not named run only with --slow."""
    assert set(quick) <= set(names)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def build(name, params, **options):
    return getattr(frugal_opt, name.split("-")[0])(params, **({"lr": 1e-2} | SETTINGS[name] | options))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        # On three ranks, these two leave a shard empty.
        self.gate = nn.Linear(WIDTH, 2, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 36, WIDTH) / 6)

    def forward(self, hidden):
        mixed = self.mix(self.norm(hidden))
        chosen = torch.einsum("btw,eow,bte->bto", mixed, self.experts, self.gate(mixed).softmax(-1))
        return hidden + self.down(self.up(mixed).tanh()) + nn.functional.pad(chosen, (0, WIDTH - 36))


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
            self.layers = nn.ModuleList([Layer(), Layer()])
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.to(dtype)

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


def train(model, optimizer, steps, rank=0, size=1, device="cpu"):
    """Each rank takes its share of one global batch."""
    for step in steps:
        tokens = torch.randint(VOCABULARY, (BATCH, 17), generator=torch.Generator().manual_seed(step))
        model(tokens.chunk(size)[rank].to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def feed(model, optimizer, steps):
    """Steps on drawn gradients, which are the same bits however the model is sharded."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            if isinstance(param, DTensor):
                grad = older_torch.distributed(grad, param.device_mesh, param.placements)
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    def whole(param):
        return param.to(param.device_mesh.device_type).full_tensor() if isinstance(param, DTensor) else param

    return {name: whole(param).detach().cpu() for name, param in model.named_parameters()}
