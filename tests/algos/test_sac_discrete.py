"""Discrete SAC against worked numbers."""

import math

import pytest
import torch
from gymnasium.spaces import Discrete
from mathematics import batch_of, close, make_constant, spaces_of, spy
from support import checkpoint, curves, tiny_env, train, walk
from torch import tensor

import common
from algos import sac_discrete

ENTROPY = 0.5623  # of the chances 1/4 and 3/4


def make_networks(monkeypatch):
    """Every Actor and Critic that is built from now on gives these numbers. The lower Q is 1, 4."""
    logits, q = (0, math.log(3)), [(1, 8), (2, 4)]
    outputs, network = iter([logits, *q, *q]), sac_discrete.network

    def constant(spaces, args):
        net = network(spaces, args)
        make_constant(net, [float(number) for number in next(outputs)])
        return net

    monkeypatch.setattr(sac_discrete, "network", constant)


def test_the_target_takes_the_lower_critic_for_each_action_and_adds_the_entropy(monkeypatch):
    make_networks(monkeypatch)
    spaces, args = spaces_of(Discrete(2)), sac_discrete.Args()
    actor = sac_discrete.Actor(spaces, args)
    critic, target_critic = sac_discrete.Critic(spaces, args), sac_discrete.Critic(spaces, args)
    make_constant(critic.nets[0], [5.0, 6.0])
    batch = batch_of([1, 2, 3], 0.5)._replace(action=tensor([1, 0, 1]), discount=tensor([0.5, 0.5, 0]))
    q, target = sac_discrete.q_and_target(batch, actor, critic, target_critic, alpha=tensor(2.0))
    value = 1 / 4 + 4 * 3 / 4 + 2 * ENTROPY
    assert close(q, [[6, 5, 6], [4, 2, 4]]) and close(target, [1 + value / 2, 2 + value / 2, 3])
    assert q.requires_grad and not target.requires_grad


def test_the_losses_of_the_actor_and_the_temperature(folder, monkeypatch):
    make_networks(monkeypatch)
    logged = curves(walk("sac_discrete", folder, lr=0, critic_lr=0, alpha=2, target_entropy=0.5))
    last = [logged[f"losses/{name}"][-1][1] for name in ("entropy", "actor_loss", "alpha_loss")]
    assert close(last, [ENTROPY, -3.25 - 2 * ENTROPY, math.log(2) * (ENTROPY - 0.5 * math.log(2))], 1e-3)


def test_the_soft_value_is_highest_at_the_softmax_of_q_over_alpha():
    q, alpha = tensor([[[1.0, 2.0, 4.0]]]), tensor(2.0)
    logits = (q[0] / alpha).requires_grad_()
    value = sac_discrete.soft_value(logits.log_softmax(-1), q, alpha)
    value.backward()
    assert close(value, alpha * logits.logsumexp(-1)) and close(logits.grad, 0)


def test_an_action_whose_chance_rounds_to_zero_gives_no_nan():
    logits = tensor([[0.0, -1000.0]], requires_grad=True)
    value = sac_discrete.soft_value(logits.log_softmax(-1), tensor([[[3.0, 5.0]]]), tensor(1.0))
    value.backward()
    assert close(value, 3) and logits.grad.isfinite().all()


@pytest.mark.parametrize(("share", "sign"), [(0.1, -1), (1, 1)])
def test_the_temperature_moves_the_entropy_towards_its_target(share, sign, folder):
    walk("sac_discrete", folder, target_entropy=share, alpha=1)
    assert checkpoint(folder)["state"]["log_alpha"].sign() == sign


def test_the_critic_learns_the_known_soft_value(folder, monkeypatch):
    """Q = 1 + (Q + alpha log 2) / 2, as both actions pay 1 and the policy stays uniform."""
    calls = spy(monkeypatch, common.Run, "iterations")
    flags = {"total_steps": 600, "gamma": 0.5, "n_step": 1, "tau": 0.5, "critic_lr": 0.03, "target_every": 4}
    train("sac_discrete", folder, **tiny_env("sac_discrete", "OneState"), **flags, alpha=1, learn_alpha=False)
    assert close(calls[0][0][1]["critic"](torch.ones(1, 1)), 2 + math.log(2), 0.05)


def test_samples_follow_the_policy(monkeypatch):
    make_networks(monkeypatch)
    actor, obs = sac_discrete.Actor(spaces_of(Discrete(2)), sac_discrete.Args()), torch.zeros(4000, 2)
    assert close(actor.sample_action(obs).float().mean(), 0.75, 0.03) and actor.best_action(obs).all()
