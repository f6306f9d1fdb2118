"""CSV and TSV as spreadsheets save them. Every cell stays text, so `007` and `NA` survive."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice

from bmc_platform.data.columns import plain_name
from bmc_platform.data.limits import MAX_ROW_CHARACTERS, require_utf8, too_large
from bmc_platform.data.records import BadRow, Row
from bmc_platform.errors import UserError

DELIMITERS = ",\t;|"
LINES_ABOVE_HEADER = 20
ROWS_FOR_WIDTH = 20

Record = tuple[int, list[str]]  # the line that it begins on, and its cells


def table_rows(lines: Iterator[str], uri: str, is_column: Callable[[str], bool]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(lines, LINES_ABOVE_HEADER + 1))
    require_utf8("".join(top), uri, 1)
    if not "".join(top).strip():
        return
    above, delimiter, header = _find_header(top, is_column)
    known = [name for name in header if name and is_column(name)]
    if twice := [name for name in known if known.count(name) > 1]:
        raise UserError(f"{uri} has two columns called '{twice[0]}'. Rename one.")
    # Only a header written as "a, b, c" says that the space after a delimiter is no part of the text.
    spaced = len(header) > 1 and top[above].count(f"{delimiter} ") == len(header) - 1
    records = _records(chain(top[above + 1 :], lines), uri, above + 1, delimiter, spaced)
    head = list(islice(records, ROWS_FOR_WIDTH))
    # Some programs end every row but the header with a delimiter.
    padding = max(min((len(cells) for _, cells in head), default=0) - len(header), 0)
    known_names = set(map(plain_name, known))
    for (line, cells), stray in _with_stray_lines(chain(head, records), len(header)):
        names = [cell.strip().removeprefix("\ufeff").strip('"') if len(cell) < 80 else "" for cell in cells]
        named = max((index + 1 for index, name in enumerate(header) if name), default=0)
        if len(known) > 1 and known_names <= set(map(plain_name, names)):
            header = names  # of a table that was joined on, whose columns may be in another order
        elif len(cells) > len(header) + padding or any(cell.strip() for cell in cells[named:]):
            problem = f"has {len(cells)} cells under {named} columns; quote any text that holds {delimiter!r}"
            yield BadRow("broken_line", f"line {line} of {uri} {problem}")
        elif stray:
            problem = (
                f"may go on at line {stray}, which has no {delimiter!r}; quote any text with a line break"
            )
            yield BadRow("broken_line", f"line {line} of {uri} {problem}")
        else:
            yield {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(lines: Iterator[str], uri: str, above: int, delimiter: str, spaced: bool) -> Iterator[Record]:
    """Those that are not blank."""
    first_line, characters = above + 1, 0

    def checked_lines() -> Iterator[str]:
        nonlocal characters
        for number, line in enumerate(lines, above + 1):
            require_utf8(line, uri, number)
            if (characters := characters + len(line)) > MAX_ROW_CHARACTERS:
                raise too_large(f"The row at line {first_line} of {uri}, if its quotes are right,")
            yield line

    reader = csv.reader(checked_lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield first_line, cells
            first_line, characters = above + 1 + reader.line_num, 0
    except csv.Error as error:
        # After a stray quote nobody can say where the following rows begin.
        raise UserError(
            f"The row at line {first_line} of {uri} is broken ({error}). Put a cell that has quotes inside "
            'quotes, and double the inner ones: "say ""yes""".'
        ) from None


def _with_stray_lines(records: Iterator[Record], width: int) -> Iterator[tuple[Record, int | None]]:
    """Each record, and the line of a lone cell after it, which is what an unquoted line break leaves."""
    previous = next(records, None)
    while previous:
        following = next(records, None)
        yield previous, following[0] if following and len(following[1]) == 1 < width else None
        previous = following


def _find_header(top: list[str], is_column: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    """The first line with the most known names, or else with the most cells. A title has fewer."""

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        names = {name for name in candidate[2] if name}
        known = min(sum(map(is_column, names)), 3)  # a cell further down may quote more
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
