"""One measured process of speed.py: train with one library, and write what was measured to result.json.

A process imports only what its library would, since start-up time and memory are among the measurements.
"""

import functools
import importlib
import json
import pkgutil
import re
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parents[2]
CHORES = {  # the methods of plainrun's classes that do each
    "logging": ("logs:Logs.add_metrics", "logs:Logs.add_episodes", "logs:Logs.write_metrics"),
    "evaluation": ("run:Run.play",),
    "checkpoints": ("run:Run.save", "run:Run.save_last"),
}


class Finished(BaseException):
    """Ends training, from inside any library, once the measurement is complete."""


class Meter:
    """Wraps the functions that a job times. Leaving `patches` unwraps them."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.patches = job, ExitStack()
        self.result: dict[str, Any] = {}

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `owner.name` to `wrapper(original, ...)`."""
        original = getattr(owner, name)
        self.patches.callback(setattr, owner, name, original)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def env_class(self) -> Any:
        """The class whose `step` is called once for each step of the agent, by every library."""
        import gymnasium as gym

        if self.job.get("family") == "atari":  # the game's own also counts skipped frames and resets' no-ops
            return gym.wrappers.FrameStackObservation
        return gym.envs.registration.load_env_creator(str(gym.spec(self.job["env"]).entry_point))

    def time_steps(self, owner: type | None = None, copies: int = 1) -> None:
        """Put a clock in `owner.step`, which steps that many copies. By default it is the environment's.

        It runs from the first step of one iteration to the first step of another, and so covers whole
        iterations with all their updates.
        """
        first, count = self.job["warm_up"], self.job["steps"]
        number, opened, inside = 0, 0.0, 0.0

        def timed(step: Callable[..., Any], env: Any, action: Any) -> Any:
            nonlocal number, opened, inside
            now = time.monotonic()
            if number == first:
                opened, inside = now, 0.0
            elif number == first + count:
                self.result |= {"speed": count / (now - opened), "env_share": inside / (now - opened)}
                raise Finished
            outcome = step(env, action)
            number, inside = number + copies, inside + time.monotonic() - now
            return outcome

        self.wrap(owner or self.env_class(), "step", timed)

    def time_our_steps(self, run_type: type) -> None:
        """Count from the start of the loop, since a run takes a trial step before it."""

        def timed(iterations: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.time_steps()
            return iterations(*args, **kwargs)

        self.wrap(run_type, "iterations", timed)

    def judge(self, step: int, evaluate: Callable[[], float]) -> None:
        """Evaluate, and finish if that reaches the threshold."""
        start = time.monotonic()
        mean = evaluate()
        end = time.monotonic()
        self.result.setdefault("evaluations", []).append({"step": step, "mean": mean, "seconds": end - start})
        if mean >= self.job["threshold"]:
            self.result["solved_at"] = end  # Linux gives every process the same monotonic clock
            raise Finished

    def judge_ours(self, run_type: type) -> None:
        def judged(play: Callable[..., Any], run: Any, *args: Any) -> list[float]:
            self.judge(run.step, lambda: statistics.fmean(play(run, *args)))
            return [self.result["evaluations"][-1]["mean"]]

        def finish(*_: Any) -> None:
            raise Finished

        self.wrap(run_type, "play", judged)
        self.wrap(run_type, "report", finish)  # which would be a second try, on other episodes

    def judge_peer(self, model: Any) -> None:
        """Evaluate as our scripts do: straight after an update, and on the same episodes."""
        import gymnasium as gym

        env, seeds, every = gym.make(self.job["env"]), self.job["eval_seeds"], self.job["eval_every"]

        def play(seed: int) -> float:
            obs, total, ended = env.reset(seed=seed)[0], 0.0, False
            while not ended:
                obs, reward, terminated, truncated, _ = env.step(model.predict(obs, deterministic=True)[0])
                total, ended = total + float(reward), terminated or truncated
            return total

        def judged(train: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            train(*args, **kwargs)
            step = model.num_timesteps
            if step // every > len(self.result.get("evaluations", [])) or step >= self.job["total_steps"]:
                self.judge(step, lambda: sum(map(play, seeds)) / len(seeds))

        self.wrap(model, "train", judged)

    def time_chores(self) -> None:
        """Their seconds, and those of the run from its first checkpoint, which leaves start-up out."""
        seconds, busy, opened = dict.fromkeys(CHORES, 0.0), False, 0.0

        def timer(chore: str) -> Callable[..., Any]:
            def timed(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                nonlocal busy, opened
                if busy:  # one chore called another
                    return method(*args, **kwargs)
                busy, start = True, time.monotonic()
                outcome = method(*args, **kwargs)
                seconds[chore] += time.monotonic() - start
                busy, opened = False, opened or start
                return outcome

            return timed

        def close() -> None:
            self.result |= seconds | {"run_seconds": time.monotonic() - opened}

        self.patches.callback(close)
        for chore, names in CHORES.items():
            for name in names:
                owner, method = name.split(".")
                self.wrap(pkgutil.resolve_name(f"plainrun.{owner}"), method, timer(chore))


def train_ours(job: dict[str, Any], meter: Meter) -> None:
    """Run the script as its command does."""
    import common

    if job["part"] == "throughput":
        meter.time_our_steps(common.Run)
    if job["part"] == "parallel":  # a clock in the environment would be in other processes
        meter.time_steps(common.Envs, job["copies"])
    if job["part"] == "solve":
        meter.judge_ours(common.Run)
    if job["part"] == "overhead":
        meter.time_chores()
    sys.argv = [str(HOME / "algos" / f"{job['script']}.py"), *job["flags"]]
    runpy.run_path(sys.argv[0], run_name="__main__")


def build_peer(job: dict[str, Any]) -> Any:
    """The peer's model, from settings in the notation of RL Zoo."""
    settings = dict(job["settings"])
    module, _, name = job["algorithm"].rpartition(".")
    algorithm = getattr(importlib.import_module(module), name)
    make_vec_env = importlib.import_module("stable_baselines3.common.env_util").make_vec_env
    env, env_kwargs = job["env"], {"render_mode": None}
    if family := job.get("family"):
        pixels = importlib.import_module("benchmarks.timing.pixels")
        env, env_kwargs = functools.partial(getattr(pixels, family), env), {}
        if family == "minatar":
            extractor = {"features_extractor_class": pixels.MinAtarFeatures}
            settings["policy_kwargs"] = settings["policy_kwargs"] | extractor
    envs = make_vec_env(env, settings.pop("n_envs", 1), job["seed"], env_kwargs=env_kwargs)
    for key, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            start = float(value.removeprefix("lin_"))
            settings[key] = lambda remaining, start=start: start * remaining
    if std := settings.pop("noise_std", 0):
        noise = importlib.import_module("stable_baselines3.common.noise").NormalActionNoise
        zeros = 0 * envs.action_space.high
        settings["action_noise"] = noise(zeros, zeros + std)
    return algorithm(settings.pop("policy", "MlpPolicy"), envs, seed=job["seed"], device="cpu", **settings)


def train_peer(job: dict[str, Any], meter: Meter) -> None:
    model = build_peer(job)
    if job["part"] == "throughput":
        meter.time_steps()
    if job["part"] == "solve":
        meter.judge_peer(model)
    model.learn(job["total_steps"])


def measure(job: dict[str, Any]) -> dict[str, Any]:
    sys.path.insert(1, str(HOME))
    meter = Meter(job)
    with meter.patches, suppress(Finished):
        (train_ours if job["library"] == "plainrl" else train_peer)(job, meter)
    # Not getrusage, whose peak starts at the size of the parent process.
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return meter.result | {"peak_mb": int(kibibytes) * 1024 / 1e6}


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(measure(json.loads(sys.argv[1]))))
