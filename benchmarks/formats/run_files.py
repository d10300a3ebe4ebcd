"""Read what a run folder holds: its flags, its result and its logs."""

import csv
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plainrun.arrays import Array
from plainrun.errors import BadInput
from plainrun.files import read_config
from plainrun.flags import RESUME_MAY_CHANGE

from . import suite, words
from .checks import is_number, require_shallow

CURVE_POINTS = 50
DEEPEST_JSON = 100  # levels of nesting
TASK_FLAGS = ("env_kwargs", "max_episode_steps")  # scores under different ones cannot be compared


@dataclass
class Run:
    config: dict[str, Any]
    result: dict[str, Any]  # empty until the run is finished
    episodes: Array  # [rows, 2]: step and return
    evaluations: Array  # the same
    starts: list[dict[str, str]]  # the suite, entry, commit and hardware of each start by a sweep
    entry: suite.Entry | None = None
    kept_scores: dict[str, float] = field(default_factory=dict)  # by protocol, from before thinning
    score_range: tuple[float, float] | None = None  # the scores that its suite normalises to 0 and 1
    metrics: dict[str, Array] = field(default_factory=dict)  # to draw in place of the returns

    @property
    def env(self) -> str:
        return str(self.config["args"]["env"])

    @property
    def seed(self) -> int:
        return int(self.config["args"]["seed"])

    @property
    def entry_name(self) -> str:
        """Empty if no sweep ran it. The suite need not have this entry any longer."""
        return self.starts[-1]["entry"] if self.starts else ""

    @property
    def steps(self) -> int:
        if self.result:
            return int(self.result["steps"])
        return int(np.concatenate([self.episodes, self.evaluations])[:, 0].max(initial=0))

    @property
    def source(self) -> str:
        """The source hash, and a second one if the code changed before a resume."""
        keys = ("source_hash", "resumed_source_hash")
        return "+".join(self.config[key][:8] for key in keys if key in self.config)

    @property
    def flags(self) -> dict[str, Any]:
        return learning_flags(self.config["args"])

    @property
    def task(self) -> str:
        changed = {name: self.flags[name] for name in TASK_FLAGS if self.flags.get(name)}
        return f"{self.env} {words.describe(changed)}".strip()

    @property
    def command(self) -> list[str]:
        flags = {"env": self.env} | self.flags
        return [f"{self.config['algo']}.py", *words.to_words(words.without_paths(flags))]

    def score(self, protocol: str) -> float:
        """NaN where there is none. An unfinished run has none, as it would be compared with finished ones."""
        if protocol in self.kept_scores:
            return self.kept_scores[protocol]
        if self.result.get("eval_return_mean") is not None and protocol == "final":
            return float(self.result["eval_return_mean"])
        if self.result and len(self.episodes) and protocol == "last100":
            return float(self.episodes[-100:, 1].mean())
        if self.result and len(self.evaluations) and protocol == "best":
            return float(self.evaluations[:, 1].max())
        return math.nan

    def recorded(self, key: str) -> str:
        return "; ".join(dict.fromkeys(start[key] for start in self.starts)) or "not recorded"

    def thinned(self) -> "Run":
        """The same scores with a short training curve, whose size does not grow with the run's length."""
        if not self.result:
            return self  # it is drawn only as far as the slowest seed has come, which needs finer points
        scores = {protocol: self.score(protocol) for protocol in suite.PROTOCOLS}
        episodes = thin_log(self.episodes, self.steps)
        metrics = {tag: thin_log(log, self.steps) for tag, log in self.metrics.items()}
        return replace(self, episodes=episodes, kept_scores=scores, metrics=metrics)


def learning_flags(args: dict[str, Any]) -> dict[str, Any]:
    """Those that decide what is learned, apart from the environment's id and the seed."""
    ignored = {"env", "seed", "run_dir", "resume", *RESUME_MAY_CHANGE}
    return {name: value for name, value in args.items() if name not in ignored}


def curve_steps(end: int) -> Array:
    """Where each of a curve's equal stretches ends."""
    return np.unique(np.ceil(np.linspace(0, end, CURVE_POINTS + 1)[1:]))


def thin(values: Array, ends: Array) -> Array:
    """The mean of each stretch up to an index in `ends`. An empty stretch repeats the latest value."""
    starts = np.minimum([0, *ends[:-1]], ends - 1)
    return np.array([values[start:end].mean() for start, end in zip(starts, ends, strict=True)])


def thin_log(log: Array, end: int) -> Array:
    """A row for each stretch that has any: its last step and its mean."""
    ends = np.unique(np.searchsorted(log[:, 0], curve_steps(end), side="right"))
    ends = ends[ends > 0]
    return np.column_stack([log[ends - 1, 0], thin(log[:, 1], ends)]) if len(ends) else log[:0]


