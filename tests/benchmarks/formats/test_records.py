"""benchmarks/formats/records.py, and reports that are rebuilt from records."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import support
from made_up import column, markdown, run, write_entry, write_run

pytest.importorskip("matplotlib")

import common
from benchmarks import scores
from benchmarks.formats import records
from benchmarks.reporting import plots

RESULTS, RUNS = Path("results"), Path("runs")
SUITE = """
[mine]
env = "Task-v0"
seeds = [1, 2]
target = 20
published = [{ mean = 15, protocol = "best", library = "A", source = "s" }]
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "draw", mock.Mock())


def record(entry, finals, **settings):
    return [records.write(RESULTS, folder) for folder in write_entry(RUNS, entry, finals, **settings)]


def test_records_alone_give_the_report_that_their_run_folders_gave():
    episodes = [(n // 20 + 1, n) for n in range(2000)]
    paths = record("mine", [10, 21], episodes=episodes, evaluations=[(50, 30), (100, 0)])
    record("offline", [3], episodes=[], evaluations=[(50, 1), (100, 2)], algo="bc")
    for path in ("s.toml", "runs/s.copy.toml"):
        Path(path).write_text(SUITE)
    records.keep_suite(RESULTS, Path("s.toml"))
    run("runs")
    from_folders = support.contents(Path("report"))
    shutil.rmtree("runs")
    shutil.rmtree("report")

    run("results")
    assert support.contents(Path("report")) == from_folders
    assert column("scores", "last100") == ["1949.5", "1949.5", ""]
    assert column("curves", "mean")[:2] == ["19.5", "59.5"]
    for expected in ("1 of 2 reach 20", "| 15.0 | at or above |", "| 3 | abc1234 | Abacus |"):
        assert expected in markdown()
    assert paths[0] == RESULTS / "records/mine/Task-v0/seed1.record.json"
    assert paths[0].stat().st_size < 1500


def test_a_record_holds_no_absolute_path_and_still_tells_entries_apart():
    (path,) = record("expert", [5], data="/home/me/expert/data.npz")
    record("random", [1], data="/home/me/random/data.npz")
    assert "/home" not in path.read_text()
    assert records.read(path).flags["data"] == "data.npz"
    run("results", "runs")
    assert (column("summary", "variant"), column("scores", "final")) == (["expert", "random"], ["5", "1"])


def test_only_a_sweeps_finished_run_is_recorded():
    with pytest.raises(common.BadInput, match="has not finished"):
        record("mine", [None])
    with pytest.raises(common.BadInput, match="no sweep started it"):
        records.write(RESULTS, write_run(RUNS / "by-hand", 1))
    assert not RESULTS.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "upgrade plainrl"),
        ({"scores": {}}, "a part is missing"),
        ({"episodes": [[1, None]]}, "other than numbers"),
        ({"scores": {"final": float("inf"), "last100": 1, "best": 1}}, "not a number"),
        ({"episodes": [1, 2]}, "damaged"),
        ({"result": {}}, "steps is not a number"),
        ({"config": []}, "not written by plainrl"),
    ],
)
def test_a_damaged_record_is_refused_by_name(change, message):
    (path,) = record("mine", [1])
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(common.BadInput, match=rf"seed1\.record\.json.*{message}"):
        records.read(path)


def test_scores_are_looked_up_by_entry_and_environment():
    record("mine", [1, 2, 6])
    record("mine", [7], env="Other-v0")
    assert scores.by_entry(RESULTS) == {
        ("mine", "Task-v0"): scores.SeedScores({1: 1, 2: 2, 3: 6}, 3),
        ("mine", "Other-v0"): scores.SeedScores({1: 7}, 7),
    }
    assert scores.by_entry(RESULTS, "last100")["mine", "Task-v0"].mean == 1.5

    shutil.rmtree(RUNS)
    record("mine", [9], source="b" * 64)
    with pytest.raises(common.BadInput, match="differ in their code or flags"):
        scores.by_entry(RESULTS)


def test_a_results_folder_gets_its_own_report_and_has_no_metrics(capsys):
    record("mine", [1])
    run("results", out=())
    assert "| mine | 1 |" in (RESULTS / "report.md").read_text()
    with pytest.raises(SystemExit, match="2"):
        run("results", "--metric", "losses/q")
    assert "--metric needs the run folders" in capsys.readouterr().err
