"""Bringing environments back to where a checkpoint left them.

Lasting state is set on a fresh copy, before its episode's reset, and then the actions are repeated. Nothing
is written into an episode under way, or into anything that the copy shares.
"""

import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np

from plainrun.copies import Copy, episode_seed
from plainrun.errors import say
from plainrun.lasting import GENERATORS, Lasting, generator_kind, is_numeric, is_tensor
from plainrun.spaces import Array, flatten, members

KINDS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, deque)}
DICTS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict}  # a defaultdict, by its factory:
DICTS |= {kind.__name__: functools.partial(defaultdict, kind) for kind in (int, float, list, set)}
LIBRARIES = "gymnasium", "ale_py", "minatar", "plainrun"  # whose lasting state is known to be all there


def thaw(frozen: Any, device: Any = None) -> Any:
    """Undo `freeze`. A tensor that was not on the CPU goes to `device`."""
    match frozen:
        case ("array" | "number") as kind, dtype, shape, data:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case "dict", items, kind:
            return DICTS.get(kind, dict)({thaw(key): thaw(item, device) for key, item in items})
        case "tensor", array:
            return sys.modules["torch"].from_numpy(thaw(array))
        case "tensor", array, dtype, elsewhere:
            dtype = getattr(sys.modules["torch"], dtype.removeprefix("torch."))
            return thaw(("tensor", array)).to(device if elsewhere else None, dtype)
        case kind, items, maxlen:
            values = [thaw(item, device) for item in items]
            return deque(values, maxlen) if kind == "deque" else KINDS[kind](values)
    return frozen


def is_shared(attributes: dict[str, Any], name: str) -> bool:
    """Whether anything else holds this array or list, or its memory. Replacing it would cut that tie."""
    is_sequence = isinstance(attributes.get(name), np.ndarray | list | deque)
    if not (is_sequence or is_tensor(attributes.get(name))):
        return False
    holders = sys.getrefcount(attributes[name]) - 1  # less the call's own
    value = attributes[name]
    if is_tensor(value):
        return holders > 1 or value._base is not None or value._use_count() > 1
    return holders > 1 or getattr(value, "base", None) is not None


def restore(
    lasting: Lasting, saved: dict[str, Any], attributes: bool, device: Any = None
) -> list[str] | None:
    """Gives the names that were set in the user's layers, or None if each of those has a `state_dict`."""
    for path in sorted(lasting.declared & saved.keys()):
        lasting.holders[path].load_state_dict(thaw(saved[path], device))
    lasting.find_generators()
    holders = {path: holder for path, holder in lasting.holders.items() if path not in lasting.declared}
    own = [path for path, it in holders.items() if type(it).__module__.partition(".")[0] not in LIBRARIES]
    names = []
    for path, frozen in saved.items():
        owner, _, name = path.rpartition(".")
        if isinstance(frozen, tuple) and frozen[0] == "generator":
            if kind := generator_kind(generator := lasting.generators.get(path)):
                GENERATORS[kind][1](generator, thaw(frozen[1]))
        elif attributes and owner in holders:
            value, fields = thaw(frozen, device), vars(holders[owner])
            if is_numeric(value, lasting.room) and not is_shared(fields, name):
                fields[name] = value
                names += [name] if owner in own else []
    return names if own else None


def restore_copy(copy: Any, saved: dict[str, Any], attributes: bool) -> list[str] | None:
    return restore(copy.lasting, saved, attributes)


def reopen(copy: Copy) -> None:
    with suppress(Exception):  # it may be past closing
        copy.close()
    copy.open()


