"""Translation between agents, each with spaces of its own, and arrays with a row for each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from plainrun.arrays import Array
from plainrun.errors import BadInput, require
from plainrun.gym_spaces import rebuild_space, require_member


def own_mask(obs: Any, info: Any) -> Any:
    """An agent's mask, from either place where PettingZoo has them, or else None."""
    holders = [holder for holder in (obs, info) if isinstance(holder, Mapping) and "action_mask" in holder]
    return holders[0]["action_mask"] if holders else None


class Roster:
    """The agents of a team. Rows are as long as the longest agent's, and the others' end in zeros.

    A checkpoint holds the `description`: each agent's name, its two spaces as `describe_space` gives them,
    and whether its mask comes in its info.
    """

    def __init__(self, description: Sequence[Sequence[Any]]) -> None:
        self.description = description
        names, observations, actions, masks_in_infos = zip(*description, strict=True)
        self.row_of = {name: row for row, name in enumerate(names)}
        self.needs_infos = any(masks_in_infos)
        self.observation_spaces = [rebuild_space(space) for space in observations]
        self.action_spaces = [rebuild_space(space) for space in actions]
        kinds = sorted({type(space).__name__ for space in self.action_spaces})
        fault = f"a team's actions must be all Discrete or all Box, not {' and '.join(kinds)}"
        require(kinds in (["Discrete"], ["Box"]), f"{fault}: wrap the environment to make them so")
        self.discrete = kinds == ["Discrete"]
        self.obs_size = max(map(gym.spaces.flatdim, self.observation_spaces))
        sizes = np.array([gym.spaces.flatdim(space) for space in self.action_spaces])
        self.has_action = np.arange(sizes.max()) < sizes[:, None]  # [agents, actions], False for padding

    def __len__(self) -> int:
        return len(self.row_of)

    def row(self, agent: Any) -> int:
        if str(agent) not in self.row_of:
            raise BadInput(f"{agent!r} is none of this team's agents, which are {', '.join(self.row_of)}")
        return self.row_of[str(agent)]

    def joint_action_space(self) -> MultiDiscrete | Box:
        if self.discrete:
            return MultiDiscrete([self.has_action.shape[1]] * len(self))
        low, high = np.zeros((2, *self.has_action.shape))
        low[self.has_action] = np.concatenate([space.low for space in self.action_spaces], axis=None)
        high[self.has_action] = np.concatenate([space.high for space in self.action_spaces], axis=None)
        return Box(low, high, dtype=np.float64)

    def flags(self, agents: Iterable[Any]) -> Array:
        flags = np.zeros(len(self), np.int8)
        for agent in agents:
            flags[self.row(agent)] = 1
        return flags

    def rows(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> tuple[Array, Array]:
        """These agents' flattened observations and their masks. The others' rows are zeros."""
        rows, masks = np.zeros((len(self), self.obs_size)), np.zeros(self.has_action.shape, np.int8)
        for agent, obs in observations.items():
            row = self.row(agent)
            space = self.observation_spaces[row]
            require_member(space, obs)
            flat = np.asarray(obs if isinstance(space, Box) else gym.spaces.flatten(space, obs)).ravel()
            rows[row, : len(flat)], masks[row] = flat, self.has_action[row]
            if self.discrete and (mask := own_mask(obs, infos.get(agent))) is not None:
                mask, size = np.ravel(mask), self.action_spaces[row].n
                valid = len(mask) == size and ((mask == 0) | (mask == 1)).all()
                require(valid, f"{agent}'s action mask must have {size} entries, each 1 if legal, and else 0")
                masks[row, :size] = mask
        return rows, masks

    def actions(self, joint_action: Array, agents: Iterable[Any]) -> dict[Any, Any]:
        """These agents' actions, each a member of its own space."""
        actions: dict[Any, Any] = {}
        for agent in agents:
            row = self.row(agent)
            space, action = self.action_spaces[row], joint_action[row]
            if isinstance(space, Discrete):
                actions[agent] = int(space.start + action)
            else:
                action = action[: math.prod(space.shape)].reshape(space.shape)
                actions[agent] = np.array(action if space.dtype.kind == "f" else action.round(), space.dtype)
        return actions
