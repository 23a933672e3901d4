"""Refuses what would silently go wrong with `step_in_backward`.

torch offers no hook for these, and a freed gradient leaves nothing to notice them by. So a few of its functions are
wrapped for as long as a handle lives. A wrapper changes no result, and minds only the parameters of a live handle.
"""

import functools
import gc
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.utils._pytree import tree_leaves

from frugal_opt import sharding
from frugal_opt.backward import hsdp, segments
from frugal_opt.foreign import wrappers

if TYPE_CHECKING:
    from frugal_opt.backward.handle import BackwardHandle

_SCALER = (
    "step_in_backward cannot work with a GradScaler: the weights would move by scaled gradients, and a step that "
    "overflows could not be skipped. Train in bfloat16, which needs no scaler, or do without step_in_backward."
)
_DDP = (
    "step_in_backward cannot work with DistributedDataParallel: each rank would step on its own gradients before DDP "
    "has averaged them. Use FSDP2 (torch.distributed.fsdp.fully_shard), or do without step_in_backward."
)
_DEEPSPEED = (
    "step_in_backward cannot work with DeepSpeed, at any stage: its engine averages, accumulates and clips gradients "
    "after the backward pass, when the weights have already moved. Use FSDP2 (torch.distributed.fsdp.fully_shard), or "
    "do without step_in_backward."
)
_REPLICAS = (
    "step_in_backward runs on one of {ranks} ranks, and steps parameters that are not sharded by this rank's own "
    "gradients. If other ranks hold replicas of them, those will drift apart, since no .grad is left to average after "
    "backward(). Use FSDP2, or average in Tensor.register_hook. Pipeline stages and independent models are fine."
)
_CLIPPING = (
    "step_in_backward has already applied and freed these gradients, so clip_grad_norm_ and clip_grad_value_ would "
    "clip nothing and report a norm of 0. Remove the call, pass max_grad_norm to step_in_backward, and read the norm "
    "from handle.grad_norm. With Trainer, use frugal_opt.configure_trainer(..., step_in_backward=True)."
)

_handles: list["BackwardHandle"] = []
# (id of the owner, attribute) -> the owner, what was there, and our wrapper
_wrapped: dict[tuple[int, str], tuple[Any, Any, Any]] = {}


def install_guards(handle: "BackwardHandle") -> None:
    _handles.append(handle)
    from torch.utils.checkpoint import CheckpointFunction

    _wrap(torch.amp.GradScaler, "scale", _scale)
    _wrap(DistributedDataParallel, "__init__", _start_ddp)
    _wrap(CheckpointFunction, "forward", _run_segment)
    _wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)
    _wrap(torch.nn.Module, "zero_grad", _zero_grad)
    for name, guard in (("_clip_grads_with_norm_", _clip), ("clip_grad_value_", _clip), ("_get_total_norm", _norm)):
        # Their decorator's closure holds the body. Wrapping it there also reaches those who imported them by name.
        cells = getattr(clip_grad, name).__closure__ or ()
        owner, attribute = (next(iter(cells)), "cell_contents") if len(cells) == 1 else (clip_grad, name)
        _wrap(owner, attribute, guard)
    cover_libraries()


def cover_libraries() -> None:
    """These may be imported at any time."""
    # Its clipping calls nothing of torch's when there are no gradients.
    if accelerator := getattr(sys.modules.get("accelerate"), "Accelerator", None):
        _wrap(accelerator, "clip_grad_norm_", _clip_as_method)
    if group := hsdp.group_class():
        _wrap(group, "post_backward", _reduce_layer)
    if (engine := _deepspeed_engine()) and (id(engine), "__init__") not in _wrapped:
        _refuse_deepspeed(param for handle in _handles for param in handle._hooks)
        _wrap(engine, "__init__", _start_deepspeed)


def remove_guards(handle: "BackwardHandle") -> None:
    _handles.remove(handle)
    if not _handles:
        for key, (owner, original, wrapper) in list(_wrapped.items()):
            if _attribute(owner, key[1]) is wrapper:  # otherwise someone has wrapped ours, which is harmless
                setattr(owner, key[1], original)
                del _wrapped[key]


def watches(params: Iterable[Tensor]) -> bool:
    return any(param in handle._hooks for param in params for handle in _handles)


