"""Score a saved policy, and watch it, film it or record its transitions.

RUN may come from any script. Its policy acts deterministically, and the same --seed gives the same episodes.

    python benchmarks/evaluate.py RUN --episodes 50
    python benchmarks/evaluate.py RUN --episodes 2 --video clip.gif
    python benchmarks/evaluate.py RUN --episodes 50 --record data.npz --epsilon 0.1
"""

import copy
import importlib.util
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from tqdm import tqdm

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:
    from .. import common

ALGOS = Path(__file__).resolve().parents[1] / "algos"
RECORDED = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")  # as in D4RL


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
        return [common.episode_seed("evaluate", self.seed, number) for number in range(self.episodes)]


@dataclass(kw_only=True)
class Args(PlayArgs):
    render: bool = False  # watch in a window
    video: Path | None = None  # a .gif file to film the episodes into; needs no display
    record: Path | None = None  # a .npz file for the transitions, which bc.py and fqi.py learn from
    epsilon: common.Fraction = 0.0  # the chance of a random action at each step


# Opening a run ----------------------------------------------------------------------------------------------


def own_script(algo: object) -> Path:
    """A checkpoint must not choose code to run, so its name only picks among our scripts."""
    matches = [path for path in ALGOS.glob("*.py") if path.stem == algo]
    common.require(matches, f"{algo!r} is not a plainrl script: give the one that trained it, --script FILE")
    return matches[0]


@contextmanager
def import_script(path: Path) -> Iterator[tuple[ModuleType, ModuleType]]:
    """The script, and the common.py that it finds when it is run. That need not be ours."""
    spec = importlib.util.spec_from_file_location("evaluated_script", path)
    if not (os.path.isfile(path) and spec and spec.loader):
        raise common.BadInput(f"{path} is not a Python file: give --script the one that trained the run")
    search_path, ours = sys.path.copy(), sys.modules.pop("common", None)
    sys.path.insert(0, str(path.resolve().parent))
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(script)
        complete = all(hasattr(script, name) for name in ("Args", "load_policy", "common"))
        common.require(complete, f"{path} lacks Args, load_policy or common: give --script a training script")
        try:
            yield script, script.common
        except script.common.BadInput as error:  # another class than ours, so clear_errors would miss it
            raise common.BadInput(str(error)) from error
    except ModuleNotFoundError as error:
        common.require(error.name != "common", f"{path} finds no common.py: put its own beside it")
        raise
    finally:
        sys.path[:] = search_path
        sys.modules.pop("common", None)
        if ours:
            sys.modules["common"] = ours


@contextmanager
def open_run(args: PlayArgs, render_mode: str | None = None) -> Iterator[tuple[common.Policy, common.Env]]:
    """The saved policy, and an environment like the one it was trained in, except as the flags say."""
    saved = common.read_checkpoint(args.run)
    common.require_typed_env(saved["args"]["env"], args.env)
    path = args.script or own_script(saved["algo"])
    with import_script(path) as (script, its_common):
        if common.source_hash(path, Path(str(its_common.__file__))) != saved.get("source_hash"):
            common.say(
                f"{path} or its common.py differs from the code that trained this run.\n"
                "The original is in the run's source folder; if you trust it, give it as --script."
            )
        policy = script.load_policy(args.run)
        typed = {name: getattr(args, name) for name in ("env", "env_kwargs", "max_episode_steps")}
        run_args = script.Args(**saved["args"] | {k: v for k, v in typed.items() if v is not None})
        cannot_render = (
            f"{run_args.env} cannot be shown: it must take render_mode={render_mode!r}, "
            'and list that in metadata["render_modes"]'
        )
        try:
            env = its_common.make_env(run_args, **{"render_mode": render_mode} if render_mode else {})
        except its_common.BadInput as error:
            common.require(not (render_mode and "render_mode" in str(error)), cannot_render)
            raise
        with env:
            common.require(render_mode in (None, *env.metadata.get("render_modes", ())), cannot_render)
            require_fit(policy.spaces, env)
            yield policy, env


def require_fit(trained: common.Spaces, env: common.Env) -> None:
    for name in ("observation", "action"):
        old, new = (getattr(owner, f"{name}_space") for owner in (trained, env))
        if name == "observation" and all(isinstance(space, gym.spaces.Box) for space in (old, new)):
            fits = old.shape == new.shape  # a variant of the task may well have other bounds
        else:
            fits = old == common.rebuild_space(common.describe_space(new))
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


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def check(args: Args) -> None:
    common.require(0 <= args.epsilon <= 1, f"--epsilon must be between 0 and 1, not {args.epsilon}")
    if args.render:
        common.require(not args.video, "an environment draws to a window or a file: drop --render or --video")
        common.require(has_display(), "--render found no display: use --video FILE.gif")
    if args.video:
        require_output("--video", args.video, ".gif")
        require_extra("--video", "PIL", "video")
    if args.record:
        require_output("--record", args.record, ".npz")


# Playing ----------------------------------------------------------------------------------------------------


