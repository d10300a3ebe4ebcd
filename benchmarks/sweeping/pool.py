"""Run jobs on this machine, several at a time."""

import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from plainrun.errors import say

from . import jobs, processes


@dataclass
class Pool:
    at_once: int
    stops: list[int]  # the signals that have asked this process to stop
    running: dict[processes.Child, jobs.Job] = field(default_factory=dict)

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.at_once and not self.stops

    def start(self, job: jobs.Job) -> None:
        self.running[job.start()] = job

    def wait(self) -> list[jobs.Job]:
        """Pause for a moment, and return the jobs that have ended. Those that failed are reported."""
        time.sleep(processes.POLL_SECONDS)
        children = [child for child in self.running if child.poll() is not None]
        ended = []
        for child in [] if self.stops else children:  # Ctrl-C also reaches the runs, which is no failure
            processes.release(child)
            ended.append(job := self.running.pop(child))
            if not job.finished:
                say(jobs.failure(job, child.returncode))
        return ended

    def stopped(self) -> int:
        """Say that a signal ended the work, and return the exit status for it."""
        say("Stopped. The same command goes on from here.")
        return 128 + self.stops[0]


@contextmanager
def open_pool(at_once: int) -> Iterator[Pool]:
    """However the block ends, the runs that are still going save and stop."""
    with processes.noting(signal.SIGINT, signal.SIGTERM) as stops:
        pool = Pool(at_once, stops)
        try:
            yield pool
        finally:
            processes.stop_children(list(pool.running), stops)


def waits_for_source(job: jobs.Job, pool: Pool) -> bool:
    busy = {other.folder for other in pool.running.values()}
    return any(source.folder in busy for source in job.sources)


def provide_data(job: jobs.Job) -> bool:
    """Record the job's dataset if it lacks one, and tell whether it can start."""
    try:
        if job.dataset:
            job.dataset.make()
    except Exception as error:  # an environment may raise anything, which must not stop the other runs
        say(f"{job} failed, as its dataset could not be recorded: {error}")
        return False
    return True


def run_here(todo: list[jobs.Job], at_once: int, results: Path | None = None) -> int:
    """Run the jobs as child processes, and return the sweep's exit status."""
    waiting, failed = deque(sorted(todo, key=lambda job: job.dataset is not None)), 0
    with open_pool(at_once) as pool, tqdm(total=len(todo), unit="run", disable=None) as bar:
        while (waiting or pool.running) and not pool.stops:
            while waiting and pool.has_room and not waits_for_source(waiting[0], pool):
                if provide_data(job := waiting.popleft()):
                    pool.start(job)
                else:
                    failed += 1
                    bar.update()
            for job in pool.wait():
                if job.finished:
                    say(f"{job} finished")
                if job.finished and results:
                    job.record(results)
                failed += not job.finished
                bar.update()
            bar.set_postfix(running=len(pool.running), failed=failed)
    if pool.stops:
        return pool.stopped()
    if failed:
        say(f"error: {failed} of {len(todo)} runs failed. The same command tries them again.")
    return 1 if failed else 0
