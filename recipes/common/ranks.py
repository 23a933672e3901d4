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


def gathered(value: Result) -> list[Result]:
    """Every rank's."""
    values = [value] * count()
    if are_joined():
        dist.all_gather_object(values, value, group=_control)
    return values


def total(value: float) -> float:
    return sum(gathered(value))


def largest(value: int) -> int:
    return max(gathered(value))


def on_first(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call `function` on rank 0 alone. Every rank waits for it, and gets its result or its InputError."""
    result: Any = _agreed(lambda: None if rank() else function(*args, **kwargs), names_rank=False)
    return gathered(result)[0]


def on_each(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call `function` on every rank. An InputError on any of them is raised on all."""
    return _agreed(lambda: function(*args, **kwargs), names_rank=True)


def _agreed(call: Callable[[], Result], names_rank: bool) -> Result:
    if not are_joined():
        return call()
    try:
        result, message = call(), None
    except InputError as error:
        message = str(error)
    for place, each in enumerate(messages := gathered(message)):
        if each is not None:
            raise SharedError(f"On rank {place}: {each}" if names_rank and len(set(messages)) > 1 else each)
    return result


@contextmanager
def held_by_first(manager: AbstractContextManager[Result]) -> Iterator[Result]:
    """Rank 0 alone enters and leaves `manager`. Every rank gets its value."""
    with ExitStack() as stack:
        yield on_first(stack.enter_context, manager)
        on_first(stack.close)
