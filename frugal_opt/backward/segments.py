"""Knows which weights must stand still because a segment of activation checkpointing has yet to read them again.

No graph shows what a segment reads: a reentrant one records none, and the other kind none for a weight that is detached
or read under `no_grad`. So the forward pass notes the memory of every tensor that it reads.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from frugal_opt import sharding

_OUTDATED = (
    "step_in_backward has moved weights that this checkpointed segment read in its forward pass, so recomputing it "
    "would give wrong gradients. Run each backward pass before the next forward pass, or run all but the last under "
    "`with handle.accumulate():`."
)
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class _Segment(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.params: dict[int, Tensor] = {}
        self.read: set[int] = set()
        self.detached: set[int] = set()
        self.needed = self.read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            for argument in (*args, *kwargs.values()):
                for value in argument if isinstance(argument, list | tuple) else (argument,):
                    if isinstance(value, Tensor):
                        self.read.add(_memory_of(value))
                        if isinstance(value, nn.Parameter):
                            self.params[id(value)] = value
                            if func in _DETACHING:
                                self.detached.add(_memory_of(value))
        return func(*args, **kwargs)


# Under a reentrant segment's autograd node, or the other kind's frame. Either dies with its graph.
_segments: weakref.WeakKeyDictionary[Any, _Segment] = weakref.WeakKeyDictionary()


def _memory_of(tensor: Tensor) -> int:
    """The same for a weight and all its views."""
    tensor = sharding.local(tensor)
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else id(tensor)  # type: ignore[attr-defined]


@contextlib.contextmanager
def record_frame(saving_hooks: Callable[[Any], Any], frame: Any) -> Iterator[None]:
    with saving_hooks(frame), _segments.setdefault(frame, _Segment()):
        yield


def record_node(node: Any, on_recompute: Callable[[], None]) -> _Segment:
    """`on_recompute` is called from the backward pass around the segment."""
    segment = _segments[node] = _Segment()

    def before_recompute(grad_outputs: Any) -> None:
        # Its own pass brings only a part of the gradient of a weight that the graph around it uses too.
        segment.needed = {_memory_of(param) for param in segment.params.values() if _is_in_this_pass(param)}
        segment.needed |= segment.detached  # its own pass may use these after their gradient has come
        later = segment.read if torch._C._autograd._get_current_graph_task_keep_graph() else set()
        torch.autograd.Variable._execution_engine.queue_callback(lambda: setattr(segment, "needed", later))
        on_recompute()

    node.register_prehook(before_recompute)
    return segment


def _is_in_this_pass(param: Tensor) -> bool:
    return param.requires_grad and torch._C._will_engine_execute_node(
        torch.autograd.graph.get_gradient_edge(param).node
    )


def _is_node(owner: Any) -> bool:
    return isinstance(owner, torch.autograd.function.BackwardCFunction)


def params_of(node: Any) -> Iterable[Tensor]:
    return _segments[node].params.values() if _is_node(node) and node in _segments else ()


def are_open() -> bool:
    return bool(_segments)


def still_need(param: Tensor) -> bool:
    memory, task = _memory_of(param), torch._C._current_graph_task_id()
    for owner in [owner for owner, segment in list(_segments.items()) if memory in segment.needed]:
        if _is_node(owner) or not owner.is_recomputed.get(task):
            return True
        # autograd checks no version of what a recomputation has saved and it has yet to use.
        if memory in map(_memory_of, owner.recomputed[task].values()):
            return True
    return False


def outdate(moved: Iterable[Tensor]) -> None:
    """Follows a pass. A segment of another forward pass that has read these can no longer be recomputed."""
    memories = {*map(_memory_of, moved)} if _segments else set()
    for owner in [owner for owner, segment in list(_segments.items()) if not memories.isdisjoint(segment.read)]:
        setattr(owner, "run_function" if _is_node(owner) else "recompute_fn", _refuse)
        del _segments[owner]


def _refuse(*inputs: Any) -> None:
    raise RuntimeError(_OUTDATED)
