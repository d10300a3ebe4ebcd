"""Read run folders, group them into variants that differ only by seed, and do the statistics over seeds."""

import json
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    import common
    from benchmarks import jobs, suite
else:
    from .. import common
    from . import jobs, suite

CURVE_POINTS = 50
RESAMPLES = 10_000
TASK_FLAGS = ("env_kwargs", "max_episode_steps")  # scores under different ones cannot be compared


@dataclass
class Run:
    config: dict[str, Any]
    result: dict[str, Any]  # empty until the run is finished
    episodes: common.Array  # [rows, 2]: step and return
    evaluations: common.Array  # the same
    starts: list[dict[str, str]]  # the sweep's record of commit and hardware, if a sweep ran it
    entry: suite.Entry | None

    @property
    def seed(self) -> int:
        return int(self.config["args"]["seed"])

    @property
    def steps(self) -> int:
        logged = np.concatenate([self.episodes, self.evaluations])[:, 0].max(initial=0)
        return int(self.result.get("steps", logged))

    @property
    def source(self) -> str:
        """The source hash, and a second one if the code changed before a resume."""
        keys = ("source_hash", "resumed_source_hash")
        return "+".join(self.config[key][:8] for key in keys if key in self.config)

    @property
    def flags(self) -> dict[str, Any]:
        """Those that decide what is learned, apart from the environment's id and the seed."""
        ignored = {"env", "seed", *common.RESUME_MAY_CHANGE}
        return {name: value for name, value in self.config["args"].items() if name not in ignored}

    @property
    def task(self) -> str:
        changed = {name: self.flags[name] for name in TASK_FLAGS if self.flags.get(name)}
        return f"{self.config['args']['env']} {describe(changed)}".strip()

    @property
    def command(self) -> list[str]:
        flags = {"env": self.config["args"]["env"]} | self.flags
        return [f"{self.config['algo']}.py", *jobs.to_words(without_paths(flags))]

    def score(self, protocol: str) -> float:
        """NaN where there is none. An unfinished run has none, as it would be compared with finished ones."""
        if self.result.get("eval_return_mean") is not None and protocol == "final":
            return float(self.result["eval_return_mean"])
        if self.result and len(self.episodes) and protocol == "last100":
            return float(self.episodes[-100:, 1].mean())
        if self.result and len(self.evaluations) and protocol == "best":
            return float(self.evaluations[:, 1].max())
        return math.nan

    def recorded(self, key: str) -> str:
        return "; ".join(dict.fromkeys(start[key] for start in self.starts)) or "not recorded"


@dataclass
class Curve:
    kind: str  # "training" or "evaluation"
    steps: common.Array
    mean: common.Array
    low: common.Array
    high: common.Array


@dataclass(eq=False)
class Variant:
    """The runs of one script, source and set of flags on one task: one for each seed."""

    runs: list[Run]
    label: str = ""

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.result]

    @property
    def entry(self) -> suite.Entry | None:
        return next((run.entry for run in self.runs if run.entry), None)

    @property
    def published(self) -> list[suite.Published]:
        env = self.first.config["args"]["env"]
        return [score for score in self.entry.published if score.env == env] if self.entry else []

    @property
    def target(self) -> float | None:
        return self.entry.targets.get(self.first.config["args"]["env"]) if self.entry else None

    def scores(self, protocol: str) -> common.Array:
        scores = np.array([run.score(protocol) for run in self.runs])
        return np.extract(~np.isnan(scores), scores)

    def comparable(self, protocol: str) -> common.Array:
        """Each seed's score, to set beside a published one. A published best is the peak of the mean over
        seeds, which is lower than the mean of each seed's own peak.
        """
        logs = [run.evaluations for run in self.finished if len(run.evaluations)]
        if protocol != "best" or not logs:
            return self.scores(protocol)
        steps = np.unique(np.concatenate(logs)[:, 0])
        returns = np.array([np.interp(steps, log[:, 0], log[:, 1]) for log in logs])
        return np.asarray(returns[:, returns.mean(0).argmax()])

    @cached_property
    def curve(self) -> Curve | None:
        """Over the finished seeds or, until there is one, over all of them as far as the slowest has come."""
        runs = self.finished or [run for run in self.runs if run.steps]
        kind = "training" if all(len(run.episodes) for run in runs) else "evaluation"
        logs = [run.episodes if kind == "training" else run.evaluations for run in runs]
        if not (logs := [log for log in logs if len(log)]):
            return None
        end = (max if self.finished else min)(run.steps for run in runs)
        steps = np.unique(np.ceil(np.linspace(0, end, CURVE_POINTS + 1)[1:]))
        counts = np.array([np.searchsorted(log[:, 0], steps, side="right") for log in logs])
        keep = counts.all(0) & np.diff(counts, prepend=0).any(0)  # every seed has a value, and one is new
        if not keep.any():
            return None
        returns = np.array([thin(log[:, 1], count) for log, count in zip(logs, counts[:, keep], strict=True)])
        return Curve(kind, steps[keep], *estimate(np.mean, returns))


def thin(values: common.Array, ends: common.Array) -> common.Array:
    """The mean of each stretch up to an index in `ends`. An empty stretch repeats the latest value."""
    starts = np.minimum([0, *ends[:-1]], ends - 1)
    return np.array([values[start:end].mean() for start, end in zip(starts, ends, strict=True)])


