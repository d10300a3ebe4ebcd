"""Run a suite, on this machine's cores or as a Slurm job array.

    python benchmarks/sweep.py benchmarks/suites/classic.toml --out runs/classic

The same command again skips the finished runs and resumes the others. docs/sweeps.md describes suites.
"""

import fnmatch
import shlex
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from benchmarks import jobs, pool, processes, records, slurm, suite, words
else:
    from .. import common
    from . import jobs, pool, processes, records, slurm, suite, words
from plainrun.flags import flag

# Programs import these from here.
POLL_SECONDS, noting, stop_children = processes.POLL_SECONDS, processes.noting, processes.stop_children
SlurmTask, submit, slurm_name = slurm.SlurmTask, slurm.submit, slurm.slurm_name
failure, run_here = jobs.failure, pool.run_here


@dataclass(kw_only=True)
class Args:
    suite: tyro.conf.Positional[Path]  # a .toml file
    out: Path  # runs go to OUT/ENTRY/ENV/seedN
    results: Path | None = None  # a folder that keeps a record of each finished run; those in it are skipped
    only: tuple[str, ...] = ()  # the entries to run, by name or by a pattern such as 'ppo*'; all by default
    jobs: int | None = None  # runs at a time; by default as many as the cores, or the cluster, can take
    dry_run: bool = False  # check the suite and print the commands that are left to run
    slurm: bool = False  # submit the runs as a job array, and return
    partition: str | None = None  # Slurm's partition; by default the cluster's
    time: int | None = None  # Slurm's limit in minutes, after which a run is requeued; 240 by default
    cpus: int | None = None  # Slurm's CPUs for each run; by default its --threads
    gpus: int = 0  # Slurm's GPUs for each run; the suite must also set device = "cuda"
    requeues: int = 20  # how often a run may reach the time limit


def choose(entries: dict[str, suite.Entry], patterns: tuple[str, ...]) -> list[suite.Entry]:
    """The name of an entry with a grid stands for all its variants."""
    names = dict.fromkeys([*(entry.table for entry in entries.values()), *entries])
    unmatched = [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]
    suite.require_known("entry in --only", unmatched, names)
    chosen = {name for pattern in patterns or ["*"] for name in fnmatch.filter(names, pattern)}
    return [entry for entry in entries.values() if chosen & {entry.name, entry.table}]


def refuse(conflicts: list[tuple[Path, str]], folder_flag: str) -> None:
    """Each is a stored run's place, and what sets it apart from the run that the suite has there."""
    if conflicts:
        place, difference = conflicts[0]
        more = f" ({len(conflicts)} runs differ from the suite)" if len(conflicts) > 1 else ""
        fix = f"Delete what is out of date, or use another {folder_flag}."
        raise common.BadInput(f"{place} was run with {difference}{more}.\n{fix}")


def without_recorded(planned: list[jobs.Job], results: Path) -> list[jobs.Job]:
    unrecorded, conflicts = [], []
    skipped: Counter[str] = Counter()
    for job in planned:
        if not (path := job.record_path(results)).exists():
            unrecorded.append(job)
            continue
        config = records.read(path).config
        if difference := job.difference(config, words.without_paths(job.args)):
            conflicts.append((path, difference))
        code = "" if job.same_code(config) else " from other code"
        changed = " and ".join(flag(name) for name in job.harmless_changes(config) if name != "data")
        skipped[f"[{job.entry}]{code}" + (f" with another {changed}" if changed else "")] += 1
    refuse(conflicts, "--results")
    if skipped:
        counts = ", ".join(f"{count} of {entry}" for entry, count in skipped.items())
        common.say(f"Skipping the runs that are recorded in {results}: {counts}.")
    return unrecorded


def with_sources(wanted: list[jobs.Job]) -> list[jobs.Job]:
    """These jobs, after the runs that their missing datasets need, even if recorded or not in --only."""
    waiting = [job for job in wanted if job.dataset and not job.finished and not job.dataset.ready]
    sources = [source for job in waiting for source in job.sources]
    return list({job.folder: job for job in sources + wanted}.values())


def check_options(args: Args) -> None:
    for option, least in {"jobs": 1, "cpus": 1, "gpus": 0, "requeues": 0, "time": 3}.items():
        value = getattr(args, option)  # in under 3 minutes, Slurm's warning of the limit may come at once
        common.require(value is None or value >= least, f"--{option} must be at least {least}")
    common.require(
        args.slurm or not (args.partition or args.cpus or args.gpus), "Slurm's options need --slurm"
    )


def prepare_folders(args: Args, suite_copy: str, finished: list[jobs.Job]) -> None:
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / suite_copy).write_bytes(args.suite.read_bytes())
    except OSError as error:
        raise common.BadInput(f"cannot write to {args.out} ({error.strerror}): use another --out") from error
    if args.results:
        records.keep_suite(args.results, args.suite)
        for job in finished:
            try:
                job.record(args.results)
            except common.BadInput as error:  # such as a run that was started by hand
                common.say(f"warning: {error}")


def sweep(args: Args) -> int:
    check_options(args)
    name = slurm_name(args) if args.slurm and not args.dry_run else ""
    contents = suite.read(args.suite)
    local = not (args.slurm or args.dry_run)
    planned = jobs.plan(choose(contents.entries, args.only), args.suite, args.out, local)
    on_gpu = any(job.args["device"] != "cpu" for job in planned)
    common.require(on_gpu or not args.gpus, 'no run would use --gpus: add device = "cuda" to the flags')
    wanted = with_sources(without_recorded(planned, args.results) if args.results else planned)
    refuse([(job.folder, conflict) for job in wanted if (conflict := job.conflict())], "--out")

    finished, todo = [job for job in wanted if job.finished], [job for job in wanted if not job.finished]
    if not contents.measured:
        common.say(f"{args.suite} is marked as not measured: its settings are untested.")
    total = len({job.folder for job in planned + wanted})
    common.say(f"{total - len(todo)} of {total} runs are finished.")
    if changed := sorted({flag(name) for job in finished for name in job.harmless_changes()}):
        common.say(f"Finished runs are kept as they are, though the suite now changes {', '.join(changed)}.")
    if args.dry_run:
        for path in dict.fromkeys(job.dataset.path for job in todo if job.dataset and not job.dataset.ready):
            common.say(f"The sweep would record {path} before the runs that need it.")
        for job in todo:
            print(shlex.join(job.command))
        return 0
    prepare_folders(args, planned[0].suite_copy, finished)
    if todo and args.slurm:
        submit(todo, args, name)
    elif todo:
        return run_here(todo, args.jobs or jobs.default_at_once(todo), args.results)
    return 0


def main() -> None:
    with common.clear_errors():
        sys.exit(sweep(tyro.cli(Args, description=__doc__)))


if __name__ == "__main__":
    main()
