"""Gymnasium's spaces: what belongs to one, and how to store one."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from plainrun.arrays import Array
from plainrun.errors import BadInput


def leaves(space: gym.Space[Any], start: int = 0) -> Iterator[tuple[gym.Space[Any], slice]]:
    """The innermost parts of a space, each with its columns in a flattened observation."""
    if not isinstance(space, Dict | Tuple):
        yield space, slice(start, start + gym.spaces.flatdim(space))
        return
    for part in space.values() if isinstance(space, Dict) else space:
        yield from leaves(part, start)
        start += gym.spaces.flatdim(part)


def flatten(space: Any, obs: Any) -> Array:
    """As Gymnasium flattens, but in float64 whatever a Box declares, so that nothing is rounded yet."""
    if isinstance(space, Box | MultiBinary):
        return np.asarray(obs, np.float64).ravel()
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space)
        return np.concatenate([flatten(part, obs[key]) for key, part in parts])
    return np.asarray(gym.spaces.flatten(space, obs), np.float64).ravel()


def require_member(space: gym.Space[Any], obs: Any, cast: bool = True) -> None:
    """Refuse an observation that would be misread. Another dtype, or a Box's bounds exceeded, is no harm."""
    if isinstance(space, Dict):
        fits = isinstance(obs, Mapping) and space.keys() <= obs.keys()
        parts = [(part, obs[key]) for key, part in space.spaces.items()] if fits else []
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
    if isinstance(space, Box | MultiBinary) and (array.shape, array.dtype) == (space.shape, space.dtype):
        return True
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
