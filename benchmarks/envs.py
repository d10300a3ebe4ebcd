"""Environments that the suites need and Gymnasium lacks. Use them as --env benchmarks.envs:NAME."""

from typing import Any

import gymnasium as gym


def cartpole_without_velocities(**kwargs: Any) -> gym.Env[Any, Any]:
    """CartPole-v1 showing only the cart's position and the pole's angle, so that a policy needs memory."""
    env = gym.make("CartPole-v1", **kwargs)
    assert isinstance(env.observation_space, gym.spaces.Box)
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)
