"""Statistics over seeds, and their bootstrap intervals."""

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


def wins(ours: Array, theirs: Array, axis: int) -> Any:
    """The number of pairs in which ours is higher, found by sorting since there can be millions of pairs."""
    order = np.concatenate([ours, theirs], axis).argsort(axis, kind="stable")  # in a tie, ours comes first
    is_theirs = order >= ours.shape[axis]
    theirs_below = is_theirs.cumsum(axis)
    return (theirs_below * ~is_theirs).sum(axis)


def beats(ours: Array, theirs: Array, axis: int) -> Any:
    """The probability that a seed of ours scores more than a seed of theirs. A tie counts as half."""
    pairs = ours.shape[axis] * theirs.shape[axis]
    return (pairs + wins(ours, theirs, axis) - wins(theirs, ours, axis)) / (2 * pairs)


def estimate(statistic: Callable[..., Any], *samples: Array) -> tuple[Any, Any, Any]:
    """A statistic over seeds (axis 0) and its 95% percentile bootstrap interval, which needs two seeds.

    Each sample is resampled within itself, so with one for each task this is the stratified bootstrap.
    """
    seeds = min(map(len, samples))
    value = statistic(*samples, axis=0) if seeds else math.nan
    if seeds < 2:
        return value, value * math.nan, value * math.nan
    rng = np.random.default_rng(0)  # the same runs give the same report
    batch = max(NUMBERS_AT_ONCE // sum(sample.size for sample in samples), 1)
    values = []
    for done in range(0, RESAMPLES, batch):
        count = min(batch, RESAMPLES - done)
        draws = [rng.choice(sample, (count, len(sample))) for sample in samples]
        values.append(statistic(*draws, axis=1))
    low, high = np.percentile(np.concatenate(values), [2.5, 97.5], axis=0)
    return value, low, high
