"""The parts of speed.py: the jobs that make up a round of each, and its table."""

import fnmatch
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plainrun import episode_seed, source_hash

from ..formats import markdown, words
from ..formats.markdown import Row
from ..playing import scripts
from .cases import (
    AS_SHIPPED,
    EVAL_EPISODES,
    PARALLEL,
    PEER_NAMES,
    SOLVE,
    THROUGHPUT,
    AsShipped,
    Solve,
    Throughput,
)
from .options import Args
from .tables import (
    Job,
    Runs,
    batched_rows,
    by_case,
    compiling_rows,
    parallel_rows,
    solve_rows,
    stepping_rows,
    throughput_rows,
)


def script_path(name: str) -> Path:
    return scripts.HOME / "algos" / f"{name}.py"


def our_job(case: Throughput | AsShipped | Solve, seed: int, **flags: Any) -> Job:
    command = words.to_words({"env": case.env, "seed": seed} | flags)
    return {"library": "plainrl", "script": case.script, "flags": command}


def compiled(job: Job) -> Job:
    return job | {"library": "compiled", "flags": [*job["flags"], "--compile"]}


def throughput_jobs(case: Throughput, seed: int, args: Args) -> list[Job]:
    steps = max(round(case.steps * args.scale / case.period), 1) * case.period
    total = case.warm_up + steps + 1  # the clock stops as that last step begins
    ours = our_job(case, seed, **case.flags, total_steps=total, eval_episodes=0, checkpoint_every=0)
    peers = [
        {"library": key, "algorithm": name, "settings": case.settings} for key, name in case.peers.items()
    ]
    window = {"family": case.family, "warm_up": case.warm_up, "steps": steps, "total_steps": total}
    sides = [ours, compiled(ours), *peers] if case.compiles else [ours, *peers]
    return [job | window for job in sides]


def compiling_jobs(case: AsShipped, seed: int, args: Args) -> list[Job]:
    preset = {"preset": case.preset} if case.preset else {}
    job = our_job(case, seed, **preset, total_steps=10**7, eval_episodes=0, checkpoint_every=0)
    job["window"] = 3 * args.scale  # seconds
    return [job, compiled(job)]


def parallel_jobs(case: Throughput, seed: int, args: Args) -> list[Job]:
    job, _ = throughput_jobs(case, seed, args)
    in_turn = job | {"copies": case.flags["num_envs"], "cores": 2, "parallel": False}
    return [in_turn, in_turn | {"flags": [*job["flags"], "--parallel-envs"], "parallel": True}]


def solve_jobs(case: Solve, seed: int, args: Args, **flags: Any) -> list[Job]:
    episodes = [episode_seed("select", seed, number) for number in range(EVAL_EPISODES)]
    ours = our_job(case, seed, eval_every=case.eval_every, **flags)
    peer: Job = {"library": "sb3", "algorithm": case.algorithm, "settings": case.zoo}
    peer |= {"total_steps": case.zoo_steps, "eval_every": case.eval_every}
    judging = {"threshold": case.threshold, "eval_env": case.env, "eval_seeds": episodes}
    return [job | judging for job in (ours, peer)]


def batched_jobs(case: Solve, seed: int, args: Args) -> list[Job]:
    """All three are judged on the same episodes of Gymnasium's own environment."""
    pool = {"env": f"envpool:{case.env}"}
    ours, zoo = solve_jobs(case, seed, args, preset="batched", env_kwargs={"num_threads": 1}, **pool)
    with scripts.load(script_path(case.script), needs=("Args",)) as script:
        preset = script.Args(preset="batched")
    shared = "num_envs", "rollout_steps", "epochs", "batch_size", "gamma", "gae_lambda", "entropy_coef"
    settings = {PEER_NAMES.get(name, name): getattr(preset, name) for name in shared}
    settings |= {"learning_rate": f"lin_{preset.lr}", "policy_kwargs": {"net_arch": list(preset.hidden)}}
    alike = zoo | pool | {"settings": settings, "total_steps": preset.total_steps}
    return [ours | pool, zoo, alike]


def stepping_jobs(case: Solve, seed: int, args: Args) -> list[Job]:
    steps = max(round(2000 * args.scale), 1)
    return [{"library": "plainrl", "env": f"envpool:{case.env}", "copies": 1024, "steps": steps}]


def solved_by(start: str) -> dict[str, Solve]:
    return {name: case for name, case in SOLVE.items() if name.startswith(start)}


class Part(NamedTuple):
    title: str
    cases: dict[str, Any]
    jobs: Callable[[Any, int, Args], list[Job]]
    rows: Callable[[Runs], Iterator[Row]]


PARTS = {
    "throughput": Part("Throughput", THROUGHPUT, throughput_jobs, throughput_rows),
    "compiling": Part("What --compile gains", AS_SHIPPED, compiling_jobs, compiling_rows),
    "solve": Part("Time to solve", SOLVE, solve_jobs, solve_rows),
    "batched": Part("Time to solve on a batched simulator", solved_by("ppo"), batched_jobs, batched_rows),
    "stepping": Part("Stepping a batched simulator", solved_by("ppo-cartpole"), stepping_jobs, stepping_rows),
    "parallel": Part("Parallel environments on two cores", PARALLEL, parallel_jobs, parallel_rows),
}


def table(part: str, runs: list[Job]) -> str:
    return f"## {PARTS[part].title}\n\n{markdown.table(by_case(runs, PARTS[part].rows))}"


def plan(part: str, args: Args) -> list[list[Job]]:
    """The rounds of each chosen case. Each has its own seed, and starts with the next library."""
    rounds = []
    count = args.seeds if part in ("solve", "batched") else args.rounds
    for seed in range(1, count + 1):
        for name, case in PARTS[part].cases.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in args.cases):
                source = source_hash(script_path(case.script))
                label = {"part": part, "case": name, "env": case.env, "seed": seed, "source_hash": source}
                own = [
                    label | job | {"device": args.device}
                    for job in PARTS[part].jobs(case, seed, args)
                    if job["library"] in args.libraries
                ]
                rounds += [own[(seed - 1) % len(own) :] + own[: (seed - 1) % len(own)]] if own else []
    return rounds
