"""Streams of pairs, conversations and questions from any source. Each bad row goes into the tally."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from bmc_platform import progress, storage
from bmc_platform.data import shapes, sources
from bmc_platform.data.columns import Columns
from bmc_platform.data.formats import file_rows
from bmc_platform.data.layout import Kind, Layout, find_layout, kind_of
from bmc_platform.data.limits import check_size
from bmc_platform.data.records import (
    IN_BENCHMARK,
    SPLIT_COLUMN,
    BadRow,
    Conversation,
    Message,
    Pair,
    Question,
    Row,
    Tally,
)
from bmc_platform.data.settings import SourceSettings
from bmc_platform.errors import UserError

Record = TypeVar("Record")

LAYOUT_ROWS = 100
BROKEN_LINES_NAMED = 5
BAD_ROWS_BETWEEN_CHECKS = 50_000


def read_pairs(settings: SourceSettings, tally: Tally) -> Iterator[Pair]:
    """A bridged file gives its bridged pairs, and `Pair.original()` the others."""
    return _read(settings, tally, "pairs", shapes.pair_of)


def read_conversations(settings: SourceSettings, tally: Tally) -> Iterator[Conversation]:
    """A file of pairs gives its winners."""
    return _read(settings, tally, "conversations", shapes.conversation_of)


def read_questions(settings: SourceSettings, tally: Tally) -> Iterator[Question]:
    return _read(settings, tally, "conversations", shapes.question_of)


def read_prompts(settings: SourceSettings, tally: Tally) -> Iterator[tuple[int, list[str]]]:
    """Each row's number and user turns, for data of any kind."""
    return _read(settings, tally, "prompts", shapes.user_texts_of)


def read_requests(settings: SourceSettings, tally: Tally) -> Iterator[tuple[int, list[Message]]]:
    """Each row's number and whole prompt, for data of any kind, or of prompts alone."""
    return _read(settings, tally, "prompts", shapes.request_of)


def first_pair(settings: SourceSettings) -> Pair | None:
    """A quiet look at what the file holds."""
    return next(_read(settings, Tally(), "pairs", shapes.pair_of, quiet=True), None)


def detect_kind(settings: SourceSettings) -> Kind:
    columns = Columns(settings.columns)
    for uri, rows in _parts(settings, columns.is_column):
        if sample := [row for row in islice(rows, LAYOUT_ROWS) if isinstance(row, dict)]:
            return kind_of(sample, columns, uri)
    return "pairs"


def _read(
    settings: SourceSettings,
    tally: Tally,
    kind: Kind,
    build: Callable[[int, dict[str, Any], dict[str, Any], Layout], Record],
    quiet: bool = False,
) -> Iterator[Record]:
    excluded = _excluded_rows(settings.exclude)
    if not (quiet or settings.split) and (others := sources.files_left_out(settings.data, None)):
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        progress.say(f"Not reading {', '.join(others[:3])}{more} in {settings.data}.")
    rows = islice(_laid_out_rows(settings, tally, kind), settings.max_rows)
    for number, (row, columns, layout) in enumerate(rows, 1):
        tally.rows = number
        if number in excluded:
            tally.set_aside(number, IN_BENCHMARK)
            continue
        try:
            if isinstance(row, BadRow):
                raise row
            check_size(row, "It")
            record = build(number, columns.fields(row), row, layout)
        except BadRow as bad:
            tally.set_aside(number, bad.reason, bad.detail)
            count = len(tally.dropped_rows[bad.reason])
            if bad.reason == "broken_line" and count <= BROKEN_LINES_NAMED and not quiet:
                progress.say(f"Setting row {number} aside: {bad}.")
            if count % BAD_ROWS_BETWEEN_CHECKS == 0 and bad.reason != SPLIT_COLUMN:
                tally.require_mostly_good(settings.data)
        except UserError as error:
            raise UserError(f"Row {number} of {settings.data}: {error}") from None
        else:
            yield record
    tally.require_mostly_good(settings.data)


def _laid_out_rows(
    settings: SourceSettings, tally: Tally, kind: Kind
) -> Iterator[tuple[Row, Columns, Layout]]:
    """Each file has a layout of its own, so that a folder may mix shapes."""
    found: dict[str, None] = {}
    for uri, rows in _parts(settings, Columns(settings.columns).is_column):
        columns, layout, head = Columns(settings.columns), Layout(""), []
        sample: list[dict[str, Any]] = []
        while not sample and (head := list(islice(rows, LAYOUT_ROWS))):
            sample = [row for row in head if isinstance(row, dict)]
            if not sample:
                yield from ((row, columns, layout) for row in head)
        if sample:
            try:
                layout = find_layout(sample, columns, kind, uri)
            except UserError as error:
                if not storage.is_folder(settings.data):
                    raise
                raise UserError(f"{error}\nIf that file is not data, name the others with a glob.") from None
            tally.unread_columns += [name for name in layout.unread if name not in tally.unread_columns]
            found[layout.shape] = None
            tally.shape = "; ".join(found)
            yield from ((row, columns, layout) for row in _of_split(chain(head, rows), sample, settings))


def _of_split(rows: Iterator[Row], sample: list[dict[str, Any]], settings: SourceSettings) -> Iterator[Row]:
    """One file may hold its test rows too, and say so in a `split` column."""
    data, split = settings.data, settings.split
    column = next((key for row in sample for key in row if key.strip().lower() == "split"), None)
    chosen_by_file = split and (storage.is_folder(data) or sources.is_hub_dataset(data))
    if split == sources.ALL_SPLITS or chosen_by_file or not (column or split):
        yield from rows
        return
    if not column:
        raise UserError(
            f"--split applies to a folder, a hub data set or a 'split' column, and {data} has none."
        )

    def is_in(row: Row, pattern: str) -> bool:
        return isinstance(row, dict) and bool(
            re.fullmatch(pattern, str(row.get(column)).strip(), re.IGNORECASE)
        )

    has_training, held_out_used = any(is_in(row, sources.TRAINING) for row in sample), False
    for row in rows:
        has_training = has_training or is_in(row, sources.TRAINING)
        if has_training and held_out_used:
            raise UserError(f"The '{column}' column of {data} names several splits. Pick one with --split.")
        unwanted = not is_in(row, re.escape(split)) if split else is_in(row, sources.HELD_OUT)
        if unwanted and isinstance(row, dict) and (split or has_training):
            yield BadRow(
                SPLIT_COLUMN, f"its split is {str(row.get(column))[:40]!r}; --split chooses one, or all"
            )
        else:
            held_out_used = held_out_used or (unwanted and not split)
            yield row


def _parts(settings: SourceSettings, is_column: Callable[[str], bool]) -> Iterator[tuple[str, Iterator[Row]]]:
    data = settings.data
    if sources.is_hub_dataset(data):
        for file in sources.hub_files(data, settings.subset, settings.split, settings.revision):
            yield data, file_rows(file, is_column)
        return
    files = sources.data_files(data, settings.split)
    if settings.revision or settings.subset:
        raise UserError(f"--revision and --subset apply to a hub data set, and {data} is not one.")
    for uri in files:
        yield uri, file_rows(uri, is_column)


def _excluded_rows(uri: str | None) -> set[int]:
    if uri is None:
        return set()
    try:
        return set(map(int, storage.read_text(uri).split()))
    except (OSError, ValueError) as error:
        raise UserError(
            f"--exclude takes a file of row numbers, one a line, and {uri} is not: {error}"
        ) from None
