"""Measures one setting in a process of its own: `python -m benchmarks.peak_memory.worker JOB`, with JOB as JSON."""

import contextlib
import ctypes
import gc
import importlib
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import frugal_opt
from benchmarks.peak_memory.settings import SETTINGS, STEPS, Setting, build_optimizer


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


def train(setting: Setting, fields: dict[str, int], device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device(device):
        config = LlamaConfig.from_dict(fields | {"use_cache": False})
        model = LlamaForCausalLM._from_config(config, dtype=setting.workload(device).weight_dtype)
    if setting.activation_checkpointing:
        model.gradient_checkpointing_enable()
    if setting.chunked_loss:
        frugal_opt.chunk_loss(model)
    optimizer = build_optimizer(setting, model)
    is_emulated = device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    by_rows = is_emulated and setting.step_in_backward and not setting.whole_products
    for _ in range(STEPS):
        for _ in range(setting.micro_batches):
            tokens = torch.randint(fields["vocab_size"], (1, setting.seq_len), device=device)
            with torch.autocast(device, torch.bfloat16, enabled=setting.dtype == "mixed"):
                loss = model(input_ids=tokens, labels=tokens).loss / setting.micro_batches
            with ProductsByRows() if by_rows else contextlib.nullcontext():
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if not loss.isfinite():
        raise RuntimeError("The loss is not finite, so the steps that were measured are not real ones.")
    return {"parameters": model.num_parameters(), "state_bytes": frugal_opt.state_bytes(optimizer)}


def _restart_peak(device: str) -> int:
    """Returns the size now, once all that can be given back has been."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def measure(setting: Setting, fields: dict[str, int], device: str) -> dict[str, Any]:
    importlib.import_module("bitsandbytes" if setting.state_dtype == "8bit" else setting.package)
    imported = _restart_peak(device)
    # This pages in the libraries' code, and has them compile the matrix products that they keep for each shape.
    train(setting, fields | {"num_hidden_layers": 1}, device)
    warm = _restart_peak(device)
    found = train(setting, fields, device)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else _status("VmHWM")
    return found | {"peak_bytes": peak - warm, "warm_up_bytes": warm - imported}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps(measure(SETTINGS[job["setting"]], job["fields"], job["device"])))
