"""The save/load section of common.py, through one script: bad input, damaged files and a user's own state."""

import copy
import json
import os
import pickle
import shutil
import signal
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import support
import torch
from support import (
    checkpoint,
    command,
    contents,
    crash_at,
    read_json,
    refusal,
    resume,
    script,
    typed_walk,
    walk,
)
from tiny_envs import Counter, Spaced, Walk

import common
from plainrun.state import pack, restore

WALK = ["--env", "tiny_envs:Walk"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    crash_at(60, "ppo", folder, checkpoint_every=48, eval_every=48, eval_episodes=1)
    return folder


@pytest.fixture
def halfway(original, folder):
    """A run of ppo.py that was last saved at step 48 of 96."""
    return shutil.copytree(original, folder)


# Bad input --------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"env": "CartPole-v99"}, "CartPole-v99"),
        ({"env": "not an id"}, "not an id"),
        ({"env": ""}, "--env"),
        ({"env": Counter}, "--env"),
        ({"env": "Ant-v2"}, "Ant-v2"),
        ({"env": "./envs.py:Mine"}, "module:name"),
        ({"env": "no_such_module:Mine"}, "no_such_module"),
        ({"env": "tiny_envs:Missing"}, "Missing"),
        ({"env": "builtins:dict"}, "gymnasium.Env"),
        ({"env": "CartPole-v1", "env_kwargs": {"gravity": 1}}, "gravity"),
        ({"env": "FrozenLake-v1", "env_kwargs": {"map_name": "5x5"}}, "5x5"),
        ({"env_kwargs": {"gravity": 1}}, "gravity"),
        ({"env_kwargs": [1]}, "--env-kwargs"),
        ({"env": "tiny_envs:Spaced", "env_kwargs": {"observations": "text"}}, "Text"),
        ({"env": "tiny_envs:Spaced", "env_kwargs": {"actions": "sequence"}}, "Sequence"),
        ({"env": "tiny_envs:Spaced", "env_kwargs": {"actions": "tuple"}}, "Tuple"),
        ({"device": "cuda:99"}, "--device"),
        ({"device": "abacus"}, "--device"),
        ({"seed": 2**32}, "--seed"),
        ({"gamma": 1.5}, "--gamma"),
        ({"hidden": (8, 0)}, "--hidden"),
        ({"optimizer": "lion"}, "--optimizer"),
        ({"optimizer_kwargs": {"lr": 1}}, "--lr"),
        ({"optimizer_kwargs": {"momentum": 0.9}}, "momentum"),
        ({"optimizer_kwargs": {"betas": [2, 0.9]}}, "--optimizer-kwargs"),
        ({"optimizer_kwargs": {"betas": [None, 0.9]}}, "--optimizer-kwargs"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_bad_input_is_named_in_a_line_or_two(flags, named, folder):
    with pytest.raises(common.BadInput, match=named) as refused:
        walk("ppo", folder, **flags)
    assert len(str(refused.value).splitlines()) <= 2 and not folder.exists()


def test_a_value_out_of_range_is_refused_in_a_line_or_two(folder, capsys):
    assert "--gamma must be between 0 and 1" in refusal(capsys, "ppo", *typed_walk("ppo", folder, gamma=2))


@pytest.mark.parametrize(
    "typed", ["--total-steps 1.5", "--total-steps inf", "--env-kwargs {a:1}", "--speed 1", "--resume"]
)
def test_a_command_that_cannot_be_read_is_refused(typed, folder, capsys):
    assert command("ppo", "--run-dir", folder, *typed.split()) == 2
    assert typed.split()[0] in capsys.readouterr().err and not folder.exists()


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(common.BadInput, match=r"pip install .*atari"):
        walk("ppo", folder, env="ALE/Pong-v5", env_kwargs={})


def test_a_refused_environment_is_closed(folder):
    with mock.patch.object(Spaced, "close") as close, pytest.raises(common.BadInput):
        walk("sac", folder, env="tiny_envs:Spaced", env_kwargs={})
    close.assert_called_once()


def test_a_device_may_be_given_as_torch_has_it(folder):
    walk("ppo", folder, device=torch.device("cpu"), total_steps=16)
    assert read_json(folder / "config.json")["args"]["device"] == "cpu"


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "last.pt"])
def test_a_folder_with_other_files_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text("{}")
    for run_dir in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(common.BadInput, match=tmp_path.name):
            walk("ppo", run_dir)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "{}"


