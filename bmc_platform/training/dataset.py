"""The prepared examples of a run, mapped into memory. An example is known by its position in the file."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bmc_platform.training.examples import Example
from bmc_platform.training.schedule import Schedule

HELD_OUT = "held_out"
# Optional. It marks held-out pairs that are not validated on, since their originals are.
EDITED = "edited"


def read_table(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


class Dataset:
    def __init__(self, table: pa.Table) -> None:
        self.table = table
        held_out = table[HELD_OUT].to_numpy()
        edited = table[EDITED].to_numpy() if EDITED in table.column_names else np.zeros_like(held_out)
        self.training, self.validation = np.flatnonzero(~held_out), np.flatnonzero(held_out & ~edited)
        self._unseen = np.flatnonzero(edited if edited.any() else held_out)
        self.references: dict[int, np.ndarray] = {}
        self._lists = {
            name: table[name] for name in table.column_names if name not in ("row", HELD_OUT, EDITED)
        }
        self._ids = {name: column for name, column in self._lists.items() if name.endswith("_ids")}
        self._lengths = {name: pc.list_value_length(ids).to_numpy() for name, ids in self._ids.items()}

    def examples(self, positions: Iterable[int]) -> list[Example]:
        examples = []
        for position in positions:
            row = {name: column[position].values.to_numpy() for name, column in self._lists.items()}
            example, reference = Example.from_row(row), self.references.get(position)
            examples.append(example if reference is None else example.with_reference(reference))
        return examples

    def training_batches(self, schedule: Schedule) -> Iterator[list[int]]:
        return (self.training[batch].tolist() for batch in schedule.batches(len(self.training)))

    def validation_batches(self, size: int) -> list[list[int]]:
        positions = self.validation.tolist()
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def sampled(self, schedule: Schedule, count: int) -> list[int]:
        """Pairs of the kind trained on, to show token by token: held-out ones, or else the first seen."""
        positions = self._unseen.tolist() or chain.from_iterable(self.training_batches(schedule))
        return sorted(set(islice(positions, count)))

    @property
    def sizes(self) -> np.ndarray:
        """The tokens in each example, with its prompt counted once."""
        return np.sum(list(self._lengths.values()), axis=0)

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt with one response."""
        responses = [lengths for name, lengths in self._lengths.items() if name != "prompt_ids"]
        return int((self._lengths.get("prompt_ids", 0) + np.max(responses, axis=0)).max())

    @property
    def largest_id(self) -> int:
        return max(pc.max(pc.list_flatten(ids)).as_py() for ids in self._ids.values())

    def digest(self) -> str:
        """Covers the token ids and nothing else, so that methods which differ in their weights share it."""
        digest = hashlib.sha256()
        for name, ids in self._ids.items():
            digest.update(self._lengths[name].tobytes())
            for chunk in ids.chunks:
                digest.update(chunk.flatten().to_numpy().tobytes())
        return digest.hexdigest()