def watchers(params: list[Tensor]) -> list["BackwardHandle"]:
    return [handle for handle in _handles if any(param in handle._hooks for param in params)]


def lightning_setup_call() -> object | None:
    """Stands for the running call of `configure_optimizers`, if there is one. Only the call stack shows it."""
    frame, outermost = inspect.currentframe(), None
    while frame:
        outermost = frame if frame.f_code.co_name == "configure_optimizers" else outermost
        frame = frame.f_back
    # The frame itself would keep its optimizer alive, and its id is reused.
    return outermost.f_locals.setdefault("_frugal_opt_call", object()) if outermost else None


def refuse_scaler(scaler: Any) -> None:
    if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
        raise RuntimeError(_SCALER)


def refuse_late_averaging(params: list[Tensor]) -> None:
    if wrappers.under_ddp(params):
        raise RuntimeError(_DDP)
    _refuse_deepspeed(params)


def warn_of_replicas(params: Iterable[Tensor]) -> bool:
    """Only a collective could tell replicas from pipeline stages, and it would hang on a rank that has no handle."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    if any(param.requires_grad and not sharding.is_sharded(param) and not param._backward_hooks for param in params):
        warnings.warn(_REPLICAS.format(ranks=dist.get_world_size()), RuntimeWarning, stacklevel=2)
        return True
    return False


def _deepspeed_engine() -> Any:
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def _refuse_deepspeed(params: Iterable[Tensor]) -> None:
    """At stage 0 parameters keep no trace of their engine, hence the search."""
    if engine := _deepspeed_engine():
        ours = set(params)
        gc.collect()
        built = (found for found in gc.get_objects() if issubclass(type(found), engine) and "_modules" in vars(found))
        if any(param in ours for found in built for param in found.parameters()):
            raise RuntimeError(_DEEPSPEED)


def _attribute(owner: Any, name: str) -> Any:
    return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)


def _wrap(owner: Any, name: str, guard: Callable[..., Any]) -> None:
    if (id(owner), name) in _wrapped:
        return
    original, function = _attribute(owner, name), getattr(owner, name)

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(function, *args, **kwargs) if _handles else function(*args, **kwargs)

    wrapper = staticmethod(guarded) if isinstance(original, staticmethod) else guarded
    _wrapped[id(owner), name] = owner, original, wrapper
    setattr(owner, name, wrapper)


def _scale(scale: Callable[..., Any], self: Any, outputs: Any) -> Any:
    if self.is_enabled():
        if isinstance(outputs, Iterator):
            outputs = list(outputs)
        # Under FSDP2 the graph ends in gathered copies, which cannot be told from another model's parameters.
        sharded = any(sharding.is_sharded(param) for handle in _handles for param in handle._hooks)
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
    if watches(module.parameters()):
        raise RuntimeError(_DDP)
    start(self, module, *args, **kwargs)


def _start_deepspeed(start: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    modules = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.nn.Module)]
    if any(watches(module.parameters()) for module in modules):
        raise RuntimeError(_DEEPSPEED)
    start(self, *args, **kwargs)


def _reduce_layer(post_backward: Callable[..., Any], group: Any, *args: Any) -> None:
    post_backward(group, *args)
    if watches(param.sharded_param for param in group.fsdp_params):
        hsdp.release_earlier_buffer(group)


@torch._disable_dynamo
def _zero_grad(zero_grad: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """After a pass that an exception cut short, this is how a loop says that it gives the batch up."""
    for handle in [handle for handle in _handles if handle._was_cut_short()]:
        is_module = isinstance(self, torch.nn.Module)
        params = self.parameters() if is_module else (param for group in self.param_groups for param in group["params"])
        if any(param in handle._hooks for param in params):
            handle._abandon_pass()
    return zero_grad(self, *args, **kwargs)


def _run_segment(forward: Callable[..., Any], node: Any, *args: Any) -> Any:
    def on_recompute() -> None:
        for handle in _handles:
            handle._await_end_of_pass()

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
    for handle in _handles:
        # Callers often leave out the parameters that have no gradient, which may be all of them.
        if handle._stepped and (not parameters or any(param in handle._hooks for param in parameters)):
            raise RuntimeError(_CLIPPING)
