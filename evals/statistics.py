"""95% intervals and paired comparisons. Item scores lie in 0..1, and every result is in percent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

Numbers = Sequence[float] | np.ndarray

ROUNDS = 2000
Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Difference:
    """A model's score minus the baseline's, in points."""

    difference: float
    low: float
    high: float
    p_value: float  # two-sided

    @property
    def significant(self) -> bool:
        return self.p_value < 0.05 and not self.low <= 0 <= self.high


def mean(scores: Numbers, weights: Numbers | None = None) -> float:
    return 100 * float(np.average(scores, weights=weights))


def interval(scores: Numbers, weights: Numbers | None = None) -> tuple[float, float]:
    """Wilson's interval for right-or-wrong items, and a bootstrap over items otherwise."""
    values, masses = _arrays(scores, weights)
    binary = np.isin(values, (0, 1)).all() and np.ptp(masses) == 0
    # Resampling equal items would claim certainty, however few they are.
    if binary or np.ptp(values) == 0:
        return _wilson(float(values.mean()), len(values))
    return percentile_interval(_resampled_means(values, masses))


def paired_bootstrap(
    scores: Numbers,
    baseline: Numbers,
    weights: Numbers | None = None,
    baseline_weights: Numbers | None = None,
) -> Difference:
    """Compare two models on the same items, in the same order."""
    if len(scores) != len(baseline):
        raise ValueError("a paired comparison needs the same items on both sides")
    ours, theirs = _arrays(scores, weights), _arrays(baseline, baseline_weights)
    differences = _resampled_means(*ours) - _resampled_means(*theirs)
    rarer_side = min((differences <= 0).sum(), (differences >= 0).sum())
    # With k items that differ, chance alone puts them all on one side once in 2^(k-1) times.
    floor = 2.0 ** (1 - int((ours[0] != theirs[0]).sum()))
    p_value = min(1.0, max(2 * (int(rarer_side) + 1) / (ROUNDS + 1), floor))
    return Difference(mean(*ours) - mean(*theirs), *percentile_interval(differences), p_value)


def percentile_interval(resampled: Numbers) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def _arrays(scores: Numbers, weights: Numbers | None) -> tuple[np.ndarray, np.ndarray]:
    values = np.asarray(scores, dtype=float)
    if not len(values):
        raise ValueError("there are no items")
    return values, np.ones_like(values) if weights is None else np.asarray(weights, dtype=float)


def _resampled_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The draws depend only on the number of items, so two models' rounds are paired."""
    columns = np.stack([values * weights, weights], axis=1)
    sums = np.concatenate([block @ columns for block in np.array_split(_times_drawn(len(values)), 20)])
    return 100 * sums[:, 0] / sums[:, 1]


@lru_cache(maxsize=10)
def _times_drawn(count: int) -> np.ndarray:
    """How often each round draws each item. A table of results needs the same draws for every cell."""
    generator = np.random.default_rng(0)
    draws = (generator.integers(count, size=count) for _ in range(ROUNDS))
    return np.stack([np.bincount(draw, minlength=count).astype(np.uint8) for draw in draws])


def _wilson(share: float, count: int) -> tuple[float, float]:
    pull = Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # Rounding must not leave the score outside its own interval.
    return 100 * max(0.0, min(share, centre - radius)), 100 * min(1.0, max(share, centre + radius))
