"""Time our scripts beside Stable-Baselines3 (with sb3-contrib) and SBX, one process at a time on one core.

    python benchmarks/speed.py --out speed.json
    python benchmarks/speed.py --parts throughput --cases 'ppo*' --libraries plainrl sb3
    python benchmarks/speed.py --show speed.json

throughput: steady steps a second, at equal networks, batches and numbers of updates.
solve: seconds until an evaluation reaches the threshold, our defaults against RL Zoo's tuned settings.
command: the whole default PPO command on Pendulum, against RL Zoo's.
overhead: the share of a default run that goes to logging, evaluation and checkpoints.
memory: the peak of a default run, and of one ten times as long.
parallel: --parallel-envs against stepping in turn, with eight slow copies on two cores.

The peers come from pip install ".[bench]". speed_cases.py holds every setting.
"""

import fnmatch
import importlib.metadata
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import tyro

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from benchmarks import jobs, scripts, speed_cases, speed_tables, words
else:
    from .. import common
    from . import jobs, scripts, speed_cases, speed_tables, words
from plainrun.files import write_json
from plainrun.randomness import episode_seed

PartName = Literal["throughput", "solve", "command", "overhead", "memory", "parallel"]
Library = Literal["plainrl", "sb3", "sbx"]
Job = speed_tables.Job
Runs = speed_tables.Runs
Row = speed_tables.Row

PACKAGES = {"stable_baselines3": "stable-baselines3", "sb3_contrib": "sb3-contrib", "sbx": "sbx-rl"}
ENV_PACKAGES = {"HalfCheetah": "mujoco", "Pong": "ale-py", "MinAtar": "minatar"}  # by the start of an id
LONGER = 10  # the memory part's long run, in default runs

# Programs import these from here too.
number, spread, column = speed_tables.number, speed_tables.spread, speed_tables.column
ratio, whole_process, at_solution = speed_tables.ratio, speed_tables.whole_process, speed_tables.at_solution
throughput_rows, solve_rows = speed_tables.throughput_rows, speed_tables.solve_rows
command_rows, overhead_rows = speed_tables.command_rows, speed_tables.overhead_rows
memory_rows, markdown = speed_tables.memory_rows, speed_tables.markdown


@dataclass(kw_only=True)
class Args:
    parts: tuple[PartName, ...] = get_args(PartName)  # what to measure
    cases: tuple[str, ...] = ("*",)  # by name, or by a pattern such as 'ppo*'
    libraries: tuple[Library, ...] = get_args(Library)  # plainrl alone needs no peer installed
    rounds: int = 3  # runs of each library, for throughput, command and parallel
    seeds: int = 5  # runs of each library, for solve
    scale: float = 1.0  # multiplies the steps that throughput and parallel time
    core: int | None = None  # the one that every run is pinned to; by default the last. parallel adds one
    out: Path | None = None  # a JSON file of raw numbers; the rounds that it already holds are not run again
    show: Path | None = None  # run nothing, and print the tables of a file that --out wrote


# Jobs: one round of one case --------------------------------------------------------------------------------


def script_path(name: str) -> Path:
    return scripts.HOME / "algos" / f"{name}.py"


def our_job(case: speed_cases.Throughput | speed_cases.Solve, seed: int, **flags: Any) -> Job:
    command = words.to_words({"env": case.env, "seed": seed} | flags)
    return {"library": "plainrl", "script": case.script, "flags": command}


def zoo_job(case: speed_cases.Solve) -> Job:
    return {
        "library": "sb3",
        "algorithm": case.algorithm,
        "settings": case.zoo,
        "total_steps": case.zoo_steps,
    }


def throughput_jobs(case: speed_cases.Throughput, seed: int, args: Args) -> list[Job]:
    steps = max(round(case.steps * args.scale / case.period), 1) * case.period
    total = case.warm_up + steps + 1  # the clock stops as that last step begins
    ours = our_job(case, seed, **case.flags, total_steps=total, eval_episodes=0, checkpoint_every=0)
    peers = [
        {"library": key, "algorithm": name, "settings": case.settings} for key, name in case.peers.items()
    ]
    window = {"family": case.family, "warm_up": case.warm_up, "steps": steps, "total_steps": total}
    return [job | window for job in (ours, *peers)]


def parallel_jobs(case: speed_cases.Throughput, seed: int, args: Args) -> list[Job]:
    [job] = throughput_jobs(case, seed, args)
    in_turn = job | {"copies": case.flags["num_envs"], "cores": 2, "parallel": False}
    return [in_turn, in_turn | {"flags": [*job["flags"], "--parallel-envs"], "parallel": True}]


def solve_jobs(case: speed_cases.Solve, seed: int, args: Args) -> list[Job]:
    episodes = [episode_seed("select", seed, number) for number in range(speed_cases.EVAL_EPISODES)]
    ours = our_job(case, seed, eval_every=case.eval_every, eval_episodes=len(episodes))
    peer = zoo_job(case) | {"eval_every": case.eval_every, "eval_seeds": episodes}
    return [job | {"threshold": case.threshold} for job in (ours, peer)]


