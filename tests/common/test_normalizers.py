"""The normalisers of observations and rewards, against worked numbers."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import common
from plainrun.state import pack, restore


@given(st.integers(0, 999), st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_a_normalizer_has_the_moments_of_all_it_has_seen(seed, sizes):
    data = np.random.default_rng(seed).normal([0, 100], [0.1, 30], (sum(sizes) + 5, 2))
    normalizer = common.Normalizer(2)
    for batch in torch.from_numpy(data).float().split([*sizes, 5]):
        normalizer.update(batch)
    standardised = normalizer(torch.from_numpy(data).float())
    np.testing.assert_allclose(standardised, (data - data.mean(0)) / data.std(0), atol=1e-3)


def test_a_normalizer_moves_only_when_updated_and_clips_outliers():
    normalizer, x = common.Normalizer(2), torch.tensor([[5.0, 3]])
    assert normalizer(x).tolist() == normalizer(x).tolist() == [[5, 3]]
    normalizer.update(torch.tensor([[4.0, 0], [4, 2]]))  # the first feature is constant
    assert normalizer(torch.tensor([[4.0, 1], [5, 3], [4, 99]])).tolist() == [[0, 0], [0.25, 2], [0, 10]]


def test_disabled_normalizers_change_nothing():
    normalizer, x = common.Normalizer(2, enabled=False), torch.tensor([[50.0, 3], [70, 1]])
    normalizer.update(x)
    assert normalizer(x).tolist() == common.RewardNormalizer(2, 0.9, False)(x, x).tolist() == x.tolist()


@given(st.integers(0, 999), st.integers(1, 19), st.floats(0, 1))
def test_rewards_are_divided_by_the_spread_of_their_discounted_sum(seed, cut, gamma):
    rng = np.random.default_rng(seed)
    reward, age = np.float32(rng.normal(1, 2, (20, 2))), rng.integers(4, size=(20, 2))
    sums, total = [], 0
    for now, steps in zip(reward, age, strict=True):
        sums.append(total := now + gamma * total * (steps > 0))

    first, resumed = common.RewardNormalizer(2, gamma), common.RewardNormalizer(2, gamma)
    first(torch.from_numpy(reward[:cut]), torch.from_numpy(age[:cut]))
    restore(resumed, pack(first))
    scaled = resumed(torch.from_numpy(reward[cut:]), torch.from_numpy(age[cut:]))
    np.testing.assert_allclose(scaled, reward[cut:] / np.std(sums), rtol=1e-4)
