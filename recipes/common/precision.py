"""The device that a run trains on, what it can do in 16 bits, and the loss scaling that float16 needs."""

import re
from typing import Any

import torch

from . import ranks
from .errors import InputError


def check_device(name: str | None) -> str:
    """With no name, it is a GPU if there is one."""
    name, count = name or ("cuda" if torch.cuda.is_available() else "cpu"), torch.cuda.device_count()
    if not (found := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name}.")
    if name != "cpu" and int(found[1] or 0) >= count:
        raise InputError(f"--device {name} is not available: torch sees {count} GPUs here.")
    if name != "cpu" and ranks.rank_on_node() >= count:
        raise InputError(f"There are more ranks than this node's {count} GPUs. Lower --nproc-per-node.")
    return name


def has_fast_products(dtype: str, device: str = "cpu") -> bool:
    """Cards before sm_80 emulate bfloat16. On a CPU without oneDNN's kernel for a dtype, torch uses a plain loop."""
    if device != "cpu":
        return dtype != "bfloat16" or torch.cuda.get_device_capability(torch.device(device))[0] >= 8
    if not (short := {"bfloat16": "bf16", "float16": "fp16"}.get(dtype)):
        return True
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()


def slow_products_note(device: str | None, weights_dtype: str, mixed_precision: str) -> str | None:
    is_mixed = mixed_precision != "no"
    flag, dtype = ("--mixed-precision", mixed_precision) if is_mixed else ("--weights-dtype", weights_dtype)
    if has_fast_products(dtype, device or "cpu"):
        return None
    if device == "cpu":
        remedy = f"{flag} {'no' if is_mixed else 'float32'} avoids that"
        return f"Note: this CPU has no fast {dtype} matrix product, so a step may be tens of times slower. {remedy}."
    return f"Note: this card has no {dtype} arithmetic, and emulates it. {flag} float16 is the one that it has."


class LossScaler(torch.amp.GradScaler):
    """Also for float16 weights, which torch refuses. Without it the activations' gradients would round to zero."""

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
