"""benchmarks/formats/inputs.py: sweeps and reports know the files in flags by their content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import support
from stand_ins import SUITE, in_this_process, run

from benchmarks.formats.inputs import fingerprints
from benchmarks.reporting import grouping

CLONE = 'env = "CartPole-v1"\n[bc]\nseeds = {}\nflags = {{ total_steps = 64, eval_episodes = 0, data = {} }}'


@pytest.fixture(autouse=True)
def started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return in_this_process(monkeypatch)


def dataset(folder, action):
    Path(folder).mkdir(exist_ok=True)
    path = Path(folder, "train.npz").resolve()
    np.savez(path, observations=np.zeros((40, 4)), actions=np.full(40, action))
    return path


def clone(path, seeds, *flags):
    Path("suite.toml").write_text(CLONE.format(seeds, json.dumps(str(path))))
    return run(*flags)


def variants(*folders):
    [found] = grouping.group(grouping.find_runs(map(Path, folders))).values()
    return {variant.label: [run.seed for run in variant.runs] for variant in found}


@pytest.mark.parametrize("place", ["a", "b"], ids=["rewritten", "another path"])
def test_other_data_under_the_same_name_are_neither_skipped_nor_averaged(place, capsys):
    assert clone(dataset("a", 0), [1], "--results", "results") == 0
    other = dataset(place, 1)
    assert clone(other, [1]) == clone(other, [1], "--results", "results", "--out", "new") == 2
    assert capsys.readouterr().err.count("other content in --data") == 2

    assert clone(other, [2], "--results", "results", "--out", "new") == 0
    assert sorted(variants("results").values()) == [[1], [2]]
    assert variants("out", "new") == variants("results")


def test_the_same_data_elsewhere_are_the_same(started):
    assert clone(dataset("a", 0), [1], "--results", "results") == 0
    moved = Path("a/train.npz").rename("renamed.npz")
    assert clone(moved, [1]) == clone(moved, [1, 2], "--results", "results", "--out", "new") == 0
    assert started == [1, 2] and variants("results") == {"bc": [1, 2]}


def test_init_is_known_by_its_checkpoint(started, capsys):
    for seed, place in enumerate(["a/run", "b/run"]):
        support.train("ppo", Path(place), env="CartPole-v1", seed=seed)
    shutil.copytree("a/run", "c/run")
    Path("c/run/notes.txt").write_text("no part of the checkpoint")
    statuses = []
    for place in ("a", "b", "c"):
        init = json.dumps(str(Path(place, "run").resolve()))
        Path("suite.toml").write_text(SUITE + f"seeds = [1]\nflags.init = {init}")
        statuses.append(run("--results", "results", "--out", f"from-{place}"))
    assert statuses == [0, 2, 0] and started == [1]
    assert "other content in --init" in capsys.readouterr().err


def test_a_record_that_kept_no_fingerprint_is_not_taken_for_any_file_of_that_name():
    assert clone(dataset("a", 0), [1], "--results", "results") == 0
    path = Path("results/records/bc/CartPole-v1/seed1.record.json")
    record = support.read_json(path)
    del record["starts"][0]["inputs"]
    path.write_text(json.dumps(record))
    assert clone(dataset("b", 1), [1], "--results", "results", "--out", "new") == 2


def test_files_within_flags_and_a_datasets_folder_count_too():
    first, twin, other = (str(dataset(place, action)) for place, action in (("a", 0), ("b", 0), ("c", 1)))
    for flags in (
        lambda path: {"env_kwargs": {"days": [path]}},
        lambda path: {"data": str(Path(path).parent)},
    ):
        assert fingerprints(flags(first)) == fingerprints(flags(twin)) != fingerprints(flags(other))
    folders = [fingerprints({"env_kwargs": {"days": f"/{place}/days"}}) for place in "ab"]
    assert folders[0] != folders[1]
    assert fingerprints({"optimizer": "adam", "preset": "a", "env_kwargs": {"size": 3}}) == {}
