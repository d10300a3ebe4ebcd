"""The scripts with convolutions, on images of each layout, MinAtar and Atari."""

import numpy as np
import pytest
import support
import torch
from support import (
    PIXEL_SCRIPTS,
    checkpoint,
    crash_at,
    outcome,
    read_json,
    resume,
    rows,
    sampled,
    script,
    train,
)
from tiny_envs import Spaced

import common
from plainrun.policies import play


def kernels(folder):
    """The shape of each convolution in the policy."""
    return [tuple(weight.shape) for weight in checkpoint(folder)["policy"].values() if weight.ndim == 4]


def nature(channels):
    return [(32, channels, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)]


@pytest.mark.parametrize(
    ("name", "observations", "channels"),
    [
        *((name, layout, 3) for name in PIXEL_SCRIPTS for layout in ("channels_first", "channels_last")),
        ("dqn", "grey", 1),
        ("ppo", "float_image", 1),
    ],
)
def test_large_images_get_the_nature_trunk(name, observations, channels, folder):
    train(name, folder, **support.tiny_env(name, "Spaced", observations=observations), total_steps=24)
    assert kernels(folder) == nature(channels)
    assert len(list(play(Spaced(observations), script(name).load_policy(folder), seed=0))) == 5
    if "buffer_size" in support.fields(name):
        frames = checkpoint(folder)["state"]["replay"]["frame"]
        assert (frames.dtype, frames.shape[1:]) == (torch.uint8, (channels, 36, 40))


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", PIXEL_SCRIPTS)
def test_minatar_trains_resumes_and_evaluates(name, folder):
    pytest.importorskip("minatar")
    flags = {"env": "MinAtar/Breakout-v0", "env_kwargs": {}, "max_episode_steps": 20, "eval_episodes": 1}
    crash_at(48, name, folder, **flags, checkpoint_every=48)
    assert read_json(resume(name, folder) / "result.json")["eval_return_mean"] >= 0
    assert kernels(folder) == [(16, 4, 3, 3)]


@pytest.fixture
def atari():
    for module in ("ale_py", "cv2"):
        pytest.importorskip(module)


@pytest.mark.usefixtures("atari")
@pytest.mark.parametrize("env", ["PongNoFrameskip-v4", "ALE/Pong", "Pong-v4", "Pong"])
@pytest.mark.filterwarnings("ignore:.*Using the latest versioned")
def test_each_form_of_an_atari_id_gets_the_standard_preprocessing(env):
    with common.make_env(common.RunArgs(env=env)) as game:
        before = game.reset(seed=0)[1]["episode_frame_number"]
        obs, *_, info = game.step(0)
    assert (obs.shape, obs.dtype, info["episode_frame_number"] - before) == ((4, 84, 84), np.uint8, 4)


@pytest.mark.usefixtures("atari")
def test_kwargs_that_clash_with_the_preprocessing_are_refused():
    with pytest.raises(common.BadInput, match="--env-kwargs"):
        common.make_env(common.RunArgs(env="ALE/Pong-v5", env_kwargs={"frameskip": 4}))


@pytest.mark.usefixtures("atari")
def test_atari_rewards_are_clipped_for_learning_and_raw_in_the_logs(folder):
    flags = {"max_episode_steps": 150, "total_steps": 150, "buffer_size": 150, "learning_starts": 150}
    train("dqn", folder, env="ALE/MsPacman-v5", num_envs=1, epsilon_end=1, **flags)  # a pellet is worth 10
    replay, (episode,) = checkpoint(folder)["state"]["replay"], rows(folder / "episodes.csv")
    assert set(replay["reward"].tolist()) == {0, 1}
    assert float(episode["return"]) == 10 * replay["reward"].sum()
    assert (replay["frame"].dtype, replay["frame"].shape) == (torch.uint8, (151, 84, 84))


@pytest.mark.usefixtures("atari")
@sampled(PIXEL_SCRIPTS, quick=["dqn"])
def test_pong_resumes_exactly(name, tmp_path):
    flags = {"env": "ALE/Pong-v5", "env_kwargs": {}, "num_envs": 1, "total_steps": 32, "checkpoint_every": 24}
    crash_at(24, name, tmp_path / "cut", **flags)
    assert outcome(resume(name, tmp_path / "cut")) == outcome(train(name, tmp_path / "whole", **flags))
    assert kernels(tmp_path / "cut") == nature(4)


@pytest.mark.slow
@pytest.mark.usefixtures("atari")
@pytest.mark.parametrize("name", PIXEL_SCRIPTS)
def test_whole_games_of_pong_train_resume_and_evaluate(name, folder, capsys):
    flags = {"env": "ALE/Pong-v5", "env_kwargs": {}, "total_steps": 2400, "checkpoint_every": 1200}
    flags |= (
        {"train_every": 32, "buffer_size": 1000} if "buffer_size" in support.fields(name) else {"epochs": 1}
    )
    crash_at(1300, name, folder, **flags, eval_episodes=1)
    result = read_json(resume(name, folder) / "result.json")
    assert "new episode" not in capsys.readouterr().err
    assert result["steps"] == 2400 and result["eval_return_mean"] < -10  # it has had no time to learn
    assert -21 <= float(rows(folder / "episodes.csv")[0]["return"]) < -10
