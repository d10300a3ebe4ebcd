"""envpool behind Stable-Baselines3's interface. It must not import common.py."""

from typing import Any

import envpool
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize


class Pool(VecEnv):
    def __init__(self, name: str, copies: int, seed: int) -> None:
        self.pool = envpool.make_gymnasium(
            name.removeprefix("envpool:"), num_envs=copies, seed=seed, num_threads=1
        )
        super().__init__(copies, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: Any) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        ended = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in ended]
        for row in np.flatnonzero(ended):
            infos[row] = {"terminal_observation": obs[row].copy(), "TimeLimit.truncated": truncated[row]}
        if ended.any():
            obs[ended] = self.pool.reset(options={"reset_mask": ended})[0]
        return obs, reward, ended, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.pool, attr_name)] * self.num_envs

    def unused(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    close = set_attr = env_method = env_is_wrapped = unused


def normalized(name: str, copies: int, seed: int, gamma: float) -> VecNormalize:
    """With observations and rewards normalised, as ppo.py has them."""
    return VecNormalize(Pool(name, copies, seed), gamma=gamma)
