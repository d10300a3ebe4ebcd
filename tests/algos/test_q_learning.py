"""DQN, Rainbow and PQN against worked numbers."""

import math

import pytest
import torch
from gymnasium.spaces import Discrete
from mathematics import batch_of, close, make_constant, rollout_of, spaces_of, spy
from support import script, train
from torch import tensor

import common
from algos import dqn, pqn, rainbow


@pytest.mark.parametrize(("double_q", "expected"), [(False, 1 + 0.5 * 8), (True, 1 + 0.5 * 2)])
@pytest.mark.parametrize("name", ["dqn", "rainbow"])
def test_double_q_values_the_online_networks_choice(name, double_q, expected):
    module, plain = script(name), {"distributional": False, "noisy": False} if name == "rainbow" else {}
    online, frozen = (
        module.QNetwork(spaces_of(Discrete(2)), module.Args(dueling=False, **plain)) for _ in "ab"
    )
    make_constant(online.net, [1.0, 0.0])
    make_constant(frozen.net, [2.0, 8.0])
    target = module.td_target(batch_of([1], discount=0.5), online, frozen, double_q)
    assert close(target, expected)
    assert not target.requires_grad


def test_the_dueling_mean_is_over_actions():
    assert close(dqn.dueling_q(torch.zeros(2, 1), tensor([[1.0, 3], [10, 30]])), [[-1, 1], [-10, 10]])


def test_td_loss():
    q, target, weight = torch.zeros(2), tensor([1.0, 3]), tensor([1, 1 / 3])
    assert close(dqn.td_loss(q, target, weight, huber=False), 2)
    assert close(dqn.td_loss(q, target, weight, huber=True), (0.5 + 2.5 / 3) / 2)


def test_dqns_priorities_are_the_unweighted_errors(tmp_path, monkeypatch):
    losses, updates = spy(monkeypatch, dqn, "td_loss"), spy(monkeypatch, common.Priorities, "update")
    train("dqn", tmp_path, prioritized=True)
    assert any((weight < 1).any() for (_, _, weight, _), _ in losses)
    for ((q, target, *_), _), ((_, _, errors), _) in zip(losses, updates, strict=True):
        assert close(errors.abs(), (q - target).abs())


def test_rainbows_priorities_are_the_unweighted_losses(tmp_path, monkeypatch):
    losses = spy(monkeypatch, rainbow, "losses_and_priorities")
    updates = spy(monkeypatch, common.Priorities, "update")
    train("rainbow", tmp_path)
    assert len(updates) == 20
    assert all(close(update[0][2], loss[1][0]) for loss, update in zip(losses, updates, strict=True))


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("name", ["dqn", "rainbow"])
def test_copies_do_not_change_how_often_things_happen(name, num_envs, tmp_path, monkeypatch):
    updates, syncs = (spy(monkeypatch, script(name), function) for function in ("td_target", "move_towards"))
    train(
        name, tmp_path, num_envs=num_envs, total_steps=510, learning_starts=0, train_every=10, target_every=51
    )
    assert (len(updates), len(syncs)) == (51, 10)


def test_epsilon_goes_on_from_where_a_resumed_run_was(tmp_path, monkeypatch):
    flags = {"epsilon_end": 0.05, "exploration_fraction": 1, "num_envs": 10, "learning_starts": 1000}
    train("dqn", tmp_path, total_steps=500, **flags)
    calls = spy(monkeypatch, dqn, "epsilon_at")
    dqn.train(dqn.Args(resume=tmp_path, total_steps=1000))
    assert close(calls[0][1], 0.525)


def test_soft_target_update():
    follower = [tensor([0.0, 10])]
    dqn.move_towards(follower, [tensor([10.0, 10])], tau=0.1)
    assert close(follower[0], [1, 10])


@pytest.mark.parametrize(
    ("reward", "expected"), [(0, [0, 1, 0]), (5, [0, 0, 1]), (-5, [1, 0, 0]), (0.25, [0, 0.75, 0.25])]
)
def test_projection_keeps_all_the_mass(reward, expected):
    returns, probs = torch.full((1, 3), float(reward)), tensor([[0.2, 0.3, 0.5]])
    assert close(rainbow.project(returns, probs, tensor([-1.0, 0, 1])), [expected])


def test_the_distributional_loss_is_the_kl_divergence():
    losses, _ = rainbow.losses_and_priorities(torch.zeros(2, 2), tensor([[1, 0], [0.5, 0.5]]))
    assert close(losses, [math.log(2), 0])


def test_noise_is_redrawn_for_acting_and_absent_from_evaluation():
    network, obs = rainbow.QNetwork(spaces_of(Discrete(2)), rainbow.Args()), torch.ones(1, 2)
    assert not torch.equal(network(obs), network(obs))
    assert torch.equal(network.eval()(obs), network(obs))


@pytest.mark.parametrize(("v_max", "unit"), [(100, 0.12), (10, 1), (2, 1.5), (0.5, 6)])
def test_the_longest_return_fills_from_a_quarter_to_all_of_the_support(v_max, unit, tmp_path, monkeypatch):
    targets = spy(monkeypatch, rainbow, "td_target")
    train("rainbow", tmp_path, env="tiny_envs:Counter", gamma=1, n_step=1, v_min=0, v_max=v_max)
    assert close(targets[-1][0][0].reward, 1 / unit)  # Counter's return is 3


@pytest.mark.parametrize(
    ("ends", "expected"),
    [({}, [2.3125, 3.25, 5]), ({"terminated": [1]}, [1.75, 1, 5]), ({"truncated": [1]}, [2.25, 3, 5])],
)
def test_q_lambda(ends, expected):
    returns = pqn.lambda_returns(rollout_of([1, 1, 1], **ends), tensor([[2.0], [4], [8]]), gamma=0.5, lam=0.5)
    assert close(returns[:, 0], expected)


@pytest.mark.parametrize("normalized", [True, False])
def test_pqn_divides_rewards_by_the_spread_of_their_discounted_sum(normalized, tmp_path, monkeypatch):
    calls = spy(monkeypatch, pqn, "lambda_returns")
    train("pqn", tmp_path, env="Acrobot-v1", total_steps=16, gamma=1, normalize_reward=normalized)
    spread = math.sqrt(63 / 12) if normalized else 1  # of the sums -1, -2, ..., -8
    assert calls[0][0][0].reward.unique().tolist() == [pytest.approx(-1 / spread)]


def test_pqns_targets_carry_no_gradient(tmp_path, monkeypatch):
    calls = spy(monkeypatch, torch.nn.functional, "mse_loss")
    train("pqn", tmp_path)
    assert calls and all(q.requires_grad and not target.requires_grad for (q, target), _ in calls)
