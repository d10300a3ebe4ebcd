"""What a release stored still opens: each format's frozen runs load, resume and start new ones."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import freeze
import numpy as np
import pytest
import support
import tiny_envs
import torch
from support import checkpoint, comparable, read_json, resume, script, untimed_rows

import common
from plainrun.adapters.old_formats import Change
from plainrun.files import FORMAT, pack, read_checkpoint, read_config

HERE = Path(__file__).parent
RUNS = {
    f"{folder.name}/{key}": run
    for folder in sorted(HERE.glob("format-*"))
    for key, run in read_json(folder / "actions.json").items()
}
every_run = pytest.mark.parametrize("key", RUNS)

# Prints the defaults of the scripts whose files are given, each beside its release's own common.py.
DEFAULTS = """import json, runpy, sys, pathlib
sys.path.insert(0, str(pathlib.Path(sys.argv[1]).parent))
scripts = {path: runpy.run_path(path, run_name="__main_copy__") for path in sys.argv[1:]}
print(json.dumps({path: vars(script["Args"]()) for path, script in scripts.items()}))
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    base = tmp_path_factory.mktemp("runs")
    for archive in HERE.glob("format-*/runs.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(base / archive.parent.name, filter="data")
    return base


@pytest.fixture(autouse=True)
def environments_as_they_were(monkeypatch):
    """A run of format 1 names Spaced, which gave its seed straight to its space."""

    def reset(env, *, seed=None, options=None):
        if seed is not None:
            env.observation_space.seed(seed)
        env.count = 0
        return env.observation_space.sample(), {}

    monkeypatch.setattr(tiny_envs.Spaced, "reset", reset)


@pytest.fixture
def stored(originals, tmp_path, monkeypatch):
    """Gives a copy of a stored run, in a working directory that has its dataset."""
    monkeypatch.chdir(tmp_path)

    def copy(key):
        if data := read_json(originals / key / "config.json")["args"].get("data"):
            shutil.copy((originals / key).with_name(data), tmp_path)
        return shutil.copytree(originals / key, tmp_path / "stored")

    return copy


def assert_acts_as_it_did(key, path, originals):
    policy = script(RUNS[key]["script"]).load_policy(path)
    actions = freeze.actions(policy, np.load(originals / f"{key}.npy"))
    np.testing.assert_allclose(actions, RUNS[key]["actions"], atol=1e-5)


def assert_holds(new, old):
    """Every value of `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key, item in old.items():
            assert_holds(new[key], item)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    elif isinstance(old, torch.Tensor):
        assert new.flatten().tolist() == old.flatten().tolist()
    else:
        assert comparable(new) == comparable(old)


def state_as_the_loop_starts(name, folder):
    iterations, found = common.Run.iterations, []

    def first_only(run, state, **kwargs):
        for _ in iterations(run, state, **kwargs):
            found.append(pack(state))
            raise support.Crash

    with mock.patch.object(common.Run, "iterations", first_only), pytest.raises(support.Crash):
        resume(name, folder)
    return found[0]


@every_run
def test_a_stored_policy_gives_the_actions_that_it_gave(key, originals):
    for path in (originals / key, originals / key / "best.pt"):
        assert_acts_as_it_did(key, path, originals)


@every_run
def test_a_stored_run_resumes_with_all_of_its_state_and_goes_on(key, stored, capsys):
    name, folder = RUNS[key]["script"], stored(key)
    before, flags = (
        read_checkpoint(shutil.copy(folder / "last.pt", "before.pt")),
        read_json(folder / "config.json")["args"],
    )
    tables = {table: untimed_rows(folder / table) for table in ("episodes.csv", "eval.csv")}

    restored = state_as_the_loop_starts(name, folder)
    before["state"].pop("envs", None)  # which show in that no episode is lost
    assert_holds(restored, before["state"])
    assert ("new episode" in capsys.readouterr().err) == (RUNS[key]["env"] == "batched_envs:Clocks")

    assert checkpoint(resume(name, folder))["step"] >= 96 and checkpoint(folder)["format"] == FORMAT
    assert_holds(
        read_json(folder / "config.json")["args"],
        {k: v for k, v in flags.items() if k in support.fields(name)},
    )
    for table, rows in tables.items():
        kept = [row for row in rows if int(row["step"]) <= before["step"]]
        assert untimed_rows(folder / table)[: len(kept)] == kept


@pytest.mark.parametrize(
    ("key", "kept"),
    [
        ("format-1/sac", {"normalize_obs": False, "normalize_reward": False}),
        ("format-1/crossq", {"lr": 2e-3, "critic_lr": 4e-3}),
        ("format-2/dqn", {"normalize_reward": False, "action_mask": False}),
        ("format-2/rainbow-mask-ignored", {"normalize_reward": False, "action_mask": False}),
        ("format-2/her", {"normalize_reward": False}),
        ("format-2/fqi-data", {"normalize_reward": False, "action_mask": False, "min_support": 0}),
        ("format-2/fqi", {"critics": 1}),
        ("format-2/iql", {"max_reward_size": 0, "goal_cost": False}),
        ("format-2/ppo-masked", {"action_mask": True}),
        ("format-1/trpo", {"normalize_fraction": 1}),
        ("format-3/pqn", {"normalize_fraction": 1}),
    ],
)
def test_a_stored_run_keeps_its_behaviour_where_a_default_has_changed(key, kept, stored):
    folder = resume(RUNS[key]["script"], stored(key))
    assert kept.items() <= read_json(folder / "config.json")["args"].items()


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("format-1/sac", "--normalize-obs"),
        ("format-1/dqn", "--reward-scale 0.5"),
        ("format-1/ppo", "--preset mujoco"),
        ("format-2/dqn", "--normalize-reward"),
        ("format-2/rainbow", "--action-mask"),
    ],
)
def test_a_flag_that_a_stored_run_lacks_cannot_change_on_resume(key, typed, stored, capsys):
    folder, words = stored(key), typed.split()
    before = support.contents(folder)
    assert words[0][2:].replace("-", "_") not in read_json(folder / "config.json")["args"]
    assert words[0] in support.refusal(capsys, RUNS[key]["script"], "--resume", folder, *words)
    assert support.contents(folder) == before


@functools.cache
def released_defaults(release):
    """By script, from the copies that the stored runs keep."""
    copies = release.glob("*/source/*.py")
    paths = {path.stem: str(path) for path in copies if path.stem in support.ALL_SCRIPTS}
    output = subprocess.check_output([sys.executable, "-c", DEFAULTS, *paths.values()], cwd=os.sep)
    return {name: json.loads(output)[path] for name, path in paths.items()}


@pytest.mark.parametrize("key", [key for key, run in RUNS.items() if key.endswith("/" + run["script"])])
def test_the_command_that_began_a_stored_run_continues_it_twice_over(key, stored, originals, capsys):
    name, folder = RUNS[key]["script"], stored(key)
    defaults, flags = (
        released_defaults((originals / key).parent)[name],
        read_json(folder / "config.json")["args"],
    )
    typed = {flag: tuple(v) if isinstance(v, list) else v for flag, v in flags.items() if v != defaults[flag]}
    words = support.words(typed | {"run_dir": folder})
    expected = resume(name, shutil.copytree(folder, folder.with_name("resumed")))

    with support.at_step(0, support.crash), pytest.raises(support.Crash):
        support.command(name, *words)
    assert support.command(name, *words) == 0
    assert support.outcome(folder) == support.outcome(expected)
    assert support.command(name, *words) == 0 and "nothing was trained" in capsys.readouterr().err


@every_run
def test_a_stored_run_starts_a_new_one_that_acts_as_it_did(key, stored, originals):
    name, folder = RUNS[key]["script"], stored(key)
    for new, init in (("from the folder", folder), ("from the best", folder / "best.pt")):
        support.crash_at(0, name, Path(new), **read_config(folder)["args"] | {"init": init, "seed": 2})
        assert_acts_as_it_did(key, new, originals)


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_a_copy_of_a_released_script_runs_beside_todays_common(name, originals, tmp_path):
    shutil.copy(originals / "format-3" / name / "source" / f"{name}.py", tmp_path)
    shutil.copy(support.ROOT / "common.py", tmp_path)
    words = [sys.executable, f"{name}.py", *support.typed_walk(name, "run")]
    path = os.pathsep.join(map(str, [support.ROOT, HERE.parent]))
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert (tmp_path / "run/source/common.py").read_bytes() == (support.ROOT / "common.py").read_bytes()
    assert support.untimed_rows(tmp_path / "run/episodes.csv") and support.result(tmp_path / "run")["steps"]


def test_a_change_adds_renames_and_drops_only_in_the_scripts_that_it_names():
    change = Change("state/net", ["ppo"], add={"new": 0, "kept": 0}, rename={"old": "renamed"}, drop=["gone"])
    ours, other = (
        {"algo": algo, "state": {"net": {"kept": 1, "old": 2, "gone": 3}}} for algo in ("ppo", "dqn")
    )
    for stored in ours, other, {"algo": "ppo"}:
        change.apply(stored)
    assert ours["state"]["net"] == {"kept": 1, "renamed": 2, "new": 0}
    assert other["state"]["net"] == {"kept": 1, "old": 2, "gone": 3}
