"""Reading the files that people make themselves, and Minari's."""

import json
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from mathematics import close

import common
from plainrun.gym_spaces import describe_space

ALL = ["observations", "actions", "rewards", "next_observations", "terminals"]
VECTOR, CHOICE = Box(-99, 99, (2,)), Discrete(3)


def spaces(observations=VECTOR, actions=CHOICE):
    return common.Spaces(*map(describe_space, (observations, actions)), 0, False)


def arrays(**changes):
    """Two episodes of three steps. The first terminates, and the second runs out of time."""
    obs = np.float32([[0, 0], [1, 0], [2, 0], [10, 0], [11, 0], [12, 0]])
    content = {
        "observations": obs,
        "actions": np.array([0, 1, 2, 2, 1, 0]),
        "rewards": np.arange(6, dtype=np.float32),
        "next_observations": obs + np.float32([1, 0]),
        "terminals": np.arange(6) == 2,
        "timeouts": np.arange(6) == 5,
    }
    return {name: array for name, array in (content | changes).items() if array is not None}


def with_row_4(name, value):
    array = arrays(weights=np.ones(6))[name].astype(float)
    array[4] = value
    return {name: array}


@pytest.fixture
def read(tmp_path):
    def read(content, translator=None, save=np.savez, required=ALL):
        save(tmp_path / "data.npz", **content)
        return common.Dataset(tmp_path / "data.npz", translator or spaces(), required, ["weights"])

    return read


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.astype(np.float64),
        lambda array: array.astype(">f4"),
        lambda array: array.astype(np.uint8),
        lambda array: array[:, None],
        np.asfortranarray,
    ],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_same_numbers_in_any_form_give_the_same_dataset(change, save, read):
    plain = read(arrays())
    changed = read({name: change(array) for name, array in arrays().items()} | {"notes": [{}]}, save=save)
    torch.testing.assert_close(dict(changed), dict(plain), check_dtype=False)
    assert changed["actions"].dtype == torch.int64 and changed["terminals"].dtype == torch.bool


def test_without_timeouts_an_episode_ends_where_the_observations_jump(read):
    data = read(arrays(timeouts=None, terminals=np.zeros(6)))
    assert data["ended"].tolist() == [0, 0, 1, 0, 0, 0]
    assert not data["terminals"].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "no 'rewards'"),
        ({"actions": np.zeros(5)}, "'actions' has 5 rows"),
        ({"observations": np.zeros((0, 2))}, "'observations' has no rows"),
        ({"observations": np.zeros((6, 3))}, r"'observations' has rows of shape \(3,\), not \(2,\)"),
        ({"actions": np.eye(3)[[0] * 6]}, "'actions' has rows of shape"),
        ({"rewards": np.array([{}] * 6)}, "'rewards' holds pickled objects"),
        ({"actions": np.array(["left"] * 6)}, "'actions' holds <U4"),
        (with_row_4("next_observations", np.nan), "'next_observations' is not finite in row 4"),
        (with_row_4("rewards", 1e300), "'rewards' is not finite in row 4"),
        (with_row_4("actions", 3), "'actions' is not in Discrete.3. in row 4"),
        (with_row_4("actions", 0.5), "'actions' is not in Discrete.3. in row 4"),
        (with_row_4("timeouts", 2), "'timeouts' is neither 0 nor 1 in row 4"),
        (with_row_4("weights", -1), "'weights' is negative in row 4"),
    ],
)
def test_a_fault_is_refused_by_array_and_row(changes, message, read):
    with pytest.raises(common.BadInput, match=message):
        read(arrays(**changes))


