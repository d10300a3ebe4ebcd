"""Score a saved policy, and watch it, film it or record its transitions.

RUN may come from any script. The same --seed gives the same episodes.

    python benchmarks/evaluate.py RUN --episodes 50
    python benchmarks/evaluate.py RUN --episodes 2 --video clip.gif
    python benchmarks/evaluate.py RUN --episodes 1 --snapshots --video learning.mp4
    python benchmarks/evaluate.py RUN --episodes 50 --record data.npz --epsilon 0.1
"""

import importlib
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from tqdm import tqdm

if not __package__:  # run as a file, so start again inside the package
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    sys.exit(importlib.import_module("benchmarks.evaluate").main())

from plainrun.arrays import Array, Env
from plainrun.errors import clear_errors, require
from plainrun.flag_types import Fraction
from plainrun.policies import Policy, play

from .playing.filming import filmed, has_display
from .playing.opening import PlayArgs, is_masked, kept_snapshots, open_loader
from .playing.outputs import require_extra, require_output
from .playing.recording import EpsilonGreedy, Recording


@dataclass(kw_only=True)
class Args(PlayArgs):
    render: bool = False  # watch in a window
    video: Path | None = None  # a .gif or .mp4 file to film the episodes into; needs no display
    record: Path | None = None  # a .npz file for the transitions, which the offline scripts learn from
    epsilon: Fraction = 0.0  # the chance of a random action at each step
    stochastic: bool = False  # draw actions from the policy, rather than take the most likely
    snapshots: bool = False  # play each step-N.pt that --keep-every kept, then last.pt


def check(args: Args) -> None:
    args.seeds()  # which checks --episodes and --seed
    require(0 <= args.epsilon <= 1, f"--epsilon must be between 0 and 1, not {args.epsilon}")
    if args.render:
        require(not args.video, "an environment draws to a window or a file: drop --render or --video")
        require(has_display(), "--render found no display: use --video FILE.gif")
    if args.video:
        require_output("--video", args.video, ".gif", ".mp4")
        require_extra("--video", "PIL", "video")
        if args.video.suffix.lower() == ".mp4":
            require_extra("--video", "imageio_ffmpeg", "video")
    if args.record:
        require_output("--record", args.record, ".npz")


def make_stochastic(policy: Any) -> None:
    """A user's older copy of common.py may know nothing of sampling, whatever the network has."""
    can_sample = hasattr(policy, "sample") and hasattr(policy.network, "sample_action")
    require(can_sample, "this policy cannot sample, having no sample_action: drop --stochastic")
    policy.stochastic = True


def score(args: Args, env: Env, policy: Policy, recording: Recording) -> tuple[Array, int]:
    """Each episode's return, and the number of steps in them all."""
    seeds = args.seeds()
    returns, steps = np.zeros(len(seeds)), 0
    if args.stochastic:
        make_stochastic(policy)
    behaviour = EpsilonGreedy(policy, args.epsilon, args.seed)
    try:
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
            torch.default_generator.manual_seed(seeds[0])
            for number, seed in enumerate(tqdm(seeds, unit="episode", leave=False, disable=None)):
                for transition in play(env, behaviour, seed):
                    returns[number] += transition[2]
                    steps += 1
                    if args.record:
                        recording.add(*transition)
    except gym.error.DependencyNotInstalled:  # environments import pygame only when they first draw
        require_extra("drawing this environment", "pygame", "video")
        raise
    return returns, steps


def summary(returns: Array, steps: int) -> str:
    episodes = f"{len(returns):,} episodes" if len(returns) > 1 else "1 episode"
    details = f"min {returns.min():.1f}, max {returns.max():.1f}, mean length {steps / len(returns):.1f}"
    return f"Return {returns.mean():.1f} +/- {returns.std():.1f} over {episodes} ({details})"


def evaluate(args: Args) -> Array:
    """Play the episodes, write the files that were asked for, and give the last policy's returns."""
    check(args)
    checkpoints = {"": args.run}
    if args.snapshots:
        checkpoints = {f"step {step:,}": path for step, path in kept_snapshots(args.run).items()}
    render_mode = "human" if args.render else "rgb_array" if args.video else None
    with open_loader(args, render_mode) as (policy, env, load), ExitStack() as cleanup:
        unmasked = env.get_wrapper_attr("env").observation_space if is_masked(policy.spaces) else None
        recording = Recording(policy.spaces, unmasked)
        if args.video:
            env = film = cleanup.enter_context(filmed(env, args.video))
        for label, path in checkpoints.items():
            if args.video:
                film.caption = label
            returns, steps = score(args, env, policy if path == args.run else load(path), recording)
            print(summary(returns, steps) + (f" at {label}" if label else ""))
        if args.video:
            film.save(args.video)
            print(f"Saved the clip in {args.video}")
        if args.record:
            recording.save(args.record)
            print(f"Saved {len(recording.rows):,} transitions in {args.record}")
    return returns


def main() -> None:
    torch.set_num_threads(1)  # more only slow a batch of one down
    args = tyro.cli(Args, description=__doc__)
    if args.video:  # or pygame looks for a screen, and complains if there is none
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    with clear_errors():
        evaluate(args)


if __name__ == "__main__":
    main()
