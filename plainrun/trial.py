"""One reset and one step before a run starts, to name the faults that would spoil it."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence

from plainrun.arrays import Env, as_float
from plainrun.errors import BadInput, raised_by_users_code, require
from plainrun.isolation import Isolated, build_apart
from plainrun.masks import ActionMask, offers_mask
from plainrun.snapshots import AT_EACH_SAVE, changes, kind_of, layers, restore_snapshot, take_snapshot

INTERFACE = (
    "Gymnasium's reset(self, *, seed=None, options=None) returns (obs, info), and its step returns "
    "(obs, reward, terminated, truncated, info), with one number as reward and a dict as info"
)


class Trial(NamedTuple):
    observations: list[Any]  # before and after the step; with their masks, if those are to be obeyed
    mask_offered: bool


def try_env(env: Env, obey_mask: bool) -> Trial:
    isolated = Isolated(env)
    try:
        obs, info = isolated.reset(seed=0)
        require(isinstance(info, Mapping) or info in (None, [], ()), f"reset gave no info: {INTERFACE}")
        offered, action = offers_mask(env, obs, info), plain_action(env.action_space)
        if offered and obey_mask:
            isolated.env = masked = ActionMask(env)
            obs, _ = masked.with_mask(obs, info, ended=False)
            action = masked.first_legal_action(obs["action_mask"])
        first = copy.deepcopy(obs)
        obs, reward, terminated, truncated, info = isolated.step(action)
        require(isinstance(info, Mapping), f"step gave {info!r} as info: {INTERFACE}")
        as_float(reward), bool(terminated), bool(truncated)  # each raises unless it is a single number
    except (TypeError, ValueError) as error:
        if raised_by_users_code(error):
            raise
        raise BadInput(f"the environment's first reset or step failed: {error}\n{INTERFACE}.") from error
    return Trial([first, copy.deepcopy(obs)], offered)


def plain_action(space: Any) -> Any:
    """The middle of a Box, or else the first choice."""
    if isinstance(space, Box):
        low, high = space.low.astype(float), space.high.astype(float)
        bounded = np.maximum(-low, high) < 1e30
        middle = (np.where(bounded, low, 0) + np.where(bounded, high, 0)) / 2
        return np.asarray(middle.clip(low, high), space.dtype)
    action = np.full(space.shape, getattr(space, "start", 0), space.dtype)
    return action if action.ndim else action.item()


def require_no_learning_wrapper(env: Env) -> None:
    """What such a wrapper learns in training would reach neither evaluation nor the saved policy."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
            learns = layer.update_running_mean
        else:
            own = not type(layer).__module__.startswith("gymnasium.")
            learns = own and isinstance(layer, gym.Wrapper) and learns_from_observations(layer)
        require(not learns, learning_wrapper(layer))


def learning_wrapper(wrapper: Any) -> str:
    fault = f"{type(wrapper).__name__} learns as it runs, so a saved policy would be scored without that"
    return f"{fault}:\nremove the wrapper, as the scripts normalise by themselves."


class StandIn(gym.Wrapper[Any, Any, Any, Any]):
    """Shows made-up observations, and leaves the environment under it alone."""

    def __init__(self, env: Env, seed: int) -> None:
        super().__init__(env)
        self.shown = copy.deepcopy(env.observation_space)
        self.shown.seed(seed)

    def reset(self, **kwargs: Any) -> Any:
        return self.shown.sample(), {}

    def step(self, action: Any) -> Any:
        return self.shown.sample(), 0.0, False, False, {}


def learns_from_observations(wrapper: Any) -> bool:
    """Whether an episode starts differently after the wrapper has seen other observations, chance aside."""
    inner, before = wrapper.env, take_snapshot(wrapper, AT_EACH_SAVE)

    def first_observation_after_samples(seed: int) -> Any:
        wrapper.env = StandIn(inner, seed)
        for _ in range(5):
            wrapper.step(plain_action(wrapper.action_space))
        wrapper.env = inner
        learned = changes(take_snapshot(wrapper, AT_EACH_SAVE), before)
        kept = {path: change for path, change in learned.items() if kind_of(change[1]) != "generator"}
        restore_snapshot(wrapper, kept, before)
        wrapper.env = StandIn(inner, 2)
        return copy.deepcopy(wrapper.reset(seed=0)[0])

    results = []
    for seed in (0, 1, 0):  # the third tells whether the same samples give the same start
        try:
            with np.errstate(all="ignore"):
                results.append(build_apart(0, functools.partial(first_observation_after_samples, seed)))
        except Exception:  # a wrapper need not take observations that its environment never gives
            return False
        finally:
            wrapper.env = inner
            restore_snapshot(wrapper, {}, before)
    return data_equivalence(results[0], results[2]) and not data_equivalence(results[0], results[1])
