"""Several agents as one environment, so that the rest of a run need not know of them."""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from plainrun.arrays import Array, as_float
from plainrun.errors import BadInput, require
from plainrun.gym_spaces import describe_space
from plainrun.team_rows import Roster, own_mask
from plainrun.team_sources import Parallel, Tuples, has_tuples


def as_team(env: Any, name: str) -> Any:
    """A Team, if the environment has several agents. Any other comes back as it is."""
    if pettingzoo := sys.modules.get("pettingzoo"):  # which any of its environments has imported
        fault = f"{name} is turn-based (an AECEnv), and the team scripts need all agents to act at once"
        fix = "If its agents can, give its parallel_env."
        require(not isinstance(env, pettingzoo.AECEnv), f"{fault}.\n{fix}")
        if isinstance(env, pettingzoo.ParallelEnv):
            return Team(Parallel(env))
    return Team(Tuples(env)) if isinstance(env, gym.Env) and has_tuples(env) else env


class TeamSpace(Dict):
    """What a team observes. Each part is flat, and all but the state have a row or a number for each agent.

    observations  each one's own; zeros if it is absent
    action_mask   1 for each action that it may take or, in a Box, for each dimension that it has
    alive         it acts on this observation, or would if the episode's time were not up
    timed_out     its own time limit has just removed it, so that its last observation still has a value
    rewards       what it got for the step that led here
    state         the environment's state(), or else all the observations and who has one
    """

    def __init__(self, roster: Roster, state_size: int) -> None:
        def reals(size: int) -> Box:
            return Box(-np.inf, np.inf, (size,), np.float64)

        self.team, agents = roster.description, len(roster)
        parts: dict[str, gym.Space[Any]] = {
            "observations": reals(agents * roster.obs_size),
            "action_mask": MultiBinary(roster.has_action.size),
            "alive": MultiBinary(agents),
            "timed_out": MultiBinary(agents),
            "rewards": reals(agents),
            "state": reals(state_size or agents * (roster.obs_size + 1)),
        }
        super().__init__(list(parts.items()))


def observe(roster: Roster, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[str, Array]:
    """The parts of a TeamSpace that follow from the observations of the agents in play."""
    rows, masks = roster.rows(observations, infos)
    alive = np.asarray(masks.any(1))
    masks[~alive, 0] = roster.discrete  # a softmax needs one choice, though it will never be sent
    return {"observations": rows.ravel(), "action_mask": masks.ravel(), "alive": alive.astype(np.int8)}


class Team(gym.Wrapper[Any, Any, Any, Any]):
    """Observes a TeamSpace, takes an action with a row for each agent, and is paid the sum of their rewards.

    An episode ends when no agent is left, and is terminal unless a time limit removed one of the last.
    """

    def __init__(self, source: Parallel | Tuples) -> None:
        super().__init__(source)
        self.source: Any = source
        observations, infos = source.reset(seed=0)  # the only way to learn of masks and of the state's size
        description = []
        for name in source.names:
            spaces = [describe_space(own[name]) for own in (source.observation_space, source.action_space)]
            in_info = own_mask(observations.get(name), None) is None
            description.append([str(name), *spaces, in_info and own_mask(None, infos.get(name)) is not None])
        self.roster, self.state_size = Roster(description), self.find_state_size()
        self.observation_space = TeamSpace(self.roster, self.state_size)
        self.action_space = self.roster.joint_action_space()
        self.playing: list[Any] = []
        self.returns = np.zeros(len(self.roster))

    def find_state_size(self) -> int:
        """0 if there is no state(), or if it is a picture, which dense layers could make little of."""
        method = self.env.get_wrapper_attr("state") if self.env.has_wrapper_attr("state") else None
        try:
            state = np.asarray(method() if callable(method) else [])
        except NotImplementedError:
            return 0
        return state.size if state.ndim < 3 and state.dtype.kind in "biuf" else 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        self.playing, self.returns = list(self.source.agents), np.zeros(len(self.roster))
        require(self.playing, "reset left no agent in play: it must fill the environment's `agents`")
        return self.observe(observations, infos, np.zeros(len(self.roster)), []), self.info(infos)

    def step(self, action: Array) -> Any:
        acted = self.playing
        observations, paid, terminated, truncated, infos = self.source.step(
            self.roster.actions(action, acted)
        )
        rewards = np.zeros(len(self.roster))
        for agent, reward in paid.items():
            rewards[self.roster.row(agent)] = as_float(reward)
        self.returns = self.returns + rewards
        self.playing = [a for a in self.source.agents if not (terminated.get(a) or truncated.get(a))]
        timed_out = [agent for agent in acted if truncated.get(agent) and not terminated.get(agent)]
        obs = self.observe(observations, infos, rewards, timed_out)
        over, goes_on = not self.playing, bool(obs["alive"].any())
        return obs, float(rewards.sum()), over and not goes_on, over and goes_on, self.info(infos)

    def observe(
        self, observations: Any, infos: Any, rewards: Array, timed_out: list[Any]
    ) -> dict[str, Array]:
        present = [*self.playing, *timed_out]
        if missing := [agent for agent in present if agent not in observations]:
            raise BadInput(f"the environment gave no observation for {missing[0]}, which was in play")
        obs = observe(self.roster, {agent: observations[agent] for agent in present}, infos)
        if stuck := [agent for agent in self.playing if not obs["alive"][self.roster.row(agent)]]:
            raise BadInput(f"{stuck[0]}'s action mask is empty: allow it an action, such as waiting its turn")
        if self.state_size:
            state = np.array(self.env.get_wrapper_attr("state")(), float).ravel()
        else:
            state = np.concatenate([obs["observations"], obs["alive"]])
        left = self.roster.flags(timed_out if self.playing else []) & obs["alive"]
        return obs | {"alive": obs["alive"] - left, "timed_out": left, "rewards": rewards, "state": state}

    def info(self, infos: Mapping[Any, Any]) -> dict[str, Any]:
        """One flat dict, whose numbers are charted at an episode's end: NAME/AGENT, and return/AGENT."""
        info: dict[str, Any] = {}
        for key, value in infos.items():
            if str(key) in self.roster.row_of and isinstance(value, Mapping):
                info |= {f"{name}/{key}": item for name, item in value.items()}
            else:
                info[key] = value
        returns = zip(self.roster.row_of, self.returns.tolist(), strict=True)
        return info | {f"return/{agent}": total for agent, total in returns}
