"""Each script solves its default environment with its default flags. Run these with -m slow.

test_quick_learning.py has a shorter task for every run of the tests.
"""

import pytest
from awkward_runs import GENERAL
from support import read_json, script

from benchmarks import evaluate

SOLVED = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "Pendulum-v1": -200,
    "benchmarks.envs:Puck": -8,
    "benchmarks.envs:Chase": 6,  # twice what standing still scores
}

pytestmark = pytest.mark.slow


def solves(name, folder, **flags):
    module = script(name)
    result = read_json(module.train(module.Args(run_dir=folder, eval_episodes=50, **flags)) / "result.json")
    return result["eval_return_mean"] >= SOLVED[result["env"]]


@pytest.mark.parametrize("name", GENERAL)
def test_the_default_command_solves_its_environment(name, tmp_path):
    assert solves(name, tmp_path)


@pytest.mark.parametrize("name", ["dqn", "pqn", "rainbow", "sac_discrete"])
def test_a_value_learner_finds_a_goal_that_random_play_seldom_reaches(name, tmp_path):
    assert solves(name, tmp_path, env="Acrobot-v1")


@pytest.mark.parametrize("relabel", [True, False])
def test_her_reaches_sparse_goals_only_with_relabelling(relabel, tmp_path):
    assert solves("her", tmp_path, env="benchmarks.envs:Puck", relabel=relabel) == relabel


def test_a_clone_of_recorded_episodes_solves_it_too(tmp_path):
    assert solves("ppo", tmp_path / "expert", env="CartPole-v1")
    evaluate.evaluate(evaluate.Args(run=tmp_path / "expert", episodes=50, record=tmp_path / "expert.npz"))
    assert solves("bc", tmp_path / "clone", data=tmp_path / "expert.npz")
