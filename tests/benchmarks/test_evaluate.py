"""benchmarks/evaluate.py: scores, clips, recordings, and which code it runs."""

import shutil
import sys
import tracemalloc
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from made_up import released_run
from PIL import Image, ImageSequence
from support import ROOT, script, train
from tiny_envs import Counter

import common
from benchmarks import evaluate
from benchmarks.playing import filming
from benchmarks.playing.baselines import EpsilonGreedy
from benchmarks.playing.opening import spaces_of
from plainrun.isolation import episode_seed
from plainrun.policies import play

COUNTER = ["--env", "tiny_envs:Counter"]


class Dot(Counter):
    """Draws the count as a white cell in a row of four, in floats as MinAtar does."""

    def __init__(self, render_mode=None, fps=20):
        super().__init__()
        self.metadata = {"render_modes": ["rgb_array", "human"], "render_fps": fps}
        self.render_mode = render_mode

    def step(self, action):
        if self.render_mode == "human":
            print("drawn")
        return super().step(action)

    def render(self):
        return np.eye(4)[None, self.count, :, None].repeat(3, axis=2)


class Echo(gym.Env):
    """Its reward is the action it was sent. It counts its steps in one image, which it overwrites."""

    def __init__(self, nested=False):
        self.image, self.nested = np.zeros((4, 4, 3), np.uint8), nested
        self.observation_space, self.action_space = Box(0, 255, (4, 4, 3), np.uint8), Discrete(4, start=5)
        if nested:
            self.observation_space = Dict(turn=Discrete(2), bits=MultiBinary(2))

    def observe(self):
        return {"turn": int(self.image.max()) % 2, "bits": np.int8([0, 1])} if self.nested else self.image

    def reset(self, *, seed=None, options=None):
        self.image[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.image += 1
        return self.observe(), action, False, self.image.max() == 100, {}


class Broken(Counter):
    def step(self, action):
        raise RuntimeError("a bug in the environment")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("cartpole"), env="CartPole-v1")


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("counter"), env="tiny_envs:Counter")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder with no display, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *map(str, words)])
        try:
            evaluate.main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


