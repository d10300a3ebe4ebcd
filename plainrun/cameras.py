"""The images in an observation: which parts they are, how they are laid out, and how bright they get."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from plainrun.arrays import Array

LARGE_IMAGE = 36  # the shortest side that Nature DQN's convolutions accept


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are an image's height and width. Failing that, its channels are the shorter end."""
    first, middle, last = shape
    return first == middle or (middle != last and last < first)


def could_be_image(space: Any) -> bool:
    """A Box of three dimensions is an image, one of four is colour frames, and one of two is grey bytes."""
    if not isinstance(space, Box):
        return False
    shaped = len(space.shape) in (3, 4) or (len(space.shape) == 2 and space.dtype == np.uint8)
    return shaped and min(Camera(space).shape[1:]) >= 3


class Camera:
    """One image of an observation. A network sees it in `shape`, which is (channels, height, width)."""

    def __init__(self, space: Any, columns: slice = slice(None)) -> None:
        self.space, self.columns = space, columns
        self.axes = tuple(range(len(space.shape)))
        if len(space.shape) > 2 and has_channels_last(space.shape[-3:]):
            self.axes = (*self.axes[:-3], self.axes[-1], self.axes[-3], self.axes[-2])
        *channels, height, width = (space.shape[axis] for axis in self.axes)
        self.shape: tuple[int, int, int] = math.prod(channels), height, width
        self.large = min(height, width) >= LARGE_IMAGE
        self.peaks = np.zeros(self.shape)  # the largest size that each number had in the first observations

    def arrange(self, array: Array) -> Array:
        return (
            np.asarray(array, np.float64).reshape(self.space.shape).transpose(self.axes).reshape(self.shape)
        )

    def look_at(self, flat_observations: Array) -> None:
        self.peaks = self.arrange(np.abs(flat_observations[:, self.columns], dtype=np.float64).max(0))

    def bounds(self) -> Array:
        """The largest size that each number may have."""
        return np.maximum(-self.arrange(self.space.low), self.arrange(self.space.high))

    def is_table(self) -> bool:
        """Whether rows or columns are in different units, which one convolution could not read alike."""
        bounds = self.bounds()
        if self.space.dtype.itemsize == 1 or (self.large and np.isinf(bounds).any()):
            return False
        loose = (bounds > 1e30) | (not self.large and (bounds == bounds.max()).all())
        sizes = np.where(loose, self.peaks, bounds)
        lines = [line[line > 0] for channel in sizes for line in (channel.max(0), channel.max(1))]
        return any(len(line) and line.max() > 100 * line.min() for line in lines)

    def scales(self) -> Array:
        """Each channel's darkest value, its span, and whether its bounds were too loose to set that."""
        darkest = self.arrange(self.space.low).min((1, 2)).clip(min=0)
        brightest, peak = self.bounds().max((1, 2)), self.peaks.max((1, 2))
        if self.space.dtype.itemsize == 1 and (brightest == brightest[0]).all():  # colours share their units
            peak = np.full_like(peak, peak.max())
        loose = (brightest > 1e30) | ((peak > 0) & (peak < brightest / 8))
        span = np.where(loose, np.where(peak > 0, peak, peak.max()), brightest) - darkest
        return np.array([darkest, np.where(span > 0, span, 1), loose])

    def take(self, obs: Tensor) -> Tensor:
        """From flattened observations, [batch, obs_size], to [batch, channels, height, width]."""
        image = obs[:, self.columns].reshape(-1, *self.space.shape)
        return image.permute(0, *(axis + 1 for axis in self.axes)).reshape(-1, *self.shape)
