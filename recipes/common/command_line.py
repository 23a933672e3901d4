"""From a recipe's command line to its exit code."""

import io
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

from . import ranks
from .errors import InputError
from .flags import parse_flags
from .run_folder import RunFolder
from .signals import Interrupted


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


def run_command(command: Callable[..., int], *to_parse: Any) -> int:
    """Returns what `command(out, **flags)` does, or 2 for bad input, or 128 plus the number of a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log in Windows's code page cannot hold every reply
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(_OutlastsItsReader(sys.stdout)), redirect_stderr(_OutlastsItsReader(sys.stderr)):
        return _exit_code(command, *to_parse)


def _exit_code(command: Callable[..., int], *to_parse: Any) -> int:
    out, speaks = None, ranks.rank_on_node() == 0
    try:
        given = ranks.on_each(parse_flags, *to_parse)
        default = ranks.on_first(unused_folder)
        out = Path(given.pop("out", None) or default)
        return command(out, **given)
    except InputError as error:
        if speaks or not isinstance(error, ranks.SharedError):
            print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        started = out and RunFolder(out.expanduser()).is_started()
        hint = f" Continue with: --resume --out {shlex.quote(str(out))}" if started else ""
        if speaks:
            print(f"\nStopped.{hint}", file=sys.stderr)
        return 128 + (interruption.args[0] if isinstance(interruption, Interrupted) else signal.SIGINT)


def unused_folder() -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in candidates if not path.exists())
