"""--action-mask. Doors raises on an illegal action, so a run that finishes has sent none."""

import numpy as np
import pytest
import torch
from awkward_envs import Doors
from awkward_runs import awkward, train_on
from mathematics import batch_of, close, make_constant, spy
from support import checkpoint, crash_at, outcome, read_json, refusal, resume, script, tiny_flags, words

import common
from algos import a2c, dqn, ppo
from plainrun.logs import Logs
from plainrun.policies import play

each_script = pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "dqn"])
each_source = pytest.mark.parametrize("source", ["observation", "info", "method"])


def masked(name, folder, kwargs=None, **flags):
    return train_on(name, folder, "Doors", kwargs, action_mask=True, **flags)


def refused(capsys, name, folder, env, **kwargs):
    flags = tiny_flags(name, run_dir=folder, action_mask=True, **awkward(name, env, **kwargs))
    return refusal(capsys, name, *words(flags))


@each_source
@each_script
def test_no_illegal_action_is_sent_in_training_in_evaluation_or_by_a_loaded_policy(name, source, folder):
    policy = script(name).load_policy(masked(name, folder, {"source": source}, eval_episodes=3))
    for policy.stochastic in (False, name != "dqn"):
        for seed in range(5):
            assert len([*play(common.ActionMask(Doors(source)), policy, seed)]) == 4


@each_script
def test_without_the_flag_an_illegal_action_is_sent(name, folder):
    with pytest.raises(AssertionError, match="is shut"):
        train_on(name, folder, "Doors")


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])
def test_each_part_of_a_multi_discrete_action_has_its_own_mask(name, folder):
    masked(name, folder, {"rows": 2}, eval_episodes=3)
    assert read_json(folder / "result.json")["eval_return_mean"] > 0


def test_a_shared_trunk_is_masked_in_the_update_too(folder, monkeypatch):
    calls = spy(monkeypatch, ppo.Actor, "score")
    masked("ppo", folder, shared_trunk=True, lr=0)
    assert all(close(entropy, np.log(2), 0.01) for _, (_, entropy) in calls) and calls


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])
def test_the_update_scores_actions_among_the_legal_ones(name, folder, monkeypatch):
    calls = spy(monkeypatch, script(name), "clipped_policy_loss")
    logs = spy(monkeypatch, Logs, "add_metrics")
    masked(name, folder, lr=0, entropy_coef=0.1)
    assert calls and all(close(ratio, 1) for (ratio, *_), _ in calls)
    assert logs and all(close(metrics["entropy"], np.log(2), 0.01) for (*_, metrics), _ in logs)


def test_exploration_is_even_over_the_legal_actions(folder):
    policy = dqn.load_policy(masked("dqn", folder, total_steps=2))
    obs = torch.tensor([[0.0, 0, 1, 0, 0, 1]]).repeat(4000, 1)
    chosen = dqn.legal_epsilon_greedy(policy.network, obs, epsilon=1)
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
def test_an_episode_that_ends_with_no_legal_action_is_worth_its_last_reward(ending, folder, monkeypatch):
    calls = spy(monkeypatch, dqn, "td_target")
    masked("dqn", folder, {"locked_at": 4, "ending": ending}, n_step=1)
    last = [(target - batch.reward)[batch.next_obs[:, 0] == 4] for (batch, *_), target in calls]
    assert close(torch.cat(last), 0)


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])
def test_an_empty_mask_at_the_end_leaves_ppo_finite(name, folder):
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


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Gauge", {}, "found no mask"),
        ("Gauge", {"continuous": True}, "cannot mask Box"),
        ("Doors", {"marks": [-1e9, 0]}, "must be 1 for a legal action"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(env, kwargs, message, folder, capsys):
    assert message in refused(capsys, "ppo", folder, env, **kwargs)
    assert not folder.exists()


def test_a_mask_of_the_wrong_length_is_refused():
    doors = Doors("method")
    doors.action_masks = lambda: [1, 1]
    with pytest.raises(common.BadInput, match="2 entries, for 5 actions"):
        common.ActionMask(doors).reset(seed=0)


@pytest.mark.parametrize(("action_mask", "hints"), [(False, 1), (True, 0)])
def test_a_mask_that_goes_unused_gets_one_hint(action_mask, hints, folder, capsys):
    flags = tiny_flags("ppo", run_dir=folder, env="Taxi-v4", action_mask=action_mask)
    ppo.train(ppo.Args(**flags))
    assert capsys.readouterr().err.count("add --action-mask") == hints


def test_a_script_without_the_flag_is_not_told_to_add_it(folder, capsys):
    a2c.train(a2c.Args(**tiny_flags("a2c", run_dir=folder, env="Taxi-v4")))
    assert "use a script that has --action-mask" in capsys.readouterr().err


def test_without_the_flag_no_mask_is_asked_for(folder):
    assert checkpoint(train_on("ppo", folder, "Namesake", total_steps=16))["step"] == 16


@each_script
def test_a_masked_run_resumes_exactly(name, tmp_path):
    crash_at(48, name, tmp_path / "cut", **awkward(name, "Doors"), action_mask=True, checkpoint_every=48)
    assert outcome(resume(name, tmp_path / "cut")) == outcome(masked(name, tmp_path / "whole"))


@pytest.mark.slow
@each_script
def test_it_learns_to_take_the_higher_of_the_open_doors(name, folder):
    module = script(name)
    module.train(module.Args(run_dir=folder, action_mask=True, total_steps=10_000, **awkward(name, "Doors")))
    policy = module.load_policy(folder)
    for seed in range(10):
        for obs, action, *_ in play(common.ActionMask(Doors()), policy, seed):
            assert action == np.flatnonzero(obs["action_mask"]).max()
