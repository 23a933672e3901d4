"""Runs the work of many parameters side by side, so that their small requests are served in batches.

A task is a generator. It yields a request, such as a sum over shards or a QR, and is sent the answer. Tasks are
advanced in their given order, so every rank makes the same collective calls in the same order.
"""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


class Request(NamedTuple):
    """Requests with equal `serve` and `key` are answered by one call, `serve(key, payloads)`."""

    serve: Callable[[Any, list[Any]], list[Any]]
    key: Hashable
    payload: Any


Task = Generator[Request, Any, Result]


def run(tasks: Iterable[Task[Result]]) -> list[Result]:
    running = dict(enumerate(tasks))
    answers: dict[int, Any] = dict.fromkeys(running)
    results: dict[int, Result] = {}
    while running:
        batches: dict[tuple[Any, Hashable], dict[int, Any]] = defaultdict(dict)
        for index, task in list(running.items()):
            try:
                request = task.send(answers.pop(index))
                batches[request.serve, request.key][index] = request.payload
            except StopIteration as finished:
                results[index] = finished.value
                del running[index]
        for (serve, key), payloads in batches.items():
            answers.update(zip(payloads, serve(key, list(payloads.values())), strict=True))
    return [results[index] for index in sorted(results)]


def waves(tasks: Iterable[tuple[Item, int]], budget: float) -> Iterator[list[Item]]:
    """Cuts (task, scratch space) pairs into runs that fit the budget together."""
    wave: list[Item] = []
    used = 0
    for task, cost in tasks:
        if wave and used + cost > budget:
            yield wave
            wave, used = [], 0
        wave.append(task)
        used += cost
    if wave:
        yield wave


def read(scalar: Tensor) -> Task[float]:
    """Brings a number to the host, with one synchronisation for the whole batch."""
    return (yield Request(_read_all, (scalar.device, scalar.dtype), scalar))


def _read_all(key: Hashable, scalars: list[Tensor]) -> list[float]:
    return torch.stack(scalars).tolist()


def read_later(flags: Tensor) -> Callable[[], bytes]:
    """Starts a copy to the host. The function that it returns waits only if that has yet to arrive."""
    copy = flags.to("cpu", non_blocking=True)
    arrival = None if flags.is_cpu else torch.accelerator.current_stream(flags.device).record_event()

    @functools.cache
    def arrived() -> bytes:
        if arrival:
            arrival.synchronize()
        return ctypes.string_at(copy.data_ptr(), copy.nbytes)

    return arrived
