"""Score a saved policy, and watch it, film it or record its transitions.

RUN may come from any script. The same --seed gives the same episodes.

    python benchmarks/evaluate.py RUN --episodes 50
    python benchmarks/evaluate.py RUN --episodes 2 --video clip.gif
    python benchmarks/evaluate.py RUN --episodes 1 --snapshots --video learning.mp4
    python benchmarks/evaluate.py RUN --episodes 50 --record data.npz --epsilon 0.1
"""

import copy
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from tqdm import tqdm

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from benchmarks import scripts
    from benchmarks.filming import Film, Mp4Film, has_display
else:
    from .. import common
    from . import scripts
    from .filming import Film, Mp4Film, has_display
from plainrun.environments import Env
from plainrun.flags import require_typed_env
from plainrun.policies import play
from plainrun.randomness import episode_seed
from plainrun.spaces import describe_space, rebuild_space

ALGOS = Path(__file__).resolve().parents[1] / "algos"
RECORDED = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")  # as in D4RL

Loader = Callable[[Path], common.Policy]


@dataclass(kw_only=True)
class PlayArgs:
    """The flags of every tool that plays a saved policy."""

    run: tyro.conf.Positional[Path]  # a run folder, meaning its last.pt, or any .pt file in it
    episodes: common.Size = 10  # how many to play
    seed: common.Count = 1  # of the episodes, which differ from those of training whatever its seed
    script: Path | None = None  # your copy of the script, if that trained the run
    env: str | None = None  # in place of the run's; a module:name must always be typed again
    env_kwargs: common.Json | None = None  # a JSON object in place of the run's
    max_episode_steps: common.Count | None = None  # in place of the run's limit; 0 for the environment's own

    def seeds(self) -> list[int]:
        common.require(self.episodes >= 1, f"--episodes must be a whole number from 1, not {self.episodes}")
        common.require(self.seed >= 0, f"--seed must be a whole number from 0, not {self.seed}")
        return [episode_seed("evaluate", self.seed, number) for number in range(self.episodes)]


@dataclass(kw_only=True)
class Args(PlayArgs):
    render: bool = False  # watch in a window
    video: Path | None = None  # a .gif or .mp4 file to film the episodes into; needs no display
    record: Path | None = None  # a .npz file for the transitions, which the offline scripts learn from
    epsilon: common.Fraction = 0.0  # the chance of a random action at each step
    stochastic: bool = False  # draw actions from the policy, rather than take the most likely
    snapshots: bool = False  # play each step-N.pt that --keep-every kept, then last.pt


# Opening a run ----------------------------------------------------------------------------------------------


def own_script(algo: object) -> Path:
    """A checkpoint must not choose code to run, so its name only picks among our scripts."""
    matches = [path for path in ALGOS.glob("*.py") if path.stem == algo]
    common.require(matches, f"{algo!r} is not a plainrl script: give the one that trained it, --script FILE")
    return matches[0]


@contextmanager
def import_script(path: Path) -> Iterator[tuple[ModuleType, ModuleType]]:
    """The script, and the common.py that it finds when it is run. That need not be ours."""
    with scripts.load(path, needs=("Args", "load_policy")) as script:
        yield script, script.common


@contextmanager
def open_run(args: PlayArgs, render_mode: str | None = None) -> Iterator[tuple[common.Policy, Env]]:
    """The saved policy, and an environment like the one it was trained in, except as the flags say."""
    with open_loader(args, render_mode) as (policy, env, _):
        yield policy, env


