"""docs/applied.md runs as it is written, with shorter training, and its fixed figures are right."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from played import (
    command,
    empty_folder,  # noqa: F401
)
from support import ROOT, read_json, script

from benchmarks import evaluate
from docs import heating

PAGE = (ROOT / "docs" / "applied.md").read_text()
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE.replace("\\\n", ""), re.DOTALL)
SHORTER = {"1e5": "500", "--trials 12": "--trials 1", "[1, 2, 3, 4, 5]": "[1]"}


def follow(blocks):
    """Do as a reader would, and give the variables of the Python blocks."""
    Path("docs").mkdir()
    shutil.copy(heating.__file__, "docs")
    variables = {}
    for language, text in blocks:
        if language == "python":
            exec(text, variables)
        elif language == "toml":
            Path("search.toml").write_text(text)
        else:
            for _, program, *words in map(shlex.split, text.splitlines()):
                tool = importlib.import_module(program.removesuffix(".py").replace("/", "."))
                status, _, error = command(*words, tool=tool)
                assert status == 0, error
    return variables


def shortened(text):
    for long, short in SHORTER.items():
        text = text.replace(long, short)
    return text


def printed_costs(row):
    """For the validation days, and the test days."""
    return [int(cost) for cost in re.search(rf"\| {row}[^|]*\| (\d+) \| (\d+) \|", PAGE).groups()]


def test_the_page_runs_from_start_to_finish():
    variables = follow((language, shortened(text)) for language, text in BLOCKS)

    test_prices = heating.load_days()[1][heating.SPLITS["test"], :24].ravel()
    for data in variables["played"].values():
        np.testing.assert_allclose(data["observations"][:, 3], test_prices, rtol=1e-6)
    for run in Path("runs/heating"), next(Path("runs/search/test-defaults").glob("*/seed1")):
        flags = {"env": heating.House, "env_kwargs": {"split": "validation"}, "episodes": 50}
        score = evaluate.evaluate(evaluate.Args(run=run, **flags)).mean()
        assert read_json(run / "result.json")["eval_return_mean"] == pytest.approx(score)
    policy = script("ppo").load_policy("runs/tuned")
    assert variables["kilowatts"] == pytest.approx(policy(variables["readings"])[0], abs=1e-4)
    with Image.open("applied.png") as drawn, Image.open(ROOT / "docs" / "applied.png") as shown:
        assert drawn.size == shown.size


@pytest.mark.slow
def test_at_full_length_the_tuned_policy_beats_the_thermostat():
    saving = follow(block for block in BLOCKS if re.search("runs/tuned|saving", block[1]))["saving"]
    assert saving.mean() > 0.08 * printed_costs("thermostat")[1] and (saving > 0).mean() >= 0.9


@pytest.mark.parametrize(("row", "policy"), [("random", "random"), ("thermostat", heating.thermostat)])
def test_the_baselines_costs(row, policy):
    for split, printed in zip(("validation", "test"), printed_costs(row), strict=True):
        args = evaluate.Args(env=heating.House, env_kwargs={"split": split}, policy=policy, episodes=50)
        assert round(-evaluate.evaluate(args).mean()) == printed


def least_cost(outdoors, prices):
    """Of one day, by dynamic programming over grids of temperatures and powers."""
    indoors, power = np.linspace(19, 24, 251), np.linspace(0, heating.MOST_POWER, 151)[:, None]
    to_come = np.zeros_like(indoors)
    for hour in reversed(range(24)):
        after, cost = heating.one_hour(indoors, outdoors[hour], prices[hour], power)
        to_come = (cost + np.interp(after, indoors, to_come)).min(0)
    return np.interp(heating.COLDEST, indoors, to_come)


def test_the_least_possible_costs():
    for split, printed in zip(("validation", "test"), printed_costs("the least possible"), strict=True):
        days = (table[heating.SPLITS[split]] for table in heating.load_days())
        assert round(np.mean(list(map(least_cost, *days)))) == printed
