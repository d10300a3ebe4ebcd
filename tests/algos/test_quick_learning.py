"""Every script learns, in a few seconds, a task whose actions pay only later."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import BOX_ONLY, SCRIPTS, read_json, script

STEPS = {
    "a2c": 30_000, "acer": 10_000, "actor_critic": 24_000, "crossq": 2_200, "ddpg": 1_200, "dqn": 8_000,
    "droq": 700, "flashsac": 1_200, "fqi": 4_000, "ppo": 10_000, "ppo_lstm": 10_000, "pqn": 8_000,
    "rainbow": 10_000, "reinforce": 6_000, "sac": 1_500, "sac_discrete": 6_000, "td3": 1_500, "tqc": 1_500,
    "trpo": 12_000, "xqc": 1_500, "drq": 2_500, "mrq": 4_000, "rnd": 20_000, "sac_lstm": 1_300,
}  # fmt: skip
# While its values sink to their level at a discount of 0.99, every one-step error blames the action taken.
OTHER_FLAGS = {"actor_critic": {"gamma": 0.8}, "fql": {"cloning_coef": 0.03}, "gail": {"rollout_steps": 24}}


class Homing(gym.Env):
    """Eight moves of up to a quarter. Each step costs the distance from 0 that it started at."""

    observation_space = Box(-3, 3, (1,))

    def __init__(self, continuous):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.left = self.np_random.uniform(-1, 1), 8
        return np.float32([self.position]), {}

    def step(self, action):
        cost, self.left = abs(self.position), self.left - 1
        self.position += np.sum(action) / 4
        return np.float32([self.position]), -cost, False, self.left == 0, {}


def expert(obs, space):
    move = np.clip(-4 * obs, -1, 1)
    return move if isinstance(space, Box) else round(move.item())


def at_random(_, space):
    return space.sample()


FROM_DATA = {
    "bc": (expert, 50_000), "iql": (at_random, 600), "fql": (at_random, 600), "rlpd": (at_random, 900),
    "gail": (expert, 20_000),
}  # fmt: skip


def play(policy, continuous, episodes=200):
    """The mean return, and the transitions by D4RL's names."""
    env, rows = Homing(continuous), []
    env.action_space.seed(0)
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = policy(obs, env.action_space)
            next_obs, reward, _, ended, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, False, ended))
            obs = next_obs
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return arrays["rewards"].sum() / episodes, arrays


def share_of_the_gap(name, folder, continuous=False, **flags):
    """How far the trained policy gets from random play to the expert, on the same episodes."""
    module, continuous = script(name), continuous or name in BOX_ONLY
    args = module.Args(
        env=Homing, env_kwargs={"continuous": continuous}, run_dir=folder, eval_episodes=0, **flags
    )
    policy = module.load_policy(module.train(args))

    def learner(obs, _):
        policy.reset()
        return policy(obs)

    low, reached, high = (play(player, continuous)[0] for player in (at_random, learner, expert))
    return (reached - low) / (high - low)


def test_no_script_is_left_out():
    assert set(SCRIPTS) == {*STEPS, *FROM_DATA, "her"}


@pytest.mark.parametrize("name", STEPS)
def test_it_learns_by_playing(name, folder):
    assert share_of_the_gap(name, folder, total_steps=STEPS[name], **OTHER_FLAGS.get(name, {})) > 0.8


@pytest.mark.parametrize("name", ["a2c", "actor_critic", "ppo", "ppo_lstm", "reinforce", "trpo"])
def test_a_script_for_both_kinds_of_action_learns_real_ones_too(name, folder):
    flags = {"total_steps": 2 * STEPS[name]} | OTHER_FLAGS.get(name, {})
    assert share_of_the_gap(name, folder, continuous=True, **flags) > 0.8


@pytest.mark.parametrize("name", FROM_DATA)
def test_it_learns_from_recorded_play(name, folder, tmp_path):
    player, steps = FROM_DATA[name]
    np.savez(tmp_path / "data.npz", **play(player, name in BOX_ONLY)[1])
    flags = {"data": tmp_path / "data.npz", "total_steps": steps} | OTHER_FLAGS.get(name, {})
    assert share_of_the_gap(name, folder, **flags) > 0.8


def test_her_learns_to_reach_sparse_goals(folder):
    her = script("her")
    her.train(her.Args(env="benchmarks.envs:Puck", run_dir=folder, eval_every=0, eval_episodes=20))
    assert read_json(folder / "result.json")["eval_return_mean"] > -8
