"""The one error that the command line shows without a traceback."""

RESTORE_OR_MOVE = "Restore it from a copy, or move it away to resume from an older one or, with none, from the start."


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""
