"""Runs any script in this process, at a size that takes a fraction of a second."""

import csv
import dataclasses
import functools
import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common
from plainrun.flags import flag, plain

ROOT = Path(__file__).resolve().parents[1]
ALL_SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("*.py"))

# A new script is held to the contract as soon as it is in algos/. Name it below wherever it belongs.
TEAM_SCRIPTS = ["mappo", "qmix"]  # which have a contract of their own
SCRIPTS = [name for name in ALL_SCRIPTS if name not in TEAM_SCRIPTS]
DISCRETE_ONLY = {"acer", "dqn", "fqi", "pqn", "rainbow", "sac_discrete"}
BOX_ONLY = {
    *("crossq", "ddpg", "droq", "drq", "flashsac", "fql", "her", "iql"),
    *("rlpd", "sac", "sac_lstm", "td3", "tqc", "xqc"),
}
PIXEL_SCRIPTS = ["dqn", "ppo", "pqn", "rainbow", "rnd", "sac_discrete"]  # with Nature DQN's convolutions
CAMERA_SCRIPTS = sorted([*PIXEL_SCRIPTS, "drq", "mrq"])  # with any
MASKING_SCRIPTS = ["dqn", "fqi", "ppo", "ppo_lstm", "pqn", "rainbow", "rnd", "sac_discrete"]
ONLINE_SCRIPTS = [name for name in SCRIPTS if name not in ("bc", "fql", "iql")]  # with training episodes
NEED_DATA = {"bc", "fql", "gail", "iql", "rlpd"}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

# Each script takes those that it has.
TINY = {
    "total_steps": 96,
    "hidden": (8,),
    "critic_hidden": (8,),
    "memory_size": 8,
    "code_size": 8,
    "window_steps": 4,
    "num_envs": 2,
    "rollout_steps": 8,
    "chunk_steps": 4,
    "batch_size": 8,
    "epochs": 2,
    "buffer_size": 64,
    "learning_starts": 16,
    "train_every": 4,
    "gradient_steps": 1,
    "eval_every": 0,
    "eval_episodes": 0,
    "checkpoint_every": 0,
}


def script(name):
    return importlib.import_module(f"algos.{name}")


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()  # removed when this process ends


@functools.cache
def random_dataset(env_id, env_kwargs):
    """The path of 40 random transitions in the spaces of this environment."""
    with common.make_env(common.RunArgs(env=env_id, env_kwargs=json.loads(env_kwargs))) as env:
        space = gym.spaces.Tuple([env.observation_space, env.action_space], seed=0)
    observations, actions = zip(*(space.sample() for _ in range(40)), strict=True)
    if space[0].shape is None:
        observations = [gym.spaces.flatten(space[0], obs) for obs in observations]
    with tempfile.NamedTemporaryFile(suffix=".npz", dir=scratch().name, delete=False) as file:
        made_up = {"rewards": np.linspace(-1, 1, 40), "terminals": np.arange(40) % 8 == 7}
        np.savez(file, observations=observations, actions=actions, next_observations=observations, **made_up)
    return file.name


def fields(name):
    return {field.name: field for field in dataclasses.fields(script(name).Args)}


def switches(name):
    """Flags that turn each of the script's own options away from its default."""
    own = {key: field for key, field in fields(name).items() if key not in vars(common.RunArgs())}
    flags = {key: not field.default for key, field in own.items() if field.type is bool}
    others = {"num_envs": 3, "n_step": 3, "noise": "ou", "tau": 0.5, "target_every": 7, "renorm_after": 3}
    others |= {"gradient_steps": 2, "entropy_coef": 0.01, "value_clip": 0.1, "buffer_size": 40}
    others |= {"dropout": 0.5}
    for key in ("lr_find", "freeze_trunk", "balance"):  # these need other flags or environments
        flags.pop(key, None)
    return flags | {key: value for key, value in others.items() if key in own}


def tiny_flags(name, **overrides):
    args = script(name).Args
    flags = {key: value for key, value in TINY.items() if key in fields(name)}
    flags |= ({"target_every": 4} if name == "mrq" else {}) | overrides
    if name in NEED_DATA and "data" not in flags:
        env_kwargs = json.dumps(plain(flags.get("env_kwargs", {})))
        flags["data"] = random_dataset(flags.get("env", args.env), env_kwargs)
        if name == "bc":  # 16 steps an iteration, to the end
            flags |= {"epochs": 0, "epoch_batches": 2, "patience": 0} | overrides
    return flags


