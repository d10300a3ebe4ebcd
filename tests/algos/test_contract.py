"""What every script in algos/ promises: flags, the run folder, spaces, seeds, resuming and errors."""

import ast
import itertools
import math
import re
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import support
import torch
from goal_envs import WithGoals
from gymnasium.spaces import Box, Discrete
from support import (
    ALL_SCRIPTS,
    BOX_ONLY,
    CAMERA_SCRIPTS,
    DISCRETE_ONLY,
    ONLINE_SCRIPTS,
    ROOT,
    SCRIPTS,
    checkpoint,
    command,
    contents,
    crash_at,
    curves,
    fields,
    outcome,
    read_json,
    refusal,
    resume,
    rows,
    sampled,
    script,
    switches,
    tiny_env,
    tiny_flags,
    train,
    typed_walk,
    untimed_rows,
    walk,
)
from tiny_envs import SPACES, Spaced, Walk
from torch.optim.optimizer import register_optimizer_step_post_hook

import common
from benchmarks.playing.episodes import play
from plainrun.copies import episode_seed
from plainrun.evaluation import random_state
from plainrun.files import pack
from plainrun.flags import flag
from plainrun.source import source_hash

every_script = pytest.mark.parametrize("name", SCRIPTS)
online_scripts = pytest.mark.parametrize("name", ONLINE_SCRIPTS)
WATCHED = {"eval_every": 32, "eval_episodes": 2, "checkpoint_every": 32, "keep_every": 48, "log_every": 16}


def copies(name):
    return tiny_flags(name).get("num_envs", 1)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Gives a script's complete run on Walk, with evaluations and snapshots. Tests must not change it."""
    base = tmp_path_factory.mktemp("finished")
    return lambda name: base / name if (base / name).exists() else walk(name, base / name, **WATCHED)


# The source -------------------------------------------------------------------------------------------------


def definitions(name):
    source = (ROOT / "algos" / f"{name}.py").read_text()
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.If):
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found.setdefault(getattr(node, "name", "import common"), lines[start - 1 : node.end_lineno])
    return found


def test_a_function_that_scripts_repeat_is_the_same_to_the_letter():
    each_its_own = {"train", "load_policy", "td_target", "q_and_target", "mlp", "network"}
    versions = defaultdict(lambda: defaultdict(list))
    for name in ALL_SCRIPTS:
        for key, lines in definitions(name).items():
            if key.islower() and key not in each_its_own:
                versions[key]["\n".join(lines)].append(name)
    assert {key: list(texts.values()) for key, texts in versions.items() if len(texts) > 1} == {}


def members(name):
    """The text of each class of a script, and of each method as Class.method."""
    source = (ROOT / "algos" / f"{name}.py").read_text()
    found = {key: "\n".join(lines) for key, lines in definitions(name).items()}
    for node in ast.parse(source).body:
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef):
                found[f"{node.name}.{method.name}"] = ast.get_source_segment(source, method)
    return found


def test_a_class_that_scripts_repeat_is_the_same_to_the_letter():
    texts = defaultdict(set)
    for name in ALL_SCRIPTS:
        for key, text in members(name).items():
            if key[0].isupper() and key.split(".")[0] not in ("Args", "Actor", "Critic", "QNetwork"):
                texts[key].add(text)
    assert "Patience" in texts and [key for key in texts if len(texts[key]) > 1] == []


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("Actor", ["ddpg", "td3", "her"]),
        ("Actor", ["reinforce", "actor_critic", "a2c", "trpo", "gail"]),
        ("Actor", ["sac", "tqc", "droq", "rlpd"]),
        ("Actor.best_action", ["crossq", "xqc"]),
        ("Actor.sample_action", ["sac", "crossq", "xqc"]),
        ("Critic", ["ddpg", "her"]),
        ("Critic", ["sac", "iql"]),
        ("Critic.__init__", ["td3", "sac"]),
        ("Critic.forward", ["sac", "droq"]),
        ("QNetwork.best_action", ["dqn", "pqn", "fqi"]),
        ("q_and_target", ["sac", "droq"]),
        ("td_target", ["ddpg", "her"]),
        ("mlp", ["ddpg", "td3", "her", "iql", "sac", "tqc", "droq", "rlpd", "drq", "sac_lstm"]),
        ("mlp", ["reinforce", "actor_critic", "a2c", "trpo", "ppo_lstm", "acer", "gail"]),
        ("network", ["ppo", "rnd"]),
    ],
)
def test_a_relative_repeats_the_network_before_it_and_may_only_add_to_it(key, names):
    for earlier, later in itertools.pairwise(members(name)[key] for name in names):
        assert later.startswith(earlier)


