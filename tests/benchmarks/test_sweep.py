"""benchmarks/sweep.py: skipping, resuming, failures, signals and records."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest
import support
from stand_ins import (
    FAIL,
    FINISH,
    FOLDER,
    PRELUDE,
    RECORD,
    SUITE,
    planned,
    run,
    stand_in,
)

from benchmarks.sweeping import pool, processes

pytestmark = pytest.mark.usefixtures("here")


def test_a_real_run_leaves_its_folder_log_and_record(here):
    (here / "suite.toml").write_text(SUITE + "seeds = [7]")
    assert run() == 0
    folder = here / FOLDER.format(7)
    result = json.loads((folder / "result.json").read_text())
    assert (result["algo"], result["seed"], result["steps"]) == ("ppo", 7, 64)
    assert "Trained for 64 steps" in folder.with_suffix(".log").read_text()
    record = json.loads(folder.with_suffix(".jsonl").read_text())
    assert record["entry"] == "ppo" and record["commit"] and "cores" in record["hardware"]
    assert (here / "out" / record["suite"]).read_text() == SUITE + "seeds = [7]"


def test_the_same_command_skips_what_is_finished_and_resumes_the_rest(here, started, capsys):
    assert run("--dry-run") == 0
    first, second = (shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines())
    assert not (here / "out").exists()
    assert support.command("ppo", *first) == 0
    with support.at_step(32, support.crash), pytest.raises(support.Crash):
        support.command("ppo", *second)
    capsys.readouterr()

    assert run("--dry-run") == 0
    assert shlex.split(capsys.readouterr().out)[2:] == second
    assert run() == 0
    messages = capsys.readouterr().err
    assert "1 of 2 runs are finished" in messages and "seed2 at step 32" in messages
    assert run() == 0
    assert started == [2]


def test_results_from_other_flags_are_refused_and_more_seeds_are_not(here, started, capsys):
    assert run() == 0
    before = support.contents(here / "out")
    (here / "suite.toml").write_text(SUITE + "flags = { epochs = 3 }")
    assert run() == 2
    assert "seed1 was run with --epochs 1 (2 runs differ" in capsys.readouterr().err
    assert support.contents(here / "out") == before
    (here / "suite.toml").write_text(SUITE + "seeds = [1, 2, 3]")
    assert run() == 0
    assert started == [1, 2, 3]


@pytest.mark.parametrize("key", ["source_hash", "resumed_source_hash"])
def test_results_from_other_source_are_refused(here, started, capsys, key):
    assert run() == 0
    path = here / FOLDER.format(2) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: "other"}))
    assert run() == 2
    assert "seed2 was run with another version of ppo.py" in capsys.readouterr().err


def test_a_typo_in_the_last_entry_stops_the_first(here, started, capsys):
    (here / "suite.toml").write_text(SUITE + '[late]\nscript = "ppo"\nenv = "Nothing-v0"')
    assert run() == 2
    assert "suite.toml: [late]: cannot make Nothing-v0" in capsys.readouterr().err
    assert not started and not (here / "out").exists()


def test_only_chooses_entries_by_pattern(here, capsys):
    more = '[fast]\nscript = "ppo"\nflags.lr = 1\n[faster]\nscript = "ppo"\nflags.lr = 2'
    (here / "suite.toml").write_text("measured = false" + SUITE + more)
    assert run("--dry-run", "--only", "fast*") == 0
    output = capsys.readouterr()
    assert [line.split("/")[-3] for line in output.out.splitlines()] == ["fast", "fast", "faster", "faster"]
    assert "marked as not measured" in output.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--only pppo", "did you mean ppo?"),
        ("--jobs 0", "--jobs must be at least 1"),
        ("--partition gpu", "need --slurm"),
        ("--slurm --time 2", "--time must be at least 3"),
        ("--slurm --dry-run --gpus 1", 'add device = "cuda"'),
        ("--out suite.toml/out", "cannot write to suite.toml/out"),
    ],
)
def test_bad_options_are_refused(started, capsys, flags, message):
    assert run(*flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not started


def test_a_failed_run_sets_the_status_and_does_not_stop_the_rest(here, capsys):
    with stand_in(FAIL, FINISH):
        assert run("--jobs", "1") == 1
    messages = capsys.readouterr().err
    assert f"seed 1 failed with status 1; see {FOLDER.format(1)}.log\n  out of luck" in messages
    assert "seed 2 finished" in messages and "1 of 2 runs failed" in messages


@pytest.mark.parametrize(("at_once", "tries", "status"), [("2", 1000, 0), ("1", 30, 1)])
def test_jobs_sets_how_many_run_at_once(at_once, tries, status):
    finish_if_the_other_starts = f"""for _ in range({tries}):
        time.sleep(0.01)
        if folder.with_name("seed2").exists():
            {FINISH}
            break"""
    with stand_in(finish_if_the_other_starts, FINISH):
        assert run("--jobs", at_once) == status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_runs_save_and_starts_no_more(here, number):
    handler = signal.getsignal(number)
    with stand_in(f"os.kill(os.getppid(), {int(number)}); train()", FINISH):
        assert run("--jobs", "1") == 128 + number
    assert (here / FOLDER.format(1) / "last.pt").exists()
    assert not (here / FOLDER.format(2)).exists()
    assert signal.getsignal(number) is handler


def test_a_run_saves_and_stops_when_its_sweep_is_killed(here):
    (here / "script.py").write_text(PRELUDE + "os.kill(os.getppid(), signal.SIGKILL); train()")
    starter = (  # as processes.start does, without the seconds that its imports take
        "import subprocess, sys\n"
        "subprocess.Popen([sys.executable, *sys.argv[1:]], stdin=subprocess.PIPE).wait()"
    )
    command = [sys.executable, "-c", starter, processes.TETHER, "script.py", "run"]
    done = subprocess.run(command, stdout=subprocess.PIPE)  # which reads until the run, too, has ended
    assert done.returncode == -signal.SIGKILL
    assert (here / "run" / "last.pt").exists()


def test_stopping_does_not_need_terminate_which_kills_on_windows(here, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
    with stand_in("os.kill(os.getppid(), signal.SIGINT); train()"):
        assert run("--jobs", "1") == 130
    assert (here / FOLDER.format(1) / "last.pt").exists()


def test_a_script_finds_its_own_modules_and_an_empty_input(here):
    (here / "mine").mkdir()
    (here / "mine" / "words.py").write_text("MINE = 'mine'")
    (here / "mine" / "script.py").write_text("import sys, words; print(words.MINE, sys.argv, [*sys.stdin])")
    child = processes.start([sys.executable, "mine/script.py", "--lr", "1"], here / "log")
    assert child.wait() == 0
    processes.release(child)
    assert (here / "log").read_text() == "mine ['mine/script.py', '--lr', '1'] []\n"


def test_flags_that_do_not_affect_learning_may_change(here, started, capsys):
    (here / "suite.toml").write_text(SUITE + "flags = { log_every = 7 }")
    with support.at_step(32, support.crash), pytest.raises(support.Crash):
        run()
    (here / "suite.toml").write_text(SUITE + "flags = { checkpoint_every = 32 }")
    assert run() == 0
    assert "seed1 at step 32" in capsys.readouterr().err
    resumed, new = (support.read_json(here / FOLDER.format(seed) / "config.json")["args"] for seed in (1, 2))
    assert resumed == new | {"seed": 1} and new["log_every"] != 7

    (here / "suite.toml").write_text(SUITE)
    assert run() == 0
    assert "kept as they are, though the suite now changes --checkpoint-every" in capsys.readouterr().err
    assert started == [1, 1, 2]


def test_a_preset_fills_in_what_the_suite_leaves_out_and_the_run_is_known_again(here, started):
    ppo = support.script("ppo").Args
    assert ppo.PRESETS["mujoco"]["lr"] != ppo().lr
    (here / "suite.toml").write_text(SUITE + f'seeds = [1]\nflags = {{ preset = "mujoco", lr = {ppo().lr} }}')
    [job] = planned()
    assert (job.args["lr"], job.args["batch_size"]) == (ppo().lr, ppo.PRESETS["mujoco"]["batch_size"])
    assert run() == run() == 0 and started == [1]
    assert job.args == job.args | support.read_json(job.folder / "config.json")["args"]


def test_a_folder_of_the_release_is_refused_by_name(here, capsys):
    with tarfile.open(support.ROOT / "tests/released/format-1/runs.tar.xz") as tar:
        tar.extractall(here / "old", filter="data")
    shutil.copytree(here / "old/ppo", here / FOLDER.format(1))
    assert run("--dry-run") == 2
    assert "seed1 was run with another version of ppo.py" in capsys.readouterr().err


def test_only_takes_a_grids_name_or_a_variants(here, capsys):
    (here / "suite.toml").write_text(SUITE + "seeds = [1]\ngrid.lr = [0.1, 0.2]")
    for pattern, expected in {"ppo": ["ppo+lr=0.1", "ppo+lr=0.2"], "*=0.2": ["ppo+lr=0.2"]}.items():
        assert run("--dry-run", "--only", pattern) == 0
        assert [line.split("/")[-3] for line in capsys.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize("flags", ["eval_stochastic = true", "stop_at_return = 5, eval_episodes = 1"])
def test_a_run_that_was_scored_another_way_is_not_taken_for_done(here, started, flags):
    (here / "suite.toml").write_text(SUITE + f"seeds = [1]\nflags = {{ {flags} }}")
    assert run() == 0
    (here / "suite.toml").write_text(SUITE + "seeds = [1]")
    assert run() == 2


def test_a_reader_who_leaves_early_causes_no_traceback(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert run("--dry-run") == 0


def test_a_whole_number_is_typed_as_one(here, capsys):
    (here / "suite.toml").write_text(SUITE + "flags = { total_steps = 1.6e4, hidden = [1e1], lr = 1e-05 }")
    assert run("--dry-run") == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("--total-steps 16000 ", "--hidden 10 ", "--lr 1e-05 "))


def test_a_run_whose_folder_is_still_in_use_is_tried_again(here, monkeypatch):
    monkeypatch.setattr(pool, "PAUSES", (0, 0))
    locked_twice = f"""with open(folder / "tries", "a") as tries:
        if tries.write("x") and tries.tell() < 3:
            raise TimeoutError\n{FINISH}"""
    with stand_in(locked_twice, "open(folder / 'tries', 'a').write('x'); " + FAIL):
        assert run() == 1
    assert (here / FOLDER.format(1) / "result.json").exists()
    assert [(here / FOLDER.format(seed) / "tries").read_text() for seed in (1, 2)] == ["xxx", "x"]


def test_parallel_envs_need_no_fork(here, monkeypatch):
    monkeypatch.delattr(os, "fork")
    (here / "sitecustomize.py").write_text("import os; del os.fork")
    (here / "own_envs.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    monkeypatch.setenv("PYTHONPATH", str(here), prepend=os.pathsep)
    (here / "suite.toml").write_text(SUITE + 'env = "own_envs:make"\nseeds = [1]\nflags.parallel_envs = true')
    assert run() == 0
    assert support.read_json(here / "out/ppo/own_envs-make/seed1/result.json")["steps"] == 64


# Records ----------------------------------------------------------------------------------------------------


def test_a_run_is_recorded_as_it_finishes_and_then_skipped(here, started, capsys):
    assert run() == 0
    (here / "suite.toml").write_text(SUITE + "seeds = [1, 2, 3]")
    assert run("--results", "results") == 0
    assert [support.read_json(here / RECORD.format(n))["result"]["seed"] for n in (1, 2, 3)] == [1, 2, 3]

    shutil.rmtree(here / "out")
    (here / "suite.toml").write_text(SUITE + "seeds = [1, 2, 4]\nflags.log_every = 7")
    assert run("--results", "results") == 0
    assert "in results: 2 of [ppo] with another --log-every.\n2 of 3 runs are" in capsys.readouterr().err
    assert started == [1, 2, 3, 4]


def test_a_record_of_other_flags_is_refused_and_kept(here, started, capsys):
    assert run("--results", "results") == 0
    before = support.contents(here / "results")
    (here / "suite.toml").write_text(SUITE + "flags.epochs = 3")
    assert run("--results", "results", "--out", "other") == 2
    assert "seed1.record.json was run with --epochs 1 (2 runs differ" in capsys.readouterr().err
    assert support.contents(here / "results") == before


def test_a_record_from_before_a_flag_existed_counts_until_the_suite_sets_it(here, started, capsys):
    assert run("--results", "results") == 0
    record = support.read_json(here / RECORD.format(1))
    del record["config"]["args"]["gamma"]
    record["config"]["source_hash"] = "older"
    (here / RECORD.format(1)).write_text(json.dumps(record))
    assert run("--results", "results") == 0
    assert "1 of [ppo] from other code, 1 of [ppo]." in capsys.readouterr().err
    (here / "suite.toml").write_text(SUITE + "flags.gamma = 0.5")
    assert run("--results", "results") == 2
    assert "seed1.record.json was run with --gamma 0.99" in capsys.readouterr().err


@pytest.mark.parametrize("finished", [True, False])
def test_half_a_line_of_starts_is_mended(here, started, finished):
    if finished:
        assert run() == 0
    else:
        with support.at_step(32, support.crash), pytest.raises(support.Crash):
            run()
    path = (here / FOLDER.format(1)).with_suffix(".jsonl")
    path.write_bytes(path.read_bytes()[:40])
    assert run("--results", "results") == 0
    [start] = support.read_json(here / RECORD.format(1))["starts"]
    assert start["entry"] == "ppo" and (start["hardware"] == "not recorded") == finished


@pytest.mark.parametrize("size", [0, 60])
def test_a_result_that_was_cut_is_made_again(here, started, size):
    (here / "suite.toml").write_text(SUITE + "seeds = [1]\nflags.eval_episodes = 2")
    assert run() == 0
    path = here / FOLDER.format(1) / "result.json"
    whole = support.read_json(path)
    path.write_bytes(path.read_bytes()[:size])
    assert run("--results", "results") == 0
    assert support.read_json(path) == whole == support.read_json(here / RECORD.format(1))["result"]
