"""What a device can do in 16 bits, and the loss scaling that float16 needs."""

from typing import Any

import torch


def has_fast_products(dtype: str, device: str = "cpu") -> bool:
    """Cards before sm_80 emulate bfloat16. On a CPU without oneDNN's kernel for a dtype, torch uses a plain loop."""
    if device != "cpu":
        return dtype != "bfloat16" or torch.cuda.get_device_capability(torch.device(device))[0] >= 8
    if not (short := {"bfloat16": "bf16", "float16": "fp16"}.get(dtype)):
        return True
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()


def slow_products_note(device: str | None, weights_dtype: str, mixed_precision: str) -> str | None:
    flag, dtype = "--mixed-precision", mixed_precision
    if mixed_precision == "no":
        flag, dtype = "--weights-dtype", weights_dtype
    if has_fast_products(dtype, device or "cpu"):
        return None
    if device == "cpu":
        return f"Note: this CPU has no fast {dtype} matrix product, so a step may be tens of times slower with {flag}."
    return f"Note: this card has no {dtype} arithmetic, and emulates it. {flag} float16 is the one that it has."


class LossScaler(torch.amp.GradScaler):
    """Also for float16 weights, which torch refuses. Without it the activations' gradients would round to zero."""

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
