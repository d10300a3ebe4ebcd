"""Send runs' flags and curves to Weights & Biases. Running it again sends only the points that are new.

Each DIR is a run folder, or a folder that holds some. W&B's own variables apply, such as WANDB_MODE=offline.

    python benchmarks/track.py runs --project NAME
    python benchmarks/track.py runs --project NAME --follow
"""

import importlib
import json
import os
import re
import secrets
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import sleep
from typing import Any

import filelock
import tyro
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

if not __package__:  # run as a file, so start again inside the package
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    sys.exit(importlib.import_module("benchmarks.track").main())

from plainrun.errors import BadInput, RunFailed, clear_errors, require
from plainrun.files import read_config, write_json

from .formats import run_files
from .playing.outputs import require_extra
from .reporting import grouping

Rows = dict[int, dict[str, float]]  # each step's points, by their tags

POLL_SECONDS = 10
NAME = r"[\w .-]{1,64}"  # of a project or an entity, which becomes part of a file's name
# All of these would describe this process, and not the one that trained.
NOT_RECORDED: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


@dataclass(kw_only=True)
class Args:
    dirs: tyro.conf.Positional[tuple[Path, ...]]  # run folders, or folders that hold them
    project: str  # the W&B project
    entity: str | None = None  # the W&B user or team; by default that of your login
    follow: bool = False  # keep sending new points and new runs, until Ctrl-C


def find_runs(dirs: tuple[Path, ...]) -> list[Path]:
    return sorted({place for root in dirs for place in grouping.walk(root) if place.is_dir()})


class Tracker:
    """One run's link to W&B. A note in the run's `wandb` folder has its id and the next step to send."""

    def __init__(self, folder: Path, args: Args) -> None:
        self.folder, self.args = folder, args
        self.path = folder / "wandb" / f"{args.entity or ''}@{args.project}.json"
        self.lock = filelock.FileLock(self.path.with_suffix(".lock"), timeout=0)
        try:
            self.path.parent.mkdir(exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout:
            raise BadInput(f"another track.py is sending {folder}: stop that one first") from None
        except OSError as error:
            raise BadInput(f"cannot write in {folder} ({error.strerror}): track a copy") from error
        if not self.path.exists():
            write_json(self.path, {"id": secrets.token_hex(8), "next_step": 0})
        self.id, self.next_step = read_note(self.path)
        self.events = EventAccumulator(str(folder), size_guidance={SCALARS: 0})  # 0 keeps every point
        self.session: Any = None  # W&B's run, opened for the first new point
        self.finished = False

    def update(self) -> int:
        """Send whatever is new, and give the number of points."""
        # The result is read first, so that if there is one, the events read next are all that there are.
        result = run_files.read_result(self.folder / "result.json")
        self.finished = bool(result)
        if result and result["steps"] < self.next_step:
            return 0
        rows = self.new_rows()
        if rows:
            self.send(rows)
        if result and self.session:
            self.session.summary.update({f"result/{key}": value for key, value in result.items()})
        return sum(map(len, rows.values()))

    def new_rows(self) -> Rows:
        rows: Rows = defaultdict(dict)
        for tag in self.events.Reload().Tags()[SCALARS]:
            for point in self.events.Scalars(tag):
                if point.step >= self.next_step:
                    rows[point.step][tag] = point.value
        if rows and not self.finished:
            del rows[max(rows)]  # W&B takes a step only once, and this one's evaluation may be yet to come
        return rows

    def send(self, rows: Rows) -> None:
        config = read_config(self.folder)
        self.session = self.session or self.open(group=f"{config['algo']} {config['args']['env']}")
        flags = {"algo": config["algo"], "source_hash": config["source_hash"]} | config["args"]
        self.session.config.update(flags, allow_val_change=True)  # --resume may have changed some
        try:
            for step in sorted(rows):
                self.session.log(rows[step], step=step, commit=True)
                self.next_step = step + 1
        finally:
            write_json(self.path, {"id": self.id, "next_step": self.next_step})

    def open(self, group: str) -> Any:
        import wandb

        try:
            return wandb.init(
                project=self.args.project,
                entity=self.args.entity,
                id=self.id,
                name=self.folder.name,
                group=group,
                dir=self.folder,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(quiet=True, **NOT_RECORDED),
            )
        except wandb.Error as error:
            raise RunFailed(f"W&B did not take {self.folder}: {error}") from error

    def close(self) -> None:
        if self.session:
            self.session.finish()
        self.lock.release()


def read_note(path: Path) -> tuple[str, int]:
    with suppress(ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"id": str(run_id), "next_step": int(next_step)}:
                return run_id, next_step
    raise BadInput(f"{path} is damaged: delete it to send the run afresh, under a new id")


def check(args: Args) -> None:
    require(args.dirs, "give at least one run folder, or a folder that holds some")
    names = {"--project": args.project} | ({} if args.entity is None else {"--entity": args.entity})
    for flag, name in names.items():
        require(re.fullmatch(NAME, name), f"{flag} takes up to 64 letters, digits, spaces and . _ -")
    require_extra("tracking", "wandb", "track")
    for root in args.dirs:
        require(root.is_dir(), f"{root} is not a folder: give run folders, or one that holds them")
        found = find_runs((root,))
        require(found or args.follow, f"there is no run in {root}: add --follow to wait for one")
        for folder in found:
            read_config(folder)


def send_new(args: Args, live: dict[Path, Tracker]) -> int:
    """One pass over the runs. With --follow, `live` keeps those that are unfinished open for the next."""
    for folder in [folder for folder, tracker in live.items() if not tracker.path.exists()]:
        live.pop(folder).close()  # it was moved or deleted, and whatever takes its path is another run
    points = 0
    for folder in find_runs(args.dirs):
        if folder not in live:
            live[folder] = Tracker(folder, args)
        points += live[folder].update()
        if live[folder].finished or not args.follow:
            live.pop(folder).close()
    return points


def track(args: Args) -> int:
    """Send the new points, and give their number."""
    check(args)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    live: dict[Path, Tracker] = {}
    points = 0
    try:
        points += send_new(args, live)
        while args.follow:
            sleep(POLL_SECONDS)
            points += send_new(args, live)
    finally:
        for tracker in live.values():
            tracker.close()
    print(f"Logged {points:,} new points to the project {args.project}")
    return points


def main() -> None:
    with clear_errors():
        track(tyro.cli(Args, description=__doc__))


if __name__ == "__main__":
    main()
