"""A script's state, into a checkpoint and back."""

import copy
import itertools
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plainrun.arrays import check_finite
from plainrun.errors import BadInput, require
from plainrun.snapshots import SCALARS


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    with suppress(ValueError):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float32))
    raise BadInput(f"{name} must be a number, an array or a tensor, not {reprlib.repr(value)}")


def pack(value: Any) -> Any:
    """Anything in a script's state, as the tensors and plain values that `weights_only` loads."""
    value = value.state_dict() if hasattr(value, "state_dict") else value
    if isinstance(value, dict):
        return {pack(key): pack(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(pack, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.require(value, requirements=("C", "W")))  # no copy, and only this slice
    if isinstance(value, Tensor):
        return value.detach().clone()  # a slice would bring its whole storage
    value = value.item() if isinstance(value, np.generic) else value
    require(type(value) in SCALARS, f"cannot checkpoint a {type(value).__name__}")
    return value


def restore(target: Any, saved: Any) -> Any:
    """Undo `pack` in place. Only buffers read straight from the file, which is mapped and not loaded."""
    if hasattr(target, "load_state_dict"):
        target.load_state_dict(
            saved if getattr(target, "copies_what_it_loads", False) else copy.deepcopy(saved)
        )
    elif isinstance(target, Tensor) and target.shape == saved.shape:
        target.detach().copy_(saved)
    elif isinstance(target, np.ndarray) and target.shape == saved.shape:
        target[...] = saved.numpy()
    elif isinstance(target, dict):
        items = {key: restore(target.get(key), item) for key, item in saved.items()}
        target.clear()
        dict.update(target, items)
    elif isinstance(target, list | tuple):
        parts = list(map(restore, itertools.chain(target, itertools.repeat(None)), saved))
        if isinstance(target, tuple):
            return tuple(parts)
        target[:] = parts
    else:
        return saved.numpy().copy() if isinstance(target, np.ndarray) else copy.deepcopy(saved)
    return target


def require_restorable(state: dict[str, Any]) -> None:
    for name, item in state.items():
        mutable = hasattr(item, "state_dict") or isinstance(item, Tensor | np.ndarray | list | dict)
        require(mutable, f"state[{name!r}] cannot be restored in place: keep it in a dict or a tensor")


def restore_state(state: dict[str, Any], saved: dict[str, Any], folder: Path) -> None:
    for name, item in state.items():
        try:
            if restore(item, saved[name]) is not item:
                raise ValueError("its shape has changed")
        except (KeyError, ValueError, RuntimeError) as error:
            if getattr(item, "runs_users_code", False):  # so the exception is the environment's own
                raise
            raise BadInput(f"{name!r} does not fit: use the script in {folder}/source") from error


def check_weights(state: dict[str, Any], step: int) -> None:
    for name, item in state.items():
        for weight in item.state_dict().values() if isinstance(item, nn.Module) else [item]:
            if isinstance(weight, Tensor):
                check_finite(f"weight in {name}", weight.numpy(force=True), step)