def test_each_run_gets_a_new_folder_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (walk("ppo", None, total_steps=16) for _ in range(2))
    assert first != second and first.parent == second.parent == Path("runs")


def test_the_process_is_left_as_it_was_found(folder):
    def handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before = handlers()
    crash_at(16, "ppo", folder)
    assert handlers() == before and sys.float_info.min / 2 > 0  # denormal floats are back


# Resuming ---------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "typed",
    ["--total-steps 32", "--lr 0.5", "--seed 2", "--num-envs 16", "--env tiny_envs:Match", "--run-dir other"],
)
def test_resume_refuses_a_change_by_name(typed, halfway, capsys):
    before, (flag, value) = contents(halfway), typed.split()
    assert flag in refusal(capsys, "ppo", "--resume", halfway, *WALK, flag, value)
    assert contents(halfway) == before


def test_resume_from_python_refuses_a_change_to_a_default_value(halfway):
    with pytest.raises(common.BadInput, match="--num-envs 2"):
        resume("ppo", halfway, num_envs=script("ppo").Args.num_envs)


def test_only_resume_may_change_the_total_or_the_evaluations(halfway):
    with pytest.raises(common.BadInput, match=r"--eval-every 48, --total-steps 96"):
        walk("ppo", halfway, checkpoint_every=48, eval_episodes=1, total_steps=200)
    changes = {
        "eval_every": 16,
        "eval_episodes": 2,
        "checkpoint_every": 0,
        "keep_every": 80,
        "device": "cpu:0",
    }
    assert changes.items() <= read_json(resume("ppo", halfway, **changes) / "config.json")["args"].items()
    assert [row["step"] for row in support.rows(halfway / "eval.csv")] == ["48", "64", "80", "96"]


@pytest.mark.parametrize("name", ["a2c", "sac"])
def test_another_scripts_run_is_refused_by_name(name, halfway, capsys):
    assert "ppo.py" in refusal(capsys, name, "--resume", halfway, *WALK)
    with pytest.raises(common.BadInput, match=r"ppo\.py"):
        script(name).load_policy(halfway)


def test_a_stored_environment_module_is_imported_only_when_typed_again(halfway, capsys):
    with mock.patch.object(common, "make_env", side_effect=AssertionError):
        assert "--env tiny_envs:Walk" in refusal(capsys, "ppo", f"--resume={halfway}")
        with pytest.raises(common.BadInput, match="--env tiny_envs:Walk"):
            script("ppo").Args(resume=halfway)


def test_changed_spaces_are_refused(halfway):
    with mock.patch("tiny_envs.Walk", Counter), pytest.raises(common.BadInput, match="spaces"):
        resume("ppo", halfway)


def test_no_exact_resume_repeats_no_action(halfway):
    with mock.patch.object(Walk, "step", autospec=True, side_effect=Walk.step) as step:
        resume("ppo", halfway, exact_resume=False, eval_episodes=0)
    assert step.call_count == 48


def test_a_run_that_died_before_its_first_save_starts_again(folder):
    with mock.patch("torch.save", side_effect=support.Crash), pytest.raises(support.Crash):
        walk("ppo", folder)
    assert checkpoint(resume("ppo", folder))["step"] == 96


def test_a_run_that_died_in_its_final_evaluation_gets_its_result(halfway):
    result = resume("ppo", halfway) / "result.json"
    before = result.read_text()
    result.unlink()
    assert (resume("ppo", halfway) / "result.json").read_text() == before


def test_a_better_policy_from_before_a_resume_stays_the_best(halfway):
    best = checkpoint(halfway, "best.pt") | {"eval_return": 1.0}  # Walk's rewards are negative
    torch.save(best, halfway / "best.pt")
    assert checkpoint(resume("ppo", halfway), "best.pt")["step"] == 48


def test_changed_code_is_reported_and_the_original_kept(halfway, capsys):
    before = read_json(halfway / "config.json")["source_hash"]
    with mock.patch.object(common, "source_hash", return_value="edited"):
        resume("ppo", halfway)
    assert "code has changed" in capsys.readouterr().err
    assert read_json(halfway / "config.json")["source_hash"] == before


