"""Numbers as environments give them."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from plainrun.errors import RunFailed

Array = np.ndarray[Any, np.dtype[Any]]
Env = gym.Env[Any, Any]


def as_float(reward: Any) -> float:
    return float(reward if isinstance(reward, float) else np.asarray(reward).item())  # some give an array


def check_finite(name: str, value: Array | float, step: int) -> None:
    if isinstance(value, np.ndarray):  # on a small array, counting is quicker than all()
        finite = value.dtype.kind != "f" or np.count_nonzero(np.isfinite(value)) == value.size
    else:
        finite = math.isfinite(value)
    if not finite:
        raise RunFailed(f"non-finite {name} at step {step}; any last.pt is the last good checkpoint")
