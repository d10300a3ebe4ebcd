"""Turn a suite's entries into jobs, one for each environment and seed, and check them before any starts."""

import dataclasses
import importlib.metadata
import io
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import tyro

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    import common
    from benchmarks import processes, records, scripts, suite, suite_data, words
else:
    from .. import common
    from . import processes, records, scripts, suite, suite_data, words
from plainrun.files import plain, read_config
from plainrun.flags import RESUME_MAY_CHANGE, flag

HOME = scripts.HOME
to_words = words.to_words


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
        return [sys.executable, str(self.script), *to_words(flags)]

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
        return " ".join(to_words(changed)) or " and ".join(f"no {flag(name)}" for name in newer)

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


def commit(script: Path) -> str:
    """The checkout's commit, or else the installed version."""
    git = ["git", "--no-optional-locks", "-C", str(HOME)]
    if (HOME / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            head = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
            edits = subprocess.check_output([*git, "status", "-s", "common.py", f"algos/{script.name}"])
            return f"{head} with edits" if edits else head
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"plainrl {importlib.metadata.version('plainrl')}"
    return "unknown"


def hardware(device: str) -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):  # only Linux names the model
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    gpu = f", {torch.cuda.get_device_name()}" if "cuda" in device and torch.cuda.is_available() else ""
    return f"{cpu}, {cores()} cores{gpu}, {platform.system()}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_at_once(planned: list[Job]) -> int:
    return max(cores() // max(int(job.args["threads"]) for job in planned), 1)


def find_script(name: str, suite_folder: Path) -> Path:
    if not name.endswith(".py"):
        suite.require_known("script", [name], sorted(path.stem for path in HOME.glob("algos/*.py")))
        return HOME / "algos" / f"{name}.py"
    path = (suite_folder / name).resolve()
    common.require(path.is_file(), f"{path} does not exist: a script's path starts at the suite's folder")
    return path


def import_script(path: Path) -> ModuleType:
    """For a look at its Args. To run any of it, stay inside `scripts.load`."""
    with scripts.load(path, needs=("Args", "train")) as script:
        return script


@contextmanager
def replacing(owner: object, name: str, function: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, original)


def parse_flags(script: ModuleType, flags: dict[str, Any]) -> Any:
    """The script's Args, parsed from the words that its command will get."""
    suite.require_known("flag", flags, [field.name for field in dataclasses.fields(script.Args)])
    try:  # tyro would swallow the messages of __post_init__, and its own speak of a command line
        with replacing(script.Args, "__post_init__", lambda _: None), redirect_stderr(io.StringIO()):
            args = tyro.cli(script.Args, args=to_words(flags), console_outputs=False)
    except SystemExit:
        for name, value in flags.items() if len(flags) > 1 else ():  # find the one at fault
            parse_flags(script, {name: value})
        given = ", ".join(f"{name} = {json.dumps(value, default=str)}" for name, value in flags.items())
        raise common.BadInput(f"{given} is not a valid value: see the script's --help") from None
    return script.Args(**{name: getattr(args, name) for name in flags})  # a preset fills in the others


def rehearse(script: ModuleType, args: Any) -> None:
    """Run `train` up to its first iteration. By then it has refused all bad input, and written nothing."""

    class Ready(Exception):
        pass

    def stop(run: common.Run, *_: object, **__: object) -> None:
        run.cleanup.close()
        raise Ready

    with replacing(script.common.Run, "iterations", stop), suppress(Ready):
        script.train(args)


def rehearse_for_elsewhere(script: ModuleType, args: Any) -> None:
    """A login node has no GPU, and less memory than the nodes, so it cannot judge either."""
    require_memory = script.common.require_memory

    def as_far_as_fits(*needs: Any, **details: Any) -> None:
        try:
            require_memory(*needs, **details)
        except script.common.BadInput as error:
            raise MemoryError(str(error)) from error

    try:
        with replacing(script.common, "require_memory", as_far_as_fits):
            rehearse(script, dataclasses.replace(args, device="cpu"))
    except MemoryError as error:
        common.say(f"{args.env} needs a larger machine than this one, which says: {error}")


def plan_dataset(
    entry: suite.Entry, env: str, suite_path: Path, out: Path, local: bool
) -> tuple[suite_data.Dataset | None, list[Job]]:
    """The entry's dataset for this environment, and the runs that it is recorded from."""
    sources, parts = [], []
    for source in entry.dataset:
        one_run = dataclasses.replace(source.entry, envs=[env], seeds=[source.seed])
        with suite.naming(f"its dataset's [{one_run.name}]"):
            [job] = entry_jobs(one_run, suite_path, out, local)
            suite_data.require_kept(source, job.args)
        sources.append(job)
        parts.append(suite_data.Part(source, job.script, job.flags, job.folder))
    return suite_data.Dataset(parts, out) if parts else None, sources


def entry_jobs(entry: suite.Entry, suite_path: Path, out: Path, local: bool) -> list[Job]:
    path, copy = find_script(entry.script, suite_path.parent), f"{suite_path.stem}.copy.toml"
    jobs = []
    for env in entry.envs:
        dataset, sources = plan_dataset(entry, env, suite_path, out, local)
        typed = entry.flags | ({"data": str(dataset.path)} if dataset else {})
        with scripts.load(path, needs=("Args", "train")) as script:
            args, source_hash = parse_flags(script, {"env": env} | typed), script.common.source_hash(path)
            valid = re.fullmatch(r"[a-z]+(:\d+)?", args.device)
            common.require(valid, "device must look like cpu or cuda:0")
            if not dataset or dataset.ready:
                (rehearse if local else rehearse_for_elsewhere)(script, args)
        saved = plain(dataclasses.asdict(args))
        for seed in entry.seeds:
            flags, values = {"env": env, "seed": seed} | typed, saved | {"seed": seed}
            folder = out / entry.name / suite.file_name(env) / f"seed{seed}"
            jobs.append(Job(entry.name, path, source_hash, flags, values, folder, copy, dataset, sources))
    return jobs


def plan(entries: list[suite.Entry], suite_path: Path, out: Path, local: bool) -> list[Job]:
    """Every job of these entries. `local` says that they will run on this machine."""
    by_command: dict[tuple[Path, str], Job] = {}
    by_folder: dict[str, Job] = {}
    for entry in entries:
        with suite.naming(f"{suite_path}: [{entry.name}]"):
            for job in entry_jobs(entry, suite_path, out, local):
                other = by_command.setdefault((job.script, json.dumps(job.args, sort_keys=True)), job)
                common.require(other is job, f"it repeats the run {other}: remove one of them")
                other = by_folder.setdefault(str(job.folder).lower(), job)  # macOS ignores case
                common.require(other is job, f"it would share a folder with {other}: rename one of them")
    return list(by_folder.values())
