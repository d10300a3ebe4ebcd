"""Run speed.py's jobs, each in a pinned process, and keep what they measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plainrun import BadInput, RunFailed, require, say, write_json

from ..sweeping import machine
from .parts import script_path
from .tables import Job, column


def measure(job: Job, core: int) -> Job:
    """Run one job in a process of its own, which is pinned before any library can count the cores."""
    worker = [
        sys.executable,
        "-P",
        str(Path(__file__).resolve().with_name("worker.py")),
        json.dumps(job),
    ]
    others = sorted(os.sched_getaffinity(0) - {core}, reverse=True)
    cores = {core, *others[: job.get("cores", 1) - 1]}
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        process = subprocess.run(
            worker,
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": job["device"]},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - start
        if process.returncode:
            name = f"{job['library']} on {job['case']}"
            raise RunFailed(f"{name} ended with status {process.returncode}:\n{process.stderr}")
        result: Job = json.loads(Path(folder, "result.json").read_bytes())
    if "solved_at" in result:
        solved, evaluations = result.pop("solved_at") - start, result["evaluations"]
        rest = solved - sum(column(evaluations, "seconds"))
        result["solution"] = {"step": evaluations[-1]["step"], "seconds": solved, "without_evaluations": rest}
        result["solution"]["training"] = rest - (result.pop("began_at") - start) - result.get("saving", 0)
    return job | result | {"seconds": seconds}


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The content of a file from --out. Whatever the block finds amiss in it is bad input."""
    try:
        yield json.loads(path.read_bytes())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise BadInput(f"{path} is damaged, or was not written by speed.py: give another file") from None


def latest(saved: dict[str, Any], part: str) -> list[Job]:
    """The runs in a file from --out that made each case's last rows."""
    return [saved["runs"][position] for positions in saved["tables"][part].values() for position in positions]


class Record:
    """Every run so far, kept in a file if there is one.

    Runs of half rounds and of older code stay too, so `tables` says which make up each case's latest rows.
    """

    def __init__(self, path: Path | None, setup: dict[str, Any]) -> None:
        self.path, self.setup = path, setup
        self.runs: list[Job] = []
        self.tables: dict[str, dict[str, list[int]]] = {}  # positions in `runs`, by part and case
        self.commit = machine.commit(script_path("*"))
        if path and path.exists():
            with reading(path) as saved:
                same, self.runs = saved["setup"] == setup, list(saved["runs"])
                self.tables = dict(saved.get("tables", {}))
            require(same, f"{path} was measured with other hardware or versions: use another --out")
        require(not path or path.parent.is_dir(), f"the folder of --out {path} does not exist")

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
            say(f"{name}: {run['seconds']:.1f} s{speed}")
        return self.runs[-len(round_) :]
