"""The failures that a command reports as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can correct. The message names the cause and the cure. Exit status 2."""


class StageError(Exception):
    """Work that could not finish, for a reason that the message gives in full. Exit status 1."""


class Stopped(Exception):
    """Raised inside a stage once the user has interrupted the command."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to a misspelt one."""
    names = sorted(valid)
    close = get_close_matches(name, names, n=1, cutoff=0.5)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names) or '(none)'}."