# Flags ------------------------------------------------------------------------------------------------------


def test_a_flag_has_one_type_in_all_scripts():
    types = defaultdict(set)
    for name in ALL_SCRIPTS:
        for key, field in fields(name).items():
            types[key].add(getattr(field.type, "__origin__", field.type))  # without its range
    assert {key for key, kinds in types.items() if len(kinds) > 1} == set()
    assert not types.keys() & {
        "learning_rate",
        "discount",
        "n_envs",
        "num_steps",
        "minibatch_size",
        "n_epochs",
    }


@pytest.mark.parametrize("name", ALL_SCRIPTS)
def test_help_shows_every_flag_and_each_has_a_help_line(name, capsys):
    assert command(name, "--help") == 0
    shown = capsys.readouterr().out
    assert all(flag(key) in shown for key in fields(name))
    declared = [line for line in definitions(name)["Args"] if re.match(r"    \w+: ", line)]
    assert [line for line in declared if "  # " not in line] == []
    assert {"env", "total_steps"} <= {line.split(":")[0].strip() for line in declared}


@every_script
def test_the_command_and_python_give_the_same_run(name, finished, folder, capsys):
    assert command(name, *typed_walk(name, folder, total_steps="9.6e1", checkpoint_every="1_000")) == 0
    assert f"Saved in {folder}" in capsys.readouterr().out
    assert read_json(folder / "config.json")["args"]["checkpoint_every"] == 1000
    assert outcome(folder) == outcome(finished(name))  # which evaluated and saved along the way


@every_script
def test_every_number_is_checked(name):
    flags = tiny_flags(name)
    numbers = [key for key, value in vars(script(name).Args(**flags)).items() if type(value) in (int, float)]
    for key, value in [*((key, math.nan) for key in numbers), ("total_steps", 0), ("lr", -1), ("seed", 0.5)]:
        with pytest.raises(common.BadInput, match=flag(key)):
            script(name).Args(**flags | {key: value})


@sampled(SCRIPTS, quick=["drq", "ppo", "sac"])
def test_numpy_scalars_leave_checkpoints_loadable(name, finished, folder):
    flags = vars(script(name).Args(**tiny_flags(name, **tiny_env(name))))
    scalars = {key: np.array(value)[()] for key, value in flags.items() if type(value) in (int, float, bool)}
    scalars["env_kwargs"] = {"continuous": np.bool_(name in BOX_ONLY)}
    assert outcome(walk(name, folder, **scalars)) == outcome(finished(name))


@sampled(["a2c", "bc", "dqn", "ppo"], quick=["a2c"])
@pytest.mark.parametrize(
    ("optimizer", "kwargs"),
    [
        ("adam", {"betas": [0, 0.9], "eps": 0.01}),
        ("rmsprop", {"momentum": 0.5, "centered": True}),
        ("sgd", {"momentum": 0.9, "weight_decay": 0.01}),
        ("adadelta", {"rho": 0.5}),
    ],
)
def test_each_optimizer_takes_its_kwargs_and_resumes(name, optimizer, kwargs, tmp_path):
    flags = {"optimizer": optimizer, "optimizer_kwargs": kwargs, "checkpoint_every": 32}
    crash_at(40, name, tmp_path / "cut", **flags)
    resumed = outcome(resume(name, tmp_path / "cut"))
    assert resumed == outcome(walk(name, tmp_path / "whole", **flags))
    assert kwargs.items() <= resumed["optimizer"]["param_groups"][0].items()


@pytest.mark.parametrize("name", ["bc", "dqn", "ppo"])
def test_the_optimizer_can_be_chosen(name, folder):
    walk(name, folder, optimizer="adadelta", optimizer_kwargs={"rho": 0.5}, total_steps=16)
    assert checkpoint(folder)["state"]["optimizer"]["param_groups"][0]["rho"] == 0.5


# The run folder ---------------------------------------------------------------------------------------------