@pytest.mark.parametrize("total", [64, 48], ids=["a little further", "where it is"])
def test_a_mistyped_total_can_be_lowered_again(total, halfway):
    with support.at_step(48, support.crash), pytest.raises(support.Crash):
        resume("ppo", halfway, total_steps=1e9)
    with pytest.raises(common.BadInput, match="--total-steps must be at least 48"):
        resume("ppo", halfway, total_steps=47)
    resume("ppo", halfway, total_steps=total)
    assert read_json(halfway / "result.json")["steps"] == checkpoint(halfway)["step"] == total
    assert [int(row["step"]) for row in support.rows(halfway / "eval.csv")] == sorted({48, total})


def test_data_may_move_if_it_is_the_same(tmp_path):
    data = shutil.copy(support.random_dataset("tiny_envs:Walk", "{}"), tmp_path / "data.npz")
    flags = {"data": data, "epochs": 0, "epoch_batches": 2, "patience": 0, "checkpoint_every": 32}
    whole, broken = walk("bc", tmp_path / "whole", **flags), tmp_path / "broken"
    crash_at(48, "bc", broken, **flags)
    moved = data.rename(tmp_path / "moved.npz")
    with np.load(moved) as arrays:
        np.savez(tmp_path / "other.npz", observations=arrays["observations"], actions=1 - arrays["actions"])

    before = contents(broken)
    for given, message in ({}, r"data\.npz"), ({"data": tmp_path / "other.npz"}, "has changed"):
        with pytest.raises(common.BadInput, match=message):
            resume("bc", broken, **given)
    assert contents(broken) == before
    assert support.outcome(resume("bc", broken, data=moved)) == support.outcome(whole)
    assert read_json(broken / "config.json")["args"]["data"] == str(moved)


# A folder that goes while its run is live -------------------------------------------------------------------


@pytest.mark.parametrize(
    "remove", [shutil.rmtree, lambda path: path.rename(path.with_name("moved"))], ids=["deleted", "moved"]
)
def test_a_live_run_never_writes_into_the_run_that_took_its_path(remove, folder):
    newcomer = {}

    def replace():
        remove(folder)
        walk("ppo", folder, seed=2)
        (folder / ".lock").touch()
        newcomer.update(files=contents(folder), lock=(folder / ".lock").stat())

    with support.at_step(48, replace), pytest.raises(common.RunFailed, match="moved or deleted"):
        walk("ppo", folder, checkpoint_every=16)
    assert contents(folder) == newcomer["files"]
    assert os.path.samestat((folder / ".lock").stat(), newcomer["lock"])  # which a live newcomer relies on


def test_a_moved_run_resumes_from_where_it_is_now(folder):
    moved = folder.with_name("moved")
    with support.at_step(48, lambda: folder.rename(moved)), pytest.raises(common.RunFailed, match="--resume"):
        walk("ppo", folder, checkpoint_every=16)
    assert not folder.exists()
    assert support.outcome(resume("ppo", moved)) == support.outcome(walk("ppo", folder))


def test_a_change_of_working_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    with support.at_step(48, lambda: os.chdir("elsewhere")):
        walk("ppo", "run")
    assert checkpoint(tmp_path / "run")["step"] == 96 and not os.listdir()


