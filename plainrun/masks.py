"""Action masks, which travel inside the observation."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from plainrun.arrays import Env
from plainrun.errors import require
from plainrun.spaces import categories


def offered_mask(env: Env, obs: Any, info: Any) -> Any:
    for holder in (obs, info):
        if isinstance(holder, Mapping) and "action_mask" in holder:
            return holder["action_mask"]
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


class ActionMask(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the observation a Dict with the legal actions as `action_mask`, wherever they were given."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space, actions = env.observation_space, env.action_space
        require(isinstance(actions, Discrete | MultiDiscrete), f"--action-mask cannot mask {actions}")
        self.choices, _ = categories(actions)
        self.nested = isinstance(space, Dict)
        parts = dict(space.items()) if isinstance(space, Dict) else {"observation": space}
        parts["action_mask"] = MultiBinary(int(self.choices.sum()))
        self.observation_space = Dict(list(parts.items()))  # as a list, the keys keep their order

    def with_mask(self, obs: Any, info: Any, ended: bool) -> tuple[dict[str, Any], bool]:
        """The new observation, and whether it leaves no legal action."""
        mask, size = offered_mask(self.env, obs, info), self.choices.sum()
        sources = "action_mask in a Dict observation or in info, or a method action_masks()"
        require(mask is not None or ended, f"--action-mask found no mask: give {sources}")
        mask = mask() if callable(mask) else mask
        mask = np.ones(size) if mask is None else np.concatenate(mask, axis=None)  # of one part or several
        require(len(mask) == size, f"the action mask has {len(mask)} entries, for {size} actions")
        require(((mask == 0) | (mask == 1)).all(), "the action mask must be 1 for a legal action, and else 0")
        stuck = not np.maximum.reduceat(mask, self.choices.cumsum() - self.choices).all()  # in any part
        require(ended or not stuck, "the action mask is empty: allow an action, or end the episode")
        parts = dict(obs) if self.nested else {"observation": obs}
        return parts | {"action_mask": mask.astype(np.int8)}, stuck

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        obs, info = self.env.reset(seed=seed, **kwargs)
        obs, _ = self.with_mask(obs, info, ended=False)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, stuck = self.with_mask(obs, info, ended=terminated or truncated)
        return obs, reward, terminated or stuck, truncated, info  # no action is left to bootstrap from
