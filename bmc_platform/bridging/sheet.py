"""A stage's rows and their outcomes, in a temporary database so that memory stays flat."""

import hashlib
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bmc_platform.bridging.statuses import NOT_SELECTED
from bmc_platform.generation.requests import Request


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""  # why, in a sentence or in the model's own words
    made: Any = None  # what the answer gave: an edit, a loser or spans


# Each row's source (a pair or a question) with a request, or with the outcome that it already has.
Steps = Iterable[tuple[Any, Request | Outcome]]


class Sheet:
    def __init__(self, rows: Steps, seed: int) -> None:
        self._database = database = sqlite3.connect("")  # on disk, and gone with the process
        database.execute("CREATE TABLE sources (row INTEGER PRIMARY KEY, source BLOB, request BLOB)")
        database.execute(
            "CREATE TABLE states (row INTEGER PRIMARY KEY, lot INTEGER, status TEXT, outcome BLOB)"
        )
        database.execute("CREATE INDEX by_lot ON states (lot)")
        for source, step in rows:
            request = pickle.dumps(step) if isinstance(step, Request) else None
            database.execute(
                "INSERT INTO sources VALUES (?, ?, ?)", (source.row, pickle.dumps(source), request)
            )
            database.execute(
                "INSERT INTO states VALUES (?, ?, NULL, NULL)", (source.row, _lot(seed, source.row))
            )
            if isinstance(step, Outcome):
                self.settle(source.row, step)

    def close(self) -> None:
        self._database.close()

    def select(self, share: float) -> None:
        """Ask about this share of the open rows only. A larger share holds the rows of a smaller one."""
        self._database.execute(
            "UPDATE states SET status = ?, outcome = ? WHERE row IN "
            "(SELECT row FROM states WHERE status IS NULL ORDER BY lot LIMIT -1 OFFSET ?)",
            (NOT_SELECTED, pickle.dumps(Outcome(NOT_SELECTED)), round(share * self.open_rows())),
        )

    def open_rows(self) -> int:
        return self._database.execute("SELECT count(*) FROM states WHERE status IS NULL").fetchone()[0]

    def requests(self) -> Iterator[Request]:
        """Those of the open rows, shuffled, so that the first answers are a fair sample of a sorted file."""
        query = "SELECT request FROM states JOIN sources USING (row) WHERE status IS NULL ORDER BY lot"
        return (pickle.loads(request) for (request,) in self._database.execute(query))

    def open_source(self, row: int) -> Any | None:
        """The row's source, or None once the row has an outcome."""
        query = "SELECT source FROM states JOIN sources USING (row) WHERE row = ? AND status IS NULL"
        found = self._database.execute(query, (row,)).fetchone()
        return pickle.loads(found[0]) if found else None

    def settle(self, row: int, outcome: Outcome) -> None:
        query = "UPDATE states SET status = ?, outcome = ? WHERE row = ?"
        self._database.execute(query, (outcome.status, pickle.dumps(outcome), row))

    def statuses(self) -> dict[str, int]:
        query = "SELECT status, count(*) FROM states WHERE status IS NOT NULL GROUP BY status"
        return dict(Counter(dict(self._database.execute(query))).most_common())

    def in_order(self) -> Iterator[tuple[Any, Outcome]]:
        query = "SELECT source, outcome FROM sources JOIN states USING (row) ORDER BY row"
        return (
            (pickle.loads(source), pickle.loads(outcome)) for source, outcome in self._database.execute(query)
        )


def _lot(seed: int, row: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}:{row}".encode(), digest_size=7).digest())
