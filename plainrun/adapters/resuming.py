"""Picking a run up from its folder: its flags, its logs and its state."""

import copy
import csv
import io
import itertools
import math
import textwrap
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from plainrun.errors import BadInput, require, say
from plainrun.evaluation import set_random_state
from plainrun.files import read_checkpoint, read_config, read_json, write_atomically
from plainrun.flags import RESUME_MAY_CHANGE, RunArgs, complete_flags, flag, stored_flags
from plainrun.folder import RunFolder
from plainrun.logs import COLUMNS
from plainrun.run import Run
from plainrun.spaces import Spaces
from plainrun.trial import declared_spaces

Row = dict[str, Any]


def differences(old: dict[str, Any], args: RunArgs, ignored: set[str]) -> str:
    """Those of a stored run's flags that `args` has other values for."""
    new = stored_flags(args)
    changed = [name for name, value in old.items() if name not in ignored and new.get(name, value) != value]
    return ", ".join(f"{flag(name)} {textwrap.shorten(str(old[name]), 200)}" for name in sorted(changed))


def require_same_run(folder: RunFolder, has_dataset: bool) -> dict[str, Any]:
    """Gives the stored config."""
    config, args = read_config(folder.path), folder.args
    algo = config["algo"]
    require(algo == folder.script.stem, f"{folder.path} is a run of {algo}.py, not of this script")
    free = {"data"} if has_dataset else set()  # its checksum tells whether it is the same
    fix = "repeat its command, extend it with --resume, or use a new --run-dir"
    if args.resume is not None:
        free |= RESUME_MAY_CHANGE | {"total_steps"}
        fix = "--resume keeps the flags that affect learning; to change them, start a new run with --init"
    changed = differences(complete_flags(type(args), config["args"]), args, ignored=free)
    require(not changed, f"{folder.path} was run with {changed}:\n{fix}")
    return config


def read_last(folder: RunFolder, verify: bool = True) -> dict[str, Any]:
    saved, args = read_checkpoint(folder.path, verify), folder.args
    same_run = (saved["args"]["env"], saved["args"].get("seed")) == (args.env_name, args.seed)
    require("state" in saved and same_run, f"{folder.path}/last.pt is not this run's training state")
    return saved


def earlier_spaces(run: Run) -> Spaces:
    """A resumed run goes on seeing its environment as it has so far."""
    require_same_run(run.folder, has_dataset=True)
    earlier = Spaces(**read_last(run.folder, verify=False)["spaces"])
    if {*run.copies.privileged} <= earlier.columns.keys() - {*earlier.critic_only}:
        run.copies.privileged = ()  # its policy has been reading them
    now = declared_spaces(run.copies, run.args, run.abilities, earlier.masked)
    same = all(now.description[key] == earlier.description[key] for key in ("observations", "actions"))
    require(same and now.team == earlier.team, f"the spaces of {run.args.env_name} have changed")
    return earlier


class Table:
    """A CSV file as far as a checkpoint's step, with any columns that a user has added.

    It is read a row at a time, since a long run's would fill the memory, unless someone has reordered it.
    """

    def __init__(self, folder: RunFolder, name: str, step: float) -> None:
        self.name, self.path, self.shown, self.step = name, folder.file(f"{name}.csv"), folder.path, step
        self.header, self.in_order = list(COLUMNS[name]), True
        self.last_rows = deque(self.rows(), maxlen=20)
        if not self.in_order:
            self.last_rows = deque(self.rows(), maxlen=20)

    def rows(self) -> Iterable[Row]:
        return self.read() if self.in_order else sorted(self.read(), key=lambda row: float(row["step"]))

    def read(self) -> Iterator[Row]:
        if not self.path.exists():
            return
        columns, latest = COLUMNS[self.name], -math.inf
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                for row in filter(lambda row: any(row.values()), csv.DictReader(file)):
                    if not row.get("seconds", True) and not file.read(1):  # cut off by a kill
                        return
                    step, *others = (float(row[name]) for name in columns)
                    if None in row or math.isnan(step) or any(map(math.isnan, others)):
                        raise ValueError
                    self.header, self.in_order, latest = list(row), self.in_order and step >= latest, step
                    if step <= self.step:
                        yield row
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            fix = f"save it as UTF-8 with commas and the number columns {', '.join(columns)}, or move it away"
            raise BadInput(f"cannot read {self.shown / self.path.name}:\n{fix}.") from error

    def write(self, file: IO[bytes]) -> None:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows(itertools.chain([self.header], (row.values() for row in self.rows())))
        text.detach()


def read_result(folder: RunFolder, flags: dict[str, Any]) -> dict[str, Any] | None:
    """None if the run has not finished, or if the file is damaged and must be made again."""
    from plainrun.adapters.old_formats import upgrade_result

    with suppress(OSError, ValueError, KeyError, TypeError):
        result: dict[str, Any] = read_json(folder.file("result.json").read_bytes())
        kinds = {type(result["eval_return_mean"]), type(result["eval_return_std"])}
        if kinds <= {int, float} or kinds == {type(None)}:
            return upgrade_result(result, flags)
    return None


