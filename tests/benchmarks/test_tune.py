"""benchmarks/tune.py and search.py. Most runs are made up, with a score that is known for each setting."""

import json
import math
import shlex
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import filelock
import pytest
import support

from benchmarks import tune
from benchmarks.sweeping import jobs, planning, processes, search

optuna = pytest.importorskip("optuna")

TOP = """
script = "ppo"
env = "CartPole-v1"
seeds = [1, 2]
test_seeds = [8, 9]
flags = { total_steps = 32, num_envs = 2, rollout_steps = 8, eval_episodes = 1 }
"""
LR = "[ranges]\nlr = { low = 1e-4, high = 1e-1, log = true }\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "POLL_SECONDS", 0)
    (tmp_path / "search.toml").write_text(TOP + LR)
    return tmp_path


def run(*flags):
    argv = ["tune.py", "search.toml", "--out", "out", "--jobs", "1", *map(str, flags)]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as stop:
        tune.main()
    return stop.value.code


def known_score(lr, seed):
    return seed - 100 * abs(math.log10(lr) + 1.5)


class MadeUp:
    """Takes the place of training. `fate` may decide that a run does not finish."""

    def __init__(self):
        self.started, self.fate = [], lambda job: True

    def start(self, job):
        self.started.append((job.entry, job.args["seed"], job.args["lr"]))
        job.folder.mkdir(parents=True, exist_ok=True)
        job.log.write_text("out of luck")
        config = {"format": 1, "algo": "ppo", "args": job.args, "source_hash": job.source_hash}
        (job.folder / "config.json").write_text(json.dumps(config))
        if self.fate(job):
            score = known_score(job.args["lr"], job.args["seed"])
            result = {"steps": 32, "train_seconds": 1, "eval_return_mean": score}
            (job.folder / "result.json").write_text(json.dumps(result))
        return mock.Mock(poll=lambda: 1, returncode=1)

    def trials(self):
        """Each trial's rate, and the seeds that it ran."""
        found = {}
        for entry, seed, lr in self.started:
            if entry.startswith("trial"):
                found.setdefault(lr, []).append(seed)
        return found


@pytest.fixture
def runs(monkeypatch):
    made_up = MadeUp()
    monkeypatch.setattr(jobs.Job, "start", lambda job: made_up.start(job))
    monkeypatch.setattr(planning, "rehearse", lambda *_: None)  # it takes most of a made-up trial's time
    return made_up


def test_the_best_setting_and_the_defaults_are_scored_on_new_seeds(runs, capsys):
    assert run("--trials", 8, "--jobs", 2) == 0
    trials, output = runs.trials(), capsys.readouterr().out
    best = max(trials, key=lambda lr: known_score(lr, 0))
    assert len(trials) == 8 and all(1e-4 <= lr <= 0.1 for lr in trials)
    for label, lr in {"defaults": support.script("ppo").Args().lr, "tuned   ": best}.items():
        scores = known_score(lr, 8.5), known_score(lr, 8), known_score(lr, 9)
        assert "{} mean {:.1f} of {:.1f}, {:.1f}\n".format(label, *scores) in output
    assert output.endswith(f"--eval-episodes 1 --lr {best}\n") and "did not beat" not in output


def test_a_trial_below_the_median_runs_only_one_seed(runs):
    assert run("--trials", 9) == 0
    completed = []
    for lr, seeds in runs.trials().items():
        poor = len(completed) >= 3 and known_score(lr, 1) < tune.statistics.median(completed)
        assert seeds == ([1] if poor else [1, 2])
        completed += [] if poor else [known_score(lr, 1)]
    assert len(completed) < 9


@pytest.mark.parametrize("killed", [False, True])
def test_the_same_command_goes_on_with_the_run_that_was_stopped(here, runs, killed):
    runs.fate = lambda job: len(runs.started) < 4 or (support.crash() if killed else signal.raise_signal(2))
    if killed:
        with pytest.raises(support.Crash):
            run("--trials", 3)
        (here / "out" / "trials.journal.lock").touch()
    else:
        assert run("--trials", 3) == 130
    runs.fate = lambda job: True
    assert run("--trials", 3) == 0
    assert runs.started[4] == runs.started[3]
    assert list(runs.trials().values()) == [[1, 2], [1, 2, 2], [1, 2]]

    before = len(runs.started)
    assert run("--trials", 3) == 0 and len(runs.started) == before
    assert run("--trials", 4) == 0 and len(runs.trials()) == 4


def test_a_failed_trial_does_not_end_the_search(runs, capsys):
    runs.fate = lambda job: job.entry != "trial0"
    assert run("--trials", 1) == 1
    assert "out of luck" in capsys.readouterr().err
    assert run("--trials", 2) == 0
    assert "The best is trial1" in capsys.readouterr().out


