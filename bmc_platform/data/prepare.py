"""Tokenized data as an Arrow file, which training maps into memory. It is written a batch at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bmc_platform import storage
from bmc_platform.data.examples import Source, TokenPair, TokenSequence, token_pairs, token_sequences
from bmc_platform.data.measures import PairMeasures, SequenceMeasures
from bmc_platform.data.reading import read_conversations, read_pairs
from bmc_platform.data.records import OTHER_SPLIT, Pair, Tally
from bmc_platform.data.settings import TokenSettings
from bmc_platform.data.templates import load_tokenizer
from bmc_platform.errors import UserError

ROWS_IN_BATCH = 512
IDS, MASK, WEIGHTS = pa.list_(pa.int32()), pa.list_(pa.int8()), pa.list_(pa.float32())
PAIR_COLUMNS = {
    **dict.fromkeys(("prompt_ids", "chosen_ids", "rejected_ids"), IDS),
    **dict.fromkeys(("chosen_diff", "rejected_diff"), MASK),
}
WEIGHT_COLUMNS = dict.fromkeys(("chosen_weights", "rejected_weights"), WEIGHTS)
SEQUENCE_COLUMNS = {"input_ids": IDS, "trained": MASK}
MISSING_SOURCE = {
    "bridged": "has not been bridged. Run `bmc bridge` on it first, or use a method that trains on "
    "the original pairs, such as --method dpo-mc.",
    "continued": "has no losers that continue their winners. Make them with `bmc pairs`.",
    "weighted": "has no token weights. Add them with `bmc weigh`, or use --method dpo-mc.",
}


def prepare_pairs(
    settings: TokenSettings,
    path: str | Path,
    *,
    source: Source = "original",
    distance_split: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """`distance_split` is (i, n): the i-th of n equal parts by original edit distance, from 1."""
    if distance_split and not 1 <= distance_split[0] <= distance_split[1]:
        raise UserError("An edit-distance split is I/N, with I from 1 to N.")
    kept = _rows_of_split(settings, source, *distance_split) if distance_split else None
    tally, measures = Tally(), PairMeasures()

    def selected(examples: Iterator[TokenPair]) -> Iterator[TokenPair]:
        for example in examples:
            if kept is None or example.row in kept:
                measures.add(example)
                yield example
            else:
                tally.set_aside(example.row, OTHER_SPLIT)

    _, examples = open_pairs(settings, source, tally)
    _write(path, selected(examples), PAIR_COLUMNS | (WEIGHT_COLUMNS if source == "weighted" else {}))
    return tally.summary() | measures.summary()


def prepare_conversations(settings: TokenSettings, path: str | Path) -> dict[str, Any]:
    tally, measures = Tally(), SequenceMeasures()

    def measured(sequences: Iterator[TokenSequence]) -> Iterator[TokenSequence]:
        for sequence in sequences:
            measures.add(sequence)
            yield sequence

    _write(path, measured(open_sequences(settings, tally)[1]), SEQUENCE_COLUMNS)
    return tally.summary() | measures.summary()


def open_pairs(settings: TokenSettings, source: Source, tally: Tally) -> tuple[Any, Iterator[TokenPair]]:
    """The tokenizer and the examples. One row is read first, so that a wrong file is refused at once."""
    pairs = (require_source(pair, source, settings.data) for pair in read_pairs(settings, tally))
    first = list(islice(pairs, 1))
    tokenizer = load_tokenizer(settings.model, settings.template)
    return tokenizer, token_pairs(tokenizer, chain(first, pairs), settings, source, tally)


def open_sequences(settings: TokenSettings, tally: Tally) -> tuple[Any, Iterator[TokenSequence]]:
    conversations = read_conversations(settings, tally)
    first = list(islice(conversations, 1))
    tokenizer = load_tokenizer(settings.model, settings.template)
    return tokenizer, token_sequences(tokenizer, chain(first, conversations), settings, tally)


def require_source(pair: Pair, source: Source, data: str) -> Pair:
    has = {"bridged": pair.is_bridged, "continued": pair.continued, "weighted": pair.chosen_spans is not None}
    if not has.get(source, True):
        raise UserError(f"{data} (at row {pair.row}) {MISSING_SOURCE[source]}")
    return pair


def _rows_of_split(settings: TokenSettings, source: Source, index: int, count: int) -> set[int]:
    ranked = sorted((pair.original_distance, pair.row) for pair in open_pairs(settings, source, Tally())[1])
    if len(ranked) < count:
        raise UserError(f"{settings.data} has {len(ranked)} usable pairs, too few for {count} splits.")
    return {row for _, row in ranked[len(ranked) * (index - 1) // count : len(ranked) * index // count]}


def _write(path: str | Path, examples: Iterable[Any], columns: dict[str, pa.DataType]) -> None:
    schema = pa.schema({"row": pa.int64(), **columns})
    examples = iter(examples)
    with storage.writer(str(path)) as file, pa.ipc.new_file(file, schema) as writer:
        while batch := list(islice(examples, ROWS_IN_BATCH)):
            lists = [_lists([getattr(item, name) for item in batch], kind) for name, kind in columns.items()]
            writer.write_batch(pa.record_batch([pa.array(item.row for item in batch), *lists], schema=schema))


def _lists(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind != MASK:
        return pa.array(values, kind)
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.frombuffer(b"".join(values), np.int8))
