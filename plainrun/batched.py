"""A run's copies when one simulator steps them all. Nothing here loops over the episodes that go on."""

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from plainrun.arrays import Array
from plainrun.batch_view import BatchView
from plainrun.batches import Infos, flatten, select
from plainrun.copies import Finished, Outcome
from plainrun.errors import require, say
from plainrun.flags import RunArgs
from plainrun.isolation import episode_seed
from plainrun.pools import EnvPool
from plainrun.snapshots import (
    NotPlain,
    changes,
    freeze,
    has_state_dict,
    layers,
    restore_snapshot,
    take_snapshot,
    thaw,
)
from plainrun.spaces import Spaces
from plainrun.trial import Trial, learning_wrapper, require_no_learning_wrapper

NUMBERS_ONLY = 1  # the room in a snapshot, which keeps counters and leaves the episodes' arrays


class FirstCopy:
    """Answers what a run asks of an environment before it starts."""

    def __init__(self, view: BatchView) -> None:
        self.view, self.simulator, self.has = view, view.simulator, view.simulator.has

    def spaces(self) -> tuple[Any, Any]:
        return self.view.env.single_observation_space, self.view.env.single_action_space

    def try_out(self, obey_mask: bool) -> Trial:
        view, simulator = self.view, self.simulator
        simulator.reset(seed=0)
        flatten(view.env.single_observation_space, simulator.obs, len(view))  # which refuses another shape
        offered = view.offered_mask(simulator.obs, simulator.infos) is not None
        view.masked = offered and obey_mask
        first, _ = view.with_mask(simulator.obs, simulator.infos)
        stepped = simulator.step(view.some_actions())
        second, _ = view.with_mask(stepped.obs, stepped.infos)
        return Trial([select(obs, 0, len(view)) for obs in (first, second)], offered)

    def require_no_learning_wrapper(self) -> None:
        for layer in layers(self.view.env):
            learns = isinstance(layer, NormalizeObservation | NormalizeReward) and layer.update_running_mean
            require(not learns, learning_wrapper(layer))
        for env in getattr(self.view.env.unwrapped, "envs", [])[:1]:  # SyncVectorEnv's
            require_no_learning_wrapper(env)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.simulator.call_all(name, *args, **kwargs)[0]


class Batched:
    """What Copies is to single environments."""

    obs: Array  # what each copy shows now
    age: Array  # the steps since its episode began
    totals: Array  # that episode's return so far
    infos: Infos  # from its latest step
    previous_infos: Infos  # from before that step

    def __init__(self, args: RunArgs, cleanup: ExitStack) -> None:
        require(not args.parallel_envs, f"{args.env_name} steps its copies itself: drop --parallel-envs")
        self.args, self.cleanup, self.steps = args, cleanup, 0
        self.build(vars(args).get("num_envs", 1))  # at its full size, as some can be built only once
        self.atari = isinstance(self.view.env, EnvPool) and self.view.env.atari

    def __len__(self) -> int:
        return len(self.view)

    def build(self, count: int) -> None:
        self.view = BatchView(self.args, self.args.seed, count, index=0)
        self.simulator, self.first = self.view.simulator, FirstCopy(self.view)
        self.cleanup.callback(self.simulator.close)

    def start(self, count: int, spaces: Spaces) -> None:
        if count != len(self):
            self.simulator.close()
            self.build(count)
        self.view.use(spaces)
        if self.simulator.limit or self.simulator.mode not in (None, AutoresetMode.SAME_STEP):
            self.require_restarts()
        self.begin()
        self.baseline = take_snapshot(self.view.env, NUMBERS_ONLY)

    def require_restarts(self) -> None:
        obey = 'obey reset(options={"reset_mask": mask}), and leave the other copies as they were'
        fix = f'{obey}, or reset in the same step and give info["final_obs"]'
        if self.simulator.limit:
            fix = f"{obey}, or take a parameter max_episode_steps"
        fault = f"{self.args.env_name} cannot reset some copies alone, so it would give false transitions"
        require(self.view.can_restart, f"{fault}:\nit must {fix}.")

    def begin(self) -> None:
        self.simulator.reset(episode_seed("train", self.args.seed, 0, self.steps))
        self.obs, self.age, self.totals = self.view.observe(), self.simulator.age, np.zeros(len(self))
        self.infos = self.simulator.infos

    def current_infos(self) -> Infos:
        return self.simulator.infos

    def step(self, actions: Array) -> Outcome:
        """Give each copy its action, a member of the action space. `restart` must follow."""
        self.previous_infos, self.steps = self.simulator.infos, self.steps + 1
        obs, reward, terminated, truncated, self.infos = self.simulator.step(actions)
        obs, stuck = self.view.with_mask(obs, self.infos)
        ended, self.totals = terminated | truncated, self.totals + reward
        finished = None
        if len(rows := np.flatnonzero(ended)):
            infos = [self.infos[row] for row in rows] if self.infos.names() else []
            finished = Finished(self.totals[rows].tolist(), (self.age[rows] + 1).tolist(), infos)
        return Outcome(self.view.encode(obs), reward, terminated | (stuck & ended), ended, finished)

    def lost_life(self) -> Array:
        """Whether `info["lives"]` fell in the step that has just been taken."""
        before, after = (infos.column("lives", missing=0) for infos in (self.previous_infos, self.infos))
        return np.zeros(len(self), bool) if before is None or after is None else after < before

    def restart(self, outcome: Outcome) -> None:
        """Begin a new episode wherever one has ended."""
        if self.simulator.waiting.any() and not self.view.can_restart:
            self.require_restarts()
        self.simulator.restart()
        self.obs = self.view.observe() if outcome.finished or self.view.masked else outcome.next_obs
        self.age, self.totals[outcome.ended] = self.simulator.age, 0

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.simulator.call_all(name, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        snapshot = take_snapshot(self.view.env, NUMBERS_ONLY)
        state = {"steps": self.steps, "simulator": changes(snapshot, self.baseline)}
        if not has_state_dict(self.view.env.unwrapped):
            return state
        infos, columns = self.simulator.infos, {}
        for key in infos.names():
            with suppress(NotPlain, TypeError, ValueError):
                columns[key] = freeze(infos.column(key, missing=0))
        return state | {"obs": self.obs, "age": self.age, "totals": self.totals, "infos": columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        restore_snapshot(self.view.env, state["simulator"], self.baseline)
        if "obs" in state and self.args.exact_resume:
            self.obs, self.age, self.totals = (state[key].numpy() for key in ("obs", "age", "totals"))
            self.infos = Infos({key: thaw(column) for key, column in state["infos"].items()}, len(self))
            self.simulator.age, self.simulator.infos = self.age, self.infos
        elif self.steps:
            say("Every copy starts a new episode, as the simulator's old ones were not rebuilt.")
            self.begin()
