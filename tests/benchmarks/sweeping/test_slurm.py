"""benchmarks/sweeping/slurm.py, with the real submitit and stand-ins for Slurm's commands."""

import os
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import support
from stand_ins import (
    CLONING,
    FAIL,
    FINISH,
    FOLDER,
    RECORD,
    RESULT,
    SUITE,
    in_this_process,
    planned,
    run,
    stand_in,
)

from benchmarks.sweeping.slurm import SlurmTask
from plainrun.errors import RunFailed

submitit = pytest.importorskip("submitit")

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def slurm(here, monkeypatch):
    """Puts stand-ins for Slurm's commands on the PATH, and returns the function that rewrites one."""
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
    (here / FOLDER.format(1) / "result.json").write_text(RESULT)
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


def test_a_warning_signal_that_does_not_exist_is_refused(here, slurm, monkeypatch, capsys):
    monkeypatch.setattr(submitit.JobEnvironment, "USR_SIG", "SIGUSR1")
    assert run("--slurm") == 2
    assert "SUBMITIT_PREEMPT_SIGNAL" in capsys.readouterr().err and not (here / "submitted.sh").exists()


def test_a_machine_without_slurm_is_told_so(slurm, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert run("--slurm") == 2
    assert "use a login node" in capsys.readouterr().err


@pytest.fixture(params=["USR2", "USR1"])
def node(request, monkeypatch):
    """A job, and for each warning that reaches submitit's handler, whether the run had saved by then."""
    monkeypatch.setattr(submitit.JobEnvironment, "USR_SIG", request.param)  # from SUBMITIT_PREEMPT_SIGNAL
    warning = submitit.JobEnvironment._usr_sig()
    job, _ = planned()
    requeues = []
    previous = signal.signal(warning, lambda *_: requeues.append((job.folder / "last.pt").exists()))
    yield SimpleNamespace(job=job, requeues=requeues, warning=int(warning))
    signal.signal(warning, previous)


def test_a_finished_run_is_not_requeued(node):
    with stand_in(FINISH):
        SlurmTask(None)(node.job)
    assert not node.requeues


def test_a_node_records_its_run(here, monkeypatch):
    in_this_process(monkeypatch)
    job, _ = planned()
    SlurmTask(here / "results")(job)
    assert support.read_json(here / RECORD.format(1))["result"]["steps"] == 64


def test_a_failed_run_fails_its_job_and_is_not_requeued(node):
    with stand_in(FAIL), pytest.raises(RunFailed, match="out of luck"):
        SlurmTask(None)(node.job)
    assert not node.requeues


def test_the_warning_of_the_time_limit_saves_and_then_requeues(node):
    warn = f"os.kill(os.getpid(), {node.warning}); os.kill(os.getppid(), {node.warning}); train()"
    with stand_in(warn), pytest.raises(RunFailed):  # submitit's own handler would have exited
        SlurmTask(None)(node.job)
    assert node.requeues == [True]


def test_a_run_that_exits_on_sigterm_is_requeued_by_the_warning_that_follows(node):
    def warn_after_the_save():
        for _ in range(1000):
            time.sleep(0.01)
            if (node.job.folder / "last.pt").exists():
                break
        time.sleep(0.3)
        os.kill(os.getpid(), node.warning)

    with ThreadPoolExecutor() as pool, stand_in("save()"):
        pool.submit(warn_after_the_save)
        with pytest.raises(RunFailed):
            SlurmTask(None)(node.job)
        assert node.requeues == [True]
