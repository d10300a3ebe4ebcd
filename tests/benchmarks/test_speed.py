"""benchmarks/speed.py: its arithmetic, the fairness of its cases, and bad input. Nothing here is timed."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import tyro
from support import script
from torch.optim.optimizer import register_optimizer_step_post_hook

import common
from benchmarks import speed
from benchmarks.formats.words import without_paths
from benchmarks.timing import envs, measuring, parts, pixels, tables, worker
from benchmarks.timing.cases import SOLVE, THROUGHPUT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="speed.py needs Linux")

ALL = ["plainrl", "compiled", "sb3", "sbx"]
DQN = ["--parts", "throughput", "--cases", "dqn-cartpole"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """A worker writes to its working directory, and changes its arguments and its path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.fixture
def measured(monkeypatch):
    """Pretends that the peers are installed, and lists the jobs in place of running them."""
    jobs = []

    def measure(job, core):
        jobs.append(job)
        rate = {"plainrl": 600, "compiled": 900, "sb3": 200, "sbx": 300}[job["library"]]
        return job | {"speed": rate, "env_share": 0.25, "seconds": 9, "peak_mb": 300}

    monkeypatch.setattr(measuring, "measure", measure)
    monkeypatch.setattr(speed, "installed", lambda *packages: dict.fromkeys(packages, "1.0"))
    return jobs


def date_from_other_code(name):
    saved = json.loads(Path(name).read_text())
    saved["runs"] = [run | {"source_hash": "older"} for run in saved["runs"]]
    Path(name).write_text(json.dumps(saved))


def command(*words):
    sys.argv = ["speed.py", *words]
    speed.main()


def first_round(part, case, **flags):
    return parts.plan(part, speed.Args(cases=(case,), **flags))[0]


def test_a_ratio_is_taken_within_each_round():
    ours, theirs = ([{"speed": value} for value in values] for values in ([100, 400, 900], [50, 400, 100]))
    assert tables.ratio(ours, theirs, "speed") == "2.00 (1.00 to 9.00)"  # the ratio of the medians is 4
    assert tables.ratio(ours, ours, "speed") == tables.ratio([], theirs, "speed") == ""


@pytest.mark.parametrize(
    ("theirs", "cells"),
    [
        ([30, None, 10], ("2 of 3", "30.0 (10.0 to never)", "6.00")),
        ([None, 10, None], ("1 of 3", "never (10.0 to never)", "")),
        ([None, None, None], ("0 of 3", "never", "")),
    ],
)
def test_a_run_that_never_solves_ranks_last(theirs, cells):
    def run(seconds):
        return {"solution": {"step": 8, "seconds": seconds, "without_evaluations": 2}} if seconds else {}

    _, row = tables.solve_rows({"plainrl": [run(4), run(5), run(9)], "sb3": [*map(run, theirs)]})
    assert (row["Solved"], row["Seconds"], row["Times faster"]) == cells


@pytest.mark.parametrize("part", parts.PARTS)
def test_every_case_has_flags_that_parse(part):
    for round_ in parts.plan(part, speed.Args(rounds=1, seeds=1)):
        for job in (job for job in round_ if "flags" in job):
            assert tyro.cli(script(job["script"]).Args, args=job["flags"]).env == job["env"]


@pytest.mark.parametrize("name", THROUGHPUT)
def test_the_clock_covers_whole_rounds_of_updates_after_learning_has_begun(name):
    case, settings = THROUGHPUT[name], THROUGHPUT[name].settings
    if "train_freq" in settings:
        cycle = settings["train_freq"] * settings.get("policy_delay", 1)
        assert case.warm_up >= settings["learning_starts"] + 2 * cycle
    else:
        cycle = settings["n_envs"] * settings["n_steps"]
        assert case.warm_up and case.warm_up % cycle == 0
    for scale in (1e-9, 1, 1.37):
        [steps] = {job["steps"] for job in first_round("throughput", name, scale=scale)}
        assert steps and steps % cycle == 0


@pytest.mark.parametrize("name", SOLVE)
def test_both_sides_can_be_evaluated_at_the_same_steps(name):
    case, ours = SOLVE[name], vars(script(SOLVE[name].script).Args())
    assert case.eval_every % (case.zoo.get("n_envs", 1) * case.zoo.get("n_steps", 1)) == 0
    assert case.eval_every % case.zoo.get("train_freq", 1) == 0
    assert case.eval_every % (ours["num_envs"] * ours.get("rollout_steps", 1)) == 0


@pytest.mark.parametrize("name", THROUGHPUT)
def test_equal_work_rests_on_no_default(name):
    case = THROUGHPUT[name]
    defaults = vars(script(case.script).Args())
    tuned = {
        "num_envs",
        "rollout_steps",
        "epochs",
        "batch_size",
        "hidden",
        "lr",
        "gae_lambda",
        "shared_trunk",
    }
    assert tuned & defaults.keys() <= case.flags.keys()
    for flag in {"normalize_obs", "normalize_reward"} & defaults.keys():  # the peers do neither
        assert case.flags[flag] is False


