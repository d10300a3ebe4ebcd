"""Run a suite, on this machine's cores or as a Slurm job array.

    python benchmarks/sweep.py benchmarks/suites/classic.toml --out runs/classic

The same command again skips the finished runs and resumes the others. docs/sweeps.md describes suites.
"""

import fnmatch
import hashlib
import importlib.util
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro
from tqdm import tqdm

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from benchmarks import jobs, suite
else:
    from .. import common
    from . import jobs, suite

POLL_SECONDS = 0.1


@dataclass(kw_only=True)
class Args:
    suite: tyro.conf.Positional[Path]  # a .toml file
    out: Path  # runs go to OUT/ENTRY/ENV/seedN
    only: tuple[str, ...] = ()  # the entries to run, by name or by a pattern such as 'ppo*'; all by default
    jobs: int | None = None  # runs at a time; by default as many as the cores, or the cluster, can take
    dry_run: bool = False  # check the suite and print the commands that are left to run
    slurm: bool = False  # submit the runs as a job array, and return
    partition: str | None = None  # Slurm's partition; by default the cluster's
    time: int = 240  # Slurm's limit in minutes, after which a run is requeued
    cpus: int | None = None  # Slurm's CPUs for each run; by default its --threads
    gpus: int = 0  # Slurm's GPUs for each run; the suite must also set device = "cuda"
    requeues: int = 20  # how often a run may reach the time limit


@contextmanager
def noting(*numbers: int) -> Iterator[list[int]]:
    """Collect these signals in a list, so that a loop can act on them between its steps."""
    received: list[int] = []
    with ExitStack() as handlers:
        for number in numbers:
            previous = signal.signal(number, lambda number, _: received.append(number))
            handlers.callback(signal.signal, number, previous)
        yield received


def failure(job: jobs.Job, status: int) -> str:
    last_lines = job.log.read_text(errors="replace").strip().splitlines()[-2:]
    return "\n  ".join([f"{job} failed with status {status}; see {job.log}", *last_lines])


def run_here(todo: list[jobs.Job], at_once: int) -> int:
    """Run the jobs as child processes, and return the sweep's exit status."""
    waiting, failed = deque(todo), 0
    running: dict[subprocess.Popen[bytes], jobs.Job] = {}
    with (
        noting(signal.SIGINT, signal.SIGTERM) as stops,
        tqdm(total=len(todo), unit="run", disable=None) as bar,
    ):
        try:
            while (waiting or running) and not stops:
                for child in [child for child in running if child.poll() is not None]:
                    job = running.pop(child)
                    common.say(f"{job} finished" if job.finished else failure(job, child.returncode))
                    failed += not job.finished
                    bar.update()
                while waiting and len(running) < at_once:
                    job = waiting.popleft()
                    running[job.start()] = job
                bar.set_postfix(running=len(running), failed=failed)
                time.sleep(POLL_SECONDS)
        finally:
            stop_children(list(running), stops)
    if stops:
        common.say("Stopped. The same command goes on from here.")
        return 128 + stops[0]
    if failed:
        common.say(f"error: {failed} of {len(todo)} runs failed. The same command tries them again.")
    return 1 if failed else 0


def stop_children(children: "list[subprocess.Popen[bytes]]", stops: list[int]) -> None:
    """Let each run save, which it does at the end of its iteration. A second Ctrl-C does not wait."""
    if children:
        common.say("Waiting for the runs to save.")
    for child in children:
        child.terminate()
    for child in children:
        while child.poll() is None:
            if stops.count(signal.SIGINT) > 1:
                child.kill()
            time.sleep(POLL_SECONDS)


class SlurmTask:
    """One job on a node. The script is a child process, as submitit needs this one to outlive SIGTERM."""

    def __call__(self, job: jobs.Job) -> None:
        # Slurm signals every process of the job. The child inherits SIG_IGN, and so lives to save.
        requeue = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        child = job.start()
        with noting(signal.SIGUSR2) as warnings:  # of the time limit, or of preemption
            while child.poll() is None and not warnings:
                time.sleep(POLL_SECONDS)
            # SIGTERM is followed by that warning, or by SIGKILL. To end before then would lose the job.
            while child.returncode in (128 + signal.SIGTERM, -signal.SIGTERM) and not warnings:
                time.sleep(POLL_SECONDS)
            stop_children([child], [])
        if job.finished:
            return
        if warnings:
            signal.signal(signal.SIGUSR2, requeue)
            signal.raise_signal(signal.SIGUSR2)  # submitit calls `checkpoint`, requeues and exits
        raise common.RunFailed(failure(job, child.returncode))

    def checkpoint(self, job: jobs.Job) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)  # the same command resumes the run


