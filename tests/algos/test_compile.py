"""--compile trains as the script would, resumes exactly, and stops at whatever a graph would freeze."""

import functools
import itertools
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    CAMERA_SCRIPTS,
    DEVICES,
    ROOT,
    checkpoint,
    crash_at,
    curves,
    outcome,
    refusal,
    resume,
    sampled,
    script,
    switches,
    tiny_env,
    typed_walk,
    walk,
)
from torch import nn

import common
from plainrun.adapters import compiling

COMPILED = [
    *("a2c", "acer", "actor_critic", "bc", "crossq", "ddpg", "dqn", "droq", "flashsac", "her", "iql", "ppo"),
    *("pqn", "rainbow", "reinforce", "sac", "sac_discrete", "td3", "tqc", "trpo", "xqc"),
    *("drq", "fql", "gail", "mrq", "rlpd", "rnd", "sac_lstm"),
]
CPU = torch.device("cpu")


@pytest.fixture
def graphs(monkeypatch):
    """Runs each graph as it was taped, without the seconds that inductor takes. Gives those so far."""
    built = []

    def interpret(tape, *_):
        built.append(module := tape.module())
        return lambda inputs: module(*(x.detach() for x in inputs))

    monkeypatch.setattr(compiling, "build", interpret)
    return built


@pytest.fixture(autouse=True)
def steady_adam(monkeypatch):
    """A bias ahead of batch normalisation has no gradient but rounding, which the usual eps would magnify."""
    monkeypatch.setattr(torch.optim, "Adam", functools.partial(torch.optim.Adam, eps=1e-4))


def learned(folder):
    """The networks, the optimisers' states and the last value of each logged loss."""
    state = checkpoint(folder)["state"]
    found = {
        name: item.get("state", item) if isinstance(item, dict) else item for name, item in state.items()
    }
    kept = {
        name: item for name, item in found.items() if name not in ("envs", "replay", "priorities", "data")
    }
    losses = {tag: points[-1][1] for tag, points in curves(folder).items() if tag.startswith("losses/")}
    return kept, losses


def assert_learns_alike(name, folder, tolerance, **flags):
    eager, compiled = (walk(name, folder / str(flag), compile=flag, **flags) for flag in (False, True))
    torch.testing.assert_close(learned(compiled), learned(eager), atol=tolerance, rtol=tolerance)


# The scripts ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("switched", [False, True])
@pytest.mark.parametrize("name", COMPILED)
def test_a_scripts_graphs_learn_what_it_does(name, switched, graphs, folder):
    assert_learns_alike(name, folder, 1e-4, **switches(name) if switched else {})
    assert graphs


