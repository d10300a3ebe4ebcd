"""Scripted teams for two of mpe2's tasks, which with random play set the scale of the teams suite.

Each agent acts on its own observation alone, as a trained one does. This prints both scores on both tasks:

    python benchmarks/scripted_teams.py
"""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Script = Callable[[str, Array], int]  # from an agent's name and observation to its action

EPISODES = 500
COASTING = 0.4  # how far a unit of velocity carries an agent: a step of 0.1 s, over a damping of 0.25
PUSH = 0.2  # how far one push carries it in the end


def steer(velocity: Array, target: Array) -> int:
    """Push along the axis on which coasting would miss by more, if that helps: 0 waits, 1 to 4 push."""
    miss = target - COASTING * velocity
    axis = int(np.abs(miss).argmax())
    return 0 if abs(miss[axis]) < PUSH / 2 else 1 + 2 * axis + int(miss[axis] > 0)


def spread(agent: str, obs: Array) -> int:
    """Each works out the same pairing of agents with landmarks, the shortest, and heads for its own."""
    landmarks, places = obs[4:10].reshape(3, 2), np.vstack([[0, 0], obs[10:14].reshape(2, 2)])
    pairings = map(np.array, itertools.permutations(landmarks))
    shortest = min(pairings, key=lambda goals: float(np.linalg.norm(goals - places, axis=1).sum()))
    return steer(obs[:2], shortest[0])


def speaker_listener(agent: str, obs: Array) -> int:
    """The speaker names the goal's colour. Until it hears that, the listener heads for the middle."""
    if agent == "speaker_0":
        return int(obs.argmax())
    landmarks, heard = obs[2:8].reshape(3, 2), obs[8:]
    return steer(obs[:2], landmarks[heard.argmax()] if heard.any() else landmarks.mean(0))


SCRIPTS: dict[str, Script] = {"simple_spread_v4": spread, "simple_speaker_listener_v4": speaker_listener}


def returns(task: str, script: Script | None, episodes: int) -> Array:
    """The team's summed return in each episode. Without a script, the agents play at random."""
    env = importlib.import_module(f"mpe2.{task}").parallel_env()
    random, totals = np.random.default_rng(0), np.zeros(episodes)
    for episode in range(episodes):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            actions = {
                agent: script(agent, obs) if script else random.integers(env.action_space(agent).n)
                for agent, obs in observations.items()
            }
            observations, rewards, *_ = env.step(actions)
            totals[episode] += sum(rewards.values())
    return totals


def main() -> None:
    for task, script in SCRIPTS.items():
        for name, player in ("random", None), ("scripted", script):
            totals = returns(task, player, EPISODES)
            error = totals.std(ddof=1) / EPISODES**0.5
            print(
                f"{task}, {name}: {totals.mean():.1f} +/- {error:.1f} (standard error, {EPISODES} episodes)"
            )


if __name__ == "__main__":
    main()
