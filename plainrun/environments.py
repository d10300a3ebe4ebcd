"""Building the environment that --env names."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol, cast

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from plainrun.arrays import Env
from plainrun.errors import BadInput, raised_by_users_code, require
from plainrun.games import is_atari_id, make_atari
from plainrun.pools import EnvPool
from plainrun.simulators import Simulator, SingleCopy, is_batched
from plainrun.stored_values import Unstored, name_of
from plainrun.teams import as_team


class Wanted(Protocol):
    """The flags that say which environment to build. A script's Args has them."""

    @property
    def env(self) -> str | Callable[..., Any]: ...
    @property
    def env_kwargs(self) -> dict[str, Any]: ...
    @property
    def max_episode_steps(self) -> int: ...


class Blueprint(NamedTuple):
    """Those flags alone."""

    env: str | Callable[..., Any]
    env_kwargs: dict[str, Any]
    max_episode_steps: int


def make_env(args: Wanted, copy_index: int = 0, **overrides: Any) -> Env:
    """Build `args.env`: a class, a function, a Gymnasium id, or `module:name` for one of those."""
    source, limit = find_env(args.env), args.max_episode_steps or None
    if is_batched(source):
        single = SingleCopy(make_simulator(args, 1, copy_index, **overrides))
        return gym.wrappers.TimeLimit(single, longest) if (longest := single.simulator.longest) else single
    with building(args, source, copy_index, overrides) as kwargs:
        if callable(source):
            name = name_of(args.env)
            env = as_team(source(**kwargs), name)
            require(not isinstance(env, VectorEnv), f"{name} is batched, so it needs a parameter num_envs")
            require(isinstance(env, gym.Env), f"{name} did not return a gymnasium.Env")
            return gym.wrappers.TimeLimit(env, limit) if limit else env
        if is_atari_id(source):
            return make_atari(source, kwargs, limit)
        kwargs = {"max_episode_steps": limit, "disable_env_checker": True} | kwargs
        return cast(Env, as_team(gym.make(source, **kwargs), source))


def make_simulator(args: Wanted, count: int, copy_index: int, **overrides: Any) -> Simulator:
    """Build a batched simulator of `count` copies. One that can take the time limit is given it."""
    source: Any = find_env(args.env)
    limit = args.max_episode_steps or None
    require("num_envs" not in args.env_kwargs, "--num-envs sets num_envs: take it out of --env-kwargs")
    with building(args, source, copy_index, overrides) as kwargs:
        if limit and takes(source, "max_episode_steps"):
            kwargs, limit = kwargs | {"max_episode_steps": limit}, None
        return Simulator(source(num_envs=count, **kwargs), name_of(args.env), count, limit)


@contextmanager
def building(args: Wanted, source: Any, copy_index: int, overrides: dict[str, Any]) -> Iterator[Any]:
    """Gives the keyword arguments, and explains a failure that is not in the user's own code."""
    kwargs = args.env_kwargs | overrides
    for key, value in kwargs.items():
        require(not isinstance(value, Unstored), f"this run's {key!r} was not stored: give env_kwargs again")
    try:
        yield ({"copy_index": copy_index} if takes(source, "copy_index") else {}) | kwargs
    except Exception as error:
        if isinstance(error, BadInput) or raised_by_users_code(error):
            raise
        raise cannot_make(name_of(args.env), error) from error


def find_env(env: str | Callable[..., Any]) -> str | Callable[..., Any]:
    """Import whatever defines or registers an environment, and give its class, its function or its id."""
    if callable(env):
        return env
    module, _, name = env.rpartition(":")
    require(not re.search(r"^\.|[/\\]", module), f"--env takes module:name, not a path like {env}")
    if module == "envpool":
        return functools.partial(EnvPool, name)
    try:
        if module:
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            found = getattr(importlib.import_module(module), name, None)
            return found if callable(found) else name
        if name.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
        elif name.startswith("ALE/") or "NoFrameskip" in name:
            importlib.import_module("ale_py")
        elif name not in gym.registry:
            with suppress(ImportError):  # an id such as Pong-v4 does not show that it is Atari's
                importlib.import_module("ale_py")
        return name
    except Exception as error:
        if raised_by_users_code(error):
            raise
        raise cannot_make(env, error) from error


def takes(source: Any, parameter: str) -> bool:
    if isinstance(source, str) and source in gym.registry:
        entry_point = gym.registry[source].entry_point
        source = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    try:
        return parameter in inspect.signature(source).parameters
    except (TypeError, ValueError):  # an unknown id, or a compiled class
        return False


def cannot_make(env: str, error: Exception) -> BadInput:
    module, _, name = env.rpartition(":")
    fix = "Check --env and --env-kwargs"
    if module.endswith(".py"):
        fix = f"Drop the .py: --env {module.removesuffix('.py')}:{name}"
    elif isinstance(error, ImportError | gym.error.DependencyNotInstalled):
        others = "mujoco, atari, minatar, envpool, teams"
        fix = f'Check --env, or install its extra: pip install ".[box2d]" (or {others})'
    elif isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound) and not module:
        guess = re.split("[-/]", name)[0].lower()
        fix = f"Check the id or, if a package registers it, write package:id, as in --env {guess}:{name}"
    return BadInput(f"cannot make {env}: {' '.join(str(error).split())}\n{fix}.")
