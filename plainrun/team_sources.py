"""The two kinds of environment that have several agents, each as a Gymnasium one that speaks in dicts.

Both have `names`, all the agents that may ever play, and `agents`, those in play now. Their spaces are dicts
by name, and `reset` and `step` take and give what PettingZoo's do.
"""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Tuple

from plainrun.arrays import Env
from plainrun.errors import require
from plainrun.masks import offered_mask
from plainrun.trial import plain_action


class Parallel(gym.Env[Any, Any]):
    """A PettingZoo ParallelEnv, whose other methods and attributes show through."""

    def __init__(self, game: Any) -> None:
        self.core = game.unwrapped  # held directly, so that snapshots reach it under any number of wrappers
        self.game = game
        require(getattr(game, "possible_agents", None), "a team's environment must list its possible_agents")
        self.names = list(game.possible_agents)
        self.observation_space: Any = {name: game.observation_space(name) for name in self.names}
        self.action_space: Any = {name: game.action_space(name) for name in self.names}
        self.metadata = getattr(game, "metadata", self.metadata)
        self.render_mode = getattr(game, "render_mode", None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.game if hasattr(self.game, name) else self.core, name)

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return getattr(self.core, "np_random", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.game.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.game.step(action)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


def has_tuples(env: Env) -> bool:
    observations, actions = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    return (
        isinstance(observations, Tuple) and isinstance(actions, Tuple) and len(observations) == len(actions)
    )


def by_name(names: Collection[str], values: Any, what: str) -> dict[str, Any]:
    fits = hasattr(values, "__len__") and not isinstance(values, Mapping) and len(values) == len(names)
    require(fits, f"a team of {len(names)} needs a sequence of {len(names)} {what}")
    return dict(zip(names, values, strict=True))


def with_own_masks(names: Collection[str], info: Mapping[str, Any], masks: Any) -> dict[str, Any]:
    """A team's one info and, beside its entries, each agent's mask where PettingZoo has it."""
    own = {} if masks is None else by_name(names, masks, "action masks")
    return {**info} | {name: {"action_mask": mask} for name, mask in own.items()}


class Tuples(gym.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium environment whose observations and actions are Tuples, with an entry for each agent.

    A step needs an action from each, so one that has left is given its first, or the middle of its Box.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.names = self.agents = [f"agent_{number}" for number in range(len(env.action_space))]
        self.observation_space: Any = by_name(self.names, env.observation_space, "observation spaces")
        self.action_space: Any = by_name(self.names, env.action_space, "action spaces")

    def infos(self, info: dict[str, Any]) -> dict[str, Any]:
        masks = offered_mask(self.env, None, info)
        return with_own_masks(self.names, info, masks() if callable(masks) else masks)

    def flags(self, given: Any) -> dict[str, Any]:
        """Each agent's own, or the team's one for all."""
        flags = np.ravel(given).tolist()
        return by_name(self.names, flags * len(self.names) if len(flags) == 1 else flags, "flags")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        self.agents = self.names
        return by_name(self.names, observations, "observations"), self.infos(info)

    def step(self, action: Any) -> Any:
        spaces = self.action_space.items()
        joint = tuple(action[name] if name in action else plain_action(space) for name, space in spaces)
        observations, reward, *ends, info = self.env.step(joint)
        rewards, count = np.ravel(np.asarray(reward, float)), len(self.names)
        rewards = rewards.repeat(count) / count if len(rewards) == 1 else rewards  # the team's, shared out
        terminated, truncated = map(self.flags, ends)
        self.agents = [name for name in self.agents if not (terminated[name] or truncated[name])]
        observations = by_name(self.names, observations, "observations")
        return observations, by_name(self.names, rewards, "rewards"), terminated, truncated, self.infos(info)
