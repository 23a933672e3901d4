"""What torch 2.6 and its next releases spell in another way. No other module asks which torch it has."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame


def allows_tf32() -> bool:
    """Every way to set the precision shows in `fp32_precision`. `allow_tf32` raises once that has been set itself."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


def gradient_dtype(param: torch.Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def hidden_from_dynamo(function: Any) -> Any:
    """With no wrapper where torch allows that, since one costs as much as the rest of a gradient's hook."""
    if not hasattr(eval_frame, "_FrameExecStrategy"):
        return torch._disable_dynamo(function)
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def distributed(whole: torch.Tensor, mesh: Any, placements: Sequence[Any]) -> Any:
    """The DTensor of a tensor that every rank holds. In torch 2.6 the first rank sends its own, so all must call."""
    from torch.distributed.tensor import distribute_tensor

    if torch.__version__ < "2.7":
        return distribute_tensor(whole, mesh, placements)
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def has_fsdp_for_cpus() -> bool:
    return hasattr(torch.cpu.Stream, "record_event")


@functools.cache
def let_load_take_numbered_cpus() -> None:
    """On CPU ranks, Trainer resumes with `map_location="cpu:0"`, which the oldest `torch.load` does not know."""
    last = 1000  # so that a torch that knows the name answers first
    torch.serialization.register_package(last, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
