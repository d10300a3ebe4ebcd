"""A small suite, the commands that run one, and what takes the place of a run's process.

Importing torch takes seconds, so most runs are in this process, or are small programs that stand in for one.
"""

import sys
from pathlib import Path
from unittest import mock

import pytest
import support

from benchmarks import sweep
from benchmarks.formats import suite
from benchmarks.sweeping import jobs, planning, processes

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
RECORD = "results/records/ppo/CartPole-v1/seed{}.record.json"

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
RESULT = '{"steps": 1, "train_seconds": 1}'
FINISH = f"(folder / 'result.json').write_text({RESULT!r})"
FAIL = "sys.exit('out of luck')"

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


def in_this_process(monkeypatch):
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


def status_of(tool, *words):
    with mock.patch.object(sys, "argv", ["tool.py", *map(str, words)]), pytest.raises(SystemExit) as stop:
        tool.main()
    return stop.value.code


def run(*flags):
    return status_of(sweep, "suite.toml", "--out", "out", *flags)


def planned():
    path = Path("suite.toml").resolve()
    return planning.plan([*suite.read(path).entries.values()], path, path.parent / "out", local=True)
