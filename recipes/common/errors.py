"""The one error that the command line shows without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

RESTORE_OR_MOVE = "Restore it from a copy, or move it away to resume from an older one or, with none, from the start."


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


@contextmanager
def explained(
    problem: str, remedy: str = "", kinds: type[Exception] | tuple[type[Exception], ...] = Exception
) -> Iterator[None]:
    """Turns a library's error into an InputError. Most loaders' errors share no base class below Exception."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{problem}: {str(error).rstrip('.')}. {remedy}".rstrip()) from error
