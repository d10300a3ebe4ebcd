"""Runs any script in this process, at a size that takes a fraction of a second."""

import csv
import dataclasses
import importlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("*.py"))

# Each script takes those that it has.
TINY = {
    "total_steps": 96,
    "hidden": (8,),
    "critic_hidden": (8,),
    "memory_size": 8,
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


def tiny_flags(name, **overrides):
    fields = {field.name for field in dataclasses.fields(script(name).Args)}
    return {key: value for key, value in TINY.items() if key in fields} | overrides


def train(name, folder, **overrides):
    """Train `name` into `folder` with the tiny settings, and return the folder."""
    module = script(name)
    return module.train(module.Args(**tiny_flags(name, run_dir=folder, **overrides)))


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))
