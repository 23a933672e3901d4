"""bfloat16 autocast for a CPU that has no bfloat16 matrix product."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.nn.functional.linear, torch.matmul)


class EmulatedAutocast(TorchFunctionMode):
    """Rounds a product's operands and result to bfloat16 and sums in float32, as the hardware does. For LLaMA alone."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        return func(*[each if each is None else each.bfloat16().float() for each in args]).bfloat16()
