"""Environments with the goal interface. --env goal_envs:NAME gives goals to any of tiny_envs."""

import gymnasium as gym
import numpy as np
import tiny_envs
from gymnasium.spaces import Box, Dict


class WithGoals(gym.ObservationWrapper):
    """What is achieved is the observation's first number, and what is desired is 0. Walk pays for that.

    The rest of any other reward is in `info`.
    """

    def __init__(self, env):
        super().__init__(env)
        goal = Box(-np.inf, np.inf, (1,))
        self.observation_space = Dict(
            observation=env.observation_space, achieved_goal=goal, desired_goal=goal
        )

    def observation(self, obs):
        achieved = np.float32(gym.spaces.flatten(self.env.observation_space, obs)[:1])
        return {"observation": obs, "achieved_goal": achieved, "desired_goal": np.zeros(1, np.float32)}

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        rest = reward + abs(float(obs["achieved_goal"][0]))
        return obs, reward, terminated, truncated, info | {"rest": np.array([rest])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        rest = np.array([row["rest"][0] for row in np.ravel(info)])
        return rest - np.abs(achieved_goal - desired_goal)[..., 0]


class Labelled(gym.Env):
    """What is achieved names the episode and the step. Episodes of odd length succeed, and terminate."""

    def __init__(self, longest=9):
        label = Box(-np.inf, np.inf, (2,))
        self.observation_space = Dict(observation=label, achieved_goal=label, desired_goal=label)
        self.action_space, self.longest = Box(-1, 1, (1,)), longest

    def observe(self):
        label = np.float32([self.episode, self.count])
        return {"observation": np.float32([self.length, 0]), "achieved_goal": label, "desired_goal": -label}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.count = self.np_random.integers(1, 10**4), 0
        self.length = self.np_random.integers(1, self.longest + 1)
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        end, odd = self.count == self.length, self.length % 2 == 1
        return self.observe(), -1.0, end and odd, end and not odd, {"is_success": end and odd}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class Target(gym.Env):
    """Move along a line, whose origin is at `zero`, to within 0.2 of a goal. That pays `pay`.

    Moving right costs a quarter of it, which `info` tells. The episode `ends` there, or after eight steps.
    """

    def __init__(self, pay=1.0, zero=0.0, ends=True):
        line = Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = Dict(achieved_goal=line, desired_goal=line)
        self.action_space, self.pay, self.zero, self.ends = Box(-1, 1, (1,)), pay, zero, ends

    def observe(self):
        return {"achieved_goal": self.position.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.goal), self.count = self.zero + self.np_random.uniform(-1, 1, (2, 1)), 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.count = self.position + 0.5 * action, self.count + 1
        hit = bool(self.reached(self.position, self.goal))
        info = {"cost": 0.25 if action[0] > 0 else 0, "success": hit}
        return self.observe(), self.pay * (hit - info["cost"]), hit and self.ends, self.count == 8, info

    def reached(self, achieved_goal, desired_goal):
        return np.abs(achieved_goal - desired_goal)[..., 0] < 0.2

    def compute_reward(self, achieved_goal, desired_goal, info):
        cost = np.array([row.get("cost", 0) for row in np.ravel(info)])
        return self.pay * (self.reached(achieved_goal, desired_goal) - cost)


def __getattr__(name):
    getattr(tiny_envs, name)  # an unknown name is an AttributeError here too
    return lambda **kwargs: WithGoals(getattr(tiny_envs, name)(**kwargs))
