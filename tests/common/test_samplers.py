"""Making environments, mapping their spaces, the normalisers, minibatches and Run.due."""

import itertools
import json
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from support import new_run
from tiny_envs import SPACES, Counter, Spaced

import common
from plainrun.gym_spaces import describe_space, rebuild_space
from plainrun.isolation import SEED_STREAMS, episode_seed
from plainrun.state import pack, restore

OBSERVATIONS = sorted(SPACES.keys() - {"text", "sequence"})
ACTIONS = [name for name in OBSERVATIONS if SPACES[name].shape is not None and len(SPACES[name].shape) < 3]


def spaces(observations=SPACES["box"], actions=SPACES["box"], bins=0, pixels=True):
    return common.Spaces(describe_space(observations), describe_space(actions), bins, pixels)


def make_env(env, **flags):
    return common.make_env(common.RunArgs(env=env, **flags))


@pytest.mark.parametrize("env", ["tiny_envs:Counter", "tiny_envs:TinyCounter-v0", "TinyCounter-v0"])
def test_an_environment_gets_its_kwargs_and_time_limit(env):
    made = make_env(env, env_kwargs={"continuous": True}, max_episode_steps=2)
    assert isinstance(made.unwrapped, Counter) and isinstance(made.action_space, Box)
    made.reset()
    assert [made.step([0])[2:4] for _ in range(2)] == [(False, False), (False, True)]


def test_a_time_limit_replaces_the_registered_one():
    assert make_env("Pendulum-v1", max_episode_steps=900).spec.max_episode_steps == 900