# Files ------------------------------------------------------------------------------------------------------


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever is wrong with a file into a message that names it."""
    try:
        yield
    except UnicodeError as error:
        raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply: mend it, or leave this run out") from error
    except (OSError, ValueError, OverflowError, csv.Error) as error:
        raise BadInput(f"{path} is a damaged file ({error}): mend it, or leave this run out") from error


def check(condition: object, fault: str) -> None:
    """For use while `reading`, which adds the file's name."""
    if not condition:
        raise ValueError(fault)


def check_config(config: dict[str, Any]) -> None:
    require_shallow(config, DEEPEST_JSON)
    for name in ("seed", "total_steps"):
        check(is_number(config["args"].get(name)), f"{name} is not a number")
    for name in ("algo", "source_hash", "resumed_source_hash"):
        check(isinstance(config.get(name, ""), str), f"{name} is not text")
    check(isinstance(config.get("versions", {}), dict), "versions is not an object")


def check_result(result: Any) -> None:
    require_shallow(result, DEEPEST_JSON)
    check(isinstance(result, dict), "the result is not an object")
    for name in ("steps", "train_seconds"):
        check(is_number(result.get(name)), f"{name} is not a number")
    score = result.get("eval_return_mean")
    check(score is None or is_number(score), "eval_return_mean is not a number")


def read_result(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with reading(path):
        result = json.loads(path.read_bytes())
        check_result(result)
    return dict(result)


def read_cell(cell: str, column: str, line: int) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(cell)):
            return value
    raise ValueError(f"line {line} has {cell[:40]!r} for {column}, which is not a plain number")


def read_returns(path: Path, finished: bool) -> Array:
    """[rows, 2]: the columns named step and return, or return_mean, wherever a spreadsheet has left them."""
    if not path.exists():
        return np.empty((0, 2))
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
        if lines and not finished and lines[-1].count(",") < lines[0].count(","):
            lines.pop()  # a run that is still going, or was killed, may have written half of it
        if not lines and not finished:
            return np.empty((0, 2))
        reader = csv.reader(lines)
        rows = (row for row in reader if "".join(row).strip())
        header = [name.strip().lower() for name in next(rows, [])]
        column = "return_mean" if path.name == "eval.csv" else "return"
        for name in ("step", column):
            check(header.count(name) == 1, f"its first line must name one column {name}, between commas")
        step_index, return_index = header.index("step"), header.index(column)
        log: list[tuple[float, float]] = []
        for row in rows:
            line = reader.line_num
            check(len(row) == len(header), f"line {line} has {len(row)} cells for {len(header)} columns")
            step = read_cell(row[step_index], "step", line)
            check(not log or step >= log[-1][0], f"the steps go backwards in line {line}")
            log.append((step, read_cell(row[return_index], column, line)))
    return np.array(log).reshape(-1, 2)


def read_curves(folder: Path) -> dict[str, Array]:
    """Each tag's [rows, 2] of step and value as TensorBoard shows them, without what a resume undid."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()  # 0 keeps every point
    points = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    return {tag: np.array([(point.step, point.value) for point in own]) for tag, own in points.items() if own}


def whole_lines(path: Path) -> list[str]:
    """A sweep that was killed may have written half of the last line."""
    return path.read_text(encoding="utf-8-sig").split("\n")[:-1] if path.exists() else []


def as_start(start: Any) -> dict[str, str]:
    return {key: str(start[key]) for key in ("suite", "entry", "commit", "hardware")}


def read_starts(path: Path) -> list[dict[str, str]]:
    """Beside a run that no sweep started, a file of this name is something else of the user's."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return [as_start(json.loads(line)) for line in whole_lines(path)]
    return []


def suite_copy(place: Path, run: Run) -> Path | None:
    """The copy of the suite in DIR, for a run folder or record that lies in DIR/ENTRY/ENV."""
    if not run.starts:
        return None
    path = place.parent.parent.parent / run.starts[-1]["suite"]
    return path if path.is_file() else None


def read_run(folder: Path) -> Run:
    """The run, without its entry's targets and published scores."""
    with reading(folder / "config.json"):
        config = read_config(folder)
        check_config(config)
    result = read_result(folder / "result.json")
    episodes = read_returns(folder / "episodes.csv", finished=bool(result))
    evaluations = read_returns(folder / "eval.csv", finished=bool(result))
    starts = read_starts(folder.parent / f"{folder.name}.jsonl")
    return Run(config, result, episodes, evaluations, starts)


def is_run(files: list[str]) -> bool:
    return "config.json" in files and ("episodes.csv" in files or "eval.csv" in files)
