"""What Stable-Baselines3 needs to do the same work on images as our scripts. It must not import common.py."""

import importlib
from typing import Any

import gymnasium as gym
from torch import Tensor, nn


def atari(name: str) -> gym.Env[Any, Any]:
    """Gymnasium's preprocessing, as our scripts have it, so that a step costs both sides the same."""
    importlib.import_module("ale_py")
    game = gym.make(name, frameskip=1, disable_env_checker=True)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(game), 4)


def minatar(name: str) -> gym.Env[Any, Any]:
    if name not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    return gym.make(name, disable_env_checker=True)


class MinAtarFeatures(nn.Module):
    """Our scripts' layers for a small grid, as a features extractor. NatureCNN needs a larger image."""

    def __init__(self, observation_space: gym.spaces.Box, features_dim: int) -> None:
        super().__init__()
        self.features_dim = features_dim
        height, width, channels = observation_space.shape
        self.convolution = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(16 * (height - 2) * (width - 2), features_dim), nn.ReLU())

    def forward(self, obs: Tensor) -> Tensor:
        features: Tensor = self.linear(self.convolution(obs.permute(0, 3, 1, 2)))
        return features
