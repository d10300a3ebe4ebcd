"""benchmarks/reporting/estimates.py."""

import math
import tracemalloc

import numpy as np
import pytest

from benchmarks.reporting import estimates


def test_the_interquartile_mean_drops_a_quarter_from_each_end():
    assert estimates.iqm(np.array([1000, 1, 2, 6, -50]), 0) == 3
    assert estimates.iqm(np.array([1, 2, 9]), 0) == 4
    assert estimates.iqm(np.array([[9, 9, 1, 2, 3, 6, 0, 0], [1] * 8]), 1).tolist() == [3, 1]


def test_the_probability_of_beating_counts_pairs_and_half_of_each_tie():
    assert estimates.beats(np.array([1, 3]), np.array([0, 1, 5])) == pytest.approx(3.5 / 6)


def test_the_interval_is_the_middle_95_percent_of_resampled_means():
    # The mean of a resample is Binomial(100, 1/2) / 100, whose 2.5% and 97.5% points are 40 and 60.
    assert estimates.estimate(np.mean, np.arange(100) % 2) == pytest.approx((0.5, 0.4, 0.6))


def test_both_samples_are_resampled_for_a_probability():
    assert estimates.estimate_beats(np.array([1, 1]), np.array([0, 2])) == (0.5, 0, 1)
    assert estimates.estimate_beats(np.array([0, 2]), np.array([1, 1])) == (0.5, 0, 1)


def test_one_seed_has_no_interval():
    value, low, high = estimates.estimate(np.mean, np.array([3.0]))
    assert value == 3 and math.isnan(low) and math.isnan(high)


def test_the_probability_of_beating_equals_a_count_of_every_pair():
    ours, theirs = np.random.default_rng(0).integers(5, size=(2, 20, 9))
    theirs = theirs[:, :6]
    pairs = ours[:, :, None] - theirs[:, None, :]
    expected = ((pairs > 0) + (pairs == 0) / 2).mean((1, 2))
    assert list(map(estimates.beats, ours, theirs)) == pytest.approx(expected)


@pytest.mark.parametrize("sizes", [(12, 12), (70, 50)])
def test_shared_draws_give_the_interval_of_resampling_the_scores_themselves(sizes):
    def counted(ours, theirs, axis):
        return (np.sign(ours[..., :, None] - theirs[..., None, :]) / 2 + 0.5).mean((-2, -1))

    rng = np.random.default_rng(0)
    ours, theirs = (rng.integers(9, size=size).astype(np.int8) for size in sizes)
    expected = estimates.estimate(counted, ours, theirs)
    assert estimates.estimate_beats(ours, theirs) == pytest.approx(expected, abs=0.01)


def test_resampling_many_seeds_takes_little_memory():
    seeds = np.arange(200.0)
    tracemalloc.start()
    estimates.estimate_beats(seeds, seeds)  # every pair of every resample would take 3 GB
    estimates.estimate(np.mean, np.ones((200, 50)))  # and every resample of these curves 800 MB
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