def iqm(scores: common.Array, axis: int) -> Any:
    """The interquartile mean: the mean without the lowest and the highest quarter, rounded down."""
    count = scores.shape[axis]
    return np.sort(scores, axis).take(range(count // 4, count - count // 4), axis).mean(axis)


def beats(ours: common.Array, theirs: common.Array, axis: int) -> Any:
    """The probability that a seed of ours scores more than a seed of theirs. A tie counts as half."""
    ours, theirs = np.moveaxis(ours, axis, -1), np.moveaxis(theirs, axis, -1)
    return (1 + np.sign(ours[..., :, None] - theirs[..., None, :])).mean((-2, -1)) / 2


def estimate(statistic: Callable[..., Any], *samples: common.Array) -> tuple[Any, Any, Any]:
    """A statistic over seeds (axis 0) and its 95% percentile bootstrap interval, which needs two seeds."""
    seeds = min(map(len, samples))
    value = statistic(*samples, axis=0) if seeds else math.nan
    if seeds < 2:
        return value, value * math.nan, value * math.nan
    rng = np.random.default_rng(0)  # the same runs give the same report
    draws = [rng.choice(sample, (RESAMPLES, len(sample))) for sample in samples]
    low, high = np.percentile(statistic(*draws, axis=1), [2.5, 97.5], axis=0)
    return value, low, high


def without_paths(value: Any) -> Any:
    """Cut absolute paths down to their last part, since a report is meant to be shared."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def describe(flags: dict[str, Any]) -> str:
    return " ".join(jobs.to_words(without_paths(flags)))


def whole_lines(path: Path) -> list[str]:
    """A run that is still going, or was killed, may have written half of its last line."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


def read_returns(path: Path) -> common.Array:
    return np.array([line.split(",")[:2] for line in whole_lines(path)[1:]], float).reshape(-1, 2)


def read_starts(path: Path) -> list[dict[str, str]]:
    """Beside a run that no sweep started, a file of this name is something else of the user's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        records = map(json.loads, whole_lines(path))
        return [{key: record[key] for key in ("suite", "entry", "commit", "hardware")} for record in records]
    return []


def read_run(folder: Path, read_suite: Callable[[Path], suite.Suite]) -> Run:
    config, result = common.read_config(folder), folder / "result.json"
    starts = read_starts(folder.parent / f"{folder.name}.jsonl")
    try:
        logs = read_returns(folder / "episodes.csv"), read_returns(folder / "eval.csv")
        run = Run(config, json.loads(result.read_bytes()) if result.exists() else {}, *logs, starts, None)
    except (OSError, ValueError) as error:
        raise common.BadInput(f"{folder} has a damaged file ({error}): leave this run out") from error
    if starts and (path := folder.parent.parent.parent / starts[-1]["suite"]).exists():
        run.entry = read_suite(path).entries.get(starts[-1]["entry"])
    return run


def find_runs(roots: Iterable[Path]) -> dict[Path, Run]:
    folders = []
    for root in roots:
        found = sorted(Path(folder).resolve() for folder, _, files in os.walk(root) if is_run(files))
        common.require(found, f"there is no run in {root}: give run folders, or a folder that holds them")
        folders += found
    read_suite = cache(suite.read)
    return {folder: read_run(folder, read_suite) for folder in dict.fromkeys(folders)}


def is_run(files: list[str]) -> bool:
    return "config.json" in files and ("episodes.csv" in files or "eval.csv" in files)


def group(runs: dict[Path, Run]) -> dict[str, list[Variant]]:
    """Each task's variants, labelled and in order."""
    groups: dict[tuple[str, ...], dict[int, Run]] = {}
    for folder, run in sorted(runs.items(), key=lambda item: not item[1].result):  # finished runs first
        key = run.task, run.config["algo"], run.source, json.dumps(run.flags, sort_keys=True)
        if groups.setdefault(key, {}).setdefault(run.seed, run) is not run:
            common.say(f"Leaving out {folder}: another run has the same source, flags and seed.")
    tasks: dict[str, list[Variant]] = {}
    for (task, *_), seeds in sorted(groups.items()):
        tasks.setdefault(task, []).append(Variant([seeds[seed] for seed in sorted(seeds)]))
    for variants in tasks.values():
        for variant in variants:
            variant.label = label(variant, variants)
        labels = [variant.label for variant in variants]
        for index, variant in enumerate(variants):
            if labels.count(variant.label) > 1:  # such as two paths with the same last part
                variant.label += f" ({labels[: index + 1].count(variant.label)})"
        variants.sort(key=lambda variant: variant.label)
    return tasks


def label(variant: Variant, variants: list[Variant]) -> str:
    """The script's name. Where that is not enough, the suite entry's name, or else whatever differs."""
    run, script = variant.first, str(variant.first.config["algo"])
    others = [other for other in variants if other is not variant and other.first.config["algo"] == script]
    names = [other.entry.name for other in others if other.entry]
    if others and variant.entry and variant.entry.name not in names:
        return variant.entry.name
    source = run.source if any(other.first.source != run.source for other in others) else ""
    differing = {k: v for k, v in run.flags.items() if any(o.first.flags.get(k, v) != v for o in others)}
    return " ".join(filter(None, [script, source, describe(differing)]))
