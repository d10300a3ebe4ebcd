"""Time our scripts beside Stable-Baselines3 (with sb3-contrib) and SBX, one process at a time on one core.

    python benchmarks/speed.py --out speed.json
    python benchmarks/speed.py --parts throughput --cases 'ppo*' --libraries plainrl sb3
    python benchmarks/speed.py --show speed.json

throughput: steady steps a second, at equal networks, batches and numbers of updates.
compiling: each script as it is shipped, with --compile and without.
solve: seconds until an evaluation reaches the threshold, our defaults against RL Zoo's tuned settings.
batched: the same for PPO's batched preset on envpool, and for Stable-Baselines3 at that setting too.
stepping: Envs.step on 1,024 copies of envpool's CartPole, as a share of the bare simulator's rate.
parallel: --parallel-envs against stepping in turn, with eight slow copies on two cores.

The peers come from pip install ".[bench]". timing/cases.py holds every setting.
"""

import fnmatch
import importlib.metadata
import math
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import tyro

if not __package__:  # run as a file, so start again inside the package
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    sys.exit(importlib.import_module("benchmarks.speed").main())

from plainrun import clear_errors, require

from .sweeping import machine
from .timing.measuring import Record, latest, reading
from .timing.options import Args
from .timing.parts import PARTS, plan, table
from .timing.tables import Job

PACKAGES = {"stable_baselines3": "stable-baselines3", "sb3_contrib": "sb3-contrib", "sbx": "sbx-rl"}
# By the start of an id.
ENV_PACKAGES = {
    "HalfCheetah": "mujoco", "Hopper": "mujoco", "Pong": "ale-py", "MinAtar": "minatar", "envpool": "envpool",
}  # fmt: skip


def heading(setup: dict[str, Any], commits: Sequence[str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    key = (
        'Figures are medians, with ranges in brackets. "Times faster" is plainrl against that row\'s library.'
    )
    return f"Measured on {setup['hardware']}, at {', '.join(dict.fromkeys(commits))}.\n{versions}.\n{key}"


def check(args: Args) -> None:
    require(sys.platform == "linux", "speed.py needs Linux, to pin a core and to read peak memory")
    require(min(args.rounds, args.seeds) >= 1, "--rounds and --seeds must be at least 1")
    require(0 < args.scale < math.inf, f"--scale must be a number above 0, not {args.scale}")
    if args.device == "cuda":
        other_parts = {*args.parts} - {"throughput", "compiling"}
        require(not other_parts, "--device cuda needs --parts throughput, compiling or both")
        require(torch.cuda.is_available(), "--device cuda is not available here")  # SB3 would use the CPU
    cores = sorted(os.sched_getaffinity(0))
    require(args.core in (None, *cores), f"--core must be one of {cores}, not {args.core}")
    names = dict.fromkeys(name for part in args.parts for name in PARTS[part].cases)
    for pattern in args.cases:
        fix = f"choose from {', '.join(names)}" if names else "give --parts"
        require(fnmatch.filter(names, pattern), f"no case of these parts matches {pattern!r}: {fix}")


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
    require(not missing, f'these cases need {missing}: pip install ".[bench]"')


def benchmark(args: Args) -> None:
    check(args)
    parts = {part: rounds for part in args.parts if (rounds := plan(part, args))}
    require(parts, "these --libraries have none of these cases")
    two_cores = len(os.sched_getaffinity(0)) >= 2
    require(two_cores or "parallel" not in parts, "parallel needs two cores: leave it out of --parts")
    versions = installed("torch", "numpy", "gymnasium", *ENV_PACKAGES.values(), *PACKAGES.values(), "jax")
    require_packages([job for rounds in parts.values() for round_ in rounds for job in round_], versions)
    hardware, versions = machine.hardware(args.device), {"Python": platform.python_version()} | versions
    record = Record(args.out, {"hardware": hardware, "versions": versions})
    core = max(os.sched_getaffinity(0)) if args.core is None else args.core

    print(heading(record.setup, [record.commit]))
    for part, rounds in parts.items():
        runs = [run for round_ in rounds for run in record.complete(round_, core)]
        record.add_table(part, runs)
        print(f"\n{table(part, runs)}", flush=True)


def show(path: Path) -> None:
    """Print each case as it was last printed, whatever this machine and the code are now."""
    require(path.is_file(), f"{path} does not exist: give a file that --out wrote")
    with reading(path) as saved:
        parts = {part: latest(saved, part) for part in saved.get("tables", {}) if part in PARTS}
        require(parts, f"{path} has no finished part: repeat the command that began it")
        tables = [table(part, runs) for part, runs in parts.items()]
        commits = [run["commit"] for runs in parts.values() for run in runs]
        text = "\n\n".join([heading(saved["setup"], commits), *tables])
    print(text)


def main() -> None:
    with clear_errors():
        args = tyro.cli(Args, description=__doc__)
        if args.show:
            require(args == Args(show=args.show), "--show prints the whole file: give no other flag")
            show(args.show)
        else:
            benchmark(args)


if __name__ == "__main__":
    main()
