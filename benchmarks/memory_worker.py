"""Measures one setting in a process of its own: `python -m benchmarks.memory_worker MODEL SETTING DEVICE`."""

import contextlib
import ctypes
import gc
import importlib
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.testing._internal.distributed.fake_pg
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import frugal_opt
from benchmarks.common.models import random_model
from frugal_opt.interop.model_shapes import LLAMA_SIZES
from frugal_opt.reports.estimate.workload import Workload

MODELS = {
    "19m": dict(zip(LLAMA_SIZES, (512, 1376, 8, 4), strict=True), vocab_size=6_656),
    "194m": dict(zip(LLAMA_SIZES, (768, 2048, 12, 24), strict=True), vocab_size=16_000),
}
_UPDATE_GAP = 2  # so three steps are the first subspace, an ordinary step and a refresh
_PLAIN = Workload("bfloat16", seq_len=16, lr=1e-3)
_IN_BACKWARD = _PLAIN._replace(step_in_backward=True)
_PACKED = _IN_BACKWARD._replace(lr=1e-5, pack_weights=True)


class Setting(NamedTuple):
    optimizer: str
    workload: Workload = _PLAIN
    package: str = "frugal_opt"
    is_tuned: bool = True
    ddp: dict[str, Any] | None = None


SETTINGS = {
    "AdamW-mixed": Setting("AdamW", _PLAIN._replace(dtype="mixed"), "torch.optim"),
    **{name: Setting(name, package="torch.optim") for name in ("AdamW", "Adafactor")},
    "bitsandbytes-8bit": Setting("AdamW8bit", package="bitsandbytes.optim"),
    "galore-torch": Setting("GaLoreAdamW", package="galore_torch"),
    **{name: Setting(name) for name in ("AdamSN", "GaLore", "Frugal", "AdamSNSM", "BAdam", "LeanMuon", "LeanAdamW")},
    "LeanAdamW-backward": Setting("LeanAdamW", _IN_BACKWARD),
    "LeanAdamW-backward-low-rate": Setting("LeanAdamW", _IN_BACKWARD._replace(lr=1e-5)),
    "LeanAdamW-backward-packed": Setting("LeanAdamW", _PACKED),
    "LeanAdamW-8b-16gb": Setting("LeanAdamW", _PACKED._replace(activation_checkpointing=True, chunked_loss=True)),
    "LeanAdamW-backward-untuned": Setting("LeanAdamW", _IN_BACKWARD, is_tuned=False),
    "LeanAdamW-DDP": Setting("LeanAdamW", ddp={}),
    "LeanAdamW-DDP-bucket-view": Setting("LeanAdamW", ddp={"gradient_as_bucket_view": True}),
    "LeanAdamW-DDP-backward": Setting("LeanAdamW", _IN_BACKWARD, ddp={}),
}


class ProductsByRows(TorchDispatchMode):
    """With no bfloat16 kernel, torch makes a whole product in float32 first, which triples a gradient for a moment."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
            return operation(*args, **kwargs or {})
        left, right = args
        product = left.new_empty(len(left), right.shape[1])
        for rows, out in zip(left.split(256), product.split(256), strict=True):
            torch.mm(rows, right, out=out)
        return product


def build_model(config: Any, workload: Workload) -> Any:
    model = random_model(config, workload.weight_dtype, workload.device, workload.pack_weights)
    if workload.activation_checkpointing:
        model.gradient_checkpointing_enable()
    if workload.chunked_loss:
        frugal_opt.chunk_loss(model)
    return model


def take_steps(model: Any, optimizer: Any, workload: Workload, steps: int, by_rows: bool = False) -> None:
    for _ in range(steps):
        for _ in range(workload.grad_accumulation):
            tokens = torch.randint(64, (workload.batch_size, workload.seq_len), device=workload.device)
            with torch.autocast(workload.device, torch.bfloat16, enabled=workload.dtype == "mixed"):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            with ProductsByRows() if by_rows else contextlib.nullcontext():
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if not loss.isfinite():
        raise RuntimeError("The loss is not finite, so the steps that were measured are not real ones.")


def _build_optimizer(setting: Setting, model: Any) -> Any:
    kind = getattr(importlib.import_module(setting.package), setting.optimizer)
    if setting.package == "frugal_opt":
        gap = {"update_gap": _UPDATE_GAP} if setting.optimizer not in ("AdamSN", "LeanMuon") else {}
        return kind(model, setting.workload.lr, **gap)
    if setting.package != "galore_torch":
        return kind(model.parameters())
    matrices = [param for name, param in model.named_parameters() if name.endswith("_proj.weight")]
    low_rank = {"rank": model.config.hidden_size // 4, "update_proj_gap": _UPDATE_GAP, "scale": 1, "proj_type": "std"}
    return kind([{"params": [*set(model.parameters()) - set(matrices)]}, {"params": matrices, **low_rank}])


def _train(setting: Setting, fields: dict[str, int], device: str) -> int:
    workload = setting.workload._replace(device=device)
    model = build_model(transformers.LlamaConfig.from_dict(fields), workload)
    optimizer, parameters = _build_optimizer(setting, model), model.num_parameters()
    if workload.step_in_backward:
        frugal_opt.step_in_backward(optimizer)
    if setting.ddp is not None:
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False, **setting.ddp)
    is_emulated = device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    take_steps(model, optimizer, workload, 3, is_emulated and workload.step_in_backward and setting.is_tuned)
    return parameters


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def main(model: str, name: str, device: str) -> None:
    setting = SETTINGS[name]
    if setting.ddp is not None:  # DDP's own buckets need a real group, and ours a second rank
        backend, ranks = ("fake", 2) if setting.workload.step_in_backward else ("gloo", 1)
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=ranks)
    # This pages in the libraries' code, and has them compile the matrix products that they keep for each shape.
    _train(setting, MODELS[model] | {"num_hidden_layers": 1}, device)
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    warm = torch.cuda.memory_allocated() if device == "cuda" else _resident("VmRSS")
    parameters = _train(setting, MODELS[model], device)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else _resident("VmHWM")
    print(json.dumps({"parameters": parameters, "peak_bytes": peak - warm}))


if __name__ == "__main__":
    main(*sys.argv[1:])
