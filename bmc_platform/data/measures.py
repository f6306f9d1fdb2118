"""Counts and distributions of tokenized data, gathered as it streams past."""

from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from rapidfuzz.distance import Prefix

from bmc_platform.data.examples import TokenPair, TokenSequence

BINS = 10


def distribution(values: "array[float]", top: float | None = None) -> dict[str, Any]:
    """`histogram` has equal bins from 0 to `top`."""
    numbers = np.asarray(values)
    top = top or float(numbers.max())
    points = np.quantile(numbers, [0, 0.5, 0.9, 0.99, 1], method="nearest").tolist()
    return {
        "mean": float(numbers.mean()),
        **dict(zip(("min", "median", "p90", "p99", "max"), points, strict=True)),
        "top": top,
        "histogram": np.histogram(numbers, BINS, (0, top))[0].tolist(),
    }


class PairMeasures:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.values: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, pair: TokenPair) -> None:
        self.values["prompt"].append(len(pair.prompt_ids))
        self.values["chosen"].append(len(pair.chosen_ids))
        self.values["rejected"].append(len(pair.rejected_ids))
        self.values["edit_distance"].append(pair.edit_distance)
        self.totals["shared"] += len(pair.prompt_ids) + Prefix.similarity(pair.chosen_ids, pair.rejected_ids)
        self.totals["diff"] += pair.chosen_diff.count(1) + pair.rejected_diff.count(1)
        self.totals["truncated"] += pair.truncated
        self.totals["spelt_out"] += pair.spelt_out

    def summary(self) -> dict[str, Any]:
        prompts, chosen, rejected = (int(sum(self.values[part])) for part in ("prompt", "chosen", "rejected"))
        apart = 2 * prompts + chosen + rejected
        return {
            "pairs": len(self.values["prompt"]),
            "edit_distance": float(np.mean(self.values["edit_distance"])),
            "diff_share": self.totals["diff"] / (chosen + rejected),
            "tokens": apart - self.totals["shared"],
            "tokens_unshared": apart,
            "prefix_saving": self.totals["shared"] / apart,
            "truncated": self.totals["truncated"],
            "spelt_out": self.totals["spelt_out"],
        }

    def distributions(self) -> dict[str, Any]:
        tops = {"edit_distance": 1.0}
        return {name: distribution(values, tops.get(name)) for name, values in self.values.items()}


class SequenceMeasures:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.values: dict[str, array[float]] = {"sequence": array("d"), "trained": array("d")}
        self.last_row = 0

    def add(self, sequence: TokenSequence) -> None:
        self.values["sequence"].append(len(sequence.input_ids))
        self.values["trained"].append(sequence.trained.count(1))
        if sequence.row != self.last_row:
            self.totals.update(conversations=1, truncated=sequence.truncated, spelt_out=sequence.spelt_out)
        self.last_row = sequence.row

    def summary(self) -> dict[str, Any]:
        return {
            **{name: int(self.totals[name]) for name in ("conversations", "truncated", "spelt_out")},
            "sequences": len(self.values["sequence"]),
            "tokens": int(sum(self.values["sequence"])),
            "trained_tokens": int(sum(self.values["trained"])),
        }

    def distributions(self) -> dict[str, Any]:
        return {name: distribution(values) for name, values in self.values.items()}