@every_script
def test_the_folder_records_what_was_run(name, finished):
    folder = finished(name)
    config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
    assert config["algo"] == name and config["versions"]["torch"].startswith(torch.__version__[:4])
    assert config["args"].keys() == fields(name).keys() - {"run_dir", "resume", "dry_run"}
    script_copy = folder / "source" / f"{name}.py"
    assert script_copy.read_bytes() == (ROOT / "algos" / f"{name}.py").read_bytes()
    assert config["source_hash"] == source_hash(script_copy)
    assert [result.pop(key) for key in ("algo", "env", "seed")] == [name, tiny_env(name)["env"], 1]
    assert 96 <= result.pop("steps") == checkpoint(folder)["step"] < 144
    assert result.pop("eval_episodes") == 2
    assert {key for key in result if "sampled" not in key} == {
        "train_seconds",
        "eval_return_mean",
        "eval_return_std",
    }
    assert result["eval_return_mean"] < 0 < result["eval_return_std"]


@every_script
def test_the_curves_have_one_point_a_step_and_agree_with_the_tables(name, finished):
    folder = finished(name)
    points, evaluations = curves(folder), rows(folder / "eval.csv")
    assert "charts/SPS" in points and any(re.fullmatch("losses/.*loss", tag) for tag in points)
    for tag, curve in points.items():
        steps, values = zip(*curve, strict=True)
        assert list(steps) == sorted(set(steps)) and np.isfinite(values).all(), tag
    assert list(evaluations[0]) == ["step", "return_mean", "return_std", "seconds"]
    assert [int(row["step"]) // 32 for row in evaluations] == [1, 2, 3]
    expected = [(int(row["step"]), float(row["return_mean"])) for row in evaluations]
    np.testing.assert_allclose(points["eval/return_mean"], expected, rtol=1e-6)

    if name in ONLINE_SCRIPTS:
        returns = defaultdict(list)
        for row in rows(folder / "episodes.csv"):
            returns[int(row["step"])].append(float(row["return"]))
        expected = [(step, np.mean(together)) for step, together in returns.items()]
        np.testing.assert_allclose(points["charts/episodic_return"], expected, rtol=1e-6)
        assert points["info/left"] == [(step, 0) for step in returns] and "info/note" not in points


@online_scripts
def test_episodes_that_end_together_each_get_a_row(name, folder):
    train(name, folder, **tiny_env(name, "Counter"), total_steps=48)
    count, steps = copies(name), checkpoint(folder)["step"]
    ends = [step for step in range(3 * count, steps + 1, 3 * count) for _ in range(count)]
    assert (folder / "episodes.csv").read_text().startswith("step,return,length,seconds\n")
    assert [[*map(float, row.values())] for row in untimed_rows(folder / "episodes.csv")] == [
        [step, 3, 3] for step in ends
    ]


@sampled(ONLINE_SCRIPTS, quick=["ppo", "reinforce"])
def test_an_episode_that_never_ends_does_not_hang_a_run(name, folder, monkeypatch, capsys):
    for module in ("common", "plainrun.evaluation"):
        monkeypatch.setattr(f"{module}.LONGEST_EPISODE", 50)
    train(name, folder, **tiny_env(name, "OneState", steps=2000), eval_episodes=1)
    result = read_json(folder / "result.json")
    assert result["steps"] < 500 and result["eval_return_mean"] == 50
    assert "cut off" in capsys.readouterr().err


@sampled(SCRIPTS, quick=["dqn"])
@pytest.mark.parametrize("eval_episodes", [0, 1])
def test_only_the_needed_environments_are_built_and_all_are_closed(name, eval_episodes, folder):
    flags = tiny_flags(name, **tiny_env(name), eval_episodes=eval_episodes, total_steps=16)
    with (
        mock.patch.object(Walk, "close", autospec=True) as close,
        mock.patch("tiny_envs.Walk", wraps=Walk) as build,
    ):
        train(name, folder, **flags)
    sampled_too = "sampled_return_mean" in read_json(folder / "result.json")
    evaluations = 2 * eval_episodes + sampled_too  # to pick, and to report
    assert build.call_count == close.call_count == copies(name) + evaluations
    assert len(rows(folder / "eval.csv")) == eval_episodes
    assert (read_json(folder / "result.json")["eval_return_mean"] is None) == (eval_episodes == 0)


# Policies and spaces ----------------------------------------------------------------------------------------


def score(policy, stream):
    seeds = [episode_seed(stream, 1, number) for number in range(WATCHED["eval_episodes"])]
    env = Walk(policy.spaces.continuous)
    env = WithGoals(env) if policy.spaces.columns else env
    return np.mean([sum(step[2] for step in play(env, policy, seed, seed == seeds[0])) for seed in seeds])


@every_script
def test_loaded_policies_earn_the_scores_that_were_recorded(name, finished):
    folder, load = finished(name), script(name).load_policy
    scores = [float(row["return_mean"]) for row in rows(folder / "eval.csv")]
    assert score(load(folder / "best.pt"), "select") == max(scores)
    assert score(load(folder), "select") == scores[-1]
    assert score(load(str(folder)), "report") == read_json(folder / "result.json")["eval_return_mean"]
    first, last = sorted(folder.glob("step-*.pt"), key=lambda path: int(path.stem[5:]))
    assert score(load(last), "select") == scores[-1]
    assert f"step-{checkpoint(folder, first.name)['step']}.pt" == first.name
    assert "state" not in checkpoint(folder, first.name) | checkpoint(folder, "best.pt")


@every_script
def test_a_policy_builds_no_environment_and_uses_no_random_numbers(name, finished, tmp_path):
    alone = shutil.copy(finished(name) / "best.pt", tmp_path)
    before = support.comparable(pack(random_state([])))
    with mock.patch("tiny_envs.Walk", side_effect=AssertionError):
        policy = script(name).load_policy(alone)
    policy(policy.spaces.observation_space.sample())
    assert support.comparable(pack(random_state([]))) == before
    assert score(policy, "select") == score(policy, "select")


def handles(name, actions):
    kind = type(SPACES[actions])
    if kind is Box:
        return name not in DISCRETE_ONLY | (set() if SPACES[actions].is_bounded() else {*BOX_ONLY, "mrq"})
    return name not in BOX_ONLY if kind is Discrete else name in ("ppo", "ppo_lstm", "rnd")


def act(policy, **spaces):
    """Spaced itself rejects an invalid action."""
    env = WithGoals(Spaced(**spaces)) if "desired_goal" in policy.spaces.columns else Spaced(**spaces)
    assert len(list(play(env, policy, seed=0))) == 5


@every_script
@pytest.mark.parametrize("actions", ["offset", "matrix", "half_bounded", "multi_discrete", "multi_binary"])
def test_an_action_space_works_or_is_refused_before_any_step(name, actions, folder):
    spaces = {"observations": "grid" if actions == "offset" else "nested", "actions": actions}
    flags = tiny_env(name, "Spaced", **spaces) | {"total_steps": 32}
    if handles(name, actions):
        act(script(name).load_policy(train(name, folder, **flags)), **spaces)
    else:
        no_steps = mock.patch.object(Spaced, "step", side_effect=AssertionError)
        with no_steps, pytest.raises(common.BadInput, match=r"ppo\.py"):
            train(name, folder, **flags)
        assert not folder.exists()


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@sampled(SCRIPTS, quick=["ppo"])
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        ("scalar", "single"),
        ("multi_discrete", "offset"),
        ("offset", "scalar"),
        ("matrix", "integers"),
        ("tuple", "pinned"),
        ("multi_binary", "binary_grid"),
    ],
)
def test_unusual_spaces_train_resume_and_act(name, observations, actions, folder, capsys):
    spaces = {"observations": observations, "actions": actions if handles(name, actions) else None}
    flags = tiny_env(name, "Spaced", **spaces)
    crash_at(17, name, folder, **flags, total_steps=48, checkpoint_every=17)
    act(script(name).load_policy(resume(name, folder)), **flags["env_kwargs"])
    assert "new episode" not in capsys.readouterr().err


