"""The processes that torchrun starts, and how they agree. A process on its own is rank 0 of 1.

Every rank must make the same calls to this module in the same order.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from .errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The others wait while rank 0 tokenizes. A rank that dies ends the wait at once, since its connections close.
_PATIENCE = timedelta(days=7)
_FAREWELL = timedelta(seconds=20)
# For decisions and figures. It is gloo on GPUs too, so that waiting occupies no GPU and trips no watchdog.
_control: Any = None


class SharedError(InputError):
    """Raised on every rank at the same point."""


@contextmanager
def joined() -> Iterator[None]:
    """Connect to the other ranks, if torchrun started this process."""
    global _control
    if are_joined() or not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield
        return
    store, place, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=place, world_size=size)
    _control = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield
        # torchrun ends every rank when one exits with an error, so none leaves before all have had their say.
        with suppress(RuntimeError):
            dist.monitored_barrier(_control, _FAREWELL)
    finally:
        _control = None
        dist.destroy_process_group()


def are_joined() -> bool:
    return _control is not None


def control_group() -> Any:
    return _control


def rank() -> int:
    return dist.get_rank() if are_joined() else 0


def count() -> int:
    return dist.get_world_size() if are_joined() else 1


def rank_on_node() -> int:
    return int(os.environ["LOCAL_RANK"]) if are_joined() else 0


def total(value: float) -> float:
    return _reduce(value, "SUM")


def largest(value: int) -> int:
    return int(_reduce(value, "MAX"))


def _reduce(value: float, operation: str) -> float:
    if not are_joined():
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), group=_control)
    return tensor.item()


def on_first(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call `function` on rank 0 alone. Every rank waits for it, and gets its result or its InputError."""
    if not are_joined():
        return function(*args, **kwargs)
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = function(*args, **kwargs) if rank() == 0 else None
    except InputError as error:
        outcome[1] = str(error)
    dist.broadcast_object_list(outcome, src=0, group=_control)
    if outcome[1] is not None:
        raise SharedError(outcome[1])
    return outcome[0]


def on_each(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call `function` on every rank. An InputError on any of them is raised on all."""
    if not are_joined():
        return function(*args, **kwargs)
    message = None
    try:
        result = function(*args, **kwargs)
    except InputError as error:
        message = str(error)
    messages = [None] * count()
    dist.all_gather_object(messages, message, group=_control)
    for place, message in enumerate(messages):
        if message is not None:
            raise SharedError(message if len(set(messages)) == 1 else f"On rank {place}: {message}")
    return result


@contextmanager
def held_by_first(manager: AbstractContextManager[Result]) -> Iterator[Result]:
    """Rank 0 alone enters and leaves `manager`. Every rank gets its value."""
    with ExitStack() as stack:
        yield on_first(stack.enter_context, manager)
        on_first(stack.close)
