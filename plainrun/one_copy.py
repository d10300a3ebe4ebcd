"""One copy of an environment, in whichever process it lives. Nothing here imports torch."""

from typing import Any

from plainrun.arrays import Env
from plainrun.environments import Wanted, make_env
from plainrun.errors import require
from plainrun.isolation import Isolated, build_apart, episode_seed
from plainrun.masks import ActionMask
from plainrun.snapshots import (
    AT_EACH_EPISODE,
    AT_EACH_SAVE,
    Snapshot,
    Tables,
    changes,
    find_tables,
    restore_snapshot,
    take_snapshot,
    unchanged,
)
from plainrun.stored_values import name_of
from plainrun.teams import TeamSpace
from plainrun.trial import Trial, require_no_learning_wrapper, try_env


def build_env(wanted: Wanted, seed: int, index: int) -> Env:
    env = build_apart(episode_seed("train", seed, index), lambda: make_env(wanted, index))
    declared = hasattr(env, "observation_space") and hasattr(env, "action_space")
    require(declared, f"{name_of(wanted.env)} must set self.observation_space and self.action_space")
    return env


class Copy:
    """An environment, and what it was like when its episode began. Its results are as it gave them."""

    def __init__(self, wanted: Wanted, seed: int, index: int) -> None:
        self.env = build_env(wanted, seed, index)
        self.isolated = Isolated(self.env)
        self.baseline: Snapshot = {}  # after the first reset
        self.start: Snapshot = {}  # before the latest one
        self.tables: Tables = {}

    def spaces(self) -> tuple[Any, Any]:
        return self.isolated.env.observation_space, self.env.action_space

    def try_out(self, obey_mask: bool) -> Trial:
        return try_env(self.env, obey_mask)

    def require_no_learning_wrapper(self) -> None:
        require_no_learning_wrapper(self.env)

    def obey_mask(self) -> None:
        if not isinstance(self.env.observation_space, TeamSpace):  # which has checked masks in it already
            self.isolated.env = ActionMask(self.env)

    def reset(self, seed: int, first: bool) -> Any:
        self.tables = {} if first else unchanged(self.tables)
        self.start = take_snapshot(self.env, AT_EACH_EPISODE, self.tables)
        result = self.isolated.reset(seed, first)
        if first:
            self.baseline, self.tables = take_snapshot(self.env, AT_EACH_SAVE), find_tables(self.env)
        return result

    def step(self, action: Any) -> Any:
        return self.isolated.step(action)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        require(self.env.has_wrapper_attr(name), f"the environment has no method {name!r}")
        method = self.env.get_wrapper_attr(name)
        require(callable(method), f"the environment's {name!r} is not a method")
        return self.isolated.apart(method, *args, **kwargs)

    def has(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def save(self) -> dict[str, Any]:
        now = take_snapshot(self.env, AT_EACH_SAVE)
        return {"start": changes(self.start, self.baseline), "now": changes(now, self.baseline)}

    def restore(self, saved: dict[str, Any]) -> None:
        restore_snapshot(self.env, saved, self.baseline)

    def close(self) -> None:
        self.env.close()
