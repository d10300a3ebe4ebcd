"""--eval-stochastic, sampling from a loaded policy, and the scores in a run's closing lines."""

import re
import statistics

import numpy as np
import pytest
import torch
from awkward_runs import GENERAL, train_on
from support import BOX_ONLY, fields, outcome, read_json, resume, rows, sampled, script, walk

import common
from plainrun.policies import play

STOCHASTIC = [name for name in GENERAL if "eval_stochastic" in fields(name)]


def score(folder):
    return read_json(folder / "result.json")["eval_return_mean"]


@sampled([name for name in STOCHASTIC if name not in BOX_ONLY], quick=["acer", "ppo", "ppo_lstm"])
def test_a_policy_that_needs_its_randomness_can_be_scored_with_it(name, tmp_path):
    flags = {"lr": 0, "eval_episodes": 20, "total_steps": 16}
    assert score(train_on(name, tmp_path / "sampled", "Latch", **flags, eval_stochastic=True)) > -6
    if name != "ppo_lstm":  # whose memory can change the action
        assert score(train_on(name, tmp_path / "greedy", "Latch", **flags)) == -30


@sampled(STOCHASTIC)
def test_sampled_evaluation_repeats_and_leaves_training_alone(name, tmp_path):
    flags = {"eval_every": 32, "eval_episodes": 2}
    greedy = walk(name, tmp_path / "greedy", **flags)
    first = walk(name, tmp_path / "first", **flags, eval_stochastic=True)
    second = walk(name, tmp_path / "second", eval_episodes=2, eval_stochastic=True)
    assert outcome(first) == outcome(greedy)
    assert score(first) == score(second) != score(greedy)


def test_the_way_of_evaluating_may_change_on_resume(folder):
    train_on("ppo", folder, "Latch", lr=0, eval_episodes=20, total_steps=16)
    assert score(resume("ppo", folder, total_steps=32, eval_stochastic=True)) > -6


@sampled(GENERAL)
def test_a_loaded_policy_samples_valid_actions_if_it_has_a_distribution(name, folder):
    policy, obs = script(name).load_policy(walk(name, folder, total_steps=16)), np.zeros(2, np.float32)
    if name not in STOCHASTIC:
        with pytest.raises(common.BadInput, match="deterministic"):
            policy.sample(obs)
        return
    torch.manual_seed(0)
    drawn = [policy.sample(obs) for _ in range(30)]
    assert all(map(policy.spaces.action_space.contains, drawn)) and len(np.unique(drawn)) > 1


def test_the_closing_lines_give_both_returns_with_their_standard_errors(folder, capsys, monkeypatch):
    evaluated, play = [], play

    def noting(*args):
        steps = list(play(*args))
        evaluated.append(sum(reward for _, _, reward, *_ in steps))
        return steps

    monkeypatch.setattr(common, "play", noting)
    walk("ppo", folder, total_steps=256, eval_episodes=5)
    trained = [float(row["return"]) for row in rows(folder / "episodes.csv")]
    output = capsys.readouterr().out
    for title, returns in ("Final", evaluated[-5:]), ("Training", trained[-20:]):
        mean, error = statistics.mean(returns), statistics.stdev(returns) / len(returns) ** 0.5
        assert (
            f"{title} return {mean:.1f} +/- {error:.1f} (standard error, {len(returns)} episodes)" in output
        )


def test_one_episode_has_no_standard_error_and_none_has_no_score(tmp_path, capsys):
    train_on("ppo", tmp_path / "one", "Harvest", total_steps=16, eval_episodes=1)
    assert re.search(r"^Final return [45]\.0 \(1 episode\)$", capsys.readouterr().out, re.MULTILINE)
    train_on("ppo", tmp_path / "none", "Harvest", total_steps=16)
    assert "return" not in capsys.readouterr().out.split("Trained for")[1].replace(str(tmp_path), "")
