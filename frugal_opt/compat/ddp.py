"""Takes the averaging of gradients away from DistributedDataParallel, and gives it back.

DDP's reducer keeps a copy of every gradient in its buckets, and hands over the averages only when the pass has ended.
So a stand-in takes its place. The wrapper still broadcasts weights and buffers, moves inputs and follows `no_sync`.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_UNSUPPORTED = (
    "step_in_backward averages the gradients in DDP's place, and cannot do so with {feature}. Leave that out, use "
    "FSDP2 (torch.distributed.fsdp.fully_shard), or do without step_in_backward."
)
_TAKEN = (
    "Another handle of step_in_backward already averages the gradients of this DistributedDataParallel. Give one "
    "optimizer all the parameters that are to step in backward, in as many groups as you need."
)
_FEATURES = {"_set_comm_hook_name": "a communication hook"}
_FEATURES |= dict.fromkeys(("_set_uneven_input_join", "_set_forward_pass_work_handle"), "join()")
# What DDP asks of its reducer and its logger in any run.
_ROUTINE = {
    *("prepare_for_forward", "prepare_for_backward", "_rebuild_buckets", "_set_static_graph", "_delay_all_reduce"),
    *("set_runtime_stats_and_log", "set_error_and_log"),
}

_taken: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _StandIn:
    """Once the wrapper is given back, its next use builds the real thing. Any sooner, that might not fit in memory."""

    def __init__(self, wrapper: nn.Module, role: str) -> None:
        self._wrapper, self._role = weakref.ref(wrapper), role

    def _get_ddp_logging_data(self) -> Any:
        return types.SimpleNamespace(strs_map={}, ints_map={})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        wrapper = self._wrapper()
        if wrapper not in _taken:
            _rebuild(wrapper)
            return getattr(getattr(wrapper, self._role), name)
        if name not in _ROUTINE:
            raise RuntimeError(_UNSUPPORTED.format(feature=_FEATURES.get(name, f"DDP's {name}")))
        return lambda *args: None


def drop_buckets(wrapper: Any) -> None:
    wrapper.reducer, wrapper.logger = _StandIn(wrapper, "reducer"), _StandIn(wrapper, "logger")


def _rebuild(wrapper: Any) -> None:
    """As DDP does after it was unpickled."""
    params, are_sparse = wrapper._build_params_for_reducer()
    names, is_static = wrapper._build_debug_param_to_name_mapping(params), wrapper.static_graph
    inspect.unwrap(type(wrapper)._ddp_init_helper)(wrapper, params, are_sparse, names, is_static)
    if is_static:
        wrapper.static_graph = False  # or the next call would only warn
        wrapper._set_static_graph()


def check(wrapper: Any) -> None:
    if wrapper in _taken:
        raise RuntimeError(_TAKEN)
    tables = [module for module in wrapper.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    features = {
        "a communication hook": getattr(wrapper, "_comm_hooks", None),
        "DDP's mixed_precision": wrapper.mixed_precision,
        "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
        "optimize_ddp='python_reducer'": wrapper._use_python_reducer,
        "tensor parallelism": any(hasattr(param, "_st_info") for param in params_of(wrapper)),
        "sparse gradients": any(table.sparse and table.weight.requires_grad for table in tables),
    }
    if feature := next((feature for feature, is_used in features.items() if is_used), None):
        raise RuntimeError(_UNSUPPORTED.format(feature=feature))


def take(wrapper: nn.Module) -> None:
    _taken.add(wrapper)
    drop_buckets(wrapper)


def give_back(wrappers: Iterable[nn.Module]) -> None:
    _taken.difference_update(wrappers)


def params_of(wrapper: Any) -> list[nn.Parameter]:
    """Without those that it was told to ignore."""
    return wrapper._module_parameters


def wrappers_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
