"""What a batched simulator gives: dicts and tuples of arrays, which have a row for each copy."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from plainrun.arrays import Array
from plainrun.errors import require
from plainrun.gym_spaces import categories, is_category


def map_leaves(function: Callable[..., Any], batch: Any, *others: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, batch[key], *(other[key] for other in others)) for key in batch}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(batch, *others, strict=True))
    return function(batch, *others)


def first_leaf(batch: Any) -> Any:
    if isinstance(batch, Mapping | tuple):
        return first_leaf(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))
    return batch


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))  # a worker has no torch


def numpy_copy(leaf: Any) -> Any:
    """Always a copy: simulators reuse their arrays."""
    leaf = leaf.numpy(force=True) if is_tensor(leaf) else leaf
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def select(batch: Any, rows: Any, count: int) -> Any:
    """Some of `count` rows. An array of another length stays whole: it has those alone, or is no copy's."""
    return map_leaves(lambda leaf: leaf[rows] if getattr(leaf, "shape", ())[:1] == (count,) else leaf, batch)


def patched(batch: Any, where: Array, newer: Any) -> Any:
    """A copy whose rows `where` come from a newer batch, which has either all rows or only those."""

    def patch(leaf: Array, rows: Array) -> Array:
        leaf = leaf.copy()
        leaf[where] = rows
        return leaf

    return map_leaves(patch, batch, select(newer, where, len(where)))


def flatten(space: Any, batch: Any, count: int) -> Array:
    """`gymnasium.spaces.flatten` of every row at once."""
    if isinstance(space, Dict | Tuple):
        parts = space.items() if isinstance(space, Dict) else enumerate(space)
        return np.concatenate([flatten(part, batch[key], count) for key, part in parts], 1)
    batch = np.asarray(batch)
    fits = batch.shape[:1] == (count,) and batch.size == count * math.prod(space.shape)
    require(fits, f"observations of shape {batch.shape} are not {count} rows of shape {space.shape}")
    batch = batch.reshape(count, -1)
    if not isinstance(space, Discrete | MultiDiscrete):
        return np.asarray(batch)
    require(is_category(space, batch).all(), f"an observation is not in {space}")
    sizes, starts = categories(space)
    one_hot = np.zeros((count, sizes.sum()), np.float32)
    np.put_along_axis(one_hot, (batch - starts + sizes.cumsum() - sizes).astype(int), 1, axis=1)
    return one_hot


def without_absent(info: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium adds `_key` to a batched info, to mark the copies that gave `key`."""
    given = {key: value for key, value in info.items() if str(key)[:1] != "_" and info.get(f"_{key}", True)}
    return {key: without_absent(value) if isinstance(value, dict) else value for key, value in given.items()}


class Infos(Sequence[dict[str, Any]]):
    """A batched info as a dict for each copy, made only when asked for. Rows `where` come from `newer`."""

    def __init__(self, info: dict[str, Any], count: int, where: Array | None = None, newer: Any = None):
        self.info, self.copies = info, count
        self.where = np.zeros(count, bool) if where is None else where
        self.newer = {} if where is None else select(newer, where, count)

    @functools.cached_property
    def ranks(self) -> Array:
        return self.where.cumsum()

    def __len__(self) -> int:
        return self.copies

    def __getitem__(self, index: Any) -> Any:
        if not self.where[index]:
            return without_absent(select(self.info, index, len(self)))
        return without_absent(select(self.newer, self.ranks[index] - 1, self.ranks[-1]))

    def names(self) -> list[str]:
        return list(self.info | self.newer)

    def column(self, key: str, missing: int) -> Array | None:
        """One key's values for all copies, or None if none has it."""

        def values(info: dict[str, Any]) -> Any:
            found = np.array(info.get(key, missing))
            if f"_{key}" in info:
                found[~info[f"_{key}"]] = missing
            return found

        if key not in self.names():
            return None
        older, newer = values(self.info), values(self.newer)
        row_shape = max(older.shape[1:], newer.shape[1:])
        column = np.full((len(self), *row_shape), older, np.result_type(older, newer))
        column[self.where] = newer
        return column
