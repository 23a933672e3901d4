"""Lets the gradients of FSDP2 be freed layer by layer. They are views of one buffer for each layer."""

import weakref
from collections.abc import Callable
from typing import Any

_UNKNOWN_FSDP = (
    "step_in_backward cannot free the gradients of FSDP2 on a two-dimensional mesh with this version of torch. "
    "Use a one-dimensional mesh, or do without step_in_backward."
)

# For each model's communication context, the layer that was reduced last.
_latest: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
# While a layer is reduced, the id of its last parameter for each optimizer. Nothing may wait in a bucket beyond that:
# it would keep the whole buffer alive, and FSDP2 orders its streams only after what its hooks have done.
ends_of_layer: set[int] = set()


def reduce_layer(reduce: Callable[[], Any], last_params: list[Any]) -> Any:
    ends_of_layer.update(map(id, last_params))
    try:
        return reduce()
    finally:
        ends_of_layer.difference_update(map(id, last_params))


def release_earlier_buffer(group: Any) -> None:
    """Follows a layer's reduction. On a two-dimensional mesh, a layer would keep its buffer until the pass is over.

    The buffer comes from the reduce-scatter stream, which must not reuse it while the all-reduce stream works on it.
    Staying one layer behind lets that all-reduce overlap the next reduce-scatter.
    """
    if getattr(group.mesh_info, "replicate_mesh_dim", None) is None:
        return
    if not hasattr(group, "_all_reduce_state"):
        raise RuntimeError(_UNKNOWN_FSDP)
    earlier = _latest[group.comm_ctx]() if group.comm_ctx in _latest else None
    _latest[group.comm_ctx] = weakref.ref(group)
    if earlier is not None and earlier is not group and earlier._all_reduce_state is not None:
        if earlier._post_reduce_event is not None:  # it was recorded after the steps
            group.comm_ctx.reduce_scatter_stream.wait_event(earlier._post_reduce_event)
        earlier._all_reduce_state = None
