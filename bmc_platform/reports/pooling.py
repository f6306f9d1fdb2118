"""Scores and differences over seeds. Their intervals cover the choice of items and the choice of seed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evals import statistics as over_items

Items = Mapping[int, tuple[float, float]]  # index: (score in 0..1, weight)


@dataclass(frozen=True)
class Trial:
    """One seed's result on one benchmark."""

    seed: tuple[int, ...]  # the seeds of every stage that led to it
    score: float
    interval: Sequence[float] | None
    items: Items | None  # None where the score is not a mean over items


def pooled_score(trials: Sequence[Trial]) -> tuple[float, list[float] | None]:
    scores = [trial.score for trial in trials]
    if len(trials) == 1:
        return scores[0], list(trials[0].interval or []) or None
    score = statistics.fmean(scores)
    if not (items := _merged(trials)):
        return score, None
    values, weights = zip(*items.values(), strict=True)
    low, high = _widened(score, over_items.interval(values, weights), _seed_radius(scores))
    return score, [max(low, 0.0), min(high, 100.0)]


def difference(trials: Sequence[Trial], baseline: Sequence[Trial]) -> dict[str, Any]:
    """Points above the baseline. Without items to pair there is no interval, and so no verdict."""
    ours, theirs = _merged(trials), _merged(baseline)
    shared = sorted(ours.keys() & theirs.keys())
    if not shared:
        points = statistics.fmean(t.score for t in trials) - statistics.fmean(t.score for t in baseline)
        return {"points": points, "interval": None, "p_value": None, "significant": None}
    scores, weights = zip(*(ours[index] for index in shared), strict=True)
    baseline_scores, baseline_weights = zip(*(theirs[index] for index in shared), strict=True)
    paired = over_items.paired_bootstrap(scores, baseline_scores, weights, baseline_weights)
    radius = _seed_radius_of_difference(trials, baseline)
    low, high = _widened(paired.difference, (paired.low, paired.high), radius)
    return {
        "points": paired.difference,
        "interval": [max(low, -100.0), min(high, 100.0)],
        "p_value": None if radius else paired.p_value,  # the bootstrap's p knows nothing of seeds
        "significant": paired.significant and not low <= 0 <= high,
    }


def _merged(trials: Sequence[Trial]) -> Items:
    """Each item's mean over the seeds. More seeds answer the same questions: they are not more items."""
    totals: dict[int, tuple[float, float]] = {}
    for trial in trials:
        if trial.items is None:
            return {}
        for index, (score, weight) in trial.items.items():
            points, mass = totals.get(index, (0.0, 0.0))
            totals[index] = (points + score * weight, mass + weight)
    return {index: (points / mass, mass / len(trials)) for index, (points, mass) in sorted(totals.items())}


def _seed_radius(values: Sequence[float]) -> float:
    """Half of Student's 95% interval. A bootstrap over a handful of seeds would be far too narrow."""
    if len(values) < 2:
        return 0.0
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))


def _seed_radius_of_difference(trials: Sequence[Trial], baseline: Sequence[Trial]) -> float:
    ours, theirs = ({trial.seed: trial.score for trial in side} for side in (trials, baseline))
    # Runs with one seed share their data order, and perhaps their start model.
    if ours.keys() == theirs.keys():
        return _seed_radius([ours[seed] - theirs[seed] for seed in ours])
    return math.hypot(_seed_radius(list(ours.values())), _seed_radius(list(theirs.values())))


def _widened(centre: float, interval: Sequence[float], radius: float) -> tuple[float, float]:
    """Independent errors add in quadrature."""
    low, high = interval
    return centre - math.hypot(centre - low, radius), centre + math.hypot(high - centre, radius)