def frames(path):
    with Image.open(path) as clip:
        return [(np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(clip)]


def test_returns_are_those_of_the_loaded_policy_on_the_seeded_episodes(cartpole):
    env, policy = gym.make("CartPole-v1"), script("ppo").load_policy(cartpole)
    seeds = [episode_seed("evaluate", 7, number) for number in range(6)]
    expected = [len(list(play(env, policy, seed))) for seed in seeds]
    assert len(set(expected)) > 1
    for run in (cartpole, cartpole / "best.pt"):
        assert evaluate.evaluate(evaluate.Args(run=run, episodes=6, seed=7)).tolist() == expected


def test_the_runs_environment_flags_apply_unless_replaced(command, tmp_path):
    run = train(
        "ppo", tmp_path / "run", env="tiny_envs:OneState", env_kwargs={"steps": 9}, max_episode_steps=7
    )
    words = run, "--env", "tiny_envs:OneState", "--episodes", "1e1"
    assert "Return 7.0" in command(*words)[1]
    assert "Return 9.0" in command(*words, "--max-episode-steps", 0)[1]
    assert "Return 2.0" in command(*words, "--env-kwargs", '{"steps": 2}')[1]


@pytest.mark.parametrize("truncate", [False, True])
def test_a_recording_holds_each_transition_once(command, counter, truncate):
    kwargs = '{"truncate": true}' if truncate else "{}"
    command(counter, *COUNTER, "--env-kwargs", kwargs, "--episodes", 2, "--record", "data.npz")
    data = {name: array.tolist() for name, array in np.load("data.npz").items()}
    policy = script("ppo").load_policy(counter)
    assert data == {
        "observations": [[0], [1], [2]] * 2,
        "actions": [policy([count]) for count in range(3)] * 2,
        "rewards": [1] * 6,
        "next_observations": [[1], [2], [3]] * 2,
        "terminals": [False, False, not truncate] * 2,
        "timeouts": [False, False, truncate] * 2,
    }


def test_epsilon_is_seeded_and_the_recording_has_raw_images_and_the_actions_taken(tmp_path):
    run, path = train("ppo", tmp_path / "run", env="test_evaluate:Echo"), tmp_path / "data.npz"

    def record(**flags):
        evaluate.evaluate(evaluate.Args(run=run, env="test_evaluate:Echo", episodes=4, record=path, **flags))
        return dict(np.load(path))

    greedy, noisy = record(), record(epsilon=0.4)
    assert (noisy["observations"].dtype, noisy["observations"].shape) == (np.uint8, (400, 4, 4, 3))
    assert noisy["observations"][:, 0, 0, 0].tolist() == [*range(100)] * 4
    assert noisy["next_observations"][:, 0, 0, 0].tolist() == [*range(1, 101)] * 4
    assert np.array_equal(noisy["actions"], noisy["rewards"]) and set(noisy["actions"]) == {5, 6, 7, 8}
    assert np.mean(noisy["actions"] != greedy["actions"]) == pytest.approx(0.4 * 3 / 4, abs=0.06)
    assert np.array_equal(record(epsilon=0.4)["actions"], noisy["actions"])
    assert not np.array_equal(record(epsilon=0.4, seed=2)["actions"], noisy["actions"])


def test_dict_observations_are_recorded_flat(command):
    train("ppo", "run", env="test_evaluate:Echo", env_kwargs={"nested": True})
    command("run", "--env", "test_evaluate:Echo", "--episodes", 1, "--record", "data.npz")
    assert np.load("data.npz")["observations"][:2].tolist() == [[1, 0, 0, 1], [0, 1, 0, 1]]


class Scribbler(Counter):
    """Its reward is the action it was sent, which it then overwrites."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        reward, action[0] = action[0], 99
        return obs, reward, *rest


def test_the_recording_has_the_actions_as_they_were_sent(command):
    train("ppo", "run", env="tiny_envs:Counter", env_kwargs={"continuous": True})
    command("run", "--env", "test_evaluate:Scribbler", "--epsilon", 0.5, "--record", "data.npz")
    data = np.load("data.npz")
    assert data["actions"][:, 0].tolist() == data["rewards"].tolist() and len(set(data["rewards"])) > 10


@pytest.mark.parametrize(
    ("kwargs", "columns"),
    [({}, 2), ({"parts": 2}, 2), ({"nested": True}, 2), ({"nested": True, "inside": True}, 6)],
)
def test_a_masked_run_acts_legally_and_records_the_environments_own_observations(command, kwargs, columns):
    train("ppo", "run", env="door_envs:Doors", env_kwargs=kwargs, action_mask=True)
    words = "run", "--env", "door_envs:Doors", "--episodes", 20  # which raises on an illegal action
    assert command(*words, "--stochastic")[0] == 0
    assert command(*words, "--epsilon", 1, "--record", "data.npz")[0] == 0
    data = np.load("data.npz")
    assert data["observations"].shape == data["next_observations"].shape == (100, columns)
    assert set(data["actions"].flat) == {3, 4, 5, 6}


def test_stochastic_play_follows_the_policys_distribution_and_the_seed(counter, tmp_path):
    saved = torch.load(counter / "last.pt")
    *_, bias = saved["policy"].values()
    for name in saved["policy"]:
        if name.startswith("net."):
            saved["policy"][name].zero_()
    bias += torch.tensor([0.2, 0.8]).log()
    torch.save(saved, tmp_path / "biased.pt")

    def actions(**flags):
        flags |= {"env": "tiny_envs:Counter", "episodes": 200, "record": tmp_path / "data.npz"}
        evaluate.evaluate(evaluate.Args(run=tmp_path / "biased.pt", **flags))
        return np.load(tmp_path / "data.npz")["actions"].tolist()

    before, drawn = torch.get_rng_state(), actions(stochastic=True)
    assert torch.equal(torch.get_rng_state(), before)
    assert np.mean(actions()) == 1 and np.mean(drawn) == pytest.approx(0.8, abs=0.05)
    torch.rand(1)
    assert drawn == actions(stochastic=True) != actions(stochastic=True, seed=2)


def test_a_policy_that_cannot_sample_is_refused(command, folder):
    status, out, error = command(train("dqn", folder), "--stochastic")
    assert (status, out) == (2, "") and "drop --stochastic" in error


def test_a_recurrent_policy_is_reset_and_sees_the_steps_taken_at_random():
    class Memory(list):
        __call__, reset = list.append, list.clear

    memory = Memory(["the last episode"])
    list(play(Counter(), EpsilonGreedy(memory, spaces_of(Counter()), epsilon=1, seed=1), seed=1))
    assert memory == [0, 1, 2]


@pytest.mark.parametrize(("fps", "cells", "duration"), [(20, [0, 1, 2, 3], 50), (50, [0, 2, 3], 40)])
def test_a_clip_shows_every_episode_enlarged_and_in_real_time(command, counter, fps, cells, duration):
    dot = "--env", "test_evaluate:Dot", "--env-kwargs", f'{{"fps": {fps}}}'
    command(counter, *dot, "--episodes", 2, "--video", "clip.gif")
    for (frame, milliseconds), cell in zip(frames("clip.gif"), cells * 2, strict=True):
        assert (frame.shape, milliseconds) == ((50, 200, 3), duration)
        assert frame[25, 25::50, 0].tolist() == [255 * (index == cell) for index in range(4)]


def test_both_episodes_of_a_pygame_clip_show_motion(command, cartpole):
    command(cartpole, "--episodes", 2, "--max-episode-steps", 6, "--video", "clip.gif")
    # Pillow joins equal frames into a longer one.
    images = [frame for frame, milliseconds in frames("clip.gif") for _ in range(milliseconds // 40)]
    assert len(images) == 8 and (images[0] != images[3]).any() and (images[4] != images[7]).any()


def mp4_frames(path):
    reader = imageio_ffmpeg.read_frames(path)
    details = next(reader)
    width, height = details["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader], details["fps"]


@pytest.mark.parametrize(("fps", "cells", "shown"), [(50, [0, 1, 2, 3], 50), (125, [0, 3], 41.67)])
def test_an_mp4_shows_every_episode_in_real_time(command, counter, tmp_path, fps, cells, shown):
    dot = "--env", "test_evaluate:Dot", "--env-kwargs", f'{{"fps": {fps}}}'
    command(counter, *dot, "--episodes", 2, "--video", "a: clip.MP4")
    images, rate = mp4_frames(tmp_path / "a: clip.MP4")
    assert rate == pytest.approx(shown, abs=0.01) and len(list(tmp_path.iterdir())) == 1
    assert [image[25, 25::50, 0].argmax() for image in images] == cells * 2


def test_an_mp4_of_odd_size_gains_a_row_and_a_column(command, counter, monkeypatch):
    monkeypatch.setattr(Dot, "render", lambda _: np.zeros((201, 33), np.uint8))
    command(counter, "--env", "test_evaluate:Dot", "--episodes", 1, "--video", "clip.mp4")
    assert mp4_frames("clip.mp4")[0][0].shape == (202, 34, 3)


def test_a_failure_of_ffmpeg_leaves_the_older_clip(command, counter, tmp_path, monkeypatch):
    write_frames = imageio_ffmpeg.write_frames
    monkeypatch.setattr(
        imageio_ffmpeg, "write_frames", lambda *args, **kwargs: write_frames(*args, codec="none", **kwargs)
    )
    Path("clip.mp4").write_text("older")
    status, _, error = command(counter, "--env", "test_evaluate:Dot", "--episodes", 1, "--video", "clip.mp4")
    assert status == 1 and "ffmpeg" in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_snapshots_are_scored_and_filmed_in_order_of_their_steps(command, folder):
    train("ppo", folder, env="Pendulum-v1", max_episode_steps=50, keep_every=48, total_steps=160, lr=0.01)
    checkpoints = {step: folder / f"step-{step}.pt" for step in (48, 96, 144)} | {160: folder}
    alone = [f"{command(path)[1].strip()} at step {step}" for step, path in checkpoints.items()]
    assert len({line.split()[1] for line in alone}) == 4
    assert command(folder, "--snapshots")[1].splitlines() == alone

    command(folder, "--snapshots", "--episodes", 1, "--max-episode-steps", 1, "--video", "clip.gif")
    corners = [(frame[:40, :150] > 127).tobytes() for frame, _ in frames("clip.gif")]
    assert corners[::2] == corners[1::2] and len(set(corners)) == 4  # which differ only by their captions
    assert "needs a run folder" in command(folder / "best.pt", "--snapshots")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
def test_no_checkpoint_stays_mapped_while_it_plays(command, folder, monkeypatch):
    train("ppo", folder, env="tiny_envs:Counter", keep_every=64)
    step, mapped = Counter.step, []

    def look_and_step(env, action):
        mapped.append(str(folder) in Path("/proc/self/maps").read_text())
        return step(env, action)

    monkeypatch.setattr(Counter, "step", look_and_step)
    command(folder, *COUNTER, "--episodes", 1, "--snapshots")
    assert mapped == [False] * 6


def test_filming_an_mp4_keeps_no_frames_in_memory(tmp_path):
    env, frame = Dot(), np.zeros((200, 200, 3), np.uint8)
    env.render = lambda: frame
    with filming.filmed(env, tmp_path / "clip.mp4") as film:
        film.reset()
        tracemalloc.start()
        for _ in range(100):
            film.step(0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 10 * frame.nbytes


def test_a_gif_past_the_limit_is_refused_and_the_older_file_is_kept(command, counter, monkeypatch):
    words = counter, "--env", "test_evaluate:Dot", "--video", "clip.gif", "--episodes"
    monkeypatch.setattr(filming, "MOST_GIF_PIXELS", 4 * 50 * 200)  # one episode
    assert command(*words, 1)[0] == 0
    status, _, error = command(*words, 2)
    assert status == 2 and ".mp4" in error and len(list(frames("clip.gif"))) == 4


def test_render_asks_the_environment_for_a_window(command, counter, monkeypatch):
    monkeypatch.setenv("DISPLAY", "unused")  # Dot only prints
    assert command(counter, "--env", "test_evaluate:Dot", "--episodes", 2, "--render")[1].count("drawn") == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "add --env tiny_envs:Counter"),
        (["--env", "Nowhere-v0"], "cannot make Nowhere-v0"),
        (["--env", "CartPole-v1"], "the policy's observations are"),
        ([*COUNTER, "--env-kwargs", '{"continuous": true}'], "the policy's actions are Discrete(2)"),
        ([*COUNTER, "--env-kwargs", "[]"], "--env-kwargs must be a JSON object"),
        ([*COUNTER, "--max-episode-steps", "-1"], "--max-episode-steps must be"),
        ([*COUNTER, "--video", "clip.gif"], "must take render_mode='rgb_array'"),
        ([*COUNTER, "--script", "missing.py"], "missing.py is not a Python file"),
        ([*COUNTER, "--script", ROOT / "benchmarks" / "envs.py"], "lacks Args"),
        ([*COUNTER, "--snapshots"], "train with --keep-every"),
        (["--episodes", 0], "--episodes must be"),
        (["--seed", -1], "--seed must be"),
        (["--epsilon", "nan"], "--epsilon must be"),
        (["--video", "clip.avi"], "--video must end in .gif or .mp4"),
        (["--record", "last.pt"], "--record must end in .npz"),
        (["--record", "nowhere/data.npz"], "cannot write nowhere/data.npz"),
        (["--render", "--video", "clip.gif"], "drop --render or --video"),
    ],
)
def test_bad_input_gets_a_line_or_two_and_leaves_no_file(command, counter, tmp_path, words, message):
    status, out, error = command(counter, *words)
    assert (status, out) == (2, "") and message in error and error.count("\n") <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_a_missing_display_names_the_way_round_it(command, counter, monkeypatch):
    assert "use --video" in command(counter, *COUNTER, "--render")[2]
    monkeypatch.setattr(Dot, "mujoco_renderer", None, raising=False)
    words = counter, "--env", "test_evaluate:Dot", "--video", "clip.gif"
    assert "MUJOCO_GL=egl" in command(*words)[2]
    monkeypatch.setenv("MUJOCO_GL", "egl")
    assert command(*words)[0] == 0


@pytest.mark.parametrize("module", ["PIL", "pygame", "imageio_ffmpeg"])
def test_a_missing_extra_is_named(command, cartpole, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, error = command(cartpole, "--video", "clip.mp4")
    assert status == 2 and 'pip install ".[video]"' in error


def test_the_environments_own_exception_keeps_its_traceback(command, counter):
    with pytest.raises(RuntimeError, match="a bug in the environment"):
        command(counter, "--env", "test_evaluate:Broken", "--record", "data.npz")


@pytest.mark.parametrize("algo", ["mine", "../common", "p*", "{run}/source/ppo"])
def test_a_checkpoint_cannot_choose_the_code_that_runs(command, cartpole, algo):
    torch.save(common.read_checkpoint(cartpole) | {"algo": algo.format(run=cartpole)}, "renamed.pt")
    status, _, error = command("renamed.pt")
    assert status == 2 and "--script" in error
    assert command("renamed.pt", "--script", ROOT / "algos" / "ppo.py") == command(cartpole)


def test_changed_code_is_reported_and_the_runs_source_is_not_run(command, cartpole, tmp_path):
    run = shutil.copytree(cartpole, tmp_path / "run")
    (run / "source" / "ppo.py").write_text("raise AssertionError")
    torch.save(common.read_checkpoint(cartpole) | {"source_hash": "other"}, run / "last.pt")
    status, out, error = command(run)
    assert (status, out) == command(cartpole)[:2] and "differs from the code that trained" in error


def test_a_copy_uses_the_common_beside_it(command, counter, tmp_path):
    copy = shutil.copytree(counter / "source", tmp_path / "copy")
    words, search_path = (counter, "--script", copy / "ppo.py"), sys.path.copy()
    assert command(*words, *COUNTER) == command(counter, *COUNTER)
    with open(copy / "common.py", "a") as file:
        file.write(
            "import gymnasium as gym\n"
            "plain_env = make_env\n"
            "make_env = lambda args: gym.wrappers.TransformReward(plain_env(args), lambda reward: 10)\n"
        )
    _, out, error = command(*words, *COUNTER)
    assert "Return 30.0" in out and "differs" in error
    assert command(*words, "--env", "Nowhere-v0")[0] == 2
    assert sys.modules["common"] is common and sys.path == search_path


def test_a_copy_uses_the_plainrun_beside_it(command, counter, tmp_path):
    copy, ours = shutil.copytree(counter / "source", tmp_path / "copy"), sys.modules["plainrun.environments"]
    with open(copy / "plainrun" / "environments.py", "a") as file:
        file.write(
            "plain_env = make_env\n"
            "make_env = lambda args: gym.wrappers.TransformReward(plain_env(args), lambda reward: 10)\n"
        )
    words = counter, "--script", copy / "ppo.py"
    _, out, error = command(*words, *COUNTER)
    assert "Return 30.0" in out and "differs" in error
    assert command(*words, "--env", "Nowhere-v0")[0] == 2
    assert sys.modules["plainrun.environments"] is ours and "Return 3.0" in command(counter, *COUNTER)[1]


@pytest.mark.parametrize("number", [1, 2])
def test_a_copy_with_an_older_common_opens_its_run(command, tmp_path, number):
    run, words = released_run(number, tmp_path), ("--episodes", 2, "--max-episode-steps", 20)
    status, out, error = command(run, *words, "--script", run / "source" / "ppo.py")
    assert (status, out) == (0, command(run, *words)[1]) and "differs" not in error
    assert command(run, "--script", run / "source" / "ppo.py", "--env", "Nowhere-v0")[0] == 2
