"""Action masks, which travel inside the observation."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from plainrun.arrays import Env
from plainrun.errors import require
from plainrun.gym_spaces import categories

IGNORE = ": mend it, or add --no-action-mask"


def offered_mask(env: Env, obs: Any, info: Any) -> Any:
    for holder in (obs, info):
        if isinstance(holder, Mapping) and "action_mask" in holder:
            return holder["action_mask"]
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def offers_mask(env: Env, obs: Any, info: Any) -> bool:
    """Whether there is a mask for discrete actions. A method that wants arguments only shares the name."""
    mask = offered_mask(env, obs, info)
    parameters = inspect.signature(mask).parameters.values() if callable(mask) else ()
    wants_more = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    return mask is not None and not wants_more and isinstance(env.action_space, Discrete | MultiDiscrete)


def with_mask_space(observations: gym.Space[Any], actions: gym.Space[Any]) -> Dict:
    require(isinstance(actions, Discrete | MultiDiscrete), f"an action mask cannot mask {actions}")
    parts = dict(observations.items()) if isinstance(observations, Dict) else {"observation": observations}
    parts["action_mask"] = MultiBinary(int(categories(actions)[0].sum()))
    return Dict(list(parts.items()))  # as a list, the keys keep their order


class ActionMask(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the observation a Dict with the legal actions as `action_mask`, wherever they were given."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.observation_space = with_mask_space(env.observation_space, env.action_space)
        self.choices, self.starts = categories(env.action_space)
        self.nested = isinstance(env.observation_space, Dict)

    def first_legal_action(self, mask: Any) -> Any:
        firsts = [part.argmax() for part in np.split(mask, self.choices.cumsum()[:-1])]
        action = np.asarray(self.starts + firsts, self.action_space.dtype).reshape(
            self.action_space.shape or ()
        )
        return action if action.ndim else action.item()

    def with_mask(self, obs: Any, info: Any, ended: bool) -> tuple[dict[str, Any], bool]:
        """The new observation, and whether it leaves no legal action."""
        mask, size = offered_mask(self.env, obs, info), self.choices.sum()
        sources = "action_mask in a Dict observation or in info, or a method action_masks()"
        require(mask is not None or ended, f"the environment gave no action mask: give {sources}")
        mask = mask() if callable(mask) else mask
        mask = np.ones(size) if mask is None else np.concatenate(mask, axis=None)  # of one part or several
        require(len(mask) == size, f"the action mask has {len(mask)} entries, for {size} actions{IGNORE}")
        require(((mask == 0) | (mask == 1)).all(), f"an action mask is 1 if legal, and else 0{IGNORE}")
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
