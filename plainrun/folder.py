"""The run folder."""

import csv
import importlib
import importlib.metadata
import importlib.util
import io
import math
import os
import re
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from plainrun.errors import BadInput, RunFailed, require, say
from plainrun.files import read_checkpoint, read_config, write_atomically, write_json
from plainrun.flags import RESUME_MAY_CHANGE, RunArgs, complete_flags, differences, stored_flags
from plainrun.old_formats import FORMAT, upgrade_result
from plainrun.source import environment_files, source_files, source_hash
from plainrun.stored_values import read_json

if sys.platform != "win32":
    import fcntl

COLUMNS = {
    "episodes": ("step", "return", "length", "seconds"),
    "eval": ("step", "return_mean", "return_std", "seconds"),
}


class RunFolder:
    """A run's lock, config and checkpoints. Nothing is written before `claim`."""

    def __init__(self, args: RunArgs, script: Path) -> None:
        chosen = {Path(folder).resolve() for folder in (args.resume, args.run_dir) if folder is not None}
        require(len(chosen) < 2, "--resume continues a run in its own folder: leave out --run-dir")
        env, when = re.sub(r"\W|_", "-", args.env_name), time.strftime("%Y%m%d-%H%M%S")
        new = f"runs/{script.stem}_{env}_seed{args.seed}_{when}_{os.urandom(2).hex()}"
        self.args, self.script, self.path = args, script, Path(args.resume or args.run_dir or new)
        self.absolute = self.path.absolute()  # an environment may change the working directory
        self.resuming = os.path.exists(self.path / "last.pt")
        self.config: dict[str, Any] = {}
        self.old_args: dict[str, Any] = {}
        self.lock_status: os.stat_result | None = None
        self.affordable_at = 0.0  # when enough time will have passed to pay for the latest save

    def claim(self, cleanup: ExitStack) -> None:
        path = self.path
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = set(os.listdir(path)) - {
                ".lock",
                *(file.name for file in path.glob("config.json*.partial")),
            }
            require(not names or "config.json" in names, f"{path} holds other files: use a new --run-dir")
            if names:
                read_config(path)
            lock_file = cleanup.enter_context((path / ".lock").open("a"))  # while open, its inode is ours
            self.lock_status = os.fstat(lock_file.fileno())
            try:
                if sys.platform != "win32":  # filelock's fallback would refuse every requeued job
                    fcntl.flock(lock_file, fcntl.LOCK_UN)
            except OSError:
                say(f"warning: {path} cannot be locked on this file system: start no second run in it.")
            else:
                cleanup.enter_context(filelock.FileLock(self.absolute / ".lock", timeout=0))
        except filelock.Timeout:
            raise BadInput(f"{path} is in use by another process: stop it, or use a new folder") from None
        except OSError as error:
            raise BadInput(f"cannot use {path} ({error.strerror}): choose another --run-dir") from error

    def file(self, name: str) -> Path:
        """Where to write. If the folder has gone, its path may now be another run's."""
        with suppress(OSError):
            if self.lock_status and os.path.samestat(self.lock_status, os.stat(self.absolute / ".lock")):
                return self.absolute / name
        raise RunFailed(f"{self.path} was moved or deleted during the run: --resume it from where it is now")

    def load(self, has_dataset: bool) -> dict[str, Any] | None:
        """Settle the config. If the folder holds this run already, give its last.pt."""
        flags = stored_flags(self.args)
        packages = ("torch", "numpy", "gymnasium", "tyro", "tensorboard")
        versions = {"python": sys.version.split()[0]} | {p: importlib.metadata.version(p) for p in packages}
        self.config = new = {"format": FORMAT, "algo": self.script.stem, "args": flags}
        new |= {"versions": versions, "source_hash": source_hash(self.script)}
        if not self.file("config.json").exists():
            return None
        old = read_config(self.path)
        self.require_same_run(old, has_dataset)
        if not (self.file("last.pt").exists() or self.file("best.pt").exists() or self.read_rows("episodes")):
            return None  # killed before its first save

        saved = self.read_last()
        lowest = min(saved["step"], old["args"]["total_steps"])
        require(self.args.total_steps >= lowest, f"--total-steps must be at least {lowest}, where the run is")
        self.config, self.old_args = old | {"args": flags}, old["args"]
        if new["source_hash"] != old["source_hash"]:
            say(f"The code has changed since this run began; the original is in {self.path}/source.")
            self.config["resumed_source_hash"] = new["source_hash"]
        return saved

    def earlier_spaces(self) -> dict[str, Any] | None:
        """The description of the spaces that this run has trained on, if it is resuming."""
        if not (self.resuming and (self.path / "config.json").exists()):
            return None
        self.require_same_run(read_config(self.path), has_dataset=True)
        return dict(self.read_last(verify=False)["spaces"])

    def read_last(self, verify: bool = True) -> dict[str, Any]:
        saved, args = read_checkpoint(self.path, verify), self.args
        same_run = (saved["args"]["env"], saved["args"].get("seed")) == (args.env_name, args.seed)
        require("state" in saved and same_run, f"{self.path}/last.pt is not this run's training state")
        return saved

    def require_same_run(self, config: dict[str, Any], has_dataset: bool) -> None:
        algo, old = config["algo"], complete_flags(type(self.args), config["args"])
        require(algo == self.script.stem, f"{self.path} is a run of {algo}.py, not of this script")
        free = {"data"} if has_dataset else set()  # its checksum tells whether it is the same
        fix = "repeat its command, extend it with --resume, or use a new --run-dir"
        if self.args.resume is not None:
            free |= RESUME_MAY_CHANGE | {"total_steps"}
            fix = "--resume keeps the flags that affect learning; to change them, start a new run with --init"
        changed = differences(old, self.args, ignored=free)
        require(not changed, f"{self.path} was run with {changed}:\n{fix}")

    def read_rows(self, table: str) -> list[dict[str, Any]]:
        """A CSV file's rows, with any columns that a user has added, in the order of their steps."""
        path, columns = self.file(f"{table}.csv"), COLUMNS[table]
        try:
            text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
            rows = [row for row in csv.DictReader(io.StringIO(text)) if any(row.values())]
            if rows and not text.endswith("\n") and not rows[-1].get("seconds", True):  # cut off by a kill
                rows.pop()
            for row in rows:
                if None in row or any(math.isnan(float(row[name])) for name in columns):
                    raise ValueError
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            fix = f"save it as UTF-8 with commas and the number columns {', '.join(columns)}, or move it away"
            raise BadInput(f"cannot read {self.path / path.name}:\n{fix}.") from error
        return sorted(rows, key=lambda row: float(row["step"]))

    def read_result(self) -> dict[str, Any] | None:
        """None if the run has not finished, or if the file is damaged and must be made again."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            result: dict[str, Any] = read_json(self.file("result.json").read_bytes())
            kinds = {type(result["eval_return_mean"]), type(result["eval_return_std"])}
            if kinds <= {int, float} or kinds == {type(None)}:
                return upgrade_result(result, self.old_args)
        return None

    def begin(self, fresh: bool) -> None:
        write_json(self.file("config.json"), self.config)
        self.file("result.json").unlink(missing_ok=True)
        for half_written in self.absolute.glob("*.partial"):  # by a run that was killed
            half_written.unlink()
        sources = environment_files(self.args.env_name) | source_files(self.script) if fresh else {}
        for name, path in sources.items():
            target = self.file("source") / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes())

    def save(self, name: str, content: dict[str, Any]) -> None:
        start = time.perf_counter()
        checkpoint = {key: self.config[key] for key in ("format", "algo", "args", "source_hash")} | content
        write_atomically(self.file(name), lambda file: torch.save(checkpoint, file))
        if name == "last.pt":
            self.affordable_at = start + 50 * (time.perf_counter() - start)  # the next may be twice as large

    def can_afford_a_save(self) -> bool:
        """With the default --checkpoint-every, saving takes under a twentieth of the time."""
        chosen = self.args.checkpoint_every != type(self.args).checkpoint_every
        return chosen or time.perf_counter() >= self.affordable_at
