"""Action masks. Doors raises on an illegal action, so a run that finishes has sent none."""

import numpy as np
import pytest
import torch
from awkward_envs import Doors
from awkward_runs import awkward, train_on
from mathematics import batch_of, close, make_constant
from support import (
    MASKING_SCRIPTS,
    checkpoint,
    crash_at,
    curves,
    outcome,
    read_json,
    refusal,
    resume,
    sampled,
    script,
    tiny_flags,
    train,
    words,
)

import common
from algos import dqn, ppo
from benchmarks.playing.episodes import play

each_script = pytest.mark.parametrize("name", MASKING_SCRIPTS)
each_source = pytest.mark.parametrize("source", ["observation", "info", "method"])


def masked(name, folder, kwargs=None, **flags):
    return train_on(name, folder, "Doors", kwargs, **flags)


def refused(capsys, name, folder, env, **kwargs):
    flags = tiny_flags(name, run_dir=folder, **awkward(name, env, **kwargs))
    return refusal(capsys, name, *words(flags))


@each_source
@sampled(MASKING_SCRIPTS, quick=["dqn", "ppo"])
def test_no_illegal_action_is_sent_in_training_in_evaluation_or_by_a_loaded_policy(name, source, folder):
    policy = script(name).load_policy(masked(name, folder, {"source": source}, eval_episodes=3))
    ways = {False, hasattr(policy.network, "sample_action")}
    for policy.stochastic in ways:
        for seed in range(5):
            assert len([*play(common.ActionMask(Doors(source)), policy, seed)]) == 4


@each_script
def test_a_mask_is_obeyed_by_default(name, folder):
    assert read_json(masked(name, folder, eval_episodes=3) / "result.json")["eval_return_mean"] > 0


@each_script
def test_no_action_mask_lets_an_illegal_action_through(name, folder):
    with pytest.raises(AssertionError, match="is shut"):
        train_on(name, folder, "Doors", action_mask=False)


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])
def test_each_part_of_a_multi_discrete_action_has_its_own_mask(name, folder):
    masked(name, folder, {"rows": 2}, eval_episodes=3)
    assert read_json(folder / "result.json")["eval_return_mean"] > 0


@pytest.mark.parametrize(("name", "flags"), [("ppo", {}), ("ppo", {"shared_trunk": True}), ("ppo_lstm", {})])
def test_the_update_scores_actions_among_the_legal_ones(name, flags, folder):
    charted = curves(masked(name, folder, lr=0, entropy_coef=0.1, log_every=16, **flags))
    assert close([value for _, value in charted["losses/approx_kl"]], 0)
    assert close([value for _, value in charted["losses/entropy"]], np.log(2), 0.01)


def test_a_masked_policy_that_is_given_a_bare_observation_says_what_to_do(folder):
    policy = ppo.load_policy(masked("ppo", folder, total_steps=16))
    with pytest.raises(common.BadInput, match=r"ActionMask\(env\).*'observation', 'action_mask'"):
        policy(np.float32([0]))
    assert policy({"observation": np.float32([0]), "action_mask": [0, 0, 0, 1, 0]}) == 3


def test_exploration_is_even_over_the_legal_actions(folder):
    policy = dqn.load_policy(masked("dqn", folder, total_steps=2))
    obs = torch.tensor([[0.0, 0, 1, 0, 0, 1]]).repeat(4000, 1)
    chosen = dqn.epsilon_greedy(policy.network, obs, epsilon=1)
    assert close(chosen.bincount(minlength=5) / 4000, [0, 0.5, 0, 0, 0.5], 0.04)


@pytest.mark.parametrize(("double_q", "expected"), [(False, 1 + 0.5 * 4), (True, 1 + 0.5 * 2)])
def test_an_illegal_action_is_never_bootstrapped_from(double_q, expected, folder):
    online, frozen = (
        dqn.load_policy(masked("dqn", folder, total_steps=2, dueling=False)).network for _ in "ab"
    )
    make_constant(online.net, [9.0, 1, 9, 9, 0])
    make_constant(frozen.net, [100.0, 2, 100, 100, 4])
    batch = batch_of([1], discount=0.5)._replace(next_obs=torch.tensor([[0.0, 0, 1, 0, 0, 1]]))
    assert close(dqn.td_target(batch, online, frozen, double_q), expected)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_episode_that_ends_with_no_legal_action_is_terminal(ending, folder):
    replay = checkpoint(masked("dqn", folder, {"locked_at": 4, "ending": ending}, total_steps=32))["state"][
        "replay"
    ]
    assert replay["terminated"][:32].tolist() == ([False] * 6 + [True] * 2) * 4


@each_script
def test_an_empty_mask_at_the_end_leaves_the_weights_finite(name, folder):
    masked(name, folder, {"locked_at": 4, "ending": "truncated"})
    assert all(weight.isfinite().all() for weight in checkpoint(folder)["policy"].values())


def test_a_time_limit_with_legal_actions_left_still_bootstraps(folder):
    replay = checkpoint(masked("dqn", folder, {"ending": "truncated"}))["state"]["replay"]
    assert not replay["terminated"].any()


@pytest.mark.parametrize("locked_at", [0, 3])
@each_source
def test_an_empty_mask_within_an_episode_is_an_error(source, locked_at, folder, capsys):
    assert "mask is empty" in refused(capsys, "ppo", folder, "Doors", source=source, locked_at=locked_at)
    assert folder.exists() == (locked_at > 0)


def test_a_mask_of_other_numbers_is_refused(folder, capsys):
    assert "--no-action-mask" in refused(capsys, "ppo", folder, "Doors", marks=[-1e9, 0])
    assert not folder.exists()


def test_a_mask_of_the_wrong_length_is_refused():
    doors = Doors("method")
    doors.action_masks = lambda: [1, 1]
    with pytest.raises(common.BadInput, match="2 entries, for 5 actions"):
        common.ActionMask(doors).reset(seed=0)


@pytest.mark.parametrize(
    ("name", "flags", "warnings"), [("ppo", {}, 0), ("ppo", {"action_mask": False}, 1), ("a2c", {}, 1)]
)
def test_a_mask_that_goes_unused_gets_one_warning(name, flags, warnings, folder, capsys):
    train(name, folder, env="Taxi-v4", total_steps=16, **flags)
    assert capsys.readouterr().err.count("action mask") == warnings


def test_a_method_that_only_shares_the_name_is_no_mask(folder):
    assert checkpoint(train_on("ppo", folder, "Namesake", total_steps=16))["step"] == 16


@each_script
def test_a_masked_run_resumes_exactly(name, tmp_path):
    crash_at(48, name, tmp_path / "cut", **awkward(name, "Doors"), checkpoint_every=48)
    assert outcome(resume(name, tmp_path / "cut")) == outcome(masked(name, tmp_path / "whole"))


@pytest.mark.slow
@each_script
def test_it_learns_to_take_the_higher_of_the_open_doors(name, folder):
    module = script(name)
    steps = 20_000 if name == "pqn" else 10_000  # five of its rollouts
    module.train(module.Args(run_dir=folder, total_steps=steps, **awkward(name, "Doors")))
    policy = module.load_policy(folder)
    for seed in range(10):
        for obs, action, *_ in play(common.ActionMask(Doors()), policy, seed):
            assert action == np.flatnonzero(obs["action_mask"]).max()
