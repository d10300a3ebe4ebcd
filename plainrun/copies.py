"""The copies of an environment that a run trains on, and their episodes."""

import itertools
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from plainrun.arrays import Array, as_float
from plainrun.errors import require, say
from plainrun.flags import RunArgs
from plainrun.games import is_atari_id
from plainrun.isolation import episode_seed
from plainrun.one_copy import Copy
from plainrun.spaces import Spaces
from plainrun.workers import Worker, require_room_for


class Finished(NamedTuple):
    """The episodes that ended in one step, in the environment's own reward."""

    totals: list[float]
    lengths: list[int]
    infos: list[dict[str, Any]]


class Outcome(NamedTuple):
    """What one step gave each copy."""

    next_obs: Array
    reward: Array
    terminated: Array
    ended: Array
    finished: Finished | None


class Episode:
    """An episode in progress. The copy's state at its start, and its actions, rebuild it."""

    def __init__(self, copy: Any, spaces: Spaces, seed: int, number: int, first: bool) -> None:
        self.spaces, self.number, self.first = spaces, number, first
        obs, info = copy.reset(seed, first)
        self.obs, self.info, self.previous_info = spaces.encode(obs), dict(info or {}), dict(info or {})
        self.actions, self.total, self.length = bytearray(), 0.0, 0

    def record(self, result: Any) -> tuple[Array, float, bool, bool]:
        obs, reward, terminated, truncated, info = result
        self.previous_info, self.info = self.info, dict(info)
        self.obs, reward = self.spaces.encode(obs), as_float(reward)
        self.total += reward
        self.length += 1
        return self.obs, reward, bool(terminated), bool(terminated or truncated)


class Copies:
    """Steps each copy in turn or, with --parallel-envs, all at once in their workers.

    They are reset by hand, so that no false transition appears. The first exists from the start, to show its
    spaces, and `start` adds the others.
    """

    spaces: Spaces
    obs: Array  # what each copy shows now
    age: Array  # the steps since its episode began
    infos: list[dict[str, Any]]  # from its latest step

    def __init__(self, args: RunArgs, cleanup: ExitStack) -> None:
        self.args, self.cleanup = args, cleanup
        self.all: list[Any] = []
        self.episodes: list[Episode] = []
        self.grow_to(1)
        self.first, self.atari = self.all[0], is_atari_id(args.env)

    def __len__(self) -> int:
        return len(self.all)

    def grow_to(self, count: int) -> None:
        kind, known = Worker if self.args.parallel_envs else Copy, len(self.all)
        if self.args.parallel_envs:
            require_room_for(count)
        for index in range(known, count):
            self.all.append(kind(self.args, self.args.seed, index))
            self.cleanup.callback(self.all[-1].close)
        for worker in self.all[known:] if self.args.parallel_envs else ():
            worker.wait()

    def includes(self, env: Any) -> bool:
        return not self.args.parallel_envs and any(env.unwrapped is copy.env.unwrapped for copy in self.all)

    def start(self, count: int, spaces: Spaces) -> None:
        self.grow_to(count)
        distinct = self.args.parallel_envs or len({id(copy.env.unwrapped) for copy in self.all}) == count
        require(distinct, f"{self.args.env_name} gives the same object each time: build a new one each call")
        for copy in self.all if spaces.masked else ():
            copy.obey_mask()
        self.spaces = spaces
        self.episodes = [self.begin(index, 0, first=True) for index in range(count)]
        self.infos = self.current_infos()
        self.observe()

    def begin(self, index: int, number: int, first: bool = False) -> Episode:
        seed = episode_seed("train", self.args.seed, index, number)
        return Episode(self.all[index], self.spaces, seed, number, first)

    def observe(self, known: Array | None = None) -> None:
        self.obs = np.array([episode.obs for episode in self.episodes]) if known is None else known
        self.age = np.array([episode.length for episode in self.episodes])

    def current_infos(self) -> list[dict[str, Any]]:
        return [episode.info for episode in self.episodes]

    def step(self, actions: Array) -> Outcome:
        """Give each copy its action, a member of the action space. `restart` must follow."""
        record, size = actions.tobytes(), actions.nbytes // len(actions)
        for index, episode in enumerate(self.episodes):  # for a resume to repeat
            episode.actions += record[index * size : (index + 1) * size]
        if self.args.parallel_envs:
            results = self.ask_workers("step", [(action,) for action in self.spaces.split(actions)])
        else:
            results = map(Copy.step, self.all, self.spaces.split(actions))
        observations, rewards, terminals, ends = zip(
            *map(Episode.record, self.episodes, results), strict=True
        )
        self.infos = self.current_infos()
        finished = None
        if over := [*itertools.compress(self.episodes, ends)]:
            finished = Finished([e.total for e in over], [e.length for e in over], [e.info for e in over])
        return Outcome(
            np.array(observations), np.array(rewards), np.array(terminals), np.array(ends), finished
        )

    def lost_life(self) -> Array:
        """Whether `info["lives"]` fell in the step that has just been taken."""
        return np.array([e.info.get("lives", 0) < e.previous_info.get("lives", 0) for e in self.episodes])

    def restart(self, outcome: Outcome) -> None:
        """Begin a new episode wherever one has ended."""
        for index in np.flatnonzero(outcome.ended).tolist() if outcome.finished else ():
            self.episodes[index] = self.begin(index, self.episodes[index].number + 1)
        self.observe(None if outcome.finished else outcome.next_obs)

    def ask_workers(self, method: str, arguments: list[tuple[Any, ...]]) -> Any:
        for worker, own in zip(self.all, arguments, strict=True):
            worker.send(method, *own)
        return [worker.wait() for worker in self.all]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [copy.call(name, args, kwargs) for copy in self.all]

    def state_dict(self) -> list[dict[str, Any]]:
        state = []
        for copy, episode in zip(self.all, self.episodes, strict=True):
            played = {"actions": np.array(episode.actions), "obs": episode.obs, "return": episode.total}
            state.append({"number": episode.number, "first": episode.first} | played | copy.save())
        return state

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for index, saved in enumerate(state):
            rebuilt = self.args.exact_resume and self.replay(index, saved)
            if "now" in saved:  # with what a script's calls changed, and what was too large for "start"
                self.all[index].restore(saved["now"])
            if not rebuilt:
                say(f"Copy {index} starts a new episode, as its old one was not rebuilt exactly.")
                self.episodes[index] = self.begin(index, saved["number"] + 1)
        self.infos = self.current_infos()
        self.observe()

    def replay(self, index: int, saved: dict[str, Any]) -> bool:
        """Repeat a saved episode's actions, and tell whether they led to the same place."""
        copy, space = self.all[index], self.spaces.action_space
        episode = self.episodes[index]
        if saved["number"] or episode.number or episode.length:  # a first episode has begun already
            copy.restore(saved["start"])
            episode = self.episodes[index] = self.begin(index, saved["number"], saved["first"])
        episode.actions = bytearray(saved["actions"].numpy())
        actions = np.frombuffer(episode.actions, space.dtype).reshape(-1, *space.shape).copy()
        for action in self.spaces.split(actions):
            *_, ended = episode.record(copy.step(action))
            if ended:
                return False
        return episode.total == saved["return"] and np.array_equal(episode.obs, saved["obs"])