def command_jobs(case: speed_cases.Solve, seed: int, args: Args) -> list[Job]:
    return [our_job(case, seed), zoo_job(case)]


def overhead_jobs(case: speed_cases.Solve, seed: int, args: Args) -> list[Job]:
    return [our_job(case, seed)]


def memory_jobs(case: speed_cases.Solve, seed: int, args: Args) -> list[Job]:
    """Both runs fill a replay of the same size, so that any growth is something else."""
    with scripts.load(script_path(case.script)) as script:
        defaults = script.Args()
    steps = defaults.total_steps
    replay = {"buffer_size": min(defaults.buffer_size, steps)} if hasattr(defaults, "buffer_size") else {}
    return [our_job(case, seed, total_steps=n, **replay) | {"steps": n} for n in (steps, LONGER * steps)]


# Parts ------------------------------------------------------------------------------------------------------


class Part(NamedTuple):
    title: str
    cases: dict[str, Any]
    jobs: Callable[[Any, int, Args], list[Job]]
    rows: Callable[[Runs], Iterator[Row]]


PARTS = {
    "throughput": Part("Throughput", speed_cases.THROUGHPUT, throughput_jobs, speed_tables.throughput_rows),
    "solve": Part("Time to solve", speed_cases.SOLVE, solve_jobs, speed_tables.solve_rows),
    "command": Part(
        "Whole command",
        {"ppo-pendulum": speed_cases.SOLVE["ppo-pendulum"]},
        command_jobs,
        speed_tables.command_rows,
    ),
    "overhead": Part(
        "Overhead of a default run", speed_cases.SOLVE, overhead_jobs, speed_tables.overhead_rows
    ),
    "memory": Part("Memory over a long run", speed_cases.SOLVE, memory_jobs, speed_tables.memory_rows),
    "parallel": Part(
        "Parallel environments on two cores", speed_cases.PARALLEL, parallel_jobs, speed_tables.parallel_rows
    ),
}


def table(part: str, runs: list[Job]) -> str:
    cases: dict[str, Runs] = {}
    for run in runs:
        cases.setdefault(run["case"], {}).setdefault(run["library"], []).append(run)
    rows = [{"Case": name} | row for name, own in cases.items() for row in PARTS[part].rows(own)]
    return f"## {PARTS[part].title}\n\n{speed_tables.markdown(rows)}"


