"""Trained policies: loading them, and playing them."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from plainrun.arrays import Env, as_float
from plainrun.errors import BadInput, require, say
from plainrun.files import read_checkpoint
from plainrun.flags import ArgsT, stored_args
from plainrun.isolation import Isolated
from plainrun.snapshots import layers
from plainrun.spaces import Spaces
from plainrun.team_rows import Roster
from plainrun.team_sources import by_name, with_own_masks
from plainrun.teams import observe

LONGEST_EPISODE = 10_000  # where an episode is cut off if its environment has no time limit


class Policy:
    """A network's `best_action`, as a function from one raw observation to one valid action."""

    def __init__(
        self, network: nn.Module, spaces: Spaces, device: torch.device | str = "cpu", stochastic: bool = False
    ) -> None:
        self.network: Any = network.eval()
        self.spaces, self.device, self.stochastic = spaces, device, stochastic

    def __call__(self, obs: Any) -> Any:
        return self.sample(obs) if self.stochastic else self.act(self.network.best_action, obs)

    def sample(self, obs: Any) -> Any:
        """An action drawn as in training, from torch's global generator."""
        require(hasattr(self.network, "sample_action"), "this policy is deterministic, and cannot be sampled")
        return self.act(self.network.sample_action, obs)

    def act(self, choose: Callable[[Tensor], Tensor], obs: Any) -> Any:
        if self.spaces.masked and not (isinstance(obs, Mapping) and "action_mask" in obs):
            fix = "wrap the environment as common.ActionMask(env)"
            parts = ", ".join(map(repr, self.spaces.columns))
            raise BadInput(f"this policy obeys an action mask: {fix}, or give it a dict of {parts}")
        with torch.inference_mode():
            action = choose(torch.from_numpy(self.spaces.encode(obs)[None]).to(self.device))
        return self.spaces.split(self.spaces.decode(action.numpy(force=True)))[0]

    def reset(self) -> None:
        """Call at the start of each episode, so that a recurrent policy forgets the last one."""
        if hasattr(self.network, "reset"):
            self.network.reset()


class TeamPolicy(Policy):
    """From a dict of some agents' raw observations to a dict of their actions, or from a tuple to a tuple.

    `infos` are needed if they hold the action masks.
    """

    def __call__(self, obs: Any, infos: Mapping[Any, Any] | None = None) -> Any:
        return self.for_each_agent(super().__call__, obs, infos)

    def sample(self, obs: Any, infos: Mapping[Any, Any] | None = None) -> Any:
        return self.for_each_agent(super().sample, obs, infos)

    @functools.cached_property
    def roster(self) -> Roster:
        return Roster(self.spaces.team)

    def for_each_agent(self, policy: Callable[[Any], Any], obs: Any, infos: Mapping[Any, Any] | None) -> Any:
        roster = self.roster
        if not isinstance(obs, Mapping):
            observations = by_name(roster.row_of, obs, "observations, or a dict of them by name")
            infos = infos and with_own_masks(roster.row_of, infos, infos.get("action_mask"))
            return tuple(self.for_each_agent(policy, observations, infos).values())
        if obs.keys() == self.spaces.columns.keys():  # a Team's own observation, as make_env gives it
            return policy(obs)
        require(infos or not roster.needs_infos, "the action masks are in the infos: call policy(obs, infos)")
        rows = observe(roster, obs, infos or {})
        unused = {name: np.zeros(part.shape) for name, part in self.spaces.observation_space.items()}
        can_act = [agent for agent in obs if rows["alive"][roster.row(agent)]]  # an empty mask allows nothing
        return roster.actions(policy(unused | rows), can_act)


def load_policy(
    path: str | Path, args_type: type[ArgsT], build: Callable[[Spaces, ArgsT], nn.Module]
) -> Policy:
    saved = read_checkpoint(path)
    spaces = Spaces(**saved["spaces"])
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
            network = build(spaces, stored_args(args_type, saved["args"]))
        network.load_state_dict(saved["policy"])
    except (TypeError, RuntimeError) as error:
        raise BadInput(f"{path} does not fit this script: use the {saved['algo']}.py it came from") from error
    return (TeamPolicy if spaces.team else Policy)(network, spaces)


def play(
    env: Env, policy: Any, seed: int, first: bool = True
) -> Iterator[tuple[Any, Any, float, Any, bool, bool]]:
    """One episode as raw (obs, action, reward, next_obs, terminated, truncated), cut off if it never ends.

    Only the `first` of a series is reset with its seed, since a seed rewinds an environment that walks
    through data. The others get theirs through `np_random`, so that none depends on those before it.
    """
    limited = any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(env))
    generator = None if first else getattr(env.unwrapped.np_random, "bit_generator", None)
    if isinstance(generator, np.random.PCG64):
        generator.state = np.random.PCG64(seed).state
    isolated = Isolated(env)
    obs, _ = isolated.reset(seed, first)
    policy.reset()
    for length in itertools.count(1):
        action = policy(obs)
        obs = obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)  # step may overwrite it
        next_obs, reward, terminated, truncated, _ = isolated.step(action)
        if length == LONGEST_EPISODE and not (terminated or limited):
            say(f"An episode was cut off after {length:,} steps; --max-episode-steps sets another limit.")
            truncated = True
        yield obs, action, as_float(reward), next_obs, bool(terminated), bool(truncated)
        if terminated or truncated:
            return
        obs = next_obs