@pytest.mark.parametrize("name", [name for name in SCRIPTS if "action_bins" in fields(name)])
def test_action_bins_are_offered_for_a_box_and_kept_by_the_policy(name, folder):
    flags = tiny_env(name, "Spaced", actions="lopsided")
    if name in DISCRETE_ONLY:
        with pytest.raises(common.BadInput, match="--action-bins"):
            train(name, folder, **flags)
    policy = script(name).load_policy(train(name, folder, **flags, action_bins=2))
    assert policy([0, 0]).tolist() in [[2, -1], [2, 9], [4, -1], [4, 9]]


@pytest.mark.parametrize("name", sorted(set(ONLINE_SCRIPTS) - DISCRETE_ONLY))
def test_an_output_of_zero_explores_around_the_middle_of_lopsided_bounds(name, folder, monkeypatch):
    forward = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: 0 * forward(layer, x))
    flags = tiny_env(name, "Spaced", actions="lopsided")
    flags |= {"learning_starts": 0, "train_every": 999} if name in BOX_ONLY else {}
    with mock.patch.object(Spaced, "step", autospec=True, side_effect=Spaced.step) as step:
        train(name, folder, **flags)
    offsets = (np.array([call.args[1] for call in step.call_args_list]) - [3, 4]) / [1, 5]
    assert (abs(offsets.mean(0)) < 0.4 * offsets.std(0)).all()
    least = math.exp(-4) / 2 if name == "flashsac" else 0.05  # there, an output of 0 is a log_std of -4
    assert (offsets.std(0) > least).all()


