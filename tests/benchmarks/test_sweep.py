"""benchmarks/sweep.py: skipping, resuming, failures, signals and Slurm.

Importing torch takes seconds, so most runs are in this process, or are small programs that stand in for one.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import support

from benchmarks import evaluate, sweep
from benchmarks.formats.suite import read as read_suite
from benchmarks.sweeping import jobs, planning, processes
from benchmarks.sweeping.slurm import SlurmTask
from plainrun.errors import RunFailed

SUITE = """
env = "CartPole-v1"
seeds = [1, 2]

[flags]
total_steps = 64
num_envs = 2
rollout_steps = 8
epochs = 1
hidden = [8]
eval_episodes = 0
checkpoint_every = 16

[ppo]
"""
FOLDER = "out/ppo/CartPole-v1/seed{}"

# Programs for `stand_in`. One that is given SIGTERM saves and exits, as a script does.
PRELUDE = """
import os, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[1])
folder.mkdir(exist_ok=True)
def save(*_):
    (folder / "last.pt").touch()
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
def train():
    for _ in range(3000):
        time.sleep(0.01)
"""
FINISH = "(folder / 'result.json').touch()"
FAIL = "sys.exit('out of luck')"
WARN = "os.kill(os.getpid(), signal.SIGUSR2); os.kill(os.getppid(), signal.SIGUSR2); train()"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "POLL_SECONDS", 0.01)
    (tmp_path / "suite.toml").write_text(SUITE)
    return tmp_path


@pytest.fixture
def started(monkeypatch):
    """Runs each job's command in this process, and lists the seeds."""
    seeds = []

    def start(command, log):
        seeds.append(int(command[command.index("--seed") + 1]))
        log.touch()
        status = support.command(Path(command[1]).stem, *command[2:])
        return mock.Mock(poll=lambda: status, returncode=status)

    monkeypatch.setattr(processes, "start", start)
    return seeds


def stand_in(*programs):
    """Seed n runs the nth of these programs in place of its script."""

    def command(job):
        program = Path(f"stand_in_{job.args['seed']}.py")
        program.write_text(PRELUDE + programs[job.args["seed"] - 1])
        return [sys.executable, str(program), str(job.folder)]

    return mock.patch.object(jobs.Job, "command", property(command))


def run(*flags):
    argv = ["sweep.py", "suite.toml", "--out", "out", *flags]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as stop:
        sweep.main()
    return stop.value.code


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
    assert "seed2 was run with another version of ppo.py or common.py" in capsys.readouterr().err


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
    [job] = planning.plan([*read_suite(here / "suite.toml").entries.values()], here, here / "out", True)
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


# Records ----------------------------------------------------------------------------------------------------

RECORD = "results/records/ppo/CartPole-v1/seed{}.record.json"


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
    assert "seed1.record.json was run with no --gamma" in capsys.readouterr().err


# Datasets ---------------------------------------------------------------------------------------------------

CLONING = """
env = "CartPole-v1"
flags = { total_steps = 64, hidden = [8], eval_episodes = 0 }

[bc]
seeds = [5]
dataset = [
  { entry = "ppo", seed = 2, episodes = 2 },
  { entry = "ppo", seed = 2, checkpoint = "step-20.pt", episodes = 3, epsilon = 0.5 },
]

[ppo]
seeds = [1, 2]
flags = { num_envs = 2, rollout_steps = 8, epochs = 1, keep_every = 20, lr = 0.1 }
"""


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


# Slurm ------------------------------------------------------------------------------------------------------


