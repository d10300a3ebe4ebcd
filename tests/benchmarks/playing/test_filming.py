"""evaluate.py --video and --render."""

import sys
import tracemalloc
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from played import (
    COUNTER,
    Dot,
    cartpole,
    command,
    counter,
    empty_folder,  # noqa: F401
    frames,
)

from benchmarks.playing import filming


@pytest.mark.parametrize(("fps", "cells", "duration"), [(20, [0, 1, 2, 3], 50), (50, [0, 2, 3], 40)])
def test_a_clip_shows_every_episode_enlarged_and_in_real_time(fps, cells, duration):
    dot = "--env", "played:Dot", "--env-kwargs", f'{{"fps": {fps}}}'
    command(counter(), *dot, "--episodes", 2, "--video", "clip.gif")
    for (frame, milliseconds), cell in zip(frames("clip.gif"), cells * 2, strict=True):
        assert (frame.shape, milliseconds) == ((50, 200, 3), duration)
        assert frame[25, 25::50, 0].tolist() == [255 * (index == cell) for index in range(4)]


def test_both_episodes_of_a_pygame_clip_show_motion():
    command(cartpole(), "--episodes", 2, "--max-episode-steps", 6, "--video", "clip.gif")
    # Pillow joins equal frames into a longer one.
    images = [frame for frame, milliseconds in frames("clip.gif") for _ in range(milliseconds // 40)]
    assert len(images) == 8 and (images[0] != images[3]).any() and (images[4] != images[7]).any()


def mp4_frames(path):
    reader = imageio_ffmpeg.read_frames(path)
    details = next(reader)
    width, height = details["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader], details["fps"]


@pytest.mark.parametrize(("fps", "cells", "shown"), [(50, [0, 1, 2, 3], 50), (125, [0, 3], 41.67)])
def test_an_mp4_shows_every_episode_in_real_time(tmp_path, fps, cells, shown):
    dot = "--env", "played:Dot", "--env-kwargs", f'{{"fps": {fps}}}'
    command(counter(), *dot, "--episodes", 2, "--video", "a: clip.MP4")
    images, rate = mp4_frames(tmp_path / "a: clip.MP4")
    assert rate == pytest.approx(shown, abs=0.01) and len(list(tmp_path.iterdir())) == 1
    assert [image[25, 25::50, 0].argmax() for image in images] == cells * 2


def test_an_mp4_of_odd_size_gains_a_row_and_a_column(monkeypatch):
    monkeypatch.setattr(Dot, "render", lambda _: np.zeros((201, 33), np.uint8))
    command(counter(), "--env", "played:Dot", "--episodes", 1, "--video", "clip.mp4")
    assert mp4_frames("clip.mp4")[0][0].shape == (202, 34, 3)


def test_a_failure_of_ffmpeg_leaves_the_older_clip(tmp_path, monkeypatch):
    write_frames = imageio_ffmpeg.write_frames
    monkeypatch.setattr(
        imageio_ffmpeg, "write_frames", lambda *args, **kwargs: write_frames(*args, codec="none", **kwargs)
    )
    Path("clip.mp4").write_text("older")
    status, _, error = command(counter(), "--env", "played:Dot", "--episodes", 1, "--video", "clip.mp4")
    assert status == 1 and "ffmpeg" in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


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


def test_a_gif_past_the_limit_is_refused_and_the_older_file_is_kept(monkeypatch):
    words = counter(), "--env", "played:Dot", "--video", "clip.gif", "--episodes"
    monkeypatch.setattr(filming, "MOST_GIF_PIXELS", 4 * 50 * 200)  # one episode
    assert command(*words, 1)[0] == 0
    status, _, error = command(*words, 2)
    assert status == 2 and ".mp4" in error and len(list(frames("clip.gif"))) == 4


def test_render_asks_the_environment_for_a_window(monkeypatch):
    monkeypatch.setenv("DISPLAY", "unused")  # Dot only prints
    assert command(counter(), "--env", "played:Dot", "--episodes", 2, "--render")[1].count("drawn") == 6


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_a_missing_display_names_the_way_round_it(monkeypatch):
    assert "use --video" in command(counter(), *COUNTER, "--render")[2]
    monkeypatch.setattr(Dot, "mujoco_renderer", None, raising=False)
    words = counter(), "--env", "played:Dot", "--video", "clip.gif"
    assert "MUJOCO_GL=egl" in command(*words)[2]
    monkeypatch.setenv("MUJOCO_GL", "egl")
    assert command(*words)[0] == 0


@pytest.mark.parametrize("module", ["PIL", "pygame", "imageio_ffmpeg"])
def test_a_missing_extra_is_named(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, error = command(cartpole(), "--video", "clip.mp4")
    assert status == 2 and 'pip install ".[video]"' in error


@pytest.mark.parametrize("name", ["clip.gif", "clip.mp4"])
def test_a_clip_that_another_command_writes_meanwhile_is_replaced_whole(name, tmp_path):
    with filming.filmed(Dot(), Path(name)) as film:
        film.reset()
        assert command(counter(), "--env", "played:Dot", "--video", name)[0] == 0
        film.step(0)
        film.save(Path(name))
    assert len(frames(name) if name == "clip.gif" else mp4_frames(name)[0]) == 2
    assert [path.name for path in tmp_path.iterdir()] == [name]
