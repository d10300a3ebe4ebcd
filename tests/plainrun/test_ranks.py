"""One run in several processes, on this machine's loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from support import ROOT, checkpoint, comparable, outcome, refusal, rows, script, tiny_flags, words

FLAGS = {"env": "tiny_envs:Walk", "anneal_lr": False, "eval_episodes": 1, "checkpoint_every": 64}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def launch():
    """Starts one process for each rank, with the variables that torchrun would set."""
    with contextlib.ExitStack() as cleanup:

        def start(*command, ranks=2):
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
            processes = []
            for rank in range(ranks):
                env = os.environ | shared | {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
                processes.append(subprocess.Popen([sys.executable, *command], cwd=ROOT / "tests", env=env))
                cleanup.enter_context(processes[-1])
                cleanup.callback(processes[-1].kill)
            return processes

        yield start


def ppo(folder, **flags):
    return ROOT / "algos" / "ppo.py", *words(tiny_flags("ppo", run_dir=folder, **FLAGS | flags))


def statuses(processes):
    return [process.wait(timeout=120) for process in processes]


def wait_for_a_save(folder, processes):
    while not ((folder / "last.pt").exists() and checkpoint(folder)["step"]):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)


def everything(folder):
    return outcome(folder) | {"ranks": comparable(checkpoint(folder)["ranks"])}


def test_a_kill_of_one_ends_all_and_the_run_resumes_as_two_nodes_would_have_trained_it(
    launch, tmp_path, capsys
):
    cut, whole = tmp_path / "cut", tmp_path / "whole"
    first, second = processes = launch(*ppo(cut, total_steps=10**9))
    wait_for_a_save(cut, processes)
    second.kill()
    assert first.wait(timeout=120) != 0
    total = checkpoint(cut)["step"] + 128
    again = "--resume", cut, "--env", FLAGS["env"], "--total-steps", str(total)
    assert "2 processes" in refusal(capsys, "ppo", *again)
    assert statuses(launch(ROOT / "algos" / "ppo.py", *again)) == [0, 0]

    meeting = "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())
    torchrun = "-m", "torch.distributed.run", *meeting, "--local-addr", "127.0.0.1", "--node-rank"
    nodes = [launch(*torchrun, node, *ppo(whole, total_steps=total), ranks=1)[0] for node in "01"]
    assert statuses(nodes) == [0, 0] and everything(cut) == everything(whole)

    saved = checkpoint(whole)
    ages = sum(int(own["state"]["envs"]["age"].sum()) for own in saved["ranks"])
    assert sum(int(row["length"]) for row in rows(whole / "episodes.csv")) + ages == total
    assert saved["policy"]["normalizer.count"] == total
    assert not torch.equal(*(own["state"]["envs"]["obs"] for own in saved["ranks"]))
    assert script("ppo").load_policy(whole)([0, 0]) in (0, 1)


@pytest.mark.slow
def test_a_signal_to_any_one_saves_and_ends_all(launch, folder):
    _, second = processes = launch(*ppo(folder, total_steps=10**9))
    wait_for_a_save(folder, processes)
    second.terminate()
    assert statuses(processes) == [128 + signal.SIGTERM] * 2


# Every copy's actions follow from what it sees, so two ranks of two copies play as one process of four does.
SCRIPTED = """import sys
sys.path.insert(0, sys.argv.pop(1))
from algos import ppo
ppo.Actor.sample_action = lambda actor, obs: (obs[:, :1] > 0).long()
ppo.main()
"""


def test_an_update_equals_one_processs_on_the_joined_batch(launch, tmp_path):
    flags = {"total_steps": 96, "optimizer": "sgd", "lr": 0.5, "entropy_coef": 0.1}
    for name, ranks in ("two", 2), ("one", 1):
        _, *typed = ppo(tmp_path / name, **flags, num_envs=4 // ranks, batch_size=32 // ranks)
        assert statuses(launch("-c", SCRIPTED, ROOT, *typed, ranks=ranks)) == [0] * ranks
    two, one = (checkpoint(tmp_path / name)["state"] for name in ("two", "one"))
    for name in ("actor", "critic"):
        torch.testing.assert_close(two[name], one[name], atol=1e-5, rtol=1e-4)
    assert one["actor"]["net.2.bias"].abs().max() > 0.01  # which started at 0


THREADS_LEFT = """import pathlib, sys
sys.path.insert(0, sys.argv.pop(1))
from algos import ppo
ppo.main()
sys.exit(sum("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def test_no_thread_of_the_group_is_left_to_abort_the_exit(launch, folder):
    _, *typed = ppo(folder, total_steps=96)
    assert statuses(launch("-c", THREADS_LEFT, ROOT, *typed)) == [0, 0]


def test_another_script_refuses_to_be_one_of_several(folder, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in refusal(capsys, "dqn", "--run-dir", folder) and not folder.exists()


def test_more_processes_than_gpus_are_refused(folder, capsys, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    message = refusal(capsys, "ppo", "--run-dir", folder, "--device", "cuda")
    assert "--nproc-per-node 1" in message and not folder.exists()
