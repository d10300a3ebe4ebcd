"""What an environment carries from one episode to the next, as plain values. It is never pickled.

A layer with a `state_dict` says that itself. Otherwise it is the plain attributes of the layer and of the
objects that it holds. Random generators are always kept, and are looked for further down.
"""

import functools
import marshal
import math
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from plainrun.arrays import Env
from plainrun.errors import BadInput

SCALARS = {int, float, bool, str, bytes, type(None)}
CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
DICTS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict}  # a defaultdict, by its factory:
DICTS |= {kind.__name__: functools.partial(defaultdict, kind) for kind in (int, float, list, set)}
# An attribute with more items than this counts as data, not state. 64 bytes of an array are one item.
AT_EACH_EPISODE, AT_EACH_SAVE = 1_000, 100_000
MUTABLE = {"array", "tensor", "dict", "list", "set", "deque"}
DEEPEST, DEEPEST_GENERATOR = 2, 5  # objects between a layer and an attribute
WIDEST = 100  # items of a container that is searched for generators
NO_PLAIN_ATTRIBUTES = gym.Space, dict, list, tuple  # a container is kept whole, or not at all

Snapshot = dict[str, tuple[Any, Any]]  # each attribute's object and its frozen value, by its path
Tables = dict[str, tuple[Any, bytes]]  # containers that have not changed, each with its fingerprint


class NotPlain(Exception):
    pass


def is_generator(value: Any) -> bool:
    """An Atari console counts as one, since it decides the sticky actions."""
    torch = sys.modules.get("torch")
    kinds = np.random.Generator, np.random.RandomState, random.Random, torch and torch.Generator
    return type(value) in kinds or type(value).__name__ == "ALEInterface"


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "cloneState"):
        return generator.cloneState(include_rng=True).serialize()
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "cloneState"):
        generator.restoreState(type(generator.cloneState())(state))
    else:
        generator.set_state(state)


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
            items = [(freeze(key, share), freeze(item, share)) for key, item in value.items()]
            factory = value.default_factory if isinstance(value, defaultdict) else kind
            return "dict", items, getattr(factory, "__name__", "")
        return kind.__name__, [freeze(item, share) for item in value], getattr(value, "maxlen", None)
    if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
        return "tensor", freeze(value.numpy(force=True), room)
    raise NotPlain


def kind_of(frozen: Any) -> str:
    return frozen[0] if isinstance(frozen, tuple) else "scalar"


def thaw(frozen: Any) -> Any:
    match frozen:
        case ("array" | "number") as kind, dtype, shape, data:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case "dict", items, kind:
            return DICTS.get(kind, dict)({thaw(key): thaw(item) for key, item in items})
        case "tensor", array:
            return sys.modules["torch"].from_numpy(thaw(array))
        case kind, items, maxlen:
            return deque(map(thaw, items), maxlen) if kind == "deque" else CONTAINERS[kind](map(thaw, items))
    return frozen


def overwrite(target: Any, frozen: Any) -> None:
    """Give an object its saved content, so that whatever else refers to it sees that too."""
    if isinstance(target, dict | set):
        target.clear()
        target.update(thaw(frozen))
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(thaw(frozen))
    else:
        target[...] = thaw(frozen)


def layers(env: Any) -> list[Any]:
    """The environment and its wrappers, innermost first."""
    return [*layers(env.env), env] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else [env]


def has_state_dict(holder: Any) -> bool:
    is_env = isinstance(holder, gym.Env | gym.vector.VectorEnv)
    return is_env and hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def parts(holder: Any) -> Iterable[tuple[Any, Any]]:
    """The names and values inside a small container, or inside an object that may be an environment's own."""
    if isinstance(holder, dict | list | tuple):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return items if len(holder) <= WIDEST else ()
    if not hasattr(holder, "__dict__"):
        return ()
    library = getattr(type(holder), "__module__", "").partition(".")[0]  # a compiled type may have none
    foreign = library == "torch" or library in sys.stdlib_module_names or callable(holder)
    return vars(holder).items() if not foreign or isinstance(holder, gym.Env | SimpleNamespace) else ()