@pytest.fixture
def module_here(tmp_path, monkeypatch):
    """Writes the module `mine` into the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    return (tmp_path / "mine.py").write_text


def test_the_working_directory_is_importable(module_here):
    module_here("import tiny_envs\ndef build(): return tiny_envs.Counter()")
    assert isinstance(make_env("mine:build"), Counter)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import no_such_module", ImportError),
        ("def build(): return len(5)", TypeError),
        ("import gymnasium\ndef build(): return gymnasium.make('Nowhere-v0')", Exception),
        ("import gymnasium\ngymnasium.register('build', lambda: len(5))", TypeError),
    ],
)
def test_a_fault_in_the_users_module_keeps_its_traceback(module_here, source, error):
    module_here(source)
    with pytest.raises(error) as caught:
        make_env("mine:build")
    assert not isinstance(caught.value, common.BadInput)


def test_every_episode_has_its_own_seed():
    keys = [*itertools.product(["train"], range(5), range(5), range(5))]
    keys += itertools.product(set(SEED_STREAMS) - {"train"}, range(5), range(5))
    assert len({episode_seed(*key) for key in keys}) == len(keys)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_space_survives_being_written_as_plain_values(name):
    description = json.loads(json.dumps(describe_space(SPACES[name])))
    rebuilt = rebuild_space(description)
    assert type(rebuilt) is type(SPACES[name]) and rebuilt.dtype == SPACES[name].dtype
    assert rebuilt.contains(SPACES[name].sample()) and describe_space(rebuilt) == description


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_an_encoded_observation_is_a_copy_of_the_stated_shape(name, pixels):
    mapping, obs = spaces(SPACES[name], pixels=pixels), Spaced(name).reset(seed=0)[0]
    encoded = mapping.encode(obs)
    assert (encoded.shape, encoded.dtype) == (mapping.obs_shape, mapping.obs_dtype)
    assert encoded.size == mapping.obs_size
    assert mapping.image or (encoded.ndim, encoded.dtype) == (1, np.float32)
    assert not (isinstance(obs, np.ndarray) and np.shares_memory(obs, encoded))


@pytest.mark.parametrize(
    ("name", "obs", "expected"),
    [
        ("offset", -6, [0, 1, 0]),
        ("tuple", (3, np.float32([0.5, -1])), [0, 0, 1, 0.5, -1]),
        ("multi_discrete", np.array([[1, -1], [8, 0]]), [0, 1, 1, 0, 0, 0, 0, 0, 1, 1, 0]),
        ("sorted_dict", {"b": [1], "a": [0, -1]}, [0, -1, 1]),
        ("keyword_dict", {"a": [0, -1], "b": [1]}, [1, 0, -1]),
        ("box", [0.5, 1], [0.5, 1]),
    ],
)
def test_encoded_observations(name, obs, expected):
    assert spaces(SPACES[name]).encode(obs).tolist() == expected


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *[(shape, (0, 1, 2)) for shape in [(4, 84, 84), (3, 60, 80), (3, 80, 60), (1, 5, 5), (17, 8, 8)]],
        *[
            (shape, (2, 0, 1))
            for shape in [(84, 84, 4), (210, 160, 3), (60, 80, 1), (10, 10, 10), (8, 8, 17)]
        ],
    ],
)
def test_images_come_channels_first_as_bytes(shape, axes):
    space = Box(0, 255, shape, np.uint8, seed=0)
    image = space.sample()
    np.testing.assert_array_equal(spaces(space).encode(image), image.transpose(axes), strict=True)


@pytest.mark.parametrize(("name", "brightest"), [("grey", 255), ("grid", True), ("float_image", 1.0)])
def test_pixels_are_scaled_to_one(name, brightest):
    mapping = spaces(SPACES[name])
    image = torch.from_numpy(mapping.encode(np.full(SPACES[name].shape, brightest)))
    scaled = common.ScalePixels(mapping)(image)
    assert scaled.dtype == torch.float32 and scaled.unique().tolist() == [1]


def test_network_outputs_span_lopsided_bounds():
    decoded = spaces(actions=SPACES["lopsided"]).decode(np.float32([[0, 0], [-1, 1], [0.5, -7]]))
    assert decoded.tolist() == [[3, 4], [2, 9], [3.5, -1]]


@pytest.mark.parametrize(
    ("name", "expected"), [("unbounded", [7, 7]), ("half_bounded", [7, -2]), ("largest_float", [7])]
)
def test_unbounded_actions_are_not_scaled(name, expected):
    mapping = spaces(actions=SPACES[name])
    assert mapping.action_kind == "unbounded Box"
    assert mapping.decode(np.full((1, len(expected)), 7.0)).tolist() == [expected]


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("name", ACTIONS)
def test_every_output_decodes_to_a_valid_action(name):
    mapping, rng = spaces(actions=SPACES[name]), np.random.default_rng(0)
    if mapping.continuous:
        outputs = np.float32(rng.choice([-1e9, -1, -0.3, 0, 1, 1 + 1e-7, 1e9], (30, mapping.action_size)))
    else:
        outputs = rng.integers(mapping.choices, size=(30, len(mapping.choices)))
    before = outputs.copy()
    assert all(map(SPACES[name].contains, mapping.split(mapping.decode(outputs))))
    np.testing.assert_array_equal(outputs, before)


def test_action_bins_make_a_grid_that_reaches_the_bounds():
    mapping = spaces(actions=SPACES["lopsided"], bins=3)
    assert (mapping.action_kind, mapping.action_size) == ("Discrete", 9)
    assert mapping.decode(np.arange(9)).tolist() == [[x, y] for x in (2, 3, 4) for y in (-1, 4, 9)]


@pytest.mark.parametrize(("name", "bins"), [("box", 1), ("matrix", 11), ("discrete", 3), ("unbounded", 3)])
def test_impossible_action_bins_are_refused(name, bins):
    with pytest.raises(common.BadInput, match="--action-bins"):
        spaces(actions=SPACES[name], bins=bins)


def test_a_step_keeps_the_unclipped_action_and_its_own_observations():
    envs = common.Envs(new_run("tiny_envs:Walk", continuous=True), 2)
    start = envs.obs.clone()
    first, second = (envs.step(torch.full((2, 1), 3.0)) for _ in range(2))
    assert first.action.tolist() == [[3], [3]]
    assert first.obs.tolist() == start.tolist() != first.next_obs.tolist() == second.obs.tolist()
    assert start[0].tolist() != start[1].tolist()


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
    assert normalizer(torch.tensor([[4.0, 1], [5, 3]])).tolist() == [[0, 0], [10, 2]]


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


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 3))
def test_minibatches_cover_everything_once_an_epoch(count, batch_size, epochs):
    batches = list(common.minibatches(count, batch_size, epochs))
    assert max(map(len, batches)) == min(count, batch_size)
    assert torch.cat(batches).view(epochs, count).sort().values.tolist() == [list(range(count))] * epochs


def test_minibatches_are_shuffled_anew_each_epoch():
    first, second = common.minibatches(50, 50, epochs=2)
    assert list(range(50)) != first.tolist() != second.tolist()


def events(strides, *args, **kwargs):
    run, owed = new_run("tiny_envs:Counter"), []
    for stride in strides:
        run.previous_step, run.step = run.step, run.step + stride
        owed += run.due(*args, **kwargs)
    return owed


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize(("every", "count"), [(10, 501), (501, 10), (0, 0)])
def test_no_event_is_skipped_with_several_copies(copies, every, count):
    assert events([copies] * (5010 // copies), every) == list(range(count))


@given(st.lists(st.integers(1, 30), max_size=20), st.integers(1, 20), st.integers(0, 50), st.integers(1, 3))
def test_events_are_the_same_whatever_the_strides(strides, every, after, times):
    rounds = len(range(after + every, sum(strides) + 1, every))
    assert events(strides, every, after=after, times=times) == list(range(rounds * times))
