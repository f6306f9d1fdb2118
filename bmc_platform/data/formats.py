"""A file's rows as dictionaries, streamed, with every text exactly as it was written."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, Any

from bmc_platform import storage
from bmc_platform.data.limits import MAX_ROW_CHARACTERS, bounded_lines, too_deep, too_large
from bmc_platform.data.records import BadRow
from bmc_platform.data.sources import FORMATS, suffixes
from bmc_platform.data.tables import table_rows
from bmc_platform.errors import UserError

Row = dict[str, Any] | BadRow

CHUNK = 1 << 20
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
WRAPPERS = {"data", "train", "rows", "records", "items", "examples", "instances", "pairs"}
# Not strict, so that a tab typed inside a string is read as a tab.
DECODER = json.JSONDecoder(strict=False)


def file_rows(uri: str, is_column: Callable[[str], bool]) -> Iterator[Row]:
    """`is_column` recognises a column's name, by which a table's header is found."""
    kind, compression = suffixes(uri)
    try:
        with storage.reader(uri) as stored, _decompressed(stored, compression) as file:
            if kind in ("parquet", "arrow"):
                yield from _arrow_rows(file, kind)
                return
            text = io.TextIOWrapper(file, encoding="utf-8-sig")
            if kind in ("csv", "tsv"):
                yield from table_rows(bounded_lines(text, uri), uri, is_column)
            else:
                yield from _unwrapped(_json_values(text, uri, kind), uri)
    except UnicodeDecodeError:
        cure = "Save it as UTF-8." if kind else f"Its name must end in one of {', '.join(FORMATS)}."
        raise UserError(f"{uri} is not UTF-8 text. {cure}") from None
    except RecursionError:
        raise too_deep(f"A row of {uri}") from None
    except (OSError, EOFError, ValueError, csv.Error, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot read {uri}: {error}. Check that it is whole, and what its name says."
        ) from None


def _decompressed(file: IO[bytes], compression: str) -> Any:
    if compression == "zst":
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    openers: dict[str, Callable[..., Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](file) if compression else file


def _arrow_rows(file: IO[bytes], kind: str) -> Iterator[Row]:
    from pyarrow import ipc, parquet

    if kind == "parquet":
        batches = parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False).iter_batches(batch_size=256)
    else:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        for start in range(0, len(batch), 256):
            yield from map(without_padding, batch.slice(start, 256).to_pylist())


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives a nested object every key that any row has, as nulls, which would be rendered."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        return [cleaned(item) for item in value] if isinstance(value, list) else value

    return {column: cleaned(value) for column, value in row.items()}


def _json_values(text: IO[str], uri: str, kind: str) -> Iterator[Any]:
    """The name does not say whether JSON is one array, indented objects or an object a line."""
    head = text.read(CHUNK)
    first_line = head.lstrip().partition("\n")[0].rstrip()
    if first_line[:1] not in "[{" and not kind:
        raise UserError(f"{uri} is not JSON, and its name ends in none of {', '.join(FORMATS)}.")
    if first_line.startswith("[") or first_line == "{" or (kind == "json" and not first_line.endswith("}")):
        return _json_document(head, text, uri)
    whole_lines = io.StringIO(head + text.readline(MAX_ROW_CHARACTERS + 1))
    return _json_lines(bounded_lines(whole_lines, uri, then=text), uri)


def _json_lines(lines: Iterator[str], uri: str) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        # Files that were joined together have a byte-order mark in the middle.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield DECODER.decode(line.removesuffix(","))
            except ValueError as error:
                cause = f"{error.msg} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[attr-defined]
                yield BadRow("broken_line", f"line {number} of {uri} is not valid JSON ({cause})")


def _json_document(buffer: str, text: IO[str], uri: str) -> Iterator[Any]:
    """An array's items, or objects one after another, decoded one at a time from a moving window."""
    position, lines_before, in_array = 0, 0, False
    while True:
        position = BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        if buffer.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = DECODER.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            pending = len(buffer) - position
            # A value that the window cut short fails at the window's end, or in a string that runs to it.
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if cut_short and pending > MAX_ROW_CHARACTERS:
                raise too_large(f"The value at line {lines_before + error.lineno} of {uri}") from None
            if cut_short and (more := text.read(max(CHUNK, pending))):
                lines_before += buffer.count("\n", 0, position)
                buffer, position = buffer[position:] + more, 0
            elif pending or in_array:
                raise UserError(
                    f"{uri} is not valid JSON at line {lines_before + error.lineno} ({error.msg}). "
                    "Correct that line, and check that the file is whole."
                ) from None
            else:
                return
        else:
            yield value


def _unwrapped(values: Iterator[Any], uri: str) -> Iterator[Row]:
    """The rows, also of a file that is one object around them."""
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(first[0], dict):
        first = _rows_inside(first[0])
    for value in chain(first, values):
        if isinstance(value, dict | BadRow):
            yield value
        else:
            yield BadRow("malformed", f"{uri} has a JSON {type(value).__name__} where an object should be")


def _rows_inside(whole: dict[str, Any]) -> list[Any]:
    wrapped = [rows for key, rows in whole.items() if key.lower() in WRAPPERS and isinstance(rows, list)]
    if len(wrapped) == 1:
        return wrapped[0]
    columns = list(whole.values())
    # As pandas writes a table by default: {column: {index: value}}.
    if columns and all(isinstance(cells, dict) and "".join(cells).isdigit() for cells in columns):
        return [{name: cells.get(index) for name, cells in whole.items()} for index in columns[0]]
    # As `Dataset.to_dict` gives it: {column: [values]}. Lists of objects are one row's conversations.
    are_lists = all(isinstance(cells, list) for cells in columns)
    if (
        are_lists
        and len(set(map(len, columns))) == 1
        and not any(isinstance(cell, dict) for cell in chain(*columns))
    ):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [whole]