@pytest.fixture
def slurm(here, monkeypatch):
    """Puts stand-ins for Slurm's commands on the PATH, and returns the function that rewrites one."""
    pytest.importorskip("submitit")
    (here / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{here / 'bin'}{os.pathsep}{os.environ['PATH']}")

    def write(name, code):
        (here / "bin" / name).write_text(f"#!/bin/sh\n{code}\n")
        (here / "bin" / name).chmod(0o755)

    write("srun", "")
    write("squeue", "")
    write("sbatch", 'cp "$1" submitted.sh; echo Submitted batch job 42')
    return write


def test_the_unfinished_runs_become_one_array(here, slurm, capsys):
    from submitit.core.utils import DelayedSubmission

    (here / "suite.toml").write_text(SUITE + 'seeds = [1, 2, 3, 4]\nflags.device = "cuda"')
    (here / FOLDER.format(1)).mkdir(parents=True)
    (here / FOLDER.format(1) / "result.json").touch()
    assert run(*shlex.split("--slurm --partition big --time 30 --cpus 3 --gpus 1 --jobs 2")) == 0
    assert "Submitted job 42" in capsys.readouterr().out
    lines = (here / "submitted.sh").read_text().splitlines()
    for option in ("array=0-2%2", "partition=big", "time=30", "cpus-per-task=3", "gpus-per-node=1"):
        assert f"#SBATCH --{option}" in lines
    tasks = [DelayedSubmission.load(path) for path in sorted(here.glob("out/slurm.logs/42_*_submitted.pkl"))]
    assert [task.args[0].args["seed"] for task in tasks] == [2, 3, 4]
    assert tasks[0].function.checkpoint(*tasks[0].args).args == tasks[0].args


NUMBERED = 'n=$(ls job*.sh 2>/dev/null | wc -l); n=$((n + 1)); cp "$1" job$n.sh; echo Submitted batch job $n'


def options(here, *names):
    """For each job that NUMBERED took, the lines that set these options."""
    jobs_lines = [path.read_text().splitlines() for path in sorted(here.glob("job*.sh"))]
    starts = tuple(f"#SBATCH --{name}" for name in names)
    return [[line.split("--")[1] for line in lines if line.startswith(starts)] for lines in jobs_lines]


def test_many_runs_become_several_arrays_which_take_turns_under_jobs(here, slurm, monkeypatch):
    slurm("sbatch", NUMBERED)
    monkeypatch.setattr("benchmarks.sweeping.slurm.LARGEST_ARRAY", 3)
    (here / "suite.toml").write_text(SUITE + "seeds = [1, 2, 3, 4, 5]")
    assert run("--slurm") == run("--slurm", "--jobs", "2") == 0
    assert options(here, "array", "dependency", "requeue") == [
        ["array=0-2%3", "requeue"],
        ["array=0-1%2", "requeue"],
        ["array=0-2%2", "requeue"],
        ["array=0-1%2", "dependency=afterany:3", "requeue"],
    ]


def test_a_dataset_is_a_job_between_its_sources_and_its_runs(here, slurm):
    slurm("sbatch", NUMBERED)
    (here / "suite.toml").write_text(CLONING)
    assert run("--slurm") == 0
    expected = [["array=0-1%2"], ["dependency=afterany:1"], ["dependency=afterany:2"]]
    assert options(here, "array", "dependency") == expected


@pytest.mark.parametrize(("flags", "seen"), [("", "old,5,"), ("--partition big --time 30", ",,")])
def test_an_exported_setting_does_not_beat_a_typed_one(here, slurm, monkeypatch, flags, seen):
    slurm("sbatch", "echo $SBATCH_PARTITION,$SBATCH_TIMELIMIT,$SBATCH_NO_REQUEUE > seen; echo job 42")
    for name, value in {"PARTITION": "old", "TIMELIMIT": "5", "NO_REQUEUE": "1"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    assert run("--slurm", *flags.split()) == 0
    assert (here / "seen").read_text().strip() == seen
    assert os.environ["SBATCH_PARTITION"] == "old"


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("squeue", "echo 41; echo 41", "wait, or run scancel 41\n"),
        ("squeue", "echo no controller >&2; exit 1", "Slurm does not answer: no controller"),
        ("sbatch", "echo invalid partition >&2; exit 1", "invalid partition\nCheck --partition"),
    ],
)
def test_slurms_refusals_are_passed_on(here, slurm, capsys, name, code, message):
    slurm(name, code)
    assert run("--slurm") == 2
    assert message in capsys.readouterr().err
    assert not (here / "submitted.sh").exists()


def test_a_machine_without_slurm_is_told_so(slurm, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert run("--slurm") == 2
    assert "use a login node" in capsys.readouterr().err


@pytest.fixture
def node(here):
    """A job, and for each SIGUSR2 that reaches submitit's handler, whether the run had saved by then."""
    job = jobs.Job(
        "ppo", here / "ppo.py", "", {}, {"env": "E", "seed": 1, "device": "cpu"}, here / "seed1", ""
    )
    requeues = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: requeues.append((job.folder / "last.pt").exists()))
    yield SimpleNamespace(job=job, requeues=requeues)
    signal.signal(signal.SIGUSR2, previous)


def test_a_finished_run_is_not_requeued(node):
    with stand_in(FINISH):
        SlurmTask(None)(node.job)
    assert not node.requeues


def test_a_node_records_its_run(here, started):
    job, _ = planning.plan([*read_suite(here / "suite.toml").entries.values()], here, here / "out", True)
    SlurmTask(here / "results")(job)
    assert support.read_json(here / RECORD.format(1))["result"]["steps"] == 64


def test_a_failed_run_fails_its_job_and_is_not_requeued(node):
    with stand_in(FAIL), pytest.raises(RunFailed, match="out of luck"):
        SlurmTask(None)(node.job)
    assert not node.requeues


def test_the_warning_of_the_time_limit_saves_and_then_requeues(node):
    with stand_in(WARN), pytest.raises(RunFailed):  # submitit's own handler would have exited
        SlurmTask(None)(node.job)
    assert node.requeues == [True]


def test_a_run_that_exits_on_sigterm_is_requeued_by_the_warning_that_follows(node):
    def warn_after_the_save():
        for _ in range(1000):
            time.sleep(0.01)
            if (node.job.folder / "last.pt").exists():
                break
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGUSR2)

    with ThreadPoolExecutor() as pool, stand_in("save()"):
        pool.submit(warn_after_the_save)
        with pytest.raises(RunFailed):
            SlurmTask(None)(node.job)
        assert node.requeues == [True]
