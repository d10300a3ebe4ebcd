"""Translation between an environment's spaces and a network."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from plainrun.arrays import Array
from plainrun.errors import BadInput, require

LARGE_IMAGE = 36  # the shortest side that Nature DQN's convolutions accept


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are an image's height and width. Failing that, its channels are the shorter end."""
    first, middle, last = shape
    return first == middle or (middle != last and last < first)


class Spaces:
    """Translates between an environment and a network.

    A network sees a float32 vector or, with `pixels`, a channels-first image. It answers with indices from
    0, or with reals whose range [-1, 1] spans each bounded dimension of a Box.
    """

    def __init__(
        self,
        observations: list[Any],
        actions: list[Any],
        action_bins: int,
        pixels: bool,
        masked: bool = False,
        merge_frames: bool = False,
    ) -> None:
        self.observation_space = space = rebuild_space(observations)
        shape = space.shape if isinstance(space, Box) else ()
        self.masked, merge_frames = masked, merge_frames and pixels and len(shape) == 4
        self.description = [describe_space(space), actions, action_bins, pixels, masked, merge_frames]
        self.axes = tuple(range(len(shape)))  # the order in which a network wants an image's
        self.channels_last = (len(shape) == 3 or merge_frames) and has_channels_last(shape[-3:])
        if self.channels_last:
            self.axes = (0, 3, 1, 2) if merge_frames else (2, 0, 1)
        shape = tuple(shape[axis] for axis in self.axes)
        if merge_frames or (len(shape) == 2 and space.dtype == np.uint8):  # colour frames, or one grey one
            shape = (math.prod(shape[:-2]), *shape[-2:])
        side = min(shape[1:]) if len(shape) == 3 else 0
        self.image, self.large_image = pixels and side >= 3, side >= LARGE_IMAGE
        self.obs_size: int = gym.spaces.flatdim(space)
        self.obs_shape: tuple[int, ...] = shape if self.image else (self.obs_size,)
        self.obs_dtype = space.dtype if self.image and space.dtype.itemsize == 1 else np.dtype(np.float32)
        self.first_peak = 0.0  # the largest size of a number in the first observations, once Run has seen it
        self.columns: dict[str, slice] = {}  # where each part of a Dict lies in the vector
        start = 0
        for name, part in space.items() if isinstance(space, Dict) else ():
            self.columns[name] = slice(start, start + gym.spaces.flatdim(part))
            start = self.columns[name].stop

        self.action_space = space = rebuild_space(actions)
        require(space.shape is not None, f"{actions[0]} actions are not supported: wrap them into one space")
        self.action_kind: str = actions[0]
        self.action_size: int = math.prod(space.shape)  # the number of reals, or of logits
        self.choices: list[int] = []  # how many values each discrete part of an action has
        self.grid: Array | None = None
        if isinstance(space, Box):
            self.low, self.high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
            bounded = np.maximum(-self.low, self.high) < 1e30  # some write the largest float for infinity
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.center, self.radius = (high + low) / 2, (high - low) / 2
            self.action_kind = "Box" if bounded.all() else "unbounded Box"
        else:
            counts = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
            self.choices = np.full(space.shape, counts).ravel().tolist()
            self.start = np.asarray(getattr(space, "start", 0))
        if action_bins:
            require(self.action_kind == "Box", f"--action-bins needs a bounded Box of actions, not {space}")
            fits = action_bins >= 2 and action_bins**self.action_size <= 4096
            require(fits, f"--action-bins makes {action_bins}^{self.action_size} actions; 2 to 4096 can work")
            points = np.linspace(-1, 1, action_bins)
            self.grid = np.array(list(itertools.product(points, repeat=self.action_size)))
            self.action_kind, self.choices = "Discrete", [len(self.grid)]
        self.continuous = not self.choices
        self.action_size = sum(self.choices) or self.action_size

    def encode(self, obs: Any) -> Array:
        """One raw observation, as the network's input. Always a copy: environments reuse their arrays."""
        space = self.observation_space
        if not isinstance(space, Box):
            require_member(space, obs)
            return np.array(gym.spaces.flatten(space, obs), np.float32)
        x: Array = np.array(obs, self.obs_dtype)
        if x.shape != space.shape or (self.image and np.asarray(obs).dtype != space.dtype):
            require_member(space, obs, cast=self.obs_dtype == space.dtype)
        if self.image:
            x = x.reshape(space.shape).transpose(self.axes)
        return x if x.shape == self.obs_shape else x.reshape(self.obs_shape)

    def part(self, obs: Tensor, name: str) -> Tensor:
        """The part of a Dict that has this name, from encoded observations [..., obs_size]."""
        require(name in self.columns, f"the observation is not a Dict with a part named {name!r}")
        return obs[..., self.columns[name]]

    def decode(self, actions: Array) -> Array:
        """A batch of the network's actions, as members of the action space."""
        space = self.action_space
        if not isinstance(space, Box):
            return np.asarray(actions.reshape(-1, *space.shape) + self.start, space.dtype)
        actions = actions if self.grid is None else self.grid[actions]
        actions = np.minimum(np.maximum(self.center + self.radius * actions, self.low), self.high)
        actions = actions if space.dtype.kind == "f" else actions.round()
        return np.asarray(actions.reshape(-1, *space.shape), space.dtype)

    def expand(self, obs: Tensor) -> Tensor:
        """A Dataset's observations as the network's input. int32 marks the columns of one-hot codes."""
        if obs.dtype != torch.int32:
            return obs.float()
        return torch.zeros(len(obs), self.obs_size, device=obs.device).scatter_(1, obs.long(), 1.0)

    def split(self, actions: Array) -> list[Any]:
        """A decoded batch as separate actions, which are Python ints in a Discrete space."""
        return list(actions.tolist() if isinstance(self.action_space, Discrete) else actions)


