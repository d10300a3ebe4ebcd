"""Building the environment that --env names."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from contextlib import suppress
from typing import Any

import gymnasium as gym
import torch

from plainrun.arrays import Env
from plainrun.errors import BadInput, raised_by_users_code, require
from plainrun.flags import RunArgs
from plainrun.games import is_atari_id, make_atari
from plainrun.masks import ActionMask
from plainrun.randomness import episode_seed, preserved_random_state, seed_globally


def make_env(args: "RunArgs", **overrides: Any) -> Env:
    """Build `args.env`: a Gymnasium id, or `module:name` for a class, a function or an id of that module."""
    module, _, name = args.env.rpartition(":")
    kwargs, limit = args.env_kwargs | overrides, args.max_episode_steps or None
    require(not re.search(r"^\.|[/\\]", module), f"--env takes module:name, not a path like {args.env}")
    try:
        build = getattr(import_env_module(module, name), name, None)
        if callable(build):
            env = build(**kwargs)
            require(isinstance(env, gym.Env), f"{args.env} did not return a gymnasium.Env")
            return gym.wrappers.TimeLimit(env, limit) if limit else env
        if is_atari_id(args.env):
            game = make_atari(name, kwargs, press_fire=args.conventions > 1)
            return gym.wrappers.TimeLimit(game, limit or 27_000)  # the customary half hour of play
        kwargs = {"max_episode_steps": limit, "disable_env_checker": True} | kwargs
        return gym.make(name, **kwargs)
    except Exception as error:
        if isinstance(error, BadInput) or raised_by_users_code(error):
            raise
        cause = " ".join(str(error).split(" was raised from")[0].split())
        fix = "Check --env and --env-kwargs"
        if module.endswith(".py"):
            fix = f"Drop the .py: --env {module.removesuffix('.py')}:{name}"
        elif isinstance(error, ImportError | gym.error.DependencyNotInstalled):
            fix = 'Check --env, or install its extra: pip install ".[box2d]" (or mujoco, atari, minatar)'
        elif isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound) and not module:
            guess = re.split("[-/]", name)[0].lower()
            fix = f"Check the id or, if a package registers it, write package:id, as in --env {guess}:{name}"
        raise BadInput(f"cannot make {args.env}: {cause}\n{fix}.") from error


def import_env_module(module: str, name: str) -> object:
    """Import whatever defines or registers an environment. Gives the module, if one was named."""
    if module:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return importlib.import_module(module)
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        importlib.import_module("ale_py")
    elif name not in gym.registry:
        with suppress(ImportError):  # an id such as Pong-v4 does not show that it is Atari's
            importlib.import_module("ale_py")
    return None


def build_env(args: "RunArgs", masked: bool, index: int) -> Env:
    """One copy. Its constructor may draw from the global generators, or reseed them, without touching us."""
    if args.conventions == 1:
        env = make_env(args)
    else:
        with preserved_random_state(torch.device("cpu")):
            seed_globally(episode_seed("train", args.seed, index))
            env = make_env(args)
    declared = hasattr(env, "observation_space") and hasattr(env, "action_space")
    require(declared, f"{args.env} must set self.observation_space and self.action_space")
    return ActionMask(env) if masked else env
