"""One copy of an environment, and its episode."""

from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch

from plainrun.arrays import Array, Env, as_float
from plainrun.randomness import episode_seed

T = TypeVar("T")


class Isolated(gym.Wrapper[Any, Any, Any, Any]):
    """Gives an environment a copy of each action, and global random numbers that are its own to reseed."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.generator = np.random.MT19937(0)

    def apart(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        ours = np.random.mtrand.get_bit_generator()
        np.random.mtrand.set_bit_generator(self.generator)
        try:
            return function(*args, **kwargs)
        finally:
            np.random.mtrand.set_bit_generator(ours)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            self.apart(np.random.seed, seed)
            return self.apart(self.env.reset, seed=seed)

    def step(self, action: Any) -> Any:
        return self.apart(self.env.step, action.copy() if isinstance(action, np.ndarray) else action)


class Episode:
    """An episode in progress. Its seed and actions rebuild it, so environments are never pickled."""

    def __init__(self, env: Any, run: Any, index: int, number: int) -> None:
        self.env, self.spaces, self.number = env, run.spaces, number
        obs, info = env.reset(seed=episode_seed("train", run.args.seed, index, number))
        self.obs, self.info, self.previous_info = run.spaces.encode(obs), dict(info or {}), dict(info or {})
        self.actions, self.total, self.length = bytearray(), 0.0, 0
        run.check_finite("observation", self.obs)

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        return self.record(self.env.step(action))

    def record(self, result: Any) -> tuple[Array, float, bool, bool]:
        obs, reward, terminated, truncated, info = result
        self.previous_info, self.info = self.info, dict(info)
        self.obs, reward = self.spaces.encode(obs), as_float(reward)
        self.total += reward
        self.length += 1
        return self.obs, reward, bool(terminated), bool(terminated or truncated)
