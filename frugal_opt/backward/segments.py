"""Finds the parameters whose gradient arrives in parts, under reentrant activation checkpointing.

Each reentrant segment runs a backward pass of its own, and records no graph beforehand. A weight that two segments
share must not move until the last has been recomputed, so the forward pass notes which parameters each one reads.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The autograd node of each segment that has not yet been recomputed, with the parameters that it read.
_pending: weakref.WeakKeyDictionary[Any, set[Tensor]] = weakref.WeakKeyDictionary()
# The ids of the parameters that both a segment and the graph around it use.
_also_outside: set[int] = set()


class _NoteReads(TorchFunctionMode):
    def __init__(self, reads: set[Tensor]) -> None:
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            for argument in (*args, *kwargs.values()):
                for value in argument if isinstance(argument, list | tuple) else (argument,):
                    if isinstance(value, nn.Parameter):
                        self.reads.add(value)
        return func(*args, **kwargs)


def record(node: Any, forward: Callable[[], Any], on_recompute: Callable[[], None]) -> Any:
    """Runs a segment's forward pass. `on_recompute` is later called from the backward pass around the segment."""
    reads: set[Tensor] = set()
    with _NoteReads(reads):
        outputs = forward()
    _pending[node] = reads
    reference = weakref.ref(node)

    def before_recompute(grad_outputs: Any) -> None:
        _pending.pop(reference(), None)
        _also_outside.update(id(param) for param in reads if param.requires_grad and _is_in_this_pass(param))
        on_recompute()

    node.register_prehook(before_recompute)
    return outputs


def _is_in_this_pass(param: Tensor) -> bool:
    return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(param).node)


def reads_of(node: Any) -> Iterable[Tensor]:
    return _pending.get(node, ()) if isinstance(node, torch.autograd.function.BackwardCFunction) else ()


def are_open() -> bool:
    return bool(_pending or _also_outside)


def expects_more(param: Tensor) -> bool:
    return id(param) in _also_outside or any(param in reads for reads in list(_pending.values()))


def forget(ids: Iterable[int]) -> None:
    _also_outside.difference_update(ids)
