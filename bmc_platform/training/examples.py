"""One training example as token ids: a preference pair, or a demonstration."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Example:
    """`marks` and `reference` hold one value for each scored token: the winner's, then the loser's.

    A mark is 1 for a token in the diff, or the weight in [0, 1] that an external model gave it.
    A demonstration has no loser, and `trained` selects the tokens of `chosen` that are scored.
    """

    prompt: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray
    marks: np.ndarray
    trained: np.ndarray | None = None
    reference: np.ndarray | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """From a prepared row, whose values are lists or arrays."""
        if "input_ids" in row:
            ids, trained = np.asarray(row["input_ids"]), np.asarray(row["trained"], dtype=bool)
            # Nothing predicts the first token, and nothing after the last trained one matters.
            end = np.flatnonzero(trained)[-1] + 1
            return cls(ids[:1], ids[1:end], ids[:0], np.zeros(trained[1:].sum()), trained[1:end])
        kind = "weights" if "chosen_weights" in row else "diff"
        marks = np.concatenate([row[f"chosen_{kind}"], row[f"rejected_{kind}"]])
        prompt, chosen, rejected = (
            np.asarray(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")
        )
        return cls(prompt, chosen, rejected, marks)

    def with_reference(self, log_probs: np.ndarray) -> Self:
        return replace(self, reference=log_probs)

    @property
    def scored(self) -> int:
        """How many tokens have a log-probability."""
        return len(self.marks)

    @cached_property
    def tokens(self) -> int:
        """How many tokens go through the model if it shares none with another example.

        A response's last token is predicted, and never read.
        """
        chosen, rejected = self.chosen[:-1], self.rejected[:-1]
        return len(self.prompt) + len(chosen) + len(rejected) - common_start(chosen, rejected)


def common_start(first: np.ndarray, second: np.ndarray) -> int:
    limit = min(len(first), len(second))
    unequal = np.flatnonzero(first[:limit] != second[:limit])
    return int(unequal[0]) if len(unequal) else limit