def test_a_setting_that_comes_again_is_not_run_again(here, runs, capsys):
    (here / "search.toml").write_text(TOP + "ranges.lr = [1e-6, 1e-7]")
    assert run("--trials", 3) == 0
    assert all(seeds == [1, 2] for seeds in runs.trials().values())
    assert "tuning did not beat the defaults" in capsys.readouterr().out


@pytest.mark.parametrize(("old", "new", "part"), [("1e-1", "1", "ranges"), ("[1, 2]", "[3]", "seeds")])
def test_another_search_is_not_mixed_in(here, runs, capsys, old, new, part):
    assert run("--trials", 1) == 0
    (here / "search.toml").write_text((TOP + LR).replace(old, new))
    assert run() == 2
    assert f"after a change of {part}" in capsys.readouterr().err


def test_a_folder_in_use_or_damaged_is_refused(here, runs, capsys):
    (here / "out").mkdir()
    with filelock.FileLock(here / "out" / "search.lock"):
        assert run() == 2
    (here / "out" / "trials.journal").write_text("not\na journal\n")
    assert run() == 2
    messages = capsys.readouterr().err
    assert "another search is at work" in messages and "trials.journal is damaged" in messages


def test_a_copy_really_trains_with_each_kind_of_range_and_the_command_repeats_it(here, monkeypatch, capsys):
    def start(command, log):
        assert Path(command[1]) == here / "ppo.py"
        status = support.command("ppo", *command[2:])
        return mock.Mock(poll=lambda: status, returncode=status)

    monkeypatch.setattr(processes, "start", start)
    for name in ("algos/ppo.py", "common.py"):
        shutil.copy(support.ROOT / name, here)
    ranges = "epochs = { low = 1, high = 3 }\ngamma = { low = 0, high = 1 }\nhidden = [[4], [4, 5]]"
    (here / "search.toml").write_text(TOP.replace('"ppo"', '"dqn"') + LR + ranges)
    assert run("--trials", 1, "--script", "ppo.py") == 0
    python, script, *flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (python, script) == ("python", "ppo.py")
    assert support.command("ppo", *flags, "--seed", 8, "--run-dir", "again") == 0
    assert support.outcome(here / "again") == support.outcome(here / "out/test-trial0/CartPole-v1/seed8")
    args = support.read_json(here / "again" / "config.json")["args"]
    assert 0 < args["gamma"] < 1 and args["epochs"] in (1, 2, 3) and args["hidden"] in ([4], [4, 5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOP, "add a table [ranges]"),
        (TOP + "range.lr = [1, 2]", "did you mean ranges?"),
        (TOP + "ranges.gama = [0.5, 0.9]", "did you mean gamma?"),
        (TOP + "ranges.seed = [1, 2]", "take seed out"),
        (TOP + "ranges.num_envs = [1, 2]", "range of num_envs: it is also in flags"),
        (TOP + "ranges.lr = 0.1", "give a list of choices"),
        (TOP + "ranges.lr = [0.1, 1e-1]", "two or more different"),
        (TOP + "ranges.lr = { low = 0.1 }", "give two numbers"),
        (TOP + "ranges.lr = { min = 0.1, max = 1 }", "unknown key 'min'"),
        (TOP + "ranges.lr = { low = 1, high = 0.1 }", "low must be below high"),
        (TOP + "ranges.lr = { low = 0, high = 1, log = true }", "low must be above 0"),
        (TOP + "ranges.gamma = { low = 0.5, high = 2 }", "--gamma must be between 0 and 1"),
        (TOP + "ranges.epochs = { low = 0.5, high = 2 }", "epochs = 0.5 is not a valid value"),
        (TOP + "ranges.hidden = { low = 4, high = 8 }", "does not take one number"),
        (TOP + 'score = "last"\n' + LR, "did you mean last100?"),
        (TOP.replace("[8, 9]", "[2, 3]") + LR, "test_seeds must share none"),
        (TOP.replace("episodes = 1", "episodes = 0") + LR, "there is no evaluation"),
        (TOP.replace("CartPole", "CartPol") + LR, "cannot make CartPol-v1"),
        (TOP.replace('script = "ppo"', "") + LR, "script is missing"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(here, capsys, text, message):
    (here / "search.toml").write_text(text)
    assert run() == 2
    error = capsys.readouterr().err
    assert error.startswith("error: search.toml: ") and message in error
    assert not (here / "out").exists()


def test_the_seeds_to_test_on_follow_those_to_tune_on(here):
    (here / "search.toml").write_text('script = "ppo"\nenv = "CartPole-v1"\n' + LR)
    spec = search.read(here / "search.toml")
    assert (spec.entry.seeds, spec.test_seeds) == ([1, 2, 3], [4, 5, 6, 7, 8])
