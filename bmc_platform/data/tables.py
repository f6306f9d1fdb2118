"""CSV and TSV as spreadsheets save them. Every cell stays text, so `007` and `NA` survive."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from bmc_platform.data.limits import MAX_ROW_CHARACTERS
from bmc_platform.data.records import BadRow
from bmc_platform.errors import UserError

DELIMITERS = ",\t;|"
LINES_ABOVE_HEADER = 20
MESSAGES_CELL = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
NAMES_A_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")


def table_rows(
    lines: Iterator[str], uri: str, is_column: Callable[[str], bool]
) -> Iterator[dict[str, Any] | BadRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(lines, LINES_ABOVE_HEADER + 1))
    if not "".join(top).strip():
        return
    above, delimiter, header = _find_header(top, is_column)
    if twice := [name for name in header if name and is_column(name) and header.count(name) > 1]:
        raise UserError(f"{uri} has two columns called '{twice[0]}'. Rename one.")
    # Only a header written as "a, b, c" says that the space after a delimiter is no part of the text.
    spaced = len(header) > 1 and top[above].count(f"{delimiter} ") == len(header) - 1
    below = chain(top[above + 1 :], lines)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = above + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _row(header, cells, f"line {line} of {uri}", delimiter)
            line = above + 2 + reader.line_num
    except csv.Error as error:
        # After a stray quote nobody can say where the following rows begin.
        raise UserError(
            f"The row at line {line} of {uri} is broken ({error}). Put a cell that has quotes inside "
            'quotes, and double the inner ones: "say ""yes""".'
        ) from None


def _find_header(top: list[str], is_column: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    """The first line with the most known names, or else with the most cells. A title has fewer."""

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        names = {name for name in candidate[2] if name}
        known = sum(map(is_column, names))
        # A lone cell that happens to read "question" is a title or data. Names hold no sentences.
        return known if len(names) > 1 else 0, 0 if known else sum(len(name) < 40 for name in names)

    candidates = [
        (index, delimiter, [name.strip() for name in cells])
        for index, line in enumerate(top)
        for delimiter in DELIMITERS
        for cells in csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
        if cells
    ]
    best = max(candidates, key=merit)
    if merit(best)[0]:
        return best
    first = next((index for index, _, names in candidates if sum(map(bool, names)) > 1), candidates[0][0])
    if any(is_column(names[0]) for index, _, names in candidates if index == candidates[0][0]):
        first = candidates[0][0]
    return max((item for item in candidates if item[0] == first), key=lambda item: len(item[2]))


def _row(header: list[str], cells: list[str], where: str, delimiter: str) -> dict[str, Any] | BadRow:
    # An unquoted delimiter inside a text moves the rest of the row past the last named column.
    named = max(index for index, name in enumerate(header) if name) + 1 if any(header) else 0
    if any(cell.strip() for cell in cells[named:]):
        return BadRow(
            "broken_line",
            f"{where} has {len(cells)} cells under {named} columns; quote any text that holds {delimiter!r}",
        )
    if [cell.strip().removeprefix("\ufeff") for cell in cells] == header:
        return BadRow("broken_line", f"{where} repeats the header")
    try:
        return {name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name}
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return BadRow("broken_line", f"{where} has a list of messages that is not valid JSON")


def _cell(text: str) -> Any:
    """A table can hold a conversation only as text: JSON, or Python's own spelling from pandas."""
    if not (MESSAGES_CELL.match(text) and NAMES_A_SPEAKER.search(text)):
        return text
    try:
        return json.loads(text)
    except ValueError:
        # NumPy prints an array's items with a line break, and no comma, between them.
        return ast.literal_eval(text.replace("}\n {", "}, {"))
