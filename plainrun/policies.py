"""Trained policies: loading them, playing them, and starting from them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from plainrun.arrays import Env, as_float
from plainrun.copies import Isolated
from plainrun.errors import BadInput, require, say
from plainrun.files import read_checkpoint
from plainrun.flags import ArgsT, RunArgs, complete_flags, differences, stored_args
from plainrun.spaces import Spaces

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
        with torch.inference_mode():
            action = choose(torch.from_numpy(self.spaces.encode(obs)[None]).to(self.device))
        return self.spaces.split(self.spaces.decode(action.numpy(force=True)))[0]

    def reset(self) -> None:
        """Call at the start of each episode, so that a recurrent policy forgets the last one."""
        if hasattr(self.network, "reset"):
            self.network.reset()


def load_policy(
    path: str | Path, args_type: type[ArgsT], build: Callable[[Spaces, ArgsT], nn.Module]
) -> Policy:
    saved = read_checkpoint(path)
    spaces = Spaces(*saved["spaces"])
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
            network = build(spaces, stored_args(args_type, saved["args"]))
        network.load_state_dict(saved["policy"])
    except (TypeError, RuntimeError) as error:
        raise BadInput(f"{path} does not fit this script: use the {saved['algo']}.py it came from") from error
    return Policy(network, spaces)


def load_networks(source: Any, args: RunArgs, spaces: Spaces, state: dict[str, Any], policy: Any) -> None:
    """Give the networks and normalisers in `state` the weights that they have in another run."""
    saved = read_checkpoint(source)
    theirs = Spaces(*saved["spaces"])
    for aspect in ("obs_shape", "columns", "action_size", "choices"):
        old, new = getattr(theirs, aspect), getattr(spaces, aspect)
        require(old == new, f"--init {source} has other spaces than {args.env}: {aspect} {old}, not {new}")
    networks = {name: item for name, item in state.items() if isinstance(item, nn.Module)}
    if "state" not in saved:  # a policy alone, which is also its target network's start
        networks = {name: item for name, item in networks.items() if type(item) is type(policy)}
        saved["state"] = dict.fromkeys(networks, saved["policy"])
    for name, network in list(networks.items()):
        try:
            weights = saved["state"][name]
            if hasattr(network, "discounted_sum"):  # the sums belong to the other run's episodes
                weights = weights | {"discounted_sum": network.discounted_sum}
            network.load_state_dict(weights)
        except (KeyError, RuntimeError) as error:
            if hasattr(network, "discounted_sum"):  # only one of the runs uses it
                del networks[name]
                continue
            old = complete_flags(type(args), saved["args"])
            flags = differences(old, args, ignored={"init", *vars(RunArgs())})
            had = f"That run of {saved['algo']}.py had {flags or 'the same flags'}."
            raise BadInput(f"--init {source} has no {name!r} that fits this run's.\n{had}") from error
    say(f"Loaded {', '.join(networks)} from {source}, at its step {saved['step']:,}.")


def play(env: Env, policy: Any, seed: int) -> Iterator[tuple[Any, Any, float, Any, bool, bool]]:
    """One episode as raw (obs, action, reward, next_obs, terminated, truncated), cut off if it never ends."""
    env = Isolated(env)
    layer: Env = env
    while isinstance(layer, gym.Wrapper) and not isinstance(layer, gym.wrappers.TimeLimit):
        layer = layer.env
    obs, _ = env.reset(seed=seed)
    policy.reset()
    for length in itertools.count(1):
        action = policy(obs)
        obs = obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)  # step may overwrite it
        next_obs, reward, terminated, truncated, _ = env.step(action)
        if length == LONGEST_EPISODE and not (terminated or isinstance(layer, gym.wrappers.TimeLimit)):
            say(f"An episode was cut off after {length:,} steps; --max-episode-steps sets another limit.")
            truncated = True
        yield obs, action, as_float(reward), next_obs, bool(terminated), bool(truncated)
        if terminated or truncated:
            return
        obs = next_obs
