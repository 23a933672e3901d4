"""Ctrl-C and SIGTERM stop a run between two steps, where its state is whole and can be saved."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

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


class _OutlastsItsReader:
    """Ctrl-C also ends the `tee` that reads the output, and a line that fails must not cost the run its checkpoint."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


@contextmanager
def lasting_output() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log in Windows's code page cannot hold every reply
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(_OutlastsItsReader(sys.stdout)), redirect_stderr(_OutlastsItsReader(sys.stderr)):
        yield
