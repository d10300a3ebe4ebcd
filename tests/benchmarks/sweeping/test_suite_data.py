"""benchmarks/sweeping/suite_data.py: datasets that a sweep records."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import support
from stand_ins import (
    CLONING,
    FAIL,
    FINISH,
    FOLDER,
    RECORD,
    run,
    stand_in,
)

from benchmarks import evaluate
from benchmarks.reporting import grouping

pytestmark = pytest.mark.usefixtures("here")


def test_a_dataset_joins_its_parts_and_is_recorded_before_its_runs(here, started):
    (here / "suite.toml").write_text(CLONING)
    assert run("--only", "bc") == 0
    assert started == [2, 5]
    path = support.read_json(here / "out/bc/CartPole-v1/seed5/config.json")["args"]["data"]
    source = here / FOLDER.format(2)
    evaluate.evaluate(evaluate.Args(run=source, episodes=2, record=here / "a.npz"))
    evaluate.evaluate(
        evaluate.Args(run=source / "step-32.pt", episodes=3, epsilon=0.5, seed=2, record=here / "b.npz")
    )
    with np.load(path) as joined, np.load("a.npz") as first, np.load("b.npz") as second:
        assert (joined["terminals"] | joined["timeouts"]).sum() == 5
        for name in first:
            np.testing.assert_array_equal(joined[name], np.concatenate([first[name], second[name]]))

    (here / "out").rename(here / "moved")
    assert run("--only", "bc", "--out", "moved") == 0
    assert started == [2, 5]


def test_a_recorded_source_whose_folder_is_gone_runs_again_only_for_a_dataset(here, started, capsys):
    (here / "suite.toml").write_text(CLONING)
    assert run("--results", "results") == 0
    first_record = (here / RECORD.format(2)).read_text()
    assert run("--results", "results", "--out", "second") == 0
    assert started == [2, 1, 5]

    (here / "suite.toml").write_text(CLONING.replace("[5]", "[5, 6]"))
    assert run("--results", "results", "--out", "third") == 0
    assert started == [2, 1, 5, 2, 6]
    assert (here / RECORD.format(2)).read_text() == first_record
    variants = grouping.group(grouping.find_runs([here / "results/records/bc"]))["CartPole-v1"]
    assert [len(variant.runs) for variant in variants] == [2]  # the data came out the same

    (here / "suite.toml").write_text(CLONING.replace("episodes = 2", "episodes = 4"))
    assert run("--results", "results") == 2
    assert "seed5.record.json was run with another dataset" in capsys.readouterr().err


def test_a_dataset_is_recorded_again_after_its_source_is(here, started, capsys):
    (here / "suite.toml").write_text(CLONING)
    for seeds, recordings in (("[5]", 1), ("[6]", 0)):
        (here / "suite.toml").write_text(CLONING.replace("[5]", seeds))
        assert run() == 0
        assert capsys.readouterr().err.count("Recorded ") == recordings
    for entry in ("ppo", "bc"):
        shutil.rmtree(here / "out" / entry)
    assert run() == 0
    assert "Recorded " in capsys.readouterr().err


def test_a_run_waits_for_its_source_and_fails_with_it(here, capsys):
    (here / "suite.toml").write_text(CLONING)
    with stand_in(FINISH, "time.sleep(0.2); " + FAIL):
        assert run("--jobs", "3") == 1
    messages = capsys.readouterr().err
    assert messages.index("out of luck") < messages.index("its dataset could not be recorded")
    assert "seed2 has not finished" in messages and "2 of 3 runs failed" in messages


def recorded_by(flags):
    """The dataset, and the run that played it, where every entry has these flags too."""
    Path("suite.toml").write_text(CLONING.replace("keep_every = 20", f"keep_every = 20, {flags}"))
    assert run("--only", "bc") == 0
    with np.load(support.read_json(Path("out/bc/CartPole-v1/seed5/config.json"))["args"]["data"]) as data:
        return dict(data), Path(FOLDER.format(2))


def test_a_dataset_is_played_where_its_source_trained_and_not_on_what_it_held_out(started):
    data, _ = recorded_by("eval_env_kwargs = { sutton_barto_reward = true }")
    assert set(data["rewards"]) == {1}  # the held-out variant gives 0 and -1


def test_a_dataset_follows_its_sources_eval_stochastic(here, started):
    data, source = recorded_by("eval_stochastic = true")
    for way, same in {"stochastic": True, "greedy": False}.items():
        evaluate.evaluate(evaluate.Args(run=source, episodes=2, record=here / "own.npz", **{way: True}))
        with np.load("own.npz") as own:
            assert np.array_equal(data["actions"][: len(own["actions"])], own["actions"]) == same
