"""Runs, environments and helpers for the tests of the tools that play a policy."""

import functools
import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from PIL import Image, ImageSequence
from support import scratch, train
from tiny_envs import Counter

from benchmarks import evaluate

COUNTER = ["--env", "tiny_envs:Counter"]


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    """Where it is imported, each test runs in a folder of its own, with no display."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)


def command(*words, tool=evaluate):
    """Run a tool's `main` in this process, and give its status, stdout and stderr."""
    status, out, error = 0, io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tool", *map(str, words)]),
        redirect_stdout(out),
        redirect_stderr(error),
    ):
        try:
            tool.main()
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), error.getvalue()


@functools.cache
def cartpole():
    return train("ppo", Path(scratch().name, "cartpole"), env="CartPole-v1")


@functools.cache
def counter():
    return train("ppo", Path(scratch().name, "counter"), env="tiny_envs:Counter")


def frames(path):
    with Image.open(path) as clip:
        return [(np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(clip)]


class Dot(Counter):
    """Draws the count as a white cell in a row of four, in floats as MinAtar does."""

    def __init__(self, render_mode=None, fps=20):
        super().__init__()
        self.metadata = {"render_modes": ["rgb_array", "human"], "render_fps": fps}
        self.render_mode = render_mode

    def step(self, action):
        if self.render_mode == "human":
            print("drawn")
        return super().step(action)

    def render(self):
        return np.eye(4)[None, self.count, :, None].repeat(3, axis=2)


class Echo(gym.Env):
    """Its reward is the action it was sent. It counts its steps in one image, which it overwrites."""

    def __init__(self, nested=False):
        self.image, self.nested = np.zeros((4, 4, 3), np.uint8), nested
        self.observation_space, self.action_space = Box(0, 255, (4, 4, 3), np.uint8), Discrete(4, start=5)
        if nested:
            self.observation_space = Dict(turn=Discrete(2), bits=MultiBinary(2))

    def observe(self):
        return {"turn": int(self.image.max()) % 2, "bits": np.int8([0, 1])} if self.nested else self.image

    def reset(self, *, seed=None, options=None):
        self.image[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.image += 1
        return self.observe(), action, False, self.image.max() == 100, {}


class Broken(Counter):
    def step(self, action):
        raise RuntimeError("a bug in the environment")


class Scribbler(Counter):
    """Its reward is the action it was sent, which it then overwrites."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        reward, action[0] = action[0], 99
        return obs, reward, *rest


class Days(gym.Env):
    """One step, which pays the number of its day. Days follow each other, and only `rewinds` go back."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, first=0, pay=1, rewinds=False):
        self.day = self.first = first
        self.pay, self.rewinds = pay, rewinds

    def reset(self, *, seed=None, options=None):
        self.day = (self.first if self.rewinds and seed is not None else self.day) + 1
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.pay * self.day, True, False, {}
