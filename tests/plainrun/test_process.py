"""Scripts as real processes: signals, kill -9, a shared folder, a full disk, pipes and terminals."""

import contextlib
import fcntl
import functools
import itertools
import multiprocessing
import os
import pty
import resource
import runpy
import shlex
import signal
import struct
import sys
import termios
from multiprocessing.connection import Connection
from unittest import mock

import pytest
import support
import torch
from support import ROOT, SCRIPTS, checkpoint, outcome, sampled, tiny_env, typed_walk, walk

import common
from plainrun.files import write_atomically

# Children are forked from a server that has done the imports, which would otherwise take seconds each time.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["torch._dynamo", "gymnasium", "tyro", "pytest", support.EventAccumulator.__module__]
)
SAVING = {"checkpoint_every": 32, "log_every": 16, "eval_every": 32, "eval_episodes": 1}


def child(argv, output, step, action, prepare):
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    sys.argv = argv
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    if prepare:
        prepare()
    with support.at_step(step, action) if action else contextlib.nullcontext():
        runpy.run_path(argv[0], run_name="__main__")


def run(name, arguments, step=0, action=None, ends=os.pipe, prepare=None):
    """Run a script in a process of its own, which calls `action` at `step`. Gives its status and output."""
    reader, writer = ends()
    with Connection(writer) as output:
        argv = [str(ROOT / "algos" / f"{name}.py"), *arguments]
        process = processes.Process(target=child, args=(argv, output, step, action, prepare))
        process.start()
    process.join(120)
    if hung := process.is_alive():
        process.kill()
    text = b""
    with (
        open(reader, "rb", buffering=0) as file,
        contextlib.suppress(OSError),
    ):  # a terminal ends with an error
        while chunk := file.read(4096):
            text += chunk
    assert not hung, text.decode()
    return process.exitcode, text.decode()


def send(*numbers):
    for number in numbers:
        signal.raise_signal(number)


def die_in_the_next_save():
    save = torch.save

    def half(content, file):
        save(content, file)
        if "state" in content:
            file.truncate(file.tell() // 2)
            send(signal.SIGKILL)

    mock.patch("torch.save", half).start()


def assert_same_as_uninterrupted(name, folder):
    whole = walk(name, folder.with_name("whole"), **SAVING)
    assert outcome(folder) == outcome(whole)
    assert support.untimed_rows(folder / "eval.csv") == support.untimed_rows(whole / "eval.csv")
    assert support.steps_on_curves(folder) == support.steps_on_curves(whole)
    assert not list(folder.glob("*.partial"))


@sampled(SCRIPTS, quick=["ppo", "rainbow", "sac"])
def test_the_same_command_continues_after_kill_9_even_in_a_save(name, folder):
    flags = typed_walk(name, folder, **SAVING)
    assert run(name, flags, 48, functools.partial(send, signal.SIGKILL))[0] == -signal.SIGKILL
    saved = checkpoint(folder)["step"]
    assert run(name, flags, 48, die_in_the_next_save)[0] == -signal.SIGKILL
    assert 32 <= checkpoint(folder)["step"] == saved < 64
    assert support.command(name, *flags) == 0
    assert_same_as_uninterrupted(name, folder)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)]
)
def test_a_signal_saves_and_prints_a_command_that_resumes(number, status, tmp_path):
    folder = tmp_path / "a run"
    code, output = run("dqn", typed_walk("dqn", folder, **SAVING), 40, functools.partial(send, number))
    assert code == status and checkpoint(folder)["step"] == 42 and not (folder / "result.json").exists()
    program, path, *flags = shlex.split(output.splitlines()[-1])
    assert program == "python" and os.path.samefile(path, ROOT / "algos" / "dqn.py")
    assert support.command("dqn", *flags) == 0
    assert outcome(folder) == outcome(walk("dqn", tmp_path / "whole"))


def test_sighup_stays_ignored_under_nohup(folder):
    nohup = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    code, _ = run("ppo", typed_walk("ppo", folder), 48, functools.partial(send, signal.SIGHUP), prepare=nohup)
    assert code == 0 and checkpoint(folder)["step"] == 96


def send_in_evaluation(count, number):
    """From now on, the `count`th evaluation gets this signal. If it goes on, the status is 99."""
    calls = itertools.count(1)

    def signalled(policy):  # each evaluation has one episode, which starts by resetting the policy
        if next(calls) == count:
            send(number)
            os._exit(99)

    mock.patch.object(common.Policy, "reset", signalled).start()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.parametrize(("count", "step"), [(1, 32), (3, 96), (4, 96)], ids=["first", "last", "reported"])
