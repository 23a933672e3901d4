"""Recognises the wrappers of other libraries: those to look through, and those that cannot work."""

import re
import sys
import traceback
from typing import Any

from torch.optim import Optimizer

from frugal_opt.specs import Group

_FLATTENED = (
    "{culprit} hands the optimizer flattened parameters, so there are no matrices to compress and no memory would be "
    "saved. Use FSDP2 (torch.distributed.fsdp.fully_shard, or fsdp_version=2 in accelerate and Trainer) or DDP."
)

# What DDP, torch.compile and activation checkpointing add to a name.
_ADDED_TO_NAMES = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")


def unwrapped(name: str) -> str:
    return _ADDED_TO_NAMES.sub("", name)


def unwrap(optimizer: Any) -> Optimizer:
    """The optimizer inside accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer, but got {type(optimizer).__name__}.")
    return optimizer


def is_trainer(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def is_kind_of(value: Any, name: str) -> bool:
    """By name, which needs no import, and follows a class that moves between modules."""
    return any(base.__name__ == name for base in type(value).__mro__)


def refuse_flattened(group: Group) -> None:
    params = group["params"]
    if any(hasattr(param, "_is_flat_param") or getattr(param, "_fsdp_flattened", False) for param in params):
        raise RuntimeError(_FLATTENED.format(culprit="FSDP1 (FullyShardedDataParallel)"))
    had_matrices = any(len(shape) > 1 for shape in group.get("param_shapes", ()))
    now_flat = len(params) > 0 and all(param.ndim == 1 for param in params)
    if (had_matrices and now_flat) or any(hasattr(param, "ds_id") for param in params):
        raise RuntimeError(_FLATTENED.format(culprit="DeepSpeed ZeRO or FSDP1"))


def refuse_zero_redundancy() -> None:
    """That wrapper passes plain lists of parameters, so only the call stack shows that it is the caller."""
    wrapper = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    for frame, _ in traceback.walk_stack(sys._getframe()) if wrapper else ():
        if frame.f_code.co_name == "_init_local_optimizer" and isinstance(frame.f_locals.get("self"), wrapper):
            raise RuntimeError(
                "ZeroRedundancyOptimizer gives each rank a reordered subset of the parameters and bypasses "
                "load_state_dict, which breaks roles, blocks and resuming. Use FSDP2 "
                "(torch.distributed.fsdp.fully_shard), which shards the state too, or plain DDP."
            )


def lightning_setup_call() -> object | None:
    """Stands for the running call of `configure_optimizers`, if there is one. Only the call stack shows it."""
    frames = traceback.walk_stack(sys._getframe())
    calls = [frame for frame, _ in frames if frame.f_code.co_name == "configure_optimizers"]
    # The frame itself would keep its optimizer alive, and its id is reused.
    return calls[-1].f_locals.setdefault("_frugal_opt_call", object()) if calls else None
