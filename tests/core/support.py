"""What the contract tests share: every class under one set-up, a small model, and gradients that need no backward."""

import copy
import functools
import inspect
import io

import pytest
import torch
from torch import nn

import frugal_opt
from frugal_opt.projections import PROJECTIONS

CLASSES = [value for name in frugal_opt.__all__ if isinstance(value := getattr(frugal_opt, name), type)]
ADAM_FAMILY = ["AdamSN", "AdamSNSM", "Frugal", "GaLore", "BAdam", "LeanAdamW", "LeanMuon", "PartitionedOptimizer"]
GAP = 2

# Without these, the two classes would compress nothing.
_COMPRESSING = {"GaLoreAdamW": {"rank": 4}, "PartitionedOptimizer": {"projection": "random", "on_refresh": "carry"}}


def takes(name, option):
    return option in inspect.signature(getattr(frugal_opt, name)).parameters


def build(name, params, **options):
    """The class with a short gap between subspaces, if it has one."""
    gap = {option: GAP for option in ("update_gap", "update_proj_gap") if takes(name, option)}
    return getattr(frugal_opt, name)(params, **(gap | _COMPRESSING.get(name, {}) | options))


LOW_RANK = [name for name, projection in PROJECTIONS.items() if projection.suits_any_rule]
NAMES = [cls.__name__ for cls in CLASSES]
every_class = pytest.mark.parametrize("name", NAMES)

# Each class as it comes, and the options that give it another kind of state.
VARIANTS = [(name, {}) for name in NAMES] + [
    ("AdamSNSM", {"projection": "topk", "on_refresh": "carry", "subset": 7}),
    ("LeanMuon", {"betas": (0.0, 0.999)}),
    ("AdamSN", {"state_bits": 4}),
    ("AdamSN", {"column_guard": True, "subset_guard": True, "max_step": 2.0}),
    ("AdamSNSM", {"projection": "columns", "column_guard": True, "subset_guard": True, "max_step": 2.0}),
    ("Frugal", {"block_order": "random", "density": 0.5, "on_refresh": "keep"}),
    ("Frugal", {"projection": "svd", "stateful": "lion"}),
    ("Frugal", {"projection": "rows"}),
    ("Frugal", {"projection": "coordinates", "on_refresh": "carry"}),
    ("GaLore", {"projection": "power", "side": "both", "on_refresh": "carry"}),
    ("GaLore", {"projection": "srht", "tucker": True}),
    ("BAdam", {"update_ratio": 0.3}),
]
every_variant = pytest.mark.parametrize(
    ("name", "options"), VARIANTS, ids=["-".join([name, *map(str, options.values())]) for name, options in VARIANTS]
)


class LanguageModel(nn.Module):
    """Has each role, and two layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 40, bias=False), nn.Tanh(), nn.Linear(40, 32)) for _ in range(2)
        )
        self.head = nn.Linear(32, 50, bias=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return self.head(hidden)

    def loss(self):
        tokens = torch.arange(50)
        return nn.functional.cross_entropy(self(tokens), tokens.roll(1))


@functools.cache
def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def new_model(dtype=torch.float32):
    model = LanguageModel()
    for place, param in enumerate(model.parameters()):
        param.data = 0.1 * noise(param.shape, place)
    return model.to(dtype)


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(noise(shape, 0).to(dtype, copy=True))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, step, factor=1.0):
    for place, param in enumerate(params_of(optimizer)):
        grad = factor * noise(param.shape, 100 * (step + 1) + place).to(param.dtype)
        param.grad = grad if param.requires_grad else None


def train(optimizer, stop, start=0, factor=1.0):
    for step in range(start, stop):
        give_gradients(optimizer, step, factor)
        optimizer.step()
    return optimizer


def weights_of(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


def assert_same(actual, expected):
    """Bit for bit, through any nesting."""
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def snapshot(optimizer):
    return {"weights": weights_of(optimizer), **copy.deepcopy(optimizer.state_dict())}


def through_disk(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
