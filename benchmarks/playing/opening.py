"""Open a run's saved policy, with an environment to play it in."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import tyro

from plainrun.arrays import Env
from plainrun.errors import BadInput, require, say
from plainrun.files import read_checkpoint
from plainrun.flag_types import Count, Json, Size
from plainrun.flags import RunArgs, require_typed_env, stored_args
from plainrun.gym_spaces import describe_space, rebuild_space
from plainrun.isolation import episode_seed
from plainrun.policies import Policy
from plainrun.source import source_hash
from plainrun.spaces import Spaces

from . import scripts

Loader = Callable[[Path], Policy]


@dataclass(kw_only=True)
class PlayArgs:
    """The flags of every tool that plays a saved policy."""

    run: tyro.conf.Positional[Path]  # a run folder, meaning its last.pt, or any .pt file in it
    episodes: Size = 10  # how many to play
    seed: Count = 1  # of the episodes, which differ from those of training whatever its seed
    script: Path | None = None  # your copy of the script, if that trained the run
    env: str | None = None  # in place of the run's; a module:name must always be typed again
    env_kwargs: Json | None = None  # a JSON object in place of the run's
    max_episode_steps: Count | None = None  # in place of the run's limit; 0 for the environment's own

    def seeds(self) -> list[int]:
        require(self.episodes >= 1, f"--episodes must be a whole number from 1, not {self.episodes}")
        require(self.seed >= 0, f"--seed must be a whole number from 0, not {self.seed}")
        return [episode_seed("evaluate", self.seed, number) for number in range(self.episodes)]


def own_script(algo: object) -> Path:
    """A checkpoint must not choose code to run, so its name only picks among our scripts."""
    matches = [path for path in scripts.HOME.glob("algos/*.py") if path.stem == algo]
    require(matches, f"{algo!r} is not a plainrl script: give the one that trained it, --script FILE")
    return matches[0]


@contextmanager
def open_run(args: PlayArgs, render_mode: str | None = None) -> Iterator[tuple[Policy, Env]]:
    """The saved policy, and an environment like the one it was trained in, except as the flags say."""
    with open_loader(args, render_mode) as (policy, env, _):
        yield policy, env


@contextmanager
def open_loader(args: PlayArgs, render_mode: str | None = None) -> Iterator[tuple[Policy, Env, Loader]]:
    """As `open_run`, with the function that loads the run's other checkpoints."""
    saved = read_details(args.run)
    require_typed_env(saved["args"]["env"], args.env)
    path = args.script or own_script(saved["algo"])
    with scripts.load(path, needs=("Args", "load_policy")) as script:
        if source_hash(path) != saved["source_hash"]:
            say(
                f"{path} or its common.py differs from the code that trained this run.\n"
                "The original is in the run's source folder; if you trust it, give it as --script."
            )
        policy = script.load_policy(args.run)
        typed = {name: getattr(args, name) for name in ("env", "env_kwargs", "max_episode_steps")}
        flags = saved["args"] | {name: value for name, value in typed.items() if value is not None}
        known = {field.name for field in fields(script.Args)}  # an older copy lacks the flags added since
        run_args = stored_args(script.Args, {name: flags[name] for name in flags.keys() & known})
        with make_env(script.common, run_args, render_mode) as plain_env:
            env = script.common.ActionMask(plain_env) if is_masked(policy.spaces) else plain_env
            require_fit(policy.spaces, env)
            yield policy, env, script.load_policy


def is_masked(spaces: Spaces) -> bool:
    return getattr(spaces, "masked", False)  # a user's older copy of common.py has no masks


def read_details(path: Path) -> dict[str, Any]:
    """A checkpoint without its tensors. They keep the file mapped, and Windows cannot replace it then."""
    saved = read_checkpoint(path)
    return {key: saved.get(key) for key in ("algo", "args", "step", "source_hash")}


def make_env(its_common: ModuleType, run_args: RunArgs, render_mode: str | None) -> Env:
    cannot_render = (
        f"{run_args.env} cannot be shown: it must take render_mode={render_mode!r}, "
        'and list that in metadata["render_modes"]'
    )
    try:
        env: Env = its_common.make_env(run_args, **{"render_mode": render_mode} if render_mode else {})
    except its_common.BadInput as error:
        require(not (render_mode and "render_mode" in str(error)), cannot_render)
        raise
    if render_mode not in (None, *env.metadata.get("render_modes", ())):
        env.close()
        raise BadInput(cannot_render)
    return env


def kept_snapshots(run: Path) -> dict[int, Path]:
    """The run's kept policies and its last one, by their steps, in order."""
    require(run.is_dir(), f"--snapshots needs a run folder, not {run}")
    matches = [re.fullmatch(r"step-([0-9]+)\.pt", path.name) for path in run.iterdir()]
    kept = {int(match[1]): run / match[0] for match in matches if match}
    require(kept, f"{run} has no snapshots: train with --keep-every STEPS")
    return dict(sorted(({read_details(run)["step"]: run} | kept).items()))


def require_fit(trained: Spaces, env: Env) -> None:
    for name in ("observation", "action"):
        old, new = (getattr(owner, f"{name}_space") for owner in (trained, env))
        if name == "observation" and all(isinstance(space, gym.spaces.Box) for space in (old, new)):
            fits = old.shape == new.shape  # a variant of the task may well have other bounds
        else:
            fits = old == rebuild_space(describe_space(new))
        old, new = (" ".join(str(space).split()) for space in (old, new))
        require(fits, f"the policy's {name}s are {old}, not {new}: check --env and --env-kwargs")
