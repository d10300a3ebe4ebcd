"""One measured process of speed.py: train with one library, and write what was measured to result.json.

A process imports only what its library would, since start-up time and memory are among the measurements.
"""

import copy
import functools
import importlib
import json
import re
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parents[2]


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

    def time_iterations(self, run_type: type) -> None:
        """Whole iterations on the run's own clock, which stands still while something compiles."""
        marks: list[tuple[int, float]] = []

        def timed(end_iteration: Callable[[Any], None], run: Any) -> None:
            end_iteration(run)
            if run.previous_step > getattr(run.args, "learning_starts", 0) + 100:  # all updates have begun
                marks.append((run.step, run.train_seconds))
                (first_step, opened), (step, now) = marks[0], marks[-1]
                if now - opened >= self.job["window"]:
                    self.result["speed"] = (step - first_step) / (now - opened)
                    raise Finished

        self.wrap(run_type, "end_iteration", timed)

    def judge(self, step: int, policy: Callable[[Any], Any]) -> float:
        """Play the episodes that every library plays, and finish if their mean reaches the threshold."""
        import gymnasium as gym

        start, env, total = time.monotonic(), gym.make(self.job["eval_env"]), 0.0
        for seed in self.job["eval_seeds"]:
            obs, ended = env.reset(seed=seed)[0], False
            while not ended:
                obs, reward, terminated, truncated, _ = env.step(policy(obs))
                total, ended = total + float(reward), terminated or truncated
        mean, end = total / len(self.job["eval_seeds"]), time.monotonic()
        self.result.setdefault("evaluations", []).append({"step": step, "mean": mean, "seconds": end - start})
        if mean >= self.job["threshold"]:
            self.result["solved_at"] = end  # Linux gives every process the same monotonic clock
            raise Finished
        return mean

    def judge_ours(self, run_type: type) -> None:
        def begun(open_folder: Callable[[Any], bool], run: Any) -> bool:
            opened = open_folder(run)
            self.result["began_at"] = time.monotonic()
            return opened

        def judged(play: Callable[..., Any], run: Any, *_: Any) -> Any:
            return play(run, lambda policy: [self.judge(run.step, policy)], False)

        def saving(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            """Each evaluation brings a checkpoint or two, and the peers write none."""
            start = time.monotonic()
            save(*args, **kwargs)
            if "began_at" in self.result:
                self.result["saving"] = self.result.get("saving", 0) + time.monotonic() - start

        def finish(*_: Any) -> None:
            raise Finished

        self.wrap(run_type, "open", begun)
        self.wrap(run_type, "play", judged)
        self.wrap(run_type, "save", saving)
        self.wrap(run_type, "report", finish)  # which would be a second try

    def judge_peer(self, model: Any) -> None:
        """Evaluate as our scripts do: straight after an update."""
        normalizer, every = model.get_vec_normalize_env(), self.job["eval_every"]

        def policy(obs: Any) -> Any:
            return model.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)[0]

        def judged(train: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            train(*args, **kwargs)
            step = model.num_timesteps
            if step // every > len(self.result.get("evaluations", [])) or step >= self.job["total_steps"]:
                self.judge(step, policy)

        self.wrap(model, "train", judged)
        self.result["began_at"] = time.monotonic()


def time_stepping(job: dict[str, Any], meter: Meter) -> None:
    """Random actions, so that episodes are short, and cost the most to reset and to log."""
    import envpool
    import numpy as np

    import common
    from algos import ppo

    copies, one_thread = job["copies"], {"num_threads": 1}
    run = common.Run(ppo.Args(env=job["env"], env_kwargs=one_thread, num_envs=copies), __file__, ["Discrete"])
    bare = envpool.make_gymnasium(job["env"].removeprefix("envpool:"), num_envs=copies, **one_thread)
    bare.reset()
    actions = np.random.randint(2, size=(job["steps"], copies))
    sides: dict[str, Any] = {"speed": common.Envs(run, copies).step, "bare_speed": bare.step}
    seconds = dict.fromkeys(sides, 0.0)
    for turn in np.array_split(actions, 20):  # so that both meet the same machine
        for key, step in sides.items():
            start = time.monotonic()
            for action in turn:
                step(action)
            seconds[key] += time.monotonic() - start
    meter.result |= {key: actions.size / total for key, total in seconds.items()}


def train_ours(job: dict[str, Any], meter: Meter) -> None:
    """Run the script as its command does."""
    import common

    if job["part"] == "throughput":
        meter.time_our_steps(common.Run)
    if job["part"] == "compiling":
        meter.time_iterations(common.Run)
    if job["part"] == "parallel":  # a clock in the environment would be in other processes
        meter.time_steps(common.Envs, job["copies"])
    if "threshold" in job:
        meter.judge_ours(common.Run)
    sys.argv = [str(HOME / "algos" / f"{job['script']}.py"), *job["flags"], "--device", job["device"]]
    runpy.run_path(sys.argv[0], run_name="__main__")


def build_peer(job: dict[str, Any]) -> Any:
    """The peer's model, from settings in the notation of RL Zoo."""
    settings = copy.deepcopy(job["settings"])  # A2C writes into its policy_kwargs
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
    if job["env"].startswith("envpool:"):
        pooled = importlib.import_module("benchmarks.timing.pooled")
        envs = pooled.normalized(env, settings.pop("n_envs"), job["seed"], settings["gamma"])
    else:
        envs = make_vec_env(env, settings.pop("n_envs", 1), job["seed"], env_kwargs=env_kwargs)
    for key, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            start = float(value.removeprefix("lin_"))
            settings[key] = lambda remaining, start=start: start * remaining
    if std := settings.pop("noise_std", 0):
        noise = importlib.import_module("stable_baselines3.common.noise").NormalActionNoise
        zeros = 0 * envs.action_space.high
        settings["action_noise"] = noise(zeros, zeros + std)
    policy = settings.pop("policy", "MlpPolicy")
    return algorithm(policy, envs, seed=job["seed"], device=job["device"], **settings)


def train_peer(job: dict[str, Any], meter: Meter) -> None:
    model = build_peer(job)
    if job["part"] == "throughput":
        meter.time_steps()
    if "threshold" in job:
        meter.judge_peer(model)
    model.learn(job["total_steps"])


def measure(job: dict[str, Any]) -> dict[str, Any]:
    sys.path.insert(1, str(HOME))
    meter = Meter(job)
    with meter.patches, suppress(Finished):
        train = train_peer if "algorithm" in job else train_ours
        (time_stepping if job["part"] == "stepping" else train)(job, meter)
    # Not getrusage, whose peak starts at the size of the parent process.
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return meter.result | {"peak_mb": int(kibibytes) * 1024 / 1e6}


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(measure(json.loads(sys.argv[1]))))
