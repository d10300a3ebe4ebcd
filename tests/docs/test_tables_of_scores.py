"""The tables of scores in the README and the manual are what the stored results say."""

import re
from functools import cache

import pytest
from support import ROOT

from benchmarks.formats import suite
from benchmarks.reporting import grouping

RESULTS = ROOT / "benchmarks" / "results"


def table(page, heading):
    """The first table under a heading, as {a row's name: {a column's name: the cell's numbers}}."""
    section = (ROOT / page).read_text().split(f"# {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()
    header, _, *body = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {name: dict(zip(header[1:], map(numbers, cells), strict=True)) for name, *cells in body}


def numbers(cell):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", cell.replace(",", ""))]


@cache
def recorded(name):
    tasks = grouping.group(grouping.find_runs([RESULTS / name]))
    return {(variant.label, env): variant for env, variants in tasks.items() for variant in variants}


def first_step_at(target, log):
    return next(step for step, score in log if score >= target)


def test_the_classic_scores_are_the_recorded_means():
    cells = table("README.md", "Classic control")
    printed = {(name, env): cell[0] for name in cells for env, cell in cells[name].items() if cell}
    means = {key: recorded("classic")[key].scores("final").mean() for key in printed}
    assert len(printed) > 15 and printed == pytest.approx(means, abs=0.5)


def test_every_classic_entry_is_recorded_on_five_seeds():
    entries = suite.read(ROOT / "benchmarks" / "suites" / "classic.toml").entries
    wanted = {(name, env): [1, 2, 3, 4, 5] for name, entry in entries.items() for env in entry.envs}
    assert {key: [run.seed for run in variant.runs] for key, variant in recorded("classic").items()} == wanted


def test_the_manual_names_each_classic_entry_that_misses_its_target():
    targeted = {key: variant for key, variant in recorded("classic").items() if variant.target is not None}
    solved = {key: (variant.scores("final") >= variant.target).sum() for key, variant in targeted.items()}
    printed = table("docs/benchmarks.md", "Targets")
    printed = {tuple(name.split("` on ")): row["Seeds at the target"][0] for name, row in printed.items()}
    assert printed == {key: count for key, count in solved.items() if count < 5}


def test_the_scores_of_the_replay_scripts_are_recorded_and_published_ones():
    printed = table("README.md", "Replay scripts on HalfCheetah")
    assert {(name, "HalfCheetah-v4") for name in printed} == recorded("mujoco-100k").keys()
    for (name, _), variant in recorded("mujoco-100k").items():
        assert printed[name]["Steps"] == [variant.first.steps]
        assert printed[name]["Seeds 1 to 3"] == pytest.approx(variant.scores("final"), abs=0.5)
        assert printed[name]["Mean"] == pytest.approx([variant.scores("final").mean()], abs=0.5)
        assert printed[name]["Published"] == [round(score.mean) for score in variant.published]


def test_the_on_policy_scores_on_mujoco_are_recorded_and_published_ones():
    cells = table("README.md", "A million steps")
    printed = {tuple(name.split("` on ")): row for name, row in cells.items()}
    assert printed.keys() == recorded("mujoco").keys()
    for key, variant in recorded("mujoco").items():
        assert printed[key]["Seeds 1 to 3"] == pytest.approx(variant.scores("final"), abs=0.5)
        assert printed[key]["Mean"] == pytest.approx([variant.scores("final").mean()], abs=0.5)
        for library in ("CleanRL", "Tianshou"):
            published = [round(score.mean) for score in variant.published if score.library == library]
            assert printed[key][library] == published


def test_the_scores_on_minatar_are_the_recorded_ones():
    printed = table("README.md", "MinAtar's Breakout")
    assert {(name, "MinAtar/Breakout-v0") for name in printed} == recorded("minatar").keys()
    for (name, _), variant in recorded("minatar").items():
        assert printed[name]["Seeds 1 to 3"] == pytest.approx(variant.scores("final"), abs=0.05)
        assert printed[name]["Mean"] == pytest.approx([variant.scores("final").mean()], abs=0.05)


def test_the_score_on_pong_is_the_recorded_one():
    variant = recorded("pong")["ppo-2m", "PongNoFrameskip-v4"]
    readme = (ROOT / "README.md").read_text()
    assert f"scores {variant.scores('final').item():.1f} with sampled actions" in readme
    assert f"RL Zoo's one run scores {variant.published[0].mean} " in readme


@pytest.mark.parametrize("entry", ["ppo", "ppo-2m"])
def test_the_manual_gives_both_recorded_evaluations_of_a_final_policy_on_pong(entry):
    variant = recorded("pong")[entry, "PongNoFrameskip-v4"]
    final, (_, periodic) = variant.scores("final").item(), variant.first.evaluations[-1]
    manual = (ROOT / "docs" / "benchmarks.md").read_text()
    assert f"scores {final:.1f} on the final evaluation's seeds and {periodic:.1f} on" in manual


@pytest.mark.parametrize(("row", "entry"), [("default", "acer"), ("--replay-ratio 0", "acer-no-replay")])
def test_acers_steps_to_the_target_are_the_recorded_ones(row, entry):
    variant = recorded("classic")[entry, "CartPole-v1"]
    steps = [[round(first_step_at(variant.target, run.episodes), -3)] for run in variant.runs]
    assert list(table("docs/benchmarks.md", "Replay in ACER")[row].values()) == steps


@pytest.mark.parametrize("name", ["sac", "droq"])
def test_the_steps_to_a_first_good_evaluation_are_the_recorded_ones(name):
    variant = recorded("sample-efficiency")[name, "Pendulum-v1"]
    steps = [[first_step_at(variant.target, run.evaluations)] for run in variant.runs]
    assert list(table("docs/benchmarks.md", "DroQ against SAC")[name].values()) == steps
