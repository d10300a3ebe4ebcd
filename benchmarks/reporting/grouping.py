"""Find runs and records, and group them into variants that differ only by seed."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from plainrun.arrays import Array
from plainrun.errors import require, say

from ..formats import records, run_files, suite, words
from ..formats.run_files import Run
from . import estimates


@dataclass
class Curve:
    kind: str  # "training", "evaluation" or a metric's tag
    steps: Array
    mean: Array
    low: Array
    high: Array

    @property
    def shows_returns(self) -> bool:
        return self.kind in ("training", "evaluation")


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
    def entry_name(self) -> str:
        return next((run.entry_name for run in self.runs if run.entry_name), "")

    @property
    def published(self) -> list[suite.Published]:
        return [score for score in self.entry.published if score.env == self.first.env] if self.entry else []

    @property
    def target(self) -> float | None:
        return self.entry.targets.get(self.first.env) if self.entry else None

    def scores(self, protocol: str) -> Array:
        scores = np.array([run.score(protocol) for run in self.runs])
        return np.extract(~np.isnan(scores), scores)

    def comparable(self, protocol: str) -> Array:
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
        if kind := next(iter(self.first.metrics), ""):
            logs = [run.metrics[kind] for run in runs]
        elif all(len(run.episodes) for run in runs):
            kind, logs = "training", [run.episodes for run in runs]
        else:
            kind, logs = "evaluation", [run.evaluations for run in runs]
        if not (logs := [log for log in logs if len(log)]):
            return None
        end = (max if self.finished else min)(run.steps for run in runs)
        steps = run_files.curve_steps(end)
        counts = np.array([np.searchsorted(log[:, 0], steps, side="right") for log in logs])
        keep = counts.all(0) & np.diff(counts, prepend=0).any(0)  # every seed has a value, and one is new
        if not keep.any():
            return None
        returns = np.array(
            [run_files.thin(log[:, 1], count) for log, count in zip(logs, counts[:, keep], strict=True)]
        )
        return Curve(kind, steps[keep], *estimates.estimate(np.mean, returns))


Tasks = dict[str, list[Variant]]


def with_curves(tasks: Tasks) -> Tasks:
    drawn = {task: [variant for variant in variants if variant.curve] for task, variants in tasks.items()}
    return {task: variants for task, variants in drawn.items() if variants}


def walk(root: Path) -> Iterator[Path]:
    """The run folders and records under `root`. Links are followed, and no folder is visited twice."""
    visited = set()
    for name, subfolders, files in os.walk(root, onerror=warn_unread, followlinks=True):
        folder = Path(name).resolve()
        if folder in visited:
            subfolders.clear()
            continue
        visited.add(folder)
        if run_files.is_run(files):
            yield folder
        for path in (folder / file for file in files):
            if not os.path.exists(path):
                say(f"Leaving out {path}: the link leads nowhere.")
            elif path.name.endswith(records.SUFFIX):
                yield path.resolve()


def warn_unread(error: OSError) -> None:
    say(f"Cannot look into {error.filename}: {error.strerror}.")


def find_runs(
    roots: Iterable[Path], suite_path: Path | None = None, metric: str | None = None
) -> dict[Path, Run]:
    """Each run by its folder or record. Its entry comes from `suite_path`, or else from the sweep's copy."""
    places = []
    for root in roots:
        found = sorted(walk(root))
        require(found, f"there is no run in {root}: give run folders, or a folder that holds them")
        places += found
    read_suite, runs = cache(suite.read), {}
    tags: set[str] = set()
    for place in dict.fromkeys(places):
        is_record = place.is_file()
        run = records.read(place) if is_record else run_files.read_run(place)
        if path := suite_path or run_files.suite_copy(place, run):
            run.entry = read_suite(path).entries.get(run.entry_name)
            run.score_range = read_suite(path).ranges.get(run.env)
        if metric:
            require(not is_record, f"{place} holds only returns: --metric needs the run folders")
            curves = run_files.read_curves(place)
            run.metrics = {metric: curves.get(metric, np.empty((0, 2)))}  # scripts log different things
            tags.update(curves)
        runs[place] = run if is_record else run.thinned()
    if metric:
        require(tags, "--metric needs TensorBoard's event files, and these runs have none")
        require(metric in tags, f"no run logged {metric!r}; choose from {', '.join(sorted(tags))}")
    return runs


def setting(run: Run, cut_paths: bool = False) -> tuple[str, ...]:
    flags = words.without_paths(run.flags) if cut_paths else run.flags
    return run.task, run.config["algo"], run.source, json.dumps(flags, sort_keys=True)


def group(runs: dict[Path, Run]) -> Tasks:
    """Each task's variants, labelled and in order. A run started by hand joins an entry with its flags."""
    entries = {setting(run): run.entry_name for run in runs.values() if run.entry_name}
    groups: dict[tuple[str, ...], dict[int, Run]] = {}
    for place, run in sorted(runs.items(), key=lambda item: not item[1].result):  # finished runs first
        entry = run.entry_name or entries.get(setting(run), "")
        key = *setting(run, cut_paths=bool(entry)), entry  # a record has no absolute paths to compare
        if groups.setdefault(key, {}).setdefault(run.seed, run) is not run:
            say(f"Leaving out {place}: another run has the same source, flags and seed.")
    tasks: Tasks = {}
    for (task, *_), seeds in sorted(groups.items()):
        tasks.setdefault(task, []).append(Variant([seeds[seed] for seed in sorted(seeds)]))
    for variants in tasks.values():
        labels = [label(variant, variants) for variant in variants]
        totals, seen = Counter(labels), Counter[str]()
        for variant, name in zip(variants, labels, strict=True):
            seen[name] += 1  # names can still be equal, as for two paths with the same last part
            variant.label = f"{name} ({seen[name]})" if totals[name] > 1 else name
        variants.sort(key=lambda variant: variant.label)
    return tasks


def label(variant: Variant, variants: list[Variant]) -> str:
    """The suite entry's name, or else the script's, and then whatever differs from its namesakes."""
    run, name = variant.first, variant.entry_name or variant.first.config["algo"]
    if variant.entry_name:
        others = [other.first for other in variants if other.entry_name == name]
    else:
        others = [other.first for other in variants if other.first.config["algo"] == name]
    source = run.source if any(other.source != run.source for other in others) else ""
    their_flags = [other.flags for other in others]
    differing = {k: v for k, v in run.flags.items() if any(flags.get(k, v) != v for flags in their_flags)}
    return " ".join(filter(None, [name, source, words.describe(differing)]))
