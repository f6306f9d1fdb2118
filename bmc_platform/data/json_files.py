"""The rows of JSON however it is laid out: an object a line, an array, indented objects or one table."""

import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, Any

from bmc_platform.data.limits import (
    MAX_DOCUMENT_CHARACTERS,
    MAX_ROW_CHARACTERS,
    bounded_lines,
    require_utf8,
    too_large,
)
from bmc_platform.data.records import BadRow, Row
from bmc_platform.errors import UserError

CHUNK = 1 << 20
# Files that were joined together have a byte-order mark in the middle, and perhaps no line break.
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
WRAPPERS = ("data", "train", "rows", "records", "items", "examples", "instances", "pairs")
HOLDS_ALL_ROWS = re.compile(
    rf'\s*\{{(?:\s*"[^"]*"\s*:\s*\{{\s*"\d+"\s*:|.{{0,2000}}?"(?:{"|".join(WRAPPERS)})"\s*:\s*\[)', re.DOTALL
)


class WrittenNumber(float):
    """A number that is a response must stay `1.50`, and not become `1.5`."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        number = WrittenNumber(text)
        number.text = text
    return number


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key with two values gets a BadRow in their place, which sets its row aside."""
    found = dict(items)
    if len(found) < len(items):
        for key in {key for key, value in items if value != found[key]}:
            found[key] = BadRow("malformed", f"the key {key[:40]!r} has two values")
    return found


# Not strict, so that a tab typed inside a string is read as a tab.
DECODER = json.JSONDecoder(strict=False, parse_float=_number, object_pairs_hook=_object)


def json_rows(text: IO[str], uri: str, is_column: Callable[[str], bool], one_a_line: bool) -> Iterator[Row]:
    """`one_a_line` is only what the name suggests."""
    head = text.read(CHUNK)
    if not one_a_line and HOLDS_ALL_ROWS.match(head):
        values = _document_values(head, text, uri, MAX_DOCUMENT_CHARACTERS)
    elif _is_document(head.lstrip(), one_a_line):
        values = _document_values(head, text, uri, MAX_ROW_CHARACTERS)
    else:
        whole_lines = io.StringIO(head + text.readline(MAX_ROW_CHARACTERS + 1))
        values = _line_values(bounded_lines(whole_lines, uri, then=text), uri)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(first[0], dict):
        first = _rows_inside(first[0], is_column)
    for value in chain(first, values):
        if isinstance(value, dict | BadRow):
            yield value
        else:
            yield BadRow("malformed", f"{uri} has a JSON {type(value).__name__} where an object should be")


def _is_document(head: str, one_a_line: bool) -> bool:
    first_line = head.partition("\n")[0].rstrip()
    if first_line.startswith("[") or first_line == "{" or not (one_a_line or first_line.endswith("}")):
        return True
    try:
        return DECODER.raw_decode(head)[1] > len(first_line)
    except json.JSONDecodeError:
        return False


def _next_value(text: str, position: int) -> int:
    return BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]


def _line_values(lines: Iterator[str], uri: str) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        position = _next_value(line, 0)
        while position < len(line):
            try:
                value, end = DECODER.raw_decode(line, position)
                position = _next_value(line, end)
                if position < len(line) and not (isinstance(value, dict) and line[position] == "{"):
                    raise json.JSONDecodeError("Extra data", line, position)
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
                yield BadRow("broken_line", f"line {number} of {uri} is not valid JSON ({cause})")
                break
            # Only now, since a file that was cut short may end inside a character.
            if position == len(line):
                require_utf8(line, uri, number)
            yield value


def _document_values(buffer: str, text: IO[str], uri: str, limit: int) -> Iterator[Any]:
    """An array's items, or objects one after another, decoded one at a time from a moving window."""
    position, lines_before, in_array = 0, 0, False
    require_utf8(buffer, uri, 1)
    while True:
        position = _next_value(buffer, position)
        if buffer.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = DECODER.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            pending = len(buffer) - position
            # A value that the window cut short fails at the window's end, or in a string that runs to it.
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if cut_short and pending > limit:
                line = lines_before + buffer.count("\n", 0, position) + 1
                raise too_large(f"The value at line {line} of {uri}", limit) from None
            if cut_short and (more := text.read(max(CHUNK, min(3 * pending, limit + 1 - pending)))):
                lines_before += buffer.count("\n", 0, position)
                buffer, position = buffer[position:] + more, 0
                require_utf8(buffer, uri, lines_before + 1)
            elif pending or in_array:
                raise UserError(
                    f"{uri} is not valid JSON at line {lines_before + error.lineno} "
                    f"({error.msg.removesuffix(' at')}). Correct that line, and check that the file is whole."
                ) from None
            else:
                return
        else:
            yield value


def _rows_inside(whole: dict[str, Any], is_column: Callable[[str], bool]) -> list[Any]:
    """The rows of a file that is one object, which may also be its only row."""
    values = list(whole.values())
    are_columns = sum(map(is_column, whole)) > 1
    wrapped = [rows for key, rows in whole.items() if key.lower() in WRAPPERS and isinstance(rows, list)]
    lists = [rows for rows in values if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    wrapped = wrapped or [rows for rows in lists if sum(map(is_column, rows[0])) > 1]
    if len(wrapped) == 1 and not are_columns:
        names = whole.get("columns")
        if isinstance(names, list) and all(
            isinstance(cells, list) for cells in wrapped[0]
        ):  # pandas' "split"
            return [dict(zip(map(str, names), cells, strict=True)) for cells in wrapped[0]]
        return wrapped[0]
    if values and all(isinstance(cells, dict) for cells in values):
        if all("".join(cells).isdigit() for cells in values):  # pandas' default: {column: {index: value}}
            indices = dict.fromkeys(chain.from_iterable(values))
            return [{name: cells.get(index) for name, cells in whole.items()} for index in indices]
        if not any(map(is_column, whole)) and sum(map(is_column, values[0])) > 1:  # {id: row}
            return values
    # As `Dataset.to_dict` gives it: {column: [values]}. Lists of objects are one row's conversations.
    are_lists = all(isinstance(cells, list) for cells in values)
    if are_lists and len(set(map(len, values))) == 1 and not any(isinstance(x, dict) for x in chain(*values)):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [whole]
