"""Training on simulators that step every copy in one call."""

import functools
import re
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import Clocks
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import (
    BOX_ONLY,
    ONLINE_SCRIPTS,
    ROOT,
    Crash,
    at_step,
    checkpoint,
    comparable,
    crash,
    outcome,
    result,
    resume,
    rows,
    script,
    tiny_env,
    train,
)

import common

KINDS = ["Discrete", "MultiDiscrete", "Box"]
ENDINGS = [
    {"mode": "NextStep"},
    {"mode": "NextStep", "mask": "only"},
    {"mode": "NextStep", "noise": 1e-4},
    {"mode": "Disabled", "tensors": True},
    {"mode": "SameStep", "mask": "ignoring"},
    {"mode": "SameStep", "mask": "raises", "final": "final_observation", "tensors": True},
    {"mode": None, "mask": "ignoring"},
]


def start(env, count, limit=0, life=False, **env_kwargs):
    args = script("ppo").Args(env=env, env_kwargs=env_kwargs, num_envs=count, max_episode_steps=limit)
    run = common.Run(args, __file__, KINDS, pixels=True, masked=True)
    return common.Envs(run, count, terminal_on_life_loss=life)


def rollout(envs, steps, action=0):
    actions = np.full((len(envs.obs), 1), action)
    return common.stack([envs.step(actions) for _ in range(steps)], "cpu")


def synchronous(make, mode=AutoresetMode.NEXT_STEP):
    return lambda num_envs: SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("ending", ENDINGS, ids=str)