@contextmanager
def open_loader(
    args: PlayArgs, render_mode: str | None = None
) -> Iterator[tuple[common.Policy, Env, Loader]]:
    """As `open_run`, with the function that loads the run's other checkpoints."""
    saved = read_details(args.run)
    require_typed_env(saved["args"]["env"], args.env)
    path = args.script or own_script(saved["algo"])
    with import_script(path) as (script, its_common):
        if common.source_hash(path) != saved["source_hash"]:
            common.say(
                f"{path} or its common.py differs from the code that trained this run.\n"
                "The original is in the run's source folder; if you trust it, give it as --script."
            )
        policy = script.load_policy(args.run)
        typed = {name: getattr(args, name) for name in ("env", "env_kwargs", "max_episode_steps")}
        flags = saved["args"] | {name: value for name, value in typed.items() if value is not None}
        older_common = not hasattr(its_common, "stored_args")
        run_args = script.Args(**flags) if older_common else its_common.stored_args(script.Args, flags)
        with make_env(its_common, run_args, render_mode) as plain_env:
            env = its_common.ActionMask(plain_env) if is_masked(policy.spaces) else plain_env
            require_fit(policy.spaces, env)
            yield policy, env, script.load_policy


def is_masked(spaces: common.Spaces) -> bool:
    return getattr(spaces, "masked", False)  # a user's older copy of common.py has no masks


def read_details(path: Path) -> dict[str, Any]:
    """A checkpoint without its tensors. They keep the file mapped, and Windows cannot replace it then."""
    saved = common.read_checkpoint(path)
    return {key: saved.get(key) for key in ("algo", "args", "step", "source_hash")}


def make_env(its_common: ModuleType, run_args: common.RunArgs, render_mode: str | None) -> Env:
    cannot_render = (
        f"{run_args.env} cannot be shown: it must take render_mode={render_mode!r}, "
        'and list that in metadata["render_modes"]'
    )
    try:
        env: Env = its_common.make_env(run_args, **{"render_mode": render_mode} if render_mode else {})
    except its_common.BadInput as error:
        common.require(not (render_mode and "render_mode" in str(error)), cannot_render)
        raise
    if render_mode not in (None, *env.metadata.get("render_modes", ())):
        env.close()
        raise common.BadInput(cannot_render)
    return env


def kept_snapshots(run: Path) -> dict[int, Path]:
    """The run's kept policies and its last one, by their steps, in order."""
    common.require(run.is_dir(), f"--snapshots needs a run folder, not {run}")
    matches = [re.fullmatch(r"step-([0-9]+)\.pt", path.name) for path in run.iterdir()]
    kept = {int(match[1]): run / match[0] for match in matches if match}
    common.require(kept, f"{run} has no snapshots: train with --keep-every STEPS")
    return dict(sorted(({read_details(run)["step"]: run} | kept).items()))


def require_fit(trained: common.Spaces, env: Env) -> None:
    for name in ("observation", "action"):
        old, new = (getattr(owner, f"{name}_space") for owner in (trained, env))
        if name == "observation" and all(isinstance(space, gym.spaces.Box) for space in (old, new)):
            fits = old.shape == new.shape  # a variant of the task may well have other bounds
        else:
            fits = old == rebuild_space(describe_space(new))
        old, new = (" ".join(str(space).split()) for space in (old, new))
        common.require(fits, f"the policy's {name}s are {old}, not {new}: check --env and --env-kwargs")


# Checks made before any episode is played -------------------------------------------------------------------


def require_output(flag: str, path: Path, *suffixes: str) -> None:
    """No file of a run has one of these suffixes, so insisting on them keeps every run safe."""
    common.require(path.suffix.lower() in suffixes, f"{flag} must end in {' or '.join(suffixes)}, not {path}")
    try:
        common.require(not path.is_dir(), f"{path} is a folder: give {flag} a file")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise common.BadInput(f"cannot write {path} ({error.strerror}): give {flag} another place") from error


def require_extra(flag: str, module: str, extra: str) -> None:
    common.require(importlib.util.find_spec(module), f'{flag} needs an extra: pip install ".[{extra}]"')


def check(args: Args) -> None:
    args.seeds()  # which checks --episodes and --seed
    common.require(0 <= args.epsilon <= 1, f"--epsilon must be between 0 and 1, not {args.epsilon}")
    if args.render:
        common.require(not args.video, "an environment draws to a window or a file: drop --render or --video")
        common.require(has_display(), "--render found no display: use --video FILE.gif")
    if args.video:
        require_output("--video", args.video, ".gif", ".mp4")
        require_extra("--video", "PIL", "video")
        if args.video.suffix.lower() == ".mp4":
            require_extra("--video", "imageio_ffmpeg", "video")
    if args.record:
        require_output("--record", args.record, ".npz")


