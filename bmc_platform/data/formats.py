"""A file's rows as dictionaries, streamed. Its first bytes say how it is compressed and encoded."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from bmc_platform import storage
from bmc_platform.data.json_files import json_rows
from bmc_platform.data.limits import MAX_ROW_CHARACTERS, bounded_lines, too_deep, too_large
from bmc_platform.data.records import Row
from bmc_platform.data.sources import is_data, suffixes
from bmc_platform.data.tables import table_rows
from bmc_platform.errors import UserError

ARROW_ROWS = 64
SAVE_AS_CSV = "is a spreadsheet's own format. Save the sheet as 'CSV UTF-8'."
NOT_DATA = {
    b"\xd0\xcf\x11\xe0": SAVE_AS_CSV,
    b"version https://git-lfs": "is a Git LFS pointer, and not the data. Fetch it with `git lfs pull`.",
    b"<!doctype html": "is a web page. Download the raw file.",
    b"<html": "is a web page. Download the raw file.",
}


def file_rows(uri: str, is_column: Callable[[str], bool]) -> Iterator[Row]:
    """`is_column` recognises a column's name, by which a table's header is found."""
    try:
        with storage.reader(uri) as stored:
            file, name = _unpacked(stored, uri)
            with io.BufferedReader(file) as buffered:
                yield from _rows(buffered, suffixes(name)[0], uri, is_column)
    except RecursionError:
        raise too_deep(f"A row of {uri}") from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read {uri}: {error}. Check that it is whole, and what its name says."
        ) from None


def _unpacked(stored: IO[bytes], uri: str) -> tuple[Any, str]:
    """The content and its name. A browser unpacks a `.gz` and keeps the name, so names are not trusted."""
    start = stored.read(6)
    stored.seek(0)
    if start.startswith(b"PK\x03\x04"):
        return _only_member(zipfile.ZipFile(stored), uri)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(stored, "zstd"), uri
    openers: dict[bytes, Callable[..., Any]] = {
        b"\x1f\x8b": gzip.open,
        b"BZh": bz2.open,
        b"\xfd7z": lzma.open,
    }
    return next((opener(stored) for mark, opener in openers.items() if start.startswith(mark)), stored), uri


def _only_member(archive: zipfile.ZipFile, uri: str) -> tuple[IO[bytes], str]:
    if {"xl/workbook.xml", "content.xml"} & set(archive.namelist()):
        raise UserError(f"{uri} {SAVE_AS_CSV}")
    files = [member.filename for member in archive.infolist() if not member.is_dir()]
    names = list(filter(is_data, files)) or files
    if len(names) != 1:
        raise UserError(f"{uri} holds {len(names)} files. Unpack it, and give the folder or one file.")
    try:
        return archive.open(names[0]), names[0]
    except RuntimeError as error:  # a password, or a method that zipfile lacks
        raise UserError(f"Cannot open {uri} ({error}). Unpack it first.") from None


def _rows(file: io.BufferedReader, kind: str, uri: str, is_column: Callable[[str], bool]) -> Iterator[Row]:
    start = file.peek(512)[:512]
    for mark, problem in NOT_DATA.items():
        if start.lstrip().lower().startswith(mark):
            raise UserError(f"{uri} {problem}")
    if start[257:262] == b"ustar" and b"\0" in start[:100]:
        raise UserError(f"{uri} is a tar archive. Unpack it, and give the folder or one file.")
    if kind == "parquet" or start.startswith(b"PAR1\x15"):
        return _batch_rows(_parquet_batches(file, uri))
    if kind == "arrow" or start.startswith(b"ARROW1\0"):
        return _batch_rows(_arrow_batches(file, is_stream=not start.startswith(b"ARROW1")))
    # UTF-16 and UTF-32 show themselves. A legacy code page does not, so it is refused at its line.
    encoding = json.detect_encoding(start)
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    if kind in ("csv", "tsv") or (not kind and start.decode(encoding, "ignore").lstrip()[:1] not in "[{"):
        return table_rows(bounded_lines(text, uri), uri, is_column)
    return json_rows(text, uri, is_column, one_a_line=kind != "json")


def _parquet_batches(file: IO[bytes], uri: str) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # before it is unpacked
            raise too_large(f"A row of {uri}")
    return table.iter_batches(ARROW_ROWS)


def _arrow_batches(file: IO[bytes], is_stream: bool) -> Iterator[Any]:
    from pyarrow import ipc

    if is_stream:
        return iter(ipc.open_stream(file))
    reader = ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _batch_rows(batches: Iterator[Any]) -> Iterator[Row]:
    for batch in batches:
        for start in range(0, len(batch), ARROW_ROWS):
            for row in batch.slice(start, ARROW_ROWS).to_pylist():
                yield {column: _without_padding(value) for column, value in row.items()}


def _without_padding(value: Any) -> Any:
    """Arrow gives a nested object every key that any row has, as nulls, which would be rendered."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value
