"""benchmarks/formats/run_files.py: a run's files, as people save them."""

import json

import numpy as np
import pytest
import support
import tiny_envs
from made_up import write_run

import common
from benchmarks.formats import run_files, runs
from benchmarks.reporting import grouping

CLEAN = "step,return,length,seconds\n50,20.5,7,0.1\n100,-3,8,0.2\n"


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", 1)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        ",step,return,length,seconds\n0,50,20.5,7,0.1\n1,100,-3,8,0.2\n",
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN + ",,,\n\n",
        'note, Return ,step\n"a, b",20.5,50\n,"-3",1e2\n',
    ],
    ids=["index column", "no last newline", "CRLF", "CR", "BOM", "empty rows", "rearranged"],
)
def test_a_log_that_was_saved_again_gives_the_same_rows(folder, content, finished):
    (folder / "episodes.csv").write_bytes(content.encode())
    assert run_files.read_returns(folder / "episodes.csv", finished).tolist() == [[50, 20.5], [100, -3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",", ";").encode(), "one column step, between commas"),
        (CLEAN.replace("length", "return").encode(), "one column return"),
        (CLEAN.replace("20.5", '"20,5"').encode(), "line 2 has '20,5' for return"),
        (CLEAN.replace("20.5", "20,5").encode(), "line 2 has 5 cells for 4 columns"),
        (CLEAN.replace("20.5", "nan").encode(), "line 2 has 'nan' for return"),
        (CLEAN.replace("100", "10").encode(), "the steps go backwards in line 3"),
        ((CLEAN + "150,1").encode(), "line 4 has 2 cells"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"", "one column step"),
    ],
)
def test_what_cannot_be_read_in_a_finished_runs_log_is_named(folder, content, message):
    (folder / "episodes.csv").write_bytes(content)
    with pytest.raises(common.BadInput, match=rf"episodes\.csv.*{message}"):
        run_files.read_run(folder)


@pytest.mark.parametrize(("content", "rows"), [(CLEAN + "150,1", 2), ("", 0)])
def test_a_live_runs_log_may_be_half_written(folder, content, rows):
    (folder / "result.json").unlink()
    (folder / "episodes.csv").write_text(content)
    assert len(run_files.read_run(folder).episodes) == rows


@pytest.mark.parametrize("depth", [500, 100_000])
@pytest.mark.parametrize("name", ["config.json", "result.json"])
def test_deeply_nested_json_is_refused(folder, name, depth):
    path = folder / name
    path.write_text(path.read_text()[:-1] + ', "deep": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(common.BadInput, match=name):
        run_files.read_run(folder)


def test_deeply_nested_json_beside_a_run_is_not_a_sweeps(folder):
    folder.with_suffix(".jsonl").write_text("[" * 100_000 + "\n")
    assert run_files.read_run(folder).starts == []


@pytest.mark.parametrize(
    "result", [[], {"steps": 1}, {"steps": 1, "train_seconds": 1, "eval_return_mean": "a"}]
)
def test_a_result_of_the_wrong_shape_is_refused(folder, result):
    (folder / "result.json").write_text(json.dumps(result))
    with pytest.raises(common.BadInput, match=r"result\.json is a damaged file"):
        run_files.read_run(folder)


def shorten(path, share):
    """To this share of its size, and a CSV file at the end of a line, where nothing else gives it away."""
    content = path.read_bytes()
    size = int(share * len(content))
    path.write_bytes(content[: content.index(b"\n", size) + 1 if path.suffix == ".csv" else size])


def events(folder):
    return sorted(folder.glob("events.*"))


@pytest.mark.parametrize("witness", ["whole", "cut", "missing"])
@pytest.mark.parametrize("name", ["episodes.csv", "eval.csv"])
def test_a_log_that_ends_long_before_its_run_is_named(tmp_path, name, witness):
    run = support.walk("ppo", tmp_path / "real", total_steps=320, eval_every=32, eval_episodes=1)
    shorten(run / name, 0.5)
    if witness == "cut":
        shorten(*events(run), 0.2)
    elif witness == "missing":
        events(run)[0].unlink()
    with pytest.raises(common.BadInput, match=rf"{name}.*it ends at step"):
        run_files.read_run(run)


def test_a_scored_run_whose_evaluations_are_all_gone_is_named(folder):
    (folder / "eval.csv").write_text("step,return_mean\n")
    with pytest.raises(common.BadInput, match=r"eval\.csv.*it ends at step 0"):
        run_files.read_run(folder)


def test_a_long_last_episode_is_no_damage(tmp_path, monkeypatch):
    step = tiny_envs.Walk.step

    def never_ending(env, action):
        obs, reward, terminated, truncated, info = step(env, action)
        return obs, reward, terminated and env.steps < 30, truncated and env.steps < 30, info

    monkeypatch.setattr(tiny_envs.Walk, "step", never_ending)
    run = run_files.read_run(support.walk("ppo", tmp_path / "real", total_steps=320))
    assert 0 < run.episodes[-1, 0] < 100


@pytest.mark.parametrize(("number", "message"), [(0, "it lacks the episode"), (1, "it ends at step")])
def test_an_event_file_that_was_cut_is_named_also_before_a_resume(tmp_path, number, message):
    run = tmp_path / "real"
    support.crash_at(64, "ppo", run, checkpoint_every=48)
    support.resume("ppo", run)
    assert grouping.find_runs([run], metric="charts/SPS")
    shorten(events(run)[number], 0.3)
    with pytest.raises(common.BadInput, match=rf"events\.out.*{message}"):
        grouping.find_runs([run], metric="charts/SPS")


def test_thinning_keeps_the_last_step_and_the_mean_of_each_stretch():
    log = np.array([(1, 1), (19, 2), (20, 6), (21, 10), (990, 7)], float)  # stretches are 20 steps long
    assert runs.thin_log(log, 1000).tolist() == [[20, 3], [21, 10], [990, 7]]
