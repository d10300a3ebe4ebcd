"""What the scripts share, in four sections: samplers, buffers, returns, and saving and loading.

Networks, losses and training loops are not here. They are in the scripts, which call this file.
"""

import argparse
import copy
import dataclasses
import errno
import hashlib
import importlib
import importlib.metadata
import inspect
import itertools
import json
import math
import os
import random
import shlex
import signal
import sys
import threading
import time
import weakref
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from tqdm import tqdm

Array = np.ndarray[Any, np.dtype[Any]]
Env = gym.Env[Any, Any]
T = TypeVar("T")
ArgsT = TypeVar("ArgsT", bound="RunArgs")

FORMAT = 1  # of checkpoints and run folders
LONGEST_EPISODE = 10_000  # where an episode is cut off if its environment has no time limit
LARGE_IMAGE = 36  # the shortest side that Nature DQN's convolutions accept
SEED_STREAMS = ("train", "select", "report", "evaluate")  # each purpose has its own episodes


class BadInput(Exception):
    """Something the user can put right. A command prints the message and exits with status 2."""


class RunFailed(RuntimeError):
    """Training cannot go on. A command prints the message and exits with status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadInput(message)


def say(message: str) -> None:
    tqdm.write(message, sys.stderr)


# Samplers ---------------------------------------------------------------------------------------------------


def make_env(args: "RunArgs", **overrides: Any) -> Env:
    """Build `args.env`: a Gymnasium id, or `module:name` for a class, a function or an id of that module."""
    module_name, _, name = args.env.rpartition(":")
    kwargs, limit, build = args.env_kwargs | overrides, args.max_episode_steps or None, None
    try:
        if module_name:
            require(not module_name.startswith("."), f"--env takes module:name, not a path like {args.env}")
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            build = getattr(importlib.import_module(module_name), name, None)
        elif name.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
        elif name.startswith("ALE/") or "NoFrameskip" in name:
            importlib.import_module("ale_py")
        env: Env
        if callable(build):
            env = build(**kwargs)
            require(isinstance(env, gym.Env), f"{args.env} did not return a gymnasium.Env")
        elif name.startswith("ALE/") or "NoFrameskip" in name or "ale_py" in str(gym.registry.get(name)):
            env = gym.make(name, **{"frameskip": 1} | kwargs, disable_env_checker=True)
            env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)
            limit = limit or 27_000  # the customary half hour of play
        else:
            kwargs = {"max_episode_steps": limit, "disable_env_checker": True} | kwargs
            return gym.make(name, **kwargs)
    except Exception as error:
        if isinstance(error, BadInput) or raised_by_users_code(error):
            raise
        cause = " ".join(str(error).split(" was raised from")[0].split())
        fix = "Check --env and --env-kwargs"
        if isinstance(error, ImportError | gym.error.DependencyNotInstalled):
            fix = 'Check --env, or install its extra: pip install ".[box2d]" (or mujoco, atari, minatar)'
        raise BadInput(f"cannot make {args.env}: {cause}\n{fix}.") from error
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def raised_by_users_code(error: BaseException | None) -> bool:
    """Whether the error passed through a module other than this one and the environment libraries."""
    libraries = {__name__.split(".")[0], "gymnasium", "importlib", "ale_py", "minatar"}
    while error:
        frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
        if any(info.frame.f_globals["__name__"].split(".")[0] not in libraries for info in frames):
            return True
        error = error.__cause__ or error.__context__
    return False


def is_atari(env: Env) -> bool:
    return isinstance(env, gym.wrappers.TimeLimit) and (
        isinstance(env.env, gym.wrappers.FrameStackObservation) and hasattr(env.unwrapped, "ale")
    )


def as_float(reward: Any) -> float:
    return float(reward if isinstance(reward, float) else np.asarray(reward).item())  # some give an array


def episode_seed(stream: str, *key: int) -> int:
    return int(np.random.SeedSequence([SEED_STREAMS.index(stream), *key]).generate_state(1)[0]) // 2


def describe_space(space: gym.Space[Any]) -> list[Any]:
    """A space as plain values, so that a checkpoint can hold it. Dict keys keep their order."""
    match space:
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


def rebuild_space(description: list[Any]) -> Any:
    match description:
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


class Spaces:
    """Translates between an environment and a network.

    A network sees a float32 vector or, with `pixels`, a channels-first image. It answers with indices from
    0, or with reals whose range [-1, 1] spans each bounded dimension of a Box.
    """

    def __init__(self, observations: list[Any], actions: list[Any], action_bins: int, pixels: bool) -> None:
        self.description = [observations, actions, action_bins, pixels]
        self.observation_space = space = rebuild_space(observations)
        shape = space.shape if isinstance(space, Box) else ()
        if len(shape) == 2 and space.dtype == np.uint8:  # one grey frame
            shape = (1, *shape)
        self.channels_last = len(shape) == 3 and (shape[0] == shape[1] or shape[1] != shape[2] < shape[0])
        shape = (shape[2], *shape[:2]) if self.channels_last else shape
        side = min(shape[1:]) if len(shape) == 3 else 0
        self.image, self.large_image = pixels and side >= 3, side >= LARGE_IMAGE
        self.obs_size: int = gym.spaces.flatdim(space)
        self.obs_shape: tuple[int, ...] = shape if self.image else (self.obs_size,)
        self.obs_dtype = space.dtype if self.image and space.dtype.itemsize == 1 else np.dtype(np.float32)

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

    def encode(self, obs: Any) -> Array:
        """One raw observation, as the network's input. Always a copy: environments reuse their arrays."""
        if not isinstance(self.observation_space, Box):
            obs = gym.spaces.flatten(self.observation_space, obs)
        x: Array = np.array(obs, self.obs_dtype)
        x = x.transpose(2, 0, 1) if self.image and self.channels_last else x
        return x if x.shape == self.obs_shape else x.reshape(self.obs_shape)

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


class Transition(NamedTuple, Generic[T]):
    """One step of every copy as arrays [copies, ...], or a rollout as tensors [steps, copies, ...]."""

    obs: T
    action: T  # as the network gave it, before any clipping
    reward: T
    next_obs: T  # at an episode's end, its last observation and not the next episode's first
    terminated: T  # a true terminal state, which is worth nothing
    ended: T  # terminated or out of time
    age: T  # steps from the episode's start to `obs`


class Episode:
    """An episode in progress. Its seed and actions rebuild it, so environments are never pickled."""

    def __init__(self, env: Env, run: "Run", index: int, number: int) -> None:
        self.env, self.spaces, self.number = env, run.spaces, number
        self.obs = run.spaces.encode(env.reset(seed=episode_seed("train", run.args.seed, index, number))[0])
        self.actions, self.total, self.length = bytearray(), 0.0, 0
        run.check_finite("observation", self.obs)

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        self.obs, reward = self.spaces.encode(obs), as_float(reward)
        self.total += reward
        self.length += 1
        return self.obs, reward, bool(terminated), bool(terminated or truncated)


