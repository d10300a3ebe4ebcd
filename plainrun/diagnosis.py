"""Checks of an environment before a run starts, and advice."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from plainrun.arrays import Env, as_float
from plainrun.copies import Isolated
from plainrun.errors import BadInput, raised_by_users_code, require, say
from plainrun.flags import RunArgs
from plainrun.machine import require_memory
from plainrun.masks import ActionMask, offered_mask
from plainrun.source import PROJECT
from plainrun.spaces import LARGE_IMAGE, Spaces, describe_space


def try_env(env: Env, spaces: Spaces) -> tuple[float, bool]:
    """Check one reset and step. Gives the largest size of a number seen, and whether a mask is on offer."""
    interface = (
        "Gymnasium's reset(self, *, seed=None, options=None) returns (obs, info), and its step returns "
        "(obs, reward, terminated, truncated, info), with one number as reward and a dict as info"
    )
    env = Isolated(env)
    try:
        obs, info = env.reset(seed=0)
        require(isinstance(info, Mapping) or info in (None, [], ()), f"reset gave no info: {interface}")
        first, mask = spaces.encode(obs), offered_mask(env, obs, info)
        action = np.zeros(len(spaces.choices), int) if spaces.choices else np.zeros((1, spaces.action_size))
        if spaces.masked:
            action = np.array([part.argmax() for part in np.split(mask, np.cumsum(spaces.choices)[:-1])])
        obs, reward, terminated, truncated, info = env.step(spaces.split(spaces.decode(action))[0])
        require(isinstance(info, Mapping), f"step gave {info!r} as info: {interface}")
        as_float(reward), bool(terminated), bool(truncated)  # each raises unless it is a single number
        return float(np.abs([first, spaces.encode(obs)], dtype=np.float32).max()), mask is not None
    except (TypeError, ValueError) as error:
        if raised_by_users_code(error):
            raise
        raise BadInput(f"the environment's first reset or step failed: {error}\n{interface}.") from error


def require_handled(script: Path, args: "RunArgs", spaces: Spaces, actions: Sequence[str]) -> None:
    """Refuse spaces that a script does not take, naming the scripts beside this file that take both."""
    kind, sees = spaces.action_kind, spaces.image or not spaces.large_image
    if kind in actions and sees:
        return
    others = []
    for path in sorted(PROJECT.glob("algos/*.py")):
        text = path.read_text(encoding="utf-8")
        general = "common.Envs(" in text and "desired_goal" not in text  # needs neither a dataset nor goals
        takes_actions = re.search(rf'actions ?= ?\[.*"{kind}"', text)
        if general and takes_actions and ("pixels=True" in text or not spaces.large_image):
            others.append(path.name)
    fix = "add --action-bins 5, or " if sees and kind == "Box" and hasattr(args, "action_bins") else ""
    what = f"the {kind} actions of {args.env}" if sees else "large images"
    raise BadInput(f"{script.name} does not handle {what}: {fix}use {', '.join(others) or 'another script'}")


def accept_env(env: Env, script: Path, args: "RunArgs", actions: Sequence[str], pixels: bool) -> Spaces:
    described = describe_space(env.observation_space), describe_space(env.action_space)
    masked, merge_frames = isinstance(env, ActionMask), args.conventions > 1
    spaces = Spaces(*described, getattr(args, "action_bins", 0), pixels, masked, merge_frames)
    require_handled(script, args, spaces, actions)
    steps = getattr(args, "num_envs", 1) * getattr(args, "rollout_steps", 1)
    step_size = 4 * spaces.obs_size * spaces.obs_dtype.itemsize + 100  # two observations, listed and stacked
    require_memory(steps * step_size, "a rollout", "--num-envs or --rollout-steps")
    return spaces


def introduce(args: "RunArgs", spaces: Spaces, mask_offered: bool) -> None:
    """A run's first line, and what is likely to keep it from learning."""
    sees = f"an image of shape {spaces.obs_shape}" if spaces.image else f"a vector of size {spaces.obs_size}"
    picks = f"picks among {' x '.join(map(str, spaces.choices))}{' masked' if spaces.masked else ''} actions"
    does = f"gives a real action of size {spaces.action_size}" if spaces.continuous else picks
    say(f"On {args.env}, the network sees {sees} and {does}.", sys.stdout)
    if not spaces.image and spaces.obs_size >= LARGE_IMAGE**2 and "Box" in str(spaces.observation_space):
        say("warning: the observation is flattened, so any image in it gets no convolutions.")
    if spaces.first_peak >= 1e6:
        say(f"warning: observations reach {spaces.first_peak:.1g}, but float32 has 7 digits: remove offsets.")
    if mask_offered and not spaces.masked:
        fix = "add --action-mask" if hasattr(args, "action_mask") else "use a script that has --action-mask"
        say(f"hint: the environment offers an action mask, which this run ignores. To obey it, {fix}.")
    if getattr(args, "learning_starts", 0) >= args.total_steps:
        say("warning: --learning-starts is not below --total-steps, so replay will teach nothing.")
