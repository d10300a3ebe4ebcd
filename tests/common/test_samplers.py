"""Stepping copies of an environment, drawing actions, and drawing minibatches."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import new_run

import common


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