def tiny_env(name, env="Walk", **kwargs):
    """The flags for a class of tiny_envs, with the kind of action that this script handles."""
    module = "goal_envs" if name == "her" else "tiny_envs"
    return {"env": f"{module}:{env}", "env_kwargs": {"continuous": name in BOX_ONLY} | kwargs}


def train(name, folder, **overrides):
    """Train `name` into `folder` with the tiny settings, and return the folder."""
    module = script(name)
    return module.train(module.Args(**tiny_flags(name, run_dir=folder, **overrides)))


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def resume(name, folder, **changes):
    module = script(name)
    env = read_json(folder / "config.json")["args"]["env"]
    return module.train(module.Args(**{"resume": folder, "env": env} | changes))


def words(flags):
    """Flags as they are typed."""
    typed = []
    for key, value in flags.items():
        if isinstance(value, bool):
            typed.append(flag(key if value else f"no_{key}"))
        else:
            values = value if isinstance(value, tuple) else [value]
            typed += [flag(key), *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
    return typed


def command(name, *arguments):
    """Run a script's `main` in this process, and return its exit status."""
    with mock.patch.object(sys, "argv", [f"{name}.py", *map(str, arguments)]):
        try:
            script(name).main()
        except SystemExit as stop:
            return stop.code
    return 0


class Crash(Exception):
    """Stands in for whatever ends a run without warning."""


def crash():
    raise Crash


def at_step(step, action):
    """A patch that calls `action` once, as the first iteration at or past `step` starts."""
    iterations, pending = common.Run.iterations, [action]

    def interrupted(run, *args, **kwargs):
        for progress in iterations(run, *args, **kwargs):
            if run.step >= step and pending:
                pending.pop()()
            yield progress

    return mock.patch.object(common.Run, "iterations", interrupted)


def new_run(env, action_bins=0, **env_kwargs):
    """A Run with no folder, for the parts of common.py that need one."""
    args = common.RunArgs(env=env, env_kwargs=env_kwargs)
    kinds = ["Discrete", "MultiDiscrete", "MultiBinary", "Box", "unbounded Box"]
    run = common.Run(args, __file__, kinds, pixels=True, action_bins=action_bins)
    run.spaces.stacked = env == "tiny_envs:stacked_frames"  # which stands in for an Atari game
    return run


def checkpoint(folder, name="last.pt"):
    return torch.load(folder / name, weights_only=True)


def comparable(value):
    """A checkpoint's content in a form that == compares exactly."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.cpu().numpy().tobytes()
    return value


def untimed_rows(path):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows(path)]


def outcome(folder):
    """What the seed decides: the policy, all other training state and the episodes."""
    last = checkpoint(folder)
    saved = comparable({"step": last["step"], "policy": last["policy"], **last["state"]})
    return saved | {"episodes": untimed_rows(folder / "episodes.csv")}


def curves(folder):
    """Each tag's (step, value) points, as TensorBoard would show them."""
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(p.step, p.value) for p in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def steps_on_curves(folder):
    return {tag: [step for step, _ in curve] for tag, curve in curves(folder).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def result(folder):
    return read_json(folder / "result.json")


def read_json(path):
    return json.loads(path.read_text())


def walk(name, folder, **flags):
    return train(name, folder, **tiny_env(name) | flags)


def crash_at(step, name, folder, **flags):
    with at_step(step, crash), pytest.raises(Crash):
        walk(name, folder, **flags)


def typed_walk(name, folder, **flags):
    return words(tiny_flags(name, run_dir=folder, **tiny_env(name) | flags))


def refusal(capsys, name, *arguments):
    """The message of a command that must be refused."""
    capsys.readouterr()
    assert command(name, *arguments) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: ") and len(message.splitlines()) <= 2, message
    return message


def sampled(names, quick=("dqn", "ppo", "sac")):
    """Parametrises a test of what the run does for all scripts alike. The others run with -m slow."""
    marked = [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]
    return pytest.mark.parametrize("name", marked)
