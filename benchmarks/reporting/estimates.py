"""Statistics over seeds, and their bootstrap intervals."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plainrun.arrays import Array

RESAMPLES = 10_000
NUMBERS_AT_ONCE = 1_000_000  # resamples are drawn in batches of about this size, to bound the memory


def iqm(scores: Array, axis: int) -> Any:
    """The interquartile mean: the mean without the lowest and the highest quarter, rounded down."""
    count = scores.shape[axis]
    return np.sort(scores, axis).take(range(count // 4, count - count // 4), axis).mean(axis)


def pairs_won(ours: Array, theirs: Array, our_counts: Array, their_counts: Array) -> Array:
    """The share of pairs in which ours is higher, for each row of counts of the two sorted samples' seeds."""
    lowest = np.pad(their_counts.cumsum(1), ((0, 0), (1, 0)))  # [rows, k]: the count of their k lowest
    below, up_to = (lowest[:, np.searchsorted(theirs, ours, side)] for side in ("left", "right"))
    return np.asarray(np.einsum("rs,rs->r", our_counts, below + up_to) / (2 * len(ours) * len(theirs)))


def beats(ours: Array, theirs: Array) -> float:
    """The probability that a seed of ours scores more than a seed of theirs. A tie counts as half."""
    once = np.ones((1, len(ours))), np.ones((1, len(theirs)))
    return float(pairs_won(np.sort(ours), np.sort(theirs), *once)[0])


@functools.lru_cache(maxsize=8)
def resampled_counts(seeds: int, resamples: int, stream: int) -> Array:
    """[resamples, seeds]: how often each seed is drawn."""
    return np.random.default_rng(stream).multinomial(seeds, np.full(seeds, 1 / seeds), resamples)


def estimate_beats(ours: Array, theirs: Array) -> tuple[float, float, float]:
    """`beats`, and its bootstrap interval. Pairs of variants are many, so they share their draws."""
    seeds = min(len(ours), len(theirs))
    if seeds < 2:
        return beats(ours, theirs) if seeds else math.nan, math.nan, math.nan
    values = []
    for number, count in enumerate(batches(len(ours) + len(theirs))):
        counts = (
            resampled_counts(len(ours), count, 2 * number),
            resampled_counts(len(theirs), count, 2 * number + 1),
        )
        values.append(pairs_won(np.sort(ours), np.sort(theirs), *counts))
    low, high = np.percentile(np.concatenate(values), [2.5, 97.5])
    return beats(ours, theirs), low, high


def batches(numbers_in_a_resample: int) -> list[int]:
    size = max(NUMBERS_AT_ONCE // numbers_in_a_resample, 1)
    return [min(size, RESAMPLES - done) for done in range(0, RESAMPLES, size)]


def estimate(statistic: Callable[..., Any], *samples: Array) -> tuple[Any, Any, Any]:
    """A statistic over seeds (axis 0) and its 95% percentile bootstrap interval, which needs two seeds.

    Each sample is resampled within itself, so with one for each task this is the stratified bootstrap.
    """
    seeds = min(map(len, samples))
    value = statistic(*samples, axis=0) if seeds else math.nan
    if seeds < 2:
        return value, value * math.nan, value * math.nan
    rng = np.random.default_rng(0)  # the same runs give the same report
    values = []
    for count in batches(sum(sample.size for sample in samples)):
        draws = [rng.choice(sample, (count, len(sample))) for sample in samples]
        values.append(statistic(*draws, axis=1))
    low, high = np.percentile(np.concatenate(values), [2.5, 97.5], axis=0)
    return value, low, high