@pytest.mark.parametrize(
    ("name", "message"), [("a.csv", "not an .npz"), ("b.npz", "not exist"), ("c-v0", "Minari")]
)
def test_what_is_no_dataset_is_refused(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (tmp_path / "a.csv").write_text("1,2\n")
    with pytest.raises(common.BadInput, match=message):
        common.Dataset(name, spaces(), ALL)


def test_box_actions_come_out_as_the_network_gives_them(read, capsys):
    box = spaces(actions=Box(np.float32([2, -1]), np.float32([4, 9])))
    data = read(arrays(actions=[[3, 4], [2, 9], [5, -1]] * 2), box)
    assert close(data["actions"][:3], [[0, 0], [-1, 1], [1, -1]])
    assert "clipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    "space", [Discrete(4, start=-1), MultiDiscrete([2, 3], start=[1, 5]), Box(0, 9, (2, 3), np.uint8)]
)
def test_observations_reach_the_network_as_an_environments_would(space, read):
    space.seed(0)
    raw, translator = [space.sample() for _ in range(6)], spaces(space)
    data = read({"observations": raw, "actions": [0] * 6}, translator, required=ALL[:2])
    assert close(translator.expand(data["observations"]), np.array([*map(translator.encode, raw)]))


def test_loading_takes_about_the_memory_of_the_arrays(tmp_path):
    content = {name: np.repeat(array, 100_000, 0) for name, array in arrays().items()}
    np.savez(tmp_path / "data.npz", **content)
    tracemalloc.start()
    common.Dataset(tmp_path / "data.npz", spaces(), ALL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * sum(array.nbytes for array in content.values())


def write_hdf5(path, content):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        for name, array in content.items():
            file.create_dataset(name, data=array, compression="gzip")
        file["infos/qpos"], file["metadata/algorithm"] = np.zeros((2, 3)), "SAC"  # as D4RL's files have
    return path


@pytest.mark.parametrize("name", ["data.hdf5", "data.h5", "DATA.HDF5"])
@pytest.mark.parametrize("changes", [{}, {"next_observations": None}])
def test_an_hdf5_file_reads_as_the_same_npz_would(name, changes, read, tmp_path):
    data = common.Dataset(write_hdf5(tmp_path / name, arrays(**changes)), spaces(), ALL)
    torch.testing.assert_close(dict(data), dict(read(arrays(**changes))))


def test_a_cut_hdf5_file_is_refused(tmp_path):
    path = write_hdf5(tmp_path / "data.hdf5", arrays())
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(common.BadInput, match=r"is damaged: .*truncated"):
        common.Dataset(path, spaces(), ALL)


def test_a_group_in_place_of_an_array_is_refused_by_name(tmp_path):
    content = arrays(observations=None) | {"observations/position": np.zeros((6, 2))}
    with pytest.raises(common.BadInput, match="'observations'"):
        common.Dataset(write_hdf5(tmp_path / "data.hdf5", content), spaces(), ALL)


@pytest.mark.parametrize(
    ("terminals", "timeouts", "kept", "ended"),
    [
        ([2], [5], [0, 1, 2, 3, 4], [2, 4]),
        ([5], [2], [0, 1, 3, 4, 5], [1, 5]),
        ([], [2], [0, 1, 3, 4], [1, 4]),  # the file stops within an episode
        ([2, 5], [2, 5], [0, 1, 2, 3, 4, 5], [2, 5]),
        ([2], [3], [0, 1, 2, 4], [2, 4]),  # an episode of one row
    ],
)
def test_next_observations_come_from_the_next_row_of_the_same_episode(terminals, timeouts, kept, ended, read):
    flags = {"terminals": np.isin(range(6), terminals), "timeouts": np.isin(range(6), timeouts)}
    data = read(arrays(next_observations=None, **flags))
    row, going_on = data["rewards"], ~data["terminals"]  # a row's reward is its number
    assert row.tolist() == kept and row[data["ended"]].tolist() == ended
    assert row[data["terminals"]].tolist() == terminals
    assert close(data["observations"], arrays()["observations"][kept])
    assert close((data["next_observations"] - data["observations"])[going_on], [1, 0])


def test_next_rows_without_timeouts_get_a_warning(read, capsys):
    read(arrays(next_observations=None))
    assert not capsys.readouterr().err
    read(arrays(next_observations=None, timeouts=None))
    assert "has no 'timeouts'" in capsys.readouterr().err


def test_a_file_in_which_no_row_follows_another_is_refused(read):
    with pytest.raises(common.BadInput, match="no row that another follows"):
        read(arrays(next_observations=None, terminals=np.zeros(6), timeouts=np.ones(6)))


@pytest.fixture
def write_minari(tmp_path, monkeypatch):
    """Saves `arrays()` as the dataset line/walk-v0, and gives the folder of its files."""
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write_minari(space=VECTOR, env=None):
        content, episodes = arrays(), []
        for rows in (slice(0, 3), slice(3, 6)):
            obs = np.vstack([content["observations"][rows], content["next_observations"][rows][-1]])
            obs = {"x": obs[:, :1], "y": obs[:, 1:]} if isinstance(space, Dict) else obs
            fields = (content[name][rows] for name in ("actions", "rewards", "terminals", "timeouts"))
            fields = dict(zip(("actions", "rewards", "terminations", "truncations"), fields, strict=True))
            episodes.append(minari.data_collector.EpisodeBuffer(observations=obs, **fields))
        with warnings.catch_warnings(action="ignore"):  # about the author and the like
            minari.create_dataset_from_buffers(
                "line/walk-v0", episodes, env, observation_space=space, action_space=CHOICE
            )
        return tmp_path / "line" / "walk-v0" / "data"

    return write_minari


def edit_metadata(folder, **changes):
    metadata = json.loads((folder / "metadata.json").read_text()) | changes
    kept = {key: value for key, value in metadata.items() if value is not None}
    (folder / "metadata.json").write_text(json.dumps(kept))


@pytest.mark.parametrize("space", [VECTOR, Dict(x=Box(-99, 99), y=Box(-99, 99))])
def test_a_minari_dataset_reads_as_the_same_npz_would(space, read, write_minari):
    for source in ("line/walk-v0", write_minari(space).parent):
        torch.testing.assert_close(dict(common.Dataset(source, spaces(space), ALL)), dict(read(arrays())))


def test_a_minari_dataset_from_another_environment_gets_a_warning_that_names_both(write_minari, capsys):
    write_minari(env="MountainCar-v0")
    for same in ("MountainCar-v0", "gymnasium:MountainCar-v0"):
        common.Dataset("line/walk-v0", spaces(), ALL, env=same)
    assert not capsys.readouterr().err
    common.Dataset("line/walk-v0", spaces(), ALL, env="Valley-v1")
    assert "recorded on MountainCar-v0, but --env is Valley-v1" in capsys.readouterr().err


def test_minaris_own_reason_for_a_failure_is_shown(write_minari):
    edit_metadata(write_minari(), minari_version="99.0.0")
    with pytest.raises(common.BadInput, match=r"does not support the dataset generated by Minari 99\.0\.0"):
        common.Dataset("line/walk-v0", spaces(), ALL)


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
def test_a_cut_minari_file_is_refused(name, write_minari):
    path = write_minari() / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(common.BadInput, match=r"cannot read the Minari dataset line/walk-v0: ."):
        common.Dataset("line/walk-v0", spaces(), ALL)


@pytest.mark.parametrize("missing", ["observation_space", "action_space"])
def test_minari_metadata_without_spaces_is_refused_and_builds_no_environment(missing, write_minari):
    edit_metadata(write_minari(env="MountainCar-v0"), **{missing: None})
    with mock.patch("gymnasium.make") as make, pytest.raises(common.BadInput, match="does not give the obs"):
        common.Dataset("line/walk-v0", spaces(), ALL)
    make.assert_not_called()


def test_validation_takes_whole_episodes_which_keep_their_side_as_the_data_grow():
    ended = torch.arange(60) % 3 == 2
    training, validation = common.split_by_episode(ended, 0.1)
    assert validation.tolist() == [0, 1, 2, 30, 31, 32]
    assert sorted([*training.tolist(), *validation.tolist()]) == list(range(60))
    assert common.split_by_episode(ended[:31], 0.1)[1].tolist() == [0, 1, 2, 30]


def test_validation_without_known_episodes_takes_blocks():
    assert common.split_by_episode(torch.zeros(40, dtype=torch.bool), 0.1)[1].tolist() == [0, 1, 20, 21]