def test_every_transition_is_true(ending):
    envs = start(Clocks, 4, **ending)
    steps = rollout(envs, 60)
    copy, time = torch.arange(4), torch.arange(60)[:, None]
    length = copy + 2
    obs = torch.stack([copy.expand(60, 4), time // length, time % length], -1).float()
    last = time % length == length - 1
    assert torch.allclose(steps.obs, obs, atol=1e-3)
    assert torch.allclose(steps.next_obs, obs + torch.tensor([0, 0, 1]), atol=1e-3)
    assert (steps.reward == 1).all() and (steps.age == time % length).all()
    assert (steps.ended == last).all() and (steps.terminated == last & (copy % 2 == 1)).all()
    assert [info["age"] for info in envs.infos] == [2, 3, 4, 5]  # all end at step 60
    assert [info["age"] for info in envs.obs_infos] == [0, 0, 0, 0]
    logged = [tuple(map(float, line.split(",")[1:3])) for line in envs.run.logs.lines["episodes"]]
    assert sorted(logged) == [(n, n) for n in (2, 3, 4, 5) for _ in range(60 // n)]
    _, charted = envs.run.logs.points[-1]
    assert charted["info/age"] == charted["charts/episodic_return"] == 3.5


@pytest.mark.parametrize(
    ("env", "kwargs", "cause"),
    [
        (Clocks, {"mask": "ignoring"}, "Clocks cannot reset some copies alone"),
        (Clocks, {"mask": "ignoring", "noise": 1e-4}, "Clocks cannot reset some copies alone"),
        (Clocks, {"mask": "raises"}, "Clocks cannot reset some copies alone"),
        (Clocks, {"mode": "SameStep", "mask": "ignoring", "limit": 3}, "max_episode_steps"),
        (Clocks, {"mode": "SameStep", "final": "lost"}, "without its last observation"),
        (Clocks, {"mode": None, "mask": "ignoring", "final": "lost"}, "cannot reset some copies alone"),
        (functools.partial(gym.make_vec, "CartPole-v1"), {}, "cannot reset some copies alone"),
        ("batched_envs:one_too_many", {}, "has 5 copies"),
        ("batched_envs:fixed_size", {}, "needs a parameter num_envs"),
        (lambda num_envs: gym.make("CartPole-v1"), {}, "must return a gymnasium VectorEnv"),
        (lambda num_envs: gym.wrappers.vector.NormalizeReward(Clocks(num_envs)), {}, "NormalizeReward"),
        ("envpool:Nothing-v0", {}, "envpool has no Nothing-v0"),
        ("envpool:CartPole-v1", {"colour": 1}, "colour"),
        ("envpool:Pong-v5", {"episodic_life": True}, "episodic_life"),
    ],
)
def test_a_simulator_that_would_mislead_is_refused(env, kwargs, cause):
    with pytest.raises(common.BadInput, match=cause):
        rollout(start(env, 4, **kwargs), 5)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_time_limit_bootstraps(mode):
    steps = rollout(start(Clocks, 4, limit=3, mode=mode), 6)
    assert steps.next_obs[:, 3, 2].tolist() == [1, 2, 3, 1, 2, 3]
    assert steps.ended[:, 3].tolist() == [0, 0, 1, 0, 0, 1] and not steps.terminated[:, 3].any()
    assert steps.terminated[:, 1].tolist() == [0, 0, 1, 0, 0, 1]


class Everything(gym.Env):
    """The same three steps each time, with a mask that changes, lives, and a large offset."""

    action_space = MultiDiscrete([2, 2])

    def __init__(self, kind, mask_by):
        self.kind, self.mask_by = kind, mask_by
        picture = Box(0, 255, (5, 6, 3), np.uint8)
        parts = Tuple([Discrete(4, start=-1), MultiDiscrete([2, 4]), Box(0, 2e9, (1,), np.float64)])
        self.observation_space = picture if kind == "picture" else Dict(camera=picture, parts=parts)
        if mask_by == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.int8([1, self.t % 2, 1, self.t // 2])

    def show(self):
        picture = np.arange(90, dtype=np.uint8).reshape(5, 6, 3) + self.t
        parts = self.t - 1, np.array([1, self.t]), np.array([1.7e9 + self.t])
        info = {"lives": 3 - self.t // 2} | ({"action_mask": self.mask()} if self.mask_by == "info" else {})
        return picture if self.kind == "picture" else {"camera": picture, "parts": parts}, info

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show()

    def step(self, action):
        self.t += 1
        obs, info = self.show()
        return obs, self.t, False, self.t == 3, info


@pytest.mark.parametrize(
    ("kind", "mask_by", "mode"),
    [
        ("picture", None, AutoresetMode.NEXT_STEP),
        ("picture", "info", AutoresetMode.SAME_STEP),
        ("parts", "info", AutoresetMode.DISABLED),
        ("parts", "method", AutoresetMode.NEXT_STEP),
        ("parts", None, AutoresetMode.SAME_STEP),
    ],
)
def test_a_network_sees_what_single_copies_would_show_it(kind, mask_by, mode):
    make, actions = functools.partial(Everything, kind, mask_by), np.zeros((2, 2), int)
    single, batched = (start(env, 2, life=True) for env in (make, synchronous(make, mode)))
    assert batched.run.spaces.description == single.run.spaces.description
    for _ in range(7):
        for ours, theirs in zip(batched.step(actions), single.step(actions), strict=True):
            assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)


def test_a_method_is_called_on_the_simulator_or_on_each_of_its_copies():
    envs = start(Clocks, 3)
    [before] = envs.call("steps_taken")
    rollout(envs, 2)
    assert envs.call("steps_taken") == [before + 2]
    assert len(start(synchronous(lambda: Everything("picture", None)), 3).call("mask")) == 3


@pytest.mark.parametrize("name", ONLINE_SCRIPTS)
def test_every_script_trains_and_is_scored(name, folder):
    flags = {"env": Clocks, "env_kwargs": {"continuous": name in BOX_ONLY, "tensors": True}}
    if name == "her":
        goals = common.RunArgs(**tiny_env(name))
        flags = {"env": synchronous(lambda: common.make_env(goals))}
    train(name, folder, eval_episodes=5, **flags)
    assert result(folder)["steps"] >= 96
    assert name == "her" or result(folder)["eval_return_mean"] == np.mean([2, 3, 4, 5, 6])  # each copy once


def test_more_final_episodes_are_played_if_they_are_cheap(folder):
    train("ppo", folder, env="envpool:CartPole-v1", max_episode_steps=4, total_steps=1024, num_envs=64,
          batch_size=512, eval_episodes=None)  # fmt: skip
    assert (result(folder)["eval_episodes"], result(folder)["eval_return_mean"]) == (50, 4)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_simulator_with_a_state_dict_resumes_exactly(name, tmp_path, capsys):
    flags = {"env": "batched_envs:Saved", "num_envs": 3, "checkpoint_every": 48}
    with at_step(60, crash), pytest.raises(Crash):
        train(name, tmp_path / "cut", **flags)
    assert outcome(resume(name, tmp_path / "cut")) == outcome(train(name, tmp_path / "whole", **flags))
    assert "new episode" not in capsys.readouterr().err


def test_another_starts_new_episodes_with_the_same_learner_and_counters(folder, capsys):
    before = checkpoint(train("ppo", folder, env="batched_envs:Clocks", num_envs=4))
    seen = {}

    def look(run, state, **_):
        for _ in iterations(run, state, policy=state["actor"]):
            seen.update(actor=comparable(state["actor"].state_dict()), age=state["envs"].age.tolist())
            seen.update(taken=state["envs"].call("steps_taken"))
            raise Crash
        yield

    iterations = common.Run.iterations
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(common.Run, "iterations", look)
        resume("ppo", folder, total_steps=192)
    assert seen["actor"] == comparable(before["policy"]) and seen["age"] == [0] * 4
    assert seen["taken"][0] >= 96 / 4
    assert capsys.readouterr().err.count("new episode") == 1


def test_a_simulator_that_can_exist_only_once_trains_and_is_scored_at_the_end(folder, capsys):
    train("ppo", folder, env="batched_envs:Alone", eval_every=32, eval_episodes=4)
    assert result(folder)["eval_return_mean"] == 2.5 and len(rows(folder / "eval.csv")) == 1
    assert (folder / "best.pt").exists() and capsys.readouterr().err.count("exists already") == 1


def test_envpool_follows_the_seed_and_evaluation_leaves_training_alone(tmp_path):
    def run(name, **flags):
        return outcome(train("ppo", tmp_path / name, env="envpool:CartPole-v1", **flags))

    assert run("plain") == run("scored", eval_every=32, eval_episodes=2) != run("other", seed=2)


def test_envpools_transitions_follow_the_physics():
    steps = rollout(start("envpool:CartPole-v1", 16), 40, action=1)
    assert torch.allclose(steps.next_obs[..., 0], steps.obs[..., 0] + 0.02 * steps.obs[..., 1], atol=1e-6)
    assert (steps.obs[steps.age == 0].abs() <= 0.05).all() and (steps.reward == 1).all()
    assert (steps.terminated == (steps.next_obs[..., 2].abs() > 0.2094)).all() and steps.terminated.any()


def test_replay_rebuilds_envpools_stacked_atari_frames():
    envs = start("envpool:Pong-v5", 2, limit=9)
    replay = common.Replay(envs.run, 100, 2, gamma=1)
    steps = [envs.step(np.full(2, 2 + t % 2)) for t in range(20)]
    for step in steps:
        replay.add(step)
    batch, steps = replay.gather(np.arange(40)), common.stack(steps, "cpu")
    assert replay.depth == 4 and steps.ended.sum() == 4
    assert (batch.obs == steps.obs.flatten(0, 1)).all()
    assert (batch.next_obs == steps.next_obs.flatten(0, 1)).all()


@pytest.mark.parametrize("env", ["envpool:HalfCheetah-v4", "envpool:CheetahRun-v1"])
def test_envpools_mujoco_trains_and_its_policy_plays_one_copy(env, folder):
    policy = script("sac").load_policy(train("sac", folder, env=env))
    with common.make_env(common.RunArgs(env=env, max_episode_steps=2)) as single:
        obs, _ = single.reset(seed=1)
        assert [single.step(policy(obs))[3] for _ in range(2)] == [False, True]


def from_the_manual(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "batched.md").read_text(), re.DOTALL)
    [block] = [block for block in blocks if f"class {name}(" in block]
    exec(block, namespace := {})
    return namespace[name]


def test_the_manuals_simulator_is_learned(folder):
    ppo = script("ppo")
    ppo.train(ppo.Args(env=from_the_manual("Hover"), preset="batched", total_steps=60_000, run_dir=folder))
    assert result(folder)["eval_return_mean"] > -6  # doing nothing gives about -84


class MockIsaac(gym.Env):
    """Isaac Lab's interface as its source has it: groups of reused tensors, and extras that stay."""

    observation_space = action_space = single_action_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, cfg):
        self.clocks = Clocks(cfg.num_envs, "SameStep", tensors=True, continuous=True)
        self.single_observation_space = Dict(policy=self.clocks.single_observation_space)
        self.cfg, self.extras = cfg, {}

    def reset(self, seed=None, options=None):
        return {"policy": self.clocks.reset(seed=seed)[0]}, self.extras

    def step(self, action):
        obs, reward, terminated, truncated, info = self.clocks.step(action)
        if self.cfg.compute_final_obs and (terminated | truncated).any():
            self.extras["final_obs"] = {"policy": info["final_obs"]}
        return {"policy": obs}, reward, terminated, truncated, self.extras


def test_the_manuals_wrapper_gives_true_transitions_on_a_mock_of_isaac_lab(monkeypatch):
    utils = types.SimpleNamespace(parse_env_cfg=lambda task, **config: types.SimpleNamespace(**config))
    monkeypatch.setitem(sys.modules, "isaaclab_tasks.utils", utils)
    spec = gym.envs.registration.EnvSpec("Isaac-Cartpole-v0", MockIsaac, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    steps = rollout(start(from_the_manual("Isaac"), 3), 12)
    assert (steps.next_obs - steps.obs == torch.tensor([0, 0, 1])).all() and steps.ended.sum() == 6 + 4 + 3
