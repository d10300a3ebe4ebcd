"""What an environment carries from one episode to the next, as plain values. It is never pickled.

A layer with a `state_dict` says that itself. Otherwise it is the plain attributes and the random generators
of the layer and of the objects that it holds.
"""

import contextlib
import math
import random
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from plainrun.arrays import Env
from plainrun.errors import BadInput

SCALARS = {int, float, bool, str, bytes, type(None)}
CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
GENERATORS = np.random.Generator, np.random.RandomState, random.Random
# An attribute with more items than this counts as data, not state. 64 bytes of an array are one item.
AT_EACH_EPISODE, AT_EACH_SAVE = 1_000, 100_000
MUTABLE = {"array", "tensor", "dict", "list", "set", "deque"}
DEEPEST = 2  # objects between a layer and an attribute

Snapshot = dict[str, tuple[Any, Any]]  # each attribute's object and its frozen value, by its path


class NotPlain(Exception):
    pass


def freeze(value: Any, room: float = math.inf) -> Any:
    """A copy that `==` compares and a checkpoint can hold. All but a scalar is a tuple led by its kind."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in "biufcmMU" or value.nbytes > 64 * room:
            raise NotPlain
        return "array" if kind is np.ndarray else "number", value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict) or kind in CONTAINERS.values():
        if len(value) > room or room < 1:
            raise NotPlain
        share = room / max(len(value), 2)
        if isinstance(value, dict):
            return "dict", [(freeze(key, share), freeze(item, share)) for key, item in value.items()]
        return kind.__name__, [freeze(item, share) for item in value], getattr(value, "maxlen", None)
    if kind is np.random.Generator:
        return "generator", freeze(value.bit_generator.state)
    if kind is np.random.RandomState:
        return "generator", freeze(value.get_state(legacy=False))
    if kind is random.Random:
        return "generator", freeze(value.getstate())
    if (torch := sys.modules.get("torch")) and kind is torch.Generator:
        return "generator", freeze(value.get_state())
    if torch and kind is torch.Tensor:
        return "tensor", freeze(value.numpy(force=True), room)
    if kind.__name__ == "ALEInterface":  # an Atari console, whose generator decides the sticky actions
        return "generator", value.cloneState(include_rng=True).serialize()
    raise NotPlain


def thaw(frozen: Any) -> Any:
    match frozen:
        case ("array" | "number") as kind, dtype, shape, data:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case "dict", items:
            return {thaw(key): thaw(item) for key, item in items}
        case "tensor", array:
            return sys.modules["torch"].from_numpy(thaw(array))
        case "generator", state:
            raise NotPlain(state)  # it can only be put into another of its kind
        case kind, items, maxlen:
            return deque(map(thaw, items), maxlen) if kind == "deque" else CONTAINERS[kind](map(thaw, items))
    return frozen


def overwrite(target: Any, frozen: Any) -> None:
    """Give an object its saved content, so that whatever else refers to it sees that too."""
    if frozen[0] == "generator":
        state = thaw(frozen[1])
        if isinstance(target, np.random.Generator):
            target.bit_generator.state = state
        elif isinstance(target, random.Random):
            target.setstate(state)
        elif isinstance(state, bytes):
            target.restoreState(type(target.cloneState())(state))
        else:
            target.set_state(state)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(thaw(frozen))
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(thaw(frozen))
    else:
        target[...] = thaw(frozen)


def layers(env: Env) -> list[Env]:
    """The environment and its wrappers, innermost first."""
    return [*layers(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def has_state_dict(holder: Any) -> bool:
    return (
        isinstance(holder, gym.Env) and hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    )


def attributes(holder: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any, str, Any]]:
    """(path, holder, name, value) for each attribute that may be state."""
    only_generators = has_state_dict(holder) or isinstance(holder, gym.Space)
    for name, value in vars(holder).items():
        kind = type(value)
        if kind in SCALARS or not hasattr(value, "__dict__") or isinstance(value, (dict, *GENERATORS)):
            if not only_generators or isinstance(value, GENERATORS):
                yield f"{path}.{name}", holder, name, value
        elif depth < DEEPEST and id(value) not in seen and not (only_generators or callable(value)):
            seen.add(id(value))
            if kind.__module__ == "torch":
                yield f"{path}.{name}", holder, name, value
            elif kind.__module__.partition(".")[0] not in sys.stdlib_module_names and name != "spec":
                yield from attributes(value, f"{path}.{name}", seen, depth + 1)


def places(env: Env) -> Iterator[tuple[str, Any, str, Any]]:
    seen = set(map(id, layers(env)))
    for number, layer in enumerate(layers(env)):
        yield from attributes(layer, str(number), seen)


def take_snapshot(env: Env, room: int) -> Snapshot:
    snapshot: Snapshot = {}
    for path, _, _, value in places(env):
        try:
            snapshot[path] = value, freeze(value, room)
        except NotPlain:
            continue
    for number, layer in enumerate(layers(env)):
        if has_state_dict(layer):
            try:
                snapshot[str(number)] = None, freeze(layer.state_dict())  # type: ignore[attr-defined]
            except NotPlain:
                plain = "numbers, text, arrays, tensors, and lists and dicts of these"
                raise BadInput(f"the state_dict of {type(layer).__name__} may hold only {plain}") from None
    return snapshot


def changes(snapshot: Snapshot, baseline: Snapshot) -> dict[str, tuple[bool, Any]]:
    """What differs from the baseline, and whether it was changed in place.

    Leaving the rest alone keeps a new process's own ports, folders and handles.
    """
    changed = {}
    for path, (value, frozen) in snapshot.items():
        original, first = baseline.get(path, (None, NotPlain))
        if frozen != first:
            changed[path] = value is original and isinstance(frozen, tuple) and frozen[0] in MUTABLE, frozen
    return changed


def restore_snapshot(env: Env, saved: dict[str, tuple[bool, Any]], baseline: Snapshot) -> None:
    """Undo what has changed since the baseline, and make the saved changes."""
    wanted = {path: (False, frozen) for path, (_, frozen) in baseline.items()} | saved
    current, holders = take_snapshot(env, AT_EACH_SAVE), {}
    for path, holder, _, _ in places(env):
        holders[path.rpartition(".")[0]] = holder
    for path, (in_place, frozen) in wanted.items():
        value, now = current.get(path, (None, NotPlain))
        owner, _, name = path.rpartition(".")
        if frozen == now:
            continue
        if not owner:
            layers(env)[int(name)].load_state_dict(thaw(frozen))  # type: ignore[attr-defined]
        elif value is not None and isinstance(frozen, tuple) and (in_place or frozen[0] == "generator"):
            with contextlib.suppress(NotPlain):
                overwrite(value, frozen)
        elif owner in holders:
            with contextlib.suppress(NotPlain):
                vars(holders[owner])[name] = thaw(frozen)
