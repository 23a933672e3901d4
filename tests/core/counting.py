"""Counts a step's calls into torch, and its waits for the device."""

import sys
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import frugal_opt
from benchmarks.host_cost import backward_pass


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


class Waits(TorchFunctionMode):
    """Counts what would wait for a GPU: each read of a tensor that a step has computed. Counters lie on the host."""

    READS = frozenset(("item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "linalg_eigh", "linalg_svd"))
    FOR_A_CPU_ALONE = ("frugal_opt.backward.clipping", "tolist")  # on a GPU, it keeps its factors as tensors

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.count, self._on_host = 0, {id(value) for state in optimizer.state.values() for value in state.values()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in self.READS and not (args[0].ndim == 0 and id(args[0]) in self._on_host):
            self.count += (sys._getframe(1).f_globals["__name__"], func.__name__) != self.FOR_A_CPU_ALONE
        return func(*args, **kwargs or {})


def count_refresh(params: list[Any], in_backward: bool = False) -> tuple[int, int]:
    """The torch calls of a refresh step, and the waits in it and in the step that follows."""
    optimizer, run = frugal_opt.LeanAdamW(params, update_gap=2), backward_pass(params) if in_backward else lambda: None
    if in_backward:
        frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    counts = []
    for _ in range(4):
        # Otherwise backward() is itself handed to Waits, which then sees nothing inside it.
        transparent = mock.patch.object(torch.autograd, "has_torch_function", lambda _: False)
        with transparent, Calls() as calls, Waits(optimizer) as waits:
            run()
            optimizer.step()
        counts.append((calls.count, waits.count))
    return counts[2][0], counts[2][1] + counts[3][1]
