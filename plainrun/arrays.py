"""Numbers as environments and scripts give them."""

import math
import reprlib
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from plainrun.errors import BadInput, RunFailed

Array = np.ndarray[Any, np.dtype[Any]]
Env = gym.Env[Any, Any]


def as_float(reward: Any) -> float:
    return float(reward if isinstance(reward, float) else np.asarray(reward).item())  # some give an array


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    with suppress(ValueError):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float32))
    raise BadInput(f"{name} must be a number, an array or a tensor, not {reprlib.repr(value)}")


def check_finite(name: str, value: Array | float, step: int) -> None:
    if isinstance(value, np.ndarray):  # on a small array, counting is quicker than all()
        finite = value.dtype.kind != "f" or np.count_nonzero(np.isfinite(value)) == value.size
    else:
        finite = math.isfinite(value)
    if not finite:
        raise RunFailed(f"non-finite {name} at step {step}; any last.pt is the last good checkpoint")
