"""Builds a run's optimizers. They have no weight decay unless the run's options give one."""

import importlib
from typing import Any

import torch
from torch.optim import Optimizer

import frugal_opt
from benchmarks.sweeps.runs import Run

_PEERS = {
    "AdamW": ("torch.optim", "AdamW"),
    "Adafactor": ("torch.optim", "Adafactor"),
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit"),
}


def build(run: Run, model: Any) -> list[Optimizer]:
    """The options `ends_lr` and `head_lr` are the rates of embedding and head, and of the head alone."""
    options = {"lr": run.lr, "weight_decay": 0.0, **run.options}
    if run.optimizer in ("LeanAdamW", "LeanMuon"):
        return [getattr(frugal_opt, run.optimizer)(model.parameters(), seed=run.seed, **options)]

    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    ends_lr = options.pop("ends_lr", run.lr)
    ends = [{"params": [embedding], "lr": ends_lr}, {"params": [head], "lr": options.pop("head_lr", ends_lr)}]
    body = [param for param in model.parameters() if param is not embedding and param is not head]
    matrices, vectors = ([param for param in body if param.ndim == ndim] for ndim in (2, 1))
    if run.optimizer == "Muon":
        rest = torch.optim.AdamW([*ends, {"params": vectors}], **options)
        options.pop("betas", None)
        return [torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options), rest]
    if run.optimizer == "galore-torch":
        projected = {"rank": run.job["hidden_size"] // 4, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
        groups = [*ends, {"params": vectors}, {"params": matrices, **projected}]
        return [importlib.import_module("galore_torch").GaLoreAdamW(groups, no_deprecation_warning=True, **options)]
    if run.optimizer in _PEERS:
        module, name = _PEERS[run.optimizer]
        return [getattr(importlib.import_module(module), name)([*ends, {"params": body}], **options)]
    if run.optimizer == "BAdam":  # embedding and head train throughout
        layers = frugal_opt.BAdam(model.model.layers, seed=run.seed, **options)
        return [layers, torch.optim.AdamW([*ends, {"params": [model.model.norm.weight]}], run.lr, weight_decay=0.0)]
    groups = [ends[0] | {"role": "embedding"}, {"params": body}, ends[1] | {"role": "head"}]
    return [getattr(frugal_opt, run.optimizer)(groups, seed=run.seed, **options)]
