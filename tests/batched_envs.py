"""Batched simulators that end their episodes in each of the ways that real ones do."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv


class Clocks(VectorEnv):
    """Shows (copy, episode, age) and pays 1. Copy i lasts i + 2 steps; odd ones then fall, even ones run out.

    `mask` is how it answers a reset_mask: with "all" rows, "only" those, by "ignoring" it, or it "raises".
    """

    single_observation_space = Box(-np.inf, np.inf, (3,))

    def __init__(self, num_envs, mode="NextStep", mask="all", final="final_obs", tensors=False, noise=0,
                 continuous=False):  # fmt: skip
        self.num_envs, self.mode, self.mask, self.final = num_envs, mode, mask, final
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        self.single_action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.wrap, self.noise, self.taken = torch.from_numpy if tensors else np.asarray, noise, 0
        self.state, self.shown = np.zeros((2, num_envs, 3), np.float32)  # `shown` is reused
        self.state[:, 0] = np.arange(num_envs)
        self.done = np.zeros(num_envs, bool)

    def begin(self, where):
        self.state[where, 1] += 1
        self.state[where, 2], self.done[where] = 0, False

    def show(self):
        self.shown[:] = self.state + self.noise * self.np_random.random(self.state.shape)
        return self.wrap(self.shown)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and self.mask == "raises":
            raise ValueError("no options")
        where = options["reset_mask"] if options and self.mask != "ignoring" else np.ones(self.num_envs, bool)
        if seed is not None:
            self.state[where, 1] = -1
        self.begin(where)
        rows = where if self.mask == "only" else slice(None)
        return self.show()[rows], {"age": self.state[rows, 2]}

    def step(self, action):
        assert type(action) is type(self.wrap(self.shown)) and len(action) == self.num_envs
        assert self.mode != "Disabled" or not self.done.any()
        reward, self.taken = 1.0 - self.done, self.taken + 1
        self.state[:, 2] += 1
        self.begin(self.done.copy())
        self.done = self.state[:, 2] == self.state[:, 0] + 2
        odd, info = self.state[:, 0] % 2 == 1, {"age": self.state[:, 2]}
        terminated, truncated = self.done & odd, self.done & ~odd
        if self.mode in ("SameStep", None):
            info |= {self.final: self.wrap(self.state.copy()), "final_info": {"age": self.state[:, 2].copy()}}
            self.begin(self.done.copy())
        return self.show(), self.wrap(reward), self.wrap(terminated), self.wrap(truncated), info

    def steps_taken(self):
        return self.taken


class Saved(Clocks):
    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state[:] = saved["state"]


class Alone(Clocks):
    """Only one may exist at a time."""

    exists = False

    def __init__(self, num_envs):
        if Alone.exists:
            raise RuntimeError("the simulation context exists already")
        super().__init__(num_envs)
        Alone.exists = True

    def close_extras(self):
        Alone.exists = False


def one_too_many(num_envs):
    return Clocks(num_envs + 1)


def fixed_size():
    return Clocks(2)