def places(env: Env, tables: Tables) -> Iterator[tuple[str, Any, Any]]:
    """(path, holder, value) for each attribute that may be state."""
    seen = set(map(id, layers(env)))

    def inside(holder: Any, path: str, depth: int, only_generators: bool) -> Iterator[tuple[str, Any, Any]]:
        only_generators |= (
            depth > DEEPEST or has_state_dict(holder) or isinstance(holder, NO_PLAIN_ATTRIBUTES)
        )
        for name, value in parts(holder):
            compound = type(value) not in SCALARS
            if only_generators and not compound:
                continue
            if (place := f"{path}.{name}") in tables and tables[place][0] is value:
                continue
            if not only_generators or is_generator(value):
                yield place, holder, value
            if compound and depth < DEEPEST_GENERATOR and id(value) not in seen and name != "spec":
                seen.add(id(value))
                yield from inside(value, place, depth + 1, only_generators)

    for number, layer in enumerate(layers(env)):
        yield from inside(layer, str(number), 0, False)


def take_snapshot(env: Env, room: int, tables: Tables | None = None) -> Snapshot:
    """It leaves out `tables`, which are known to be as in the baseline."""
    snapshot: Snapshot = {}
    for path, _, value in places(env, tables or {}):
        try:
            if type(value) in SCALARS or not is_generator(value):
                snapshot[path] = value, freeze(value, room)
            else:
                snapshot[path] = value, ("generator", freeze(generator_state(value)))
        except NotPlain:
            continue
    for number, layer in enumerate(layers(env)):
        if has_state_dict(layer):
            try:
                snapshot[str(number)] = None, freeze(layer.state_dict())
            except NotPlain:
                plain = "numbers, text, arrays, tensors, and lists and dicts of these"
                raise BadInput(f"the state_dict of {type(layer).__name__} may hold only {plain}") from None
    return snapshot


def fingerprint(container: Any) -> bytes:
    """Shows a change far sooner than freezing would. Empty for what marshal cannot write."""
    try:
        return marshal.dumps(container, 2)  # a later version's bytes depend on reference counts
    except ValueError:
        return b""


def find_tables(env: Env) -> Tables:
    """A snapshot's containers. Freezing FrozenLake's transitions takes longer than an episode."""
    snapshot = take_snapshot(env, AT_EACH_EPISODE)
    values = {path: value for path, (value, _) in snapshot.items() if isinstance(value, dict | list | tuple)}
    return {path: (value, mark) for path, value in values.items() if (mark := fingerprint(value))}


def unchanged(tables: Tables) -> Tables:
    return {path: (value, mark) for path, (value, mark) in tables.items() if fingerprint(value) == mark}


def changes(snapshot: Snapshot, baseline: Snapshot) -> dict[str, tuple[bool, Any]]:
    """What differs from the baseline, and whether it was changed in place.

    Leaving the rest alone keeps a new process's own ports, folders and handles.
    """
    changed = {}
    for path, (value, frozen) in snapshot.items():
        original, first = baseline.get(path, (None, NotPlain))
        if frozen != first:
            changed[path] = value is original and kind_of(frozen) in MUTABLE, frozen
    return changed


def restore_snapshot(env: Env, saved: dict[str, tuple[bool, Any]], baseline: Snapshot) -> None:
    """Undo what has changed since the baseline, and make the saved changes."""
    current = take_snapshot(env, AT_EACH_SAVE)
    undone = {
        path: (path in current and current[path][0] is old, frozen)
        for path, (old, frozen) in baseline.items()
    }
    holders = {path.rpartition(".")[0]: holder for path, holder, _ in places(env, {})}
    for path, (in_place, frozen) in (undone | saved).items():
        value, now = current.get(path, (None, NotPlain))
        owner, _, name = path.rpartition(".")
        if frozen == now:
            continue
        if not owner:
            layers(env)[int(name)].load_state_dict(thaw(frozen))
        elif kind_of(frozen) == "generator":
            if is_generator(value):  # a state can only be put into one that exists
                set_generator_state(value, thaw(frozen[1]))
        elif in_place and kind_of(frozen) == kind_of(now) in MUTABLE:
            overwrite(value, frozen)
        elif hasattr(holders.get(owner), "__dict__"):
            vars(holders[owner])[name] = thaw(frozen)
