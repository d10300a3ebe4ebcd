"""The parts of speed.py: the jobs that make up a round of each, and its table."""

import fnmatch
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plainrun.isolation import episode_seed
from plainrun.source import source_hash

from ..formats import markdown, words
from ..formats.markdown import Row
from ..playing import scripts
from .cases import EVAL_EPISODES, PARALLEL, SOLVE, THROUGHPUT, Solve, Throughput
from .options import Args
from .tables import (
    Job,
    Runs,
    command_rows,
    memory_rows,
    overhead_rows,
    parallel_rows,
    solve_rows,
    throughput_rows,
)

LONGER = 10  # the memory part's long run, in default runs


def script_path(name: str) -> Path:
    return scripts.HOME / "algos" / f"{name}.py"


def our_job(case: Throughput | Solve, seed: int, **flags: Any) -> Job:
    command = words.to_words({"env": case.env, "seed": seed} | flags)
    return {"library": "plainrl", "script": case.script, "flags": command}


def zoo_job(case: Solve) -> Job:
    return {
        "library": "sb3",
        "algorithm": case.algorithm,
        "settings": case.zoo,
        "total_steps": case.zoo_steps,
    }


def throughput_jobs(case: Throughput, seed: int, args: Args) -> list[Job]:
    steps = max(round(case.steps * args.scale / case.period), 1) * case.period
    total = case.warm_up + steps + 1  # the clock stops as that last step begins
    ours = our_job(case, seed, **case.flags, total_steps=total, eval_episodes=0, checkpoint_every=0)
    peers = [
        {"library": key, "algorithm": name, "settings": case.settings} for key, name in case.peers.items()
    ]
    window = {"family": case.family, "warm_up": case.warm_up, "steps": steps, "total_steps": total}
    return [job | window for job in (ours, *peers)]


def parallel_jobs(case: Throughput, seed: int, args: Args) -> list[Job]:
    [job] = throughput_jobs(case, seed, args)
    in_turn = job | {"copies": case.flags["num_envs"], "cores": 2, "parallel": False}
    return [in_turn, in_turn | {"flags": [*job["flags"], "--parallel-envs"], "parallel": True}]


def solve_jobs(case: Solve, seed: int, args: Args) -> list[Job]:
    episodes = [episode_seed("select", seed, number) for number in range(EVAL_EPISODES)]
    ours = our_job(case, seed, eval_every=case.eval_every, eval_episodes=len(episodes))
    peer = zoo_job(case) | {"eval_every": case.eval_every, "eval_seeds": episodes}
    return [job | {"threshold": case.threshold} for job in (ours, peer)]


def command_jobs(case: Solve, seed: int, args: Args) -> list[Job]:
    return [our_job(case, seed), zoo_job(case)]


def overhead_jobs(case: Solve, seed: int, args: Args) -> list[Job]:
    return [our_job(case, seed)]


def memory_jobs(case: Solve, seed: int, args: Args) -> list[Job]:
    """Both runs fill a replay of the same size, so that any growth is something else."""
    with scripts.load(script_path(case.script), needs=("Args",)) as script:
        defaults = script.Args()
    steps = defaults.total_steps
    replay = {"buffer_size": min(defaults.buffer_size, steps)} if hasattr(defaults, "buffer_size") else {}
    return [our_job(case, seed, total_steps=n, **replay) | {"steps": n} for n in (steps, LONGER * steps)]


class Part(NamedTuple):
    title: str
    cases: dict[str, Any]
    jobs: Callable[[Any, int, Args], list[Job]]
    rows: Callable[[Runs], Iterator[Row]]


PARTS = {
    "throughput": Part("Throughput", THROUGHPUT, throughput_jobs, throughput_rows),
    "solve": Part("Time to solve", SOLVE, solve_jobs, solve_rows),
    "command": Part(
        "Whole command",
        {"ppo-pendulum": SOLVE["ppo-pendulum"]},
        command_jobs,
        command_rows,
    ),
    "overhead": Part("Overhead of a default run", SOLVE, overhead_jobs, overhead_rows),
    "memory": Part("Memory over a long run", SOLVE, memory_jobs, memory_rows),
    "parallel": Part("Parallel environments on two cores", PARALLEL, parallel_jobs, parallel_rows),
}


def table(part: str, runs: list[Job]) -> str:
    cases: dict[str, Runs] = {}
    for run in runs:
        cases.setdefault(run["case"], {}).setdefault(run["library"], []).append(run)
    rows = [{"Case": name} | row for name, own in cases.items() for row in PARTS[part].rows(own)]
    return f"## {PARTS[part].title}\n\n{markdown.table(rows)}"


def plan(part: str, args: Args) -> list[list[Job]]:
    """The rounds of each chosen case. Each has its own seed, and starts with the next library."""
    rounds = []
    count = {"solve": args.seeds, "overhead": 1, "memory": 1}.get(part, args.rounds)
    for seed in range(1, count + 1):
        for name, case in PARTS[part].cases.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in args.cases):
                source = source_hash(script_path(case.script))
                label = {"part": part, "case": name, "env": case.env, "seed": seed, "source_hash": source}
                own = [
                    label | job
                    for job in PARTS[part].jobs(case, seed, args)
                    if job["library"] in args.libraries
                ]
                rounds += [own[(seed - 1) % len(own) :] + own[: (seed - 1) % len(own)]] if own else []
    return rounds
