"""The counts in a parameter's state. They are 0-dim CPU tensors like AdamW's, so code that edits its state works."""

from typing import Any

import torch
from torch import Tensor

NAMES = ("step", "moment_step", "subspace_age")

# A count is float32, as in AdamW, until it outgrows the integers that float32 holds.
_LARGEST_IN_FLOAT32 = 2**24


def new(count: Any = 0) -> Tensor:
    count = int(count)
    return torch.tensor(count, dtype=torch.float32 if count <= _LARGEST_IN_FLOAT32 else torch.float64, device="cpu")


def is_in_place(value: Any) -> bool:
    """False for a number that a user has assigned, and for a tensor that was moved or cast."""
    return type(value) is Tensor and value.is_cpu and value.dtype in (torch.float32, torch.float64)


def read(state: dict[str, Any], name: str) -> int:
    value = state[name]
    return int(value.tolist() if is_in_place(value) else value)  # which reads host memory without an operator


def write(state: dict[str, Any], name: str, count: int) -> None:
    if count <= _LARGEST_IN_FLOAT32 and is_in_place(state[name]):
        state[name].fill_(count)
    else:
        state[name] = new(count)


def flaw(name: str, value: Any) -> str | None:
    """Why `value` cannot serve as a count, if it cannot."""
    count = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(count, int | float) or count < 0 or count % 1 != 0:
        return f"its {name!r} is {count!r}, which is no count"
    return None
