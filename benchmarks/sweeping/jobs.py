"""One run of a sweep: its command, its folder, and whether a stored run is the same one."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from plainrun.files import read_config
from plainrun.flags import RESUME_MAY_CHANGE, flag

from ..formats import records, words
from . import processes, suite_data
from .machine import commit, cores, hardware


@dataclasses.dataclass
class Job:
    """One run. Its log and its starts lie beside its folder, which must be empty when the script starts."""

    entry: str
    script: Path
    source_hash: str
    flags: dict[str, Any]  # those that are typed
    args: dict[str, Any]  # all of them, as config.json will hold them
    folder: Path
    suite_copy: str  # the name of the file in which the report finds targets and published scores
    dataset: suite_data.Dataset | None = None  # which must be recorded before it starts
    sources: list["Job"] = dataclasses.field(default_factory=list)  # the runs that play its episodes

    def __str__(self) -> str:
        return f"[{self.entry}] {self.args['env']} seed {self.args['seed']}"

    @property
    def command(self) -> list[str]:
        """Starts the run, and also resumes it. Only --resume can change the flags of one that has begun."""
        changed = {name: self.args[name] for name in self.harmless_changes()}
        flags = self.flags | changed | {"resume" if changed else "run_dir": self.folder}
        return [sys.executable, str(self.script), *words.to_words(flags)]

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        return (self.folder / "result.json").exists()

    def config(self) -> dict[str, Any] | None:
        """That of the run in the folder, if there is one."""
        return read_config(self.folder) if (self.folder / "config.json").exists() else None

    def may_change(self) -> set[str]:
        """The flags that do not affect learning. A dataset's name says what it holds, wherever it lies."""
        return {*RESUME_MAY_CHANGE, "data"} if self.dataset else {*RESUME_MAY_CHANGE}

    def harmless_changes(self, config: dict[str, Any] | None = None) -> list[str]:
        """Those of them that a stored run has other values for, by default the one in the folder."""
        config = config or self.config()
        stored = config["args"] if config else {}
        names = self.may_change() & stored.keys() & self.args.keys()
        return sorted(name for name in names if stored[name] != self.args[name])

    def difference(self, config: dict[str, Any], args: dict[str, Any]) -> str:
        """How a stored run's script or learning differs from that of `args`; empty if it does not."""
        if config["algo"] != self.script.stem:
            return f"{config['algo']}.py"
        stored = config["args"]
        changed = {name: stored[name] for name in stored if args.get(name) != stored[name]}
        changed = {name: value for name, value in changed.items() if name not in self.may_change()}
        if self.dataset and Path(str(stored.get("data"))).name != self.dataset.path.name:
            return "another dataset"
        newer = sorted(self.flags.keys() - stored.keys() - self.may_change())  # flags added since it ran
        return " ".join(words.to_words(changed)) or " and ".join(f"no {flag(name)}" for name in newer)

    def same_code(self, config: dict[str, Any]) -> bool:
        first = config["source_hash"]
        return bool(first == config.get("resumed_source_hash", first) == self.source_hash)

    def conflict(self) -> str:
        """Why the run in the folder is not this one; empty if it is, or if there is none."""
        if not (config := self.config()):
            return ""
        if not self.same_code(config):
            return f"another version of {self.script.name} or common.py"
        return self.difference(config, self.args)

    def start(self) -> processes.Child:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        record = {"suite": self.suite_copy, "entry": self.entry, "commit": commit(self.script)}
        record["hardware"] = hardware(self.args["device"])
        with self.folder.with_suffix(".jsonl").open("a") as file:  # a line a start: machines may differ
            print(json.dumps(record), file=file)
        return processes.start(self.command, self.log)

    def record_path(self, results: Path) -> Path:
        return records.path_of(results, self.entry, self.args["env"], self.args["seed"])

    def record(self, results: Path) -> None:
        """A run that was repeated only for a dataset leaves its first record alone."""
        if not self.record_path(results).exists():
            records.write(results, self.folder)


def failure(job: Job, status: int) -> str:
    last_lines = job.log.read_text(errors="replace").strip().splitlines()[-2:]
    return "\n  ".join([f"{job} failed with status {status}; see {job.log}", *last_lines])


def default_at_once(planned: list[Job]) -> int:
    return max(cores() // max(int(job.args["threads"]) for job in planned), 1)
