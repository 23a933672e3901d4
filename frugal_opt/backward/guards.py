"""Refuses what would silently go wrong with `step_in_backward`, and notices the wrappers that it has to serve.

torch offers no hook for these, and a freed gradient leaves nothing to notice them by. So a few of its functions are
wrapped for as long as a handle lives. A wrapper changes no result, and minds only the parameters of a live handle.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint  # so that its guard is in place before the first forward pass
from torch import Tensor
from torch.utils._pytree import tree_leaves

from frugal_opt import sharding
from frugal_opt.backward import fsdp, segments
from frugal_opt.backward.stepper import Stepper
from frugal_opt.foreign import ddp, patches, wrappers

_SCALER = (
    "step_in_backward cannot work with a GradScaler: the weights would move by scaled gradients, and a step that "
    "overflows could not be skipped. Train in bfloat16, which needs no scaler, or do without step_in_backward."
)
_DEEPSPEED = (
    "step_in_backward cannot work with DeepSpeed, at any stage: its engine averages, accumulates and clips gradients "
    "after the backward pass, when the weights have already moved. Use FSDP2 (torch.distributed.fsdp.fully_shard), or "
    "do without step_in_backward."
)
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

_steppers: list[Stepper] = []
_on_prepared: dict[Stepper, Callable[[Any], None]] = {}
_undo: dict[str, patches.Undo] = {}


def install_guards(stepper: Stepper, on_prepared: Callable[[Any], None]) -> None:
    """`on_prepared` is given each optimizer that accelerate has wrapped."""
    _steppers.append(stepper)
    _on_prepared[stepper] = on_prepared
    cover_libraries()


def cover_libraries() -> None:
    """Some may be imported at any time."""
    for name, guard in _GUARDS.items():
        if name not in _undo and patches.owner_of(name):
            if name == "deepspeed":
                refuse_deepspeed([param for stepper in _steppers for param in stepper.params])
            _undo[name] = patches.wrap(name, guard)


def remove_guards(stepper: Stepper) -> None:
    _steppers.remove(stepper)
    del _on_prepared[stepper]
    for name in [] if _steppers else list(_undo):
        if _undo[name]():  # otherwise someone has wrapped ours, which is harmless
            del _undo[name]


def watches(params: Iterable[Tensor]) -> bool:
    params = list(params)
    return any(stepper.watches(params) for stepper in _steppers)


def refuse_scaler(scaler: Any) -> None:
    if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
        raise RuntimeError(_SCALER)


def refuse_deepspeed(params: list[Tensor]) -> None:
    if wrappers.around(patches.owner_of("deepspeed"), params):
        raise RuntimeError(_DEEPSPEED)


def warn_of_replicas(params: Iterable[Tensor]) -> bool:
    """Only a collective could tell replicas from pipeline stages, and it would hang on a rank that has no handle."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    if any(param.requires_grad and not sharding.is_sharded(param) and not param._backward_hooks for param in params):
        warnings.warn(_REPLICAS.format(ranks=dist.get_world_size()), RuntimeWarning, stacklevel=2)
        return True
    return False


def _scale(scale: Callable[..., Any], self: Any, outputs: Any) -> Any:
    if _steppers and self.is_enabled():
        if isinstance(outputs, Iterator):
            outputs = list(outputs)
        # Under FSDP2 the graph ends in gathered copies, which cannot be told from another model's parameters.
        sharded = any(sharding.is_sharded(param) for stepper in _steppers for param in stepper.params)
        if sharded or watches(_leaves_behind(outputs)):
            refuse_scaler(self)
    return scale(self, outputs)


def _leaves_behind(outputs: Any) -> Iterator[Tensor]:
    nodes = [getattr(output, "grad_fn", None) for output in tree_leaves(outputs)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            yield from segments.reads_of(node)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf


def _start_ddp(start: Callable[..., Any], self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    start(self, module, *args, **kwargs)
    for stepper in _steppers:
        if stepper.watches(module.parameters()):
            stepper.averager.adopt([self])


def _build_buckets(build: Callable[..., Any], self: Any, params: list[Tensor], *args: Any, **kwargs: Any) -> None:
    if watches(params):
        ddp.drop_buckets(self)
    else:
        build(self, params, *args, **kwargs)


def _start_deepspeed(start: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    modules = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.nn.Module)]
    if any(watches(module.parameters()) for module in modules):
        raise RuntimeError(_DEEPSPEED)
    start(self, *args, **kwargs)


def _prepare(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    prepared = prepare(*args, **kwargs)
    for each in prepared if isinstance(prepared, tuple) else (prepared,):
        for on_prepared in list(_on_prepared.values()) if isinstance(each, torch.optim.Optimizer) else ():
            on_prepared(each)
    return prepared


def _reduce_layer(reduce: Callable[..., Any], layer: list[Any], *args: Any, **kwargs: Any) -> Any:
    params = [param.sharded_param for param in reversed(layer)]
    last = [next((param for param in params if stepper.watches([param])), None) for stepper in _steppers]
    return fsdp.reduce_layer(functools.partial(reduce, layer, *args, **kwargs), last)


def _finish_layer(post_backward: Callable[..., Any], group: Any, *args: Any) -> None:
    post_backward(group, *args)
    if watches(param.sharded_param for param in group.fsdp_params):
        fsdp.release_earlier_buffer(group)


@torch._disable_dynamo
def _zero_grad(zero_grad: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """After a pass that an exception cut short, this is how a loop says that it gives the batch up."""
    for stepper in _steppers:
        is_module = isinstance(self, torch.nn.Module)
        params = self.parameters() if is_module else (param for group in self.param_groups for param in group["params"])
        stepper.abandon_broken_pass(params)
    return zero_grad(self, *args, **kwargs)


def _run_segment(forward: Callable[..., Any], node: Any, *args: Any) -> Any:
    def on_recompute() -> None:
        for stepper in _steppers:
            stepper.await_end_of_pass()

    return segments.record(node, functools.partial(forward, node, *args), on_recompute)


def _clip(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    _refuse_freed(parameters)
    return clip(parameters, *args, **kwargs)


def _clip_as_method(clip: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    return _clip(functools.partial(clip, self), *args, **kwargs)


def _norm(norm: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not tensors:
        _refuse_freed([])
    return norm(tensors, *args, **kwargs)


def _refuse_freed(parameters: list[Tensor]) -> None:
    # Callers often leave out the parameters that have no gradient, which may be all of them.
    if any(stepper.has_taken_gradients and (not parameters or stepper.watches(parameters)) for stepper in _steppers):
        raise RuntimeError(_CLIPPING)


_GUARDS: dict[str, Callable[..., Any]] = {
    "scale": _scale,
    "ddp": _start_ddp,
    "ddp_buckets": _build_buckets,
    "deepspeed": _start_deepspeed,
    "segment": _run_segment,
    "optimizer_zero_grad": _zero_grad,
    "module_zero_grad": _zero_grad,
    "clip_norm": _clip,
    "clip_value": _clip,
    "total_norm": _norm,
    "accelerate_clip": _clip_as_method,
    "accelerate_prepare": _prepare,
    "fsdp_reduce": _reduce_layer,
    "fsdp_layer": _finish_layer,
}
