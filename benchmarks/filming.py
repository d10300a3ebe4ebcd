"""Wrappers that film an environment into a .gif or an .mp4 file, holding one frame at a time."""

import math
import os
import shutil
import sys
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    import common
else:
    from .. import common
from plainrun.environments import Env

if TYPE_CHECKING:
    from PIL import Image

SMALLEST_SIDE = 200  # a frame is enlarged until its longer side has this many pixels


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


class Film(gym.Wrapper[Any, Any, Any, Any]):
    """Appends frames to a GIF as they are drawn. Pillow's `save` would hold them all in memory."""

    highest_fps = 30  # viewers slow a faster GIF down, so steps are skipped instead

    def __init__(self, env: Env, file: IO[bytes]) -> None:
        super().__init__(env)
        if hasattr(env.unwrapped, "mujoco_renderer") and not has_display():
            works = os.environ.get("MUJOCO_GL") in ("egl", "osmesa")
            common.require(works, "MuJoCo found no display: put MUJOCO_GL=egl before the command")
        steps_a_second = env.metadata.get("render_fps") or 20
        self.stride = math.ceil(steps_a_second / self.highest_fps)
        self.file, self.fps = file, steps_a_second / self.stride
        self.steps, self.frames, self.size = 0, 0, (0, 0)
        self.caption = ""  # written in the corner of each frame

    def reset(self, **kwargs: Any) -> Any:
        result, self.steps = self.env.reset(**kwargs), 0
        self.add_frame()
        return result

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, _ = result = self.env.step(action)
        self.steps += 1
        if self.steps % self.stride == 0 or terminated or truncated:
            self.add_frame()
        return result

    def add_frame(self) -> None:
        from PIL import Image, ImageDraw

        frame = np.asarray(self.env.render())
        is_image = frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in (3, 4))
        common.require(is_image, "--video needs the environment's render() to return a [height, width, 3]")
        if frame.dtype.kind in "fb" and frame.max() <= 1:  # as MinAtar's are
            frame = frame * 255
        image = Image.fromarray(frame.astype(np.uint8)).convert("RGB")
        if self.frames == 0:
            zoom = math.ceil(SMALLEST_SIDE / max(image.size))
            self.size = zoom * image.width, zoom * image.height
        image = image.resize(self.size, Image.Resampling.NEAREST)
        if self.caption:
            outlined: dict[str, Any] = {"fill": "white", "stroke_fill": "black", "stroke_width": 2}
            ImageDraw.Draw(image).text((6, 4), self.caption, font_size=max(self.size) // 24 + 6, **outlined)
        self.write(image)
        self.frames += 1

    def write(self, image: "Image.Image") -> None:
        from PIL import GifImagePlugin, Image

        image = image.quantize(method=Image.Quantize.FASTOCTREE)
        if self.frames == 0:
            self.file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
        chunks = GifImagePlugin.getdata(image, duration=round(1000 / self.fps, -1), include_color_table=True)
        self.file.writelines(chunks)
        chunks.clear()  # a class of Pillow's refers to this list until the garbage collector comes by

    def finish(self) -> None:
        self.file.write(b";")  # ends a GIF

    def stop(self) -> None:
        """Release whatever writes to the file. Unlike `close`, it leaves the environment open."""

    def save(self, path: Path) -> None:
        self.finish()
        self.file.seek(0)
        common.write_atomically(path, lambda file: shutil.copyfileobj(self.file, file))


class Mp4Film(Film):
    """Pipes the frames to ffmpeg, which opens `file` by its name."""

    highest_fps = 60
    ffmpeg: Generator[None, bytes | None, None] | None = None

    def write(self, image: "Image.Image") -> None:
        import imageio_ffmpeg

        if self.ffmpeg is None:
            even_sides = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]  # which players need of H.264
            self.ffmpeg = imageio_ffmpeg.write_frames(
                self.file.name, self.size, fps=self.fps, macro_block_size=1, output_params=even_sides
            )
            self.ffmpeg.send(None)
        try:
            self.ffmpeg.send(image.tobytes())
        except OSError as error:
            raise common.RunFailed("ffmpeg stopped before the clip's end: is the disk full?") from error

    def finish(self) -> None:
        import imageio_ffmpeg

        self.stop()
        written = 0
        with suppress(RuntimeError):  # write_frames ignores ffmpeg's exit status, so read the clip back
            written, _ = imageio_ffmpeg.count_frames_and_secs(self.file.name)
        if written != self.frames:
            raise common.RunFailed(f"ffmpeg wrote {written:,} of {self.frames:,} frames: is the disk full?")

    def stop(self) -> None:
        if self.ffmpeg is not None:
            self.ffmpeg.close()
