"""MR.Q against worked numbers."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from mathematics import batch_of, close, make_constant, spaces_of, spy
from support import checkpoint, comparable, walk
from torch import tensor

import common
from algos import mrq

ARGS = mrq.Args(code_size=2, hidden=(4,))


def test_two_hot_weights_lie_on_neighbours_and_give_back_the_reward():
    even = torch.linspace(-10, 10, 65).double()
    bins, rewards = even.sign() * (even.abs().exp() - 1), tensor([0, 0.1, -3.7, 900, 1e6])
    weights = mrq.two_hot(rewards)
    assert close(weights.sum(-1), 1) and weights.count_nonzero(-1).tolist() == [1, 2, 2, 2, 1]
    assert close(weights.double() @ bins, [0, 0.1, -3.7, 900, math.exp(10) - 1], 1e-2)


def test_the_models_loss_by_hand_counts_a_terminal_step_and_nothing_after_it():
    model = mrq.Model(spaces_of(Box(-1, 1, (1,))), ARGS)
    make_constant([model.head], [1.0, 1.0] + [0.0] * 65 + [0.25])
    discount, mask = tensor([[0.9], [0], [0.9]]), tensor([[True], [True], [False]])
    window = common.Batch(None, torch.zeros(3, 1, 1), torch.ones(3, 1), None, discount, None)
    next_codes = tensor([[[1.0, 3.0]], [[0, 0]], [[99, 99]]])
    expected = (2 + 1) + 0.1 * 2 * math.log(65) + 0.1 * (0.25**2 + 0.75**2)
    assert close(mrq.model_loss(torch.zeros(1, 2), model, window, next_codes, mask), expected)


def test_the_model_runs_on_its_own_predictions(monkeypatch):
    model, calls = mrq.Model(spaces_of(Discrete(3)), ARGS), spy(monkeypatch, mrq.Model, "forward")
    window = common.Batch(None, tensor([[2], [0]]), torch.ones(2, 1), None, torch.ones(2, 1), None)
    mrq.model_loss(torch.zeros(1, 2), model, window, torch.ones(2, 1, 2), torch.ones(2, 1, dtype=bool))
    assert calls[1][0][1].equal(model.head(calls[0][1])[:, :2])


@pytest.mark.parametrize(("learned_in", "expected"), [(0, 1), (2, 2.5), (4, 4)])
def test_the_target_takes_the_lower_critic_in_the_present_unit(learned_in, expected):
    spaces = spaces_of(Box(-1, 1, (1,)))
    targets = mrq.Actor(spaces, ARGS), mrq.Model(spaces, ARGS), mrq.Critic(ARGS)
    for net, value in zip(targets[2].nets, (5.0, 3.0), strict=True):
        make_constant(net, [value])
    targets[2].unit.fill_(learned_in)
    assert close(mrq.td_target(batch_of([1], 0.5), targets, 2.0, ARGS), expected)


def test_the_encoder_learns_in_bursts_from_its_own_loss_alone(tmp_path, monkeypatch):
    def encoder(label, **flags):
        saved = checkpoint(walk("mrq", tmp_path / label, **flags))["state"]
        weights = {key: weight for key, weight in saved["actor"].items() if key.startswith("encoder")}
        return comparable([weights, saved["model"]])

    assert encoder("still", encoder_lr=0, lr=0, critic_lr=0) == encoder("others", encoder_lr=0)
    calls = spy(monkeypatch, mrq, "model_loss")
    assert encoder("own", target_every=8) != encoder("still", encoder_lr=0, lr=0, critic_lr=0)
    assert len(calls) == 24  # before the 1st, 9th and 17th of 20 updates


def test_no_priority_is_below_one(folder):
    leaves = checkpoint(walk("mrq", folder))["state"]["priorities"]["leaves"]
    assert close(leaves.min(), 1) and leaves.max() > 1.01


def test_all_three_rates_fall_together(folder):
    state = checkpoint(walk("mrq", folder, lr=3e-3, critic_lr=2e-3, encoder_lr=1e-3))["state"]
    rates = [state[f"{name}_optimizer"]["param_groups"][0]["lr"] for name in ("actor", "critic", "encoder")]
    assert rates[2] < 1e-4 and close([rate / rates[2] for rate in rates], [3, 2, 1])
