"""Environments as users write them, with odd units, masks and mistakes: --env awkward_envs:NAME."""

import functools
import os
import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from tiny_envs import Walk, actions


class Gauge(gym.Env):
    """Five readings of `zero` plus or minus `unit`. An action on the reading's side earns `pay`."""

    def __init__(self, continuous=False, unit=1.0, zero=0.0, pay=1.0):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (1,), float), actions(continuous)
        self.unit, self.zero, self.pay = unit, zero, pay

    def observe(self):
        return np.array([self.zero + self.unit * self.side])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.side = 5, self.np_random.choice([-1, 1])
        return self.observe(), {}

    def step(self, action):
        lean = float(action[0]) if isinstance(self.action_space, Box) else 2 * action - 1
        reward = self.pay * (1 + lean * self.side) / 2
        self.left, self.side = self.left - 1, self.np_random.choice([-1, 1])
        return self.observe(), reward, self.left == 0, False, {}


def priced(continuous=False, pay=1.0):
    """A Walk, whose rewards are never 0, in a currency of `pay`."""
    return gym.wrappers.TransformReward(Walk(continuous), lambda reward: pay * reward)


class Lamp(Gauge):
    """A Gauge that shows its side as a picture, all `dim` or all `bright`."""

    def __init__(self, dtype="uint8", low=0, high=255, dim=60, bright=240, shape=(5, 5, 3)):
        super().__init__()
        self.observation_space = Box(float(low), float(high), tuple(shape), dtype)
        self.levels = {-1: dim, 1: bright}

    def observe(self):
        space = self.observation_space
        return np.full(space.shape, self.levels[self.side], space.dtype)


def film():
    return gym.wrappers.FrameStackObservation(Lamp(shape=(36, 40, 3)), 2)


class Harvest(Gauge):
    """Pays only on its 200th and last step: 5 for the action `best`, and 4 for the other."""

    def __init__(self, best=0):
        super().__init__()
        self.best = best

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 200
        return np.zeros(1), {}

    def step(self, action):
        self.left -= 1
        end = self.left == 0
        return np.array([float(self.left == 1)]), end * (4.0 + (action == self.best)), end, False, {}


