"""The counts in a parameter's state. They are 0-dim CPU tensors like AdamW's, so code that edits its state works."""

from typing import Any

import torch
from torch import Tensor

NAMES = ("step", "moment_step", "subspace_age")


def new(count: Any = 0) -> Tensor:
    return torch.tensor(int(count), dtype=torch.int64, device="cpu")


def is_in_place(value: Any) -> bool:
    """False for a number that a user has assigned, and for a tensor that was moved or cast."""
    return type(value) is Tensor and value.is_cpu and value.dtype is torch.int64


def read(state: dict[str, Any], name: str) -> int:
    return int(state[name])


def write(state: dict[str, Any], name: str, count: int) -> None:
    if is_in_place(state[name]):
        state[name].fill_(count)
    else:
        state[name] = new(count)


def flaw(name: str, value: Any) -> str | None:
    """Why `value` cannot serve as a count, if it cannot."""
    count = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(count, int | float) or count < 0 or count % 1 != 0:
        return f"its {name!r} is {count!r}, which is no count"
    return None
