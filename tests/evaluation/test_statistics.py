import numpy as np
import pytest
from scipy import stats

from evals.statistics import interval, mean, paired_bootstrap


@pytest.mark.parametrize(("right", "count"), [(0, 5), (5, 5), (3, 10), (788, 1319)])
def test_accuracy_has_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert interval([1] * right + [0] * (count - right)) == pytest.approx(
        (100 * expected.low, 100 * expected.high)
    )


def test_weighted_scores_have_a_bootstrap_interval():
    generator = np.random.default_rng(1)
    scores, weights = generator.random(400), generator.integers(1, 7, 400)
    expected = stats.bootstrap(
        (scores, weights), mean, paired=True, method="percentile", n_resamples=3000, rng=generator
    )
    assert interval(scores, weights) == pytest.approx(tuple(expected.confidence_interval), abs=0.3)


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    baseline = [1] * 250 + [0] * 250
    better = [1] * 265 + [0] * 235
    gain = paired_bootstrap(better, baseline)
    assert interval(better)[0] < interval(baseline)[1]
    assert gain.difference == pytest.approx(3) and gain.low > 0 and gain.significant


def test_no_gain_is_claimed_from_equal_models_or_from_a_handful_of_items():
    assert paired_bootstrap([1, 0, 1], [1, 0, 1]).p_value == 1
    assert not paired_bootstrap([1, 1, 1], [0, 0, 0]).significant
