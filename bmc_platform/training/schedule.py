"""Which examples each step sees, and at what learning rate. Both follow from the step's number alone,
so a resumed run needs no sampler or scheduler state."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

DEFAULT_BATCH = 128
FEWEST_STEPS = 20


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    lr: float
    shape: str = "cosine"  # or "linear", or "constant"
    warmup: float = 0.1  # a share of the steps
    seed: int = 0
    shuffle: bool = True

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The curve would reach zero just before the first and just after the last."""
        warmup_steps = math.ceil(round(self.warmup * self.steps, 6))
        if step <= warmup_steps:
            return self.lr * step / warmup_steps
        peak = max(warmup_steps, 1)
        past = (step - peak) / (self.steps + 1 - peak)
        factors = {"cosine": (1 + math.cos(math.pi * past)) / 2, "linear": 1 - past, "constant": 1.0}
        return self.lr * factors[self.shape]

    def batches(self, examples: int) -> Iterator[list[int]]:
        """The positions that each step trains on. An epoch's last batch may be short."""
        every_batch = (
            order[start : start + self.batch_size].tolist()
            for order in (self._order(examples, epoch) for epoch in count())
            for start in range(0, examples, self.batch_size)
        )
        return islice(every_batch, self.steps)

    def _order(self, examples: int, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(examples)
        # NumPy keeps this generator's stream the same in every release.
        return np.random.RandomState([self.seed, epoch]).permutation(examples)


def default_batch_size(examples: int, epochs: int | None) -> int:
    return max(1, min(DEFAULT_BATCH, examples * (epochs or 1) // FEWEST_STEPS))


def count_steps(examples: int, batch_size: int, epochs: int | None, max_steps: int | None) -> int:
    """`max_steps` alone takes as many epochs as it needs. With `epochs` too, the run ends at the first."""
    if max_steps and not epochs:
        return max_steps
    steps = (epochs or 1) * math.ceil(examples / batch_size)
    return min(steps, max_steps or steps)
