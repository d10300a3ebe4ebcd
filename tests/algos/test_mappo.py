"""MAPPO's own parts, against worked numbers and known values. Its losses are ppo.py's."""

import math

import pytest
import torch
from support import checkpoint
from team_envs import Relay, TwoStep, Wages
from team_runs import train

import common
from algos import mappo


def start(env, **flags):
    args = mappo.Args(env=env, **flags)
    run = common.Run(args, __file__, ["Discrete team", "Box team"], masked=True)
    return args, run, common.Envs(run)


@pytest.mark.parametrize(("ends", "first"), [(True, [5.5, 1]), (False, [7.5, 5])])
def test_an_agents_advantage_stops_where_it_leaves_and_bootstraps_only_from_a_time_limit(ends, first):
    _, run, envs = start(Wages, env_kwargs={"stays": (2, 3), "ends": (ends, False)})
    steps = [envs.step(torch.zeros(1, 2, dtype=torch.long)) for _ in range(4)]
    rollout = mappo.each_agents(common.stack(steps, run.device), run.spaces)
    advantage = common.gae(rollout, torch.zeros(4, 2), torch.full((4, 2), 8.0), gamma=0.5, lam=1)
    assert advantage[:2, 0].tolist() == first  # a TD error is the reward + 0.5 * 8, or at an end the reward
    assert advantage[:, 1].tolist() == [10.5, 9, 6, 6] and advantage[3, 0] == 5


def test_the_policy_starts_uniform_over_each_agents_own_legal_actions():
    args, run, envs = start(Relay)
    pi = mappo.Actor(run.spaces, args)(envs.obs)
    chances = torch.stack([pi.log_prob(torch.full((1, 3, 1), action))[0].exp() for action in range(4)], 1)
    torch.testing.assert_close(chances[:2], torch.tensor([[0.25] * 4, [0, 1, 0, 0]]), atol=0.02, rtol=0)


def test_a_dimension_that_an_agent_lacks_has_no_gradient():
    args, run, envs = start(Relay, env_kwargs={"continuous": True})
    actor = mappo.Actor(run.spaces, args)
    actor(envs.obs).log_prob(torch.full((1, 3, 4), 2.0))[0, 1].backward()  # the runner has three of four
    for gradient in (actor.log_std.grad, actor.net[-1].bias.grad):
        assert (gradient != 0).tolist() == [True, True, True, False]


@pytest.mark.parametrize("central", [True, False])
def test_only_a_central_critic_sees_the_state(central):
    args, run, envs = start(TwoStep, central_critic=central)
    views = mappo.Views(run.spaces, normalize=False)
    critic, other = mappo.Critic(run.spaces, args, views.size), envs.obs.clone()
    run.spaces.part(other, "state").add_(1)
    value, other_value = (critic(critic.inputs(obs, views(obs))) for obs in (envs.obs, other))
    assert torch.equal(value, other_value) != central


def test_each_agent_is_normalised_by_its_own_steps_in_play_and_told_which_it_is():
    _, run, _ = start(Wages)
    views, obs = mappo.Views(run.spaces, normalize=True), torch.zeros(3, run.spaces.obs_size)
    run.spaces.part(obs, "observations")[:] = torch.tensor([[100, 1], [300, 3], [0, 2]])
    run.spaces.part(obs, "alive")[:] = torch.tensor([[1, 1], [1, 1], [0, 1]])
    views.update(obs)
    torch.testing.assert_close(views(obs)[0], torch.tensor([[-1, 1, 0], [-math.sqrt(1.5), 0, 1]]))


@pytest.mark.parametrize(
    ("stays", "ends", "values"),
    [((3, 3), (False, False), [2, 4]), ((1, 3), (False, False), [2, 4]), ((1, 3), (True, False), [1, 4])],
)
def test_the_critic_learns_each_agents_own_value(stays, ends, values, folder):
    flags = {"num_envs": 2, "rollout_steps": 12, "epochs": 10, "hidden": (16,), "lr": 0.02, "gamma": 0.5}
    flags |= {
        "env_kwargs": {"stays": stays, "ends": ends},
        "normalize_reward": False,
        "central_critic": False,
    }
    train("mappo", folder, env=Wages, total_steps=600, **flags)
    (args, run, envs), views = start(Wages, **flags), mappo.load_policy(folder).network.views
    critic = mappo.Critic(run.spaces, args, views.size)
    critic.load_state_dict(checkpoint(folder)["state"]["critic"])
    assert critic(critic.inputs(envs.obs, views(envs.obs)))[0].tolist() == pytest.approx(values, abs=0.05)