# Damaged and foreign files ----------------------------------------------------------------------------------


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def flip_a_bit_of_a_weight(path):
    weight = max(checkpoint(path.parent)["policy"].values(), key=torch.numel)
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def mark_as_compressed(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + 10] = zipfile.ZIP_DEFLATED
    path.write_bytes(data)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-500]),
    "flipped bit": flip_a_bit_of_a_weight,
    "flipped bit in the index": mark_as_compressed,
    "other zip": lambda path: zipfile.ZipFile(path, "w").close(),
    "plain pickle": lambda path: path.write_bytes(pickle.dumps({"format": 1})),
    "bare tensor": lambda path: torch.save(torch.ones(2), path),
    "bare weights": lambda path: torch.save(checkpoint(path.parent)["policy"], path),
    "later format": lambda path: torch.save(checkpoint(path.parent) | {"format": 99}, path),
    "code": lambda path: torch.save(
        checkpoint(path.parent) | {"step": MakesAFolder(path.parent / "ran")}, path
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_is_refused_and_runs_no_code(damage, halfway):
    DAMAGE[damage](halfway / "last.pt")
    before = contents(halfway)
    for use in (script("ppo").load_policy, lambda folder: resume("ppo", folder)):
        with pytest.raises(common.BadInput, match=r"last\.pt"):
            use(halfway)
    assert contents(halfway) == before and not (halfway / "ran").exists()


@pytest.mark.parametrize("damage", ["missing", "empty", "cut short", "bare tensor", "code"])
def test_a_damaged_best_pt_does_not_block_a_sound_last_pt(damage, halfway):
    DAMAGE[damage](halfway / "best.pt")
    assert checkpoint(resume("ppo", halfway), "best.pt")["step"] == 96 and not (halfway / "ran").exists()


@pytest.mark.parametrize(
    "damaged",
    [
        b"",
        b"\xff",
        b"[]",
        b"{}",
        b'{"eval_return_mean": "high"}',
        b'{"eval_return_mean": 1, "eval_return_std": null}',
    ],
)
def test_a_damaged_result_is_made_again(damaged, halfway):
    resume("ppo", halfway, eval_episodes=2)
    before = contents(halfway)
    (halfway / "result.json").write_bytes(damaged)
    resume("ppo", halfway)
    assert all(
        (halfway / name).read_bytes() == before[halfway / name]
        for name in ("result.json", "eval.csv", "last.pt")
    )


def test_a_policy_cannot_stand_in_for_the_training_state(halfway):
    shutil.copy(halfway / "best.pt", halfway / "last.pt")
    with pytest.raises(common.BadInput, match="training state"):
        resume("ppo", halfway)


@pytest.mark.parametrize(
    "config",
    ["", "[]", '{"format": 1}', json.dumps({"format": 1, "algo": "ppo", "args": {}, "source_hash": ""})],
)
def test_a_damaged_config_is_refused(config, halfway):
    (halfway / "config.json").write_text(config)
    with pytest.raises(common.BadInput, match=r"config\.json"):
        script("ppo").Args(resume=halfway)


# A user's own state -----------------------------------------------------------------------------------------


def layer():
    return torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    "make",
    [
        layer,
        lambda: torch.randn(2, requires_grad=True),
        lambda: np.random.rand(2, 3).T,
        lambda: [np.random.rand() for _ in range(np.random.randint(1, 9))],
        lambda: {"count": np.int64(np.random.randint(99)), "mean": np.float32(np.random.rand())},
        lambda: {(np.random.randint(99), 1): 1},
    ],
    ids=["module", "tensor", "array", "list", "NumPy scalars", "visit counts"],
)
def test_state_is_restored_in_place(make, tmp_path):
    np.random.seed(0)
    source, target = make(), make()
    torch.save(pack(source), tmp_path / "last.pt")
    restore(target, checkpoint(tmp_path))
    assert support.comparable(pack(target)) == support.comparable(pack(source))


@pytest.mark.parametrize("make", [lambda: [layer()], lambda: {0: layer()}], ids=["list", "dict"])
def test_networks_inside_a_container_are_restored(make):
    source, target = make(), make()
    network = target[0]
    restore(target, pack(source))
    assert target[0] is network and torch.equal(network.weight, source[0].weight)


def test_an_array_inside_a_dict_comes_back_as_an_array():
    target = {"visits": np.zeros(2)}
    restore(target, pack({"visits": np.ones(2)}))
    assert isinstance(target["visits"], np.ndarray) and target["visits"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "item", [0, (layer(),), {"rng": np.random.default_rng()}], ids=["int", "tuple", "object"]
)
def test_state_that_cannot_be_restored_is_refused_before_training(item, folder):
    run = common.Run(common.RunArgs(run_dir=folder), __file__, ["Discrete"])
    with pytest.raises(common.BadInput):
        next(run.iterations({"mine": item}, policy=layer()))


def test_a_slice_is_saved_without_the_rest_of_its_storage():
    for whole in (torch.zeros(10_000), np.zeros(10_000, np.float32)):
        assert pack(whole[:2]).untyped_storage().nbytes() == 8


def test_arguments_can_be_sent_to_another_process():
    args = script("ppo").Args(seed=3)
    assert pickle.loads(pickle.dumps(args)) == copy.deepcopy(args) == args