def test_a_signal_ends_an_evaluation_which_the_resume_repeats(number, status, count, step, folder):
    flags = SAVING | {"checkpoint_every": 0}
    typed = typed_walk("ppo", folder, **flags)
    code, output = run("ppo", typed, 0, functools.partial(send_in_evaluation, count, number))
    assert code == status and "Traceback" not in output
    assert checkpoint(folder)["step"] == step and not (folder / "result.json").exists()
    assert support.command("ppo", *typed) == 0
    assert_same_as_uninterrupted("ppo", folder)
    best, expected = (checkpoint(path, "best.pt") for path in (folder, folder.with_name("whole")))
    assert (best["step"], best["eval_return"]) == (expected["step"], expected["eval_return"])


def lose_the_reader(*streams):
    reader, writer = os.pipe()
    os.close(reader)
    for stream in streams:
        os.dup2(writer, stream)


@pytest.mark.parametrize("streams", [(1,), (1, 2)], ids=["| head", "2>&1 | head"])
def test_a_reader_who_leaves_does_not_end_training(streams, folder):
    flags = typed_walk("dqn", folder, log_every=1, learning_starts=1000)
    code, output = run("dqn", flags, 20, functools.partial(lose_the_reader, *streams))
    assert code == 0 and "Error" not in output and (folder / "result.json").exists()


def close_the_terminal():
    ours, theirs = terminal()
    os.close(ours)
    for stream in (1, 2):
        os.dup2(theirs, stream)
    send(signal.SIGHUP)


def test_a_terminal_that_is_closed_leaves_a_saved_run(folder):
    code, _ = run("dqn", typed_walk("dqn", folder, log_every=1), 40, close_the_terminal, ends=terminal)
    assert code == 129 and checkpoint(folder)["step"] == 42


def test_a_second_ctrl_c_stops_at_once(folder):
    twice = functools.partial(send, signal.SIGINT, signal.SIGINT)
    code, output = run("ppo", typed_walk("ppo", folder, **SAVING), 48, twice)
    assert code == 130 and checkpoint(folder)["step"] == 32 and "Traceback" not in output


def test_a_folder_in_use_is_refused_and_its_run_goes_on(folder):
    answers = []
    with support.at_step(48, lambda: answers.extend(run("ppo", typed_walk("ppo", folder, **SAVING)))):
        walk("ppo", folder, **SAVING)
    assert answers[0] == 2 and "in use" in answers[1] and len(answers[1].splitlines()) == 1
    assert_same_as_uninterrupted("ppo", folder)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("size", [10_000, 0], ids=["room for the logs", "no room at all"])
def test_a_full_disk_leaves_the_previous_checkpoint(size, folder):
    code, output = run("ppo", typed_walk("ppo", folder, **SAVING), 32, functools.partial(limit_files, size))
    assert code == 1 and "File too large" in output and checkpoint(folder)["step"] == 32
    assert_same_as_uninterrupted("ppo", support.resume("ppo", folder))
    assert "Traceback" not in output, output


def test_a_failed_write_gives_the_systems_reason_wherever_the_disk_fills(tmp_path):
    path, tensors = tmp_path / "last.pt", [torch.zeros(size) for size in (10, 3000, 10, 500, 10)]
    save = functools.partial(torch.save, tensors)
    write_atomically(path, save)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in range(0, len(before), 100):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(common.RunFailed, match="File too large"):
                write_atomically(path, save)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_disk_that_only_the_curves_have_filled_stops_the_run(folder):
    flags = typed_walk("ppo", folder, **tiny_env("ppo", "Match"), total_steps=20_000, rollout_steps=500)
    code, output = run("ppo", [*flags, "--batch-size", "1000"], 0, functools.partial(limit_files, 60_000))
    assert code == 1 and "File too large" in output and "Traceback" not in output, output


def test_a_pipe_gets_a_few_plain_lines(folder):
    code, output = run("dqn", typed_walk("dqn", folder, log_every=1, eval_episodes=1))
    lines = output.splitlines()
    assert (
        code == 0 and sum(line.startswith("step ") for line in lines) == 5 and not set(output) & set("\r\x1b")
    )
    assert lines[1].startswith("step ") and "steps/s" in lines[1]
    assert all(part in "\n".join(lines[-4:]) for part in ("Final return", str(folder), "evaluate.py"))


def terminal():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    return ours, theirs


def test_a_terminal_gets_a_bar_with_return_speed_and_time_left(folder):
    code, output = run("ppo", typed_walk("ppo", folder), ends=terminal)
    bar = next(line for line in output.splitlines() if "100%|" in line)
    assert code == 0 and all(part in bar for part in ("return", "step", "<00:00"))
    assert "step 96 of 96" not in output and f"Saved in {folder}" in output