class Film(gym.Wrapper[Any, Any, Any, Any]):
    """Appends frames to a GIF as they are drawn. Pillow's `save` would hold them all in memory."""

    def __init__(self, env: common.Env, file: IO[bytes]) -> None:
        super().__init__(env)
        if hasattr(env.unwrapped, "mujoco_renderer") and not has_display():
            works = os.environ.get("MUJOCO_GL") in ("egl", "osmesa")
            common.require(works, "MuJoCo found no display: put MUJOCO_GL=egl before the command")
        fps = env.metadata.get("render_fps") or 20
        self.stride = math.ceil(fps / 30)  # viewers slow a faster GIF down, so skip steps instead
        self.file, self.milliseconds, self.steps = file, round(1000 * self.stride / fps, -1), 0

    def reset(self, **kwargs: Any) -> Any:
        result, self.steps = self.env.reset(**kwargs), 0
        self.add_frame()
        return result

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, _ = result = self.env.step(action)
        self.steps += 1
        if self.steps % self.stride == 0 or terminated or truncated:
            self.add_frame()
        return result

    def add_frame(self) -> None:
        from PIL import GifImagePlugin, Image

        frame = np.asarray(self.env.render())
        is_image = frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in (3, 4))
        common.require(is_image, "--video needs the environment's render() to return a [height, width, 3]")
        if frame.dtype.kind in "fb" and frame.max() <= 1:  # as MinAtar's are
            frame = frame * 255
        image = Image.fromarray(frame.astype(np.uint8)).convert("RGB")
        if first := self.file.tell() == 0:
            zoom = math.ceil(200 / max(image.size))
            self.size = zoom * image.width, zoom * image.height
        image = image.resize(self.size, Image.Resampling.NEAREST).quantize(method=Image.Quantize.FASTOCTREE)
        if first:
            self.file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
        chunks = GifImagePlugin.getdata(image, duration=self.milliseconds, include_color_table=True)
        self.file.writelines(chunks)
        chunks.clear()  # a class of Pillow's refers to this list until the garbage collector comes by

    def save(self, path: Path) -> None:
        self.file.write(b";")  # ends a GIF
        self.file.seek(0)
        common.write_atomically(path, lambda file: shutil.copyfileobj(self.file, file))


class EpsilonGreedy:
    """A policy whose action is replaced by a random one with probability epsilon."""

    def __init__(self, policy: common.Policy, epsilon: float, seed: int) -> None:
        self.policy, self.reset, self.epsilon = policy, policy.reset, epsilon
        self.space = copy.deepcopy(policy.spaces.action_space)
        self.space.seed(seed)

    def __call__(self, obs: Any) -> Any:
        action = self.policy(obs)  # even if it goes unused: a recurrent policy must see every observation
        return self.space.sample() if self.space.np_random.random() < self.epsilon else action


class Recording:
    """Transitions as the environment has them. Only Dict and Tuple observations are flattened."""

    def __init__(self, spaces: common.Spaces) -> None:
        nested = isinstance(spaces.observation_space, gym.spaces.Dict | gym.spaces.Tuple)
        self.copy = spaces.encode if nested else np.array
        self.rows: list[tuple[Any, ...]] = []

    def add(self, obs: Any, action: Any, reward: float, next_obs: Any, terminal: bool, timeout: bool) -> None:
        row = self.copy(obs), action, reward, self.copy(next_obs), terminal, timeout and not terminal
        self.rows.append(row)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = dict(zip(RECORDED, zip(*self.rows, strict=True), strict=True))
        common.write_atomically(path, lambda file: np.savez_compressed(file, **arrays))


def evaluate(args: Args) -> common.Array:
    """Play the episodes, write the files that were asked for, and give each episode's return."""
    check(args)
    seeds = args.seeds()
    returns, steps = np.zeros(len(seeds)), 0
    render_mode = "human" if args.render else "rgb_array" if args.video else None
    with open_run(args, render_mode) as (policy, env), ExitStack() as cleanup:
        if args.video:
            env = film = Film(env, cleanup.enter_context(tempfile.TemporaryFile(dir=args.video.parent)))
        behaviour, recording = EpsilonGreedy(policy, args.epsilon, args.seed), Recording(policy.spaces)
        try:
            for number, seed in enumerate(tqdm(seeds, unit="episode", leave=False, disable=None)):
                for transition in common.play(env, behaviour, seed):
                    returns[number] += transition[2]
                    steps += 1
                    if args.record:
                        recording.add(*transition)
        except gym.error.DependencyNotInstalled:  # environments import pygame only when they first draw
            require_extra("drawing this environment", "pygame", "video")
            raise

        episodes = f"{len(seeds):,} episodes" if len(seeds) > 1 else "1 episode"
        details = f"min {returns.min():.1f}, max {returns.max():.1f}, mean length {steps / len(seeds):.1f}"
        print(f"Return {returns.mean():.1f} +/- {returns.std():.1f} over {episodes} ({details})")
        if args.video:
            film.save(args.video)
            print(f"Saved the clip in {args.video}")
        if args.record:
            recording.save(args.record)
            print(f"Saved {steps:,} transitions in {args.record}")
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
