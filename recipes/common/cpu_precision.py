"""Whether torch can multiply 16-bit matrices on this CPU at a useful speed."""

import torch


def has_fast_products(dtype: str) -> bool:
    """Without oneDNN's kernel for a 16-bit dtype, torch uses a plain loop."""
    short = {"bfloat16": "bf16", "float16": "fp16"}.get(dtype)
    if short is None:
        return True
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()


def slow_products_note(device: str | None, weights_dtype: str, mixed_precision: str) -> str | None:
    flag, dtype = "--mixed-precision", mixed_precision
    if mixed_precision == "no":
        flag, dtype = "--weights-dtype", weights_dtype
    if device != "cpu" or has_fast_products(dtype):
        return None
    return f"Note: this CPU has no fast {dtype} matrix product, so a step may be tens of times slower with {flag}."