def heading(setup: dict[str, Any], commits: Sequence[str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    key = (
        'Figures are medians, with ranges in brackets. "Times faster" is plainrl against that row\'s library.'
    )
    return f"Measured on {setup['hardware']}, at {', '.join(dict.fromkeys(commits))}.\n{versions}.\n{key}"


# Running ----------------------------------------------------------------------------------------------------


def plan(part: str, args: Args) -> list[list[Job]]:
    """The rounds of each chosen case. Each has its own seed, and starts with the next library."""
    rounds = []
    count = {"solve": args.seeds, "overhead": 1, "memory": 1}.get(part, args.rounds)
    for seed in range(1, count + 1):
        for name, case in PARTS[part].cases.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in args.cases):
                source = common.source_hash(script_path(case.script))
                label = {"part": part, "case": name, "env": case.env, "seed": seed, "source_hash": source}
                own = [
                    label | job
                    for job in PARTS[part].jobs(case, seed, args)
                    if job["library"] in args.libraries
                ]
                rounds += [own[(seed - 1) % len(own) :] + own[: (seed - 1) % len(own)]] if own else []
    return rounds


def check(args: Args) -> None:
    common.require(sys.platform == "linux", "speed.py needs Linux, to pin a core and to read peak memory")
    common.require(min(args.rounds, args.seeds) >= 1, "--rounds and --seeds must be at least 1")
    common.require(0 < args.scale < math.inf, f"--scale must be a number above 0, not {args.scale}")
    cores = sorted(os.sched_getaffinity(0))
    common.require(args.core in (None, *cores), f"--core must be one of {cores}, not {args.core}")
    names = dict.fromkeys(name for part in args.parts for name in PARTS[part].cases)
    for pattern in args.cases:
        fix = f"choose from {', '.join(names)}" if names else "give --parts"
        common.require(fnmatch.filter(names, pattern), f"no case of these parts matches {pattern!r}: {fix}")


def installed(*packages: str) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def require_packages(planned: list[Job], versions: dict[str, str]) -> None:
    needed = {PACKAGES[job["algorithm"].split(".")[0]] for job in planned if "algorithm" in job}
    for start, package in ENV_PACKAGES.items():
        needed |= {package for job in planned if job["env"].startswith(start)}
    missing = ", ".join(sorted(needed - versions.keys()))
    common.require(not missing, f'these cases need {missing}: pip install ".[bench]"')


def measure(job: Job, core: int) -> Job:
    """Run one job in a process of its own, which is pinned before any library can count the cores."""
    worker = [
        sys.executable,
        "-P",
        str(Path(__file__).resolve().with_name("speed_worker.py")),
        json.dumps(job),
    ]
    others = sorted(os.sched_getaffinity(0) - {core}, reverse=True)
    cores = {core, *others[: job.get("cores", 1) - 1]}
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        process = subprocess.run(
            worker,
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - start
        if process.returncode:
            name = f"{job['library']} on {job['case']}"
            raise common.RunFailed(f"{name} ended with status {process.returncode}:\n{process.stderr}")
        result: Job = json.loads(Path(folder, "result.json").read_bytes())
    if "solved_at" in result:
        solved, evaluations = result.pop("solved_at") - start, result["evaluations"]
        rest = solved - sum(speed_tables.column(evaluations, "seconds"))
        result["solution"] = {"step": evaluations[-1]["step"], "seconds": solved, "without_evaluations": rest}
    return job | result | {"seconds": seconds}


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The content of a file from --out. Whatever the block finds amiss in it is bad input."""
    try:
        yield json.loads(path.read_bytes())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise common.BadInput(
            f"{path} is damaged, or was not written by speed.py: give another file"
        ) from None


class Record:
    """Every run so far, kept in a file if there is one.

    Runs of half rounds and of older code stay too, so `tables` says which make up each case's latest rows.
    """

    def __init__(self, path: Path | None, setup: dict[str, Any]) -> None:
        self.path, self.setup = path, setup
        self.runs: list[Job] = []
        self.tables: dict[str, dict[str, list[int]]] = {}  # positions in `runs`, by part and case
        self.commit = jobs.commit(script_path("*"))
        if path and path.exists():
            with reading(path) as saved:
                same, self.runs = saved["setup"] == setup, list(saved["runs"])
                self.tables = dict(saved.get("tables", {}))
            common.require(same, f"{path} was measured with other hardware or versions: use another --out")
        common.require(not path or path.parent.is_dir(), f"the folder of --out {path} does not exist")

    def save(self) -> None:
        if self.path:
            write_json(self.path, {"setup": self.setup, "tables": self.tables, "runs": self.runs})

    def add_table(self, part: str, runs: list[Job]) -> None:
        cases: dict[str, list[int]] = {}
        for run in runs:
            cases.setdefault(run["case"], []).append(self.runs.index(run))
        self.tables[part] = self.tables.get(part, {}) | cases
        self.save()

    def complete(self, round_: list[Job], core: int) -> list[Job]:
        """The runs of a round. Half a round is run again, since a ratio needs neighbours in time."""
        for start in range(len(self.runs) - len(round_), -1, -1):
            runs = self.runs[start : start + len(round_)]
            if all(job.items() <= run.items() for job, run in zip(round_, runs, strict=True)):
                return runs
        for job in round_:
            self.runs.append(run := measure(job, core) | {"commit": self.commit})
            self.save()
            speed = f", {run['speed']:,.0f} steps/s" if "speed" in run else ""
            name = f"{job['part']} {job['case']} seed {job['seed']}, {job['library']}"
            common.say(f"{name}: {run['seconds']:.1f} s{speed}")
        return self.runs[-len(round_) :]


def benchmark(args: Args) -> None:
    check(args)
    parts = {part: rounds for part in args.parts if (rounds := plan(part, args))}
    common.require(parts, "these --libraries have none of these cases")
    two_cores = len(os.sched_getaffinity(0)) >= 2
    common.require(two_cores or "parallel" not in parts, "parallel needs two cores: leave it out of --parts")
    versions = installed("torch", "numpy", "gymnasium", *ENV_PACKAGES.values(), *PACKAGES.values(), "jax")
    require_packages([job for rounds in parts.values() for round_ in rounds for job in round_], versions)
    hardware, versions = jobs.hardware("cpu"), {"Python": platform.python_version()} | versions
    record = Record(args.out, {"hardware": hardware, "versions": versions})
    core = max(os.sched_getaffinity(0)) if args.core is None else args.core

    print(heading(record.setup, [record.commit]))
    for part, rounds in parts.items():
        runs = [run for round_ in rounds for run in record.complete(round_, core)]
        record.add_table(part, runs)
        print(f"\n{table(part, runs)}", flush=True)


def show(path: Path) -> None:
    """Print each case as it was last printed, whatever this machine and the code are now."""
    common.require(path.is_file(), f"{path} does not exist: give a file that --out wrote")
    with reading(path) as saved:
        runs, tables, commits = saved["runs"], [], []
        for part, cases in saved.get("tables", {}).items():
            own = [runs[position] for positions in cases.values() for position in positions]
            tables.append(table(part, own))
            commits += [run["commit"] for run in own]
        common.require(tables, f"{path} has no finished part: repeat the command that began it")
        text = "\n\n".join([heading(saved["setup"], commits), *tables])
    print(text)


def main() -> None:
    with common.clear_errors():
        args = tyro.cli(Args, description=__doc__)
        if args.show:
            common.require(args == Args(show=args.show), "--show prints the whole file: give no other flag")
            show(args.show)
        else:
            benchmark(args)


if __name__ == "__main__":
    main()