class Envs:
    """Copies of an environment, stepped in turn and reset by hand, so that no false transition appears."""

    def __init__(self, run: "Run", count: int = 1) -> None:
        self.run, self.clip_rewards = run, is_atari(run.env)
        envs = [run.env] + [run.cleanup.enter_context(make_env(run.args)) for _ in range(count - 1)]
        self.episodes = [Episode(env, run, index, 0) for index, env in enumerate(envs)]
        self.observe(np.array([episode.obs for episode in self.episodes]))

    def observe(self, obs: Array) -> None:
        self.obs_array, self.obs = obs, torch.from_numpy(obs).to(self.run.device)
        self.age = np.array([episode.length for episode in self.episodes])

    def step(self, action: Tensor | Array) -> Transition[Array]:
        run, episodes = self.run, self.episodes
        action = action.numpy(force=True) if isinstance(action, Tensor) else action
        run.check_finite("action", action)
        decoded = run.spaces.decode(action)
        record, size = decoded.tobytes(), decoded.nbytes // len(episodes)
        for index, episode in enumerate(episodes):
            episode.actions += record[index * size : (index + 1) * size]
        results = map(Episode.step, episodes, run.spaces.split(decoded))
        observations, rewards, terminated, ended = zip(*results, strict=True)
        run.step += len(episodes)
        next_obs, reward = np.array(observations), np.array(rewards, np.float32)
        run.check_finite("observation", next_obs)
        run.check_finite("reward", sum(rewards))
        reward = np.sign(reward) if self.clip_rewards else reward
        flags = np.array(terminated), np.array(ended)
        step = Transition(self.obs_array, action, reward, next_obs, *flags, self.age)
        if any(ended):
            run.log_episodes(list(itertools.compress(episodes, ended)))
            for index in itertools.compress(range(len(episodes)), ended):
                episodes[index] = Episode(episodes[index].env, run, index, episodes[index].number + 1)
            next_obs = np.array([episode.obs for episode in episodes])
        self.observe(next_obs)
        return step

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {"number": e.number, "actions": np.array(e.actions), "obs": e.obs, "return": e.total}
            for e in self.episodes
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for index, saved in enumerate(state):
            if not (self.run.args.exact_resume and self.replay(index, saved)):
                say(f"Copy {index} starts a new episode, as its old one was not rebuilt exactly.")
                self.episodes[index] = Episode(self.episodes[index].env, self.run, index, saved["number"] + 1)
        self.observe(np.array([episode.obs for episode in self.episodes]))

    def replay(self, index: int, saved: dict[str, Any]) -> bool:
        """Repeat a saved episode's actions, and tell whether they led to the same place."""
        episode = self.episodes[index] = Episode(self.episodes[index].env, self.run, index, saved["number"])
        episode.actions, space = bytearray(saved["actions"].numpy()), self.run.spaces.action_space
        actions = np.frombuffer(episode.actions, space.dtype).reshape(-1, *space.shape).copy()
        ended = any(episode.step(action)[3] for action in self.run.spaces.split(actions))
        return not ended and episode.total == saved["return"] and np.array_equal(episode.obs, saved["obs"])


class Normalizer(nn.Module):
    """Standardises features by all that `update` has seen. As a module, it is saved with its network."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size * enabled))
        self.register_buffer("std", torch.ones(size * enabled))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10) if self.enabled else x

    def update(self, batch: Tensor) -> None:
        """Merge a batch's moments into the running ones (Chan, Golub and LeVeque, 1979)."""
        if self.enabled:
            batch = batch.reshape(-1, len(self.mean))
            self.count += len(batch)
            share, shift = len(batch) / int(self.count), batch.mean(0) - self.mean
            variance = (1 - share) * (self.std**2 + share * shift**2) + share * batch.var(0, correction=0)
            self.mean += share * shift
            self.std = variance.sqrt().clamp(min=1e-4)


