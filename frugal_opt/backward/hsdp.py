"""Lets the gradients of FSDP2 on a two-dimensional mesh be freed layer by layer.

There each layer keeps the buffer of its all-reduce until the pass is over, and its gradients are views of that buffer.
The buffer comes from the reduce-scatter stream, which must not reuse it while the all-reduce stream still works on it.
"""

import sys
import weakref
from typing import Any

_UNKNOWN_FSDP = (
    "step_in_backward cannot free the gradients of FSDP2 on a two-dimensional mesh with this version of torch. "
    "Use a one-dimensional mesh, or do without step_in_backward."
)

# For each model's communication context, the layer that was reduced last.
_latest: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def group_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group"), "FSDPParamGroup", None)


def release_earlier_buffer(group: Any) -> None:
    """Follows a layer's reduction. Staying one layer behind lets its all-reduce overlap the next reduce-scatter."""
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
