"""Calls into a user's copy of a script, whose own common.py may be as old as format 1."""

import inspect
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

from plainrun.arrays import Env
from plainrun.files import read_checkpoint
from plainrun.flags import stored_args


def script_args(script: ModuleType, run: Path) -> Any:
    """The run's flags as the script's own Args."""
    if hasattr(script.common, "stored_args"):  # format 2, whose make_env reads a flag that is gone
        return script.common.stored_args(script.Args, script.common.read_checkpoint(run)["args"])
    stored, known = read_checkpoint(run, verify=False)["args"], {field.name for field in fields(script.Args)}
    return stored_args(script.Args, {name: stored[name] for name in stored.keys() & known})


def make_env(script: ModuleType, args: Any, copy_index: int, **overrides: Any) -> Env:
    """Before format 3, copies had no numbers."""
    if "copy_index" in inspect.signature(script.common.make_env).parameters:
        overrides["copy_index"] = copy_index
    env: Env = script.common.make_env(args, **overrides)
    return env


def can_sample(policy: Any) -> bool:
    """A Policy of format 1 cannot, whatever its network has."""
    return hasattr(policy, "sample") and hasattr(policy.network, "sample_action")
