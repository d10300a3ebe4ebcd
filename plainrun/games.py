"""Atari games, with the customary preprocessing."""

import sys
from typing import Any

import gymnasium as gym

from plainrun.arrays import Env
from plainrun.errors import require


def is_atari_id(env: str) -> bool:
    """Whether this is an id that ale_py has registered, with or without its version."""
    module, _, name = env.rpartition(":")
    if callable(getattr(sys.modules.get(module), name, None)):
        return False
    specs = [spec for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])]
    return any("ale_py" in str(spec.entry_point) for spec in specs)


def is_atari(env: Env) -> bool:
    """How runs with --conventions 1 recognise a game. Newer ones go by its id."""
    inner = env.env if isinstance(env, gym.wrappers.TimeLimit) else None
    return isinstance(inner, gym.wrappers.FrameStackObservation) and hasattr(env.unwrapped, "ale")


def make_atari(name: str, kwargs: dict[str, Any], press_fire: bool) -> Env:
    require(not kwargs.get("continuous"), 'Atari takes its discrete actions here: drop "continuous"')
    screen = kwargs.get("obs_type") != "ram"  # whose preprocessing skips the frames itself
    env: Any = gym.make(name, **{"frameskip": 1 if screen else 4} | kwargs, disable_env_checker=True)
    env = gym.wrappers.AtariPreprocessing(env) if screen else env
    if press_fire and env.unwrapped.get_action_meanings()[1] == "FIRE":
        env = PressFire(env)
    game: Env = gym.wrappers.FrameStackObservation(env, 4) if screen else env
    return game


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
