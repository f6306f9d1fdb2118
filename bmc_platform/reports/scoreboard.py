"""Sort evaluations into rows of like models and columns of like measurements."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bmc_platform import storage
from bmc_platform.reports import naming
from bmc_platform.reports.pooling import Items, Trial
from bmc_platform.reports.runs import Output
from evals import statistics

ITEMS_FORMAT = 1  # the newest that can be read here
# A model is asked in its own template, and seeds are pooled: neither makes another measurement.
NOT_PROTOCOL = ("seed", "template")


@dataclass(eq=False)
class Column:
    benchmark: str
    metric: str
    judge: str | None
    items: int
    protocol: dict[str, Any]
    length_controlled: bool = False
    opponent: str | None = None  # in a head-to-head, the model that was played against
    name: str = ""


@dataclass(frozen=True)
class Entry:
    output: Output
    result: dict[str, Any]
    trial: Trial


@dataclass(eq=False)
class Row:
    identity: str
    outputs: list[Output] = field(default_factory=list)
    cells: dict[Column, list[Entry]] = field(default_factory=dict)
    name: str = ""

    @property
    def axes(self) -> dict[str, Any]:
        return naming.model_axes(self.outputs[0])

    def trials(self, column: Column) -> list[Trial]:
        return [entry.trial for entry in self.cells.get(column, [])]


@dataclass
class Scoreboard:
    rows: list[Row]
    columns: list[Column]


def build(evaluations: Iterable[Output]) -> Scoreboard:
    rows: list[Row] = []
    columns: dict[str, Column] = {}
    for output in evaluations:
        entries = {columns.setdefault(_key(column), column): entry for column, entry in _entries(output)}
        identity = naming.identity(output)
        alike = [row for row in rows if row.identity == identity]
        if output.job and any(o.manifest.key == output.manifest.key for row in alike for o in row.outputs):
            continue  # two jobs share this stage
        # The same seed twice is a repeat. Pooling it would claim that seeds do not matter.
        seed = naming.seeds(output)
        free = (row for row in alike if all(t.seed != seed for c in entries for t in row.trials(c)))
        if (row := next(free, None)) is None:
            rows.append(row := Row(identity))
        row.outputs.append(output)
        for column, entry in entries.items():
            row.cells.setdefault(column, []).append(entry)
    for row, name in zip(rows, naming.names([row.outputs for row in rows]), strict=True):
        row.name = name
    _name_columns(list(columns.values()))
    return Scoreboard(rows, list(columns.values()))


def _entries(output: Output) -> Iterator[tuple[Column, Entry]]:
    seed = naming.seeds(output)
    for benchmark, result in output.summary["results"].items():
        if result["score"] is None:
            continue  # a group of lm-eval's tasks need not have a score of its own
        storage.check_format(output.uri, result["items_format"], ITEMS_FORMAT)
        records = [
            (r["index"], r["score"], r.get("weight", 1)) for r in output.lines(benchmark, "items.jsonl")
        ]
        count = len(records) or result["n"]
        protocol = {k: v for k, v in result["protocol"].items() if not k.startswith(NOT_PROTOCOL)}
        metric, opponent = result["metric"], None
        if output.kind == "versus":
            protocol["baseline"] = (output.settings | output.manifest.inputs)["baseline"]
            opponent = naming.opponent(output)
            metric += f" against {opponent}"
        trial = Trial(seed, result["score"], result["interval"], _items(records, result["score"]))
        judge = result.get("judge")
        yield (
            Column(benchmark, metric, judge, count, protocol, opponent=opponent),
            Entry(output, result, trial),
        )
        if (controlled := result.get("length_controlled")) is not None:
            # It comes from a regression over all the items, so there is nothing to pair or resample.
            column = Column(benchmark, "length-controlled win rate", judge, count, protocol, True)
            yield column, Entry(output, result, Trial(seed, controlled, None, None))


def _items(records: list[tuple[int, float | None, float]], score: float) -> Items | None:
    """The scored items, provided that the score is their mean. A perplexity or a BLEU is not."""
    items = {index: (value, weight) for index, value, weight in records if value is not None and weight}
    if not items:
        return None
    values, weights = zip(*items.values(), strict=True)
    return items if math.isclose(statistics.mean(values, weights), score, abs_tol=0.01) else None


def _key(column: Column) -> str:
    return json.dumps(vars(column), sort_keys=True)


def _name_columns(columns: list[Column]) -> None:
    """A benchmark's name, with whatever sets a column apart from the others of that name."""
    uses: Counter[str] = Counter()
    for column in columns:
        twins = [
            c
            for c in columns
            if (c.benchmark, c.length_controlled) == (column.benchmark, column.length_controlled)
        ]
        name = column.benchmark + " LC" * column.length_controlled
        marks = [
            f"{label}={value}"
            for label, value in _traits(column).items()
            if any(_traits(twin).get(label) != value for twin in twins)
        ]
        name += f" ({', '.join(marks[:2])})" if marks else ""
        uses[name] += 1
        column.name = name if uses[name] == 1 else f"{name} #{uses[name]}"


def _traits(column: Column) -> dict[str, Any]:
    """What is short enough for a heading."""
    short = {key: value for key, value in column.protocol.items() if len(str(value)) < 16}
    return {"judge": column.judge, "n": column.items} | short
