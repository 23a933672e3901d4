"""Notices what `step_in_backward` has to serve, and refuses what would silently go wrong with it.

torch offers no hook for these, and a freed gradient leaves nothing to notice them by. So a few of its functions are
wrapped for as long as a handle lives. A wrapper minds only the parameters of a live handle.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint  # so that its patches are in place before the first forward pass
from torch import Tensor
from torch.utils._pytree import tree_leaves

from frugal_opt import sharding
from frugal_opt.backward import segments
from frugal_opt.backward.backward_pass import BackwardPass
from frugal_opt.compat import ddp, patches

_REPLICAS = (
    "step_in_backward runs on one of {ranks} ranks, and steps parameters that are not sharded by this rank's own "
    "gradients. If other ranks hold replicas of them, those will drift apart, since no .grad is left to average after "
    "backward(). Use DDP or FSDP2, or average in Tensor.register_hook. Pipeline stages and independent models are "
    "fine."
)
_CLIPPING = (
    "step_in_backward has already applied and freed these gradients, so clip_grad_norm_ and clip_grad_value_ would "
    "clip nothing and report a norm of 0. Remove the call, pass max_grad_norm to step_in_backward, and read the norm "
    "from handle.grad_norm. With Trainer, use frugal_opt.configure_trainer(..., step_in_backward=True)."
)


# For each FSDP2 model's communication context, the layer that was reduced last.
_latest_layers: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def _passes() -> list[BackwardPass]:
    return [handle._pass for handle in live_handles()]


def _watching(params: Iterable[Tensor]) -> list[BackwardPass]:
    params = list(params)
    return [backward for backward in _passes() if backward.watches(params)]


def warn_of_replicas(backward: BackwardPass) -> bool:
    """Only a collective could tell replicas from pipeline stages, and it would hang on a rank that has no handle."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    params = (param for param in backward.params if param.requires_grad and id(param) not in backward.ddp)
    if is_alone := any(not sharding.is_sharded(param) and not param._backward_hooks for param in params):
        warnings.warn(_REPLICAS.format(ranks=dist.get_world_size()), RuntimeWarning, stacklevel=2)
    return is_alone


def _scale(scale: Callable[..., Any], self: Any, outputs: Any) -> Any:
    outputs = list(outputs) if isinstance(outputs, Iterator) else outputs
    scaled = scale(self, outputs)
    for handle in live_handles() if self.is_enabled() else ():
        # Under FSDP2 the graph ends in gathered copies, which cannot be told from another model's parameters.
        if any(map(sharding.is_sharded, handle._pass.params)) or handle._pass.watches(_leaves_behind(outputs)):
            handle._on_scaled(self)
    return scaled


def _leaves_behind(outputs: Any) -> Iterator[Tensor]:
    nodes = [getattr(output, "grad_fn", None) for output in tree_leaves(outputs)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            yield from segments.params_of(node)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf


def _build_buckets(build: Callable[..., Any], self: Any, params: list[Tensor], *args: Any, **kwargs: Any) -> None:
    if _watching(params):
        ddp.drop_buckets(self)
    else:
        build(self, params, *args, **kwargs)


@torch._disable_dynamo
def _before_ddp_forward(prepare: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    for backward in _watching(ddp.params_of(self)) if torch.is_grad_enabled() else ():
        backward.ddp.adopt(self)
    return prepare(self, *args, **kwargs)


def _prepare(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    prepared = prepare(*args, **kwargs)
    for each in prepared if isinstance(prepared, tuple) else (prepared,):
        for handle in live_handles() if isinstance(each, torch.optim.Optimizer) else ():
            handle._on_prepared(each)
    return prepared


@torch._disable_dynamo
def _reduce_layer(post_backward: Callable[..., Any], layer: Any, *args: Any) -> None:
    post_backward(layer, *args)
    params = [param.sharded_param for param in layer.fsdp_params]
    streams = [stream for backward in _passes() if (stream := backward.end_layer(params, layer.device_handle))]
    if streams and getattr(layer.mesh_info, "replicate_mesh_dim", None) is not None:
        # HSDP would keep every layer's buffer to the end. It comes from the reduce-scatter stream, which must not reuse
        # it before its steps are done. Staying one layer behind lets an all-reduce overlap the next reduce-scatter.
        layer._post_reduce_event = streams[-1].record_event()
        earlier = _latest_layers.get(layer.comm_ctx, lambda: None)()
        _latest_layers[layer.comm_ctx] = weakref.ref(layer)
        if earlier is not None and earlier is not layer and earlier._all_reduce_state is not None:
            if earlier._post_reduce_event is not None:
                layer.comm_ctx.reduce_scatter_stream.wait_event(earlier._post_reduce_event)
            earlier._all_reduce_state = None


def _run_reentrant(forward: Callable[..., Any], node: Any, *args: Any) -> Any:
    def on_recompute() -> None:
        for backward in _passes():
            backward.follow_task()

    with segments.record_node(node, on_recompute):
        return forward(node, *args)


def _clip(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    # Callers often leave out the parameters that have no gradient, which may be all of them.
    if any(backward.stepped for backward in (_watching(parameters) if parameters else _passes())):
        raise RuntimeError(_CLIPPING)
    return clip(parameters, *args, **kwargs)


_PATCHES = patches.Shared(
    scale=_scale,
    ddp_buckets=_build_buckets,
    ddp_forward=_before_ddp_forward,
    fsdp_layer=_reduce_layer,
    reentrant=_run_reentrant,
    non_reentrant=segments.record_frame,
    clip_norm=_clip,
    clip_value=_clip,
    accelerate_clip=lambda clip, self, *args, **kwargs: _clip(clip.__get__(self), *args, **kwargs),
    accelerate_prepare=_prepare,
)
# Only its optimizer keeps a handle alive. A further `install` covers the libraries that have been imported since.
install, remove, live_handles = _PATCHES.hold, _PATCHES.release, _PATCHES.holders
