"""A batched simulator as Copies. It declares how it ends an episode, and is taken at its word."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Tuple
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from plainrun.adapters.batches import Infos, first_leaf, map_leaves, numpy_copy, patched
from plainrun.adapters.pools import EnvPool
from plainrun.copies import Copies, build_apart, episode_seed
from plainrun.environments import Blueprint, building, find_env, layers, name_of, takes
from plainrun.errors import BadInput, require
from plainrun.lasting import Lasting, freeze, has_state_dict, is_tensor
from plainrun.spaces import Array

FLAGS = "idle", "ended", "opening", "age"  # what a Simulator knows of each copy's episode


class Simulator(Copies):
    """A VectorEnv that speaks NumPy. Nothing here loops over the copies.

    Unless it resets copies on request, one whose episode is over is `idle` until the simulator resets it.
    """

    batched = True
    age: Array  # of each copy's episode
    opening: Array  # whether that began with a reset of all the copies
    ended: Array  # whether the simulator will reset the copy in its next step
    renewed: Array  # whether it has done so in its latest
    obs: Any
    infos: Infos

    def __init__(self, blueprint: Blueprint, seed: int | None, count: int, index: int) -> None:
        self.blueprint, self.seed, self.index, self.name = blueprint, seed, index, name_of(blueprint.env)
        require("num_envs" not in blueprint.env_kwargs, "--num-envs sets num_envs: drop it from --env-kwargs")
        self.open(count)

    def __len__(self) -> int:
        return self.count

    def open(self, count: int) -> None:
        self.count, self.limit = count, self.blueprint.max_episode_steps
        seed = episode_seed("train", self.seed or 0, self.index)
        self.env = env = self.build() if self.seed is None else build_apart(seed, self.build)
        needed = "num_envs", "single_observation_space", "single_action_space"
        require(all(hasattr(env, key) for key in needed), f"{self.name} must set {', '.join(needed)}")
        require(
            env.num_envs == count, f"{self.name} was given num_envs={count}, and has {env.num_envs} copies"
        )
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        # ALE's metadata is shared between its instances.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = mode and AutoresetMode(mode)
        self.staggers = self.mode != AutoresetMode.DISABLED and not self.limit
        self.longest = self.blueprint.max_episode_steps or getattr(env.unwrapped, "max_episode_steps", None)
        self.limited, self.has_mask_method = bool(self.longest), self.has("action_masks")
        if isinstance(env, EnvPool):
            self.clips_rewards, self.stacked, self.privileged = env.atari, env.atari, env.privileged
        self.lasting: Lasting | None = None
        self.latest_changes: dict[str, Any] = {}

    def build(self) -> Any:
        """One that can take the time limit is given it."""
        source = find_env(self.blueprint.env)
        with building(self.blueprint, source, self.index, {"num_envs": self.count}) as kwargs:
            can_limit = takes(source, "max_episode_steps") or getattr(source, "func", source) is gym.make_vec
            if self.limit and can_limit:
                kwargs["max_episode_steps"], self.limit = self.limit, 0
            env = source(**kwargs)
            is_vector = isinstance(env, VectorEnv)
            require(is_vector, f"{self.name} takes num_envs, so it must return a gymnasium VectorEnv")
            if (kind := type(env.unwrapped)).__module__.startswith("ale_py."):
                from plainrun.adapters.games import with_own_points

                env.close()
                env, self.clips_rewards = with_own_points(kind, lambda: source(**kwargs))
        return env

    def grow_to(self, count: int) -> None:
        if count != len(self):
            self.close()
            self.open(count)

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
            masks = [numpy_copy(mask) for mask in self.call("action_masks")]
            info = {"action_mask": np.reshape(masks, (self.count, -1)), **info}
        return map_leaves(numpy_copy, obs), map_leaves(numpy_copy, info)

    def reset(self, rows: Sequence[int], seed: int | None = None, first: bool = False) -> None:
        where = np.zeros(self.count, bool)
        where[rows] = True
        if first:
            seed = episode_seed("train", self.seed or 0, self.index, 0) if seed is None else seed
            build_apart(seed, lambda: self.reset_all(seed))
        elif self.mode == AutoresetMode.DISABLED:
            obs, info = self.read(*self.ask(self.env.reset, options={"reset_mask": where.copy()}))
            self.obs = patched(self.obs, where, obs)
            self.infos = Infos(self.infos.info, self.count, where, info)
        else:
            self.idle = where & ~self.renewed
            if self.idle.all() and self.ended.all():  # no copy would notice the step that resets them
                self.step(self.actions)
                self.idle = np.zeros(self.count, bool)
            elif self.idle.all():
                self.reset_all(None)
        self.age, self.renewed = np.where(where, 0, self.age), np.zeros(self.count, bool)

    def reset_all(self, seed: int | None) -> None:
        obs, info = self.ask(self.env.reset, seed=seed)
        self.device = first_leaf(obs).device if is_tensor(first_leaf(obs)) else None
        self.obs, info = self.read(obs, info)
        rows = len(first_leaf(self.obs))
        require(rows == self.count, f"{self.name} gave {rows} rows of observations for {self.count} copies")
        self.infos, self.age = Infos(info, self.count), np.zeros(self.count, int)
        self.idle, self.ended = np.zeros((2, self.count), bool)
        self.opening = np.full(self.count, self.staggers)
        self.lasting = self.lasting or Lasting(self.env, self.count)

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, Any]:
        self.actions, by_part = actions, isinstance(self.action_space, Tuple)
        sent = map_leaves(self.as_it_likes, tuple(actions.T) if by_part else actions)
        obs, *numbers, info = self.ask(self.env.step, sent)
        reward, terminated, truncated = (np.ravel(numpy_copy(array)) for array in numbers)
        each = len(reward) == len(terminated) == len(truncated) == self.count
        require(each, f"{self.name} must give one reward, terminated and truncated for each copy")
        terminated, truncated = terminated.astype(bool), truncated.astype(bool)
        last_obs, last_infos = self.note_endings(terminated | truncated, *self.read(obs, info))

        # An opening episode that runs out of time before the others had its clock staggered.
        going_on = self.opening & ~(terminated | truncated)
        self.whole = ~self.idle & ~(self.opening & truncated & going_on.any())
        self.opening, self.age = going_on, self.age + 1
        if self.limit:
            truncated |= self.age >= self.limit
        reward = np.where(self.idle, 0, reward.astype(np.float64))
        return last_obs, reward, terminated & ~self.idle, truncated | self.idle, last_infos

    def note_endings(self, ended: Array, obs: Any, info: dict[str, Any]) -> tuple[Any, Infos]:
        """Gives the observations and infos with which those episodes ended, and the others go on."""
        final_obs = info.pop("final_obs", info.pop("final_observation", None))
        final_info = info.pop("final_info", None)
        self.obs, self.infos = obs, Infos(info, self.count)
        if final_obs is not None and ended.any():  # it has begun their next episodes already
            if final_info is None:
                final_info = {key: value for key, value in info.items() if key != "action_mask"}
            self.renewed = ended
            last_obs = patched(obs, ended, self.stacked_rows(final_obs))
            return last_obs, Infos(info, self.count, ended, final_info)
        if self.mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED) and ended.any():
            fix = 'give info["final_obs"], or declare another metadata["autoreset_mode"]'
            raise BadInput(f"{self.name} ended an episode without its last observation:\n{fix}.")
        self.renewed, self.ended = self.ended, ended & (self.mode == AutoresetMode.NEXT_STEP)
        return obs, self.infos

    def stacked_rows(self, final_obs: Any) -> Any:
        """Gymnasium's own vectors give an array of objects, with None for a copy that goes on."""
        if not (isinstance(final_obs, np.ndarray) and final_obs.dtype.hasobject):
            return final_obs
        rows = [obs for obs in final_obs if obs is not None]
        empty: Any = create_empty_array(self.observation_space, len(rows))
        return concatenate(self.observation_space, rows, empty)

    def has(self, name: str) -> bool:
        if any(hasattr(layer, name) for layer in layers(self.env)):
            return True
        return hasattr(self.env.unwrapped, "call") and self.env.unwrapped.call("has_wrapper_attr", name)[0]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """One result from a method of the simulator, or one from each copy that Gymnasium's vectors hold."""
        require(self.has(name), f"the environment has no method {name!r}")
        for layer in reversed(layers(self.env)):
            if hasattr(layer, name):
                return [self.ask(getattr(layer, name), *args, **kwargs)]
        return list(self.env.unwrapped.call(name, *args, **kwargs))

    def call_first(self, name: str, *args: Any) -> Any:
        return self.call(name, *args)[0]

    def learning_wrappers(self) -> list[str]:
        outer = [it for it in layers(self.env) if isinstance(it, NormalizeObservation | NormalizeReward)]
        if outer or not self.has("update_running_mean"):
            return [type(it).__name__ for it in outer if it.update_running_mean]
        learns = self.call_first("update_running_mean")  # of a wrapper around each copy, maybe in a process
        return ["NormalizeObservation" if self.has("obs_rms") else "NormalizeReward"] if learns else []

    def bookmark(self) -> Any:
        return True  # its episodes cannot be taken back, so they will start anew

    def state_dict(self, bookmark: Any = None) -> dict[str, Any]:
        with suppress(Exception if bookmark else ()):  # type: ignore[arg-type]
            self.latest_changes = self.lasting.changes() if self.lasting else {}
        if bookmark or not has_state_dict(self.env.unwrapped):
            return {"lasting": self.latest_changes}
        infos = {}
        for key in self.infos.names():
            with suppress(TypeError, ValueError):
                infos[key] = freeze(self.infos.get(key))
        return {"lasting": self.latest_changes, "infos": infos} | {name: vars(self)[name] for name in FLAGS}

    def close(self) -> None:
        self.env.close()
