"""Atari games, with the customary preprocessing."""

import sys
from typing import Any

import gymnasium as gym

from plainrun.arrays import Env
from plainrun.errors import require

HALF_AN_HOUR = 27_000  # steps, the customary time limit


def is_atari_id(env: object) -> bool:
    """Whether this is an id that ale_py has registered, with or without its version."""
    if not isinstance(env, str):
        return False
    module, _, name = env.rpartition(":")
    if callable(getattr(sys.modules.get(module), name, None)):
        return False
    specs = [spec for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])]
    return any("ale_py" in str(spec.entry_point) for spec in specs)


def make_atari(name: str, kwargs: dict[str, Any], limit: int | None) -> Env:
    require(not kwargs.get("continuous"), 'Atari takes its discrete actions here: drop "continuous"')
    screen = kwargs.get("obs_type") != "ram"  # whose preprocessing skips the frames itself
    defaults = {"frameskip": 1 if screen else 4, "max_num_frames_per_episode": None}  # the limit is ours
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
