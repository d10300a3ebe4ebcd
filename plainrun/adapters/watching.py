"""Watching the Python values that a compiled function can reach, and that its graph would freeze."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from operator import call, is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from plainrun.spaces import Spaces

MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
SCALAR = bool | int | float | str | None
Place = tuple[str, Callable[[], Any]]  # a Python value's name, and a way to read it


def reach(thing: Any, path: str, seen: dict[int, Any]) -> Iterator[Place]:
    """The Python values that `thing` can reach, short of Spaces, which never change."""
    if id(thing) in seen or isinstance(thing, Tensor | SCALAR | type | ModuleType | Spaces):
        return
    seen[id(thing)] = thing
    places: dict[str, Callable[[], Any]] = {}
    if isinstance(thing, MethodType):
        yield from reach(thing.__self__, type(thing.__self__).__name__, seen)
    elif isinstance(thing, partial):
        yield from reach((thing.func, thing.args, thing.keywords), path, seen)
    elif isinstance(thing, FunctionType) and hasattr(thing, "__wrapped__"):
        yield from reach(thing.__wrapped__, path, seen)
    elif isinstance(thing, FunctionType):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        places = {name: partial(getattr, cell, "cell_contents") for name, cell in cells if cell != CellType()}
        names = thing.__globals__.keys() & thing.__code__.co_names
        places |= {name: partial(thing.__globals__.get, name) for name in sorted(names)}
    elif isinstance(thing, list | tuple):
        places = {f"len({path})": thing.__len__} if isinstance(thing, list) else {}
        for i, item in enumerate(thing):
            yield from reach(item, f"{path}[{i}]", seen)
    elif isinstance(thing, Optimizer):
        places = {f"{path}.{name}": partial(getattr, thing, name) for name in ("state", "param_groups")}
    elif isinstance(thing, np.random.Generator):
        places = {f"the generator {path}": lambda: repr(thing.bit_generator.state)}
    else:
        holders = [thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})]
        if isinstance(thing, nn.Module):
            holders += [thing._parameters, thing._buffers, thing._modules]
        for holder in holders:
            for i, key in enumerate(holder):
                if not (isinstance(thing, nn.Module) and key in MODULE_INTERNALS):
                    places[f"{path}.{key if isinstance(key, str) else i}"] = partial(holder.get, key)
    for name, read in places.items():
        yield name, read
        yield from reach(read(), name, seen)


def generators() -> list[Place]:
    def numpy_state() -> int:
        state: Any = np.random.get_state()
        return hash((state[1].tobytes(), *state[2:]))

    return [("NumPy's generator", numpy_state), ("Python's generator", lambda: hash(random.getstate()))]


class Watch:
    """Python values, as they were when this was made."""

    def __init__(self, places: list[Place]) -> None:
        self.names, self.reads = [name for name, _ in places], [read for _, read in places]
        self.values = [*map(call, self.reads)]

    def changes(self) -> dict[str, Any]:
        if all(map(is_, map(call, self.reads), self.values)):
            return {}
        return {
            name: new
            for name, old, new in zip(self.names, self.values, map(call, self.reads), strict=True)
            if not (old is new or (isinstance(old, SCALAR) and type(old) is type(new) and old == new))
        }