class Rebuilder:
    """Takes one copy of a Loop to its saved episode or, failing that, to a new one."""

    def __init__(self, run: Any, row: int, saved: dict[str, Any]) -> None:
        self.run, self.loop, self.row, self.copy = run, run.copies, row, run.copies.all[row]
        self.obs, self.age, self.total = (saved[key][row].numpy() for key in ("obs", "age", "returns"))
        self.episode = saved["copies"][row]
        self.names: list[str] | None = None  # of the attributes that were restored
        now = self.loop.episodes[row]
        self.used = bool(now.number or now.actions or now.calls)  # by steps before the script's loop

    def begin(self, state: dict[str, Any] | None, number: int, first: bool, attributes: bool = True) -> Array:
        """Start an episode on a fresh copy, and give its first observation. The very first has no `state`."""
        if self.used:
            self.copy.apply(reopen)
            self.loop.begin(self.row, 0, first=True)
        self.used = True
        self.names = self.copy.apply(restore_copy, state or {}, attributes)
        if state is not None:
            self.loop.begin(self.row, number, first)
        return flatten(self.loop.observation_space, [self.loop.obs[self.row]])

    def repeat(self) -> bool:
        """Repeat the saved episode, if it begins as it did, and tell whether that led to the same place."""
        loop, row, saved, spaces = self.loop, self.row, self.episode, self.run.spaces
        start = saved["start"], saved["number"], saved["first"]
        expected = self.begin(*start) if saved["first_obs"] is None else saved["first_obs"].numpy()
        repeatable = all(args is not None for _, _, args, _ in saved["calls"])
        if not (repeatable and np.array_equal(self.begin(*start), expected)):
            return False
        space, record, calls, total = spaces.action_space, bytearray(), deque(saved["calls"]), 0.0
        actions = saved["actions"].numpy().view(space.dtype).reshape(-1, *space.shape)[: self.age].copy()
        for step in range(len(actions) + 1):
            while calls and calls[0][0] == len(record):
                _, name, args, kwargs = calls.popleft()
                self.copy.call(name, thaw(args), thaw(kwargs))
            if step < len(actions):
                record += actions[step].tobytes()
                [action] = members(loop.action_space, actions[step : step + 1])
                loop.obs[row], reward, terminated, truncated, loop.infos[row] = self.copy.step(action)
                total += reward
                if terminated or truncated:
                    return False
        loop.episodes[row] = loop.episodes[row]._replace(actions=record, calls=tuple(saved["calls"]))
        if total != self.total:
            return False
        return np.array_equal(spaces.encode([loop.obs[row]], [loop.infos[row]])[0], self.obs)

    def rebuild(self) -> bool:
        """Each fallback trusts the checkpoint less, down to a copy that takes nothing from it."""
        now, number = self.episode["now"] or {}, self.episode["number"] + 1
        trusted, reason = not self.run.failed_again, "its old one was not rebuilt exactly"
        try:
            if trusted and self.run.args.exact_resume and self.repeat():
                return True
            self.begin(now, number, False, attributes=trusted)
        except Exception as error:
            reason = f"rebuilding its old one raised {error!r:.200}"
            try:
                self.begin(now, number, False, attributes=False)
            except Exception:
                self.begin({}, number, True)
        say(f"Copy {self.row} starts a new episode, as {reason}.")
        return False


def rebuild_simulator(run: Any, saved: dict[str, Any]) -> tuple[bool, list[str] | None]:
    """Only a simulator with a `state_dict` can go on with its episodes."""
    from plainrun.adapters.batches import Infos
    from plainrun.adapters.simulators import FLAGS

    simulator, state, everywhere = run.copies, saved["copies"], range(len(run.copies))
    seed = episode_seed("train", run.args.seed, simulator.index, run.step)
    try:
        names = restore(simulator.lasting, state["lasting"], not run.failed_again, simulator.device)
        if "infos" in state and run.args.exact_resume:
            simulator.infos = Infos({key: thaw(it) for key, it in state["infos"].items()}, len(simulator))
            vars(simulator).update({key: it.numpy() for key, it in (saved | state).items() if key in FLAGS})
            return True, names
        simulator.reset(everywhere, seed, first=True)
    except Exception as error:
        say(f"The simulator is built anew, as restoring its state raised {error!r:.200}.")
        simulator.close()
        simulator.open(len(simulator))
        simulator.reset(everywhere, seed, first=True)
        names = []
    if run.step:
        say("Every copy starts a new episode, as the simulator's old ones were not rebuilt.")
    return False, names


def rebuild_episodes(run: Any, saved: dict[str, Any]) -> tuple[Array, Array, Array]:
    """Gives each copy's encoded observation, and its episode's age and return."""
    copies = run.copies
    if copies.batched:
        whole, names = rebuild_simulator(run, saved)
        kept = np.full(len(copies), whole)
    else:
        rebuilders = [Rebuilder(run, row, saved) for row in range(len(copies))]
        kept = np.array([rebuilder.rebuild() for rebuilder in rebuilders])
        lists = [rebuilder.names for rebuilder in rebuilders if rebuilder.names is not None]
        names = [*dict.fromkeys(name for found in lists for name in found)] if lists else None
    if names is not None and run.step:
        restored = ", ".join(["its random generators", *names])
        say(f"{run.args.env_name} has no state_dict. Restored: {restored}. Anything else starts afresh.")
    obs = saved["obs"].numpy() if kept.all() else run.spaces.encode(copies.obs, copies.infos)
    if not kept.any():
        return obs, np.zeros(len(copies), int), np.zeros(len(copies))
    return obs, saved["age"].numpy() * kept, saved["returns"].numpy() * kept
