"""Gymnasium-Robotics' goal interface: what a step would have given, had its goal been another."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from plainrun.arrays import Array, as_float
from plainrun.errors import BadInput, RunFailed, require, say
from plainrun.run import Run
from plainrun.stored_values import tag, untag

SUCCESS_KEYS = ("is_success", "success")
LARGEST_ENTRY = 100  # numbers in an array of an info
KEPT = f"info keeps text and up to {LARGEST_ENTRY} numbers an entry, and no success, which is the old goal's"


def store_info(info: Mapping[Any, Any]) -> bytes:
    kept = {}
    for key, value in info.items():
        with suppress(TypeError):  # which leaves out what is not plain
            if (
                isinstance(key, str)
                and key not in SUCCESS_KEYS
                and getattr(value, "size", 1) <= LARGEST_ENTRY
            ):
                kept[key] = tag(value)
    return json.dumps(kept).encode() if kept else b""


def read_info(stored: bytes) -> Any:
    return untag(json.loads(stored)) if stored else {}


class GoalMethod:
    """compute_reward or compute_terminated. It is given batches for as long as it gets them right."""

    def __init__(self, copy: Any, name: str) -> None:
        self.copy, self.name = copy, name
        self.trust = {"takes_batches": True, "rows_to_compare": 2000}

    def call(self, achieved: Array, desired: Array, info: Any) -> Any:
        try:
            return np.asarray(self.copy.call(self.name, (achieved.copy(), desired.copy(), info), {}), float)
        except RunFailed:
            raise
        except Exception as error:
            raise BadInput(f"{self.name} raised {error!r}.\nIts {KEPT}.") from error

    def one(self, achieved: Array, desired: Array, info: Any) -> float:
        with suppress(BadInput, ValueError):
            return as_float(self.call(achieved, desired, info))
        result = self.call(achieved[None], desired[None], np.array([info]))  # some take nothing but batches
        require(result.size == 1, f"{self.name} must give one number for a pair of goals, not {result}")
        return as_float(result)

    def many(self, achieved: Array, desired: Array, infos: Array) -> Array:
        """The first batches are compared whole with calls for each row, and later ones by their first row."""
        if self.trust["takes_batches"] and len(infos) > 1:
            count = min(max(self.trust["rows_to_compare"], 1), len(infos))
            self.trust["rows_to_compare"] -= count
            singly = [*map(self.one, achieved[:count], desired, infos)]
            with suppress(BadInput, ValueError):
                results = np.broadcast_to(self.call(achieved, desired, infos).ravel(), len(infos))
                if np.allclose(results[:count], singly, rtol=0, atol=1e-5 * np.abs(results).max()):
                    return results
            say(f"{self.name} does not get a batch of goals right, so it is called for each: that is slower.")
            self.trust["takes_batches"] = False
        return np.array([*map(self.one, achieved, desired, infos)])


class RealStep(NamedTuple):
    achieved: Array
    desired: Array
    desired_before: Array  # some environments show the next goal in the step that reaches one
    info: Any
    reward: float
    terminated: bool


class Goals:
    """An environment's goals, beside a replay of this capacity: `add` every step that the replay gets."""

    def __init__(self, run: Run, capacity: int, reward_scale: float = 1, relabel: bool = True) -> None:
        self.run, self.reward_scale, self.relabel = run, reward_scale, relabel
        spaces, env, first = run.spaces, run.args.env_name, run.copies.first
        self.parts = spaces.observation_space if spaces.columns else {}
        achieved, desired = self.parts.get("achieved_goal"), self.parts.get("desired_goal")
        has_goals = isinstance(achieved, Box) and isinstance(desired, Box) and achieved.shape == desired.shape
        needs = "a Dict observation whose achieved_goal and desired_goal are Boxes of one shape"
        require(has_goals, f"{env} has no goals: {run.script.name} needs {needs}.\nWithout any, use ddpg.py.")
        method = "compute_reward(achieved_goal, desired_goal, info)"
        require(first.has("compute_reward"), f"{env} has no method {method}")

        self.reward = GoalMethod(first, "compute_reward")
        self.terminated = GoalMethod(first, "compute_terminated")
        self.knows_terminals = first.has("compute_terminated")
        self.desired = spaces.columns["desired_goal"]
        self.offset = np.zeros(spaces.obs_size) if spaces.offset is None else spaces.offset
        self.infos, self.added = [b""] * capacity, 0
        self.successes: list[float] = []  # of the latest 100 episodes
        self.closest = {"ending": math.inf, "going_on": math.inf}  # the least shortfall of such a real step
        self.checking, self.largest_reward = True, 0.0
        self.unchecked: list[RealStep] = []

    def raw(self, obs: Array, name: str) -> Array:
        """A goal as the environment has it, from encoded observations."""
        space, columns = self.parts[name], self.run.spaces.columns[name]
        return as_member(obs[:, columns] + self.offset[columns], space).reshape(-1, *space.shape)

    def achieved(self, obs: Tensor) -> Tensor:
        """What these observations have achieved, as it would stand in their `desired` columns."""
        columns = self.run.spaces.columns["achieved_goal"]
        goal = obs[:, columns].numpy(force=True) + (self.offset[columns] - self.offset[self.desired])
        return torch.from_numpy(goal.astype(np.float32)).to(obs.device)

    def add(self, step: Any, infos: Sequence[Mapping[Any, Any]]) -> None:
        for index in np.flatnonzero(step.ended).tolist():
            for success in [infos[index][key] for key in SUCCESS_KEYS if key in infos[index]][:1]:
                self.successes = [*self.successes[-99:], as_float(success)]
                self.run.log(success_rate=sum(self.successes) / len(self.successes))
        if not self.relabel:
            return
        stored = [store_info(info) for info in infos]
        for info in stored:
            self.infos[self.added % len(self.infos)] = info
            self.added += 1
        for real in self.unchecked if self.checking else ():
            self.require_agreement(real)  # a step late, to catch a method that reads the present state
        goals = [self.raw(step.next_obs, name) for name in ("achieved_goal", "desired_goal")]
        outcomes = map(read_info, stored), step.reward / self.reward_scale, step.terminated
        self.unchecked = [*map(RealStep, *goals, self.raw(step.obs, "desired_goal"), *outcomes)]
        for real in self.unchecked:
            self.study_ending(real)

    def study_ending(self, real: RealStep) -> None:
        """Without compute_terminated, real steps show whether reaching a goal ends an episode.

        A step's shortfall is how much more it would have been paid with what it achieved as its goal.
        """
        if self.knows_terminals:
            try:
                self.terminated.one(real.achieved, real.desired, real.info)
                return
            except BadInput:  # GoalEnv has one that only raises
                self.knows_terminals = False
        best, paid = (
            self.reward.one(real.achieved, goal, real.info) for goal in (real.achieved, real.desired)
        )
        kind = "ending" if real.terminated else "going_on"
        self.closest[kind] = min(self.closest[kind], best - paid)

    def require_agreement(self, real: RealStep) -> None:
        self.largest_reward = max(self.largest_reward, abs(real.reward))
        self.require_value(self.reward, real, real.reward, 1e-4 * self.largest_reward)
        if self.knows_terminals and not real.terminated:  # an episode may well end for other reasons
            self.require_value(self.terminated, real, 0, 0)

    def require_value(self, method: GoalMethod, real: RealStep, expected: float, margin: float) -> None:
        value = method.one(real.achieved, real.desired, real.info)
        if abs(value - expected) <= margin:
            return
        for goal in real.desired, real.desired_before:
            # The environment saw them before rounding, perhaps on the other side of a threshold.
            size = np.maximum(np.abs(goal), np.abs(real.achieved)).astype(float)
            nudge = 1e-6 * size * np.sign(goal.astype(float) - real.achieved)
            nearby = [as_member(real.achieved + way * nudge, real.achieved) for way in (-1, 0, 1)]
            values = [method.one(achieved, goal, real.info) for achieved in nearby]
            if min(values) - margin <= expected <= max(values) + margin:
                return
        raise BadInput(
            f"{method.name} gives {value:g} where step gave {expected:g}, so relabelling would mislead.\n"
            f"It must need only the goals and info, and a wrapper that changes it needs its own; {KEPT}."
        )

    def outcome(
        self, next_obs: Tensor, goal: Tensor, indices: Array, terminal: Array
    ) -> tuple[Tensor, Tensor]:
        """The rewards and terminals that these replayed steps would have had with other goals."""
        obs = next_obs.numpy(force=True).copy()
        achieved, old = self.raw(obs, "achieved_goal"), self.raw(obs, "desired_goal")
        obs[:, self.desired] = goal.numpy(force=True)
        new = self.raw(obs, "desired_goal")
        infos = np.array([read_info(self.infos[index]) for index in (indices % len(self.infos)).tolist()])
        reward, terminal = self.reward.many(achieved, new, infos), terminal.copy()
        if self.knows_terminals:
            for row in np.flatnonzero(terminal):  # an end that the old goal did not cause stays
                terminal[row] = not self.terminated.one(achieved[row], old[row], infos[row])
            terminal |= self.terminated.many(achieved, new, infos) > 0
        elif self.closest["ending"] < (reach := 0.99 * self.closest["going_on"]):
            terminal |= self.reward.many(achieved, achieved, infos) - reward < reach
        scaled = (self.reward_scale * reward).astype(np.float32)
        return torch.from_numpy(scaled).to(goal.device), torch.from_numpy(terminal).to(goal.device)

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("added", "successes", "closest", "checking")}
        state["infos"] = np.frombuffer(b"\n".join(self.infos[: self.added]).rstrip(), np.uint8)
        return state | {"trust": {method.name: method.trust for method in (self.reward, self.terminated)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.successes, self.checking = state["added"], state["successes"], state["checking"]
        infos = state["infos"].numpy().tobytes().split(b"\n")
        self.infos[: len(infos)] = infos
        self.closest |= state["closest"]
        for method in self.reward, self.terminated:
            method.trust |= state["trust"].get(method.name, {})


def as_member(values: Array, like: Any) -> Array:
    """With the dtype of a space or an array."""
    return (values if like.dtype.kind == "f" else values.round()).astype(like.dtype)
