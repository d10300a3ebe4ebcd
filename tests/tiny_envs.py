"""Environments small enough to have known values and known best actions: --env tiny_envs:NAME."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


def actions(continuous):
    return Box(-1, 1, (1,)) if continuous else Discrete(2)


class Counter(gym.Env):
    """Observations 0, 1, 2, 3 and reward 1 a step. It ends after its third step."""

    def __init__(self, continuous=False, truncate=False):
        self.observation_space, self.action_space = Box(0, 3, (1,)), actions(continuous)
        self.truncate = truncate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        end = self.count == 3
        return np.full(1, self.count, np.float32), 1.0, end and not self.truncate, end and self.truncate, {}


class OneState(gym.Env):
    """Reward 1 a step, for `steps` steps. The episode then sets the flags that were asked for."""

    def __init__(self, continuous=False, steps=5, terminated=False, truncated=True):
        self.observation_space, self.action_space = Box(0, 1, (1,)), actions(continuous)
        self.steps, self.terminated, self.truncated = steps, terminated, truncated

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.count += 1
        end = self.count == self.steps
        return np.ones(1, np.float32), 1.0, end and self.terminated, end and self.truncated, {}


class Match(gym.Env):
    """One step, from observation -1 or 1. The best actions are 0 and 1 or, in a Box from 2 to 6, 3 and 5."""

    def __init__(self, continuous=False):
        self.observation_space = Box(-1, 1, (1,))
        self.action_space = Box(2, 6, (1,)) if continuous else Discrete(2)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.choice([-1, 1])])
        return self.obs, {}

    def step(self, action):
        sign = self.obs[0]
        reward = -((action[0] - 4 - sign) ** 2) if self.continuous else action == (sign > 0)
        return self.obs, float(reward), True, False, {}
