"""Environments small enough to have known values and known best actions: --env tiny_envs:NAME."""

import copy
import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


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
    """One step, from observation -1 or 1. The best actions are 0 and 1 or, in a Box from 2 to 6, 3 and 5.

    Without bounds, they are -1 and 1.
    """

    def __init__(self, continuous=False, bounded=True):
        self.observation_space = Box(-1, 1, (1,))
        box, self.center = (Box(2, 6, (1,)), 4) if bounded else (Box(-np.inf, np.inf, (1,)), 0)
        self.action_space = box if continuous else Discrete(2)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.choice([-1, 1])])
        return self.obs, {}

    def step(self, action):
        sign = self.obs[0]
        reward = -((action[0] - self.center - sign) ** 2) if self.continuous else action == (sign > 0)
        return self.obs, float(reward), True, False, {}


class Walk(gym.Env):
    """Every seed and action leaves its mark. Episodes differ in length, and end in both ways.

    From its `broken_at`th step on, counted over episodes, it gives a NaN `broken` or raises an "error".
    """

    def __init__(self, continuous=False, broken=None, broken_at=0):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (2,)), actions(continuous)
        self.broken, self.broken_at, self.steps = broken, broken_at, 0
        self.position = np.zeros(2, np.float32)  # overwritten in place, as some environments do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:], self.left = self.np_random.normal(size=2), self.np_random.integers(3, 12)
        return self.position, {}

    def step(self, action):
        self.position += self.np_random.normal(size=2) + np.sum(action) - 0.5
        self.left, self.steps = self.left - 1, self.steps + 1
        broken = self.broken if self.steps >= self.broken_at else None
        if broken == "error":
            raise TypeError("a fault in the environment")
        obs = self.position * np.nan if broken == "observation" else self.position
        reward = np.nan if broken == "reward" else -abs(self.position[0])
        end, terminal = self.left == 0, self.position[1] > 0
        return obs, reward, end and terminal, end and not terminal, {"left": self.left, "note": "text"}


def slippery(continuous=False):
    """A Walk that nothing saved determines, as if it read a real sensor."""
    env, noise = Walk(continuous), random.SystemRandom().random
    return gym.wrappers.TransformObservation(env, lambda obs: obs + noise(), env.observation_space)


SPACES = {
    "box": Box(-1, 1, (2,)),
    "scalar": Box(-1, 1, ()),
    "matrix": Box(-0.1, 0.3, (2, 3), np.float64),
    "half": Box(-0.1, 0.3, (2,), np.float16),
    "integers": Box(-3, 300, (2,), np.int32),
    "booleans": Box(0, 1, (3,), bool),
    "lopsided": Box(np.float32([2, -1]), np.float32([4, 9])),
    "pinned": Box(np.float32([1, 0]), np.float32([1, 1])),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "half_bounded": Box(np.float32([0, -np.inf]), np.float32([np.inf, -2])),
    "largest_float": Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)),
    "discrete": Discrete(3),
    "single": Discrete(1),
    "offset": Discrete(3, start=-7, dtype=np.int8),
    "multi_discrete": MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    "multi_binary": MultiBinary(3),
    "binary_grid": MultiBinary([2, 2]),
    "tuple": Tuple([Discrete(3, start=1), Box(-1, 1, (2,))]),
    "sorted_dict": Dict({"b": Box(-1, 1, (1,)), "a": Box(-1, 1, (2,))}),
    "keyword_dict": Dict(b=Box(-1, 1, (1,)), a=Box(-1, 1, (2,))),
    "nested": Dict(
        box=Box(0, 9, (2, 2), np.uint8),
        rest=Tuple([Discrete(2, start=4), MultiBinary(2), Dict(parts=MultiDiscrete([2, 3], start=[1, 1]))]),
    ),
    "channels_first": Box(0, 255, (3, 36, 40), np.uint8),
    "channels_last": Box(0, 255, (36, 40, 3), np.uint8),
    "grey": Box(0, 255, (36, 40), np.uint8),
    "float_image": Box(0, 1, (36, 40, 1)),
    "grid": Box(0, 1, (5, 5, 7), bool),
    "cameras": Dict(
        front=Box(0, 255, (36, 40, 3), np.uint8), speed=Box(-1, 1, (2,)), map=Box(0, 1, (2, 5, 5))
    ),
    "text": gym.spaces.Text(4),
    "sequence": gym.spaces.Sequence(Discrete(2)),
}


class Spaced(gym.Env):
    """Random observations in episodes of five steps, with any two of SPACES. It insists on valid actions."""

    def __init__(self, observations="box", actions=None, continuous=False):
        self.observation_space = copy.deepcopy(SPACES[observations])
        self.action_space = copy.deepcopy(SPACES[actions or ("box" if continuous else "discrete")])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.count += 1
        return self.observation_space.sample(), float(np.sum(action)), self.count == 5, False, {}


def stacked_frames():
    """A Walk that passes for an Atari game: each observation is its latest four frames."""
    game = Walk()
    frames = Box(0, 255, (3, 8), np.uint8)
    env = gym.wrappers.TransformObservation(game, lambda obs: np.tile(obs.view(np.uint8), (3, 1)), frames)
    return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(env, 4), 9)


gym.register("TinyCounter-v0", Counter)
