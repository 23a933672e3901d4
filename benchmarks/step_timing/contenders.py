"""The optimizers that are timed, each at its defaults. A peer is imported only when its turn comes."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

import frugal_opt
from benchmarks.step_timing.shapes import NamedParameters, is_layer_matrix, quarter_rank

# Small enough that the weights stay ordinary numbers under a gradient that never changes.
LR = 1e-5


class Contender(NamedTuple):
    build: Callable[[NamedParameters], list[Optimizer]]
    package: str
    gap_option: str | None = None  # the group key that holds the steps between refreshes
    svd: bool = False  # a refresh takes so long that it is timed only once
    gpu_only: bool = False


def _ours(name: str, gap_option: str | None = None, svd: bool = False, **options: Any) -> Contender:
    return Contender(lambda named: [getattr(frugal_opt, name)(named, lr=LR, **options)], "frugal_opt", gap_option, svd)


def _drop_in(module: str, name: str, **options: Any) -> Contender:
    def build(named: NamedParameters) -> list[Optimizer]:
        return [getattr(importlib.import_module(module), name)([param for _, param in named], lr=LR, **options)]

    return Contender(build, module.partition(".")[0])


def _split(named: NamedParameters) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    return (
        [param for name, param in named if is_layer_matrix(name, param)],
        [param for name, param in named if not is_layer_matrix(name, param)],
    )


def _muon(named: NamedParameters) -> list[Optimizer]:
    matrices, rest = _split(named)
    return [torch.optim.Muon(matrices, lr=LR), torch.optim.AdamW(rest, lr=LR, fused=True)]


def _galore_torch(named: NamedParameters) -> list[Optimizer]:
    matrices, rest = _split(named)
    projected = {"rank": quarter_rank(named), "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
    groups = [{"params": matrices, **projected}, {"params": rest}]
    return [importlib.import_module("galore_torch").GaLoreAdamW(groups, lr=LR, no_deprecation_warning=True)]


def _flashoptim(named: NamedParameters) -> list[Optimizer]:
    params = [param for _, param in named]
    bits = None if params[0].dtype == torch.float32 else 24  # it refuses its default for float32 weights
    return [importlib.import_module("flashoptim").FlashAdamW(params, lr=LR, master_weight_bits=bits)]


CONTENDERS: dict[str, Contender] = {
    "AdamW-fused": _drop_in("torch.optim", "AdamW", fused=True),
    "RMSPropSN": _ours("RMSPropSN"),
    "AdamSN": _ours("AdamSN"),
    "Frugal": _ours("Frugal", "update_gap"),
    "Frugal-columns": _ours("Frugal", "update_gap", projection="columns"),
    "BAdam": _ours("BAdam", "update_gap"),
    "AdamW": _drop_in("torch.optim", "AdamW"),
    "LeanAdamW": _ours("LeanAdamW", "update_gap"),
    "AdamSNSM": _ours("AdamSNSM", "update_gap", svd=True),
    "GaLore": _ours("GaLore", "update_gap", svd=True),
    "Frugal-svd": _ours("Frugal", "update_gap", svd=True, projection="svd"),
    "Adafactor": _drop_in("torch.optim", "Adafactor"),
    "Muon": Contender(_muon, "torch"),
    "LeanMuon": _ours("LeanMuon"),
    "galore-torch": Contender(_galore_torch, "galore_torch", "update_proj_gap", svd=True),
    "bitsandbytes": _drop_in("bitsandbytes.optim", "AdamW8bit"),
    "torchao": _drop_in("torchao.optim", "AdamW8bit"),
    "FlashOptim": Contender(_flashoptim, "flashoptim", gpu_only=True),
}