# Playing ----------------------------------------------------------------------------------------------------


@contextmanager
def filmed(env: Env, path: Path) -> Iterator[Film]:
    """The environment, filmed into a draft beside `path`. Only the film's `save` touches `path` itself."""
    suffix = path.suffix.lower()
    with (
        tempfile.TemporaryDirectory(dir=path.parent.resolve()) as folder,
        open(Path(folder, "draft" + suffix), "w+b") as draft,
    ):
        film = Mp4Film(env, draft) if suffix == ".mp4" else Film(env, draft)
        try:
            yield film
        finally:
            film.stop()


class EpsilonGreedy:
    """A policy whose action is replaced by a random legal one with probability epsilon."""

    def __init__(self, policy: common.Policy, epsilon: float, seed: int) -> None:
        self.policy, self.reset, self.epsilon = policy, policy.reset, epsilon
        self.space = copy.deepcopy(policy.spaces.action_space)
        self.space.seed(seed)

    def __call__(self, obs: Any) -> Any:
        action = self.policy(obs)  # even if it goes unused: a recurrent policy must see every observation
        return self.random_action(obs) if self.space.np_random.random() < self.epsilon else action

    def random_action(self, obs: Any) -> Any:
        spaces = self.policy.spaces
        if not is_masked(spaces):
            return self.space.sample()
        masks = np.split(obs["action_mask"], np.cumsum(spaces.choices)[:-1])  # one for each part of an action
        indices = [self.space.np_random.choice(np.flatnonzero(mask)) for mask in masks]
        return spaces.split(spaces.decode(np.array([indices])))[0]


class Recording:
    """Transitions as the environment has them. Only Dict and Tuple observations are flattened.

    For a masked run, `unmasked` is the environment's own observation space.
    """

    def __init__(self, spaces: common.Spaces, unmasked: gym.Space[Any] | None = None) -> None:
        self.space = spaces.observation_space if unmasked is None else unmasked
        self.wrapped = unmasked is not None and not isinstance(unmasked, gym.spaces.Dict)
        self.rows: list[tuple[Any, ...]] = []

    def copy(self, obs: Any) -> common.Array:
        obs = obs["observation"] if self.wrapped else obs
        if isinstance(self.space, gym.spaces.Dict | gym.spaces.Tuple):  # this takes only the space's own keys
            return np.array(gym.spaces.flatten(self.space, obs), np.float32)
        return np.array(obs)

    def add(self, obs: Any, action: Any, reward: float, next_obs: Any, terminal: bool, timeout: bool) -> None:
        row = self.copy(obs), action, reward, self.copy(next_obs), terminal, timeout and not terminal
        self.rows.append(row)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = dict(zip(RECORDED, zip(*self.rows, strict=True), strict=True))
        common.write_atomically(path, lambda file: np.savez_compressed(file, **arrays))


def make_stochastic(policy: Any) -> None:
    """A user's older copy of common.py may know nothing of sampling, whatever the network has."""
    can_sample = hasattr(policy, "sample") and hasattr(policy.network, "sample_action")
    common.require(can_sample, "this policy cannot sample, having no sample_action: drop --stochastic")
    policy.stochastic = True


def score(args: Args, env: Env, policy: common.Policy, recording: Recording) -> tuple[common.Array, int]:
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


def summary(returns: common.Array, steps: int) -> str:
    episodes = f"{len(returns):,} episodes" if len(returns) > 1 else "1 episode"
    details = f"min {returns.min():.1f}, max {returns.max():.1f}, mean length {steps / len(returns):.1f}"
    return f"Return {returns.mean():.1f} +/- {returns.std():.1f} over {episodes} ({details})"


def evaluate(args: Args) -> common.Array:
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
    with common.clear_errors():
        evaluate(args)


if __name__ == "__main__":
    main()