@sampled(COMPILED, quick=["dqn", "sac"])
def test_inductors_code_learns_what_the_script_does_and_resumes_exactly(name, folder):
    flags = {"renorm_after": 8} if name == "crossq" else {}
    assert_learns_alike(name, folder, 1e-3, **flags)
    crash_at(64, name, folder / "broken", compile=True, checkpoint_every=48, **flags)
    assert outcome(resume(name, folder / "broken", compile=True)) == outcome(folder / "True")


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs CUDA")
@sampled(COMPILED, quick=["dqn", "sac", "sac_lstm"])
def test_so_does_a_cuda_graph_but_for_rounding(name, folder):
    flags = {"device": "cuda"} | ({"renorm_after": 8} if name == "crossq" else {})
    assert_learns_alike(name, folder, 1e-3, **flags)
    crash_at(64, name, folder / "broken", compile=True, checkpoint_every=48, **flags)
    resumed = resume(name, folder / "broken", compile=True, device="cuda")
    torch.testing.assert_close(learned(resumed), learned(folder / "True"), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xqc", "flashsac", "crossq"])
def test_full_size_networks_compile(name, folder):
    """Inductor fuses other loops at other sizes, and xqc's actor on Hopper meets a fault of torch's."""
    pytest.importorskip("mujoco")
    flags = {"learning_starts": 64, "total_steps": 128, "eval_episodes": 0, "compile": True}
    script(name).train(script(name).Args(env="Hopper-v5", run_dir=folder, **flags))
    assert checkpoint(folder)["state"]["actor_optimizer"]["state"]


def test_large_products_are_as_exact_as_small_ones(folder):
    """On some processors another library multiplies them."""
    flags = {"hidden": (256, 256), "batch_size": 256, "lr": 1e-4, "total_steps": 32}
    assert_learns_alike("dqn", folder, 1e-4, **flags)


@pytest.mark.parametrize("device", DEVICES)
@sampled(CAMERA_SCRIPTS, quick=["ppo"])
def test_convolutions_compile(name, device, folder, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # which keeps only three digits
    assert_learns_alike(name, folder, 1e-3, device=device, **tiny_env(name, "Spaced", observations="cameras"))


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_run_resumes_exactly(name, graphs, folder):
    flags = switches(name) | {"compile": True}
    crash_at(72, name, folder / "broken", checkpoint_every=48, **flags)
    resumed = resume(name, folder / "broken", compile=True)
    assert outcome(resumed) == outcome(walk(name, folder / "whole", **flags))


@pytest.mark.parametrize("at_first", [False, True])
def test_a_resume_may_switch_the_flag(at_first, graphs, folder):
    crash_at(64, "dqn", folder / "broken", checkpoint_every=48, compile=at_first)
    graphs.clear()
    resumed = resume("dqn", folder / "broken", compile=not at_first)
    assert bool(graphs) != at_first
    torch.testing.assert_close(learned(resumed), learned(walk("dqn", folder / "whole")), atol=1e-4, rtol=1e-4)


def test_without_the_flag_nothing_is_imported_for_it(folder):
    code = "import sys, algos.dqn; algos.dqn.main(); sys.exit('plainrun.adapters.compiling' in sys.modules)"
    words = ["--total-steps", "16", "--eval-episodes", "0", "--run-dir", folder]
    subprocess.run([sys.executable, "-c", code, *words], cwd=ROOT, check=True, capture_output=True)


def test_the_flag_is_refused_without_a_compiler(monkeypatch, capsys, folder):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "C++ compiler" in refusal(capsys, "dqn", *typed_walk("dqn", folder, compile=True))
    assert not folder.exists()


def test_an_old_torch_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cpu"))
    with pytest.raises(common.BadInput, match=r"not 2\.7\.1"):
        compiling.require_compiler(CPU)


# A user's own update ----------------------------------------------------------------------------------------


class Learner:
    """A small regression, and as much of a Run as compiling needs."""

    def __init__(self, optimizer=lambda weights: torch.optim.Adam(weights, lr=0.01, fused=True)):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 1))
        self.optimizer, self.weight, self.count = optimizer(self.net.parameters()), 1.0, 0

    def update(self, x, scale=1.0):
        loss = self.weight * scale * (self.net(x) - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


@pytest.fixture
def run(graphs):
    args, logs = SimpleNamespace(total_steps=1000), SimpleNamespace(metrics={})
    return SimpleNamespace(args=args, logs=logs, device=CPU, ranks=1, step=0, iteration_start=0.0)


def assert_alike(run, between=lambda learner, i: None, arguments=lambda i: (torch.randn(5, 3),), **options):
    results = []
    for compiled in False, True:
        learner, losses = Learner(**options), []
        update = compiling.Compiled(learner.update, run) if compiled else learner.update
        for i in range(30):
            between(learner, i)
            losses.append(update(*arguments(i)))
        results.append((losses, learner.net.state_dict(), learner.optimizer.state_dict()))
    torch.testing.assert_close(results[1][:2], results[0][:2], atol=1e-5, rtol=1e-4)
    assert results[1][2]["param_groups"] == results[0][2]["param_groups"]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("adam", {}),
        ("adam", {"amsgrad": True, "weight_decay": 0.1, "betas": [0.5, 0.7], "maximize": True}),
        ("adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
        ("rmsprop", {}),
        ("rmsprop", {"momentum": 0.9, "centered": True}),
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "dampening": 0.5}),
        ("adadelta", {}),
    ],
)
def test_each_optimiser_follows_its_falling_rate_with_one_graph(name, kwargs, run, graphs):
    def anneal(learner, i):
        learner.optimizer.param_groups[0]["lr"] = 0.03 * (1 - i / 30)

    assert_alike(run, anneal, optimizer=lambda weights: common.make_optimizer(name, weights, kwargs, lr=1))
    assert len(graphs) == 1


def test_a_float_argument_may_change_at_every_call(run, graphs):
    assert_alike(run, arguments=lambda i: (torch.randn(5, 3), 1 + i / 3))
    assert len(graphs) == 1


