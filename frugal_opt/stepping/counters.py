"""The counts in a parameter's state. They are 0-dim CPU tensors like AdamW's, so code that edits its state works."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

NAMES = ("step", "moment_step", "subspace_age", "boost")
Cell = ctypes.c_float | ctypes.c_double

# A count is float32, as in AdamW, until it outgrows the integers that float32 holds.
LARGEST_IN_FLOAT32 = 2**24


@functools.lru_cache(maxsize=1024)
def are_no_counts(names: tuple[str, ...]) -> list[bool]:
    return [name not in NAMES for name in names]


def new(count: Any = 0) -> Tensor:
    count = int(count)
    with _disable_current_modes():  # under FakeTensorMode it would have no memory
        return torch.tensor(count, dtype=torch.float32 if count <= LARGEST_IN_FLOAT32 else torch.float64, device="cpu")


def is_in_place(value: Any) -> bool:
    """False for a number that a user has assigned, and for a tensor that was moved or cast."""
    return type(value) is Tensor and value.is_cpu and not value.ndim and value.dtype in (torch.float32, torch.float64)


def read(state: dict[str, Any], name: str) -> int:
    value = state[name]
    return int(value.tolist() if is_in_place(value) else value)  # which reads host memory without an operator


def write(state: dict[str, Any], name: str, count: int) -> None:
    if is_in_place(state[name]) and (count <= LARGEST_IN_FLOAT32 or state[name].dtype is torch.float64):
        cell_of(state[name]).value = count
    else:
        state[name] = new(count)


def cell_of(count: Tensor) -> Cell:
    """The count's own memory, which a step reads and writes without a call into torch."""
    assert is_in_place(count)
    cell = (ctypes.c_float if count.dtype is torch.float32 else ctypes.c_double).from_address(count.data_ptr())
    vars(cell)["storage"] = count.untyped_storage()  # which keeps that memory alive
    return cell


def before_cast(value: Any, known: Cell | None) -> Any:
    """Undoes the rounding of a loop that casts all state to 16 bits, which would stop a count at 256."""
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    return known.value if known is not None and is_narrow and value == value.new_tensor(known.value) else value


def flaw(name: str, value: Any) -> str | None:
    """Why `value` cannot serve as a count, if it cannot."""
    count = value.tolist() if is_in_place(value) else value
    count = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not isinstance(count, int | float) or count < 0 or count % 1 != 0:
        return f"its {name!r} is {count!r}, which is no count"
    return None
