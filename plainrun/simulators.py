"""Batched simulators, whose many ways to end an episode become one."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from plainrun.arrays import Array
from plainrun.batches import Infos, first_leaf, is_tensor, map_leaves, numpy_copy, patched, select
from plainrun.errors import require
from plainrun.isolation import build_apart
from plainrun.snapshots import layers


def is_batched(source: Any) -> bool:
    """Whether a class or a function makes a simulator. A function says so with a parameter `num_envs`."""
    if isinstance(source, type) and issubclass(source, gym.Env | VectorEnv):
        return issubclass(source, VectorEnv)
    with suppress(TypeError, ValueError):  # an id, or a compiled class
        return "num_envs" in inspect.signature(source).parameters
    return False


class Stepped(NamedTuple):
    obs: Any  # at an episode's end, its last observation
    reward: Array
    terminated: Array
    truncated: Array
    infos: Infos


class Simulator:
    """A VectorEnv that speaks NumPy. After `step` and `restart`, `obs` and `infos` are what it shows now."""

    obs: Any
    infos: Infos
    age: Array  # each copy's steps since its episode began

    def __init__(self, env: Any, name: str, count: int, limit: int | None) -> None:
        require(isinstance(env, VectorEnv), f"{name} takes num_envs, so it must return a gymnasium VectorEnv")
        needed = "num_envs", "single_observation_space", "single_action_space"
        require(all(hasattr(env, key) for key in needed), f"{name} must set {', '.join(needed)}")
        require(env.num_envs == count, f"{name} was given num_envs={count}, and has {env.num_envs} copies")
        self.env, self.name, self.count, self.limit = env, name, count, limit
        self.device: Any = None  # of its tensors, if it gives those
        self.has_mask_method = self.has("action_masks")
        self.waiting = np.zeros(count, bool)  # the copies that have ended, and that it has not reset
        # ALE's metadata is shared between its instances.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = mode and AutoresetMode(mode)
        # The time limit, if it is known.
        self.longest: int | None = limit or getattr(env.unwrapped, "max_episode_steps", None)

    def has(self, name: str) -> bool:
        if any(hasattr(layer, name) for layer in layers(self.env)):
            return True
        return hasattr(self.env.unwrapped, "call") and self.env.unwrapped.call("has_wrapper_attr", name)[0]

    def call_all(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """One result from a method of the simulator, or one from each copy that Gymnasium's vectors hold."""
        require(self.has(name), f"the environment has no method {name!r}")
        for layer in reversed(layers(self.env)):
            if hasattr(layer, name):
                return [self.ask(getattr(layer, name), *args, **kwargs)]
        return list(self.env.unwrapped.call(name, *args, **kwargs))

    def ask(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Scripts act in inference mode, and a tensor made there could not be changed outside it."""
        if not (torch := sys.modules.get("torch")):
            return method(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return method(*args, **kwargs)

    def as_it_likes(self, array: Array) -> Any:
        if self.device is None:
            return array.copy()
        return self.ask(sys.modules["torch"].tensor, array, device=self.device)

    def read(self, obs: Any, info: Any) -> tuple[Any, dict[str, Any]]:
        require(isinstance(info, Mapping), f"{self.name} must give one dict of arrays as info")
        if self.has_mask_method:
            masks = [numpy_copy(mask) for mask in self.call_all("action_masks")]
            info = {"action_mask": np.reshape(masks, (self.count, -1))} | dict(info)
        return map_leaves(numpy_copy, obs), map_leaves(numpy_copy, info)

    def reset(self, seed: int | None) -> None:
        def reset() -> Any:
            return self.ask(self.env.reset, seed=seed)

        obs, info = reset() if seed is None else build_apart(seed, reset)
        self.device = first_leaf(obs).device if is_tensor(first_leaf(obs)) else None
        self.obs, info = self.read(obs, info)
        self.infos, self.age = Infos(info, self.count), np.zeros(self.count, int)

    def step(self, actions: Array) -> Stepped:
        obs, *numbers, info = self.ask(self.env.step, self.as_it_likes(actions))
        reward, terminated, truncated = (np.ravel(numpy_copy(array)) for array in numbers)
        each = len(reward) == len(terminated) == len(truncated) == self.count
        require(each, f"{self.name} must give one reward, terminated and truncated for each copy")
        terminated, truncated = terminated.astype(bool), truncated.astype(bool)
        self.obs, info = self.read(obs, info)
        final_obs = info.pop("final_obs", info.pop("final_observation", None))
        final_info = info.pop("final_info", None)
        self.infos, self.age = Infos(info, self.count), self.age + 1
        obs, infos, self.waiting = self.obs, self.infos, terminated | truncated
        ended = self.waiting.copy()
        if ended.any() and final_obs is not None:  # it has begun their next episodes already
            if final_info is None:
                final_info = {key: value for key, value in info.items() if key != "action_mask"}
            obs = patched(obs, ended, self.stacked(final_obs))
            infos, self.waiting[:] = Infos(info, self.count, ended, final_info), False
            self.age[ended] = 0
        elif ended.any():
            lost = self.mode == AutoresetMode.SAME_STEP
            require(not lost, f'{self.name} ended an episode without its last observation, info["final_obs"]')
        if self.limit:
            late = (self.age >= self.limit) & ~ended
            truncated, self.waiting = truncated | late, self.waiting | late
        return Stepped(obs, reward.astype(np.float64), terminated, truncated, infos)

    def stacked(self, final_obs: Any) -> Any:
        """Gymnasium's own vectors give an array of objects, with None for a copy that goes on."""
        if not (isinstance(final_obs, np.ndarray) and final_obs.dtype.hasobject):
            return final_obs
        space, rows = self.env.single_observation_space, [obs for obs in final_obs if obs is not None]
        empty: Any = create_empty_array(space, len(rows))
        return concatenate(space, rows, empty)

    def partial_reset(self, where: Array, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        return self.read(*self.ask(self.env.reset, seed=seed, options={"reset_mask": where.copy()}))

    def restart(self) -> None:
        """Reset the copies that wait for it. Left to the next step, that would be a false transition."""
        if (where := self.waiting).any():
            obs, info = self.partial_reset(where)
            self.obs, self.age = patched(self.obs, where, obs), np.where(where, 0, self.age)
            self.infos = Infos(self.infos.info, self.count, where, info)

    def obeys_reset_mask(self, some_actions: Callable[[], Array]) -> bool:
        """Some simulators ignore it, and reset every copy."""
        others = np.arange(self.count) > 0

        def same(obs: Any, other_obs: Any) -> bool:
            obs, other_obs = select((obs, other_obs), others, self.count)
            return data_equivalence(obs, other_obs, exact=True)

        self.reset(seed=0)
        first = self.obs
        self.step(some_actions())
        try:
            after, _ = self.partial_reset(~others)
        except (TypeError, ValueError, KeyError, NotImplementedError):
            return False
        if len(first_leaf(after)) == 1 or same(after, self.obs):
            return True
        # It may only have drawn its sensors' noise again. If not, the seed will bring back the first rows.
        self.reset(seed=0)
        repeatable = same(self.obs, first)
        self.step(some_actions())
        return repeatable and not same(build_apart(0, lambda: self.partial_reset(~others, 0))[0], first)

    def close(self) -> None:
        self.env.close()


class SingleCopy(gym.Env[Any, Any]):
    """A simulator of one copy as an ordinary environment, for the tools that play an episode at a time."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, env = simulator, simulator.env
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata, self.render_mode = dict(env.metadata), env.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.simulator.reset(seed)
        self.np_random = self.simulator.env.unwrapped.np_random  # through which later episodes are seeded
        return select(self.simulator.obs, 0, 1), self.simulator.infos[0]

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, infos = self.simulator.step(
            np.asarray([action], self.action_space.dtype)
        )
        return select(obs, 0, 1), reward.item(), terminated.item(), truncated.item(), infos[0]

    def render(self) -> Any:
        frames = numpy_copy(self.simulator.env.render())
        return frames[0] if np.ndim(frames) == 4 else frames

    def close(self) -> None:
        self.simulator.close()