def test_an_integer_argument_or_a_shape_picks_its_own_graph(run, graphs):
    assert_alike(run, arguments=lambda i: (torch.randn(5 + i % 2, 3), 1 + i // 15))
    assert len(graphs) == 4


def test_too_many_shapes_run_uncompiled_and_say_so_once(run, graphs, capsys):
    assert_alike(run, arguments=lambda i: (torch.randn(2 + i, 3),))
    assert len(graphs) == compiling.MOST_GRAPHS and capsys.readouterr().err.count("uncompiled") == 1


def rebuild(learner):
    learner.net[3] = nn.Linear(4, 1)
    learner.optimizer = torch.optim.Adam(learner.net.parameters(), fused=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda learner: learner.optimizer.state.clear(),
        lambda learner: learner.optimizer.load_state_dict(learner.optimizer.state_dict()),
        lambda learner: learner.net.eval(),
        rebuild,
    ],
)
def test_what_is_replaced_or_switched_between_calls_counts_at_once(change, run):
    assert_alike(run, lambda learner, i: i == 13 and change(learner))


def test_a_number_that_changes_between_calls_stops_the_next_one_by_name(run):
    learner = Learner()
    update = compiling.Compiled(learner.update, run)
    for _ in range(13):
        update(torch.ones(5, 3))
    learner.weight = 0.5
    with pytest.raises(common.RunFailed, match=r"update, which depends on Learner\.weight"):
        update(torch.ones(5, 3))


def frozen_things():
    """Functions of a tensor that a graph would not repeat, each with what the message must say."""
    learner, generator, seen, total = Learner(), np.random.default_rng(0), [], torch.zeros(3)
    ticks, unfused = itertools.count(), Learner(torch.optim.Adam)
    hidden_tensor = iter([total.clone() for _ in range(9)])

    def count(x):
        learner.count += 1
        return x * (learner.count > 1000)

    def rebind(x):
        nonlocal total
        total = total + x[0]

    def forget_to_step(x):
        learner.net(x).sum().backward()

    return {
        "counter": (count, "changes learner.count"),
        "rebound tensor": (rebind, "changes total"),
        "list": (lambda x: seen.append(x), r"changes len\(seen\)"),
        "NumPy draw": (lambda x: x * (np.random.rand() < 1e-9), "NumPy's generator"),
        "Python draw": (lambda x: x * (random.random() < 1e-9), "Python's generator"),
        "own generator": (lambda x: x * (generator.random() < 1e-9), "the generator generator"),
        "hidden counter": (lambda x: x * next(ticks), "a Python number or branch"),
        "hidden constant": (lambda x: x * torch.tensor(next(ticks)), "a Python number or branch"),
        "hidden tensor": (lambda x: x + next(hidden_tensor), "a tensor that has been replaced"),
        "branch": (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        "mask": (lambda x: x[x > 0].mean(), "reads a tensor's value"),
        "unfused Adam": (unfused.update, "reads a tensor's value"),
        "array": (lambda x: torch.from_numpy(x.numpy().cumsum()), "NumPy or Python"),
        "tolist": (lambda x: x * x.tolist()[0][0], "NumPy or Python"),
        "object": (lambda x: common.Gaussian(x, x), "returns or logs a Gaussian"),
        "lost gradient": (lambda x: learner.net(x), "gradient would be lost"),
        "unapplied gradient": (forget_to_step, "gradients that it does not apply"),
    }


@pytest.mark.parametrize("kind", frozen_things())
def test_what_a_graph_would_freeze_stops_the_run_with_the_cause(kind, run):
    function, cause = frozen_things()[kind]
    compiled = compiling.Compiled(function, run)
    with pytest.raises(common.RunFailed, match=cause):
        for _ in range(2):
            compiled(torch.ones(5, 3))


@pytest.mark.parametrize(("taken_at", "seen_by"), [(40, 400), (999, 1000)])
def test_a_branch_that_is_taken_late_stops_the_run(taken_at, seen_by, run):
    compiled = compiling.Compiled(lambda x: x + 1 if run.step < taken_at else x - 1, run)
    with pytest.raises(common.RunFailed, match="branch"):
        for run.step in range(1, seen_by + 1):
            compiled(torch.ones(3))
    assert run.step >= taken_at


def test_nested_arguments_and_results_keep_their_form_and_logs_are_fresh(run):
    def function(batch, extra):
        run.logs.metrics.update(total=batch.obs.sum(), constant=2.5)
        return {"sum": batch.obs + batch.next_obs * extra["scale"], "rest": (batch.indices * 2, None, 3)}

    compiled = compiling.Compiled(function, run)
    for i in range(1, 6):
        x, indices = torch.full((2,), float(i)), np.array([i, 0])
        result = compiled(common.Batch(x, x, x, x if i == 1 else -x, x, indices), extra={"scale": i / 1})
        assert result["sum"].tolist() == [2 if i == 1 else i - i * i] * 2
        assert result["rest"][0].tolist() == [2 * i, 0] and result["rest"][1:] == (None, 3)
        assert run.logs.metrics == {"total": 2 * i, "constant": 2.5}


def test_compiling_is_announced_and_is_not_training_time(run, monkeypatch, capsys):
    build = compiling.build
    monkeypatch.setattr(compiling, "build", lambda *given: time.sleep(0.05) or build(*given))
    compiling.Compiled(torch.neg, run)(torch.ones(3))
    assert run.iteration_start >= 0.05 and "Compiling neg" in capsys.readouterr().err
