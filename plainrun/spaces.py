"""Translation between an environment's spaces and a network."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor

from plainrun.arrays import Array
from plainrun.cameras import Camera
from plainrun.errors import require
from plainrun.gym_spaces import flatten, leaves, rebuild_space, require_member

LARGE_OFFSET = 1e4  # from here on, float32 rounds to a thousandth or worse


class Spaces:
    """Translates between an environment and a network. `Spaces(**spaces.description)` is an equal one.

    A network sees a float32 vector or, if the observation is one image, that with its channels first. It
    answers with indices from 0, or with reals whose range [-1, 1] spans each bounded dimension of a Box.
    """

    def __init__(
        self,
        observations: list[Any],
        actions: list[Any],
        action_bins: int = 0,
        masked: bool = False,  # whether the observation has been given an action_mask
        cameras: Sequence[int] = (),  # which of its innermost parts get convolutions
        stacked: bool = False,  # whether an image's channels are the latest frames of a film
        offset: Sequence[float] = (),  # what to subtract from the flattened observation, if anything
        team: Sequence[Any] = (),  # if there are several agents, the description of their Roster
    ) -> None:
        self.description: dict[str, Any] = {"observations": observations, "actions": actions}
        self.description |= {"action_bins": action_bins, "masked": masked}
        self.description |= {"cameras": list(cameras), "stacked": stacked}
        self.description |= {"team": list(team)} if team else {}
        self.masked, self.stacked, self.team = masked, stacked, list(team)
        self.read_observations(rebuild_space(observations), cameras)
        self.read_actions(actions, action_bins)
        self.set_offset(np.array(offset))

    def but(self, **changes: Any) -> "Spaces":
        return Spaces(**self.description | changes)

    def read_observations(self, space: Any, cameras: Sequence[int]) -> None:
        self.observation_space, parts = space, list(leaves(space))
        self.cameras = [Camera(*parts[index]) for index in cameras]
        self.image = bool(cameras) and isinstance(space, Box)  # the whole observation is one
        self.obs_size: int = gym.spaces.flatdim(space)
        self.obs_shape: tuple[int, ...] = self.cameras[0].shape if self.image else (self.obs_size,)
        self.obs_dtype = space.dtype if self.image and space.dtype.itemsize == 1 else np.dtype(np.float32)
        self.is_vector = np.ones(self.obs_size, bool)  # for each column, that it is no camera's
        for camera in self.cameras:
            self.is_vector[camera.columns] = False
        self.columns: dict[str, slice] = {}  # where each part of a Dict lies in the vector
        start = 0
        for name, part in space.items() if isinstance(space, Dict) else ():
            self.columns[name] = slice(start, start + gym.spaces.flatdim(part))
            start = self.columns[name].stop

    def read_actions(self, actions: list[Any], action_bins: int) -> None:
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

    def set_offset(self, offset: Array) -> None:
        self.offset = offset.astype(np.float64) if offset.any() else None
        self.description["offset"] = [] if self.offset is None else self.offset.tolist()

    def find_offset(self, flat_obs: Array) -> None:
        """Measure large features from their values here, or float32 would round their changes away."""
        large = (np.abs(flat_obs) >= LARGE_OFFSET) & np.isfinite(flat_obs) & self.is_vector
        self.set_offset(np.where(large, flat_obs, 0))

    def encode(self, obs: Any) -> Array:
        """One raw observation, as the network's input. Always a copy: environments reuse their arrays."""
        space = self.observation_space
        if not isinstance(space, Box) or self.offset is not None:
            flat = self.flatten(obs)
            return np.array(flat if self.offset is None else flat - self.offset, np.float32)
        x: Array = np.array(obs, self.obs_dtype)
        if x.shape != space.shape or (self.image and np.asarray(obs).dtype != space.dtype):
            require_member(space, obs, cast=self.obs_dtype == space.dtype)
        if self.image:
            x = x.reshape(space.shape).transpose(self.cameras[0].axes)
        return x if x.shape == self.obs_shape else x.reshape(self.obs_shape)

    def flatten(self, obs: Any) -> Array:
        """One raw observation as a vector, with categories one-hot, and before any rounding."""
        require_member(self.observation_space, obs)
        return flatten(self.observation_space, obs)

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
