"""Find runs and records, and group them into variants that differ only by seed."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from plainrun.errors import require, say

from ..formats import records, run_files, suite, words
from ..formats.runs import Run, no_rows
from .variants import Variant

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
        run.target = run.flags.get("stop_at_return")
        if path := suite_path or run_files.suite_copy(place, run):
            run.entry = read_suite(path).entries.get(run.entry_name)
            run.score_range = read_suite(path).ranges.get(run.env)
            run.target = run.entry.targets.get(run.env, run.target) if run.entry else run.target
        if metric:
            require(not is_record, f"{place} holds only returns: --metric needs the run folders")
            curves = run_files.read_curves(run_files.open_events(place))
            run_files.require_whole_curves(place, run, curves)
            run.metrics = {metric: curves.get(metric, no_rows())}  # scripts log different things
            tags.update(curves)
        runs[place] = run if is_record else run.thinned()
    if metric:
        require(tags, "--metric needs TensorBoard's event files, and these runs have none")
        require(metric in tags, f"no run logged {metric!r}; choose from {', '.join(sorted(tags))}")
    return runs


def group(runs: dict[Path, Run], protocol: str = "final") -> Tasks:
    """Each task's variants, labelled and in order. A run started by hand joins an entry with its flags."""
    entries = {run.setting(): run.entry_name for run in runs.values() if run.entry_name}
    groups: dict[tuple[str, ...], dict[int, Run]] = {}
    for place, run in sorted(runs.items(), key=lambda item: not item[1].result):  # finished runs first
        entry = run.entry_name or entries.get(run.setting(), "")
        key = run.task(protocol), *run.setting(cut_paths=bool(entry)), entry  # as a record cuts them
        if groups.setdefault(key, {}).setdefault(run.seed, run) is not run:
            say(f"Leaving out {place}: another run has the same source, flags and seed.")
    tasks: Tasks = {}
    for (task, *_), seeds in sorted(groups.items()):
        tasks.setdefault(task, []).append(Variant([seeds[seed] for seed in sorted(seeds)]))
    for variants in tasks.values():
        held_out = protocol != "last100" and any(variant.first.held_out for variant in variants)
        for variant, label in zip(variants, labels(variants), strict=True):
            variant.label, variant.held_out = label, held_out
        variants.sort(key=lambda variant: variant.label)
    return tasks


def differing(values: list[dict[str, Any]]) -> set[str]:
    """The keys that have more than one value."""
    seen = {(key, repr(value)) for own in values for key, value in own.items()}
    return {key for key, count in Counter(key for key, _ in seen).items() if count > 1}


def labels(variants: list[Variant]) -> list[str]:
    """The suite entry's name, or else the script's, and then whatever differs from its namesakes."""
    namesakes: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for variant in variants:
        namesakes["entry", variant.entry_name].append(variant.first)
        namesakes["script", variant.first.config["algo"]].append(variant.first)
    apart = {
        key: differing([run.flags | run.inputs | {"": run.source} for run in runs])
        for key, runs in namesakes.items()
    }
    names = []
    for variant in variants:
        run = variant.first
        key = ("entry", variant.entry_name) if variant.entry_name else ("script", run.config["algo"])
        parts = [key[1], run.source] if "" in apart[key] else [key[1]]
        for name, value in run.flags.items():
            if name in apart[key]:
                content = f" ({run.inputs[name][:8]})" if name in run.inputs else ""
                parts.append(words.describe({name: value}) + content)
        names.append(" ".join(parts))
    totals, seen = Counter(names), Counter[str]()
    for index, name in enumerate(names):
        seen[name] += 1  # names can still be equal, as for two paths with the same last part
        names[index] = f"{name} ({seen[name]})" if totals[name] > 1 else name
    return names
