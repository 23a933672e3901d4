"""From a recipe's command line to its exit code."""

import shlex
import signal
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from . import ranks
from .errors import InputError
from .flags import parse_flags
from .run_folder import RunFolder
from .signals import Interrupted, lasting_output


@lasting_output()
def run_command(command: Callable[..., int], *to_parse: Any) -> int:
    """Returns what `command(out, **flags)` does, or 2 for bad input, or 128 plus the number of a signal."""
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
    except OSError as error:
        if not error.filename:
            raise
        print(f"error: {error}. Check that path and its disk.", file=sys.stderr)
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
