"""The counts in a parameter's state. They are 0-dim CPU tensors like AdamW's, so code that edits its state works."""

import ctypes
from typing import Any

import torch
from torch import Tensor

NAMES = ("step", "moment_step", "subspace_age")
Cell = ctypes.c_float | ctypes.c_double

# A count is float32, as in AdamW, until it outgrows the integers that float32 holds.
LARGEST_IN_FLOAT32 = 2**24


def new(count: Any = 0) -> Tensor:
    count = int(count)
    return torch.tensor(count, dtype=torch.float32 if count <= LARGEST_IN_FLOAT32 else torch.float64, device="cpu")


def is_in_place(value: Any) -> bool:
    """False for a number that a user has assigned, and for a tensor that was moved or cast."""
    return type(value) is Tensor and value.is_cpu and value.dtype in (torch.float32, torch.float64)


def read(state: dict[str, Any], name: str) -> int:
    value = state[name]
    return int(value.tolist() if is_in_place(value) else value)  # which reads host memory without an operator


def write(state: dict[str, Any], name: str, count: int) -> None:
    if is_in_place(state[name]) and (count <= LARGEST_IN_FLOAT32 or state[name].dtype is torch.float64):
        state[name].fill_(count)
    else:
        state[name] = new(count)


def cell_of(count: Tensor) -> Cell:
    """The count's own memory, which a step reads and writes ten times as fast as through torch."""
    cell = (ctypes.c_float if count.dtype is torch.float32 else ctypes.c_double).from_address(count.data_ptr())
    vars(cell)["storage"] = count.untyped_storage()  # which keeps that memory alive
    return cell


def flaw(name: str, value: Any) -> str | None:
    """Why `value` cannot serve as a count, if it cannot."""
    count = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(count, int | float) or count < 0 or count % 1 != 0:
        return f"its {name!r} is {count!r}, which is no count"
    return None
