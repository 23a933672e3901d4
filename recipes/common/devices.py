"""The device that a run trains on."""

import re

import torch

from . import ranks
from .errors import InputError


def check_device(name: str | None) -> str:
    """With no name, it is a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    found = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if not found:
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name}.")
    if name != "cpu" and int(found[1] or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} GPUs here.")
    if name != "cpu" and ranks.rank_on_node() >= torch.cuda.device_count():
        raise InputError(
            f"There are more ranks than this node's {torch.cuda.device_count()} GPUs. Lower --nproc-per-node."
        )
    return name
