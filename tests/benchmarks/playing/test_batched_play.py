"""The tools that play a policy, given a batched simulator."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from batched_envs import Alone, Clocks
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from played import (
    Dot,
    command,
    empty_folder,  # noqa: F401
    frames,
)
from support import script, train

from benchmarks import evaluate, export, importance


@pytest.mark.parametrize("kwargs", [{"mode": "NextStep"}, {"mode": "SameStep", "tensors": True}])
def test_a_recording_has_no_false_transition(kwargs):
    run = train("ppo", "run", env=Clocks, env_kwargs=kwargs)
    args = evaluate.Args(run=run, env=Clocks, episodes=3, record=Path("data.npz"))
    assert evaluate.evaluate(args).tolist() == [2, 2, 2]
    data = np.load("data.npz")
    assert data["observations"][:, 2].tolist() == [0, 1] * 3
    assert data["next_observations"][:, 2].tolist() == [1, 2] * 3
    assert data["timeouts"].tolist() == [False, True] * 3


def test_a_simulator_of_which_only_one_may_exist_plays_several_series():
    run = train("ppo", "run", env=Alone)
    assert [
        score.lost for score in importance.importance(importance.Args(run=run, env=Alone, chart=None))
    ] == [0] * 3


def dots(num_envs, render_mode=None):
    return gym.vector.SyncVectorEnv([lambda: Dot(render_mode)] * num_envs)


def test_one_copy_is_filmed():
    run = train("ppo", "run", env=dots)
    evaluate.evaluate(evaluate.Args(run=run, env=dots, episodes=2, video=Path("clip.gif")))
    assert [frame[25, 25::50, 0].argmax() for frame, _ in frames("clip.gif")] == [0, 1, 2, 3] * 2


def test_a_simulator_that_cannot_draw_is_refused():
    status, _, error = command("--env", "batched_envs:Clocks", "--policy", "random", "--video", "clip.gif")
    assert status == 2 and "render_mode" in error


class Poles(CartPoleVectorEnv):
    """Draws at every step, so that a longer episode leaves its generator elsewhere."""

    def step(self, action):
        self.np_random.random()
        return super().step(action)


@pytest.mark.parametrize("env", ["envpool:CartPole-v1", Poles])
def test_two_policies_meet_the_same_episodes(env):
    def starts(policy):
        evaluate.evaluate(evaluate.Args(env=env, policy=policy, episodes=4, record=Path("data.npz")))
        data = np.load("data.npz")
        return data["observations"][np.roll(data["terminals"], 1), 0].tolist()

    assert starts("random") == starts(lambda obs: 0) and len(set(starts("random"))) == 4


def test_a_run_on_envpool_is_filmed_and_exported():
    import onnxruntime

    run, words = train("ppo", "run", env="envpool:Pendulum-v1"), ("--env", "envpool:Pendulum-v1")
    assert command(run, *words, "--episodes", 1, "--max-episode-steps", 9, "--video", "clip.gif")[0] == 0
    assert len(frames("clip.gif")) > 1
    status, out, _ = command(run, *words, "--episodes", 2, tool=export)
    assert status == 0 and "400 of 400 steps" in out
    obs = np.float32([[0, 1, 2]])
    [action] = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": obs})
    assert action[0] == pytest.approx(script("ppo").load_policy(run)(obs[0]), abs=1e-5)
