"""Stepping copies of an environment, drawing actions, and drawing minibatches."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from mathematics import close
from support import new_run

import common


def drawn(pi):
    torch.manual_seed(0)
    return pi.sample()


def test_a_step_keeps_the_unclipped_action_and_its_own_observations():
    envs = common.Envs(new_run("tiny_envs:Walk", continuous=True), 2)
    start = envs.obs.clone()
    first, second = (envs.step(torch.full((2, 1), 3.0)) for _ in range(2))
    assert first.action.tolist() == [[3], [3]]
    assert first.obs.tolist() == start.tolist() != first.next_obs.tolist() == second.obs.tolist()
    assert start[0].tolist() != start[1].tolist()


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 3))
def test_minibatches_cover_everything_once_an_epoch(count, batch_size, epochs):
    batches = list(common.minibatches(count, batch_size, epochs))
    assert max(map(len, batches)) == min(count, batch_size)
    assert torch.cat(batches).view(epochs, count).sort().values.tolist() == [list(range(count))] * epochs


def test_minibatches_are_shuffled_anew_each_epoch():
    first, second = common.minibatches(50, 50, epochs=2)
    assert list(range(50)) != first.tolist() != second.tolist()


def test_a_gaussian_agrees_with_torchs():
    mean, log_std = torch.tensor([1.0, -2]).expand(20_000, 2), torch.tensor([0.5, -1])
    ours, theirs = common.Gaussian(mean, log_std), torch.distributions.Normal(mean, log_std.exp())
    action = drawn(ours)
    assert close(action.mean(0), [1, -2], 0.05) and close(action.std(0), log_std.exp(), 0.05)
    assert close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    assert close(ours.entropy(), theirs.entropy().sum(-1).mean())


def test_each_part_of_a_categorical_follows_its_own_logits():
    chances = torch.tensor([0.25, 0.75, 0.6, 0, 0.4])
    pi = common.Categorical((chances.log() + 3).clamp(min=-1e30).expand(20_000, 5), [2, 3])
    first, second = drawn(pi).T
    assert close(torch.cat([first.bincount(), second.bincount()]) / 20_000, chances, 0.02)
    assert pi.mode[0].tolist() == [1, 0] and close(pi.log_prob(pi.mode).exp(), 0.75 * 0.6)
    assert close(pi.entropy(), torch.special.entr(chances).sum())


def test_a_rollout_of_large_images_is_valued_in_pieces_and_in_order():
    images, sizes = torch.arange(5, dtype=torch.uint8)[:, None].expand(5, 2**18), []
    [values] = common.in_pieces(lambda piece: sizes.append(len(piece)) or [piece[:, 0]], images)
    assert values.tolist() == [0, 1, 2, 3, 4] and max(sizes) == 2


def test_next_values_are_those_of_each_next_observation_also_where_an_episode_ends():
    envs = common.Envs(new_run("tiny_envs:Walk"), 3)
    rollout = common.stack([envs.step(torch.ones(3, dtype=torch.long)) for _ in range(20)], "cpu")
    found = common.next_values(rollout, rollout.obs[..., 0], lambda obs: obs[:, 0])
    assert rollout.ended.any() and torch.equal(found, rollout.next_obs[..., 0])
