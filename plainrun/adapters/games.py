"""Atari games, with the customary preprocessing, and MinAtar's."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import gymnasium as gym

from plainrun.environments import Env, is_game
from plainrun.errors import require

HALF_AN_HOUR = 27_000  # steps, the customary time limit


def register_games(name: str) -> None:
    """Import whichever package may know this id."""
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        importlib.import_module("ale_py")
    else:
        with suppress(ImportError):  # an id such as Pong-v4 does not show that it is Atari's
            importlib.import_module("ale_py")


def make_game(name: str, kwargs: dict[str, Any], limit: int | None) -> Env:
    if is_game(name, ("ale_py",)):
        return make_atari(name, kwargs, limit)
    kwargs = {"max_episode_steps": limit, "disable_env_checker": True} | kwargs
    env = gym.make(name, **kwargs)
    vars(env.unwrapped)["lasting_part"] = "game"  # whose last action may stick in the next episode
    return env


def with_own_points(kind: Any, build: Callable[[], Any]) -> tuple[Any, bool]:
    """ALE's vector, paying the game's own points; and whether it was to clip them, which it does not show."""
    asked, construct = [], kind.__init__

    def unclipped(env: Any, *args: Any, reward_clipping: bool = True, **kwargs: Any) -> None:
        asked.append(reward_clipping)
        construct(env, *args, reward_clipping=False, **kwargs)

    with mock.patch.object(kind, "__init__", unclipped):
        return build(), any(asked)


def make_atari(name: str, kwargs: dict[str, Any], limit: int | None) -> Env:
    require(not kwargs.get("continuous"), 'Atari takes its discrete actions here: drop "continuous"')
    screen = kwargs.get("obs_type") != "ram"  # whose preprocessing skips the frames itself
    defaults: dict[str, Any] = {"frameskip": 1, "obs_type": "grayscale"} if screen else {"frameskip": 4}
    defaults["max_num_frames_per_episode"] = None  # the limit is ours
    env: Any = gym.make(name, **defaults | kwargs, disable_env_checker=True)
    first_action, second_action, *_ = env.unwrapped.get_action_meanings()
    if screen:
        env = gym.wrappers.AtariPreprocessing(env, noop_max=30 if first_action == "NOOP" else 0)
    if second_action == "FIRE":
        env = PressFire(env)
    if screen:
        env = gym.wrappers.FrameStackObservation(env, 4)
    return gym.wrappers.TimeLimit(env, limit or HALF_AN_HOUR)


class PressFire(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE at the start and after a lost life. A game such as Breakout waits for that for ever."""

    lives = 0

    def reset(self, **kwargs: Any) -> Any:
        self.env.reset(**kwargs)
        obs, *_, info = self.env.step(1)
        self.lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self.lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(1)
            reward = float(reward) + float(more)
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info
