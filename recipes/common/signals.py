"""Ctrl-C and SIGTERM stop a run between two steps, where its state is whole and can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import ranks


class Interrupted(KeyboardInterrupt):
    """Its argument is the signal's number."""


class StopRequest:
    number: int | None = None

    def is_set(self) -> bool:
        """On any rank, so that all of them stop after the same step."""
        return ranks.largest(self.number or 0) > 0

    def raise_if_set(self) -> None:
        if number := ranks.largest(self.number or 0):
            raise Interrupted(number)


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Note a signal in place of dying of it. A second Ctrl-C raises at once, and an ignored signal stays ignored."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if request.number is not None and number == signal.SIGINT:
            raise Interrupted(number)
        request.number = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