class RewardNormalizer(nn.Module):
    """Divides rewards by the running spread of their discounted sum, so that values stay near unit size."""

    discounted_sum: Tensor

    def __init__(self, num_envs: int, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self.gamma, self.moments = gamma, Normalizer(1, enabled)
        self.register_buffer("discounted_sum", torch.zeros(num_envs))

    def forward(self, reward: Tensor, age: Tensor) -> Tensor:  # both [steps, copies], or [steps] of one copy
        if not self.moments.enabled:
            return reward
        carry = self.discounted_sum.numpy()
        sums = reward.numpy(force=True).reshape(-1, len(carry)).copy()
        for t, continues in enumerate(age.numpy(force=True) > 0):
            carry = sums[t] = sums[t] + self.gamma * carry * continues
        self.discounted_sum = torch.from_numpy(carry)
        self.moments.update(torch.from_numpy(sums))
        return self.scale(reward)

    def scale(self, reward: Tensor) -> Tensor:
        """For rewards that have been counted already."""
        return (reward / float(self.moments.std)).clamp(-10, 10) if self.moments.enabled else reward


class ScalePixels(nn.Module):
    """Turns an image into floats, dividing by 255 if that is its space's upper bound."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.brightest = 255.0 if spaces.observation_space.high.max() == 255 else 1.0

    def forward(self, image: Tensor) -> Tensor:
        return image / self.brightest


def minibatches(count: int, batch_size: int, epochs: int = 1) -> Iterator[Tensor]:
    """Indices that cover range(count) once an epoch, in a new order each time."""
    for _ in range(epochs):
        yield from torch.randperm(count).split(batch_size)


# Buffers ----------------------------------------------------------------------------------------------------


def stack(steps: Sequence[Transition[Array]], device: torch.device) -> Transition[Tensor]:
    """Consecutive steps as one rollout, each field of shape [steps, copies, ...]."""
    return Transition(*(torch.from_numpy(np.array(field)).to(device) for field in zip(*steps, strict=True)))


def require_memory(size: int) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf
    require(size < memory, f"replay needs {size / 1e9:,.1f} GB of {memory / 1e9:.1f}: lower --buffer-size")


class Batch(NamedTuple):
    """Replayed transitions. The target for (obs, action) is reward + discount * value(next_obs)."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # discounted and summed over up to n steps
    next_obs: Tensor
    discount: Tensor  # gamma to the number of those steps, or 0 at a terminal state
    indices: Array


class Replay:
    """A ring of the latest transitions, sampled uniformly, with n-step returns.

    Transition i is followed by i + num_envs, whose observation serves as its next one, so each is stored
    once; of stacked Atari frames, only the newest. An episode's last observation, whose slot goes to the next
    episode's first, moves to `finals`.
    """

    def __init__(self, run: "Run", capacity: int, num_envs: int, gamma: float, n_step: int = 1) -> None:
        spaces, self.device = run.spaces, run.device
        self.num_envs, self.gamma, self.n_step = num_envs, gamma, n_step
        self.depth = spaces.obs_shape[0] if is_atari(run.env) else 1  # frames in an observation
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        self.slots = self.capacity + self.depth * num_envs  # with the oldest frames and the newest next_obs
        layout = {
            "frame": (spaces.obs_dtype, spaces.obs_shape[self.depth > 1 :]),
            "action": (np.float32, (spaces.action_size,)) if spaces.continuous else (np.int64, ()),
            "reward": (np.float32, ()),
            "terminated": (np.bool_, ()),
            "age": (np.int64, ()),
        }
        require_memory(self.slots * sum(np.dtype(kind).itemsize for kind in layout.values()))
        self.arrays = {name: np.zeros(self.slots, kind) for name, kind in layout.items()}
        self.finals: dict[int, Array] = {}
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, step: Transition[Array]) -> None:
        frame, action, reward, terminated, age = self.arrays.values()
        start, next_start = self.added % self.slots, (self.added + self.num_envs) % self.slots
        here, ahead = slice(start, start + self.num_envs), slice(next_start, next_start + self.num_envs)
        for slot, steps in enumerate(step.age.tolist(), start):
            self.finals.pop(slot, None)
            if steps == 0:
                self.finals[slot] = frame[slot].copy()
        newest = np.s_[:, -1] if self.depth > 1 else ...
        frame[here], frame[ahead] = step.obs[newest], step.next_obs[newest]
        action[here], reward[here], terminated[here] = step.action, step.reward, step.terminated
        age[here], age[ahead] = step.age, step.age + 1
        self.added += self.num_envs

    def sample(self, batch_size: int) -> Batch:
        return self.gather(np.random.randint(self.added - len(self), self.added, batch_size))

    def gather(self, indices: Array) -> Batch:
        """The transitions with these indices, which count from the first one ever added."""
        _, action, reward, terminated, age = self.arrays.values()
        first, last = indices % self.slots, indices
        total, discount = reward[first], np.full(len(indices), self.gamma, np.float32)
        for _ in range(1, self.n_step):  # the window stops at an episode's end and at the write position
            grows = (last + self.num_envs < self.added) & (age[(last + self.num_envs) % self.slots] > 0)
            last = last + self.num_envs * grows
            total += grows * discount * reward[last % self.slots]
            discount[grows] *= self.gamma
        last, after = last % self.slots, (last + self.num_envs) % self.slots
        obs, next_obs = self.observations(first, age[first]), self.observations(after, age[last] + 1)
        for row in (age[after] == 0).nonzero()[0].tolist():
            next_obs[(row, -1) if self.depth > 1 else row] = self.finals[after[row]]
        fields = obs, action[first], total, next_obs, discount * ~terminated[last]
        return Batch._make([*(torch.from_numpy(field).to(self.device) for field in fields), indices])

    def observations(self, slots: Array, age: Array) -> Array:
        if self.depth > 1:  # an episode's first frame stands in for those before it
            steps_back = np.minimum(np.arange(self.depth)[::-1], age[:, None])
            slots = (slots[:, None] - self.num_envs * steps_back) % self.slots
        return self.arrays["frame"].take(slots, axis=0)

    def state_dict(self) -> dict[str, Any]:
        filled = {name: array[: self.added + self.num_envs] for name, array in self.arrays.items()}
        finals = {"final_slots": np.array([*self.finals]), "finals": np.array([*self.finals.values()])}
        return filled | finals | {"added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, array in self.arrays.items():
            array[: len(state[name])] = state[name].numpy()
        self.finals = dict(zip(state["final_slots"].tolist(), state["finals"].numpy().copy(), strict=True))
        self.added = state["added"]


class Priorities:
    """Proportional prioritised sampling from a Replay (Schaul et al., 2016).

    The sum tree has 32 children a node, so that a million entries are four NumPy steps from the root.
    """

    def __init__(self, replay: Replay, alpha: float) -> None:
        self.replay, self.alpha, self.highest, self.known = replay, alpha, 1.0, 0
        self.levels = [np.zeros((math.ceil(replay.capacity / 32), 32))]  # leaves first; a row is one family
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((math.ceil(len(self.levels[-1]) / 32), 32)))

    def sample(self, batch_size: int, beta: float) -> tuple[Batch, Tensor]:
        """A batch, and its importance weights scaled so that the largest is 1."""
        added, capacity = self.replay.added, self.replay.capacity
        if self.known < added:  # newcomers get the highest priority yet
            self.assign(np.arange(max(self.known, added - capacity), added), self.highest)
            self.known = added
        node = np.zeros(batch_size, np.int64)
        for level in reversed(self.levels):
            edges = level[node].cumsum(1)  # an empty child has no width, so no draw lands in it
            node = 32 * node + (edges > edges[:, -1:] * np.random.rand(batch_size, 1)).argmax(1)
        priority = self.levels[0].ravel()[node]
        weight = torch.from_numpy((priority.min() / priority) ** beta).to(self.replay.device, torch.float32)
        return self.replay.gather(added - 1 - (added - 1 - node) % capacity), weight

    def update(self, indices: Array, errors: Tensor) -> None:
        priority = (np.abs(errors.numpy(force=True), dtype=np.float64) + 1e-6) ** self.alpha
        if np.isfinite(priority).all():  # if not, the loss is not either, and Run.log stops the run
            self.highest = max(self.highest, float(priority.max()))
            self.assign(indices, priority)

    def assign(self, indices: Array, priority: Array | float) -> None:
        node = indices % self.replay.capacity
        for level in self.levels:  # sums are recomputed, not adjusted, so that rounding cannot build up
            level.ravel()[node] = priority
            node = node // 32
            priority = level[node].sum(1)

    def state_dict(self) -> dict[str, Any]:
        leaves = self.levels[0].ravel()[: min(self.known, self.replay.capacity)]
        return {"leaves": leaves, "highest": self.highest, "known": self.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.highest, self.known = state["highest"], state["known"]
        self.assign(np.arange(len(state["leaves"])), state["leaves"].numpy())


class Dataset(dict[str, Tensor]):
    """Recorded transitions under D4RL's names, from an .npz file or a local Minari dataset.

    Actions are as a network gives them, and observations are ready for `Spaces.expand`. In place of
    `timeouts` it has `ended`, which marks each episode's last row as far as the file tells.
    """

    def __init__(
        self, source: str | Path, spaces: Spaces, required: Sequence[str], optional: Sequence[str] = ()
    ):
        self.source, self.spaces, self.checksum = source, spaces, 0
        with self.open() as arrays:
            for name in required:
                require(name in arrays, f"{source} has no {name!r} array; it needs {', '.join(required)}")
            clues = ["terminals", "timeouts" if "timeouts" in arrays else "next_observations"]
            for name in dict.fromkeys([*required, *optional, *clues]):
                if name in arrays:
                    self[name] = torch.from_numpy(self.read(arrays, name))
        obs = self["observations"]
        ended = self.get("terminals", torch.zeros(len(obs), dtype=torch.bool)).clone()
        if "timeouts" in self:
            ended |= self.pop("timeouts")
        elif "next_observations" in self:
            ended[:-1] |= (self["next_observations"][:-1] != obs[1:]).any(1)
        self["ended"] = ended

    @contextmanager
    def open(self) -> Iterator[Any]:
        if not Path(self.source).is_file():
            yield read_minari(str(self.source), self.spaces)
            return
        with ExitStack() as files:
            try:
                archive = np.lib.npyio.NpzFile(
                    files.enter_context(open(self.source, "rb")), allow_pickle=False
                )
            except (OSError, zipfile.BadZipFile) as error:
                raise BadInput(f"{self.source} is not an .npz file, or is damaged: see np.savez") from error
            yield archive

    def read(self, arrays: Any, name: str) -> Array:
        where = f"{self.source}: {name!r}"
        try:
            array = np.asarray(arrays[name])
        except Exception as error:  # damage can raise almost anything
            raise BadInput(f"{where} holds pickled objects, or is damaged: save plain numbers") from error
        require(array.dtype.kind in "biuf", f"{where} holds {array.dtype} values: save plain numbers")
        require(array.ndim and len(array), f"{where} has no rows")
        rows = len(self.get("observations", array))
        require(len(array) == rows, f"{where} has {len(array):,} rows, but 'observations' has {rows:,}")
        space = self.spaces.action_space if name == "actions" else None
        space = self.spaces.observation_space if name.endswith("observations") else space
        shape = () if space is None else (self.spaces.obs_size,) if space.shape is None else space.shape
        sides, wanted = ([side for side in sides if side != 1] for sides in (array.shape[1:], shape))
        fits = sides in (wanted, [math.prod(shape)])
        require(fits, f"{where} has rows of shape {array.shape[1:]}, not {shape}: check --env")

        def check(valid: Array, fault: str) -> None:
            row = valid.all(1).argmin()
            require(valid[row].all(), f"{where} {fault} in row {row}: {array[row]}")

        array = array.reshape(rows, -1)
        if array.dtype.itemsize > 1 or space is None or name == "actions":  # bytes are converted by the batch
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
            check(np.isfinite(array), "is not finite")
        array = np.ascontiguousarray(array)
        self.checksum = zlib.crc32(array.data, self.checksum)
        if name in ("terminals", "timeouts"):
            check((array == 0) | (array == 1), "is neither 0 nor 1")
            return array[:, 0].astype(bool)
        if space is None:
            check((array >= 0) | (name != "weights"), "is negative")
            return array[:, 0]
        if isinstance(space, Discrete | MultiDiscrete):
            counts, start = (
                np.ravel(space.n if isinstance(space, Discrete) else space.nvec),
                np.ravel(space.start),
            )
            check(
                (array >= start) & (array < start + counts) & (array == array.round()), f"is not in {space}"
            )
            array = array.astype(np.int64 if name == "actions" else np.int32)
            array += counts.cumsum() - counts - start
            return array[:, 0] if name == "actions" else array
        if name == "actions":
            low, high, radius = self.spaces.low, self.spaces.high, self.spaces.radius
            if (array.min(0) < low - 1e-4).any() or (array.max(0) > high + 1e-4).any():
                say(f"warning: {where} leaves {space}, and is clipped to it.")
            array.clip(low, high, out=array)
            array -= self.spaces.center
            array /= np.where(radius > 0, radius, 1)
        return array

    def state_dict(self) -> dict[str, int]:
        return {"checksum": self.checksum}

    def load_state_dict(self, state: dict[str, int]) -> None:
        require(
            state == self.state_dict(), f"{self.source} has changed since this run began: start a new one"
        )


def read_minari(source: str, spaces: Spaces) -> dict[str, Array]:
    """A dataset on this machine, by its id or its folder. Nothing is downloaded."""
    missing = f"{source} is neither an .npz file nor a local Minari dataset"
    require(not source.endswith(".npz"), f"{source} does not exist: check --data")
    try:
        minari = importlib.import_module("minari")
        folder = Path(source, "data") if Path(source, "data").is_dir() else Path(source)
        dataset = minari.MinariDataset(folder) if folder.is_dir() else minari.load_dataset(source)
    except ImportError as error:
        raise BadInput(f'{missing}; those need an extra: pip install ".[minari]"') from error
    except (OSError, ValueError, KeyError) as error:
        raise BadInput(f"{missing}: check --data") from error
    nested = isinstance(dataset.observation_space, Dict | Tuple)
    same = not nested or dataset.observation_space == spaces.observation_space
    require(same, f"{source}: 'observations' are {dataset.observation_space}: check --env")
    arrays: dict[str, Array] = {}
    start = 0
    for episode in dataset.iterate_episodes():
        obs, steps = episode.observations, len(episode.rewards)
        if nested:
            batched = gym.vector.utils.batch_space(spaces.observation_space, steps + 1)
            obs = np.array([*map(spaces.encode, gym.vector.utils.iterate(batched, obs))])
        parts = {"observations": obs[:-1], "next_observations": obs[1:], "actions": episode.actions}
        parts |= {"rewards": episode.rewards, "terminals": episode.terminations}
        for name, part in (parts | {"timeouts": np.arange(steps) == steps - 1}).items():
            part = np.asarray(part)
            if name not in arrays:
                dtype = np.float32 if part.dtype.itemsize > 1 or name == "rewards" else part.dtype
                arrays[name] = np.empty((dataset.total_steps, *part.shape[1:]), dtype)
            arrays[name][start : start + steps] = part
        start += steps
    return arrays


def split_by_episode(ended: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Training and validation rows. Episodes are held out at even intervals, so one keeps its side as more
    are added. Where no second episode is known, twenty blocks of consecutive rows stand in for them.
    """
    episode = (
        ended.cumsum(0) - ended.long() if ended[:-1].any() else torch.arange(len(ended)) * 20 // len(ended)
    )
    held_out = (fraction * torch.arange(int(episode[-1]) + 2).double()).ceil().diff().bool()[episode]
    training, validation = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    return training if len(training) else validation, validation if len(validation) else training


# Returns ----------------------------------------------------------------------------------------------------


@torch.no_grad()
def gae(rollout: Transition[Tensor], value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), [steps, copies] like the values.

    A time limit and the rollout's end bootstrap from `next_value`; a terminal state does not. With lam = 1,
    advantage + value is the Monte Carlo return.
    """
    td_error = rollout.reward + gamma * next_value * ~rollout.terminated - value
    advantage, decay = td_error.numpy(force=True), (gamma * lam * ~rollout.ended).numpy(force=True)
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.from_numpy(advantage).to(value.device)


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


# Save/load: flags -------------------------------------------------------------------------------------------


class Rule(NamedTuple):
    """What a flag accepts, on the command line and from Python alike."""

    expected: str
    convert: Callable[[Any], Any]
    accepts: Callable[[Any], object]


def whole(number: Any) -> int:
    if float(number) % 1:
        raise ValueError(f"{number} is not a whole number")
    return int(float(number))


def plain(value: Any) -> Any:
    """A copy made of JSON's types. A NumPy scalar would make a checkpoint unloadable."""
    return json.loads(
        json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "dtype") else os.fspath(v))
    )