def weight_updates(job):
    """Run a job, and count the entries of weight matrices that its optimiser steps changed."""
    sizes = []

    def count(optimizer, *_):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        sizes.extend(weight.numel() for weight in weights if weight.ndim > 1 and weight.grad is not None)

    with register_optimizer_step_post_hook(count):
        return worker.measure(job), sum(sizes)


def test_our_script_makes_the_updates_that_the_peers_are_given():
    ours, _, peer, _ = first_round("throughput", "ppo-cartpole", scale=1e-9)
    result, count = weight_updates(ours)
    epochs, batch_size = peer["settings"]["n_epochs"], peer["settings"]["batch_size"]
    updates = (peer["warm_up"] + peer["steps"]) * epochs // batch_size
    assert count == updates * 64 * ((4 + 64 + 2) + (4 + 64 + 1))  # the actor and the critic
    assert 0 < result["env_share"] < 1 and result["peak_mb"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", THROUGHPUT)
def test_stable_baselines_updates_the_same_weights_as_often(name):
    pytest.importorskip("sb3_contrib")
    if family := THROUGHPUT[name].family:
        pytest.importorskip({"atari": "ale_py", "minatar": "minatar"}[family])
    torch.set_num_threads(1)
    ours, peer = first_round("throughput", name, scale=1e-9, libraries=("plainrl", "sb3"))
    slack = 0.02 if "lstm" in name else 0  # our heads also see the observation
    assert weight_updates(ours)[1] == pytest.approx(weight_updates(peer)[1], rel=slack)


@pytest.mark.slow
def test_both_sides_see_the_same_pong():
    pytest.importorskip("ale_py")
    ours = common.make_env(common.RunArgs(env=THROUGHPUT["ppo-pong"].env))
    theirs = pixels.atari(THROUGHPUT["ppo-pong"].env)
    ours.reset(seed=1), theirs.reset(seed=1), theirs.step(1)  # we press FIRE
    for action in (2, 3, 0, 2, 5):
        our_frames, their_frames = ours.step(action)[0], theirs.step(action)[0]
    assert our_frames.shape == (4, 84, 84) and (our_frames == their_frames).all()


@pytest.mark.parametrize("parallel", [False, True])
def test_the_parallel_part_counts_the_steps_of_all_copies(parallel, monkeypatch):
    stepped_here = []  # a worker process would add to a list of its own
    monkeypatch.setattr(envs.Sleeping, "delay", lambda _: stepped_here.append(True))
    job = first_round("parallel", "sleeping")[parallel] | {"warm_up": 16, "steps": 32}
    job["flags"] += ["--rollout-steps", "2", "--epochs", "1"]
    result, count = weight_updates(job)
    assert count == 3 * 2 * 64 * (3 + 64 + 1)  # three rollouts, for the actor and the critic
    assert (len(stepped_here) < 48) == job["parallel"] == parallel and 0 < result["env_share"] < 1


def test_the_parallel_table_compares_within_rounds():
    sides = [(False, 200, 1.0), (True, 1000, 0.5), (True, 600, 0.5), (False, 100, 1.0)]
    runs = [{"parallel": parallel, "speed": rate, "env_share": share} for parallel, rate, share in sides]
    [row] = tables.parallel_rows({"plainrl": runs})
    assert (row["Times faster"], row["Stepping alone"]) == ("5.50 (5.00 to 6.00)", "11.00 (10.00 to 12.00)")


def test_a_computing_copy_counts_only_its_own_time_on_a_core(monkeypatch):
    readings = iter([0, 0.001, 0.001, 0.004, 0.005, "unread"])
    monkeypatch.setattr(envs, "time", SimpleNamespace(thread_time=lambda: next(readings)))
    envs.Computing().delay()
    assert next(readings) == "unread"


@pytest.mark.parametrize(("part", "cores"), [("throughput", {1}), ("parallel", {1, 3})])
def test_only_the_parallel_part_gets_a_second_core(part, cores, monkeypatch):
    pinned = []

    def run(worker, preexec_fn, **_):
        preexec_fn()
        return SimpleNamespace(returncode=1, stderr="")

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, chosen: pinned.append(chosen))
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(common.RunFailed):
        measuring.measure(first_round(part, "*")[0], 1)
    assert pinned == [cores]


def test_the_parallel_part_refuses_one_core(measured, monkeypatch, capsys):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    with pytest.raises(SystemExit, match="2"):
        command("--parts", "parallel")
    assert "needs two cores" in capsys.readouterr().err and not measured


