"""The most that one row may be. A file that passes a limit is refused at that row."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from bmc_platform.errors import UserError

MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 32
MAX_MESSAGES = 1000


def too_large(what: str) -> UserError:
    return UserError(
        f"{what} passes the limit of {MAX_ROW_CHARACTERS:,} characters for a row. "
        "Remove it, or write one JSON object a line if it holds many rows."
    )


def too_deep(what: str) -> UserError:
    return UserError(f"{what} passes the limit of {MAX_NESTING} levels of nesting. Flatten or remove it.")


def bounded_lines(text: IO[str], uri: str, then: IO[str] | None = None) -> Iterator[str]:
    """The lines of `text` and `then`, without ever holding one that is past the limit."""
    parts = [iter(partial(part.readline, MAX_ROW_CHARACTERS + 1), "") for part in (text, then) if part]
    for number, line in enumerate(chain(*parts), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"Line {number} of {uri}")
        yield line


def check_size(value: Any, what: str) -> None:
    level, characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, dict | list):
                below += item.values() if isinstance(item, dict) else item
        if characters > MAX_ROW_CHARACTERS:
            raise too_large(what)
        if not below:
            return
        level = below
    raise too_deep(what)