def text_parser(name: str, parse: Callable[[str], Any]) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec(
        1, name, lambda words: parse(words[0]), lambda _: True, lambda value: [json.dumps(value)]
    )


INT, JSON = text_parser("INT", whole), text_parser("JSON", json.loads)
Count = Annotated[int, INT, Rule("a whole number from 0", whole, lambda x: x >= 0)]
Size = Annotated[int, INT, Rule("a whole number from 1", whole, lambda x: x >= 1)]
Sizes = Annotated[
    tuple[int, ...], Rule("sizes from 1", lambda x: tuple(map(whole, x)), lambda x: min(x, default=1) >= 1)
]
Real = Annotated[float, Rule("a finite number", float, math.isfinite)]
NonNegative = Annotated[float, Rule("a finite number from 0", float, lambda x: 0 <= x < math.inf)]
Positive = Annotated[float, Rule("a number above 0", float, lambda x: x > 0)]
Fraction = Annotated[float, Rule("between 0 and 1", float, lambda x: 0 <= x <= 1)]
Json = Annotated[dict[str, Any], JSON, Rule("a JSON object", plain, lambda x: isinstance(x, dict))]
Location = Annotated[str | Path | None, tyro.conf.arg(metavar="PATH")]
OptimizerName = Literal["adam", "rmsprop", "sgd", "adadelta"]