def test_a_missing_gpu_is_refused(measured, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        command(*DQN, "--device", "cuda")
    assert "not available" in capsys.readouterr().err and not measured


def test_every_library_is_given_the_device(monkeypatch):
    sb3, given = pytest.importorskip("stable_baselines3"), []
    monkeypatch.setattr(sb3, "DQN", lambda *_, device, **__: given.append(device))
    monkeypatch.setattr(worker.runpy, "run_path", lambda *_, **__: given.append(sys.argv[-1]))
    ours, peer = first_round("throughput", "dqn-cartpole", device="cuda", libraries=("plainrl", "sb3"))
    worker.measure(ours), worker.build_peer(peer)
    assert given == ["cuda", "cuda"]


def test_the_warm_up_is_not_timed(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    meter, env = worker.Meter({"env": "Pendulum-v1", "warm_up": 2, "steps": 3}), gym.make("Pendulum-v1")
    env.reset()
    with meter.patches, pytest.raises(worker.Finished):
        meter.time_steps()
        for _ in range(6):
            env.step(env.action_space.sample())  # lasts one tick
            next(ticks), next(ticks)  # and the next begins three later
    assert meter.result == {"speed": 0.25, "env_share": 0.25}


def test_the_compiling_part_times_whole_iterations_once_learning_has_begun():
    class Run(SimpleNamespace):
        def end_iteration(self):
            pass

    run, meter = (
        Run(args=SimpleNamespace(learning_starts=900), step=0, train_seconds=0),
        worker.Meter({"window": 3}),
    )
    with meter.patches, pytest.raises(worker.Finished):
        meter.time_iterations(Run)
        for _ in range(100):
            run.previous_step, run.step = run.step, run.step + 50
            run.train_seconds += 0.5 if run.step > 900 else 0.01
            run.end_iteration()
    assert meter.result == {"speed": pytest.approx(100)}


def test_the_two_sides_of_the_compiling_part_differ_by_the_flag_alone():
    eager, compiled = first_round("compiling", "sac-mujoco")
    assert compiled["flags"] == [*eager["flags"], "--compile"]
    assert worker.measure(first_round("compiling", "a2c", scale=1e-9)[0])["speed"] > 0


def tiny(part, **changes):
    job = first_round(part, "ppo-cartpole")[0] | changes
    job["flags"] += ["--num-envs", "2", "--rollout-steps", "8", "--epochs", "1", "--total-steps", "48"]
    job["flags"] += ["--eval-every", "16", "--eval-episodes", "1"]
    return job


@pytest.mark.parametrize(("threshold", "steps"), [(1, [16]), (math.inf, [16, 32, 48])])
def test_a_run_stops_at_the_first_evaluation_that_solves(threshold, steps):
    result = worker.measure(tiny("solve", threshold=threshold))
    assert [evaluation["step"] for evaluation in result["evaluations"]] == steps
    assert ("solved_at" in result) == (threshold == 1)


def test_training_leaves_out_the_start_the_evaluations_and_the_checkpoints(monkeypatch):
    measured = worker.measure(tiny("solve", threshold=math.inf))
    assert measured["saving"] > 0
    measured |= {"began_at": 3, "solved_at": 20, "saving": 2, "evaluations": [{"step": 16, "seconds": 4}]}

    def run(worker, cwd, **_):
        with open(os.path.join(cwd, "result.json"), "w") as file:
            json.dump(measured, file)
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(monotonic=lambda: 1))
    solution = measuring.measure({"device": "cpu"}, 0)["solution"]
    assert solution == {"step": 16, "seconds": 19, "without_evaluations": 15, "training": 11}


def test_training_alone_is_compared_with_each_setting_of_the_peer():
    def runs(env, *seconds):
        return [{"env": env, "solution": {"step": 8, "training": value}} for value in seconds]

    peers = runs("CartPole-v1", 20, 30, 90) + runs("envpool:CartPole-v1", 3, 5, 1)
    rows = tables.batched_rows({"plainrl": runs("envpool:CartPole-v1", 1, 2, 9), "sb3": peers})
    assert [row["Times faster"] for row in rows] == ["", "15.00", "1.50"]


def test_the_peer_on_envpool_makes_as_many_updates_as_our_preset():
    ours, _, alike = first_round("batched", "ppo-pendulum")
    judged_at_once = {"threshold": -math.inf}
    assert weight_updates(ours | judged_at_once)[1] == weight_updates(alike | judged_at_once)[1] > 0


def test_the_peer_on_envpool_sees_true_transitions():
    from benchmarks.timing.pooled import Pool

    pool = Pool("envpool:CartPole-v1", 4, seed=1)
    obs, ends = pool.reset(), 0
    for _ in range(30):
        next_obs, reward, ended, infos = pool.step(np.ones(4, int))
        last = np.array(
            [info.get("terminal_observation", row) for info, row in zip(infos, next_obs, strict=True)]
        )
        assert last[:, 0] == pytest.approx(obs[:, 0] + 0.02 * obs[:, 1], abs=1e-6) and reward.all()
        obs, ends = next_obs, ends + ended.sum()
    assert ends >= 8


def test_stepping_is_compared_with_the_bare_simulator():
    result = worker.measure(first_round("stepping", "*", scale=0.01)[0])
    [row] = tables.stepping_rows({"plainrl": [result]})
    assert row["Share"] == f"{result['speed'] / result['bare_speed']:.2f}"


def test_libraries_take_turns_and_share_a_table(measured, capsys):
    command(*DQN, "--rounds", "2")
    assert [job["library"] for job in measured] == [*ALL, *ALL[1:], ALL[0]]
    assert "| dqn-cartpole | sb3 | 200 | 3.00 | 4.50 | 9.0 | 300 | 25% |" in capsys.readouterr().out


def test_an_interrupted_benchmark_keeps_its_runs_and_goes_on(measured, monkeypatch, tmp_path):
    measure = measuring.measure

    def interrupted(job, core):
        if len(measured) == 5:
            raise KeyboardInterrupt
        return measure(job, core)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(measuring, "measure", interrupted)
        command(*DQN, "--out", "speed.json")
    assert len(json.loads((tmp_path / "speed.json").read_text())["runs"]) == 5
    command(*DQN, "--out", "speed.json")
    assert [job["seed"] for job in measured[5:]] == [2] * 4 + [3] * 4
    date_from_other_code("speed.json")
    command(*DQN, "--out", "speed.json")
    assert len(measured) == 13 + 12


def test_a_stored_file_prints_its_latest_tables_anywhere(measured, monkeypatch, capsys):
    command(*DQN, "--out", "speed.json")
    command("--parts", "throughput", "--cases", "ppo-pong", "--out", "speed.json")
    date_from_other_code("speed.json")
    measure = measuring.measure
    monkeypatch.setattr(measuring, "measure", lambda job, core: measure(job, core) | {"seconds": 7})
    capsys.readouterr()
    command(*DQN, "--out", "speed.json")
    printed, count = capsys.readouterr().out, len(measured)

    monkeypatch.setattr(speed, "installed", lambda *packages: {})
    command("--show", "speed.json")
    shown = capsys.readouterr().out
    assert shown.startswith(printed) and "| dqn-cartpole | sb3 | 200 | 3.00 | 4.50 | 7.0 |" in shown
    assert "| ppo-pong | sb3 | 200 | 3.00 | 4.50 | 9.0 |" in shown and len(measured) == count


def test_a_stored_file_holds_no_paths(measured, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(speed, "table", lambda part, runs: "")
    command("--rounds", "1", "--seeds", "1", "--out", str(tmp_path / "speed.json"))
    saved = json.loads((tmp_path / "speed.json").read_text())
    assert saved["tables"].keys() == parts.PARTS.keys() and without_paths(saved) == saved


def test_a_failed_worker_is_named_with_its_message():
    job = first_round("solve", "*")[1] | {"algorithm": "absent.PPO"}
    with pytest.raises(common.RunFailed, match=r"(?s)sb3 on ppo-pendulum.*No module named 'absent'"):
        measuring.measure(job, min(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cases", "pp"], "choose from ppo-cartpole"),
        (["--parts", "stepping", "--libraries", "sbx"], "none of these cases"),
        (["--rounds", "0"], "--rounds"),
        (["--scale", "nan"], "--scale"),
        (["--core", "-1"], "--core"),
        (["--device", "cuda"], "--parts throughput"),
        ([*DQN, "--out", "absent/speed.json"], "does not exist"),
        ([*DQN, "--out", "notes.txt"], "not written by speed.py"),
        ([*DQN, "--out", "elsewhere.json"], "other hardware"),
        (["--show", "absent.json"], "does not exist"),
        (["--show", "notes.txt"], "not written by speed.py"),
        (["--show", "elsewhere.json"], "no finished part"),
        (["--show", "elsewhere.json", *DQN], "no other flag"),
    ],
)
def test_bad_input(words, message, measured, capsys, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "elsewhere.json").write_text('{"setup": {}, "runs": []}')
    with pytest.raises(SystemExit, match="2"):
        command(*words)
    assert message in capsys.readouterr().err and not measured
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_only_the_chosen_peers_must_be_installed(measured, monkeypatch, capsys):
    monkeypatch.setattr(speed, "installed", lambda *packages: {"stable-baselines3": "1.0"})
    with pytest.raises(SystemExit, match="2"):
        command(*DQN)
    assert 'need sbx-rl: pip install ".[bench]"' in capsys.readouterr().err and not measured
    command(*DQN, "--libraries", "plainrl", "sb3")