class Latch(gym.Env):
    """It opens once the action changes, so a fixed action pays -1 for all 30 steps. A coin pays -3."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tried = []
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.tried.append(action)
        return np.ones(1, np.float32), -1.0, len(set(self.tried)) == 2, len(self.tried) == 30, {}


class Doors(gym.Env):
    """Four steps, with two of five doors open in each. It insists on an open one, and pays its number.

    `source` is how it gives its mask. From step `locked_at` on no door is open; `ending` is the flag that
    its last step sets.
    """

    def __init__(self, source="info", locked_at=99, ending="terminated", rows=0, marks=(0, 1)):
        self.source, self.locked_at, self.ending, self.marks = source, locked_at, ending, marks
        self.action_space = MultiDiscrete([5] * rows) if rows else Discrete(5)
        self.rows, self.observation_space = rows or 1, Box(0, 4, (1,))
        if source == "observation":
            self.observation_space = Dict(clock=self.observation_space, action_mask=MultiBinary(5))
        if source == "method":
            self.action_masks = lambda: self.open.ravel().tolist()

    def observe(self):
        self.open = np.zeros((self.rows, 5), bool)
        for row in self.open if self.clock < self.locked_at else ():
            row[self.np_random.choice(5, 2, replace=False)] = True
        obs, mask = np.float32([self.clock]), np.take(self.marks, self.open.ravel())
        if self.source == "observation":
            obs = {"clock": obs, "action_mask": mask}
        return obs, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.observe()

    def step(self, action):
        assert self.open[range(self.rows), action].all(), f"door {action} is shut"
        self.clock += 1
        obs, info = self.observe()
        flags = (self.clock == 4 and self.ending == name for name in ("terminated", "truncated"))
        return obs, float(np.sum(action)), *flags, info


class Namesake(Gauge):
    """Its `action_masks` is not the method that --action-mask calls."""

    def action_masks(self, player):
        return [1, 1]


class Lives(gym.Env):
    """Observations count the steps, which pay 1, 2, 4 and so on. A life is lost on the third of six."""

    observation_space, action_space = Box(0, 6, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {"lives": 2}

    def step(self, action):
        self.count += 1
        info = {"lives": 2 - self.count // 3}
        return np.float32([self.count]), 2.0 ** (self.count - 1), self.count == 6, False, info


class LivesAsEpisodes(Lives):
    """The same game, in which each life is an episode."""

    count = 0

    def reset(self, *, seed=None, options=None):
        return (np.float32([3]), {}) if self.count == 3 and seed is None else super().reset(seed=seed)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self.count % 3 == 0, False, {}


RESET_FAULTS = {
    "reset without info": lambda obs, info: obs,
    "reset without return": lambda obs, info: None,
    "reset with a number as info": lambda obs, info: (obs, 0.5),
}
STEP_FAULTS = {
    "four values": lambda obs, reward, terminated, truncated, info: (obs, reward, terminated, info),
    "a list as info": lambda *result: (*result[:4], []),
    "two rewards": lambda obs, reward, *rest: (obs, [reward, reward], *rest),
    "no reward": lambda obs, reward, *rest: (obs, None, *rest),
}


class Loose(Walk):
    """A Walk whose reset or step has one of the faults above."""

    def __init__(self, continuous=False, fault=""):
        super().__init__(continuous)
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        return RESET_FAULTS[self.fault](*result) if self.fault in RESET_FAULTS else result

    def step(self, action):
        result = super().step(action)
        return STEP_FAULTS[self.fault](*result) if self.fault in STEP_FAULTS else result


class Unseedable(Walk):
    def reset(self):
        return super().reset()


class Undeclared(gym.Env):
    """It has no spaces."""


@functools.cache
def cached(continuous=False):
    return Walk(continuous)


def cached_inside(continuous=False):
    return gym.Wrapper(cached(continuous))


PICTURE = Box(0, 255, (4, 6, 3), np.uint8)
MISREAD = {
    "fractions as bytes": (PICTURE, np.full((4, 6, 3), 0.6)),
    "too large for bytes": (PICTURE, np.full((4, 6, 3), 1000)),
    "transposed": (PICTURE, np.zeros((3, 4, 6), np.uint8)),
    "too long": (Box(0, 1, (2,)), np.zeros(3)),
    "below the categories": (Discrete(3), -1),
    "above the categories": (MultiDiscrete([2, 3]), np.array([2, 0])),
    "between categories": (Discrete(3), 0.5),
    "a part missing": (Dict(a=Discrete(2), b=Discrete(2)), {"a": 0}),
    "a part too long": (Dict(a=Box(0, 1, (1,)), b=Box(0, 1, (2,))), {"a": np.zeros(2), "b": np.zeros(1)}),
}
HARMLESS = {
    "float64": (Box(0, 1, (2,)), np.zeros(2)),
    "out of bounds": (Box(0, 1, (2,)), np.float32([1.5, -0.1])),
    "a list": (Box(0, 1, (2,)), [0, 1]),
    "a column": (Box(0, 1, (2,)), np.zeros((2, 1))),
    "whole floats as bytes": (PICTURE, np.full((4, 6, 3), 200.0)),
    "a spare part": (Dict(a=Discrete(2)), {"a": 0, "b": "text"}),
    "a camera in a Dict": (Dict(camera=Box(0, 1, (40, 40, 3))), {"camera": np.zeros((40, 40, 3))}),
}


class Shows(Gauge):
    """Declares one of the spaces above, and always shows the observation beside it."""

    def __init__(self, case):
        super().__init__()
        self.observation_space, self.obs = (MISREAD | HARMLESS)[case]

    def observe(self):
        return self.obs


class Meddler(Walk):
    """A Walk that also has one bad habit, which changes nothing that it returns."""

    def __init__(self, continuous=False, habit=""):
        super().__init__(continuous)
        self.habit = habit
        self.meddle("reseeds when built")

    def meddle(self, moment):
        if self.habit == moment:
            np.random.seed(0)
            sys.modules["torch"].manual_seed(0)  # not imported, so that workers need not

    def reset(self, *, seed=None, options=None):
        self.meddle("reseeds in reset")
        return super().reset(seed=seed)

    def step(self, action):
        result = super().step(action)
        if self.habit == "reseeds in step":
            np.random.seed(0)
        if self.habit == "overwrites the action":
            action[:] = 0
        return result


class Dice(Gauge):
    """A Gauge whose zero and readings carry noise from the global generator of `library`."""

    def __init__(self, library="numpy"):
        super().__init__()
        self.roll = {"numpy": np.random.random, "python": random.random}[library]
        self.zero = self.roll()

    def observe(self):
        return super().observe() + self.roll()


class Watched(Walk):
    """A Walk that notes, in a file for each process that steps it, whether that has imported torch."""

    def __init__(self, notes, dies=False):
        super().__init__()
        self.notes, self.dies = notes, dies

    def step(self, action):
        if self.steps == 0:
            Path(self.notes, str(os.getpid())).write_text(str("torch" in sys.modules))
        if self.dies and self.steps == 8:
            os._exit(1)
        return super().step(action)