# With a larger total_steps, these may change on resume: they have no effect on what is learned.
RESUME_MAY_CHANGE = {
    *("device", "threads", "exact_resume", "log_every"),
    *("eval_every", "eval_episodes", "checkpoint_every", "keep_every"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(kw_only=True)
class RunArgs:
    """The flags of every script. `Args(resume=folder)` takes each one not given from that run."""

    env: str = "CartPole-v1"  # a Gymnasium id, or module:name
    env_kwargs: Json = dataclasses.field(default_factory=dict)  # a JSON object for the environment
    max_episode_steps: Count = 0  # a time limit; 0 keeps the environment's own
    seed: Count = 1  # of the networks, the exploration and the episodes
    total_steps: Size = 100_000  # environment steps, summed over all copies
    device: str = "cpu"  # cpu, cuda or mps
    threads: Size = 1  # torch's CPU threads; more help only large networks
    run_dir: Location = None  # by default a new folder under runs/; the same command continues it
    resume: Location = None  # a run folder to continue with its saved flags
    exact_resume: bool = True  # rebuild unfinished episodes on resume by repeating their actions
    eval_every: Count = 100_000  # steps between evaluations; 0 leaves only the final one
    eval_episodes: Count = 8  # episodes in an evaluation; 0 for none at all
    checkpoint_every: Count = 10_000  # steps between writes of last.pt; 0 for the start and end only
    keep_every: Count = 0  # steps between kept snapshots of the policy, step-N.pt; 0 for none
    log_every: Size = 1_000  # steps between points on the loss curves

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = set(given)  # __init__ cannot tell a default from a value that equals it
        return self

    def __post_init__(self) -> None:
        given = vars(self).pop("_given")
        if self.resume is not None:
            saved = read_config(Path(self.resume))["args"]
            require_typed_env(saved["env"], self.env if "env" in given else None)
            vars(self).update({name: saved[name] for name in saved.keys() & vars(self).keys() - given})
        self.validate()

    def validate(self) -> None:
        for field in dataclasses.fields(self):
            value, details = getattr(self, field.name), get_args(field.type)
            if value is not None and type(None) in details:  # X | None
                details = get_args(details[0])
            if get_origin(field.type) is Literal:
                require(value in details, f"{flag(field.name)} must be one of {details}, not {value!r}")
            for rule in (detail for detail in details if isinstance(detail, Rule)):
                try:
                    converted = rule.convert(value)
                except (TypeError, ValueError):
                    converted = None
                valid = converted is not None and rule.accepts(converted)
                require(valid, f"{flag(field.name)} must be {rule.expected}, not {value!r}")
                setattr(self, field.name, converted)
        require(self.seed < 2**32, "--seed must be below 2^32")
        require(isinstance(self.env, str), f"--env must be an id or module:name, not {self.env!r}")
        self.device = str(self.device)


def require_typed_env(saved: str, typed: str | None) -> None:
    """A stored file must not choose code to run, and `module:name` would import a module."""
    message = f"this run's environment imports a module; if you trust it, add --env {shlex.quote(saved)}"
    require(":" not in saved or typed is not None, message)


def parse(args_type: type[ArgsT], description: str | None) -> ArgsT:
    """Read the command line. With --resume, that run's flags are the defaults."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    peek.add_argument("--resume", nargs="?")
    peek.add_argument("--env", nargs="?")
    known = vars(peek.parse_known_args()[0])
    return tyro.cli(
        args_type, default=args_type(**known if "resume" in known else {}), description=description
    )


@contextmanager
def clear_errors() -> Iterator[None]:
    """Turn the failures that are no fault of the code into a message and an exit status."""
    try:
        yield
    except (BadInput, RunFailed, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def make_optimizer(
    name: OptimizerName, parameters: Iterable[Any], kwargs: dict[str, Any], **defaults: Any
) -> torch.optim.Optimizer:
    """The named optimiser with the user's `kwargs`, over those of the script's `defaults` that it takes."""
    kinds = torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD, torch.optim.Adadelta
    kind: Any = dict(zip(get_args(OptimizerName), kinds, strict=True))[name]
    require("lr" not in kwargs, "give the learning rate as --lr, not in --optimizer-kwargs")
    defaults["fused" if name == "adam" else "foreach"] = True  # one call for all parameters, not one each
    defaults = {key: value for key, value in defaults.items() if key in inspect.signature(kind).parameters}
    try:
        kwargs = {key: tuple(map(float, v)) if isinstance(v, list) else v for key, v in kwargs.items()}
        optimizer: torch.optim.Optimizer = kind(parameters, **defaults | kwargs)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise BadInput(f"--optimizer-kwargs do not suit {name}: {error}") from error
    return optimizer


# Save/load: checkpoints and policies ------------------------------------------------------------------------


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever happens, `path` holds either its old content or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a full disk's OSError in a RuntimeError
        reason = error if isinstance(error, OSError) else error.__context__ or error
        raise RunFailed(f"cannot write {path}, which is unchanged: {reason}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, lambda file: file.write(json.dumps(content, indent=2).encode() + b"\n"))


def pack(value: Any) -> Any:
    """Anything in a script's state, as the tensors and plain values that `weights_only` loads."""
    value = value.state_dict() if hasattr(value, "state_dict") else value
    if isinstance(value, dict):
        return {pack(key): pack(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(pack, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.require(value, requirements=("C", "W")))  # no copy, and only this slice
    if isinstance(value, Tensor):
        return value.detach().clone()  # a slice would bring its whole storage
    value = value.item() if isinstance(value, np.generic) else value
    require(type(value) in (int, float, bool, str, type(None)), f"cannot checkpoint a {type(value).__name__}")
    return value


def restore(target: Any, saved: Any) -> Any:
    """Undo `pack` in place. Only buffers read straight from the file, which is mapped and not loaded."""
    if hasattr(target, "load_state_dict"):
        target.load_state_dict(saved if isinstance(target, Replay) else copy.deepcopy(saved))
    elif isinstance(target, Tensor) and target.shape == saved.shape:
        target.detach().copy_(saved)
    elif isinstance(target, np.ndarray) and target.shape == saved.shape:
        target[...] = saved.numpy()
    elif isinstance(target, dict):
        items = {key: restore(target.get(key), item) for key, item in saved.items()}
        target.clear()
        dict.update(target, items)
    elif isinstance(target, list | tuple):
        parts = list(map(restore, itertools.chain(target, itertools.repeat(None)), saved))
        if isinstance(target, tuple):
            return tuple(parts)
        target[:] = parts
    else:
        return saved.numpy().copy() if isinstance(target, np.ndarray) else copy.deepcopy(saved)
    return target


def require_format(content: Any, path: Path, keys: set[str]) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    require(isinstance(version, int), f"{path} was not written by plainrl")
    require(content["format"] <= FORMAT, f"{path} is in format {version}: upgrade plainrl to open it")
    whole = keys <= content.keys() and isinstance(content["args"], dict) and "env" in content["args"]
    require(whole, f"{path} is damaged, or was not written by plainrl")
    return dict(content)


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return require_format(json.loads(path.read_bytes()), path, {"algo", "args", "source_hash"})
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        raise BadInput(f"{folder} is not a run folder: its config.json is missing or damaged") from error


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a .pt file, or a run folder's last.pt, on the CPU and without running any code."""
    path = Path(path) / "last.pt" if Path(path).is_dir() else Path(path)
    require(path.is_file(), f"{path} does not exist: give a run folder, or a .pt file in one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch itself does not look at the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # damage can raise almost anything
        raise BadInput(f"{path} is damaged, or was not written by plainrl: use another checkpoint") from error
    return require_format(checkpoint, path, {"algo", "args", "step", "spaces", "policy"})


class Policy:
    """A network's `best_action`, as a function from one raw observation to one valid action."""

    def __init__(self, network: nn.Module, spaces: Spaces, device: torch.device | str = "cpu") -> None:
        self.network: Any = network.eval()
        self.spaces, self.device = spaces, device

    def __call__(self, obs: Any) -> Any:
        with torch.inference_mode():
            action = self.network.best_action(torch.from_numpy(self.spaces.encode(obs)[None]).to(self.device))
        return self.spaces.split(self.spaces.decode(action.numpy(force=True)))[0]

    def reset(self) -> None:
        """Call at the start of each episode, so that a recurrent policy forgets the last one."""
        if hasattr(self.network, "reset"):
            self.network.reset()


def load_policy(
    path: str | Path, args_type: type[ArgsT], build: Callable[[Spaces, ArgsT], nn.Module]
) -> Policy:
    saved = read_checkpoint(path)
    spaces = Spaces(*saved["spaces"])
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
            network = build(spaces, args_type(**saved["args"]))
        network.load_state_dict(saved["policy"])
    except (TypeError, RuntimeError) as error:
        raise BadInput(f"{path} does not fit this script: use the {saved['algo']}.py it came from") from error
    return Policy(network, spaces)


def play(env: Env, policy: Any, seed: int) -> Iterator[tuple[Any, Any, float, Any, bool, bool]]:
    """One episode as raw (obs, action, reward, next_obs, terminated, truncated), cut off if it never ends."""
    layer = env
    while isinstance(layer, gym.Wrapper) and not isinstance(layer, gym.wrappers.TimeLimit):
        layer = layer.env
    obs = env.reset(seed=seed)[0]
    policy.reset()
    for length in itertools.count(1):
        action = policy(obs)
        obs = obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)  # step may overwrite it
        next_obs, reward, terminated, truncated, _ = env.step(action)
        if length == LONGEST_EPISODE and not (terminated or isinstance(layer, gym.wrappers.TimeLimit)):
            say(f"An episode was cut off after {length:,} steps; --max-episode-steps sets another limit.")
            truncated = True
        yield obs, action, as_float(reward), next_obs, bool(terminated), bool(truncated)
        if terminated or truncated:
            return
        obs = next_obs


# Save/load: the run folder ----------------------------------------------------------------------------------


def source_hash(script: Path, common_file: Path = Path(__file__)) -> str:
    return hashlib.sha256(script.read_bytes() + common_file.read_bytes()).hexdigest()


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.asarray(keys), position, has_gauss, gauss))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)


class Curves:
    """A TensorBoard event file. SummaryWriter writes from a thread, which a full disk only crashes."""

    def __init__(self, file: IO[bytes], first_step: int) -> None:
        self.records, self.flush = RecordWriter(file), file.flush
        self.write(file_version="brain.Event:2")
        self.write(step=first_step, session_log={"status": "START"})  # hides older points from this step on

    def write(self, **event: Any) -> None:
        self.records.write(event_pb2.Event(wall_time=time.time(), **event).SerializeToString())

    def add(self, step: int, points: dict[str, Any]) -> None:
        values = [{"tag": tag, "simple_value": float(value)} for tag, value in points.items()]
        self.write(step=step, summary={"value": values})


class Run:
    """One training run: its seeds, environment, step count and folder.

    `actions` names the action spaces that the script handles, and `pixels` says that it has convolutions.
    Nothing is written until `iterations` starts, so bad input leaves no folder.
    """

    CSV_HEADERS = (
        ("episodes", "step,return,length,seconds"),
        ("eval", "step,return_mean,return_std,seconds"),
    )

    def __init__(self, args: RunArgs, script: str, actions: Sequence[str], pixels: bool = False) -> None:
        args.validate()
        self.args, self.script, self.algo = args, Path(script).resolve(), Path(script).stem
        try:
            self.device = torch.device(args.device)
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise BadInput(f"--device {args.device} is not available here: try --device cpu") from error
        torch.set_num_threads(args.threads)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(args.seed)

        with ExitStack() as unless_accepted:
            self.env = unless_accepted.enter_context(make_env(args))
            described = describe_space(self.env.observation_space), describe_space(self.env.action_space)
            self.spaces = Spaces(*described, getattr(args, "action_bins", 0), pixels)
            kind, name = self.spaces.action_kind, self.script.name
            fix = "add --action-bins 5, or " if kind == "Box" and hasattr(args, "action_bins") else ""
            fix += "use ppo.py" + {"Discrete": " or dqn.py", "Box": " or sac.py"}.get(kind, "")
            require(kind in actions, f"{name} does not handle the {kind} actions of {args.env}: {fix}")
            fix = "use ppo.py, dqn.py, rainbow.py or pqn.py"
            require(pixels or not self.spaces.large_image, f"{name} does not handle large images: {fix}")
            self.cleanup = unless_accepted.pop_all()
        weakref.finalize(self, self.cleanup.close)  # in case the script refuses something before it iterates

        self.eval_env: Env | None = None
        self.step = self.previous_step = 0
        self.stop_early = False  # a script may set this to make the current iteration its last
        self.train_seconds, self.iteration_start, self.best_return, self.signal = 0.0, 0.0, -math.inf, 0
        self.metrics: dict[str, Tensor | float] = {}
        self.recent_returns: deque[float] = deque(maxlen=20)

    def iterations(self, state: dict[str, Any], policy: nn.Module) -> Iterator[float]:
        """Yield the share of the run that is done, once an iteration; log, evaluate and save in between.

        `state` names all that is checkpointed: anything with a `state_dict`, and tensors, arrays, lists and
        dicts that are changed in place. `policy` is the network whose `best_action` is evaluated.
        """
        self.state, self.policy, args = state, policy, self.args
        for name, item in state.items():
            mutable = hasattr(item, "state_dict") or isinstance(item, Tensor | np.ndarray | list | dict)
            require(mutable, f"state[{name!r}] cannot be restored in place: keep it in a dict or a tensor")
        with self.cleanup:
            torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormal floats
            self.cleanup.callback(torch.set_flush_denormal, False)
            self.open_folder()
            self.catch_signals()
            bar = tqdm(total=args.total_steps, initial=self.step, unit="step", unit_scale=True, disable=None)
            self.cleanup.enter_context(bar)
            while not self.finished:
                self.previous_step, self.iteration_start = self.step, time.perf_counter()
                yield self.step / args.total_steps
                self.train_seconds = self.seconds()
                self.end_iteration(bar)
            bar.close()
            self.report()

    @property
    def finished(self) -> bool:
        return self.stop_early or self.step >= self.args.total_steps

    def seconds(self) -> float:
        return self.train_seconds + time.perf_counter() - self.iteration_start

    def due(self, every: int, after: int = 0, times: int = 1) -> range:
        """The events that this iteration owes, numbered over the run: `times` for each `every` steps that
        follow the first `after`. Unlike `step % every`, it skips none when the step count moves in strides.
        """
        if not every or self.step < after:
            return range(0)
        paid = (self.previous_step - after) // every if self.previous_step > after else 0
        return range(paid * times, (self.step - after) // every * times)

    def check_finite(self, name: str, value: Array | float) -> None:
        if isinstance(value, np.ndarray):  # on a small array, counting is quicker than all()
            finite = value.dtype.kind != "f" or np.count_nonzero(np.isfinite(value)) == value.size
        else:
            finite = math.isfinite(value)
        if not finite:
            raise RunFailed(f"non-finite {name} at step {self.step}; any last.pt is the last good checkpoint")

    def log(self, **metrics: Tensor | float) -> None:
        """Note the latest values for losses/NAME. A batch is charted as NAME_mean and NAME_std."""
        for name, value in metrics.items():
            self.metrics[name] = value = value.detach() if isinstance(value, Tensor) else value
            if name.endswith("loss"):
                self.check_finite(name, float(value))

    def log_episodes(self, episodes: list[Episode]) -> None:
        points: dict[str, list[float]] = {}
        for episode in episodes:
            self.csv["episodes"].write(f"{self.step},{episode.total},{episode.length},{self.seconds():.3f}\n")
            self.recent_returns.append(episode.total)
            numbers = {f"info/{key}": value for key, value in episode.info.items()}
            numbers |= {"charts/episodic_return": episode.total, "charts/episodic_length": episode.length}
            for tag, value in numbers.items():
                if isinstance(value, int | float | np.integer | np.floating | np.bool_):
                    points.setdefault(tag, []).append(float(value))
        self.curves.add(self.step, {tag: sum(values) / len(values) for tag, values in points.items()})

    def end_iteration(self, bar: "tqdm[Any]") -> None:
        args, last = self.args, self.finished
        if last or self.due(args.log_every):
            self.write_metrics(bar)
        if last or self.due(args.eval_every):
            self.select_best()
        if self.due(args.keep_every):
            self.save(f"step-{self.step}.pt")
        if last or self.signal or self.due(args.checkpoint_every):
            self.save_last()
            if self.signal and not last:
                bar.close()
                say(f"Saved at step {self.step:,}. To go on:\n  {self.command(self.script, '--resume')}")
                sys.exit(128 + self.signal)

    def write_metrics(self, bar: "tqdm[Any]") -> None:
        score = f"return {np.mean(self.recent_returns):.1f}" if self.recent_returns else "no episode yet"
        if not self.recent_returns and "validation_loss" in self.metrics:
            score = f"validation loss {self.metrics['validation_loss']:.3g}"
        points: dict[str, Tensor | float] = {"charts/SPS": (speed := self.step / self.train_seconds)}
        for name, value in self.metrics.items():
            if isinstance(value, Tensor) and value.ndim:
                points[f"losses/{name}_std"] = value.float().std(correction=0)
                name, value = f"{name}_mean", value.float().mean()
            points[f"losses/{name}"] = value
        self.metrics.clear()
        self.curves.add(self.step, points)
        self.flush_logs()
        total, shown = self.args.total_steps, bar.n or 0
        if bar.disable and 5 * self.step // total > 5 * shown // total:  # a pipe gets five lines
            print(f"step {self.step:,} of {total:,}, {score}, {speed:,.0f} steps/s", flush=True)
            bar.n = self.step
        bar.set_postfix_str(score, refresh=False)
        bar.update(min(self.step, total) - shown)

    def evaluate(self, stream: str) -> tuple[float, float]:
        """The mean and spread of the policy's return. Training cannot tell that this happened."""
        self.check_weights()
        before = random_state(self.device)
        self.eval_env = env = self.eval_env or self.cleanup.enter_context(make_env(self.args))
        policy = Policy(copy.deepcopy(self.policy), self.spaces, self.device)
        seeds = [episode_seed(stream, self.args.seed, number) for number in range(self.args.eval_episodes)]
        returns = np.array([sum(step[2] for step in play(env, policy, seed)) for seed in seeds])
        set_random_state(before, self.device)
        self.check_finite("evaluation return", returns)
        return float(returns.mean()), float(returns.std())

    def select_best(self) -> None:
        mean = -math.inf  # without evaluations, the latest policy counts as the best
        if self.args.eval_episodes:
            mean, std = self.evaluate("select")
            self.csv["eval"].write(f"{self.step},{mean},{std},{self.train_seconds:.3f}\n")
            self.curves.add(self.step, {"eval/return_mean": mean, "eval/return_std": std})
            self.flush_logs()
        if mean >= self.best_return:
            self.best_return = mean
            self.save("best.pt", eval_return=mean)

    def check_weights(self) -> None:
        for name, item in self.state.items():
            for weight in item.state_dict().values() if isinstance(item, nn.Module) else [item]:
                if isinstance(weight, Tensor):
                    self.check_finite(f"weight in {name}", weight.numpy(force=True))

    def save(self, name: str, **extra: Any) -> None:
        self.check_weights()
        checkpoint = {key: self.config[key] for key in ("format", "algo", "args", "source_hash")}
        checkpoint |= {"step": self.step, "spaces": self.spaces.description, "policy": pack(self.policy)}
        write_atomically(self.dir / name, lambda file: torch.save(checkpoint | pack(extra), file))

    def flush_logs(self) -> None:
        for file in self.csv.values():
            file.flush()
        self.curves.flush()

    def open_log(self, name: str, mode: str) -> IO[Any]:
        def close() -> None:
            with suppress(OSError):  # a full disk has been reported already, by a write
                file.close()

        file = (self.dir / name).open(mode)
        self.cleanup.callback(close)
        return file

    def save_last(self) -> None:
        self.flush_logs()
        sizes = {name: file.tell() for name, file in self.csv.items()}
        progress = {"train_seconds": self.train_seconds, "stop_early": self.stop_early, "csv_sizes": sizes}
        self.save("last.pt", state=self.state, random=random_state(self.device), **progress)

    def open_folder(self) -> None:
        """Start the folder or, if it holds this run already, pick up from its last.pt."""
        args = self.args
        self.claim_folder()
        flags = {k: v for k, v in dataclasses.asdict(args).items() if k not in ("run_dir", "resume")}
        packages = ("torch", "numpy", "gymnasium", "tyro", "tensorboard")
        versions = {"python": sys.version.split()[0]} | {p: importlib.metadata.version(p) for p in packages}
        self.config: dict[str, Any] = {"format": FORMAT, "algo": self.algo, "args": plain(flags)}
        self.config |= {"versions": versions, "source_hash": source_hash(self.script)}
        saved = self.load_last() if (self.dir / "config.json").exists() else None
        write_json(self.dir / "config.json", self.config)
        if not self.finished:
            (self.dir / "result.json").unlink(missing_ok=True)

        self.csv: dict[str, IO[str]] = {}
        for name, header in self.CSV_HEADERS:  # rows written after the checkpoint will be written again
            file = self.csv[name] = self.open_log(f"{name}.csv", "a")
            file.truncate(min(file.tell(), saved["csv_sizes"][name]) if saved else 0)
            if file.seek(0, os.SEEK_END) == 0:
                file.write(header + "\n")
        starts = len([*self.dir.glob("events.out.tfevents.*")])  # TensorBoard reads them in order of name
        self.curves = Curves(self.open_log(f"events.out.tfevents.{starts:06}", "ab"), self.step + 1)
        if not saved:
            (self.dir / "source").mkdir(exist_ok=True)
            for source in (self.script, Path(__file__)):
                (self.dir / "source" / source.name).write_bytes(source.read_bytes())
            self.save_last()

    def claim_folder(self) -> None:
        args = self.args
        chosen = {Path(folder).resolve() for folder in (args.resume, args.run_dir) if folder is not None}
        require(len(chosen) < 2, "--resume continues a run in its own folder: leave out --run-dir")
        env = "".join(char if char.isalnum() else "-" for char in args.env)
        new = f"runs/{self.algo}_{env}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.dir = Path(args.resume or args.run_dir or new)
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            names = set(os.listdir(self.dir)) - {".lock", "config.json.partial"}
            require(not names or "config.json" in names, f"{self.dir} holds other files: use a new --run-dir")
            if names:
                read_config(self.dir)
            self.cleanup.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        except filelock.Timeout:
            raise BadInput(f"{self.dir} is in use by another process: stop it, or use a new folder") from None
        except OSError as error:
            raise BadInput(f"cannot use {self.dir} ({error.strerror}): choose another --run-dir") from error

    def load_last(self) -> dict[str, Any] | None:
        old, new = read_config(self.dir), self.config
        require(old["algo"] == self.algo, f"{self.dir} is a run of {old['algo']}.py, not of {self.algo}.py")
        changed = {key for key, value in old["args"].items() if new["args"].get(key, value) != value}
        fix = "repeat its command, extend it with --resume, or use a new --run-dir"
        if self.args.resume is not None:
            longer = self.args.total_steps > old["args"]["total_steps"]
            changed -= RESUME_MAY_CHANGE | ({"total_steps"} if longer else set())
            fix = "--resume can raise --total-steps, and change device, evaluation and checkpoint flags"
        flags = ", ".join(f"{flag(key)} {old['args'][key]}" for key in sorted(changed))
        require(not changed, f"{self.dir} was run with {flags}:\n{fix}")
        episodes = self.dir / "episodes.csv"
        trained = (self.dir / "best.pt").exists() or (episodes.exists() and episodes.stat().st_size > 30)
        if not (trained or (self.dir / "last.pt").exists()):
            return None  # killed before its first save

        saved = read_checkpoint(self.dir)
        same_run = all(saved["args"].get(key) == new["args"][key] for key in ("env", "seed"))
        require("state" in saved and same_run, f"{self.dir}/last.pt is not this run's training state")
        require(saved["spaces"] == self.spaces.description, f"the spaces of {self.args.env} have changed")
        for name, item in self.state.items():
            try:
                if restore(item, saved["state"][name]) is not item:
                    raise ValueError("its shape has changed")
            except (KeyError, ValueError, RuntimeError) as error:
                if isinstance(item, Envs):  # the environment's own exception
                    raise
                raise BadInput(f"{name!r} does not fit: use the script in {self.dir}/source") from error
        set_random_state(saved["random"], self.device)
        vars(self).update({key: saved[key] for key in ("step", "train_seconds", "stop_early")})
        if (self.dir / "best.pt").exists():
            self.best_return = read_checkpoint(self.dir / "best.pt").get("eval_return", -math.inf)
        self.config = old | {"args": new["args"]}
        if new["source_hash"] != old["source_hash"] and not self.finished:
            say(f"The code has changed since this run began; the original is in {self.dir}/source.")
            self.config["resumed_source_hash"] = new["source_hash"]
        say(f"Resuming {self.dir} at step {self.step:,}.")
        return {"csv_sizes": saved["csv_sizes"]}

    def catch_signals(self) -> None:
        """Let Ctrl-C and SIGTERM wait for the iteration's end. A second Ctrl-C stops at once."""

        def note(number: int, frame: object) -> None:
            if self.signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.cleanup.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)

    def command(self, script: Path, *flags: str) -> str:
        """The shell command that runs a script, installed or not, on this run's folder."""
        installed = __package__ and Path(__file__).resolve().parent in script.parents
        path = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
        program = ["plainrl-" + script.stem.replace("_", "-")] if installed else ["python", str(path)]
        env = ["--env", self.args.env] if ":" in self.args.env else []
        return shlex.join([*program, *flags, str(self.dir), *env])

    def report(self) -> None:
        args, path = self.args, self.dir / "result.json"
        if not path.exists():
            mean, std = self.evaluate("report") if args.eval_episodes else (None, None)
            result = {"algo": self.algo, "env": args.env, "seed": args.seed, "steps": self.step}
            result |= {"train_seconds": self.train_seconds, "eval_return_mean": mean, "eval_return_std": std}
            write_json(path, result)
        result = json.loads(path.read_bytes())
        mean, std = result["eval_return_mean"], result["eval_return_std"]
        score = "" if mean is None else f" Final return {mean:.1f} +/- {std:.1f}."
        print(f"Trained for {self.step:,} steps in {self.train_seconds:.1f} s.{score}\nSaved in {self.dir}")
        print(f"Curves:   {shlex.join(['tensorboard', '--logdir', str(self.dir)])}")
        home = Path(__file__).resolve().parent
        if (evaluate := home / "benchmarks" / "evaluate.py").exists():
            copied = [] if self.script.parent == home / "algos" else ["--script", str(self.script)]
            print(f"Evaluate: {self.command(evaluate, *copied)}")