def submit(todo: list[jobs.Job], args: Args, name: str) -> None:
    import submitit

    executor = submitit.SlurmExecutor(args.out / "slurm.logs", max_num_timeout=args.requeues)
    importable = f"export PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{shlex.quote(str(jobs.HOME))}"
    executor.update_parameters(
        job_name=name,
        partition=args.partition,
        time=args.time,
        cpus_per_task=args.cpus or max(job.args["threads"] for job in todo),
        gpus_per_node=args.gpus or None,
        array_parallelism=args.jobs or len(todo),
        signal_delay_s=60,  # the time that a run has to save in
        setup=[] if __package__ == "plainrl.benchmarks" else [importable],  # the node unpickles a Job
    )
    try:
        array = executor.map_array(SlurmTask(), todo)[0].job_id.split("_")[0]
    except submitit.core.utils.FailedJobError as error:
        cause = " ".join(str(error).split())
        raise common.BadInput(f"{cause}\nCheck --partition, --time, --cpus and --gpus.") from error
    print(f"Submitted job {array}. Watch it with squeue --job {array}; --dry-run lists what is unfinished.")


def slurm_name(args: Args) -> str:
    """A job name for this folder, once it is clear that jobs can be submitted and that none is queued."""
    common.require(importlib.util.find_spec("submitit"), '--slurm needs submitit: pip install ".[slurm]"')
    common.require(shutil.which("srun"), "Slurm's commands are not on the PATH: use a login node")
    name = "plainrl-" + hashlib.sha256(bytes(args.out.resolve())).hexdigest()[:8]
    queue = subprocess.run(["squeue", "-h", "-o", "%F", "--name", name], capture_output=True, text=True)
    common.require(not queue.returncode, f"Slurm does not answer: {queue.stderr.strip()}")
    ids = " ".join(sorted(set(queue.stdout.split())))
    common.require(not ids, f"Slurm is still at work in {args.out}: wait, or run scancel {ids}")
    return name


def choose(entries: dict[str, suite.Entry], patterns: tuple[str, ...]) -> list[suite.Entry]:
    unmatched = [pattern for pattern in patterns if not fnmatch.filter(entries, pattern)]
    suite.require_known("entry in --only", unmatched, entries)
    chosen = {name for pattern in patterns or ["*"] for name in fnmatch.filter(entries, pattern)}
    return [entry for name, entry in entries.items() if name in chosen]


def sweep(args: Args) -> int:
    for option, least in {"jobs": 1, "cpus": 1, "gpus": 0, "requeues": 0, "time": 3}.items():
        value = getattr(args, option)  # in under 3 minutes, Slurm's warning of the limit may come at once
        common.require(value is None or value >= least, f"--{option} must be at least {least}")
    common.require(
        args.slurm or not (args.partition or args.cpus or args.gpus), "Slurm's options need --slurm"
    )
    name = slurm_name(args) if args.slurm and not args.dry_run else ""
    contents = suite.read(args.suite)
    local = not (args.slurm or args.dry_run)
    planned = jobs.plan(choose(contents.entries, args.only), args.suite, args.out, local)
    on_gpu = any(job.args["device"] != "cpu" for job in planned)
    common.require(on_gpu or not args.gpus, 'no run would use --gpus: add device = "cuda" to the flags')
    if stale := [job for job in planned if job.conflict()]:
        more = f" ({len(stale)} runs differ from the suite)" if len(stale) > 1 else ""
        fix = "Delete what is out of date, or use another --out."
        raise common.BadInput(f"{stale[0].folder} was run with {stale[0].conflict()}{more}.\n{fix}")

    todo = [job for job in planned if not job.finished]
    if not contents.measured:
        common.say(f"{args.suite} is marked as not measured: its settings are untested.")
    common.say(f"{len(planned) - len(todo)} of {len(planned)} runs are finished.")
    if args.dry_run:
        for job in todo:
            print(shlex.join(job.command))
        return 0
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / planned[0].suite_copy).write_bytes(args.suite.read_bytes())
    except OSError as error:
        raise common.BadInput(f"cannot write to {args.out} ({error.strerror}): use another --out") from error
    if todo and args.slurm:
        submit(todo, args, name)
    elif todo:
        return run_here(todo, args.jobs or max(jobs.cores() // max(job.args["threads"] for job in todo), 1))
    return 0


def main() -> None:
    with common.clear_errors():
        sys.exit(sweep(tyro.cli(Args, description=__doc__)))


if __name__ == "__main__":
    main()