def take_config(folder: RunFolder, old: dict[str, Any]) -> None:
    new, folder.config = folder.config, old | {"args": folder.config["args"]}
    for key in ("source_hash", "environment_hash"):
        if new[key] != old.get(key, new[key]):
            folder.config[f"resumed_{key}"] = new[key]
            what = "code" if key == "source_hash" else "environment's code"
            say(f"The {what} has changed since this run began; the original is in {folder.path}/source.")


def resume(run: Run) -> bool:
    """Bring the run to its last.pt. False if it had finished, in which case no file is touched."""
    folder, logs, evaluator = run.folder, run.logs, run.evaluator
    old = require_same_run(folder, has_dataset=any(hasattr(item, "checksum") for item in run.state.values()))
    has_checkpoint = folder.file("last.pt").exists() or folder.file("best.pt").exists()
    if not (has_checkpoint or Table(folder, "episodes", math.inf).last_rows):
        return True  # killed before its first save
    saved = read_last(folder)
    lowest = min(saved["step"], old["args"]["total_steps"])
    require(run.args.total_steps >= lowest, f"--total-steps must be at least {lowest}, where the run is")
    ranks = len(saved.get("ranks", [0]))
    require(ranks == run.ranks, f"{folder.path} was trained in {ranks} processes: resume it in as many")
    take_config(folder, old)

    episodes, evaluations = tables = [Table(folder, name, saved["step"]) for name in COLUMNS]
    logs.points, logs.lines = [], {name: [] for name in COLUMNS}  # of any steps before the script's loop
    logs.recent_returns = deque((float(row["return"]) for row in episodes.last_rows), maxlen=20)
    latest = evaluations.last_rows[-1] if evaluations.last_rows else {"step": -1, "return_mean": -math.inf}
    evaluator.latest_return = float(latest["return_mean"])
    run.step, run.train_seconds, run.stop_early = saved["step"], saved["train_seconds"], saved["stop_early"]
    if run.finished and (result := read_result(folder, old["args"])):
        say("This run had finished already, so nothing was trained.")
        logs.conclude(run.step, run.train_seconds, result)
        return False

    load(run, saved)
    # A checkpoint is written before its step's evaluation, which may or may not have followed.
    evaluator.due = bool(saved.get("evaluation_due") or run.finished) and float(latest["step"]) != run.step
    if (best := folder.file("best.pt")).exists():
        try:
            evaluator.best_return = read_checkpoint(best).get("eval_return", -math.inf)
        except BadInput:
            say(f"warning: {best} is damaged, and the next evaluation will replace it.")
    for table in tables:
        write_atomically(table.path, table.write)
        logs.headers[table.name] = table.header
    say(f"Resuming {folder.path} at step {run.step:,}.")
    return True


def load(run: Run, saved: dict[str, Any]) -> None:
    run.resumed_at, run.failed_again, run.saved = run.step, saved.get("failed_again", False), True
    for name, item in run.state.items():
        try:
            if restore(item, saved["state"][name]) is not item:
                raise ValueError("its shape has changed")
        except (KeyError, ValueError, RuntimeError) as error:
            if hasattr(item, "bookmark") and name in saved["state"]:  # the environment's own exception
                raise
            source = run.folder.path / "source"
            raise BadInput(f"{name!r} does not fit: use the script in {source}") from error
    set_random_state(saved["random"], run.accelerators)


def restore(target: Any, saved: Any) -> Any:
    """Undo `pack` in place. Only buffers read straight from the file, which is mapped and not loaded."""
    if hasattr(target, "load_state_dict"):
        target.load_state_dict(saved if hasattr(target, "copies_what_it_loads") else copy.deepcopy(saved))
        if isinstance(target, torch.optim.Optimizer):
            lay_out_like_weights(target)
    elif isinstance(target, Tensor) and target.shape == saved.shape:
        target.detach().copy_(saved)
    elif isinstance(target, np.ndarray) and target.shape == saved.shape:
        target[...] = saved.numpy()
    elif isinstance(target, dict):
        items = {key: restore(target.get(key), item) for key, item in saved.items()}
        target.clear()
        dict.update(target, items)
    elif isinstance(target, list | tuple):
        parts = list(map(restore, itertools.chain(target, itertools.repeat(None)), saved))
        if isinstance(target, tuple):
            return tuple(parts)
        target[:] = parts
    else:
        return saved.numpy().copy() if isinstance(target, np.ndarray) else copy.deepcopy(saved)
    return target


def lay_out_like_weights(optimizer: torch.optim.Optimizer) -> None:
    """Fused Adam pairs numbers by their place in memory, which for saved moments may have been another."""
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            if weight.ndim == 4 and getattr(value, "shape", None) == weight.shape:
                state[key] = torch.empty_like(weight).copy_(value)
