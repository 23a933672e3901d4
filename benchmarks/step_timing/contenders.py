"""The optimizers that are measured, each at its defaults. A peer is imported only when its turn comes."""

import importlib
from typing import Any

import torch
from torch.optim import Optimizer

import frugal_opt
from frugal_opt.check import Named

_FRUGALS = ("Frugal", "Frugal-columns", "Frugal-svd")  # a projection may follow the hyphen
OURS = ("LeanAdamW", "LeanMuon", "RMSPropSN", "AdamSN", "AdamSNSM", "GaLore", "BAdam", *_FRUGALS)
_DROP_INS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "AdamW-fused": ("torch.optim", "AdamW", {"fused": True}),
    "AdamW": ("torch.optim", "AdamW", {}),
    "Adafactor": ("torch.optim", "Adafactor", {}),
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit", {}),
}
PEERS = (*_DROP_INS, "Muon", "galore-torch")


def _is_layer_matrix(name: str, param: torch.Tensor) -> bool:
    return param.ndim == 2 and ".layers." in name


def build(name: str, named: Named, lr: float) -> list[Optimizer]:
    if name in OURS:
        cls, _, projection = name.partition("-")
        return [getattr(frugal_opt, cls)(named, lr=lr, **({"projection": projection} if projection else {}))]
    matrices = [param for key, param in named if _is_layer_matrix(key, param)]
    rest = [param for key, param in named if not _is_layer_matrix(key, param)]
    if name == "Muon":
        return [torch.optim.Muon(matrices, lr=lr), torch.optim.AdamW(rest, lr=lr, fused=True)]
    if name == "galore-torch":
        projected = {"rank": min(matrices[0].shape) // 4, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
        groups = [{"params": rest}, {"params": matrices, **projected}]
        return [importlib.import_module("galore_torch").GaLoreAdamW(groups, lr=lr, no_deprecation_warning=True)]
    module, cls, options = _DROP_INS[name]
    return [getattr(importlib.import_module(module), cls)([param for _, param in named], lr=lr, **options)]


def set_gap(optimizer: Optimizer, gap: int) -> int | None:
    """Of steps between refreshes. Returns the one before, or None if the optimizer has no such option."""
    before = None
    for group in optimizer.param_groups:
        for key in group.keys() & {"update_gap", "update_proj_gap"}:
            before, group[key] = group[key], gap
    return before
