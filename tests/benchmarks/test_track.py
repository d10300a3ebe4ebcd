"""benchmarks/track.py, judged by the files that W&B itself writes in offline mode."""

import json
import os
import shutil
import struct
import sys
from collections import defaultdict

import pytest
from support import contents, crash_at, curves, read_json, resume, walk
from tiny_envs import Walk

from benchmarks import track
from plainrun.isolation import episode_seed
from plainrun.logs import Curves

FLAGS = {"log_every": 16, "eval_episodes": 1, "eval_every": 32, "checkpoint_every": 48}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """Nothing here may use the network, or a login that this machine has."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 kB, in which a record may come in several pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, pieces = path.read_bytes(), b""
    for start in range(0, len(data), 32768):
        block, at = data[start : start + 32768], 0 if start else 7
        while at + 7 <= len(block):
            _, length, kind = struct.unpack_from("<IHB", block, at)
            pieces, at = pieces + block[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):  # a whole record, or the last piece of one
                yield Record.FromString(pieces)
                pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def received(folder, project="test"):
    """All that W&B was given for this run, over every session."""
    got = {"ids": set(), "config": {}, "summary": {}, "curves": defaultdict(list)}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        session = list(records(path))
        if not any(record.run.project == project for record in session):
            continue
        for record in session:
            got["ids"] |= {record.run.run_id} - {""}
            got["config"] |= values(record.config.update)
            got["summary"] |= values(record.summary.update)
            row = values(record.history.item)
            for tag in row:
                if not tag.startswith("_"):
                    got["curves"][tag].append((row["_step"], row[tag]))
    return got


def untimed(curves):
    return {tag: points for tag, points in curves.items() if tag != "charts/SPS"}


def send(*dirs, project="test", **flags):
    return track.track(track.Args(dirs=dirs, project=project, **flags))


def follow(monkeypatch, root, *happenings):
    """Follow `root`, with one thing happening between each two passes, and then Ctrl-C."""
    pending = list(happenings)

    def wait(seconds):
        if not pending:
            raise KeyboardInterrupt
        pending.pop(0)()

    monkeypatch.setattr(track, "sleep", wait)
    with pytest.raises(KeyboardInterrupt):
        send(root, follow=True)


def test_flags_curves_and_result_arrive_once_and_the_run_is_untouched(folder, tmp_path):
    walk("ppo", folder, **FLAGS)
    before = contents(folder)
    assert send(tmp_path, folder) == sum(map(len, curves(folder).values())) > 50
    assert send(folder) == 0
    got = received(folder)
    assert got["curves"] == curves(folder)
    assert got["config"].items() >= (read_json(folder / "config.json")["args"] | {"algo": "ppo"}).items()
    assert got["summary"]["result/eval_return_mean"] == read_json(folder / "result.json")["eval_return_mean"]
    assert contents(folder).items() >= before.items()


def test_a_crash_a_resume_a_move_and_an_extension_double_and_lose_no_point(folder, tmp_path):
    crash_at(80, "ppo", folder, **FLAGS)
    send(folder)
    assert received(folder)["curves"]["charts/SPS"][-1][0] == 64  # past the checkpoint, so logged again
    resume("ppo", folder)
    send(folder)
    moved = folder.rename(tmp_path / "moved")
    resume("ppo", moved, total_steps=128)
    send(moved)
    got = received(moved)
    assert untimed(got["curves"]) == untimed(curves(moved))
    assert len(got["ids"]) == 1 and got["config"]["total_steps"] == 128


def test_following_sends_new_points_and_new_runs(tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "deeper" / "second"
    follow(
        monkeypatch,
        tmp_path,
        lambda: crash_at(80, "ppo", first, **FLAGS),
        lambda: walk("dqn", second, **FLAGS),
        lambda: resume("ppo", first),
    )
    for run in (first, second):
        assert untimed(received(run)["curves"]) == untimed(curves(run))
    assert received(first)["ids"] != received(second)["ids"]


def test_a_step_whose_evaluation_is_under_way_is_not_sent_in_part(folder, monkeypatch):
    reset, tracked = Walk.reset, []

    def reset_while_tracking(env, *, seed=None, options=None):
        if seed == episode_seed("select", 1, 0):  # an evaluation's first episode
            tracked.append(send(folder))
        return reset(env, seed=seed, options=options)

    monkeypatch.setattr(Walk, "reset", reset_while_tracking)
    walk("ppo", folder, **FLAGS | {"eval_every": 64})
    assert tracked
    send(folder)
    assert received(folder)["curves"] == curves(folder)


def test_a_new_run_in_a_followed_runs_place_is_another_run(folder, tmp_path, monkeypatch):
    crash_at(80, "ppo", folder, **FLAGS)

    def replace():
        folder.rename(tmp_path / "old")
        walk("ppo", folder, seed=2, **FLAGS)

    follow(monkeypatch, folder, replace)
    assert received(folder)["curves"] == curves(folder)
    assert received(folder)["ids"] != received(tmp_path / "old")["ids"]


def test_each_project_gets_the_whole_run_however_long(folder):
    walk("ppo", folder, **FLAGS)
    with open(folder / "events.out.tfevents.999999", "wb") as file:
        more = Curves(file, first_step=97)
        for step in range(97, 10_200):  # TensorBoard keeps a sample of 10,000 unless told otherwise
            more.add(step, {"x": step})
    tracker = track.Tracker(folder, track.Args(dirs=(), project="long"))
    tracker.finished = True
    assert sum("x" in row for row in tracker.new_rows().values()) == 10_200 - 97
    (folder / "events.out.tfevents.999999").unlink()
    for project in ("one", "two"):
        send(folder, project=project)
        assert received(folder, project)["curves"] == curves(folder)


def refusal(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["track.py", *map(str, words)])
    with pytest.raises(SystemExit, match="2"):
        track.main()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--project", "test"], "give at least one run folder"),
        (["run", "nowhere", "--project", "test"], "nowhere is not a folder"),
        (["run", "empty", "--project", "test"], "there is no run in empty"),
        (["run", "torn", "--project", "test"], "config.json"),
        (["run", "--project", "../test"], "--project takes"),
        (["run", "--project", "test", "--entity", ""], "--entity takes"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(folder, monkeypatch, capsys, words, message):
    monkeypatch.chdir(walk("ppo", folder).parent)
    os.mkdir("empty")
    (shutil.copytree(folder, folder.with_name("torn")) / "config.json").write_text("{")
    assert message in refusal(monkeypatch, capsys, *words)
    assert not (folder / "wandb").exists()


def test_a_second_tracker_a_damaged_note_and_a_missing_extra_are_named(folder, monkeypatch, capsys):
    words = walk("ppo", folder), "--project", "test"
    first = track.Tracker(folder, track.Args(dirs=(), project="test"))
    assert "another track.py" in refusal(monkeypatch, capsys, *words)
    first.close()
    first.path.write_text('{"id": "a", "next_step": "1"}')
    assert "delete it to send the run afresh" in refusal(monkeypatch, capsys, *words)
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install ".[track]"' in refusal(monkeypatch, capsys, *words)