def require_member(space: gym.Space[Any], obs: Any, cast: bool = True) -> None:
    """Refuse an observation that would be misread. Another dtype, or a Box's bounds exceeded, is no harm."""
    if isinstance(space, Dict):
        fits = isinstance(obs, Mapping) and space.keys() <= obs.keys()
        parts = [(part, obs[key]) for key, part in space.items()] if fits else []
    elif isinstance(space, Tuple):
        fits = hasattr(obs, "__len__") and len(obs) == len(space)
        parts = list(zip(space, obs, strict=True)) if fits else []
    else:
        fits, parts = array_fits(space, np.asarray(obs), cast), []
    if not fits:
        seen = f"{obs!r:.60}" + (f", of shape {obs.shape}," if isinstance(obs, np.ndarray) else "")
        fault = " ".join(f"the observation {seen} is not in {space}".split())
        raise BadInput(f"{fault}:\nmake observation_space describe what reset and step return.")
    for part, value in parts:
        require_member(part, value)


def array_fits(space: Any, array: Array, cast: bool) -> bool:
    sides, wanted = array.squeeze().shape, tuple(side for side in space.shape if side != 1)
    flat = array.size == math.prod(wanted) and min(len(sides), len(wanted)) < 2
    if array.dtype.kind not in "biuf" or not (sides == wanted or flat):
        return False
    if isinstance(space, Discrete | MultiDiscrete):
        return bool(is_category(space, array.ravel()).all())
    if not cast or array.dtype == space.dtype or space.dtype.kind == "f":
        return True
    lost = np.abs(array.astype(space.dtype) - array.astype(float))  # to rounding down or wrapping round
    return not lost.max() > 0.2 * np.abs(array).max()


def categories(space: Any) -> tuple[Array, Array]:
    """How many values each part of a Discrete or MultiDiscrete has, and the first of them."""
    return np.ravel(space.n if isinstance(space, Discrete) else space.nvec), np.ravel(space.start)


def is_category(space: Any, values: Array) -> Array:
    counts, start = categories(space)
    return np.asarray((start <= values) & (values < start + counts) & (values % 1 == 0))


def describe_space(space: gym.Space[Any]) -> list[Any]:
    """A space as plain values, so that a checkpoint can hold it. Dict keys keep their order."""
    match space:
        case Box() if space.low.size > 1000:
            return ["Box", collapse(space.low), collapse(space.high), str(space.dtype), list(space.shape)]
        case Box():
            return ["Box", space.low.tolist(), space.high.tolist(), str(space.dtype)]
        case Discrete():
            return ["Discrete", int(space.n), int(space.start), str(space.dtype)]
        case MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
        case MultiBinary():
            return ["MultiBinary", list(space.shape)]
        case Dict():
            return ["Dict", *([key, describe_space(part)] for key, part in space.items())]
        case Tuple():
            return ["Tuple", *map(describe_space, space)]
    raise BadInput(f"{type(space).__name__} spaces are not supported: wrap the environment to give a Box")


def collapse(bound: Array) -> Any:
    """The smallest nested list that broadcasts to a Box's bound."""
    for axis in range(bound.ndim):
        first = bound.take([0], axis)
        bound = first if (bound == first).all() else bound
    return bound.tolist()


def rebuild_space(description: list[Any]) -> Any:
    match description:
        case ["Box", low, high, dtype, shape]:
            return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case ["Box", low, high, dtype]:
            return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case ["Discrete", n, start, dtype]:
            return Discrete(n, start=start, dtype=dtype)
        case ["MultiDiscrete", nvec, start, dtype]:
            return MultiDiscrete(nvec, start=start, dtype=dtype)
        case ["MultiBinary", shape]:
            return MultiBinary(shape)
        case ["Dict", *parts]:
            return Dict([(key, rebuild_space(part)) for key, part in parts])
        case ["Tuple", *parts]:
            return Tuple(map(rebuild_space, parts))