@pytest.mark.parametrize("name", sorted(set(SCRIPTS) - set(CAMERA_SCRIPTS)))
def test_a_large_image_is_referred_to_the_scripts_that_take_it(name, folder):
    with pytest.raises(common.BadInput) as refused:
        flags = tiny_env(name, "Spaced", observations="channels_last")
        train(name, folder, **flags | {"env": "tiny_envs:Spaced"})  # the image alone, without goals
    unsuited = DISCRETE_ONLY if name in BOX_ONLY else BOX_ONLY
    takers = [other for other in CAMERA_SCRIPTS if other not in unsuited]  # of this image and these actions
    assert re.findall(r"(\w+)\.py", str(refused.value)) == [name, *takers] and not folder.exists()


@sampled([name for name in SCRIPTS if name != "her"], quick=["dqn"])
def test_a_loaded_policy_keeps_the_order_of_dict_keys(name, folder):
    train(name, folder, **tiny_env(name, "Spaced", observations="keyword_dict"), total_steps=16)
    encoded = script(name).load_policy(folder).spaces.encode([{"a": [0, -1], "b": [1]}])[0]
    assert encoded.tolist() == [1, 0, -1]


# Seeds and resuming -----------------------------------------------------------------------------------------


@sampled(SCRIPTS, quick=["ppo", "sac"])
def test_another_seed_gives_another_run(name, finished, folder):
    ours, theirs = outcome(walk(name, folder, seed=2)), outcome(finished(name))
    assert ours["policy"] != theirs["policy"]
    assert ours["episodes"] != theirs["episodes"] or name not in ONLINE_SCRIPTS


@sampled(SCRIPTS, quick=["dqn"])
def test_training_works_from_a_thread(name, finished, folder):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(walk, name, folder).result() == folder
    assert outcome(folder) == outcome(finished(name))


@every_script
def test_a_run_that_keeps_crashing_ends_as_one_that_never_did(name, finished, folder):
    for step in (1, 75):
        crash_at(step, name, folder, **WATCHED)
        assert step - 32 <= checkpoint(folder)["step"] < 96 and not (folder / "result.json").exists()
    whole = finished(name)
    assert outcome(resume(name, folder)) == outcome(whole)
    assert untimed_rows(folder / "eval.csv") == untimed_rows(whole / "eval.csv")
    best, whole_best = (support.comparable(checkpoint(run, "best.pt")) for run in (folder, whole))
    assert best == whole_best
    assert support.steps_on_curves(folder) == support.steps_on_curves(whole)


@every_script
def test_resume_is_exact_with_the_options_switched_on_a_gymnasium_environment(name, tmp_path):
    env = "CartPole-v1" if name in DISCRETE_ONLY else "Pendulum-v1"
    env = "benchmarks.envs:Puck" if name == "her" else env
    flags = switches(name) | {"env": env, "env_kwargs": {}, "max_episode_steps": 13, "checkpoint_every": 48}
    crash_at(50, name, tmp_path / "cut", **flags)
    assert outcome(resume(name, tmp_path / "cut")) == outcome(walk(name, tmp_path / "whole", **flags))


