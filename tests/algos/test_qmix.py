"""QMIX's mixer and target, against worked numbers, known values and its paper's two-step game."""

import itertools
import math

import pytest
import torch
from support import checkpoint
from team_envs import Relay, TwoStep, Wages
from team_runs import play_raw, train

import common
from algos import qmix


def start(env, **flags):
    args = qmix.Args(env=env, **flags)
    run = common.Run(args, __file__, ["Discrete team"], masked=True)
    return args, run.spaces, common.Envs(run).obs


def test_the_mixer_against_worked_numbers():
    args, spaces, obs = start(Wages, mixer_size=2)
    mixer = qmix.Mixer(spaces, args)
    outputs = {
        "first_weights": [1, -2, -3, 4],
        "first_biases": [1, -9],
        "last_weights": [-2, 1],
        "last_bias": [-5],
    }
    for name, output in outputs.items():
        getattr(mixer, name)[-1].weight.data.zero_()
        getattr(mixer, name)[-1].bias.data = torch.tensor(output).float()
    # The hidden units are elu(1 * 2 + 3 * 1 + 1) = 6 and elu(2 * 2 + 4 * 1 - 9) = 1 / e - 1.
    assert mixer(torch.tensor([[2.0, 1.0]]), obs).item() == pytest.approx(2 * 6 + 1 / math.e - 1 - 5)


def test_no_joint_action_is_worth_more_than_each_agents_own_best():
    args, spaces, _ = start(Relay)
    mixer, q, obs = qmix.Mixer(spaces, args), torch.randn(50, 3, 4), torch.randn(50, spaces.obs_size)
    spaces.part(obs, "alive").fill_(1)
    values = [mixer(q[:, range(3), joint], obs) for joint in itertools.product(range(4), repeat=3)]
    assert torch.equal(torch.stack(values).amax(0), mixer(q.amax(-1), obs))


@pytest.mark.parametrize(("double_q", "expected"), [(False, 1 + 0.5 * (4 + 7)), (True, 1 + 0.5 * (3 + 7))])
def test_the_target_leaves_out_illegal_actions_and_absent_agents(double_q, expected):
    args, spaces, obs = start(Relay, mixer=False)  # the runner may take only its second; the porter is absent
    online, target = qmix.QNetwork(spaces, args), qmix.QNetwork(spaces, args)
    online.net.forward = lambda _: torch.tensor([[[0, 0, 1, 0], [9, 0, 0, 9], [0, 0, 0, 0.0]]])
    target.net.forward = lambda _: torch.tensor([[[1, 2, 3, 4], [90, 7, 90, 90], [50, 50, 50, 50.0]]])
    batch = common.Batch(obs, None, torch.ones(1), obs, torch.full([1], 0.5), None)
    assert qmix.td_target(batch, online, target, qmix.Mixer(spaces, args), double_q).item() == expected


def test_agents_explore_apart_and_evenly_over_their_legal_actions():
    args, spaces, obs = start(Wages)
    network = qmix.QNetwork(spaces, args)
    strays = qmix.each_epsilon_greedy(network, obs.expand(4000, -1), 0.5) != network.best_action(obs)
    assert strays.all(1).float().mean() == pytest.approx(1 / 16, abs=0.015)
    args, spaces, obs = start(Relay)
    actions = qmix.each_epsilon_greedy(qmix.QNetwork(spaces, args), obs.expand(4000, -1), 1)
    assert (
        actions[:, 0].bincount().tolist() == pytest.approx([1000] * 4, abs=100) and (actions[:, 1] == 1).all()
    )


@pytest.mark.parametrize(("ends", "value"), [((False, False), 6), ((True, True), 3)])
def test_the_teams_value_bootstraps_from_a_time_limit_and_not_from_an_end(ends, value, folder):
    flags = {"env_kwargs": {"stays": (1, 1), "ends": ends}, "gamma": 0.5, "normalize_reward": False}
    flags |= {"hidden": (8,), "mixer_size": 4, "batch_size": 8, "lr": 0.01, "learning_starts": 0}
    train("qmix", folder, env=Wages, total_steps=400, num_envs=2, train_every=2, target_every=20, **flags)
    (args, spaces, obs), network = start(Wages, **flags), qmix.load_policy(folder).network
    mixer = qmix.Mixer(spaces, args)
    mixer.load_state_dict(checkpoint(folder)["state"]["mixer"])
    assert mixer(network(obs).amax(-1), obs).item() == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize(("mixer", "values"), [(True, [0, 1, 1, 8]), (False, [-1.5, 2.5, 2.5, 6.5])])
def test_the_mixer_can_represent_the_risky_stage_of_the_two_step_game_and_a_sum_cannot(mixer, values):
    args, spaces, obs = start(TwoStep, mixer=mixer)
    mix, q, obs = qmix.Mixer(spaces, args), torch.tensor([[0.0, 1], [0, 1]], requires_grad=True), obs[[0] * 4]
    optimizer = torch.optim.Adam([q, *mix.parameters()], lr=0.02)
    for _ in range(400):
        total = mix(torch.cartesian_prod(*q), obs)
        optimizer.zero_grad()
        (total - torch.tensor([0, 1, 1, 8])).square().mean().backward()
        optimizer.step()
    assert total.tolist() == pytest.approx(values, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "expected"), [(True, 8), (False, 7)])
def test_qmix_wins_the_two_step_game_and_vdn_does_not_on_four_seeds_of_five(mixer, expected, tmp_path):
    """As in the paper, exploration stays uniform, so that what each can represent decides."""
    flags = {"env": TwoStep, "total_steps": 3_000, "train_every": 4, "target_every": 100, "n_step": 1}
    runs = [
        train("qmix", tmp_path / str(n), seed=n, mixer=mixer, epsilon_end=1, **flags) for n in range(1, 6)
    ]
    assert [play_raw(TwoStep(), qmix.load_policy(run), 0) for run in runs].count(expected) >= 4
