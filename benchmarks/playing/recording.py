"""Record a policy's transitions, with random actions among them."""

import copy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from plainrun.arrays import Array
from plainrun.files import write_atomically
from plainrun.policies import Policy
from plainrun.spaces import Spaces

from .opening import is_masked

RECORDED = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")  # as in D4RL


class EpsilonGreedy:
    """A policy whose action is replaced by a random legal one with probability epsilon."""

    def __init__(self, policy: Policy, epsilon: float, seed: int) -> None:
        self.policy, self.reset, self.epsilon = policy, policy.reset, epsilon
        self.space = copy.deepcopy(policy.spaces.action_space)
        self.space.seed(seed)

    def __call__(self, obs: Any) -> Any:
        action = self.policy(obs)  # even if it goes unused: a recurrent policy must see every observation
        return self.random_action(obs) if self.space.np_random.random() < self.epsilon else action

    def random_action(self, obs: Any) -> Any:
        spaces = self.policy.spaces
        if not is_masked(spaces):
            return self.space.sample()
        masks = np.split(obs["action_mask"], np.cumsum(spaces.choices)[:-1])  # one for each part of an action
        indices = [self.space.np_random.choice(np.flatnonzero(mask)) for mask in masks]
        return spaces.split(spaces.decode(np.array([indices])))[0]


class Recording:
    """Transitions as the environment has them. Only Dict and Tuple observations are flattened.

    For a masked run, `unmasked` is the environment's own observation space.
    """

    def __init__(self, spaces: Spaces, unmasked: gym.Space[Any] | None = None) -> None:
        self.space = spaces.observation_space if unmasked is None else unmasked
        self.wrapped = unmasked is not None and not isinstance(unmasked, gym.spaces.Dict)
        self.rows: list[tuple[Any, ...]] = []

    def copy(self, obs: Any) -> Array:
        obs = obs["observation"] if self.wrapped else obs
        if isinstance(self.space, gym.spaces.Dict | gym.spaces.Tuple):  # this takes only the space's own keys
            return np.array(gym.spaces.flatten(self.space, obs), np.float32)
        return np.array(obs)

    def add(self, obs: Any, action: Any, reward: float, next_obs: Any, terminal: bool, timeout: bool) -> None:
        row = self.copy(obs), action, reward, self.copy(next_obs), terminal, timeout and not terminal
        self.rows.append(row)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = dict(zip(RECORDED, zip(*self.rows, strict=True), strict=True))
        write_atomically(path, lambda file: np.savez_compressed(file, **arrays))
