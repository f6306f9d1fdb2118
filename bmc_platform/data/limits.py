"""The most that one row may be. A file that passes a limit is refused at that row."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from bmc_platform.data.records import BadRow
from bmc_platform.errors import UserError

MAX_ROW_CHARACTERS = 8_000_000
MAX_DOCUMENT_CHARACTERS = 300_000_000  # one JSON object around all the rows, which cannot be streamed
MAX_NESTING = 32
MAX_MESSAGES = 1000
MAX_BLANK_LINES = 1_100_000  # more than a spreadsheet has rows


def too_large(what: str, limit: int = MAX_ROW_CHARACTERS) -> UserError:
    return UserError(
        f"{what} passes the limit of {limit:,} characters. "
        "Remove it, or write one JSON object a line if it holds many rows."
    )


def too_deep(what: str) -> UserError:
    return UserError(f"{what} passes the limit of {MAX_NESTING} levels of nesting. Flatten or remove it.")


def bounded_lines(text: IO[str], uri: str, then: IO[str] | None = None) -> Iterator[str]:
    """The lines of `text` and `then`, without ever holding one that is past the limit."""
    parts = [iter(partial(part.readline, MAX_ROW_CHARACTERS + 1), "") for part in (text, then) if part]
    blank_lines = 0
    for number, line in enumerate(chain(*parts), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"Line {number} of {uri}")
        blank_lines = blank_lines + 1 if line.isspace() else 0
        if blank_lines > MAX_BLANK_LINES:
            raise UserError(
                f"{uri} passes the limit of {MAX_BLANK_LINES:,} blank lines in a row. Remove them."
            )
        yield line


def require_utf8(text: str, uri: str, first_line: int) -> None:
    """`text` was decoded with its invalid bytes escaped. Which code page they are in can only be guessed."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        line, byte = first_line + text.count("\n", 0, error.start), ord(text[error.start]) & 0xFF
        raise UserError(
            f"{uri} is not UTF-8 text: line {line} has the byte 0x{byte:02X}, as in an encoding such as "
            "Windows-1252. Save it as UTF-8, which Excel calls 'CSV UTF-8'."
        ) from None


def check_size(value: Any, what: str) -> None:
    level, characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, dict | list):
                below += item.values() if isinstance(item, dict) else item
            elif isinstance(item, BadRow):  # left by the JSON reader
                raise item
        if characters > MAX_ROW_CHARACTERS:
            raise too_large(what)
        if not below:
            return
        level = below
    raise too_deep(what)