@pytest.mark.filterwarnings("error::UserWarning")
@every_script
def test_a_larger_total_extends_a_run_with_schedules_from_the_new_total(name, finished, folder):
    shutil.copytree(finished(name), folder)
    before, progress, iterations = rows(folder / "episodes.csv"), [], common.Run.iterations

    def spy(*args, **kwargs):
        for share in iterations(*args, **kwargs):
            progress.append(share)
            assert not (folder / "result.json").exists()
            yield share

    with mock.patch.object(common.Run, "iterations", spy):
        changes = ["--total-steps", "1.5e2", "--eval-episodes", 1, "--keep-every", 0]
        assert command(name, "--resume", folder, "--env", tiny_env(name)["env"], *changes) == 0
    assert progress[0] == checkpoint(finished(name))["step"] / 150
    assert read_json(folder / "result.json")["steps"] >= 150
    assert read_json(folder / "config.json")["args"]["total_steps"] == 150
    assert rows(folder / "episodes.csv")[: len(before)] == before
    assert outcome(folder)["policy"] != outcome(finished(name))["policy"] or name == "bc"  # its best epoch


@sampled(SCRIPTS, quick=["dqn"])
def test_a_finished_run_is_never_overwritten(name, finished, folder, capsys):
    shutil.copytree(finished(name), folder)
    before, again = contents(folder), ["--resume", folder, "--env", tiny_env(name)["env"]]
    assert "--seed" in refusal(capsys, name, *typed_walk(name, folder, **WATCHED, seed=2))
    assert "--hidden" in refusal(capsys, name, *again, "--hidden", 5)
    assert contents(folder) == before
    walk(name, folder, **WATCHED)
    assert before.items() <= contents(folder).items()


@sampled(ONLINE_SCRIPTS, quick=["dqn", "ppo_lstm"])
def test_an_episode_that_cannot_be_rebuilt_is_replaced(name, folder, capsys):
    crash_at(30, name, folder, **tiny_env(name, "slippery"), checkpoint_every=30)
    assert checkpoint(resume(name, folder))["step"] >= 96
    assert "starts a new episode" in capsys.readouterr().err


# Failures ---------------------------------------------------------------------------------------------------


@every_script
def test_bad_input_is_named_and_leaves_no_folder(name, folder, capsys):
    assert "Nowhere-v0" in refusal(capsys, name, *typed_walk(name, folder), "--env", "Nowhere-v0")
    if "buffer_size" in fields(name):
        with pytest.raises(common.BadInput, match="--buffer-size"):
            walk(name, folder, buffer_size=1e14)
    assert not folder.exists()


def assert_stopped_with_a_good_checkpoint(folder, message):
    assert "non-finite" in message and "Traceback" not in message and not (folder / "result.json").exists()
    saved = checkpoint(folder)
    assert saved["step"] < int(re.search(r"non-finite .* at step (\d+)", message)[1])
    assert all(weight.isfinite().all() for weight in saved["policy"].values())


@sampled(ONLINE_SCRIPTS, quick=["ppo"])
@pytest.mark.parametrize("broken", ["observation", "reward"])
def test_a_non_finite_number_from_the_environment_stops_the_run(name, broken, folder, capsys):
    flags = tiny_env(name, broken=broken, broken_at=30)
    assert command(name, *typed_walk(name, folder, **flags, checkpoint_every=10)) == 1
    message = capsys.readouterr().err
    assert f"non-finite {broken} at step {27 * copies(name)}" in message  # three steps were trials
    assert_stopped_with_a_good_checkpoint(folder, message)


@every_script
def test_diverged_weights_stop_the_run(name, folder, capsys):
    def ruin(optimizer, *_):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.detach().fill_(math.nan)

    with register_optimizer_step_post_hook(ruin):
        assert command(name, *typed_walk(name, folder, checkpoint_every=48)) == 1
    assert_stopped_with_a_good_checkpoint(folder, capsys.readouterr().err)


@sampled(ONLINE_SCRIPTS, quick=["ppo"])
def test_the_environments_own_exception_keeps_its_traceback_and_frees_the_folder(name, folder):
    flags = typed_walk(name, folder, **tiny_env(name, broken="error", broken_at=5))
    with pytest.raises(TypeError, match="a fault in the environment") as kept:  # as a notebook keeps it
        command(name, *flags)
    with pytest.raises(TypeError, match=str(kept.value)):
        command(name, *flags)
